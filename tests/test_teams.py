"""Several devices on one job."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import clips
import d4r
from d4r.device import selection
from d4r.discovery import plugins
from d4r.testing.graphs import compact
from d4r.testing.temporal_suite import without_layers
from faulty_backend import FaultyBackend
from helpers import d4r_command

pytestmark = pytest.mark.usefixtures("no_pauses")

MODEL = d4r.load("bicubic")
IMAGES = list(np.random.default_rng(0).integers(0, 256, (24, 40, 48, 3), np.uint8))
PAIR = ("left", "right")


@pytest.fixture(scope="module")
def expected():
    with d4r.Engine(MODEL, "wgpu") as engine:
        return list(engine.stream(IMAGES))


def jobs(backend):
    return [backend.calls[index, "submit"] for index in range(len(backend.names))]


def test_frames_come_in_order_and_a_fast_device_takes_more(expected):
    backend = FaultyBackend(names=PAIR, delays={0: 0.1})
    with d4r.Engine(MODEL, backend, device="all") as engine:
        assert engine.device_name == "left, right"
        np.testing.assert_array_equal(list(engine.stream(IMAGES * 2)), expected * 2)
    assert 1 < jobs(backend)[0] < jobs(backend)[1] and backend.open_resources == 0


def test_a_large_picture_is_cut_so_that_all_get_some(expected, monkeypatch):
    monkeypatch.setattr("d4r.engine.scheduler.SMALLEST_BAND", 100)
    backend = FaultyBackend(names=PAIR)
    with d4r.Engine(MODEL, backend, device=[0, "right"]) as engine:
        np.testing.assert_array_equal(engine.run(IMAGES[0]), expected[0])
    assert min(jobs(backend)) > 1  # The first only uploads the constants.


def test_backends_can_be_mixed(expected):
    with d4r.Engine(MODEL, device="vulkan:0, wgpu:0,cpu", tile=16) as engine:
        assert engine.backend == "vulkan, wgpu, cpu"
        np.testing.assert_allclose(list(engine.stream(IMAGES[:4])), np.int16(expected[:4]), atol=1)


@pytest.mark.parametrize(("call", "count"), [("open", 0), ("submit", 4), ("mapped", 7), ("allocate", 0)])
def test_the_others_finish_if_a_device_drops_out(expected, call, count):
    backend = FaultyBackend(
        lambda index, made, so_far: (index, made) == (0, call) and so_far > count,
        names=PAIR,
        delays={1: 0.02},
    )
    with pytest.warns(d4r.AccuracyWarning) as said, d4r.Engine(MODEL, backend, device="all") as engine:
        np.testing.assert_array_equal(list(engine.stream(IMAGES)), expected)
    assert sum("left drops out" in str(each.message) for each in said) == 1 and backend.open_resources == 0


@pytest.mark.filterwarnings("ignore::d4r.AccuracyWarning")
def test_losing_every_device_is_an_error():
    backend = FaultyBackend(lambda _, call, count: call == "submit" and count > 4, names=PAIR)
    with (
        d4r.Engine(MODEL, backend, device="all") as engine,
        pytest.raises(d4r.DeviceError, match="reopening"),
    ):
        list(engine.stream(IMAGES))
    assert backend.open_resources == 0


def test_an_overflow_on_one_device_is_redone_in_f32():
    model, image = compact(), np.float32(IMAGES[0]) * 1e4
    with d4r.Engine(model, "wgpu", "f32") as engine:
        whole = engine.run(image)
    with (
        pytest.warns(d4r.AccuracyWarning, match="f32"),
        d4r.Engine(model, FaultyBackend(names=PAIR), device="all", tile=16) as engine,
    ):
        np.testing.assert_array_equal(engine.run(image), whole)


def test_the_command_shares_a_video(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(plugins().backends, "faulty", backend := FaultyBackend(names=PAIR))
    clips.write_clip("in.mp4", 30)
    for name, devices in (("one.mp4", "faulty:0"), ("two.mp4", "faulty:left,faulty:1")):
        backend.calls.clear()
        assert d4r_command("run", "in.mp4", "-o", name, "-m", "bicubic", "--device", devices).returncode == 0
    assert min(jobs(backend)) > 1 and clips.same_frames(Path("one.mp4"), Path("two.mp4"))


def test_one_card_under_two_backends_counts_once(monkeypatch):
    real = [each for name in ("vulkan", "wgpu") for each in selection.every_match(name, None)]
    assert list(selection._distinct(real)) == selection.every_match("vulkan", None)
    vulkan = FaultyBackend(names=("Radeon RX 1 (RADV A)", "Radeon RX 1 (RADV A)", "Intel(R) Arc"))
    hip = FaultyBackend(names=("Radeon RX 1 (gfx1)", "Radeon RX 1 (gfx1)", "Radeon RX 2 (gfx2)"))
    hip.name, listed = "other", vulkan.devices()
    vulkan.devices = lambda: [*listed, replace(listed[0], index=3, name="llvmpipe", kind="software")]
    monkeypatch.setattr(selection, "backends", lambda: [vulkan, hip])
    chosen = [(each.backend.name, each.info.index) for each in selection.select_several("auto", "all")]
    assert chosen == [("faulty", 0), ("faulty", 1), ("faulty", 2), ("other", 2)]
    assert len(selection.select_several("auto", "2,arc")) == 1


@pytest.mark.parametrize(
    ("backend", "device", "words"),
    [
        ("auto", "0,nothing", "no device matches 'nothing'"),
        ("auto", "0,", "a number or a part of a name"),
        ("auto", [], "empty"),
        ("auto", 1.5, "a number or a part of a name"),
        ("wgpu", "vulkan:0", "another backend"),
    ],
)
def test_bad_lists_are_refused(backend, device, words):
    with pytest.raises(d4r.InputError, match=words):
        d4r.Engine(MODEL, backend, device=device)


def test_a_temporal_model_takes_one_device():
    with pytest.raises(d4r.InputError, match="name one device"):
        d4r.Engine(without_layers(), FaultyBackend(names=PAIR), device="all")
