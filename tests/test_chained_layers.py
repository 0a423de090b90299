"""Light layers that share a kernel give what they give apart, and store less."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import d4r
from d4r import reference
from d4r.compiler import IoTypes, make_plan
from d4r.compiler.bypassing import bypassed
from d4r.graph import Conv, Pool
from d4r.testing.cases import CASES
from d4r.testing.graphs import Sketch, between_convolutions, picture
from d4r.testing.guard import GuardedBackend
from d4r.testing.suite import assert_same_picture
from d4r.tools import verify
from d4r_kernels.convolution import chain_choice
from d4r_kernels.convolution.chained import Chained
from d4r_vulkan import VulkanBackend
from helpers import TENSOR_CORES


def plan_of(graph, target=TENSOR_CORES, precision="f16", wide=frozenset()):
    return make_plan(graph, target, precision, IoTypes.of(graph, "uint8"), wide=wide)


def chained_stages(plan):
    return [stage for stage in plan.stages if isinstance(stage.schedule, Chained)]


def tangle(seed):
    """Light layers of any width, which read and add any earlier tensors."""
    net = Sketch(3, seed)

    def pick(*choices):
        return choices[net.random.integers(len(choices))]

    made = [net.conv(net.input, 8, 1, 1)]
    for _ in range(8):
        x = pick(*made, *made[-1:] * 4)
        if pick(True, False, False):
            x = net.conv(x, net.channels(x), groups=net.channels(x), bias=pick(True, False))
        else:
            x = net.conv(pick(x, x, net.resize(x, 1), net.concat(x, pick(*made))), pick(5, 8, 20), 1, 1)
        x = pick(x, net.apply(pick("prelu", "tanh", "add"), x))
        alike = [each for each in made if net.channels(each) == net.channels(x)]
        made.append(pick(x, net.apply(pick("sub", "mul"), x, pick(x, *alike))))
    net.conv(net.concat(*made[-3:]), 3, 1, 1)
    return net.model()


def two_filters(net, x):
    """The first filter's result is read outside the chain too."""
    x = net.apply("relu", x)
    first = net.apply("prelu", net.apply("add", net.conv(net.conv(x, 8, 1, 1), 8, groups=8), x))
    return net.concat(net.conv(net.conv(first, 5, 1, 1), 5, groups=5), first)


@pytest.mark.parametrize("seed", range(30))
def test_slabs_that_are_needed_together_lie_apart(seed):
    plan = plan_of(tangle(seed).graph, replace(TENSOR_CORES, bindings=8))
    for stage in chained_stages(plan):
        chain = stage.schedule.chain
        assert len(stage.bindings) + len(stage.data) < 8
        for at, link in enumerate(chain.links):
            made = {*chain.inputs, *(each.result for each in chain.links[:at])}
            later = {slab for each in chain.links[at + 1 :] for slab in each.reads}
            after = made & {*later, *link.sources} | {link.result}
            for together in (made & {*later, *link.reads}, after):
                assert not any(chain.overlap(*pair) for pair in combinations(together, 2))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_any_chain_gives_the_reference_picture(seed, capfd):
    model = tangle(seed)
    with d4r.Engine(model, GuardedBackend(VulkanBackend()), "f16") as engine:
        assert_same_picture(engine, picture(model.graph, 21, 13))
    # The validation layer sees no loads of tiles, and takes a buffer with no access that it sees for written.
    assert set(re.findall(r"\[ (\S+) \]", capfd.readouterr().out)) <= {"SYNC-HAZARD-WRITE-AFTER-WRITE"}


def test_a_chain_with_two_filters_and_two_results_is_right_whole_and_in_tiles(monkeypatch, silent_validation):
    monkeypatch.setattr(chain_choice, "_PRODUCT_COST", 0)
    model = between_convolutions(8, two_filters)
    image, backend = picture(model.graph, 29, 23), GuardedBackend(VulkanBackend())
    with d4r.Engine(model, backend, "f16") as whole, d4r.Engine(model, backend, "f16", tile=9) as tiled:
        np.testing.assert_array_equal(tiled.run(image), assert_same_picture(whole, image))
        assert verify._first_wrong_stage(whole, image, 0, 0) is None
        (stage,) = chained_stages(whole.executor.check(whole.prepare(image))[0])
    assert (stage.schedule.chain.halo, len(stage.results)) == (2, 2)


def scaling(net, x, factor):
    return net.add(Conv(np.full((1, 1, 1, 1), factor, np.float32)), x)


def in_a_chain(net, x):
    return scaling(net, net.apply("sigmoid", scaling(net, scaling(net, x, -70), 2.0**-14)), 1)


def before_a_pooling(net, x):
    return net.add(Pool("max", (2, 2)), scaling(net, x, -70))


@pytest.mark.parametrize("hider", [in_a_chain, before_a_pooling])
def test_an_overflow_that_would_vanish_is_noticed(hider):
    net = Sketch(1)
    scaling(net, hider(net, scaling(net, net.input, 1000)), 1e-5)
    safe = np.full((5, 6, 1), 100, np.uint8)
    unsafe = safe.copy()
    unsafe[3, 4] = 255
    with d4r.Engine(net.model(), "vulkan", "f16") as engine:
        assert_same_picture(engine, safe)
        with pytest.warns(d4r.AccuracyWarning, match="beyond the range of f16"):
            assert_same_picture(engine, unsafe)


def test_what_needs_f32_is_not_chained():
    graph = CASES["distilling"]().graph
    assert chained_stages(plan_of(graph)) and not chained_stages(plan_of(graph, precision="f32"))
    for node in (each for each in graph.nodes if isinstance(each.op, Conv)):
        assert not any(node.name in each.nodes for each in chained_stages(plan_of(graph, wide={node.op})))


def test_a_spatial_gate_never_stores_what_it_weighs():
    graph, values = CASES["spatial-gate"]().graph, {}
    weighed, image = graph.nodes[2].name, picture(graph, 9, 7)
    assert weighed not in plan_of(graph).stored and weighed in plan_of(graph, wide={graph.nodes[1].op}).stored
    reference.evaluate(graph, image, values.setdefault)

    def compare(name, found):
        np.testing.assert_allclose(found, values[name], atol=1e-5)
        return found

    reference.evaluate(bypassed(graph, frozenset()), image, compare)


@pytest.mark.parametrize("factor", [2.0**-8, 2.0**8])
def test_weights_are_not_multiplied_out_beyond_what_f16_holds(factor):
    net = Sketch(1)
    x = scaling(net, net.input, factor)
    net.apply("mul", x, scaling(net, x, factor))
    assert bypassed(graph := net.model().graph, frozenset()) is graph
