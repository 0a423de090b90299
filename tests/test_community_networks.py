"""Checkpoints of the community's architectures, against spandrel's networks with the same seeded weights."""

import functools

import numpy as np
import pytest
import torch
from PIL import Image

import d4r
from d4r import reference
from d4r.formats import onnx_export, package
from d4r.loading.checkpoint import model_from_weights
from d4r.metrics import psnr
from d4r.tools.probes import natural_picture
from helpers import d4r_command
from spandrel_networks import expected, seeded_weights, spandrel
from test_onnx_export import exported

SWIN = {"img_size": 32, "embed_dim": 24, "depths": [2], "num_heads": [2], "window_size": 8, "mlp_ratio": 2}
OBLONG = {"img_size": 32, "embed_dim": 48, "depth": [3, 2], "num_heads": [4, 2], "split_size": [4, 8]}
PLK = {"dim": 16, "n_blocks": 2, "upscaling_factor": 2}

# d4r's name → spandrel's class, the settings of all variants, and each variant's own.
FAMILIES = {
    "SwinIR": ("SwinIR", SWIN, {
        "light": {"upscale": 3, "upsampler": "pixelshuffledirect", "depths": [3, 2], "num_heads": [2, 3]},
        "classic": {"upscale": 4, "upsampler": "pixelshuffle"},
        "real": {"upscale": 4, "upsampler": "nearest+conv", "resi_connection": "3conv"},
        "real-x8": {"upscale": 8, "upsampler": "nearest+conv"},
        "unshuffled": {"upscale": 4, "upsampler": "nearest+conv", "start_unshuffle": 2},
        "denoiser": {"in_chans": 1},
        "jpeg": {"window_size": 7, "img_size": 28, "img_range": 255},
    }),
    "HAT": ("HAT", SWIN | {"squeeze_factor": 6, "upsampler": "pixelshuffle"}, {
        "classic": {"upscale": 2},
        "plain": {"upscale": 3, "resi_connection": "identity", "overlap_ratio": 0.25},
        "bare": {"upscale": 1, "qkv_bias": False, "patch_norm": False, "in_chans": 1},
    }),
    "DRCT": ("DRCT", SWIN | {"embed_dim": 36, "num_heads": [6], "upsampler": "pixelshuffle"}, {
        "classic": {"upscale": 2},
        "unshifted": {"upscale": 3, "img_size": 8, "resi_connection": "identity", "gc": 12},
    }),
    "SRFormer": ("SRFormer", SWIN, {
        "light": {"upscale": 2, "upsampler": "pixelshuffledirect"},
        "odd-shift": {"upscale": 2, "upsampler": "pixelshuffle", "window_size": 10, "img_size": 30},
        "real": {"upscale": 4, "upsampler": "nearest+conv", "resi_connection": "3conv"},
        "denoiser": {"qkv_bias": False},
    }),
    "DAT": ("DAT", OBLONG | {"expansion_factor": 2}, {
        "classic": {"upscale": 2},
        "light": {"upscale": 3, "upsampler": "pixelshuffledirect", "resi_connection": "3conv"},
        "bare": {"upscale": 4, "qkv_bias": False, "in_chans": 1, "split_size": [8, 16], "depth": [1]},
    }),
    "RGT": ("RGT", OBLONG | {"mlp_ratio": 2}, {
        "classic": {"upscale": 2},
        "square": {"upscale": 3, "resi_connection": "3conv", "split_size": [4, 4], "c_ratio": 0.25},
    }),
    "OmniSR": ("OmniSR", {"num_feat": 24, "up_scale": 2}, {
        "classic": {"res_num": 2},
        "deep": {"block_num": 2, "window_size": 6, "up_scale": 3, "bias": False},
        "no-biases": {"pe": False, "num_in_ch": 1, "num_out_ch": 1},
    }),
    "RealPLKSR": ("PLKSR.RealPLKSR", PLK, {
        "classic": {},
        "layer-norm": {"layer_norm": True, "use_ea": False, "kernel_size": 13},
        "dysample": {"dysample": True, "upscaling_factor": 4},
        "dysample-x3": {"dysample": True, "upscaling_factor": 3},
        "dysample-x1": {"dysample": True, "upscaling_factor": 1},
    }),
    "PLKSR": ("PLKSR", PLK, {
        "classic": {"ccm_type": "DCCM"},
        "sparse": {"lk_type": "SparsePLK", "use_ea": False},
        "oblong": {"lk_type": "RectSparsePLK", "ccm_type": "ICCM"},
    }),
    "MoSR": ("MoSR", {"dim": 16, "n_block": 2, "upscale": 2}, {
        "classic": {},
        "ensemble": {"upsampler": "gps", "upscale": 3, "expansion_ratio": 1},
        "dysample": {"upsampler": "dys", "conv_ratio": 0.5, "kernel_size": 5},
    }),
    "Real-CUGAN": ("RealCUGAN.UpCunet{}", {}, {
        "2x": {}, "3x": {"pro": True}, "4x": {"pro": True}, "2x_fast": {},
    }),
    "RCAN": ("RCAN", {"n_resgroups": 2, "n_resblocks": 2, "n_feats": 16, "reduction": 4}, {
        "classic": {"scale": 3},
        "unshuffled": {"scale": 2, "norm": False, "unshuffle_mod": True},
        "grey": {"scale": 4, "norm": False, "n_colors": 1, "kernel_size": 5},
    }),
    "SAFMN": ("SAFMN", {"n_blocks": 2}, {"classic": {"dim": 36}}),
    "Swift-SRGAN": ("SwiftSRGAN", {"num_channels": 16, "num_blocks": 2}, {"classic": {}}),
    "RRDBNet": ("ESRGAN", {"num_filters": 16, "num_blocks": 2, "scale": 2}, {"plus": {"plus": True}}),
    "DnCNN": ("DnCNN", {"nc": 16, "nb": 5}, {
        "batch-norms": {},
        "told": {"in_nc": 4, "out_nc": 3, "mode": "FDnCNN", "act_mode": "R", "nb": 8},
    }),
    "DRUNet": ("DRUNet", {"in_nc": 4, "out_nc": 3, "nc": [8, 16, 24, 32], "nb": 2}, {
        "classic": {},
        "pooled": {"downsample_mode": "avgpool", "upsample_mode": "upconv", "in_nc": 2, "out_nc": 1},
        "shuffled": {"upsample_mode": "pixelshuffle"},
    }),
}  # fmt: skip
VARIANTS = [f"{family}/{variant}" for family, (*_, variants) in FAMILIES.items() for variant in variants]


@functools.cache
def checkpoint(name):
    family, variant = name.split("/")
    kind, common, variants = FAMILIES[family]
    weights = seeded_weights(kind.format(variant), **common | variants[variant])
    model = model_from_weights(name, {key: each.numpy() for key, each in weights.items()})
    assert model.architecture == family
    return model, weights


def case(name, width=45, height=41):
    model, weights = checkpoint(name)
    picture = natural_picture(model.input_channels, width, height)
    return model, picture, expected(weights, picture)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_reference_gives_spandrels_picture(name):
    model, picture, wanted = case(name)
    np.testing.assert_allclose(reference.evaluate(model.graph, picture), wanted, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["vulkan", "wgpu"])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_device_gives_spandrels_picture(name, backend):
    model, picture, wanted = case(name)
    with d4r.Engine(model, backend, "f32") as exact, d4r.Engine(model, backend) as usual:
        np.testing.assert_allclose(exact.run(picture), wanted, atol=1e-3)
        assert psnr(usual.run(picture).clip(0, 1), wanted.clip(0, 1), 1) >= 50


@pytest.mark.full
@pytest.mark.parametrize("name", VARIANTS)
def test_cpu_and_the_onnx_export_give_spandrels_picture(tmp_path, name):
    model, picture, wanted = case(name)
    with d4r.Engine(model, "cpu") as engine:
        np.testing.assert_allclose(engine.run(picture), wanted, atol=1e-4)
    np.testing.assert_allclose(exported(model)(picture, **model.graph.defaults), wanted, atol=1e-4)
    if not any("attention" in node.op.kind for node in model.graph.nodes):
        (tmp_path / "net.onnx").write_bytes(onnx_export.write(model))
        again = d4r.load(tmp_path / "net.onnx", value_range=1, residual="none").graph
        np.testing.assert_allclose(
            reference.evaluate(again, picture, **model.graph.defaults), wanted, atol=1e-4
        )


@pytest.mark.parametrize("name", ["OmniSR/deep", "RGT/classic", "RealPLKSR/dysample-x3", "DRUNet/pooled"])
def test_a_package_keeps_the_network(tmp_path, name):
    model, picture, wanted = case(name)
    package.write(model, tmp_path / "packed.d4r")
    np.testing.assert_allclose(
        reference.evaluate(d4r.load(tmp_path / "packed.d4r").graph, picture), wanted, atol=1e-4
    )


@pytest.mark.parametrize("name", [f"{family}/{next(iter(each[2]))}" for family, each in FAMILIES.items()])
def test_a_single_pixel_is_enlarged(name):
    model, _ = checkpoint(name)
    result = reference.evaluate(model.graph, np.full((1, 1, model.input_channels), 0.5, np.float32))
    assert result.shape[:2] == (model.scale,) * 2 and np.isfinite(result).all()


@pytest.mark.parametrize(
    "name",
    [
        "SwinIR/jpeg",
        "HAT/classic",
        "SRFormer/odd-shift",
        "DAT/classic",
        "RGT/classic",
        "OmniSR/no-biases",
        "MoSR/dysample",
        "Real-CUGAN/3x",
        "SAFMN/classic",
    ],
)
def test_tiles_give_the_whole_pictures_result(name):
    model, picture, wanted = case(name, 139, 101)
    with d4r.Engine(model, "cpu", tile=50) as engine:
        np.testing.assert_allclose(engine.run(picture), wanted, atol=1e-4)


def test_rgt_reduces_a_large_picture_further():
    weights = seeded_weights(
        "RGT", **OBLONG | {"embed_dim": 32, "depth": [2], "num_heads": [2], "upscale": 1}
    )
    model = model_from_weights("large", {key: each.numpy() for key, each in weights.items()})
    picture = natural_picture(3, 1030, 130)
    np.testing.assert_allclose(
        reference.evaluate(model.graph, picture), expected(weights, picture), atol=1e-4
    )


def test_the_noise_level_is_set(tmp_path):
    model, weights = checkpoint("DRUNet/classic")
    torch.save(weights, tmp_path / "drunet.pth")
    picture = (natural_picture(3, 24, 16) * 255).astype(np.uint8)
    Image.fromarray(picture).save(tmp_path / "in.png")
    done = d4r_command(
        "run",
        tmp_path / "in.png",
        "-o",
        tmp_path / "out.png",
        "-m",
        tmp_path / "drunet.pth",
        "--set",
        "noise=50",
        "--backend",
        "cpu",
    )
    assert done.returncode == 0, done.stderr
    planes = torch.tensor(np.dstack([picture, np.full((16, 24), 50)]) / 255).float().permute(2, 0, 1)[None]
    with torch.no_grad():
        wanted = (
            spandrel.ModelLoader()
            .load_from_state_dict(weights)
            .model(planes)[0]
            .permute(1, 2, 0)
            .clamp(0, 1)
            .numpy()
        )
    np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "out.png")), wanted * 255, atol=0.51)
    assert np.abs(reference.evaluate(model.graph, picture / np.float32(255)).clip(0, 1) - wanted).max() > 0.01


@pytest.mark.parametrize(
    ("kind", "settings", "family"),
    [
        ("Swin2SR", SWIN, "Swin2SR"),
        ("SCUNet", {"config": [1] * 7}, "SCUNet"),
        ("NAFNet", {"middle_blk_num": 1}, "NAFNet"),
        ("SAFMNBCIE", {"dim": 8, "n_blocks": 1}, "SAFMN BCIE"),
        ("MoESR", {"dim": 16, "n_blocks": 1, "n_block": 1}, "MoESR"),
        ("FDAT", {"embed_dim": 16, "num_groups": 1}, "FDAT"),
    ],
)
def test_a_family_that_does_not_run_is_named(kind, settings, family):
    weights = {f"params.{key}": each.numpy() for key, each in seeded_weights(kind, **settings).items()}
    with pytest.raises(d4r.InputError, match=f"checkpoint of {family}, which d4r does not run"):
        model_from_weights("other", weights)


def test_an_unknown_transformer_is_not_sent_to_onnx():
    with pytest.raises(d4r.InputError, match="ONNX export would not run"):
        model_from_weights("other", {"blocks.0.qkv.weight": np.ones((6, 2), np.float32)})


@pytest.mark.parametrize("name", [f"{family}/{next(iter(each[2]))}" for family, each in FAMILIES.items()])
def test_a_damaged_checkpoint_is_refused_or_runs(name):
    """A tensor is dropped, cut short or flattened. The plugin's crash would be reported as such."""
    whole, random = {key: each.numpy() for key, each in checkpoint(name)[1].items()}, np.random.default_rng(0)
    for at, key in enumerate(random.choice(list(whole), 18)):
        changed = [None, np.atleast_1d(whole[key])[:-1], whole[key].ravel()][at % 3]
        weights = {name: each for name, each in (whole | {key: changed}).items() if each is not None}
        try:
            assert model_from_weights("damaged", weights).scale
        except d4r.InputError as error:
            assert "plugin failed" not in str(error), key


@pytest.mark.parametrize("mark", [1, True])
def test_real_cugans_mark_may_be_a_plain_number(tmp_path, mark):
    _, picture, wanted = case("Real-CUGAN/3x")
    torch.save(checkpoint("Real-CUGAN/3x")[1] | {"pro": mark}, tmp_path / "pro.pth")
    model = d4r.load(tmp_path / "pro.pth", value_range=1, residual="none")
    np.testing.assert_allclose(reference.evaluate(model.graph, picture), wanted, atol=1e-4)
