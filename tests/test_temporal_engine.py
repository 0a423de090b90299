"""What `Engine` does round a temporal model. The kernels' values are the suite's business."""

import json
from dataclasses import replace

import numpy as np
import pytest

import d4r
from d4r.formats import package
from d4r.graph import Graph, Node, Previous, Sizes
from d4r.graph.temporal import LEAST_RATIOS, least_ratio
from d4r.reference import to_unit
from d4r.runtime import arrays
from d4r.testing.guard import GuardedBackend
from d4r.testing.random_presets import random_preset
from d4r.testing.temporal_suite import assert_all_agree, lone_layer, with_large_motion, without_layers
from d4r.tools.probes import rendered_frame
from d4r.tools.verify_temporal import judge_frames
from d4r_vulkan import VulkanBackend
from helpers import ROOT, d4r_command, install_plugin

MODEL = without_layers()
FRAMES = [rendered_frame(64, 64, number) for number in range(3)]


def run_all(frames, backend="vulkan", **options):
    with d4r.Engine(MODEL, backend, **options) as engine:
        return [engine.run(**frame) for frame in frames]


def assert_close(actual, expected):
    assert np.mean(np.abs(actual.astype(np.float32) - expected) <= 0.02 * np.abs(expected) + 1e-3) > 0.98


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_types_channels_and_formats(backend):
    expected = run_all(FRAMES[:2], backend, output_size=(96, 64))[1]
    assert (expected.shape, expected.dtype) == ((64, 96, 4), np.float16)
    # A change of type keeps the history.
    wider = FRAMES[1] | {
        "color": FRAMES[1]["color"][..., :3].astype(np.float64),
        "motion": FRAMES[1]["motion"].astype(">f4"),
    }
    result = run_all([FRAMES[0], wider], backend, output_size=(96, 64))[1]
    assert (result.shape, result.dtype) == ((64, 96, 3), np.float64)
    assert_close(result, expected[..., :3])

    packed = run_all(FRAMES[:2], backend, output_size=(96, 64), output_format="rgb10a2")[1]
    assert (packed.shape, packed.dtype) == ((64, 96), np.uint32)
    codes = np.dstack([packed >> shift & 1023 for shift in (0, 10, 20, 30)])
    np.testing.assert_allclose(
        codes, expected.astype(np.float32).clip(0, 1) * (1023, 1023, 1023, 3), atol=1.1
    )


def test_a_device_follows_the_reference_through_frames_and_takes_its_state():
    expected = run_all(FRAMES, "reference")
    assert_close(run_all(FRAMES)[2], expected[2])
    with d4r.Engine(MODEL, "cpu") as first, d4r.Engine(MODEL, "vulkan") as second:
        list(first.stream(FRAMES[:2]))
        second.restore_state(first.save_state())
        assert_close(second.run(**FRAMES[2]), expected[2])
    with (
        d4r.Engine(random_preset("M").model("other"), "cpu") as other,
        pytest.raises(d4r.InputError, match="same model"),
    ):
        other.restore_state(d4r.Engine(MODEL, "cpu").save_state())


@pytest.mark.parametrize("render", [(84, 84), (85, 84), (84, 85)])
def test_the_reconstruction_has_room_on_both_sides_of_the_ratio_where_its_kernel_changes(render):
    assert (least_ratio(Sizes(render, (124, 124))) == LEAST_RATIOS[0]) == (render == (84, 84))
    with d4r.Engine(MODEL, "vulkan", output_size=(124, 124)) as engine:
        assert_all_agree(list(judge_frames(engine, [rendered_frame(*render, number) for number in (0, 1)])))


def test_a_change_of_type_keeps_the_history_on_the_device():
    backend = GuardedBackend(VulkanBackend())
    narrow = FRAMES[1] | {"color": np.uint8(FRAMES[1]["color"][..., :3].clip(0, 1) * 255)}
    with d4r.Engine(MODEL, backend) as engine, d4r.Engine(MODEL, "reference") as reference:
        for frame in (FRAMES[0], narrow, FRAMES[2], narrow):
            before, result = backend.staged_bytes, engine.run(**frame)
            np.testing.assert_allclose(
                to_unit(result).mean(), to_unit(reference.run(**frame)).mean(), rtol=0.01
            )
    assert (
        backend.staged_bytes - before
        < sum(narrow[name].nbytes for name in ("color", "motion", "depth")) + 200
    )


@pytest.mark.parametrize("letter", "ML")
def test_one_vector_everywhere_gives_the_same_frame_at_either_size(letter):
    nodes = [
        replace(node, op=replace(node.op, preset=letter)) if node.name == "reconstruction" else node
        for node in MODEL.graph.nodes
    ]
    settings = {"motion_scale": (2, -1), "motion_offset": (0.25, 0)}
    small = FRAMES[1] | settings | {"motion": np.full((64, 64, 2), (0.5, 1.25), np.float16)}
    large = small | {"motion": np.full((96, 128, 2), (0.5, 1.25), np.float16), "motion_scale": (4, -1.5)}
    with d4r.Engine(replace(MODEL, graph=Graph(nodes)), "cpu", output_size=(128, 96)) as engine:
        engine.run(**FRAMES[0])
        state, expected = engine.save_state(), engine.run(**small)
        engine.restore_state(state)
        np.testing.assert_allclose(engine.run(**large | {"depth": None}), expected, rtol=0.01, atol=1e-4)


def test_at_equal_sizes_motion_without_a_depth_is_at_output_size():
    with d4r.Engine(MODEL, "cpu", output_size=(64, 64)) as engine:
        assert list(engine.prepare(values=FRAMES[0]).inputs) == ["color", "motion", "depth"]
        assert list(engine.prepare(values=FRAMES[0] | {"depth": None}).inputs) == ["color", "motion"]


def test_a_stream_of_changing_sizes_takes_no_more_memory(monkeypatch):
    blocks, backend = [], GuardedBackend(VulkanBackend())
    monkeypatch.setattr(arrays, "Block", lambda *each, make=arrays.Block: blocks.append(1) or make(*each))
    sizes = [(64, 64)] * 2 + [(80, 66)] * 8 + [(64 + 3 * step, 100 - step) for step in range(6)]
    frames = [rendered_frame(*size, 0) for size in sizes]
    with d4r.Engine(MODEL, backend) as engine:
        sums = [each.sum(dtype=float) for each in engine.stream(frames[:10])]
        before = backend.allocations, len(blocks)
        sums = [each.sum(dtype=float) for each in engine.stream(frames[10:])]
        assert (backend.allocations, len(blocks)) == before
        engine.restore_state(replace(state := engine.save_state(), last=replace(state.last, number=9)))
        assert sums == [engine.run(**frame).sum(dtype=float) for frame in frames[10:]]


def test_the_history_outlasts_other_buffers():
    """Here the buffers grow for a frame that is only checked, and then motion of the other size comes."""
    frames = [*FRAMES[:2], with_large_motion(FRAMES[2], (128, 128))]
    with d4r.Engine(MODEL, "vulkan") as engine:
        engine.run(**frames[0])
        engine.check(engine.prepare(values=rendered_frame(70, 64, 0)))
        result = list(engine.stream(frames[1:]))[1]
    np.testing.assert_array_equal(result, run_all(frames)[2])


def test_the_buffers_grow_only_as_far_as_the_budget_allows():
    backend, larger = GuardedBackend(VulkanBackend()), rendered_frame(70, 64, 0)
    with d4r.Engine(MODEL, "vulkan", output_size=(128, 128)) as engine:
        budget = engine.compile(engine.prepare(values=larger)).device_bytes
    with d4r.Engine(MODEL, backend, memory=budget) as engine:
        engine.run(**FRAMES[0])
        engine.run(**larger)
    assert backend.peak_bytes == budget


def test_a_new_render_size_resets_and_keeps_the_output_size():
    larger = rendered_frame(90, 70, 1)
    changed = run_all([FRAMES[0], larger], "cpu")[1]
    assert changed.shape == (128, 128, 4)
    np.testing.assert_array_equal(
        changed,
        run_all([rendered_frame(90, 70, 0), larger | {"reset": True}], "cpu", output_size=(128, 128))[1],
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"motion": None}, "needs `motion`"),
        ({"motion": np.zeros((128, 64, 2), np.float32)}, "64×64×2, like the colour, or 128×128×2, like"),
        ({"depth": None}, "only motion at the output's size needs none"),
        ({"motion": np.zeros((64, 64, 2), np.uint8)}, "array of floats, and was given uint8"),
        ({"depth": np.zeros((64, 63), np.float32)}, "`depth` must be 64×64"),
        ({"color": np.zeros((64, 64), np.float32)}, "H×W×3 or H×W×4"),
        ({"jitter": (0.6, 0)}, "within ±0.5"),
        ({"jitter": (np.nan, 0)}, "within ±0.5"),
        ({"jitter": "ab"}, "two numbers"),
        ({"reset": "no"}, "True or False"),
        ({"jiter": (0, 0)}, "no `jiter`; did you mean `jitter`"),
        ({"out": np.zeros((128, 128, 4), np.float32)}, "must be a float16 array"),
        (rendered_frame(63, 64, 0), "from 64×64 up to the output's 128×128, not 63×64"),
        (rendered_frame(64, 130, 0), "not 64×130"),
    ],
)
def test_a_bad_frame_is_refused_and_does_not_count(change, message):
    with d4r.Engine(MODEL, "cpu") as engine:
        engine.run(**FRAMES[0])
        before = engine.save_state()
        with pytest.raises(d4r.InputError, match=message):
            engine.run(**FRAMES[1] | change)
        assert engine.save_state().last == before.last and engine.save_state().tensors


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"output_size": (101, 100)}, "must be even"),
        (MODEL, {"output_size": (16386, 100)}, "from 64 to 16384"),
        (MODEL, {"output_size": 100}, r"\(width, height\)"),
        (MODEL, {"output_format": "png"}, "rgb10a2"),
        (MODEL, {"tile": 32}, "cannot be tiled"),
        (
            MODEL,
            {"backend": "vulkan", "memory": 100_000},
            "cannot be tiled, and at this size it would pass the memory",
        ),
        (MODEL, {"backend": "vulkan", "output_size": (16384, 16384)}, "bytes in a buffer"),
        (lone_layer("tube", 0, 0), {}, "only a part"),
        (d4r.load("bicubic"), {"exact": True}, "for temporal models"),
        (d4r.load("bicubic"), {}, "takes no `motion`"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(d4r.InputError, match=message), d4r.Engine(model, **options) as engine:
        engine.run(**FRAMES[0])


@pytest.mark.parametrize(
    ("source", "message"),
    [("nowhere", "same channels"), ("heads", "same channels"), ("previous_near", "must be computed")],
)
def test_state_needs_a_fitting_source(source, message):
    nodes = [
        Node(node.name, replace(node.op, source=source))
        if isinstance(node.op, Previous) and node.name == "previous_near"
        else node
        for node in MODEL.graph.nodes
    ]
    with pytest.raises(d4r.InputError, match=message):
        Graph(nodes)


def test_verify_judges_stage_by_stage(tmp_path):
    package.write(MODEL, tmp_path / "model.d4r")
    wrong = install_plugin(tmp_path, "wrong", (ROOT / "tests/wrong_backend.py").read_text())
    done = d4r_command("verify", tmp_path / "model.d4r", "--json", FAULT="tokens:0", **wrong)
    rows = {row["backend"]: (row["result"], row["first_stage"]) for row in json.loads(done.stdout)["devices"]}
    assert done.returncode == 1
    assert rows == {"vulkan": ("same", None), "wgpu": ("same", None), "wrong": ("differs", "enc0")}
