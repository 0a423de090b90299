import os
import pty
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clips import write_clip
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r_vulkan import VulkanBackend
from helpers import DATA, d4r_command, d4r_process


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plant(*names):
    """Each picture is flat, at ten times its place in the list."""
    for number, path in enumerate(map(Path, names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_picture(path, Bitmap(np.full((5 + number, 6, 3), 10 * number, np.uint8)))


def run(*arguments):
    return d4r_command("run", *arguments, "--backend", "cpu")


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_the_tree_is_mirrored_with_each_file_in_its_own_format():
    plant("in/a.png", "in/a.JPG", "in/deep/er/b.webp")
    write_clip("in/deep/clip.mkv", 3)
    for stray in ("notes.txt", "._a.png", ".DS_Store"):
        Path("in", stray).write_text("x")
    Path("in/deep/circle").symlink_to("..")
    done = run("in/")
    assert done.returncode == 0 and "wrote 4 to in_picture, 2 passed over" in done.stderr
    assert listing("in_picture") == ["a.JPG", "a.png", "deep/clip.mkv", "deep/er/b.webp"]


def test_names_do_not_clash_in_one_format():
    plant("in/a.jpg", "in/a.png", "in/A.tif", "in/a.jpg.png", "in/b.webp")
    assert run("in", "-o", "out", "--format", "png").returncode == 0
    found = {name: read_picture(Path("out", name)).colour[0, 0, 0] for name in listing("out")}
    assert found == {"a.jpg.2.png": 0, "a.png": 10, "A.tif.png": 20, "a.jpg.png": 30, "b.png": 40}


def test_bad_files_stop_nothing_and_a_rerun_does_only_what_is_left():
    plant(*(f"in/{number}.png" for number in range(6)))
    whole = Path("in/2.png").read_bytes()
    Path("in/2.png").write_bytes(whole[:-25])
    Path("in/4.png").write_bytes(b"")
    Path("in/5.mp4").write_bytes(b"no video")
    done = run("in", "-o", "in/out")
    *_, first, second, third, last = done.stderr.splitlines()
    assert done.returncode == 1 and "wrote 4" in last and "3 failed" in last
    assert "in/2.png" in first and "in/4.png" in second and "in/5.mp4" in third
    before = {path: path.stat().st_ino for path in Path("in/out").iterdir()}
    Path("in/5.mp4").unlink()
    for name in ("2", "4"):
        Path(f"in/{name}.png").write_bytes(whole)
    done = run("in", "-o", "in/out")
    assert done.returncode == 0 and "wrote 2" in done.stderr and "4 skipped" in done.stderr
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    assert "wrote 6" in run("in", "-o", "in/out", "--overwrite").stderr


def test_no_input_is_ever_overwritten():
    plant("top/in/a.png", "top/in/in/a.png")
    before = Path("top/in/a.png").read_bytes()
    assert run("top/in", "-o", "top/in/.", "--overwrite").returncode == 2
    done = run("top/in", "-o", "top", "--overwrite")
    assert done.returncode == 1 and "also an input" in done.stderr
    assert Path("top/in/a.png").read_bytes() == before


def test_pictures_with_alpha_allocate_and_load_only_once(monkeypatch):
    def counts(pictures):
        allocated, loaded = [], []

        def opened(backend, info):
            device = real_open(backend, info)
            allocate, load = device.allocate, device.load
            device.allocate = lambda size: allocated.append(size) or allocate(size)
            device.load = lambda shader, code: loaded.append(shader.key) or load(shader, code)
            return device

        monkeypatch.setattr(VulkanBackend, "open", opened)
        Path(name := f"in{pictures}").mkdir()
        for number in range(pictures):
            pixels = np.random.default_rng(number).integers(0, 256, (24, 32, 4), np.uint8)
            Image.fromarray(pixels).save(f"{name}/{number}.png")
        done = d4r_command("run", name, "-m", DATA / "compact_zip.pth", "--backend", "vulkan")
        assert done.returncode == 0 and f"wrote {pictures}" in done.stderr
        assert loaded and len(set(loaded)) == len(loaded)
        return len(allocated)

    real_open = VulkanBackend.open
    assert 0 < counts(8) <= counts(4)


def test_a_folder_with_nothing_to_run_is_refused():
    Path("empty").mkdir()
    assert run("empty").returncode == 2 and not Path("empty_bicubic").exists()


def test_a_terminal_gets_a_progress_bar():
    plant("in/a.png", "in/b.png")
    ours, theirs = pty.openpty()
    process = d4r_process("run", "in", "--backend", "cpu", environment={"TERM": "xterm"}, stderr=theirs)
    assert process.wait() == 0 and b"files" in os.read(ours, 1 << 16)
