"""`d4r export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from d4r.cli import common
from d4r.cli.captures import FrameOption, LdrOption
from d4r.errors import InputError
from d4r.files import check_folder, write_folder
from d4r.formats import load, presets


def export(
    source: Annotated[str, typer.Argument(metavar="MODEL", help=common.MODEL_HELP)],
    form: Annotated[Literal["preset"], typer.Option("--format", help="preset: a folder for M or L.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER")],
    frame: FrameOption = None,
    ldr: LdrOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Write a model in another runtime's format."""
    model = load(source, frame=frame, ldr=ldr)
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise InputError(f"{output} is also the input; choose another folder for the output")
    check_folder(output, overwrite=overwrite)
    try:
        files = presets.write(model)
    except InputError as error:
        raise InputError(f"cannot export {source} as a {form}: {error}") from None
    write_folder(output, files)
    if presets.LDR not in files:  # One left from an earlier export would make this an LDR model.
        (output / presets.LDR).unlink(missing_ok=True)
    common.say(f"wrote {len(files)} files into {output}: {model.architecture}")
