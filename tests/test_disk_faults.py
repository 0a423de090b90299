"""A full disk, a folder that cannot be written, or a signal: the result is whole or absent."""

import os
import re
import resource
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import clips
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.media.pictures.metadata import Metadata
from d4r.pipelines import ledger
from helpers import d4r_command, d4r_process

RUN = ("run", "-m", "bicubic", "--backend", "cpu")
NOISE = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write_picture(Path("in/a.png"), Bitmap(NOISE[:40, :40]))


def on_a_disk_with(room, *arguments):
    """No file can grow beyond that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        return d4r_command(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def names(folder="."):
    return sorted(each.name for each in Path(folder).iterdir() if each.name != ledger.NAME)


@pytest.mark.parametrize(
    "name",
    [
        f"out.{each}"
        for each in ("png", "jpg", "webp", "tif", "exr", "jxl", "avif", "gif", "tga", "bmp", "dds", "d4r")
    ],
)
def test_a_full_disk_leaves_the_old_file(name):
    command = ("pack", "bicubic") if name.endswith("d4r") else (*RUN, "in/a.png")
    assert d4r_command(*command, "-o", name).returncode == 0
    size = Path(name).stat().st_size
    Path(name).write_text("old")
    for room in (0, size // 2, size - 1):
        done = on_a_disk_with(room, *command, "-o", name, "--overwrite")
        assert done.returncode == 1 and f"cannot write {name}" in done.stderr
        assert (names(), Path(name).read_text()) == (["in", name], "old")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.jxl"])
def test_files_larger_than_a_pipe_are_written(name):
    write_picture(Path(name), Bitmap(NOISE, metadata=Metadata(xmp=b"<x/>")))
    assert np.abs(read_picture(Path(name)).colour - NOISE.astype(int)).mean() < 6


def test_a_full_disk_leaves_no_preset_folder():
    assert on_a_disk_with(9000, "export", "temporal", "--format", "preset", "-o", "out").returncode == 1
    assert names() == ["in"]


def test_a_video_goes_on_after_a_full_disk():
    clips.write_clip("in/a.mp4", 60)
    d4r_command(*RUN, "in/a.mp4", "-o", "whole.mp4")
    for room in (100, Path("whole.mp4").stat().st_size - 1):
        done = on_a_disk_with(room, *RUN, "in/a.mp4", "-o", "out.mp4")
        assert done.returncode == 1 and "cannot write" in done.stderr and not Path("out.mp4").exists()
    assert "60 of 60 frames done" in d4r_command(*RUN, "in/a.mp4", "-o", "out.mp4").stderr
    assert clips.same_frames("whole.mp4", "out.mp4") and names() == ["in", "out.mp4", "whole.mp4"]


@pytest.mark.parametrize(
    ("source", "output"), [("in/a.png", "/proc/a.png"), ("in", "/proc/d4r"), ("in", "/proc")]
)
def test_an_unwritable_folder_is_named(source, output):
    """Even root cannot write there."""
    done = d4r_command(*RUN, source, "-o", output)
    assert done.returncode in (1, 2) and f"cannot write {output}" in done.stderr


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_keeps_finished_files_and_no_others(sent, status):
    write_picture(Path("noise.png"), Bitmap(NOISE))
    for number in range(30 * min(16, os.cpu_count()) // 2):
        os.link("noise.png", f"in/{number}.png")
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
    process = d4r_process(*RUN, "in", "-o", "out", process_group=0, text=True, preexec_fn=listen)
    while not Path("out/1.png").exists() and process.poll() is None:
        time.sleep(0.005)
    os.killpg(process.pid, sent)
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == status
    kept = [each for each in names("out") if sent != signal.SIGKILL or not each.startswith(".")]
    assert len({Path("out", each).read_bytes() for each in kept}) == 1
    skipped = sum(map(int, re.findall(r"(\d+) skipped", d4r_command(*RUN, "in", "-o", "out").stderr)))
    # A kill may come between a file's renaming and its record, once in each thread. That file is made again.
    unrecorded = min(16, os.cpu_count()) if sent == signal.SIGKILL else 0
    assert len(kept) - unrecorded <= skipped <= len(kept)
    assert names("out") == names("in")


def test_processes_share_a_cache_and_need_no_home(tmp_path):
    homes = [{"XDG_CACHE_HOME": str(tmp_path / "cache")}] * 2 + [
        {"XDG_CACHE_HOME": "", "HOME": "/proc/nobody"}
    ]
    command = ("run", "in/a.png", "-m", "bicubic", "--backend", "vulkan", "-o")
    processes = [d4r_process(*command, f"{at}.png", environment=each) for at, each in enumerate(homes)]
    assert [(each.communicate()[0], each.returncode) for each in processes] == [(b"", 0)] * 3
    assert len({Path(f"{at}.png").read_bytes() for at in range(3)}) == 1
    assert len(names("cache/d4r/kernels")) == 1
