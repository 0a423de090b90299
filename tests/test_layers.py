"""What `Layers` gives a plugin's architecture, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import d4r
from d4r import plugin
from d4r.reference import evaluate
from helpers import ROOT

RANDOM = np.random.default_rng(0)
PICTURE = RANDOM.random((8, 12, 6), np.float32)
TENSOR = torch.tensor(PICTURE).permute(2, 0, 1)[None]
KERNEL = RANDOM.normal(0, 0.2, (6, 6, 3, 3)).astype(np.float32)


def result(make, **weights):
    net = plugin.Layers({f"{name}.weight": each for name, each in weights.items()}, 6)
    return evaluate(net.model("test", make(net, net.input)).graph, PICTURE)


def assert_equals(actual, tensor):
    np.testing.assert_allclose(actual, tensor[0].permute(1, 2, 0), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"padding": 1, "stride": 1}, {"padding": [2, 1], "dilation": (2, 1)}, {"padding": 2, "dilation": 2}],
)
def test_settings_may_be_plain_numbers(settings):
    actual = result(lambda net, x: net.conv(x, "layer", **settings), layer=KERNEL)
    assert_equals(actual, functional.conv2d(TENSOR, torch.tensor(KERNEL), **settings))


def test_one_factor_scales_both_axes():
    assert_equals(result(lambda net, x: net.scale(x, 2)), functional.interpolate(TENSOR, scale_factor=2))


@pytest.mark.parametrize("make", [lambda net, x: net.scale(x, "twice"), lambda net, x: net.pad(x, (1, 2, 3))])
def test_other_settings_are_explained(make):
    with pytest.raises(d4r.InputError, match="must be one number"):
        result(make)


def test_attention_takes_heads_of_any_width():
    bias = RANDOM.normal(0, 1, (2, 16, 16)).astype(np.float32)
    tokens = TENSOR.reshape(2, 3, 2, 4, 3, 4).permute(2, 4, 0, 3, 5, 1).reshape(6, 2, 16, 3)
    wanted = functional.scaled_dot_product_attention(tokens, tokens, tokens, torch.tensor(bias))
    actual = result(lambda net, x: net.attention(x, x, x, window=4, bias=bias))
    assert_equals(actual, wanted.reshape(2, 3, 2, 4, 4, 3).permute(2, 5, 0, 3, 1, 4).reshape(1, 6, 8, 12))


def test_attention_across_channels_takes_heads_of_any_width():
    lines, temperatures = TENSOR.reshape(2, 3, -1), np.array([2, 5], np.float32)
    unit = functional.normalize(lines, dim=2)
    wanted = (unit @ unit.mT * torch.tensor(temperatures)[:, None, None]).softmax(2) @ lines
    assert_equals(
        result(lambda net, x: net.channel_attention(x, x, x, temperatures)), wanted.reshape(TENSOR.shape)
    )


def test_sampling_a_whole_pixel_away_moves_the_picture():
    actual = result(lambda net, x: net.sample(x, net.affine(net.pick(x, [0, 1]), 0, [1, 0])))
    assert_equals(actual, functional.pad(TENSOR, (-1, 1, 0, 0), "replicate"))


def test_the_docs_name_every_method():
    text = (ROOT / "docs/plugins.md").read_text()
    assert [name for name in dir(plugin.Layers) if not name.startswith("_") and f"`{name}(" not in text] == []
