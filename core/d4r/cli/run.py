"""`d4r run`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from d4r.cli import common
from d4r.cli.sequence import is_sequence, run_sequence
from d4r.errors import InputError
from d4r.files import check_destination
from d4r.formats import DEFAULT_MODEL, load
from d4r.media import FrameFormat
from d4r.model import Model
from d4r.networks.bicubic import bicubic
from d4r.runtime.engine import Engine
from d4r.runtime.selection import DRIVER_ADVICE


def run(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A picture, or a frames.json.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A file, or a folder for frames. By default INPUT_MODEL, beside the input."
        ),
    ] = None,
    model_name: Annotated[str, typer.Option("--model", "-m", help=common.MODEL_HELP)] = DEFAULT_MODEL,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    precision: common.PrecisionOption = "f16",
    tile: Annotated[
        int | None, typer.Option(min=1, help="The largest tile, in input pixels before the overlap.")
    ] = None,
    form: Annotated[
        FrameFormat | None, typer.Option("--format", help="How frames are written. By default exr.")
    ] = None,
    exact: common.ExactOption = False,
    matrix_units: common.MatrixOption = True,
    prebuilt: common.PrebuiltOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Run a model on a picture, or a temporal model on rendered frames."""
    started = time.perf_counter()
    model, model_path = load(model_name), Path(model_name)
    if is_sequence(source):
        if not model.is_temporal:
            raise InputError(
                f"{source} lists frames for a temporal model, but {model_name} is for single pictures; "
                "name a temporal model with -m"
            )
        _refuse("a frames.json", {"--tile": tile is not None, "--precision f32": precision == "f32"})
    elif model.is_temporal:
        raise InputError(
            f"{model_name} is a temporal model, which needs motion and depth too; "
            f"give it a frames.json, not {source}"
        )
    else:
        _refuse("a picture", {"--format": form is not None, "--exact": exact})

    def open_engine(**options: Any) -> Engine:
        chosen = common.device_choice(device)
        options |= {"tile": tile, "matrix_units": matrix_units, "prebuilt": prebuilt, "exact": exact}
        engine = Engine(model, backend, precision, device=chosen, **options)
        if backend == "auto" and engine.backend == "cpu" and not exact:
            common.say(f"no GPU was found, so this runs on the cpu, slowly. To use one, {DRIVER_ADVICE}")
        if engine.precision == "f16" and model.safe_precision == "f32":
            common.say(
                f"this model loses accuracy in f16 ({model.f16_psnr} dB on hard edges); see --precision f32"
            )
        return engine

    if is_sequence(source):
        folder = output or source.with_name(f"{source.stem}_{model_path.stem}")
        engine, written = run_sequence(
            source, folder, form or "exr", open_engine, model_path=model_path, overwrite=overwrite
        )
    else:
        engine, written = _run_picture(
            source, output, model, open_engine, model_path=model_path, overwrite=overwrite
        )
    if prebuilt:
        common.report_unbuilt(engine)
    where = f"{engine.backend} ({engine.device_name})"
    common.say(f"wrote {written}, {model.name} on {where}, {time.perf_counter() - started:.1f} s")


def _refuse(subject: str, options: dict[str, bool]) -> None:
    for option, is_given in options.items():
        if is_given:
            raise InputError(f"{option} does not apply to {subject}; leave it out")


def _run_picture(
    source: Path,
    output: Path | None,
    model: Model,
    open_engine: Callable[[], Engine],
    *,
    model_path: Path,
    overwrite: bool,
) -> tuple[Engine, str]:
    """Returns the engine, closed, and what was written."""
    from d4r.media.pictures import Picture, check_writable, write_picture

    colour, alpha = common.read_picture(source, model.scale)
    height, width = (model.scale * length for length in colour.shape[:2])
    suffix = ".exr" if colour.dtype.kind == "f" else ".png"
    output = output or source.with_name(f"{source.stem}_{model_path.stem}{suffix}")
    check_destination(output, overwrite=overwrite, sources=(source, model_path))
    check_writable(output, width, height, alpha=alpha is not None)

    with open_engine() as engine:
        colour = engine.run(colour)
    if alpha is not None:
        with Engine(bicubic("alpha", model.scale, channels=1), "cpu") as alpha_engine:
            alpha = alpha_engine.run(alpha)
    write_picture(output, Picture(colour, alpha))
    return engine, f"{output}: {width}×{height}"
