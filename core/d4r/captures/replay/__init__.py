"""Runs our stages on a capture's inputs, and holds their results against the recorded ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d4r.captures import Capture, CapturedLaunch, NotRecordedError
from d4r.captures.kernels import K_STAGES, STAGES
from d4r.captures.replay.builder import Check, Trial, TrialBuilder
from d4r.captures.replay.k_trials import add_k_launch
from d4r.captures.replay.recording import LaunchRecording
from d4r.captures.replay.trials import add_launch
from d4r.device.selection import HOST_BACKENDS
from d4r.engine.engine import Engine
from d4r.errors import InputError
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.temporal import L_INPUT, L_OUTPUT, LAYERS
from d4r.tools.agreement import StageAgreement
from d4r.tools.stages import step_through

_STAGE_NAMES = {
    **{stage: [stage] for stage in STAGES},
    "tube": [layer.name for layer in LAYERS if layer.kind == "tube"],
    L_INPUT.name: ["input"],
    L_OUTPUT.name: ["expansion"],
}
_K_STAGE_NAMES = {stage: [stage] for stage in K_STAGES}


class Rows(NamedTuple):
    span: range
    found: StageAgreement


class Breakdown(NamedTuple):
    """A result's parts, each compared as if it were the whole. Only the whole has a verdict that counts."""

    channels: list[StageAgreement]
    inside: Rows | None
    """This is None if the capture does not tell the image's size."""
    padding: Rows | None


@dataclass
class ReplayOutcome:
    """The result of replaying one launch."""

    launch: CapturedLaunch
    results: dict[str, StageAgreement] = field(default_factory=dict)
    breakdowns: dict[str, Breakdown] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    """The stage took so long in each of its runs."""
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None
    """What the capture lacks, if nothing could be compared."""


def choose_launches(capture: Capture, stage: str | None, frame: int | None) -> list[CapturedLaunch]:
    """Choose the launches to replay. A stage or frame of None stands for all."""
    launches = capture.runnable()
    names, presets = (_K_STAGE_NAMES, "K") if capture.preset() == "K" else (_STAGE_NAMES, "M or L")
    if stage is not None and stage not in names:
        raise InputError(f"preset {presets} has no stage {stage!r:.40}; choose from {', '.join(names)}")
    if frame is not None:
        capture.check_frame(frame)
    stages = names if stage is None else names[stage]
    launches = [each for each in launches if each.stage in stages and frame in (None, each.frame)]
    if not launches:
        wanted = ("" if stage is None else f"{stage} ") + f"launch of preset {presets}"
        where = "" if frame is None else f" in frame {frame}"
        raise InputError(f"there is nothing to compare: {capture.path} has no {wanted}{where}")
    return launches


def _break_down(check: Check, actual: Floats, inside: int | None) -> Breakdown:
    def judge(part: tuple[slice, ...]) -> StageAgreement:
        return check.gate(actual[part], check.expected._replace(values=check.expected.values[part]))

    def rows(start: int, stop: int) -> Rows | None:
        return Rows(range(start, stop), judge(np.s_[start:stop, :])) if start < stop else None

    channels = [judge(np.s_[:, :, at : at + 1]) for at in range(actual.shape[2])]
    if inside is None:
        return Breakdown(channels, None, None)
    return Breakdown(channels, rows(0, inside), rows(inside, len(actual)))


def _run(trial: Trial, outcome: ReplayOutcome, open_engine: Callable[[Model], Engine], repeat: int) -> None:
    model = Model(name=str(outcome.launch.stage), architecture=outcome.launch.kernel, graph=trial.graph)
    with open_engine(model) as engine:
        # Drivers may compile a kernel in its first launch, which must not count as its time.
        for _ in range(repeat + (engine.backend not in HOST_BACKENDS)):
            steps = list(step_through(engine, trial.frame, trial.inputs))
            outcome.seconds.append(sum(step.seconds for step in steps))
    del outcome.seconds[:-repeat]
    results = {name: values for step in steps for name, values in step.results.items()}
    for check in trial.checks:
        actual = check.expected.like(results[check.tensor])
        outcome.results[check.name] = check.gate(actual, check.expected)
        outcome.breakdowns[check.name] = _break_down(check, actual, trial.rows_inside(check.tensor))


def replay(
    capture: Capture,
    launches: list[CapturedLaunch],
    open_engine: Callable[[Model], Engine],
    *,
    half_history: Path | None = None,
    next_launch: bool = False,
    repeat: int = 1,
) -> Iterator[ReplayOutcome]:
    """With `next_launch`, a result that was not dumped is taken from the memory of the launch right after."""
    if repeat < 1:
        raise InputError(f"--repeat must be at least 1, not {repeat}")
    if half_history:
        if capture.preset() == "K":
            raise InputError("preset K has no half-size history; leave out --half-history")
        if not half_history.is_file():
            raise InputError(f"cannot read the half-size history {half_history}: there is no such file")
        if sum(launch.stage == "input" for launch in launches) > 1:
            raise InputError("a half-size history belongs to one frame; choose it with --frame")
    by_number = {launch.number: launch for launch in capture.launches} if next_launch else {}
    add = add_k_launch if capture.preset() == "K" else add_launch
    runnable = capture.runnable()
    for launch in launches:
        outcome, successor = ReplayOutcome(launch), by_number.get(launch.last_number + 1)
        same_frame = [each for each in runnable if each.frame == launch.frame]
        builder = TrialBuilder(
            LaunchRecording(launch, outcome.notes.append, half_history, successor, same_frame)
        )
        with capture.naming_preset():
            try:
                trial = builder.build(add(builder))
            except NotRecordedError as error:
                outcome = ReplayOutcome(launch, skipped=str(error))
            else:
                _run(trial, outcome, open_engine, repeat)
        yield outcome
