"""examples/render_mitsuba.py: its frames obey the conventions, and the temporal upscaler gains from them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from d4r.media.pictures import read_picture
from d4r.media.sequence import read_sequence
from d4r.metrics import psnr
from helpers import ROOT, d4r_command
from plain_upsamplers import lanczos

pytestmark = pytest.mark.usefixtures("in_empty_folder")
SENSOR = """<sensor type="perspective">
  <float name="fov" value="40"/><string name="fov_axis" value="y"/>
  <transform name="to_world"><lookat origin="0, -5, 0" target="0, 0, 0" up="0, 0, 1"/></transform>
  <film type="hdrfilm"><integer name="width" value="300"/><integer name="height" value="200"/></film>
</sensor>"""
WALL = """<emitter type="constant"/>
<shape type="rectangle">
  <transform name="to_world"><rotate x="1" angle="90"/></transform><bsdf type="diffuse"/>
</shape>"""


def render(*arguments, status=0):
    """In a process of its own, since Mitsuba's variant and threads would outlast the test."""
    command = [sys.executable, ROOT / "examples/render_mitsuba.py", ".", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def write_scene(content):
    Path("scene.xml").write_text(f'<scene version="3.0.0">{content}</scene>')


def test_its_own_scene_passes_the_check_and_beats_lanczos():
    render("--frames", 6, "--size", 96, 64, "--samples", 3, "--truth", 9, "--turn", 2)
    done = d4r_command("verify", "temporal", "frames.json", "--backend", "cpu", "--json")
    found = json.loads(done.stdout)["frames"]
    assert (done.returncode, found["motion"]["result"], found["jitter"]["result"]) == (0, "right", "right")

    assert d4r_command("run", "frames.json", "-o", "large", "--backend", "cpu").returncode == 0
    last = read_sequence(Path("frames.json")).read(5)
    ours, truth = (read_picture(Path(name)).colour for name in ("large/frame_0005.exr", "truth_0005.exr"))
    plain = lanczos(last["color"].clip(0, 1), last["jitter"], (192, 128))
    assert psnr(ours.clip(0, 1), truth.clip(0, 1)) > psnr(plain, truth.clip(0, 1)) + 2


def test_a_users_scene_keeps_its_camera():
    """The wall is 2 wide and 5 away, with the sky round it. The camera turns about its middle, along z."""
    write_scene(SENSOR + WALL)
    render(
        "--scene", "scene.xml", "--frames", 1, "--size", 96, 64, "--samples", 1, "--turn", 1, "--scale", 1.5
    )
    sequence = read_sequence(Path("frames.json"))
    frame, focal_length = sequence.read(0), 32 / np.tan(np.radians(20))
    is_wall = frame["depth"] > frame["depth"].max() / 2
    assert sequence.output_size == (144, 96)
    assert np.allclose([is_wall.any(axis).sum() for axis in (0, 1)], focal_length * 2 / 5, atol=1)
    assert np.abs(frame["motion"][is_wall]).max() < 0.1
    assert np.allclose(np.abs(frame["motion"][0, 48]), [focal_length * np.radians(1), 0], atol=0.02)
    assert (frame["color"][~is_wall] == 1).all()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (WALL, [], '<sensor type="perspective">'),
        pytest.param('<sensor type="orthographic"/>', [], "perspective", marks=pytest.mark.full),
        ("<shape", [], "cannot use scene.xml"),
        pytest.param(SENSOR, ["--size", 8, 8], "at least 64", marks=pytest.mark.full),
    ],
)
def test_bad_input_is_explained(content, options, message):
    write_scene(content)
    assert message in render("--scene", "scene.xml", *options, status=2)
