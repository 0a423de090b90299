import json

import numpy as np
import pytest

import d4r
from d4r.compiler.fusion import fuse
from d4r.formats import package
from d4r.graph import Conv
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.testing.cases import CASES
from d4r.testing.graphs import Sketch, compact, picture
from d4r.tools import verify
from d4r.tools.probes import natural_picture
from helpers import NO_DRIVER, ROOT, d4r_command, install_plugin

MODEL = compact()
STAGES = [part.root for part in fuse(MODEL.graph)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package.write(MODEL, tmp_path / "model.d4r")
    return tmp_path


@pytest.fixture
def wrong(tmp_path):
    return install_plugin(tmp_path, "wrong", (ROOT / "tests/wrong_backend.py").read_text())


def test_every_device_is_verified(folder):
    done = d4r_command(
        "verify", "model.d4r", "--json", "--difference", "d.png", STAND_IN_CARDS="gfx1030,gfx1201"
    )
    rows = json.loads(done.stdout)["devices"]
    assert done.returncode == 0 and not (folder / "d.png").exists()
    assert [row["backend"] for row in rows].count("hip") == 2
    assert {row["backend"] for row in rows} == {"vulkan", "hip", "wgpu"}
    for row in rows:
        assert row["result"] == "same" and row["milliseconds"] > 0
        assert 0 < row["largest_error"] < 2 / 255 and 55 < row["probe_psnr"] < 100 and 55 < row["psnr"] < 100


@pytest.mark.parametrize(("fault", "stage"), [("drift", 0), ("drift", 2), ("nan", 1)])
def test_the_first_wrong_stage_is_named_and_drawn(folder, wrong, fault, stage):
    write_picture(folder / "grey.png", Bitmap(picture(MODEL.graph, 21, 13, "uint16")[..., :1]))
    arguments = ("model.d4r", "grey.png", "--backend", "wrong", "--difference", "d.png")
    done = d4r_command("verify", *arguments, FAULT=f"{fault}:{stage + 1}", **wrong)
    assert done.returncode == 1 and "differs" in done.stdout
    assert f"the first stage that differs is {STAGES[stage]}," in done.stderr
    drawn = read_picture(folder / "d.png").colour
    assert drawn.shape == ((26, 42, 1) if stage == 2 else (13, 21, 1)) and drawn.max() == 255


def test_a_failing_device_does_not_hide_the_others(wrong):
    done = d4r_command("verify", "bicubic", "--json", FAULT="crash", **wrong)
    results = {row["backend"]: row["result"] for row in json.loads(done.stdout)["devices"]}
    assert (done.returncode, results) == (1, {"vulkan": "same", "wgpu": "same", "wrong": "failed"})
    assert "fell off the bus" in done.stderr


def test_a_touchy_network_is_told_from_a_wrong_stage(folder):
    net = Sketch(1)
    one = np.ones((1, 1, 1, 1), np.float32)
    lifted = net.add(Conv(one, np.float32([100])), net.input)
    net.add(Conv(one, np.float32([-100])), lifted)
    package.write(net.model(), folder / "touchy.d4r")
    done = d4r_command("verify", "touchy.d4r", "--backend", "wgpu")
    assert (
        done.returncode == 1 and "no single stage differs" in done.stderr and "--precision f32" in done.stderr
    )
    assert d4r_command("verify", "touchy.d4r", "--backend", "wgpu", "--precision", "f32").returncode == 0


@pytest.mark.parametrize("precision", ["f16", "f32"])
@pytest.mark.parametrize("case", ["conv-17to33-3x3", "gate", "shuffle-into-features", "compact-x3"])
def test_no_stage_of_a_right_device_is_blamed(monkeypatch, case, precision):
    monkeypatch.setattr(verify, "_SEARCHED_SIDE", 40)
    with d4r.Engine(CASES[case](), "vulkan", precision) as engine:
        assert verify._first_wrong_stage(engine, natural_picture(3), 60, 3) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no device to hold against"),
        (["--backend", "reference"], "no device to hold against"),
        (["--backend", "hip"], "hip backend is not available"),
        (["--device", "Voodoo"], "no device matches"),
        (["--difference", "model.d4r"], "also an input"),
        (["--difference", "d.txt"], "must end in"),
    ],
)
def test_bad_usage(arguments, message):
    done = d4r_command("verify", "model.d4r", *arguments, **NO_DRIVER)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
