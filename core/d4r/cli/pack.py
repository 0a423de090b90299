"""`d4r pack`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from d4r.cli import common
from d4r.files import check_destination
from d4r.formats import load, package
from d4r.runtime.probes import worst_f16_psnr


def pack(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=common.MODEL_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NAME.d4r")],
    licence: Annotated[
        str | None, typer.Option(help="The weights' licence, to record in the package.")
    ] = None,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Make a .d4r package from a model file."""
    model = load(source)
    check_destination(output, overwrite=overwrite, sources=(Path(source),))
    model = replace(model, licence=licence or model.licence, f16_psnr=worst_f16_psnr(model.graph))
    package.write(model, output)
    common.say(
        f"wrote {output}: {model.architecture} ×{model.scale}, safe in {model.safe_precision} "
        f"(f16 gives {model.f16_psnr} dB on the hardest probe)"
    )
