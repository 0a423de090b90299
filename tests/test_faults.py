"""A device that fails gives the right picture or an error, and leaks nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import d4r
from d4r.discovery import plugins
from d4r.graph import Conv, GraphBuilder
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.testing.graphs import compact
from d4r.testing.guard import GuardedBackend
from d4r.testing.temporal_suite import without_layers
from d4r.tools.probes import rendered_frame
from d4r_wgpu import WgpuBackend
from faulty_backend import CALLS, FaultyBackend
from helpers import d4r_command

pytestmark = [pytest.mark.usefixtures("no_pauses"), pytest.mark.filterwarnings("ignore::d4r.AccuracyWarning")]

MODEL = d4r.load("bicubic")
IMAGES = list(np.random.default_rng(0).integers(0, 256, (5, 40, 48, 3), np.uint8))


@pytest.fixture(scope="module")
def expected():
    with d4r.Engine(MODEL, "wgpu") as engine:
        return [engine.run(each) for each in IMAGES]


def at(call, *counts):
    return lambda _, made, count: made == call and count in counts


@pytest.mark.parametrize("call", [each for each in CALLS if each != "close"])
def test_a_loss_at_any_call_is_made_good(expected, call):
    for count in (1,) if call in ("open", "load") else (1, 2, 3):
        backend = FaultyBackend(at(call, count))
        with (
            pytest.warns(d4r.AccuracyWarning, match="lost in"),
            d4r.Engine(MODEL, backend, tile=24) as engine,
        ):
            np.testing.assert_array_equal(list(engine.stream(IMAGES)), expected)
        assert (backend.calls[0, "open"], backend.open_resources) == (2, 0)


def test_only_unfinished_tiles_are_redone(expected):
    backend = FaultyBackend(lambda _, call, count: call == "submit" and count % 12 == 0)
    with d4r.Engine(MODEL, backend, tile=8, memory=12_000) as engine:
        np.testing.assert_array_equal(engine.run(IMAGES[0]), expected[0])
    assert backend.calls[0, "open"] > 3


def test_a_kernel_that_does_not_compile_is_not_blamed_on_the_device():
    backend = FaultyBackend()
    backend.compile = lambda kernel, target: b"fn main( {"
    with d4r.Engine(MODEL, backend) as engine, pytest.raises(d4r.DeviceError, match="compile") as raised:
        engine.run(IMAGES[0])
    assert backend.calls[0, "open"] == 1 and "driver" not in str(raised.value)


def test_a_device_that_stays_lost_is_an_error_until_it_is_back(expected):
    backend = FaultyBackend(lambda _, call, __: call == "submit")
    with d4r.Engine(MODEL, backend) as engine:
        with pytest.raises(
            d4r.DeviceError, match=r"card failed, and reopening it did not help.*another device"
        ):
            engine.run(IMAGES[0])
        assert (backend.calls[0, "open"], backend.open_resources) == (3, 0)
        backend.fails = lambda *_: False
        np.testing.assert_array_equal(engine.run(IMAGES[1]), expected[1])
        backend.fails = lambda *_: True
    assert backend.open_resources == 0


def test_a_temporal_model_resets_and_says_so():
    model, backend = without_layers(), FaultyBackend()
    frames = [rendered_frame(64, 64, number) for number in range(4)]
    with d4r.Engine(model, backend) as engine:
        start = engine.save_state()
        with_reset = [engine.run(**each | {"reset": number in (0, 2)}) for number, each in enumerate(frames)]
        engine.restore_state(start)
        results = [engine.run(**each) for each in frames[:2]]
        backend.fails = at("wait", backend.calls[0, "wait"] + 1)
        with pytest.warns(d4r.AccuracyWarning, match="reset at frame 2"):
            results += engine.stream(frames[2:])
    np.testing.assert_array_equal(results, with_reset)


def test_a_refused_allocation_gives_smaller_tiles_and_the_same_pixels():
    model, backend = compact(), FaultyBackend()
    with d4r.Engine(model, backend) as engine:
        whole, need = list(engine.stream(IMAGES)), backend.held[0]
    backend = FaultyBackend(memory={0: need // 3})
    with pytest.warns(d4r.AccuracyWarning, match="tiles get smaller"), d4r.Engine(model, backend) as engine:
        np.testing.assert_array_equal(list(engine.stream(IMAGES)), whole)
    assert backend.open_resources == 0


@pytest.mark.parametrize("model", [MODEL, d4r.load(fx="(rotate :angle 30)")])
def test_work_that_cannot_be_cut_to_fit_is_an_error_until_there_is_room(model):
    backend = FaultyBackend(memory={0: 16})
    with d4r.Engine(model, backend) as engine:
        with pytest.raises(d4r.DeviceError, match=r"out of memory.*free some"):
            engine.run(IMAGES[0])
        backend.memory.clear()
        assert engine.run(IMAGES[0]).any()


def test_weights_beyond_a_buffers_limit_never_reach_the_driver():
    net = GraphBuilder(3)
    wide = net.add(Conv(np.ones((256, 3, 3, 3), np.float32), np.zeros(256, np.float32)), net.input)
    net.add(Conv(np.ones((3, 256, 3, 3), np.float32), np.zeros(3, np.float32)), wide)
    backend = GuardedBackend(WgpuBackend(), binding_size=20_000)
    model = d4r.Model(name="wide", architecture="Plain", graph=net.build())
    with d4r.Engine(model, backend) as engine, pytest.raises(d4r.InputError, match="20000 bytes in a buffer"):
        engine.run(IMAGES[0][:2, :2])
    assert backend.allocations == 0


def test_closing_from_another_thread_ends_a_stream_with_an_error(expected):
    engine, halfway = d4r.Engine(MODEL, "wgpu"), threading.Event()

    def stream():
        for number, result in enumerate(engine.stream(IMAGES[at % 5] for at in range(1 << 30))):
            np.testing.assert_array_equal(result, expected[number % 5])
            halfway.set()

    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(stream) for _ in range(3)]
        halfway.wait()
        engine.close()
        assert ["closed" in str(each.exception()) for each in streams] == [True] * 3


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for number, each in enumerate(IMAGES):
        write_picture(tmp_path / "in" / f"{number}.png", Bitmap(each))
    monkeypatch.chdir(tmp_path)

    def run(backend, *arguments):
        monkeypatch.setitem(plugins().backends, backend.name, backend)
        return d4r_command("run", *arguments, "-m", "bicubic", "--backend", backend.name)

    return run


def test_the_command_leaves_right_files_or_none(command, tmp_path, expected):
    done = command(FaultyBackend(lambda _, call, __: call == "wait"), "in/0.png", "-o", "out.png")
    assert (done.returncode, [each.name for each in tmp_path.iterdir()]) == (1, ["in"])
    assert "error: card failed" in done.stderr
    done = command(FaultyBackend(lambda _, call, count: call == "submit" and count > 13), "in", "-o", "out")
    assert done.returncode == 1 and 0 < len(list((tmp_path / "out").glob("*.png"))) < 5
    done = command(FaultyBackend(at("submit", 3)), "in", "-o", "out")
    assert done.returncode == 0 and "reopened" in done.stderr
    results = [read_picture(each).colour for each in sorted((tmp_path / "out").glob("*.png"))]
    np.testing.assert_array_equal(results, expected)


@pytest.mark.parametrize("amount", ["20k", "0.02", "19.5 KiB", "20000B"])
def test_the_memory_option_sets_a_budget(command, amount):
    backend = GuardedBackend(WgpuBackend())
    assert command(backend, "in/0.png", "--memory", amount).returncode == 0
    assert 8000 < backend.peak_bytes <= 20_000


@pytest.mark.parametrize("amount", ["lots", "0", "-1G", "2000000000", "1e9", "9" * 400])
def test_a_bad_amount_of_memory_is_refused(command, amount):
    done = command(FaultyBackend(), "in/0.png", f"--memory={amount}")
    assert done.returncode == 2 and "such as 512M" in done.stderr
