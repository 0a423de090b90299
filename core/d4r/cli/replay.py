"""`d4r replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from d4r.captures import Capture
from d4r.captures import replay as replaying
from d4r.cli import common
from d4r.engine.engine import Engine
from d4r.errors import InputError
from d4r.model import Model

_COLUMNS = ("frame", "stage", "output", "identical", "largest difference", "PSNR", "ms", "result")


def replay(
    path: Annotated[Path, typer.Argument(metavar="CAPTURE", help="A folder with replay/ and dump/.")],
    stage: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Only input, enc1, enc2, tube, tube0 to tube5, dec2, dec1, expansion, reconstruction "
            "or downsample.",
        ),
    ] = None,
    frame: Annotated[int | None, typer.Option(metavar="N", help="Only this frame, counted from 0.")] = None,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    matrix_units: common.MatrixOption = True,
    exact: common.ExactOption = False,
    half_history: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The previous half-size history, as raw RGB10A2 or as EXR."),
    ] = None,
    next_launch: Annotated[
        bool,
        typer.Option("--next-launch", help="Take results that dump/ lacks from the next launch's memory."),
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Run each stage on its captured inputs, and compare with its captured outputs.

    Exits with 1 if any differs, and with 2 if there is nothing to compare.
    """
    capture = Capture(path)
    launches = replaying.choose_launches(capture, stage, frame)
    used: dict[str, str] = {}

    def open_engine(model: Model) -> Engine:
        engine = Engine(model, backend, device=device, matrix_units=matrix_units, exact=exact)
        used.update(backend=engine.backend, device=engine.device_name)
        return engine

    outcomes = list(
        replaying.replay(capture, launches, open_engine, half_history=half_history, next_launch=next_launch)
    )
    rows = [_describe(outcome, name) for outcome in outcomes for name in outcome.results]
    if not rows:
        advice = (
            "it has no dump/, which holds the results; record again with D4R_CUDA_LAUNCH_DUMP_DIR"
            if not capture.dumps
            else outcomes[0].skipped
        )
        raise InputError(f"there is nothing to compare in {path}: {advice}")
    notes = [
        f"frame {outcome.launch.frame}, {outcome.launch.stage}: {note}"
        for outcome in outcomes
        for note in ([f"skipped, as {outcome.skipped}"] if outcome.skipped else outcome.notes)
    ]
    if as_json:
        common.print_json({"capture": capture.name, **used, "results": rows, "notes": notes})
    else:
        common.print_table(_COLUMNS, map(_cells, rows))
    for note in notes:
        common.say(note)
    differing = sum(row["result"] != "same" for row in rows)
    verdict = (
        f"{differing} of {len(rows)} results differ" if differing else "every result is within tolerance"
    )
    common.say(f"{verdict}, on {used['backend']} ({used['device']})")
    if differing:
        raise typer.Exit(1)


def _describe(outcome: replaying.ReplayOutcome, name: str) -> dict[str, Any]:
    found, launch = outcome.results[name], outcome.launch
    return {
        "frame": launch.frame,
        "stage": launch.stage,
        "launch": launch.number,
        "output": name,
        "identical": found.identical,
        "largest_error": found.largest_error,
        "psnr": found.psnr,
        "milliseconds": 1000 * outcome.seconds,
        "result": "same" if found.is_same else "differs",
    }


def _cells(row: dict[str, Any]) -> list[str]:
    figures = (f"{row['identical']:.2%}", f"{row['largest_error']:.3g}", f"{row['psnr']:.1f} dB")
    return [row["frame"], row["stage"], row["output"], *figures, f"{row['milliseconds']:.2f}", row["result"]]
