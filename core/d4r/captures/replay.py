"""Runs our stages on a capture's inputs, and holds their results against the recorded ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from d4r.captures import Capture, CapturedLaunch, NotRecordedError
from d4r.captures.kernels import STAGES
from d4r.captures.replay_recording import LaunchRecording
from d4r.captures.replay_trials import Check, Trial, make_trial
from d4r.engine.engine import Engine
from d4r.errors import InputError
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.temporal import L_INPUT, L_OUTPUT, LAYERS
from d4r.tools.agreement import StageAgreement, stage_agreement
from d4r.tools.stages import step_through

_STAGE_NAMES = {
    **{stage: [stage] for stage in STAGES},
    "tube": [layer.name for layer in LAYERS if layer.kind == "tube"],
    L_INPUT.name: ["input"],
    L_OUTPUT.name: ["expansion"],
}


@dataclass
class ReplayOutcome:
    """The result of replaying one launch."""

    launch: CapturedLaunch
    results: dict[str, StageAgreement] = field(default_factory=dict)
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None
    """What the capture lacks, if nothing could be compared."""


def choose_launches(capture: Capture, stage: str | None, frame: int | None) -> list[CapturedLaunch]:
    """Choose the launches to replay. A stage or frame of None stands for all."""
    if stage is not None and stage not in _STAGE_NAMES:
        raise InputError(f"there is no stage {stage!r:.40}; choose from {', '.join(_STAGE_NAMES)}")
    launches = capture.runnable()
    if frame is not None:
        capture.check_frame(frame)
    stages = STAGES if stage is None else _STAGE_NAMES[stage]
    launches = [each for each in launches if each.stage in stages and frame in (None, each.frame)]
    if not launches:
        wanted = ("" if stage is None else f"{stage} ") + "launch of preset M or L"
        where = "" if frame is None else f" in frame {frame}"
        raise InputError(f"there is nothing to compare: {capture.path} has no {wanted}{where}")
    for launch in launches:
        launch.check_supported()
    return launches


def _judge(check: Check, result: Floats) -> StageAgreement:
    actual, (expected, storage) = check.expected.like(result), check.expected
    gate = partial(stage_agreement, storage=storage, through_layer=check.through_layer, merged=check.merged)
    found = gate(actual, expected)
    if storage == "snorm8" and check.through_layer:
        # The feature spans −1..1, twice its peak, so it is judged on the 0..1 scale of the images beside it.
        mapped = [((each + 1) / 2).astype(np.float32) for each in (actual, expected)]
        return found._replace(is_same=gate(*mapped).is_same)
    return found


def _run(trial: Trial, outcome: ReplayOutcome, open_engine: Callable[[Model], Engine]) -> None:
    model = Model(name=str(outcome.launch.stage), architecture=outcome.launch.kernel, graph=trial.graph)
    with open_engine(model) as engine:
        # Drivers may compile a kernel in its first launch, which must not count as its time.
        for _ in range(1 if engine.backend == "cpu" else 2):
            steps = list(step_through(engine, trial.frame, trial.inputs))
    outcome.seconds = sum(step.seconds for step in steps)
    results = {name: values for step in steps for name, values in step.results.items()}
    outcome.results = {check.name: _judge(check, results[check.tensor]) for check in trial.checks}


def replay(
    capture: Capture,
    launches: list[CapturedLaunch],
    open_engine: Callable[[Model], Engine],
    *,
    half_history: Path | None = None,
    next_launch: bool = False,
) -> Iterator[ReplayOutcome]:
    """With `next_launch`, a result that was not dumped is taken from the memory of the launch right after."""
    if half_history:
        if not half_history.is_file():
            raise InputError(f"cannot read the half-size history {half_history}: there is no such file")
        if sum(launch.stage == "input" for launch in launches) > 1:
            raise InputError("a half-size history belongs to one frame; choose it with --frame")
    by_number = {launch.number: launch for launch in capture.launches} if next_launch else {}
    for launch in launches:
        outcome = ReplayOutcome(launch)
        try:
            trial = make_trial(
                LaunchRecording(launch, outcome.notes.append, half_history, by_number.get(launch.number + 1))
            )
        except NotRecordedError as error:
            yield ReplayOutcome(launch, skipped=str(error))
        else:
            _run(trial, outcome, open_engine)
            yield outcome
