"""The trials of the launches of presets M and L."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from d4r.captures import CapturedLaunch, NotRecordedError, weights
from d4r.captures.replay.builder import Gate, TrialBuilder, halved
from d4r.captures.replay.recording import Recorded
from d4r.graph import (
    Downsample,
    FrameValues,
    Heads,
    InputFeatures,
    Reconstruct,
    Sizes,
    TokenExpand,
    WindowLayer,
)
from d4r.graph.ops import Floats
from d4r.graph.output_size import LARGEST_OUTPUT, SMALLEST_RENDER
from d4r.graph.shapes import GRIDS, Size
from d4r.graph.temporal import IMAGES, TemporalStage
from d4r.networks.temporal import L_INPUT, L_OUTPUT
from d4r.tools.agreement import StageAgreement, stage_agreement

_FIRST_RESULTS = ("feature", "packed", "output")
"""The roles of the images that go by their node's own name."""


def _gate(
    actual: Floats, expected: Recorded, *, through_layer: bool = False, merged: bool = False
) -> StageAgreement:
    """`through_layer` says that FP8 codes are computed on the way to the result, so flipped ones spread."""
    gate = partial(stage_agreement, storage=expected.storage, through_layer=through_layer, merged=merged)
    found = gate(actual, expected.values)
    if expected.storage == "snorm8" and through_layer:
        # The feature spans −1..1, twice its peak, so it is judged on the 0..1 scale of the images beside it.
        mapped = [((each + 1) / 2).astype(np.float32) for each in (actual, expected.values)]
        return found._replace(is_same=gate(*mapped).is_same)
    return found


_LAYER_GATE = partial(_gate, through_layer=True)


def _check_images(trial: TrialBuilder, node: str, sizes: Sizes, *roles: str, gate: Gate = _gate) -> None:
    for role in roles:
        tensor = node if role in _FIRST_RESULTS else f"{node}.{role}"
        trial.check(role, tensor, partial(trial.recording.result, role, IMAGES[role], sizes), gate)


def _add_stage(trial: TrialBuilder, name: str, op: TemporalStage, frame: FrameValues) -> None:
    """Add a stage whose inputs, apart from the network's values, are the launch's images."""
    trial.add_images(
        {role: IMAGES[role.removeprefix("previous_")] for role in op.roles if role != "values"}, frame
    )
    trial.add(name, op, *(L_OUTPUT.name if role == "values" else role for role in op.roles))


def _grid(launch: CapturedLaunch) -> Size:
    width, height = launch["grid"]
    if not all(4 <= side <= LARGEST_OUTPUT and side % 2 == 0 for side in (width, height)):
        raise launch.unusable("grid", f"even, from 4 to {LARGEST_OUTPUT}")
    return width, height


def _sizes(launch: CapturedLaunch, shortest: int = 1) -> Sizes:
    render, fine = launch["render_size"], launch["reconstruction_size"]
    output = fine[0] // 3 * 2, fine[1] // 3 * 2
    if not all(0 < side <= LARGEST_OUTPUT * 3 // 2 and side % 3 == 0 for side in fine):
        raise launch.unusable("reconstruction_size", f"1.5 times an even size of up to {LARGEST_OUTPUT}")
    if not all(shortest <= side <= most for side, most in zip(render, output, strict=True)):
        raise launch.unusable("render_size", f"from {shortest} up to the output's size, {output}")
    return Sizes(render, output)


def _frame(launch: CapturedLaunch, sizes: Sizes) -> FrameValues:
    """Read the frame values that this kernel takes. The frame is even, so layers keep their shift."""
    pairs = ("jitter", "previous_jitter", "motion_scale", "motion_offset")
    values = {name: launch[name] for name in (*pairs, "reset", "depth_inverted") if name in launch.layout}
    for name in pairs:
        if not all(map(math.isfinite, values.get(name, ()))):
            raise launch.unusable(name, "finite")
    return FrameValues(sizes, **values)


def _check_padded(launch: CapturedLaunch, sizes: Sizes) -> None:
    if launch["grid"] != (padded := GRIDS["padded"].size(sizes)):
        raise launch.unusable("grid", f"the render size rounded up to a multiple of 32, {padded}")


def _image_rows(launch: CapturedLaunch) -> tuple[int, int] | None:
    if "render_size" not in launch.layout:
        return None
    sizes = _sizes(launch)
    return sizes.input[1], GRIDS["padded"].size(sizes)[1]


def _check_layer(trial: TrialBuilder, name: str, op: WindowLayer, grid: Size) -> None:
    trial.check_tokens("output", name, "output", grid, op.channels, _LAYER_GATE)
    if op.merge is not None:
        merged = (f"{name}.merged", "merged", halved(grid), op.merge.shape[1])
        trial.check_tokens("merged", *merged, partial(_LAYER_GATE, merged=True))


def _add_layer(trial: TrialBuilder, name: str, op: WindowLayer, grid: str, sizes: Sizes) -> None:
    if op.expand is None:
        trial.add(name, op, trial.tokens("tokens", grid, sizes, op.channels))
    else:
        coarse = trial.tokens("tokens", f"{grid}/2", sizes, len(op.expand))
        trial.add(name, op, coarse, trial.tokens("skip", grid, sizes, op.channels))


def _layer(trial: TrialBuilder) -> FrameValues:
    name, grid = str(trial.launch.stage), _grid(trial.launch)
    op, sizes = weights.launch_layer(trial.launch, weights.LAYER_KINDS[name]), Sizes(grid, grid)
    _check_layer(trial, name, op, grid)
    trial.end_checks()
    _add_layer(trial, name, op, "render", sizes)
    trial.locate_layer(_image_rows)
    return FrameValues(sizes)


def _input(trial: TrialBuilder) -> FrameValues:
    launch, name = trial.launch, L_INPUT.name
    sizes, page, op = _sizes(launch, SMALLEST_RENDER), launch["dither_page"], weights.first_op(launch)
    _check_padded(launch, sizes)
    if not 0 <= page < 8:
        raise launch.unusable("dither_page", "from 0 to 7")
    _check_images(trial, "features", sizes, "near", "far", "own")
    if isinstance(op, WindowLayer):
        _check_layer(trial, name, op, launch["grid"])
        # The page is the frame's number, and an odd one would flip the shift that was recorded.
        op = replace(op, shift_x=op.shift_x ^ page % 2 * 2)
    else:
        trial.check_tokens("tokens", name, "merged", halved(launch["grid"]), len(op.bias), _LAYER_GATE)
    trial.end_checks()
    frame, fine = _frame(launch, sizes), launch["reconstruction_size"]
    scale_x, scale_y = (frame.motion_scale[axis] * sizes.input[axis] / fine[axis] for axis in (0, 1))
    frame = replace(frame, number=page, motion_scale=(scale_x, scale_y))
    features = InputFeatures(
        hdr=launch.hdr,
        dither=weights.launch_dither(launch),
        change_scale=weights.launch_constant(launch, "change_scale"),
        change_gain=weights.launch_constant(launch, "change_gain"),
        border=2 if isinstance(op, WindowLayer) else 0,
    )
    _add_stage(trial, "features", features, frame)
    trial.add(name, op, "features")
    return frame


def _expansion(trial: TrialBuilder) -> FrameValues:
    launch, name = trial.launch, L_OUTPUT.name
    size, op = _grid(launch), weights.last_op(launch)
    if isinstance(op, TokenExpand):
        sizes = _sizes(launch)
    else:  # L's kernel is not told the render size, which its images have.
        width, height = map(min, size, trial.recording.image_size("feature", "gates", "mix", "shape") or size)
        sizes = Sizes((width, height), size)
    grid = "render" if sizes.input == size else "padded"
    if grid == "padded":
        _check_padded(launch, sizes)
    _check_images(trial, "heads", sizes, "feature", "gates", "mix", "shape", gate=_LAYER_GATE)
    trial.end_checks()
    if isinstance(op, TokenExpand):
        trial.add(name, op, trial.tokens("tokens", f"{grid}/2", sizes, len(op.weight)))
    else:
        _add_layer(trial, name, op, grid, sizes)
    limit, gain = (weights.launch_constant(launch, each) for each in ("sharpness_limit", "correlation_gain"))
    frame = _frame(launch, sizes)
    _add_stage(
        trial, "heads", Heads(preset=str(launch.preset), sharpness_limit=limit, correlation_gain=gain), frame
    )
    return frame


def _reconstruction(trial: TrialBuilder) -> FrameValues:
    launch = trial.launch
    frame = _frame(launch, _sizes(launch))
    _check_images(trial, "reconstruction", frame.sizes, "packed", "history", "half")
    trial.end_checks()
    gain = weights.launch_constant(launch, "gate_gain")
    _add_stage(
        trial, "reconstruction", Reconstruct(preset=str(launch.preset), hdr=launch.hdr, gate_gain=gain), frame
    )
    return frame


def _downsample(trial: TrialBuilder) -> FrameValues:
    launch = trial.launch
    frame = _frame(launch, _sizes(launch))
    if launch["output_size"] != frame.sizes.output:
        raise launch.unusable("output_size", f"two thirds of the reconstruction's, {frame.sizes.output}")
    _check_images(trial, "downsample", frame.sizes, "output")
    trial.end_checks()
    _add_stage(trial, "downsample", Downsample(hdr=launch.hdr), frame)
    return frame


_STAGES = {
    "input": _input,
    "expansion": _expansion,
    "reconstruction": _reconstruction,
    "downsample": _downsample,
}


def add_launch(trial: TrialBuilder) -> FrameValues:
    launch = trial.launch
    if launch.role and launch.role.motion_at_output_size:
        raise NotRecordedError("the arguments of a kernel with motion at output size (mvhi) are not known")
    return _STAGES.get(str(launch.stage), _layer)(trial)
