from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import d4r
from d4r.compiler import Limits
from d4r.graph import Channels, Concat, Conv
from d4r.testing.cases import CASES
from d4r.testing.graphs import Sketch, compact, random_model
from d4r.testing.random_presets import random_preset
from d4r_kernels.fields import Apply
from d4r_shaders import Target
from helpers import TENSOR_CORES, UNITS, compiled, compiler_for, dispatches, plan_for, signature_for

TARGETS = st.sampled_from([Target(), TENSOR_CORES])
LIMIT_NAMES = {
    "memory": "memory budget",
    "buffer": "in a buffer",
    "grid": "workgroups",
    "flops": "one launch",
}


def kernel_names(plan):
    return [stage.schedule.kernel.name for stage in plan.stages]


def test_compact_is_one_launch_for_each_convolution():
    graph = compact(features=64, depth=16, scale=4).graph
    plan, executable = compiled(compiler_for(TENSOR_CORES), signature_for(graph, (1280, 720)))
    (segment,) = executable.segments
    assert kernel_names(plan) == ["convolve_resident"] * 18 and len(dispatches(segment)) == 18
    features = 1280 * 720 * 64 * 2
    sizes = [each.size for each in executable.buffers if each.role in ("input", "scratch", "output")]
    assert sorted(sizes) == [1280 * 720 * 3, 5120 * 2880 * 3, features, features]


def test_weights_are_streamed_where_a_tile_costs_twice_the_registers():
    target = replace(TENSOR_CORES, matrix=replace(UNITS, operand_registers=8))
    assert (
        kernel_names(plan_for(compact(features=64).graph, target, "f16", "uint8"))[1] == "convolve_streamed"
    )


def test_f32_never_uses_f16_matrix_units():
    names = kernel_names(plan_for(compact().graph, TENSOR_CORES, "f32", "uint8"))
    assert set(names) == {"convolve_direct", "convolve_winograd"}


@pytest.mark.parametrize("case", ["residual", "gate", "shuffle-into-features"])
def test_epilogues_need_no_launch_of_their_own(case):
    names = kernel_names(plan_for(CASES[case]().graph, Target(), "f16", "uint8"))
    assert [name.partition("_")[0] for name in names] == ["convolve"] * 3


def test_joining_and_slicing_before_a_convolution_need_no_launch():
    graph = CASES["dense-block"]().graph
    plan = plan_for(graph, replace(TENSOR_CORES, bindings=16), "f16", "uint8")
    assert set(plan.stored) <= {
        node.name for node in graph.nodes if not isinstance(node.op, Concat | Channels)
    }


def test_weights_beyond_f16_are_refused():
    net = Sketch(1)
    net.add(Conv(np.full((1, 1, 1, 1), 1e5, np.float32)), net.input)
    with pytest.raises(d4r.InputError, match="too large for f16; use precision f32"):
        plan_for(net.model().graph, TENSOR_CORES, "f16", "uint8")


@settings(max_examples=20, phases=[Phase.generate])
@given(st.integers(0, 100_000), TARGETS, st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_every_node_runs_once_and_finds_its_inputs_intact(seed, target, width, height, wraps):
    """It does so whole, and then within tighter and tighter limits, which are kept."""
    graph, compiler = random_model(seed).graph, compiler_for(target)
    signature = signature_for(graph, (width, height), wraps=wraps)
    plan, whole = compiled(compiler, signature)
    assert_sound(plan, whole)
    most = needs_of(whole)
    share = 0.6 if seed % 2 else 0.2
    for name in Limits._fields:
        limits = Limits(**{name: max(getattr(most, name) * share, 1)})
        try:
            executable = compiler.compile(plan, signature, limits)
        except d4r.InputError as error:
            assert LIMIT_NAMES[name] in str(error)
            continue
        assert_sound(plan, executable)
        assert all(need <= limit for need, limit in zip(needs_of(executable), limits, strict=True))


@given(st.sampled_from("ML"), st.booleans(), TARGETS, st.integers(64, 300), st.integers(0, 200))
@settings(max_examples=12)
def test_a_temporal_plan_keeps_its_state_apart(letter, hdr, target, length, more):
    graph = random_preset(letter, hdr=hdr).model(letter).graph
    signature = signature_for(graph, (length, 364 - length), "float16", (300 + 2 * more, 302))
    plan, executable = compiled(compiler_for(target), signature)
    assert_sound(plan, executable)
    ports = {each.name: each for each in executable.tensors}
    for previous, source in ((ports[a], ports[b]) for a, b in graph.state.items()):
        assert (previous.buffer, source.buffer) in executable.twins and previous.offset == source.offset
        assert previous.buffer != source.buffer
        assert executable.buffers[previous.buffer] == executable.buffers[source.buffer]
        assert executable.buffers[source.buffer].role == "state"
    for a, b in combinations({(port.buffer, port.offset): port for port in ports.values()}.values(), 2):
        if a.buffer == b.buffer and executable.buffers[a.buffer].role == "state":
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


@pytest.mark.parametrize(("last", "guards"), [("mul", 0), ("max", 1)])
def test_an_overflow_is_guarded_only_where_it_could_vanish(last, guards):
    """A gate hides an infinity, but a product with the gated value shows it again."""
    net = Sketch(3)
    x = net.conv(net.input, 8)
    net.apply("add", net.apply(last, x, net.apply("sigmoid", x)), constant=1)
    (stage,) = plan_for(net.model().graph, TENSOR_CORES, "f16", "uint8").stages
    applied = {each for each in stage.schedule.convolution.output.value.walk() if isinstance(each, Apply)}
    assert sum(each.guarded for each in applied if each.function == "sigmoid") == guards


def needs_of(executable):
    launches = [each for segment in executable.segments for each in dispatches(segment)]
    return Limits(
        sum(each.size for each in executable.buffers),
        max(each.size for each in executable.buffers),
        max(max(each.grid) for each in launches),
        max(
            sum(each.flops for each in batch) for segment in executable.segments for batch in segment.batches
        ),
    )


def assert_sound(plan, executable):
    """Follow which tensor each buffer holds, through two tiles of each segment that has several."""
    graph, launches = plan.graph, [each for segment in executable.segments for each in dispatches(segment)]
    computing = [each for each in launches if executable.shaders[each.shader].name != "copy"]
    assert [each.label for each in computing] == [each.name for each in plan.stages]
    stages = dict(zip(computing, plan.stages, strict=True))
    # A convolution reads through what only arranges channels.
    ran = Counter(name for stage in plan.stages for name in stage.nodes)
    assert all(
        ran[node.name] == 1 or (isinstance(node.op, Concat | Channels) and not ran[node.name])
        for node in graph.steps
    )

    def key(name):
        """Small images share a buffer, which is theirs alone."""
        stored = plan.stored.get(name := name.removeprefix("<between> "))
        return (stored and getattr(stored.tensor, "pool", None)) or name

    held = {each.buffer: {each.name} for each in executable.inputs}
    for port in executable.tensors:
        if port.name in graph.state:
            held[port.buffer] = {key(port.name)}
    for segment in executable.segments:
        for _ in segment.tiles[:2] or [None]:
            held |= {each.buffer: {key(each.name)} for each in segment.uploads}
            for dispatch in dispatches(segment):
                parameters = executable.shaders[dispatch.shader].buffers
                bound = dict(zip((each.name for each in parameters), dispatch.bindings, strict=True))
                assert len(bound) <= 8
                assert all(
                    offset + size <= executable.buffers[at].size for at, offset, size in bound.values()
                )
                if stage := stages.get(dispatch):
                    uses = [
                        (bound[name], each.name, each in stage.results)
                        for name, each in stage.bindings.items()
                        if name in bound
                    ]
                else:
                    name = dispatch.label.split(" ", 2)[2]
                    uses = [(bound["source"], name, False), (bound["result"], name, True)]
                assert len({each.buffer for each, _, _ in uses}) == len(uses)
                for each, name, is_written in uses:
                    if is_written:
                        held[each.buffer] = {name, key(name)}
                    assert held[each.buffer] & {name, key(name)}, f"{dispatch.label} does not find {name}"
            assert all(held[each.buffer] & {key(each.name)} for each in segment.downloads)
    assert all(each.name in held[each.buffer] for each in executable.outputs)
