import re
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import goldens
from d4r import reference
from d4r.formats.raw_weights import read_layer
from d4r.graph import FrameValues, Graph, Input, Node, Sizes, TokenExpand, TokenMerge
from d4r.networks.temporal import KINDS, LAYERS
from d4r.reference import bands
from d4r.reference.primitives import blend_gate, sigmoid
from d4r.reference.tokens import attention_shares
from d4r.testing.random_presets import random_fp8, random_layer

EVERY_F16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FRAME = FrameValues(Sizes((64, 64), (64, 64)))


def assert_golden(case, **options):
    results = reference.run(case.graph, case.inputs, case.frame, **options)
    for name, expected in case.expected.items():
        assert_array_equal(case.known(name, results[name]), expected, strict=True)


@pytest.mark.parametrize(("kind", "shift_x", "shift_y"), goldens.LAYERS)
def test_layers_match_the_goldens(shared, kind, shift_x, shift_y):
    assert_golden(goldens.layer_case(shared, kind, shift_x, shift_y))


@pytest.mark.parametrize(("kind", "shift_x", "shift_y"), goldens.STEPPED_LAYERS)
def test_stepped_layers_match_the_goldens(shared, kind, shift_x, shift_y):
    assert_golden(goldens.layer_case(shared, kind, shift_x, shift_y, exact=True), exact=True)


@pytest.mark.parametrize("name", goldens.PRODUCTS)
def test_products_match_the_goldens(shared, name):
    assert_golden(goldens.product_case(shared, name))


def captured_weights(shared):
    """Of the first frame's ten layers, which follow its input stage."""
    with tarfile.open(shared / "golden/swin/capture-m.tar.xz") as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
    for name in sorted(name for name in files if name.endswith("manifest.txt"))[1:11]:
        allocation, offset = re.search(r"^pointer 0 (\d+) (\d+)", files[name].decode(), re.MULTILINE).groups()
        yield files[name.replace("manifest.txt", f"alloc-{allocation}.bin")][int(offset) :]


@pytest.mark.parametrize("number", [0, 1])
def test_ten_chained_layers_match_the_goldens(shared, number):
    data = goldens.arrays(shared, "network-m")
    nodes, source, skips = [Node("tokens", Input(64, "render", "fp8"))], "tokens", []
    for place, (layer, raw) in enumerate(zip(LAYERS, captured_weights(shared), strict=True)):
        op, name = read_layer(raw, layer.kind, layer.shift, layer.shift), f"f{number}_l{place}_out"
        nodes.append(Node(name, op, (source, skips.pop()) if op.arity == 2 else (source,)))
        source = name
        if op.merge is not None:
            skips.append(name)
            source += ".merged"
    seen = {}
    frame = FrameValues(Sizes((48, 32), (48, 32)), number)
    reference.run(Graph(nodes), {"tokens": goldens.tokens(data["tokens"])}, frame, watch=seen.setdefault)
    assert len(seen) == 12
    for name, values in seen.items():
        assert_array_equal(values, goldens.tokens(data[name.replace("out.", "")]))


def test_primitives_match_the_goldens(shared):
    data = goldens.arrays(shared, "primitives")
    assert_array_equal(reference.round_fp8(EVERY_F16), goldens.tokens(data["f16_to_e4m3"]))
    assert_array_equal(reference.activation(EVERY_F16), data["activation"])
    numbers = ~np.isnan(EVERY_F16)
    assert_array_equal(reference.attention_weight(EVERY_F16)[numbers], data["attention_weight"][numbers])
    assert_array_equal(attention_shares(data["softmax_in"]), data["softmax_out"])
    assert_array_equal(sigmoid(data["e4m3_values"]), data["head_sigmoid"])
    assert_array_equal(blend_gate(data["e4m3_values"]), data["head_gate"])


@pytest.mark.parametrize(
    ("value", "rounded"),
    [
        (1.0625, 1.0),
        (1.1875, 1.25),
        (1.0625 + 2**-12, 1.0),  # f16 makes it a tie first.
        (1.0625 + 2**-10, 1.125),
        (2**-10, 0.0),
        (3 * 2**-10, 2**-8),
        (500.0, 448.0),
        (-np.inf, -448.0),
        (np.nan, np.nan),
    ],
)
def test_fp8_rounding(value, rounded):
    assert_array_equal(reference.round_fp8(np.array([value])), [rounded])


def test_the_attention_weight_is_a_bounded_exponential():
    assert reference.attention_weight(np.array([-np.inf, 0, 40])).tolist() == [2**-14, 2**-3, 2**8]


def test_the_activation_passes_large_values_and_stops_negative_ones():
    assert reference.activation(np.array([-7.0, -2, 0, 2, 7])).tolist() == [0, 0, 0, 2, 7]


def layer_inputs(kind, width, height):
    random, shape = np.random.default_rng(1), KINDS[kind]
    border = 4 * shape.embeds
    tokens = random_fp8(random, 1, height + border, width + border, shape.channels)
    return (
        [random_fp8(random, 1, height // 2, width // 2, shape.coarse), tokens] if shape.coarse else [tokens]
    )


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_chunk_size_changes_nothing(monkeypatch, kind, exact):
    op, inputs = random_layer(kind, 2, 0), layer_inputs(kind, 10, 6)
    whole = reference.run_node(op, inputs, FRAME, exact=exact)
    monkeypatch.setattr(bands, "_RUN_VALUES", 1)
    for result, expected in zip(reference.run_node(op, inputs, FRAME, exact=exact), whole, strict=True):
        assert_array_equal(result, expected)
        assert_array_equal(result, reference.stored(result, op.storage), strict=True)
    assert whole[0].shape == (6, 10, op.channels)


def test_odd_frames_take_the_other_horizontal_shift():
    inputs = layer_inputs("tube", 8, 8)
    (odd,) = reference.run_node(random_layer("tube", 2, 2), inputs, replace(FRAME, number=3))
    assert_array_equal(odd, reference.run_node(random_layer("tube", 0, 2), inputs, FRAME)[0])


@pytest.mark.parametrize(("shift", "window"), [(0, np.s_[4:8, 4:8]), (2, np.s_[2:6, 6:10])])
def test_a_token_reaches_its_own_window_only(shift, window):
    op, (tokens,) = random_layer("tube", shift, shift), layer_inputs("tube", 12, 12)
    (before,) = reference.run_node(op, [tokens], FRAME)
    tokens[5, 6] *= -1
    changed = (reference.run_node(op, [tokens], FRAME)[0] != before).any(axis=2)
    assert 1 < changed[window].sum() == changed.sum()


def test_the_border_is_a_reflection():
    (tokens,) = layer_inputs("tube", 8, 4)
    mirrored = np.pad(tokens, ((2, 2), (2, 2), (0, 0)), mode="reflect")
    (expected,) = reference.run_node(random_layer("tube", 0, 0), [mirrored], FRAME)
    assert_array_equal(
        reference.run_node(random_layer("tube", 2, 2), [tokens], FRAME)[0], expected[2:-2, 2:-2]
    )


@pytest.mark.parametrize("kind", ["enc1", "dec1", "enc0l"])
def test_the_smallest_grid_runs(kind):
    output, *_ = reference.run_node(random_layer(kind, 0, 2), layer_inputs(kind, 2, 2), FRAME)
    assert output.shape[:2] == (2, 2)
    assert np.isfinite(output).all()


def test_expanding_undoes_merging_up_to_the_clamp():
    tokens = random_fp8(np.random.default_rng(0), 4, 6, 10, 32)
    identity, zeros = np.eye(128, dtype=np.float32), np.zeros(128, np.float32)
    (merged,) = reference.run_node(TokenMerge(identity, zeros), [tokens], FRAME)
    assert_array_equal(merged[1, 2, 32:64], tokens[2, 5].clip(-6.5, 6.5))
    assert_array_equal(
        reference.run_node(TokenExpand(identity, zeros), [merged], FRAME)[0], tokens.clip(-6.5, 6.5)
    )


def test_products_round_to_f16_after_every_32_inputs():
    tokens, weight = np.zeros((1, 1, 64), np.float32), np.ones((64, 4), np.float32)
    tokens[0, 0, [0, 1, 32]] = 448, 2**-4, -448
    (result,) = reference.run_node(TokenExpand(weight, np.zeros(4, np.float32)), [tokens], FRAME)
    assert_array_equal(result, np.zeros((2, 2, 1)))
