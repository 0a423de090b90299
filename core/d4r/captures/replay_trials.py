"""A recorded launch as a small graph, with the inputs that the launch had and the results that it left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from d4r.captures import CapturedLaunch, NotRecordedError, weights
from d4r.captures.replay_recording import LaunchRecording, Recorded
from d4r.errors import InputError
from d4r.graph import (
    Downsample,
    FrameValues,
    Graph,
    Heads,
    Input,
    InputFeatures,
    Node,
    Op,
    Reconstruct,
    Sizes,
    TokenExpand,
    WindowLayer,
)
from d4r.graph.ops import Floats
from d4r.graph.output_size import LARGEST_OUTPUT, SMALLEST_RENDER
from d4r.graph.shapes import GRIDS, Size
from d4r.graph.temporal import IMAGES, TemporalStage
from d4r.networks.temporal import L_INPUT, L_OUTPUT, input_for

_FIRST_RESULTS = ("feature", "packed", "output")
"""The roles of the images that go by their node's own name."""


class Check(NamedTuple):
    name: str
    tensor: str
    expected: Recorded
    through_layer: bool = False
    """True if FP8 codes are computed on the way to the tensor, so that flipped ones spread."""
    merged: bool = False


@dataclass(frozen=True)
class Trial:
    graph: Graph
    frame: FrameValues
    inputs: dict[str, Floats]
    checks: list[Check]


class _Builder:
    """Checks come first, so that a launch with nothing to compare is passed over before inputs are read."""

    def __init__(self, recording: LaunchRecording) -> None:
        self.recording = recording
        self.launch = recording.launch
        self._gaps: list[str] = []
        self._nodes: list[Node] = []
        self._inputs: dict[str, Floats] = {}
        self._checks: list[Check] = []

    def check(self, name: str, tensor: str, read: Callable[[], Recorded], **gate: bool) -> None:
        try:
            self._checks.append(Check(name, tensor, read(), **gate))
        except NotRecordedError as error:
            self._gaps.append(str(error))

    def check_images(self, node: str, sizes: Sizes, *roles: str, **gate: bool) -> None:
        for role in roles:
            tensor = node if role in _FIRST_RESULTS else f"{node}.{role}"
            self.check(role, tensor, partial(self.recording.result, role, sizes), **gate)

    def check_tokens(
        self, name: str, tensor: str, argument: str, size: Size, channels: int, **gate: bool
    ) -> None:
        self.check(name, tensor, partial(self.recording.token_result, argument, size, channels), **gate)

    def end_checks(self) -> None:
        if not self._checks:
            raise NotRecordedError(f"dump/ has no results of launch {self.launch.number}")

    def tokens(self, argument: str, grid: str, sizes: Sizes, channels: int) -> str:
        self._inputs[argument] = self.recording.tokens(argument, GRIDS[grid].size(sizes), channels)
        self.add(argument, Input(channels, grid, "fp8"))
        return argument

    def add(self, name: str, op: Op, *inputs: str) -> None:
        self._nodes.append(Node(name, op, inputs))

    def add_stage(self, name: str, op: TemporalStage, frame: FrameValues) -> None:
        """Add a stage whose inputs, apart from the network's values, are the launch's images."""
        for role in op.roles:
            if role != "values":
                self._inputs[role] = self.recording.input(role, frame)
                self.add(role, input_for(IMAGES[role.removeprefix("previous_")]))
        self.add(name, op, *(L_OUTPUT.name if role == "values" else role for role in op.roles))

    def build(self, frame: FrameValues) -> Trial:
        for gap in self._gaps:
            self.recording.note(f"{gap}, so that result is not compared")
        return Trial(Graph(self._nodes), frame, self._inputs, self._checks)


def _unusable(launch: CapturedLaunch, name: str, rule: str) -> InputError:
    what = launch.describe(launch.offset(name))
    return InputError(f"{launch.arguments_path}: {what} is {launch[name]}, and must be {rule}")


def _grid(launch: CapturedLaunch) -> Size:
    width, height = launch["grid"]
    if not all(4 <= side <= LARGEST_OUTPUT and side % 2 == 0 for side in (width, height)):
        raise _unusable(launch, "grid", f"even, from 4 to {LARGEST_OUTPUT}")
    return width, height


def _sizes(launch: CapturedLaunch, shortest: int = 1) -> Sizes:
    render, fine = launch["render_size"], launch["reconstruction_size"]
    output = fine[0] // 3 * 2, fine[1] // 3 * 2
    if not all(0 < side <= LARGEST_OUTPUT * 3 // 2 and side % 3 == 0 for side in fine):
        raise _unusable(launch, "reconstruction_size", f"1.5 times an even size of up to {LARGEST_OUTPUT}")
    if not all(shortest <= side <= most for side, most in zip(render, output, strict=True)):
        raise _unusable(launch, "render_size", f"from {shortest} up to the output's size, {output}")
    return Sizes(render, output)


def _frame(launch: CapturedLaunch, sizes: Sizes) -> FrameValues:
    """Read the frame values that this kernel takes. The frame is even, so layers keep their shift."""
    pairs = ("jitter", "previous_jitter", "motion_scale", "motion_offset")
    values = {name: launch[name] for name in (*pairs, "reset", "depth_inverted") if name in launch.layout}
    for name in pairs:
        if not all(map(math.isfinite, values.get(name, ()))):
            raise _unusable(launch, name, "finite")
    return FrameValues(sizes, **values)


def _check_padded(launch: CapturedLaunch, sizes: Sizes) -> None:
    if launch["grid"] != (padded := GRIDS["padded"].size(sizes)):
        raise _unusable(launch, "grid", f"the render size rounded up to a multiple of 32, {padded}")


def _halved(size: Size) -> Size:
    return size[0] // 2, size[1] // 2


def _check_layer(trial: _Builder, name: str, op: WindowLayer, grid: Size) -> None:
    trial.check_tokens("output", name, "output", grid, op.channels, through_layer=True)
    if op.merge is not None:
        merged = (f"{name}.merged", "merged", _halved(grid), op.merge.shape[1])
        trial.check_tokens("merged", *merged, through_layer=True, merged=True)


def _add_layer(trial: _Builder, name: str, op: WindowLayer, grid: str, sizes: Sizes) -> None:
    if op.expand is None:
        trial.add(name, op, trial.tokens("tokens", grid, sizes, op.channels))
    else:
        coarse = trial.tokens("tokens", f"{grid}/2", sizes, len(op.expand))
        trial.add(name, op, coarse, trial.tokens("skip", grid, sizes, op.channels))


def _layer(trial: _Builder) -> FrameValues:
    name, grid = str(trial.launch.stage), _grid(trial.launch)
    op, sizes = weights.launch_layer(trial.launch, weights.LAYER_KINDS[name]), Sizes(grid, grid)
    _check_layer(trial, name, op, grid)
    trial.end_checks()
    _add_layer(trial, name, op, "render", sizes)
    return FrameValues(sizes)


def _input(trial: _Builder) -> FrameValues:
    launch, name = trial.launch, L_INPUT.name
    sizes, page, op = _sizes(launch, SMALLEST_RENDER), launch["dither_page"], weights.first_op(launch)
    _check_padded(launch, sizes)
    if not 0 <= page < 8:
        raise _unusable(launch, "dither_page", "from 0 to 7")
    trial.check_images("features", sizes, "near", "far", "own")
    if isinstance(op, WindowLayer):
        _check_layer(trial, name, op, launch["grid"])
        # The page is the frame's number, and an odd one would flip the shift that was recorded.
        op = replace(op, shift_x=op.shift_x ^ page % 2 * 2)
    else:
        trial.check_tokens(
            "tokens", name, "merged", _halved(launch["grid"]), len(op.bias), through_layer=True
        )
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
    trial.add_stage("features", features, frame)
    trial.add(name, op, "features")
    return frame


def _expansion(trial: _Builder) -> FrameValues:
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
    trial.check_images("heads", sizes, "feature", "gates", "mix", "shape", through_layer=True)
    trial.end_checks()
    if isinstance(op, TokenExpand):
        trial.add(name, op, trial.tokens("tokens", f"{grid}/2", sizes, len(op.weight)))
    else:
        _add_layer(trial, name, op, grid, sizes)
    limit, gain = (weights.launch_constant(launch, each) for each in ("sharpness_limit", "correlation_gain"))
    frame = _frame(launch, sizes)
    trial.add_stage(
        "heads", Heads(preset=str(launch.preset), sharpness_limit=limit, correlation_gain=gain), frame
    )
    return frame


def _reconstruction(trial: _Builder) -> FrameValues:
    launch = trial.launch
    frame = _frame(launch, _sizes(launch))
    trial.check_images("reconstruction", frame.sizes, "packed", "history", "half")
    trial.end_checks()
    gain = weights.launch_constant(launch, "gate_gain")
    trial.add_stage(
        "reconstruction", Reconstruct(preset=str(launch.preset), hdr=launch.hdr, gate_gain=gain), frame
    )
    return frame


def _downsample(trial: _Builder) -> FrameValues:
    launch = trial.launch
    frame = _frame(launch, _sizes(launch))
    if launch["output_size"] != frame.sizes.output:
        raise _unusable(launch, "output_size", f"two thirds of the reconstruction's, {frame.sizes.output}")
    trial.check_images("downsample", frame.sizes, "output")
    trial.end_checks()
    trial.add_stage("downsample", Downsample(hdr=launch.hdr), frame)
    return frame


_STAGES = {
    "input": _input,
    "expansion": _expansion,
    "reconstruction": _reconstruction,
    "downsample": _downsample,
}


def make_trial(recording: LaunchRecording) -> Trial:
    """Build the trial, or raise NotRecordedError if the capture lacks an input, or every result."""
    trial = _Builder(recording)
    return trial.build(_STAGES.get(str(recording.launch.stage), _layer)(trial))
