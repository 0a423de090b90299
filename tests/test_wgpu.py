"""wgpu runs in a process of its own, so neither a lost device nor Ctrl-C can end the user's."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import d4r
from d4r.device.contract import Download, Upload
from d4r.errors import CompileError, DeviceLostError, OutOfMemoryError
from d4r_wgpu import WgpuBackend

MODEL = d4r.load("bicubic")
IMAGES = list(np.random.default_rng(0).integers(0, 256, (12, 40, 48, 3), np.uint8))
CONTENT = bytes(range(256))


def servers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * any("d4r_wgpu" in each for each in child.cmdline())
    return found


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def kill_the_server():
    for server in servers():
        server.kill()
        assert eventually(lambda: not server.is_running())  # noqa: B023


def open_device():
    backend = WgpuBackend()
    return backend.open(backend.devices()[0])


def record_round_trip(device, content=CONTENT):
    """Return a recording that takes bytes to the device and back, and the staging where they arrive."""
    up, down = (device.allocate_staging(len(content), way) for way in ("upload", "download"))
    buffer = device.allocate(len(content))
    with up.mapped() as memory:
        memory[:] = content
    return device.record([Upload(up, buffer), Download(buffer, down)]), down


def content_of(staging):
    with staging.mapped() as memory:
        return bytes(memory)


def round_trip(device, content=CONTENT):
    recording, down = record_round_trip(device, content)
    recording.submit()
    recording.wait()
    return content_of(down)


def shared_mappings(process):
    return Path(f"/proc/{process.pid}/maps").read_text().count("memfd:d4r")


def python(script, **options):
    prelude = "import os, sys, time, psutil\nfrom test_wgpu import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True, **options)


@pytest.fixture(scope="module")
def expected():
    with d4r.Engine(MODEL, "wgpu") as engine:
        return [engine.run(each) for each in IMAGES]


@pytest.fixture
def faults(expected, tmp_path, monkeypatch):
    """Put `faulty_vulkan.c` under the next server, and give the folder that steers it."""
    ctypes.CDLL("libvulkan.so.1")
    real = next(each.path for each in psutil.Process().memory_maps() if "/libvulkan.so" in each.path)
    source, compiler = Path(__file__).with_name("faulty_vulkan.c"), shutil.which("clang-22") or "cc"
    build = [compiler, "-shared", "-fPIC", f'-DREAL="{real}"', f'-DFOLDER="{tmp_path}"', source, "-ldl"]
    subprocess.run([*build, "-o", tmp_path / "libvulkan.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    kill_the_server()
    yield tmp_path
    kill_the_server()


@pytest.mark.parametrize("fault", ["submit-1", "submit-5", "wait-3"])
def test_wgpu_survives_the_real_loss_of_its_device(expected, faults, capfd, fault):
    (faults / fault).touch()
    with (
        pytest.warns(d4r.AccuracyWarning, match="device is lost.*reopened"),
        d4r.Engine(MODEL, "wgpu") as engine,
    ):
        np.testing.assert_array_equal(list(engine.stream(IMAGES)), expected)
    assert not (faults / fault).exists()
    assert capfd.readouterr() == ("", "")


def test_a_killed_server_is_a_lost_device_that_closes_quietly():
    with open_device() as device, ExitStack() as held:
        recording, down = map(held.enter_context, record_round_trip(device))
        kill_the_server()
        recording.submit()
        for call in (recording.wait, device.synchronize, lambda: device.allocate_staging(16, "upload")):
            with pytest.raises(DeviceLostError, match="status -9"):
                call()
        assert content_of(down) == bytes(len(CONTENT))
    with open_device() as device:
        assert round_trip(device) == CONTENT


def test_a_device_opens_although_the_last_server_is_just_ending():
    open_device().close()
    (server,) = servers()
    server.suspend()
    threading.Timer(0.3, server.kill).start()
    with open_device() as device:
        assert round_trip(device) == CONTENT


def test_refusals_have_their_types_and_leave_the_device_working(faults):
    shader = SimpleNamespace(name="broken", buffers=[])
    with open_device() as device:
        with pytest.raises(CompileError, match=r"could not compile broken: .*nonsense"):
            device.load(shader, b"nonsense")
        with pytest.raises(OutOfMemoryError, match="could not allocate"):
            device.allocate(1 << 50)
        (faults / "allocate").touch()
        with pytest.raises(OutOfMemoryError, match=r"could not allocate 120\.0 MB"):
            for _ in range(4):  # The first may fit in a block that wgpu already has.
                device.allocate(120_000_000)
        assert round_trip(device) == CONTENT


def test_an_upload_does_not_overtake_earlier_commands():
    with open_device() as device:
        first, second = (device.allocate_staging(16, "upload") for _ in range(2))
        before, after = (device.allocate_staging(16, "download") for _ in range(2))
        with first.mapped() as one, second.mapped() as two:
            one[:], two[:] = b"1" * 16, b"2" * 16
        buffer = device.allocate(16)
        commands = [Upload(first, buffer), Download(buffer, before), Upload(second, buffer)]
        device.record([*commands, Download(buffer, after)]).submit()
        device.synchronize()
        assert (content_of(before), content_of(after)) == (b"1" * 16, b"2" * 16)


def test_a_stalled_device_blocks_neither_another_nor_ctrl_c(faults, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with open_device() as stalled, open_device() as other:
        recording, down = record_round_trip(stalled)
        (faults / "hold").touch()
        (faults / "stall").touch()
        recording.submit()
        try:
            assert eventually(lambda: not (faults / "stall").exists())
            assert round_trip(other) == CONTENT and len(servers()) == 1
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                recording.wait()
        finally:
            (faults / "hold").unlink()
        recording.wait()
        assert content_of(down) == CONTENT


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_bytecode_leaves_the_server_in_step():
    def interrupt(frame, event, _):
        nonlocal left
        frame.f_trace_opcodes = True
        left -= event == "opcode"
        if left < 0:
            raise KeyboardInterrupt
        return interrupt

    with open_device() as device:
        (server,) = servers()
        for moment in count():
            left = moment
            try:
                sys.settrace(interrupt)
                with device.allocate_staging(16, "upload") as staging, device.record([]) as recording:
                    recording.submit()
                    recording.wait()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            device.synchronize()
            if left >= 0:
                break
        del staging
        assert moment > 200 and round_trip(device) == CONTENT
    assert servers() == [server]


def test_closing_a_device_frees_all_that_it_holds():
    def use():
        with open_device() as device:
            assert round_trip(device, bytes(32 << 20)) == bytes(32 << 20)

    kill_the_server()
    use()
    (server,) = servers()
    time.sleep(0.2)
    threads, files, memory = server.num_threads(), server.num_fds(), server.memory_info().rss
    for _ in range(4):
        use()
    open_device().allocate_staging(16, "upload")  # This device is dropped without being closed.
    assert eventually(lambda: server.num_threads() <= threads and server.num_fds() <= files)
    assert shared_mappings(server) == 0 and server.memory_info().rss < memory + (32 << 20)


def test_a_fork_and_ctrl_c_leave_the_server_alone_and_wgpu_is_never_loaded():
    script = """
        signal.signal(signal.SIGINT, lambda *_: None)
        device = open_device()
        before = servers()
        if not os.fork():
            with pytest.raises(DeviceLostError, match="forked"):
                device.allocate(16)
            device.close()
            sys.exit(round_trip(open_device()) != CONTENT)
        print(os.wait()[1])
        os.killpg(0, signal.SIGINT)
        print(round_trip(device) == CONTENT, servers() == before, "wgpu" in sys.modules)
    """
    with python(script, start_new_session=True) as process:
        assert process.communicate(timeout=60)[0] == "0\nTrue True False\n"


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_the_server_ends_with_its_client_though_a_fork_lives_on(fork):
    script = f"""
        device = open_device()
        if {fork}():
            print(servers()[0].pid, flush=True)
        os.read(0, 1)
        os._exit(0)
    """

    def has_ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with python(script, stdin=subprocess.PIPE) as process:
        server = psutil.Process(int(process.stdout.readline()))
        assert not has_ended()
        process.kill()
        assert eventually(has_ended)


def test_closing_a_device_while_python_shuts_down_does_not_hang():
    script = """
        class Holder:
            def __del__(self, write=os.write):
                self.device.close()
                write(1, b"closed")

        holder = Holder()
        holder.device = open_device()
    """
    with python(script) as process:
        try:
            assert (process.communicate(timeout=30)[0], process.returncode) == ("closed", 0)
        finally:
            process.kill()
