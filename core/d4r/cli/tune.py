"""`d4r tune`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from d4r.cli import common
from d4r.cli.terminal import Terminal
from d4r.engine.engine import Engine
from d4r.loading import load

if TYPE_CHECKING:
    from d4r.tools.tuning import Search


def tune(
    model_name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=common.MODEL_HELP)] = None,
    size: common.SizeOption = "1280x720",
    seconds: Annotated[float, typer.Option(min=0, help="Start no further trial after so long.")] = 120,
    frames: common.FramesOption = 10,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    precision: common.PrecisionOption = "f16",
    matrix_units: common.MatrixOption = True,
    as_json: common.JsonOption = False,
) -> None:
    """Find a model's fastest schedules on this device, check them, and use them from now on."""
    from d4r.tools.tuning import Tuner

    lengths, model = common.lengths_of("--size", size), load(model_name)
    tuner = Tuner(
        lambda: Engine(model, backend, precision, device=device, matrix_units=matrix_units), lengths, frames
    )
    with Terminal().progress("trials", None) as advance:
        outcome = tuner.run(seconds, advance)
    layers = [_describe(each) for each in outcome.searches]
    if as_json:
        facts = {name: each for name, each in outcome._asdict().items() if name != "searches"}
        common.print_json({"model": model.name, **facts, "layers": layers})
        return
    rows = [[f"{cell:.3f}" if isinstance(cell, float) else cell for cell in each.values()] for each in layers]
    common.print_table(("layers like", "tried", "default ms", "best ms", "schedule"), rows)
    before, after = outcome.default_milliseconds, outcome.tuned_milliseconds
    gain = f"{after:.3f} ms, from {before:.3f}" if after < before else f"{before:.3f} ms; the defaults stay"
    print()
    print(common.printable(f"{model.name} on {outcome.device}: {gain}"))
    if not outcome.is_complete:
        common.say("the time ran out before the search ended; see --seconds")


def _describe(search: "Search") -> dict[str, Any]:
    settings = ", ".join(f"{name} {value}" for name, value in search.best.settings.items())
    return {
        "stage": search.stage,
        "tried": len(search.milliseconds),
        "default_milliseconds": search.milliseconds[search.default],
        "best_milliseconds": search.milliseconds[search.best],
        "schedule": f"{type(search.best).__name__}: {settings}",
    }
