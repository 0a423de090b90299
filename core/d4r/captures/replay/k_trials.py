"""The trials of preset K's launches."""

from dataclasses import replace
from functools import partial

import numpy as np

from d4r.captures import CapturedLaunch, NotRecordedError
from d4r.captures.k_parameters import exposure_factors, table_index, unusual_constants
from d4r.captures.k_weights import K_KINDS, launch_k_layer, launch_tables
from d4r.captures.replay.builder import TrialBuilder, halved
from d4r.captures.replay.recording import Recorded
from d4r.errors import InputError
from d4r.graph import FrameValues, KInput, KOutput, Sizes
from d4r.graph.frame import LARGEST_FACTOR
from d4r.graph.ops import Floats
from d4r.graph.output_size import K_RULES
from d4r.graph.preset_k import k_image
from d4r.graph.shapes import GRIDS, Size
from d4r.graph.temporal import MOTION_AT_OUTPUT_SIZE
from d4r.graph.wide_layer import HEAD_RESULTS, SHIFT_CYCLE, WIDE_SIDE
from d4r.tools.agreement import StageAgreement, k_layer_agreement, k_stage_agreement, stage_agreement

_LARGEST = K_RULES.largest_output
_FEATURES = 16


def _layer_gate(actual: Floats, expected: Recorded) -> StageAgreement:
    return k_layer_agreement(actual, expected.values)


def _stage_gate(actual: Floats, expected: Recorded, role: str = "") -> StageAgreement:
    if expected.storage != "f16":
        return stage_agreement(actual, *expected)
    return k_stage_agreement(actual, expected.values, role)


def _output_size(launch: CapturedLaunch) -> Size:
    if launch.stage == "output":
        width, height = launch["output_size"]
        if not all(1 <= side <= _LARGEST for side in (width, height)):
            raise launch.unusable("output_size", f"from 1 to {_LARGEST}")
    else:
        if not all(1 / _LARGEST <= each <= 1 for each in launch["inverse_output_size"]):
            raise launch.unusable("inverse_output_size", f"1 over a size of up to {_LARGEST}")
        width, height = (round(1 / each) for each in launch["inverse_output_size"])
    return width, height


def _image_rows(launch: CapturedLaunch) -> tuple[int, int] | None:
    if launch.stage not in ("input", "output"):
        return None
    sizes = Sizes(size := _output_size(launch), size)
    return size[1], 4 * GRIDS[_token_grid(launch, sizes)].size(sizes)[1]


def _layer(trial: TrialBuilder) -> FrameValues:
    launch, name = trial.launch, str(trial.launch.stage)
    kind, grid, shift = K_KINDS[name], launch["grid"], launch["shift"]
    step, even = (2, "even, ") if kind.merged or kind.coarse else (1, "")
    if not all(WIDE_SIDE <= side <= _LARGEST // 4 and side % step == 0 for side in grid):
        raise launch.unusable("grid", f"{even}from {WIDE_SIDE} to {_LARGEST // 4}")
    if not all(each in range(0, WIDE_SIDE, step) for each in shift):
        raise launch.unusable("shift", f"{even}from 0 to {WIDE_SIDE - step}")
    trial.check_tokens(
        "output", name, "output", grid, HEAD_RESULTS if kind.has_head else kind.channels, _layer_gate
    )
    if kind.merged:
        trial.check_tokens("merged", f"{name}.merged", "merged", halved(grid), kind.merged, _layer_gate)
    checks, sizes = trial.end_checks(), Sizes(grid, grid)
    if name == "dec5" and not checks[0].expected.values.any():
        raise NotRecordedError(
            "dec5's recorded result is all zeros, which an old translation layer causes; "
            "the capture's weights are good, and its pictures are not"
        )
    if kind.coarse:
        inputs = [("tokens", "render/2", kind.coarse), ("skip", "render", kind.channels)]
    else:
        inputs = [("tokens", "render", _FEATURES if kind.embeds else kind.channels)]
    op = replace(launch_k_layer(launch), shifts=shift * SHIFT_CYCLE)
    trial.add(name, op, *(trial.tokens(argument, on, sizes, width) for argument, on, width in inputs))
    trial.locate_layer(_image_rows)
    return FrameValues(sizes)


def _token_grid(launch: CapturedLaunch, sizes: Sizes) -> str:
    """The input kernel is told only the grid's width."""
    name = "grid" if launch.stage == "output" else "grid_width"
    for grid in ("tokens", "few tokens"):
        if launch[name] in (size := GRIDS[grid].size(sizes), size[0]):
            return grid
    raise launch.unusable(name, f"that of the output's token grid, {GRIDS['tokens'].size(sizes)}")


def _frame(launch: CapturedLaunch) -> FrameValues:
    assert launch.role
    output, (width, height) = _output_size(launch), (each + 1 for each in launch["color_extent"])
    if not (1 <= width <= output[0] and 1 <= height <= output[1]):
        raise launch.unusable("color_extent", f"the render size less 1, within the output's {output}")
    is_large = launch.role.motion_at_output_size
    moving = output if is_large else (width, height)
    for name in ("motion_extent",) if is_large else ("motion_extent", "depth_extent"):
        if launch[name] != (extent := (moving[0] - 1, moving[1] - 1)):
            raise launch.unusable(name, f"the {'output' if is_large else 'render'} size less 1, {extent}")
    numbers = ("motion_scale", "motion_offset", "jitter", "jitter_less_half", "sharpness")
    for name in launch.layout.keys() & numbers:
        most = 2 if name.startswith("jitter") else LARGEST_FACTOR
        if not (np.abs(launch[name]) <= most).all():
            raise launch.unusable(name, f"within ±{most:g}")
    scale_x, scale_y = (launch["motion_scale"][axis] * moving[axis] / output[axis] for axis in (0, 1))
    frame = FrameValues(
        Sizes((width, height), output),
        reset=launch["reset"],
        motion_scale=(scale_x, scale_y),
        motion_offset=launch["motion_offset"],
        depth_inverted=launch.role.depth_inverted,
    )
    if launch.stage == "input":
        return replace(frame, jitter=launch["jitter"])
    x, y = launch["jitter_less_half"]
    return replace(frame, jitter=(x + 0.5, y + 0.5), sharpness=launch["sharpness"])


def _add_stage(trial: TrialBuilder, op: KInput | KOutput, frame: FrameValues, grid: str) -> None:
    launch = trial.launch
    shapes = {role: k_image(role, GRIDS[grid]) for role in op.roles}
    if op.motion_at_output_size:
        shapes["motion"] = MOTION_AT_OUTPUT_SIZE
    exposure, values = shapes.pop("exposure", None), shapes.pop("values", None)
    trial.add_images(shapes, frame)
    if exposure:
        factors = exposure_factors(launch)
        if not all(1 / LARGEST_FACTOR <= each <= LARGEST_FACTOR for each in factors):
            raise InputError(
                f"{launch.arguments_path}: with its textures, it gives the exposure, ratio and gain "
                f"{', '.join(f'{each:g}' for each in factors)}; they must be positive and finite"
            )
        trial.add_input("exposure", exposure, np.array([[[*factors, 1]]], np.float32))
    if values:
        trial.tokens("values", grid, frame.sizes, values.channels)
    trial.add("stage", op, *op.roles)
    for message in unusual_constants(launch, frame.sizes):
        trial.recording.note(f"{message}, so results may differ")


def _stage(trial: TrialBuilder) -> FrameValues:
    launch = trial.launch
    assert launch.role
    frame = _frame(launch)
    grid, sizes = _token_grid(launch, frame.sizes), frame.sizes
    settings = {"hdr": launch.hdr, "motion_at_output_size": launch.role.motion_at_output_size}
    if launch.stage == "input":
        trial.check_tokens("tokens", "stage", "tokens", GRIDS[grid].size(sizes), _FEATURES, _stage_gate)
        trial.end_checks()
        _add_stage(trial, KInput(**settings), frame, grid)
        return frame
    table = table_index(launch)
    for role in ("output", "history", "lumas", "feature"):
        read = partial(trial.recording.result, role, k_image(role, GRIDS[grid]), sizes)
        # An LDR output has no highlights to compress.
        gate = partial(_stage_gate, role="" if role == "output" and not launch.hdr else role)
        trial.check(role, "stage" if role == "output" else f"stage.{role}", read, gate)
    trial.end_checks()
    _add_stage(trial, KOutput(**settings, tables=launch_tables(launch)[table : table + 1]), frame, grid)
    return frame


def add_k_launch(trial: TrialBuilder) -> FrameValues:
    return _layer(trial) if trial.launch.stage in K_KINDS else _stage(trial)
