"""Other people's weights and pictures, against figures from other people's programs."""

import numpy as np
import pytest

import d4r
from d4r.formats import package
from d4r.media.pictures import read_picture
from d4r.metrics import luma, psnr
from d4r.runtime.agreement import agreement

SET5 = ["baby", "bird", "butterfly", "head", "woman"]
PATHS = {
    "cpu": {"backend": "cpu"},
    "vulkan": {"backend": "vulkan"},
    "vulkan-plain": {"backend": "vulkan", "matrix_units": False},
    "vulkan-f32": {"backend": "vulkan", "precision": "f32"},
    "wgpu": {"backend": "wgpu"},
    "wgpu-f32": {"backend": "wgpu", "precision": "f32"},
}


@pytest.fixture(scope="module")
def animevideo(shared, tmp_path_factory):
    """By way of a package, so that one package is what every backend runs."""
    path = tmp_path_factory.mktemp("package") / "animevideo.d4r"
    package.write(d4r.load(shared / "models/realesr-animevideov3.pth"), path)
    return d4r.load(path)


def set5_scores(shared, engine):
    scale, scores = engine.model.scale, []
    for name in SET5:
        (small,) = (shared / f"images/set5/LR_x{scale}").glob(f"{name}*")
        (large,) = (shared / "images/set5/HR").glob(f"{name}*")
        result = engine.run(read_picture(small).colour)
        truth = read_picture(large).colour[: result.shape[0], : result.shape[1]]
        scores.append(psnr(*(luma(each / 255)[scale:-scale, scale:-scale] for each in (result, truth))))
    return scores


@pytest.mark.parametrize("path", PATHS)
def test_animevideo_matches_its_reference_output(shared, animevideo, path):
    image = read_picture(shared / "models/ref/input_64x48.png").colour / np.float32(255)
    expected = np.load(shared / "models/ref/realesr-animevideov3_pth.npz")["output"].transpose(1, 2, 0)
    with d4r.Engine(animevideo, **PATHS[path]) as engine:
        found = agreement(engine.run(image), expected.astype(np.float32), engine.precision)
    assert found.is_same
    assert engine.precision == "f16" or found.largest_error <= 6e-4


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_animevideo_on_set5(shared, animevideo, path):
    with d4r.Engine(animevideo, **PATHS[path]) as engine:
        scores = set5_scores(shared, engine)
    print(f"Set5 through {path} on {engine.device_name}: {np.mean(scores):.4f} dB")
    tolerance = 0.02 if engine.precision == "f16" else 0.001
    assert np.mean(scores) == pytest.approx(28.233, abs=tolerance)
    assert scores == pytest.approx([30.985, 29.356, 23.153, 31.046, 26.623], abs=tolerance)


@pytest.mark.full
@pytest.mark.parametrize("path", ["vulkan", "wgpu"])
def test_animevideo_on_a_large_picture_whole_and_tiled(shared, animevideo, path):
    image = np.tile(read_picture(shared / "images/set5/HR/baby.png").colour, (1, 2, 1))[:450, :770]
    with d4r.Engine(animevideo, "cpu") as engine:
        expected = engine.run(image / np.float32(255))
    with d4r.Engine(animevideo, path) as whole, d4r.Engine(animevideo, path, tile=300) as tiled:
        result = whole.run(image)
        np.testing.assert_array_equal(tiled.run(image), result)
    assert agreement(result, expected, "f16").is_same


@pytest.mark.parametrize("backend", ["cpu", "vulkan", "wgpu"])
@pytest.mark.parametrize(
    ("name", "expected"), [("bicubic", 33.678), ("bicubic-x3", 30.404), ("bicubic-x4", 28.431)]
)
def test_bicubic_on_set5(shared, backend, name, expected):
    with d4r.Engine(d4r.load(name), backend) as engine:
        assert np.mean(set5_scores(shared, engine)) == pytest.approx(expected, abs=0.002)


CHECKPOINTS = {
    "span_ntire24_ch28_x4.pth": ("span_ntire24_ch28_x4", "input_64x48.png", 6e-4),
    "span_ntire24_ch28_x4_fp16.safetensors": ("span_ntire24_ch28_x4", "input_64x48.png", 15e-4),
    "dncnn_25.pth": ("dncnn_25", "input_64x48_gray.png", 6e-4),
}


@pytest.mark.parametrize(
    "path", ["cpu", *(pytest.param(each, marks=pytest.mark.full) for each in list(PATHS)[1:])]
)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints_match_their_reference_outputs(shared, name, path):
    reference, source, tolerance = CHECKPOINTS[name]
    image = read_picture(shared / "models/ref" / source).colour / np.float32(255)
    expected = np.load(shared / f"models/ref/{reference}.npz")["output"].transpose(1, 2, 0)
    with d4r.Engine(d4r.load(shared / "models" / name), **PATHS[path]) as engine:
        found = agreement(engine.run(image), expected.astype(np.float32), engine.precision)
    assert found.is_same if engine.precision == "f16" else found.largest_error <= tolerance


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
def test_span_on_set5(shared, path):
    with d4r.Engine(d4r.load(shared / "models/span_ntire24_ch28_x4.pth"), **PATHS[path]) as engine:
        assert np.mean(set5_scores(shared, engine)) == pytest.approx(31.739, abs=0.02)
