"""`d4r run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from d4r.cli import common
from d4r.files import check_destination
from d4r.formats import DEFAULT_MODEL, load
from d4r.networks.bicubic import bicubic
from d4r.runtime.engine import Engine
from d4r.runtime.selection import DRIVER_ADVICE


def run(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A picture.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default INPUT_MODEL.png, beside the input.")
    ] = None,
    model_name: Annotated[str, typer.Option("--model", "-m", help=common.MODEL_HELP)] = DEFAULT_MODEL,
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    precision: common.PrecisionOption = "f16",
    tile: Annotated[
        int | None, typer.Option(min=1, help="The largest tile, in input pixels before the overlap.")
    ] = None,
    matrix_units: common.MatrixOption = True,
    prebuilt: common.PrebuiltOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Run a model on a picture."""
    from d4r.media.pictures import Picture, check_writable, write_picture

    started = time.perf_counter()
    model = load(model_name)
    colour, alpha = common.read_picture(source, model.scale)
    height, width = (model.scale * length for length in colour.shape[:2])
    suffix = ".exr" if colour.dtype.kind == "f" else ".png"
    output = output or source.with_name(f"{source.stem}_{Path(model_name).stem}{suffix}")
    check_destination(output, overwrite=overwrite, sources=(source, Path(model_name)))
    check_writable(output, width, height, alpha=alpha is not None)

    chosen = common.device_choice(device)
    with Engine(
        model, backend, precision, device=chosen, tile=tile, matrix_units=matrix_units, prebuilt=prebuilt
    ) as engine:
        if backend == "auto" and engine.backend == "cpu":
            common.say(f"no GPU was found, so this runs on the cpu, slowly. To use one, {DRIVER_ADVICE}")
        if engine.precision == "f16" and model.safe_precision == "f32":
            common.say(
                f"this model loses accuracy in f16 ({model.f16_psnr} dB on hard edges); see --precision f32"
            )
        colour = engine.run(colour)
        if prebuilt:
            common.report_unbuilt(engine)
    if alpha is not None:
        with Engine(bicubic("alpha", model.scale, channels=1), "cpu") as alpha_engine:
            alpha = alpha_engine.run(alpha)
    write_picture(output, Picture(colour, alpha))
    where = f"{engine.backend} ({engine.device_name})"
    common.say(
        f"wrote {output}: {width}×{height}, {model.name} on {where}, {time.perf_counter() - started:.1f} s"
    )
