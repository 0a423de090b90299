"""What `Engine` and the commands do round preset K. The kernels' values are the suite's business."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import d4r
from d4r.formats import package
from d4r.graph import KOutput
from d4r.graph.output_size import K_RULES
from d4r.media.pictures import read_picture
from d4r.media.sequence import read_sequence
from d4r.networks.preset_k import preset_k_of, tables_of
from d4r.testing.random_preset_k import random_preset_k, random_tables, short_preset_k
from d4r.testing.temporal_suite import with_large_motion
from d4r.tools.probes import rendered_frame
from helpers import d4r_command
from hip_stand_in.tensors import HipTensor, read

MODEL, OUTPUT = short_preset_k(), (257, 256)
FRAMES = [rendered_frame(*size, number) for number, size in enumerate([(128, 128), (40, 171), (128, 128)])]


def run_all(frames, backend="vulkan", model=MODEL, **options):
    with d4r.Engine(model, backend, output_size=OUTPUT, **options) as engine:
        return list(engine.stream(frames))


def assert_close(actual, expected):
    assert np.mean(np.abs(actual.astype(np.float32) - expected) <= 0.02 * np.abs(expected) + 2e-3) > 0.97


@pytest.fixture
def saved(in_empty_folder):
    package.write(MODEL, Path("k.d4r"))
    return "k.d4r"


def write_frames(*changes, output=OUTPUT):
    entries = []
    for number, (frame, change) in enumerate(zip(FRAMES, changes, strict=False)):
        names = {role: f"{role}{number}.bin" for role in ("color", "motion", "depth")}
        for role, name in names.items():
            frame[role].tofile(name)
        entries.append(names | {"render": frame["depth"].shape[::-1], "jitter": frame["jitter"]} | change)
    Path("frames.json").write_text(json.dumps({"output": output, "frames": entries}))
    return Path("frames.json")


def test_a_package_keeps_any_words_of_the_tables(tmp_path):
    preset, lut = random_preset_k(hdr=False), np.random.default_rng(0).bytes(32768)
    package.write(replace(preset, tables=tables_of(lut)).model("K"), tmp_path / "k.d4r")
    assert preset_k_of(d4r.load(tmp_path / "k.d4r")).lut == lut
    with pytest.raises(d4r.InputError, match=r"preset K's filter tables take 524288 or 32768 bytes, not 5"):
        tables_of(b"short")
    with pytest.raises(d4r.InputError, match="not a temporal upscaler of preset K"):
        preset_k_of(MODEL)


@pytest.mark.parametrize("tables", [random_tables(count=2), random_tables() + 0.5])
def test_wrong_tables_are_refused(tables):
    with pytest.raises(d4r.InputError, match="preset K"):
        KOutput(hdr=True, tables=tables).results(*[None] * 7)


def test_a_device_follows_the_reference_and_takes_its_state():
    frames = [*FRAMES[:2], with_large_motion(FRAMES[2], OUTPUT)]
    with d4r.Engine(MODEL, "cpu", output_size=OUTPUT) as first, d4r.Engine(MODEL, "vulkan") as second:
        first.run(**frames[0])
        second.restore_state(first.save_state())
        for frame in frames[1:]:
            expected, result = first.run(**frame), second.run(**frame)
            assert (result.shape, result.dtype) == ((256, 257, 4), np.float16)
            assert_close(result, expected)
            assert not second.history.last.reset


def test_the_three_ways_of_exposure_meet():
    def results(*settings):
        return run_all([frame | each for frame, each in zip(FRAMES, settings, strict=False)])[1]

    own = results({"exposure": 0}, {"exposure": 8.0, "pre_exposure": 4, "exposure_scale": 2})
    given = results({"color_exposure": 1}, {"color_exposure": 4, "history_exposure_ratio": 8})
    np.testing.assert_array_equal(own, given)
    assert (results({}, {}) != given).mean() > 0.3


def test_packed_results_and_effects(saved):
    (expected,), (packed,) = (run_all(FRAMES[:1], output_format=each) for each in (None, "rgb10a2"))
    codes = np.dstack([packed >> shift & 1023 for shift in (0, 10, 20, 30)])
    np.testing.assert_allclose(codes, np.float32(expected).clip(0, 1) * (1023, 1023, 1023, 3), atol=1.1)
    (inverted,) = run_all(FRAMES[:1], model=d4r.load(saved, fx="(invert)"))
    assert_close(inverted[..., :3], 1 - np.float32(expected[..., :3]))
    with pytest.raises(d4r.InputError, match="`exposure`, which is a setting of this model"):
        d4r.Engine(d4r.load(saved, fx="(brightness :factor exposure)"), "cpu")


@pytest.mark.full
def test_tensors_on_the_card(cards):
    cards("gfx1030")
    expected = run_all(FRAMES, "hip")
    with d4r.Engine(MODEL, "hip", output_size=OUTPUT) as engine:
        for frame, wanted in zip(FRAMES, expected, strict=True):
            tensors = {role: HipTensor(frame[role]) for role in ("color", "motion", "depth")}
            np.testing.assert_array_equal(read(engine.run(**frame | tensors)), wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sharpness": float("nan")}, "sharpness must be a number"),
        ({"color_exposure": 0}, "color_exposure must be a number from 1e-09"),
        ({"exposure": -1}, "exposure must be a number"),
        ({"pre_exposure": "2"}, "pre_exposure must be a number"),
        ({"exposure": 2, "color_exposure": 2}, "two ways of exposure"),
        (rendered_frame(258, 8, 0), "from 1×1 up to the output's 257×256"),
    ],
)
def test_a_bad_frame_is_refused(change, message):
    with pytest.raises(d4r.InputError, match=message):
        run_all([FRAMES[0] | change], "cpu")


@pytest.mark.parametrize("size", [(255, 256), (256, 8193)])
def test_the_outputs_limits(size):
    with pytest.raises(d4r.InputError, match="from 256 to 8192 for preset K"):
        d4r.Engine(MODEL, "cpu", output_size=size)


def test_frames_json_gives_its_exposure(saved):
    settings = {"color_exposure": 2, "history_exposure_ratio": 2, "network_exposure_scale": 3, "sharpness": 0}
    write_frames({}, settings)
    assert d4r_command("run", "frames.json", "-m", saved, "-o", "out", "--backend", "vulkan").returncode == 0
    expected = run_all([FRAMES[0] | {"color_exposure": 1}, FRAMES[1] | settings])[1]
    np.testing.assert_array_equal(read_picture(Path("out/frame_0001.exr")).colour, expected[..., :3])
    with pytest.raises(d4r.InputError, match=r"`output` must be .* from 256 to 8192"):
        read_sequence(write_frames({}, output=(254, 256)), K_RULES)


@pytest.mark.full
def test_verify_and_bench(saved):
    for command, *options in (["verify"], ["bench", "--size", "128x128", "--frames", "1"]):
        done = d4r_command(command, saved, "--backend", "vulkan", *options)
        assert done.returncode == 0, done.stdout + done.stderr
