"""Other people's weights and pictures, against figures from other people's programs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import d4r
from d4r.formats import package
from d4r.graph.conversions import LUMA
from d4r.media.pictures import read_picture
from d4r.metrics import luma, psnr
from d4r.tools.agreement import agreement
from helpers import d4r_command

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
        image = read_picture(small).colour
        if engine.model.input_channels == 1:
            result = (16 + 219 * np.rint(engine.run(image @ LUMA / 255).clip(0, 1) * 255) / 255) / 255
        else:
            result = luma(engine.run(image) / 255)
        truth = luma(read_picture(large).colour[: result.shape[0], : result.shape[1]] / 255)
        scores.append(psnr(*(np.squeeze(each)[scale:-scale, scale:-scale] for each in (result, truth))))
    return scores


@pytest.mark.parametrize(
    "path", [pytest.param(each, marks=[pytest.mark.full] * ("-" in each)) for each in PATHS]
)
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
    with d4r.Engine(animevideo, "reference") as engine:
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


# Each file's mean on Set5, in dB; for the denoiser, on Set12.
SCORES = {
    "rlfn_s_x2.pth": 38.047,
    "spanx2_ch48.param": 38.070,
    "waifu2x_upconv_7_photo_x2.bin": 37.143,
    "realesr-animevideov3-x2.param": 31.682,
    "realesr-animevideov3-x4.param": 28.250,
    "espcn_x3.onnx": 30.630,
    "bsrn_s_x4.onnx": 32.157,
    "span_ntire24_ch28_x4.pth": 31.739,
    "span_ntire24_ch28_x4_fp16.safetensors": 31.740,
    "4xSPANkendata_fp32.onnx": 27.989,
    "dat_light_x4.pth": 32.571,
    "dncnn_25.pth": 30.432,
}


def load_shared(shared, name, folder):
    path = shared / "models" / name
    if name == "realesr-animevideov3-x2.param":  # Its weights are those of the ×4 model, which are kept once.
        (folder / name).with_suffix(".bin").symlink_to(path.with_name("realesr-animevideov3-x4.bin"))
        path = shutil.copy(path, folder)
    return d4r.load(path)


def is_slow(name, path):
    """Emulated matrix units take most of a minute for the networks that have many kinds of layer."""
    if name.startswith("dat_"):
        return path != "cpu"
    return "-" in path or (name.startswith(("bsrn", "rlfn", "span_")) and path in ("vulkan", "hip"))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param(name, path, marks=[pytest.mark.full] * is_slow(name, path))
        for name in SCORES
        for path in (*PATHS, "hip")
    ],
)
def test_a_model_matches_its_reference_output(shared, tmp_path, cards, name, path):
    model, stem = load_shared(shared, name, tmp_path), Path(name).stem
    source = "input_64x48.png" if model.input_channels == 3 else "input_64x48_gray.png"
    image = read_picture(shared / "models/ref" / source).colour / np.float32(255)
    expected = np.load(shared / f"models/ref/{stem.removesuffix('_fp16')}.npz")["output"].transpose(1, 2, 0)
    cards("gfx1201")
    with d4r.Engine(model, **PATHS.get(path, {"backend": path})) as engine:
        found = agreement(engine.run(image), expected.astype(np.float32), engine.precision)
    # The reference is stored as f16, and one file's weights were rounded after it was made.
    assert (
        found.is_same
        if engine.precision == "f16"
        else found.largest_error <= (15e-4 if "fp16" in name else 6e-4)
    )


def set12_scores(shared, engine):
    scores = []
    for path in sorted((shared / "images/set12").glob("*.png")):
        clean = read_picture(path).colour[..., 0] / 255
        noisy = clean + np.random.RandomState(0).normal(0, 25 / 255, clean.shape)
        scores.append(psnr(np.rint(engine.run(noisy).clip(0, 1) * 255) / 255, clean))
    return scores


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", SCORES)
def test_a_model_scores_its_figure(shared, tmp_path, name, path):
    model = load_shared(shared, name, tmp_path)
    with d4r.Engine(model, **PATHS[path]) as engine:
        score = np.mean((set5_scores if model.scale > 1 else set12_scores)(shared, engine))
    print(f"{name} through {path} on {engine.device_name}: {score:.4f} dB")
    assert score == pytest.approx(SCORES[name], abs=0.02)


def test_the_probes_flag_a_network_that_is_touchy_in_f16(shared, tmp_path):
    for name, safe in (("span_ntire24_ch28_x4.pth", "f32"), ("espcn_x3.onnx", "f16")):
        assert d4r_command("pack", shared / "models" / name, "-o", tmp_path / f"{safe}.d4r").returncode == 0
        assert d4r.load(tmp_path / f"{safe}.d4r").safe_precision == safe


@pytest.mark.parametrize("backend", ["cpu", pytest.param("vulkan", marks=pytest.mark.full)])
@pytest.mark.parametrize(("name", "least"), [("picture", 37.6), ("picture-x4", 31.5)])
def test_the_built_in_upscaler_on_set5(shared, backend, name, least):
    with d4r.Engine(d4r.load(name), backend) as engine:
        assert np.mean(set5_scores(shared, engine)) >= least
