"""Checkpoints made here, in each spelling that trainers use. Real ones are in test_real_models.py."""

import re

import numpy as np
import pytest

import d4r
from d4r import reference
from d4r.formats import package
from d4r.graph import Conv
from d4r.plugin import model_from_weights
from d4r.reference.windows import convolve
from d4r.testing.graphs import picture


class Weights(dict):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def conv(self, name, inputs, outputs, size=3):
        deviation = 1 / (size * inputs**0.5)
        self[f"{name}.weight"] = self.random.normal(0, deviation, (outputs, inputs, size, size)).astype("f4")
        self[f"{name}.bias"] = self.random.normal(0, 0.1, outputs).astype("f4")


def result(weights):
    model = model_from_weights("test", weights)
    return reference.evaluate(model.graph, picture(model.graph, 7, 5))


def span(blocks=2, width=5, scale=3, branches=False):
    weights = Weights()
    layers = [f"block_{number}.c{part}_r" for number in range(1, blocks + 1) for part in (1, 2, 3)]
    for layer in ("conv_1", *layers, "conv_2"):
        inputs = 3 if layer == "conv_1" else width
        weights.conv(f"{layer}.eval_conv", inputs, width)
        if branches:
            weights.conv(f"{layer}.conv.0", inputs, 2 * inputs, 1)
            weights.conv(f"{layer}.conv.1", 2 * inputs, 2 * width)
            weights.conv(f"{layer}.conv.2", 2 * width, width, 1)
            weights.conv(f"{layer}.sk", inputs, width, 1)
    weights.conv("conv_cat", 4 * width, width, 1)
    weights.conv("upsampler.0", width, 3 * scale**2)
    return weights


def rrdb(blocks=2, doublings=2, inputs=3, width=4, growth=3):
    weights = Weights()
    weights.conv("conv_first", inputs, width)
    for block, dense, number in np.ndindex(blocks, 3, 5):
        name = f"body.{block}.rdb{dense + 1}.conv{number + 1}"
        weights.conv(name, width + number * growth, growth if number < 4 else width)
    for name in ("conv_body", *(f"conv_up{number + 1}" for number in range(doublings)), "conv_hr"):
        weights.conv(name, width, width)
    weights.conv("conv_last", width, 3)
    return weights


def rlfn(blocks=2, width=6, scale=3):
    weights = Weights()
    weights.conv("conv_1", 3, width)
    for block in (f"block_{number + 1}" for number in range(blocks)):
        for name, *sizes in (("c1_r", width, 7), ("c2_r", 7, 7), ("c3_r", 7, width), ("c5", width, width, 1)):
            weights.conv(f"{block}.{name}", *sizes)
        for name, *sizes in (
            ("1", width, 4, 1),
            ("_f", 4, 4, 1),
            ("2", 4, 4),
            ("3", 4, 4),
            ("4", 4, width, 1),
        ):
            weights.conv(f"{block}.esa.conv{name}", *sizes)
    weights.conv("conv_2", width, width)
    weights.conv("upsampler.0", width, 3 * scale**2)
    return weights


def respelt(weights, *rules):
    for pattern, spelling in rules:
        weights = {re.sub(pattern, spelling, name): array for name, array in weights.items()}
    return weights


@pytest.mark.parametrize(("blocks", "scale"), [(1, 1), (3, 4)])
def test_span_is_recognised_and_packs(tmp_path, blocks, scale):
    model = model_from_weights(
        "test", {f"params_ema.{name}": each for name, each in span(blocks, 6, scale).items()}
    )
    package.write(model, tmp_path / "span.d4r")
    loaded = d4r.load(tmp_path / "span.d4r")
    assert (loaded.architecture, loaded.scale, loaded.reach) == ("SPAN", scale, 3 * blocks + 3)


def test_span_folds_its_training_branches():
    weights = span(branches=True)
    graph = model_from_weights("test", weights).graph
    image = picture(graph, 7, 5)

    def branch(name, source):
        return convolve(Conv(weights[f"conv_1.{name}.weight"], weights[f"conv_1.{name}.bias"]), source)

    # The branches pad first, so the first one's bias reaches the border.
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    expected = branch("conv.2", branch("conv.1", branch("conv.0", padded)))[1:-1, 1:-1] + branch("sk", image)
    (folded,) = (node.op for node in graph.nodes if node.name == "conv_1")
    np.testing.assert_allclose(convolve(folded, image), expected, atol=1e-5)


@pytest.mark.parametrize("doublings", [0, 1, 2, 3])
def test_every_spelling_of_rrdb_gives_one_picture(doublings):
    weights = rrdb(doublings=doublings)
    expected = result(weights)
    assert expected.shape == (5 << doublings, 7 << doublings, 3)
    second = [
        (r"body\.(\d)\.rdb", r"RRDB_trunk.\1.RDB"),
        ("conv_body", "trunk_conv"),
        ("conv_up", "upconv"),
        ("conv_hr", "HRconv"),
    ]
    first = [
        ("conv_first", "model.0"),
        (r"^body\.(\d)\.rdb(\d)\.(conv\d)", r"model.1.sub.\1.RDB\2.\3.0"),
        ("conv_body", "model.1.sub.2"),
        (r"conv_up(\d)", lambda found: f"model.{3 * int(found[1])}"),
        ("conv_hr", f"model.{3 * doublings + 2}"),
        ("conv_last", f"model.{3 * doublings + 4}"),
    ]
    for rules in (first, second):
        np.testing.assert_array_equal(result(respelt(weights, *rules)), expected)


def esrgan_in_pytorch(weights, image, blocks):
    """The generator of Wang et al., "ESRGAN" (2018): dense blocks in threes, with residuals scaled by 0.2."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    def conv(name, x):
        weight, bias = (torch.from_numpy(weights[f"{name}.{each}"]).double() for each in ("weight", "bias"))
        return functional.conv2d(x, weight, bias, padding=1)

    def activated(name, x):
        return functional.leaky_relu(conv(name, x), 0.2)

    def dense(name, x):
        joined = x
        for number in range(1, 5):
            joined = torch.cat([joined, activated(f"{name}.conv{number}", joined)], 1)
        return x + 0.2 * conv(f"{name}.conv5", joined)

    x = first = conv("conv_first", torch.from_numpy(image).double().permute(2, 0, 1)[None])
    for block in (f"body.{number}" for number in range(blocks)):
        x = x + 0.2 * dense(f"{block}.rdb3", dense(f"{block}.rdb2", dense(f"{block}.rdb1", x)))
    x = first + conv("conv_body", x)
    for name in ("conv_up1", "conv_up2"):
        x = activated(name, functional.interpolate(x, scale_factor=2, mode="nearest"))
    return conv("conv_last", activated("conv_hr", x))[0].permute(1, 2, 0).float().numpy()


@pytest.mark.parametrize(
    ("backend", "sizes"),
    [
        ("cpu", {"blocks": 3, "width": 64, "growth": 32}),
        pytest.param("vulkan", {"blocks": 2, "width": 16, "growth": 8}, marks=pytest.mark.full),
    ],
)
def test_rrdb_gives_pytorchs_values(backend, sizes):
    weights = rrdb(**sizes)
    model = model_from_weights("test", weights)
    image = picture(model.graph, 19, 14)
    expected = esrgan_in_pytorch(weights, image, sizes["blocks"])
    assert expected.std() > 0.1
    with d4r.Engine(model, backend, "f32") as engine:
        np.testing.assert_allclose(engine.run(image), expected, atol=2e-5)


@pytest.mark.parametrize(("inputs", "scale"), [(12, 2), (48, 1)])
def test_rrdb_may_start_with_an_unshuffle(inputs, scale):
    assert result(rrdb(blocks=1, inputs=inputs)).shape == (5 * scale, 7 * scale, 3)


def test_rlfn_takes_pictures_smaller_than_its_pooling():
    graph = model_from_weights("test", rlfn()).graph
    image = picture(graph, 7, 5)
    padded = reference.evaluate(graph, np.pad(image, ((0, 10), (0, 8), (0, 0)), "edge"))
    np.testing.assert_array_equal(reference.evaluate(graph, image), padded[:15, :21])


def test_dncnn_takes_its_result_from_the_input():
    weights = Weights()
    for place, (inputs, outputs) in enumerate([(3, 4), (4, 4), (4, 3)]):
        weights.conv(f"model.{2 * place}", inputs, outputs)
    weights["model.4.weight"][...] = 0
    image = picture(model_from_weights("test", weights).graph, 7, 5)
    np.testing.assert_allclose(result(weights), image - weights["model.4.bias"], atol=1e-6)


def without(weights, name):
    return {each: array for each, array in weights.items() if each != name}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (span() | {"block_1.attention.weight": np.ones(3)}, "has no 'block_1.attention.weight'"),
        (without(span(), "block_2.c3_r.eval_conv.weight"), "lacks the convolution 'block_2.c3_r'"),
        (without(span(branches=True), "conv_2.conv.1.bias"), "branches of 'conv_2' do not fit"),
        (
            span() | {"upsampler.0.weight": np.ones((10, 5, 3, 3)), "upsampler.0.bias": np.ones(10)},
            "no enlargement",
        ),
        (without(rlfn(), "block_2.esa.conv4.weight"), "lacks the convolution 'block_2.esa.conv4'"),
        ({"encoder.weight": np.ones(3)}, "Export it to ONNX"),
        (rrdb() | {"body.1.rdb2.conv6.weight": np.ones((3, 4, 1, 1))}, "variant is not supported"),
    ],
)
def test_a_variant_or_a_damaged_checkpoint_is_refused(weights, message):
    with pytest.raises(d4r.InputError, match=message):
        model_from_weights("test", weights)
