"""A real scheduler and real worker processes, on 127.0.0.1."""

import gc
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, WorkerPlugin

import clips
import d4r
from d4r.media.pictures import Picture, write_picture
from d4r.pipelines import cluster, commission, video
from d4r.pipelines.tree import Entry
from helpers import d4r_command, d4r_process

MODEL = ("-m", "bicubic", "--backend", "cpu")


@pytest.fixture(scope="module")
def client():
    with cluster._local(2) as started, Client(started, set_as_default=False) as connected:
        yield connected


@pytest.fixture
def on_cluster(client, tmp_path, monkeypatch):
    """The workers' own folder is another."""
    monkeypatch.chdir(tmp_path)
    client.wait_for_workers(2, 60)
    return lambda *arguments: d4r_command("run", *arguments, "--cluster", client.scheduler.address)


def make_folder(count):
    Path("in/deep").mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, 12, 16, 3), np.uint8)):
        write_picture(Path("in/deep" if number % 2 else "in") / f"{number}.png", Picture(pixels))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.*")}


def live_engines():
    gc.collect()
    return sum(isinstance(each, d4r.Engine) for each in gc.get_objects())


def test_a_folder_comes_out_as_from_one_machine_and_resumes(client, on_cluster):
    make_folder(9)
    Path("in/bad.png").write_text("no picture")
    for name in ("a.mp4", "b.mp4"):
        clips.write_clip(f"in/{name}", 5)
    chain = ("--fx", "(hue_shift :degrees turn)", "--set", "turn=40", "--scale", "1.5", "--backend", "cpu")
    alone, spread = d4r_command("run", "in", "-o", "one", *chain), on_cluster("in", "-o", "many", *chain)
    assert (alone.returncode, spread.returncode) == (1, 1)
    assert "bad.png" in spread.stderr and "wrote 11 to many" in spread.stderr and "× cpu" in spread.stderr
    assert contents("one") == contents("many")
    Path("many/0.png").unlink()
    assert "wrote 1 to many, 10 skipped" in on_cluster("in", "-o", "many", *chain).stderr
    deadline = time.monotonic() + 30
    while any(client.run(lambda: live_engines()).values()):
        assert time.monotonic() < deadline


class DiesOnce(WorkerPlugin):
    """The first worker to get halfway through a later piece is killed."""

    name = "dies"

    def __init__(self, mark):
        self.mark = mark

    def setup(self, worker):
        self.write_piece = write_piece = video.write_piece

        def halfway(path, packets):
            for number, each in enumerate(packets):
                if number == 10 and path.name > "000001" and not self.mark.exists():
                    self.mark.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                yield each

        video.write_piece = lambda path, packets: write_piece(path, halfway(path, packets))

    def teardown(self, worker):
        video.write_piece = self.write_piece


def test_a_video_survives_the_death_of_a_worker(client, on_cluster, tmp_path):
    times = np.cumsum(np.random.default_rng(0).integers(1, 4, 130)).tolist()
    clips.write_clip(
        "in.mkv", 130, times=times, options={"g": "26"}, extras=lambda file: clips.sound(file, "flac")
    )
    options = (*MODEL, "--fx", "(brightness :factor (sin (+ t frame_num)))")
    assert d4r_command("run", "in.mkv", "-o", "one.mkv", *options).returncode == 0
    client.register_plugin(DiesOnce(tmp_path / "died"))
    try:
        done = on_cluster("in.mkv", "-o", "many.mkv", *options)
    finally:
        client.wait_for_workers(2, 60)
        client.unregister_worker_plugin("dies")
    assert done.returncode == 0 and "130 frames" in done.stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["died", "in.mkv", "many.mkv", "one.mkv"]
    assert clips.same_frames("one.mkv", "many.mkv")
    assert clips.packets_of("one.mkv", "audio") == clips.packets_of("many.mkv", "audio")


def test_workers_without_their_device_drop_out(client, on_cluster):
    def set_device(name):
        dask.config.set({"d4r": {"device": name} if name else {}})

    make_folder(16)
    first, second = client.nthreads()
    try:
        client.run(set_device, "no such card", workers=[first])
        done = on_cluster("in", "-o", "out", *MODEL)
        assert done.returncode == 0 and f"{first} drops out" in done.stderr and len(contents("out")) == 16
        client.run(set_device, "no such card", workers=[second])
        done = on_cluster("in", "-o", "none", *MODEL)
        assert done.returncode == 1 and "no worker can go on" in done.stderr and "no such card" in done.stderr
    finally:
        client.run(set_device, None)


def test_a_local_cluster_listens_only_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folder(4)
    process, hosts = d4r_process("run", "in", "-o", "out", "--cluster", "local", text=True), set()
    with ThreadPoolExecutor() as thread:
        said = thread.submit(process.communicate)
        while not said.done():
            time.sleep(0.2)
            with suppress(psutil.Error):
                for each in (parent := psutil.Process(process.pid), *parent.children(recursive=True)):
                    hosts |= {port.laddr.ip for port in each.net_connections() if port.status == "LISTEN"}
    assert (process.returncode, hosts, len(contents("out"))) == (0, {"127.0.0.1"}, 4)
    assert said.result()[1].startswith("d4r: wrote 4 to out") and said.result()[1].count("\n") == 1


def test_what_a_cluster_cannot_do_is_refused(on_cluster, monkeypatch):
    make_folder(1)
    clips.write_clip("in.mp4", 3)
    assert "does not apply to a picture" in on_cluster("in/0.png").stderr
    assert "reads and writes files" in on_cluster("in.mp4", "--codec", "none").stderr
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{unheard.getsockname()[1]}", "nonsense://"):
            done = d4r_command("run", "in", "--cluster", address)
            assert done.returncode == 2 and "cannot reach a Dask scheduler" in done.stderr


def test_a_worker_that_does_not_share_the_output_writes_nothing(tmp_path):
    with pytest.raises(d4r.DeviceError, match="shared file system"):
        commission.pictures(None, [Entry(tmp_path / "a.png", tmp_path / "elsewhere/a.png")])
    assert not list(tmp_path.iterdir())
