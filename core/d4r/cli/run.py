"""`d4r run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from d4r.cli import common, model_options
from d4r.cli.picture import run_picture
from d4r.cli.sequence import is_sequence, run_sequence
from d4r.errors import InputError
from d4r.formats import load
from d4r.media import FrameFormat
from d4r.runtime.engine import Engine
from d4r.runtime.selection import DRIVER_ADVICE
from d4r.runtime.values import NamedValues


def run(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A picture, or a frames.json.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A file, or a folder for frames. By default INPUT_MODEL, beside the input."
        ),
    ] = None,
    model_name: Annotated[str | None, typer.Option("--model", "-m", help=common.MODEL_HELP)] = None,
    fx: model_options.Fx = None,
    value_range: model_options.ValueRange = None,
    colour: model_options.Colour = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=NUMBER", help="A named value of the effects.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option("--time", help="`t` in the effects, for a picture.")
    ] = None,
    other: Annotated[Path | None, typer.Option(metavar="PICTURE", help="What `blend` blends with.")] = None,
    depth: Annotated[
        Path | None, typer.Option(metavar="PICTURE", help="Depth, in grey.", rich_help_panel="CNN2")
    ] = None,
    profile: model_options.Profile = None,
    activation: model_options.Activation = None,
    wave: model_options.Wave = None,
    border: model_options.Border = None,
    mip_level: model_options.MipLevel = None,
    blend: model_options.Blend = None,
    network_alpha: model_options.NetworkAlpha = None,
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
    """Run a model or effects on a picture, or a temporal model on rendered frames."""
    started = time.perf_counter()
    model = load(
        model_name,
        fx=fx,
        value_range=value_range,
        colour=colour,
        profile=profile,
        activation=activation,
        wave=wave,
        border=border,
        mip_level=mip_level,
        blend=blend,
        network_alpha=network_alpha,
    )
    values = dict(map(_setting, settings or ())) | ({} if seconds is None else {"t": seconds})
    NamedValues(model, ()).read(values)
    label = Path(model_name or model.name).stem
    sources = common.existing(model_name, fx)
    if is_sequence(source):
        if not model.is_temporal:
            raise InputError(
                f"{source} lists frames for a temporal model, but {model_name or model.name} is for "
                "single pictures; name a temporal model with -m"
            )
        _refuse("a frames.json", {"--tile": tile is not None, "--precision f32": precision == "f32"})
        _refuse(
            "a frames.json", {"--time": seconds is not None, "--other": bool(other), "--depth": bool(depth)}
        )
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
        folder = output or source.with_name(f"{source.stem}_{label}")
        engine, written = run_sequence(
            source, folder, form or "exr", open_engine, sources=sources, values=values, overwrite=overwrite
        )
    else:
        engine, written = run_picture(
            source,
            output,
            model,
            open_engine,
            label=label,
            sources=sources,
            further={"other": other, "depth": depth},
            values=values,
            overwrite=overwrite,
        )
    if prebuilt:
        common.report_unbuilt(engine)
    where = f"{engine.backend} ({engine.device_name})"
    common.say(f"wrote {written}, {model.name} on {where}, {time.perf_counter() - started:.1f} s")


def _refuse(subject: str, options: dict[str, bool]) -> None:
    for option, is_given in options.items():
        if is_given:
            raise InputError(f"{option} does not apply to {subject}; leave it out")


def _setting(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        return name.strip().replace("-", "_"), float(number)
    except ValueError:
        raise InputError(f"--set takes NAME=NUMBER, not {text!r:.80}") from None
