from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import goldens
from d4r import reference
from d4r.graph import Downsample, Exposure, FrameValues, Heads, Reconstruct, Sizes
from d4r.graph.shapes import CODE_LIMITS
from d4r.graph.temporal import IMAGES
from d4r.metrics import psnr
from d4r.reference import bands
from d4r.reference.features import dithered_fp8
from d4r.testing.random_presets import random_preset

ODD = FrameValues(Sizes((63, 61), (70, 66)), jitter=(0.25, -0.5), previous_jitter=(-0.125, 0.375))
"""It reconstructs at 105×99."""
TRIPLE = FrameValues(Sizes((64, 64), (128, 128)), number=1, reset=False)
"""A render pixel is 3×3 reconstruction pixels."""
VARIANTS = [("M", True), ("L", True), ("M", False), ("L", False)]


@pytest.mark.parametrize(("preset", "light", "number", "stage"), goldens.STAGES)
def test_stages_match_the_goldens(shared, preset, light, number, stage):
    case = goldens.stage_case(shared, preset, light, number, stage)
    results = reference.run(case.graph, case.inputs, case.frame)
    for name, expected in case.expected.items():
        result, storage = results[name], case.graph.shapes[name].storage
        assert (result.shape, result.dtype) == (expected.shape, np.float32)
        if name in ("exposure", "heads.gates", "heads.mix"):
            assert_array_equal(result, expected)
        elif storage in CODE_LIMITS:
            steps = np.rint(np.abs(result - expected) * CODE_LIMITS[storage][: result.shape[2]])
            assert steps.max() <= (4 if storage == "unorm11" else 1)
        else:
            assert psnr(result, expected, np.abs(expected).max()) >= 60
            assert storage != "fp8" or (result == expected).mean() >= 0.999


@cache
def graph_of(preset, hdr):
    return random_preset(preset, hdr=hdr).model("random").graph


def filled(role, frame, value):
    shape = IMAGES[role.removeprefix("previous_")]
    width, height = shape.grid.size(frame.sizes)
    return np.full((height, width, shape.channels), value, np.float32)


def scene(frame):
    random = np.random.default_rng(0)
    images = {role: filled(role, frame, 0) for role in ("color", "motion", "depth")}
    return {role: random.random(image.shape, np.float32) for role, image in images.items()}


def two_frames(graph, inputs, frame):
    first = reference.run(graph, inputs, frame)
    state = {name: first[source] for name, source in graph.state.items()}
    return first, reference.run(graph, inputs | state, replace(frame, number=1, reset=False))


def run_stage(op, frame, **images):
    """Images that are not given hold zeros, and a number or a colour fills one."""
    return reference.run_node(op, [filled(role, frame, images.get(role, 0)) for role in op.roles], frame)


def features_op(hdr=False):
    return next(node.op for node in graph_of("M", hdr).nodes if node.name == "features")


@pytest.mark.parametrize(("preset", "hdr"), VARIANTS)
def test_a_flat_colour_stays_flat_at_odd_sizes(preset, hdr):
    graph, colour = graph_of(preset, hdr), [*np.array([0.8, 0.5, 0.3]) * (40 if hdr else 1), 0.25]
    for results in two_frames(graph, scene(ODD) | {"color": filled("color", ODD, colour)}, ODD):
        assert_allclose(results[graph.output], filled("output", ODD, colour), rtol=0.01)
        assert results.keys() == {graph.output, *graph.state.values()}
        for name, image in results.items():
            assert image.shape[1::-1] == graph.shapes[name].grid.size(ODD.sizes)
            assert_array_equal(image, reference.stored(image, graph.shapes[name].storage), strict=True)


@pytest.mark.parametrize("preset", "ML")
def test_a_reset_ignores_the_state(preset):
    graph, frame = graph_of(preset, True), replace(ODD, number=5)
    poison = {name: filled(name, frame, np.nan) for name in graph.state}
    poisoned = reference.run(graph, scene(frame) | poison, frame)
    for name, expected in reference.run(graph, scene(frame), frame).items():
        assert np.isfinite(expected).all()
        assert_array_equal(poisoned[name], expected)


@pytest.mark.parametrize("preset", "ML")
def test_the_band_size_changes_nothing(monkeypatch, preset):
    graph = graph_of(preset, True)
    _, whole = two_frames(graph, scene(ODD), ODD)
    monkeypatch.setattr(bands, "_RUN_VALUES", 1)
    for name, result in two_frames(graph, scene(ODD), ODD)[1].items():
        assert_array_equal(result, whole[name])


@pytest.mark.parametrize(("preset", "hdr"), VARIANTS)
def test_wild_inputs_leave_the_output_and_the_state_finite(preset, hdr):
    graph, inputs = graph_of(preset, hdr), scene(ODD)
    for place, value in enumerate([np.nan, np.inf, -np.inf, 3e38, -3e38]):
        for image in inputs.values():
            image[10 * place : 10 * place + 3, :20, :3] = value
    for results in two_frames(graph, inputs, ODD):
        assert all(np.isfinite(image).all() for image in results.values())


def test_the_watcher_sees_and_replaces_every_result():
    graph, seen = graph_of("M", False), []

    def watch(name, values):
        seen.append(name)
        return np.ones_like(values) if name == "reconstruction" else values

    output = reference.run(graph, scene(ODD), ODD, watch=watch)[graph.output]
    assert seen == [name for node in graph.steps for name in graph.results[node.name]]
    assert_array_equal(output[..., :3], 1)


@pytest.mark.parametrize(
    ("colour", "expected"),
    [(1.0, 0.2353515625), (0.0, 47.09375), (-5.0, 47.09375), (np.inf, 395 * 2**-24), (np.nan, 1.0)],
)
def test_exposure_is_bounded_and_rounds_toward_zero(colour, expected):
    assert run_stage(Exposure(), ODD, color=colour)[0].item() == expected


def test_a_stored_exposure_of_zero_means_one():
    op, images = features_op(hdr=True), scene(TRIPLE) | {"previous_half": 0.5}
    ones = run_stage(op, TRIPLE, **images, exposure=1, previous_exposure=1)
    assert_array_equal(run_stage(op, TRIPLE, **images)[0], ones[0])
    assert (run_stage(op, TRIPLE, **images, previous_exposure=2)[0] != ones[0]).any()


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("inverted", [True, False])
def test_motion_candidates_follow_depth(inverted, swaps):
    frame = replace(TRIPLE, depth_inverted=inverted, motion_scale=(2, -1), motion_offset=(0.5, 0))
    motion, depth = filled("motion", frame, 0), filled("depth", frame, 0.5)
    motion[9, 9], depth[9, 9] = (1, 2), 0.9
    motion[11, 10], depth[11, 10] = (3, 4), 0.1
    motion[11, 11], depth[11, 11] = (5, 6), 0.1  # As deep, but visited later.
    _, near, far, own = run_stage(
        replace(features_op(), swaps_near_and_far=swaps), frame, motion=motion, depth=depth
    )
    lowest, highest = (far, near) if inverted != swaps else (near, far)
    assert [each[10, 10].tolist() for each in (lowest, highest, own)] == [[21, -12], [9, -6], [3, 0]]


@pytest.mark.parametrize(("motion", "stored"), [((np.nan, 1), (0, 3)), ((1e9, -np.inf), (65504, 0))])
def test_stored_motion_is_finite(motion, stored):
    for image in run_stage(features_op(), TRIPLE, motion=motion)[1:]:
        assert_array_equal(image, filled("own", TRIPLE, stored))


@pytest.mark.parametrize("value", [0.0, 1.0, 1.03125, -0.4140625, 101.0])
def test_dither_keeps_the_mean(value):
    rounded = dithered_fp8(np.full(128, value), np.arange(128, dtype=np.uint16))
    assert rounded.mean() == pytest.approx(value, rel=2**-10)
    assert_array_equal(rounded, reference.round_fp8(rounded))


def test_neutral_values_give_neutral_heads():
    op = Heads(preset="M", sharpness_limit=8, correlation_gain=0.1)
    inputs = [np.zeros((64, 64, 20), np.float32), filled("near", TRIPLE, 0), filled("feature", TRIPLE, 1)]
    results = reference.run_node(op, inputs, TRIPLE)
    for result, expected in zip(results, (64 / 127, 128 / 255, 85 / 255, (16, 16, 0)), strict=True):
        assert_allclose(result, np.broadcast_to(expected, result.shape), rtol=1e-6)


@pytest.mark.parametrize("preset", "ML")
@pytest.mark.parametrize(("role", "mix"), [("near", (1, 0, 0)), ("own", (0, 1, 0)), ("far", (0, 0, 1))])
def test_closed_gates_move_the_history_along_the_chosen_motion(preset, role, mix):
    previous = reference.stored(np.random.default_rng(0).random((192, 192, 3)), "f16")
    images = {"color": 0.5, "mix": mix, "previous_history": previous, role: (5, -2)}
    _, history, _ = run_stage(Reconstruct(preset=preset, hdr=False, gate_gain=3), TRIPLE, **images)
    assert_array_equal(history[2:, :-5], previous[:-2, 5:])
    assert_array_equal(history[:2], 0.5)
    assert_array_equal(history[:, -5:], 0.5)


def test_taps_too_sharp_to_weigh_anything_give_black():
    op = Reconstruct(preset="M", hdr=False, gate_gain=3)
    _, history, _ = run_stage(op, TRIPLE, color=1, gates=1, shape=(65504, 65504, 0))
    assert_array_equal(history[1::3, 1::3], 1)
    assert_array_equal(history[0::3], 0)


def test_the_downsample_does_not_ring():
    packed = filled("packed", TRIPLE, 0.25)
    packed[:, 100:] = packed[100:] = 0.75
    (output,) = run_stage(Downsample(hdr=False), TRIPLE, packed=packed)
    assert_allclose(output[:60, :60, :3], 0.25, atol=1e-3)
    assert_array_equal(output[..., :3].min(axis=(0, 1)), output[0, 0, :3])
    assert_array_equal(output[..., :3].max(axis=(0, 1)), output[-1, -1, :3])


@pytest.mark.parametrize("jitter", [-0.5, 0, 0.5])
def test_a_position_on_a_texel_edge_takes_the_later_texel(jitter):
    frame = FrameValues(Sizes((68, 64), (98, 64)), jitter=(jitter, 0))
    (output,) = run_stage(Downsample(hdr=False), frame, color=np.arange(68)[:, None])
    columns = ((2 * np.arange(98) + 1) * 68 + int(2 * jitter) * 98) // (2 * 98)
    assert_array_equal(output[0, :, 3], columns.clip(0, 67))
