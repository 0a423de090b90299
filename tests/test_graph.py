"""Inference, and the reference against the definitions written out as loops."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import d4r
from d4r.graph import (
    Canvas,
    Channels,
    Conv,
    Elementwise,
    FrameValues,
    Graph,
    GraphBuilder,
    Input,
    Length,
    Node,
    PixelShuffle,
    Pool,
    Resize,
    Sizes,
)
from d4r.graph.ops import FUNCTION_ARITY
from d4r.reference import evaluate, run_node
from d4r.testing.graphs import Sketch, compact, picture, random_model


def apply(op, *inputs):
    size = inputs[0].shape[1::-1]
    return run_node(op, inputs, FrameValues(Sizes(size, size)))[0]


def test_reach_is_counted_in_input_pixels():
    net = Sketch(3)
    x = net.shuffle(net.conv(net.input, 12, 5, 1), 2)
    net.conv(net.conv(net.conv(x, 4), 4), 4)
    graph = net.model().graph
    assert (graph.scale, graph.reach, graph.output_channels) == (2, 4, 4)


@settings(max_examples=60)
@given(st.integers(0, 10_000))
def test_shapes_and_reach_hold_for_the_reference(seed):
    graph = random_model(seed).graph
    size = 2 * min(graph.reach, 20) + 5
    image = picture(graph, size, size)
    before = evaluate(graph, image)
    assert before.shape == (size * graph.scale, size * graph.scale, graph.output_channels)
    image[size // 2, size // 2] += 1
    changed = np.argwhere(np.abs(evaluate(graph, image) - before).max(axis=2) > 1e-6) // graph.scale
    is_local = all(axis.is_local for axis in graph.axes)
    assert not is_local or (np.abs(changed - size // 2) <= graph.reach).all()


def test_unused_nodes_are_dropped():
    net = Sketch(3)
    net.conv(net.input, 4)
    net.resize(net.input, 2)
    assert [node.op.kind for node in net.model().graph.nodes] == ["input", "resize"]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (Conv(np.ones((1, 3, 65, 1), np.float32)), "from 1 to 64"),
        (Conv(np.ones((4, 1, 1, 1), np.float32), groups=3), "do not make 3 equal groups"),
        (Conv(np.ones((1, 3, 1, 1), np.float32), stride=(0, 1)), "stride must be"),
        (Pool("max", (2, 2), padding=(2, 0, 0, 0)), "narrower than its window"),
        (Channels((0, 3)), "indices must be"),
        (Canvas((Length(), Length.fixed(0))), "no pixels"),
        (PixelShuffle(2), "do not fill 2×2 blocks"),
        (Resize(0, "nearest"), "factor must be a whole number"),
        (Resize(2, "lanczos"), "unknown mode"),
        (Elementwise("add"), "takes 2 inputs"),
        (Elementwise("relu", np.ones(3, np.float32)), "takes no constant"),
        (Input(3), "takes 0 inputs"),
    ],
)
def test_a_senseless_layer_is_refused_by_name(op, message):
    builder = GraphBuilder(3)
    with pytest.raises(d4r.InputError, match=f"'culprit'.*{message}"):
        builder.add(op, builder.input, name="culprit")


def test_names_are_unique():
    with pytest.raises(d4r.InputError, match="same name"):
        Graph([Node("a", Input(1)), Node("a", Elementwise("relu"), ("a",))])


def test_convolution_by_its_definition():
    random = np.random.default_rng(0)
    source, weight, bias = (random.random(shape, np.float32) for shape in ((4, 6, 2), (3, 2, 3, 5), 3))
    expected = np.tile(bias, (4, 6, 1))
    for y, x, dy, dx in itertools.product(range(4), range(6), range(-1, 2), range(-2, 3)):
        if 0 <= y + dy < 4 and 0 <= x + dx < 6:
            expected[y, x] += weight[:, :, dy + 1, dx + 2] @ source[y + dy, x + dx]
    np.testing.assert_allclose(apply(Conv(weight, bias), source), expected, rtol=1e-5)


def test_pixel_shuffle_is_in_pytorchs_order():
    result = apply(PixelShuffle(2), np.arange(8, dtype=np.float32).reshape(1, 1, 8))
    assert result.tolist() == [[[0, 4], [1, 5]], [[2, 6], [3, 7]]]


def test_bicubic_weights_and_mirrored_edge():
    row = np.float32([128, 0, 0, 0, 0, 128, 0, 0, 0]).reshape(1, -1, 1)
    result = apply(Resize(2, "bicubic"), row)[0, :, 0]
    assert result.tolist() == [140, 102, 26, -9, -3, 0, 0, -3, -9, 29, 111, 111, 29, -9, -3, 0, 0, 0]


def test_functions_at_known_points():
    """The others are held to ONNX's own cases."""
    expected = {
        "add": [1, 4],
        "sub": [-5, -2],
        "mul": [-6, 3],
        "prelu": [-6, 1],
        "relu": [0, 1],
        "sigmoid": [0.119203, 0.731059],
        "silu": [-0.238406, 0.731059],
    }
    operands = np.float32([[-2, 1], [3, 3]])
    for name, values in expected.items():
        np.testing.assert_allclose(
            apply(Elementwise(name), *operands[: FUNCTION_ARITY[name]]), values, atol=1e-6
        )


def test_the_reference_keeps_to_its_budget():
    model = compact(features=32)
    image = picture(model.graph, 500, 400, "uint8")
    with d4r.Engine(model, "reference") as engine:
        whole = engine.run(image)
    out = np.empty_like(whole)
    with d4r.Engine(model, "reference", memory=16_000_000) as engine:
        tracemalloc.start()
        engine.run(image, out=out)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 16_000_000
    assert np.abs(out.astype(int) - whole).max() <= 1
