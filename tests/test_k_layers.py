"""Preset K's layers against the golden data, and against PyTorch."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

import golden_k
import torch_k_layers
from d4r import Engine, reference
from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Input, Node, Sizes
from d4r.metrics import psnr
from d4r.networks.preset_k_layers import K_LAYERS, layer_nodes
from d4r.reference.primitives import wide_attention_weight
from d4r.testing.random_k_layers import lone_k_layer, random_k_layer
from d4r.tools.stages import step_through

FRAME = FrameValues(Sizes((256, 256), (256, 256)))


def test_the_weight_of_every_score(shared):
    scores = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    expected = np.load(shared / "golden/k/weight.npz")["weight"]
    np.testing.assert_array_equal(
        wide_attention_weight(scores)[~np.isnan(scores)], expected[~np.isnan(scores)]
    )


def test_stepped_layers_give_the_golden_codes_and_wide_sums_come_near(shared):
    cases = list(golden_k.layer_cases(shared / "golden/k"))
    assert len(cases) == 12
    for op, inputs, expected in cases:
        exact, wide = (
            reference.run_node(op, [*inputs.values()], FRAME, exact=each) for each in (True, False)
        )
        for stepped, summed, golden in zip(exact, wide, expected, strict=True):
            np.testing.assert_array_equal(stepped, golden)
            np.testing.assert_allclose(summed, golden, atol=0.06)


@pytest.mark.full
def test_the_whole_network_gives_the_golden_digests(shared):
    graph = Graph(
        [
            Node("tokens", Input(16, "tokens", "f16")),
            *layer_nodes([*map(golden_k.layer, range(11))], "tokens"),
        ]
    )
    names, inputs = [each.name for each in K_LAYERS], {"tokens": golden_k.noise(80, 1, 256, 256, 16)}
    results = reference.run(graph, inputs, replace(FRAME, number=1), exact=True, wanted=names)
    digests = [hashlib.sha256((results[name] + 0).astype("<f2").tobytes()).hexdigest() for name in names]
    assert digests == np.load(shared / "golden/k/network.npz")["sha256"].tolist()


@pytest.mark.full
@pytest.mark.parametrize("backend", ["vulkan", "wgpu"])
def test_kernels_pass_the_golden_gate(shared, backend):
    for op, inputs, expected in golden_k.layer_cases(shared / "golden/k"):
        size = inputs["tokens"].shape[1::-1]
        with Engine(lone_k_layer(op), backend) as engine:
            (step,) = step_through(engine, FrameValues(Sizes(size, size)), inputs)
        for actual, golden in zip(step.results.values(), map(np.float32, expected), strict=True):
            assert psnr(actual, golden, np.abs(golden).max()) >= 58 and np.abs(actual - golden).max() <= 0.06


@pytest.mark.full
def test_the_benchmarks_peer_computes_the_same():
    import torch

    layers = [replace(random_k_layer(each, is_folded=True), shifts=(0,) * 16) for each in K_LAYERS]
    graph = Graph([Node("tokens", Input(16, "tokens", "f16")), *layer_nodes(layers, "tokens")])
    tokens = golden_k.noise(1, 1, 256, 256, 16)
    expected = reference.run(graph, {"tokens": tokens}, FRAME)[graph.output]
    actual = torch_k_layers.network(layers, "cpu")(torch.tensor(tokens).half()).float().numpy()
    assert psnr(actual, expected, np.abs(expected).max()) > 55


def test_the_shifts_of_each_level():
    third, fourth = K_LAYERS[3].shifts, K_LAYERS[4].shifts
    assert (fourth[:6], third[6:12], {*K_LAYERS[2].shifts}) == ((4, 0, 6, 0, 4, 4), (0, 4, 0, 0, 4, 0), {4})


def test_a_token_of_zeros_spoils_nothing():
    tokens = golden_k.noise(1, 1, 8, 8, 160)
    tokens[3, 4] = 0
    assert np.isfinite(reference.run_node(random_k_layer(K_LAYERS[5]), [tokens], FRAME)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shifts": (1,) * 16}, "must be even"),
        ({"merge_bias": None}, "go together"),
        ({"mlp_gain": np.full(32, 0.1, np.float32)}, "f16 cannot"),
    ],
)
def test_a_layer_that_cannot_be_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        lone_k_layer(replace(random_k_layer(K_LAYERS[0]), **change))
