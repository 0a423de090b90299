"""ONNX files that sample at computed places, take further inputs or have attention, against PyTorch."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import d4r
from d4r.reference import evaluate
from helpers import d4r_command
from spandrel_networks import network
from test_onnx import through_onnxruntime


class Network(nn.Module):
    def __init__(self, forward, inputs=3, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self._forward = nn.Conv2d(inputs, outputs, 3, padding=1), forward

    def forward(self, *inputs):
        return self._forward(self.conv, *inputs)


def exported(folder, module, inputs, *, is_free=True):
    axes = {name: {2: "height", 3: "width"} for name, each in inputs.items() if is_free and each.numel() > 1}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), folder / "net.onnx", input_names=list(inputs),
            dynamic_axes=axes, opset_version=17, dynamo=False,
        )  # fmt: skip
    return folder / "net.onnx"


def picture(height, width, channels=3):
    return torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(height))


def as_array(tensor):
    return tensor[0].permute(1, 2, 0).detach().numpy()


def loaded(path):
    return d4r.load(path, value_range=1, residual="none")


def flow(is_aligned, **options):
    """Sample as networks for optical flow do, at so many pixels from each pixel."""

    def forward(conv, x):
        height, width = x.shape[2:]
        down, across = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        places = torch.stack([across, down], 0)[None].float() + 8 * conv(x)
        grid = [
            2 * places[:, axis] / (length - 1) - 1 if is_aligned else (2 * places[:, axis] + 1) / length - 1
            for axis, length in enumerate((width, height))
        ]
        return functional.grid_sample(x, torch.stack(grid, 3), align_corners=is_aligned, **options)

    return Network(forward, outputs=2)


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("border", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_grid_sample_in_every_mode(tmp_path, mode, border, is_aligned):
    module = flow(is_aligned, mode=mode, padding_mode=border)
    model, other = loaded(exported(tmp_path, module, {"x": picture(12, 10)})), picture(9, 31)
    np.testing.assert_allclose(evaluate(model.graph, as_array(other)), as_array(module(other)), atol=1e-4)


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("kind", ["flow", "dysample"])
def test_sampling_holds_at_another_size_than_the_exports(tmp_path, kind, is_free):
    torch.manual_seed(0)
    module = flow(True) if kind == "flow" else network("PLKSR.RealPLKSR", dim=8, n_blocks=1, dysample=True)
    for name, weight in module.named_parameters():
        if "offset" in name:
            nn.init.normal_(weight, std=0.3)
    model = loaded(exported(tmp_path, module, {"x": picture(16, 16)}, is_free=is_free))
    for other in (picture(16, 16), picture(21, 150)):
        wanted = module(other)
        if is_free:  # PyTorch's tracer leaves the export's size in DySample, and the file must run as it is.
            wanted = torch.tensor(through_onnxruntime(tmp_path / "net.onnx", other.numpy()))
        np.testing.assert_allclose(evaluate(model.graph, as_array(other)), as_array(wanted), atol=2e-4)


def test_places_keep_their_precision_on_a_gpu(tmp_path):
    """f16 would place the far end of this picture to the nearest pixel."""
    module, wide = flow(False), picture(3, 2000)
    with d4r.Engine(loaded(exported(tmp_path, module, {"x": picture(12, 10)})), "wgpu", "f16") as engine:
        np.testing.assert_allclose(engine.run(as_array(wide)), as_array(module(wide)), atol=0.01)


FURTHER = {
    "plane": (lambda conv, x, level: conv(torch.cat([x, level], 1)), torch.zeros(1, 1, 8, 8)),
    "expanded": (
        lambda conv, x, level: conv(torch.cat([x, level.expand_as(x[:, :1])], 1)),
        torch.zeros(1, 1, 1, 1),
    ),
    "ones": (
        lambda conv, x, level: conv(torch.cat([x, torch.ones_like(x[:, :1]) * level], 1)),
        torch.zeros(1),
    ),
    "factor": (lambda conv, x, level: conv(torch.cat([x, x[:, :1]], 1)) * level, torch.zeros(())),
}


@pytest.mark.parametrize("way", FURTHER)
def test_a_second_input_is_set_by_its_name(tmp_path, way):
    forward, level = FURTHER[way]
    module, other = Network(forward, 4), picture(7, 13)
    path = exported(tmp_path, module, {"x": picture(8, 8), "sigma": level})
    wanted = module(other, torch.full((1, 1, 7, 13) if way == "plane" else level.shape, 0.25))
    for backend in ("cpu", "wgpu"):
        with d4r.Engine(d4r.load(path), backend, "f32") as engine:
            np.testing.assert_allclose(engine.run(as_array(other), sigma=0.25), as_array(wanted), atol=1e-5)
            with pytest.raises(d4r.InputError, match="the model takes `sigma`"):
                engine.run(as_array(other))


def test_a_second_picture_is_padded_like_the_first(tmp_path):
    def forward(conv, x, y):
        return functional.pixel_shuffle(conv(functional.pixel_unshuffle(x - 2 * y, 2)), 2)

    module, first, second = Network(forward, 12, 12), picture(7, 9), picture(8, 9)[:, :, 1:]
    model = d4r.load(exported(tmp_path, module, {"x": picture(8, 8), "y": picture(8, 8)}))
    wanted = module(*(functional.pad(each, (0, 1, 0, 1), "replicate") for each in (first, second)))
    with d4r.Engine(model, "cpu") as engine:
        result = engine.run(as_array(first), other=as_array(second))
    np.testing.assert_allclose(result, as_array(wanted)[:7, :9], atol=1e-5)


def test_a_denoisers_last_channel_is_found_to_be_its_noise_level(tmp_path):
    def forward(conv, x):
        blurred = functional.avg_pool2d(x[:, :3], 3, 1, 1, count_include_pad=False)
        return x[:, :3] + (blurred - x[:, :3]) * (12 * x[:, 3:]).clamp(max=1)

    module, planes = Network(forward), picture(8, 8, 4)
    planes[:, 3] = 10 / 255
    path, wanted = exported(tmp_path, module, {"x": planes}), as_array(module(planes))
    np.testing.assert_allclose(
        evaluate(d4r.load(path).graph, as_array(planes)[..., :3], noise=10), wanted, atol=1e-5
    )
    assert d4r.load(path, noise_plane=False).input_channels == 4


def test_another_network_gets_a_noise_plane_only_if_the_level_is_set(tmp_path):
    module, planes = Network(lambda conv, x: conv(x) + 0.5, 4), picture(8, 8, 4)
    planes[:, 3] = 30 / 255
    path = exported(tmp_path, module, {"x": planes})
    assert d4r.load(path).input_channels == 4
    Image.fromarray(np.uint8(np.rint(as_array(planes)[..., :3] * 255))).save(tmp_path / "in.png")
    done = d4r_command(
        "run",
        tmp_path / "in.png",
        "-o",
        tmp_path / "out.png",
        "-m",
        path,
        "--set",
        "noise=30",
        "--backend",
        "cpu",
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(
        Image.open(tmp_path / "out.png"), as_array(module(planes)).clip(0, 1) * 255, atol=1.5
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SwinIR", {"img_size": 16, "embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8}),
        ("DAT", {"embed_dim": 32, "depth": [2], "num_heads": [2]}),
    ],
)
def test_a_transformer_is_sent_to_its_checkpoint(tmp_path, kind, settings):
    done = d4r_command("inspect", exported(tmp_path, network(kind, **settings), {"x": picture(16, 16)}))
    assert done.returncode == 2 and "it has attention" in done.stderr and ".pth" in done.stderr


def test_layers_on_constants_are_folded(tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 3), nn.GELU())
    module = Network(lambda conv, x: conv(x) + layers(torch.ones(1, 2))[..., None, None])
    module.layers, other = layers, picture(5, 6)
    model = loaded(exported(tmp_path, module, {"x": picture(8, 8)}))
    np.testing.assert_allclose(evaluate(model.graph, as_array(other)), as_array(module(other)), atol=1e-5)
