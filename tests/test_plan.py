from collections import Counter
from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import d4r
from d4r.compiler.tiling import cut
from d4r.graph import Channels, Concat, Conv, Sizes
from d4r.reference import from_unit, to_unit
from d4r.testing.cases import CASES
from d4r.testing.graphs import Sketch, alone, compact, picture, random_model
from d4r.testing.random_presets import random_preset
from d4r_kernels.fields import Apply
from d4r_shaders import MatrixUnits, Target
from helpers import plan_for

UNITS = MatrixUnits(m=16, n=16, k=16, subgroup_size=32, operand_registers=4, registers=255)
TENSOR_CORES = Target(workgroup_memory=49152, has_f16=True, matrix=UNITS, compute_units=132)
TARGETS = st.sampled_from([Target(), TENSOR_CORES])


def kernel_names(plan):
    return [stage.schedule.kernel.name for stage in plan.stages]


def test_compact_is_one_launch_for_each_convolution():
    plan = plan_for(compact(features=64, depth=16, scale=4).graph, TENSOR_CORES, "f16", "uint8")
    assert kernel_names(plan) == ["convolve_resident"] * 18
    features = 1280 * 720 * 64 * 2
    assert plan.layout(Sizes((1280, 720), (5120, 2880))).buffer_bytes == [
        1280 * 720 * 3,
        5120 * 2880 * 3,
        features,
        features,
    ]


def test_weights_are_streamed_where_a_tile_costs_twice_the_registers():
    target = replace(TENSOR_CORES, matrix=replace(UNITS, operand_registers=8))
    assert (
        kernel_names(plan_for(compact(features=64).graph, target, "f16", "uint8"))[1] == "convolve_streamed"
    )


def test_f32_never_uses_f16_matrix_units():
    assert set(kernel_names(plan_for(compact().graph, TENSOR_CORES, "f32", "uint8"))) == {"convolve_direct"}


@pytest.mark.parametrize("case", ["residual", "gate", "shuffle-into-features"])
def test_epilogues_need_no_launch_of_their_own(case):
    assert kernel_names(plan_for(CASES[case]().graph, Target(), "f16", "uint8")) == ["convolve_direct"] * 3


def test_joining_and_slicing_before_a_convolution_need_no_launch():
    graph = CASES["dense-block"]().graph
    plan = plan_for(graph, replace(TENSOR_CORES, bindings=16), "f16", "uint8")
    assert len(plan.stages) == sum(isinstance(node.op, Conv) for node in graph.steps)


def test_weights_beyond_f16_are_refused():
    net = Sketch(1)
    net.add(Conv(np.full((1, 1, 1, 1), 1e5, np.float32)), net.input)
    with pytest.raises(d4r.InputError, match="too large for f16; use precision f32"):
        plan_for(net.model().graph, TENSOR_CORES, "f16", "uint8")


@settings(max_examples=150)
@given(st.integers(0, 100_000), TARGETS, st.integers(1, 300), st.integers(1, 300))
def test_every_node_runs_once_and_finds_its_inputs_intact(seed, target, width, height):
    graph = random_model(seed).graph
    plan = plan_for(graph, target, "f16", "uint8")
    assert_sound(graph, plan, Sizes((width, height), (width, height)))


@given(st.sampled_from("ML"), st.booleans(), TARGETS, st.integers(64, 300), st.integers(0, 200))
@settings(max_examples=12)
def test_a_temporal_plan_keeps_its_state_apart(letter, hdr, target, length, more):
    graph = random_preset(letter, hdr=hdr).model(letter).graph
    plan = plan_for(graph, target, "f16", "float16")
    sizes = Sizes((length, 364 - length), (300 + 2 * more, 302))
    assert_sound(graph, plan, sizes)
    (buffers, _, twins), offsets = plan.placement, plan.layout(sizes).offsets
    for previous, source in ((plan.stored[a], plan.stored[b]) for a, b in graph.state.items()):
        assert (twins[buffers[previous]], offsets[previous]) == (buffers[source], offsets[source])


@pytest.mark.parametrize(("last", "guards"), [("mul", 0), ("max", 1)])
def test_an_overflow_is_guarded_only_where_it_could_vanish(last, guards):
    """A gate hides an infinity, but a product with the gated value shows it again."""
    net = Sketch(3)
    x = net.conv(net.input, 8)
    net.apply("add", net.apply(last, x, net.apply("sigmoid", x)), constant=1)
    (stage,) = plan_for(net.model().graph, TENSOR_CORES, "f16", "uint8").stages
    applied = {each for each in stage.schedule.convolution.output.value.walk() if isinstance(each, Apply)}
    assert sum(each.guarded for each in applied if each.function == "sigmoid") == guards


def assert_sound(graph, plan, sizes):
    # A convolution reads through what only arranges channels.
    ran, arranging = Counter(name for stage in plan.stages for name in stage.nodes), Concat | Channels
    assert all(
        ran[node.name] == 1 or (isinstance(node.op, arranging) and not ran[node.name]) for node in graph.steps
    )
    layout, buffers = plan.layout(sizes), plan.placement.buffers
    intact = {plan.stored[name] for name in (*graph.inputs, *graph.state)}

    def overlap(a, b):
        ends = [layout.offsets[each] + each.bytes(sizes) for each in (a, b)]
        return buffers[a] == buffers[b] and max(layout.offsets[a], layout.offsets[b]) < min(ends)

    for stage in plan.stages:
        for result in stage.results:
            intact = {each for each in intact if not overlap(each, result)} | {result}
            assert layout.offsets[result] + result.bytes(sizes) <= layout.buffer_bytes[buffers[result]]
        assert intact >= set(stage.slots)
        has_flag = getattr(getattr(stage.schedule, "convolution", stage.schedule), "output", None)
        has_flag = getattr(has_flag, "reports_overflow", False)
        assert len(stage.bindings) + len(stage.data) + 1 + graph.is_temporal + has_flag <= 8
    assert intact >= {*plan.outputs.values(), *(plan.stored[name] for name in graph.state.values())}


@given(
    st.integers(1, 200),
    st.integers(1, 200),
    st.integers(0, 9),
    st.integers(400, 9000),
    st.none() | st.integers(1, 99),
)
def test_tiles_cover_the_picture_once_with_enough_overlap(width, height, reach, most_pixels, tile):
    tiling = cut(width, height, reach, lambda w, h: "the limit" if w * h > most_pixels else None, tile)
    window = tiling.window
    assert window[0] * window[1] <= most_pixels
    covered = np.zeros((height, width), int)
    for rows, columns in product(tiling.rows, tiling.columns):
        covered[rows.kept, columns.kept] += 1
        for span, length, size in ((rows, height, window[1]), (columns, width, window[0])):
            assert span.window.stop - span.window.start == size
            assert 0 <= span.window.start <= max(span.kept.start - reach, 0)
            assert min(span.kept.stop + reach, length) <= span.window.stop <= length
    assert (covered == 1).all()


def multiplied_in_f64(patches, weight):
    """In f32 the order of BLAS's sums shows, and that depends on the tile's shape."""
    return np.tensordot(patches.astype(np.float64), weight.transpose(2, 3, 1, 0), 3).astype(np.float32)


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.integers(12, 25))
@example(239, 22)
def test_tiled_equals_untiled_for_any_graph(seed, tile):
    model = random_model(seed)
    assume(model.graph.tiles_exactly)
    image = picture(model.graph, 61, 46)
    with (
        mock.patch("d4r.reference.windows._multiplied", multiplied_in_f64),
        d4r.Engine(model, "cpu") as whole,
        d4r.Engine(model, "cpu", tile=tile) as tiled,
    ):
        np.testing.assert_array_equal(tiled.run(image), whole.run(image))


def test_what_cannot_be_tiled_to_fit_names_the_limit():
    model = compact()
    with (
        d4r.Engine(model, "cpu", memory=1000) as engine,
        pytest.raises(d4r.InputError, match="memory budget"),
    ):
        engine.run(picture(model.graph, 50, 50))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_pooling_network_runs_whole_if_it_fits_and_else_says_that_it_blends(dtype):
    """Each tile comes out flat, at its own mean, so any seam would show as a step."""
    model = alone(1, lambda net, x: net.like(net.reduce(x, "mean", "y", "x"), x))
    ramp = from_unit(np.add.outer(np.linspace(0, 0.5, 150), np.linspace(0, 0.5, 230)).astype("f4"), dtype)
    with d4r.Engine(model, "cpu") as whole, d4r.Engine(model, "cpu", tile=50) as tiled:
        assert np.ptp(whole.run(ramp)) == 0
        with pytest.warns(d4r.AccuracyWarning, match="blended"):
            result = to_unit(tiled.run(ramp))
    assert result[-1, -1] - result[0, 0] > 0.3
    assert all(
        np.diff(result, axis=axis).min() + 1e-6 >= 0 and np.diff(result, axis=axis).max() < 0.012
        for axis in (0, 1)
    )


def test_a_reach_too_long_for_the_budget_is_blended():
    model = compact(features=4, depth=60)
    image = picture(model.graph, 150, 150)
    with (
        d4r.Engine(model, "cpu") as whole,
        d4r.Engine(model, "cpu", memory=2_500_000) as tight,
        pytest.warns(d4r.AccuracyWarning, match="blended"),
    ):
        np.testing.assert_allclose(tight.run(image), whole.run(image), atol=1e-4)
