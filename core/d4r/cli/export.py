"""`d4r export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from d4r.captures import presets
from d4r.cli import common
from d4r.cli.captures import FrameOption, LdrOption
from d4r.errors import InputError, error_context
from d4r.files import check_destination, check_folder, replacing, write_folder
from d4r.formats import cnn2
from d4r.graph import InputFeatures
from d4r.loading import load
from d4r.model import Model
from d4r.networks.cnn2 import PROFILES, Network, configure, take_apart


def export(
    source: Annotated[str, typer.Argument(metavar="MODEL", help=common.MODEL_HELP)],
    form: Annotated[
        Literal["cnn2", "preset"],
        typer.Option("--format", help="cnn2: a weight file. preset: a folder for K, M or L."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATH")],
    frame: FrameOption = None,
    ldr: LdrOption = False,
    explicit_gains: Annotated[
        bool, typer.Option("--explicit-gains", help="preset K: do not fold the gains into the matrices.")
    ] = False,
    mip_level: Annotated[
        int | None, typer.Option("--mip-level", metavar="N", help="cnn2: record this level, 0 to 3, instead.")
    ] = None,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Write a model in another runtime's format."""
    model = load(source, frame=frame, ldr=ldr)
    if mip_level is not None:
        model = configure(model, mip_level=mip_level)
    if form == "preset":
        _export_preset(model, source, output, overwrite, explicit_gains)
    elif explicit_gains:
        raise InputError("--explicit-gains is for --format preset")
    else:
        _export_cnn2(model, source, output, overwrite)


def _export_preset(model: Model, source: str, output: Path, overwrite: bool, explicit_gains: bool) -> None:
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise InputError(f"{output} is also the input; choose another folder for the output")
    check_folder(output, overwrite=overwrite)
    with error_context(f"cannot export {source} as a preset"):
        files = presets.write(model, explicit_gains=explicit_gains)
    write_folder(output, files)
    for name in set(presets.OPTIONAL) - files.keys():
        (output / name).unlink(missing_ok=True)
    common.say(f"wrote {len(files)} files into {output}: {model.architecture}")
    if any(isinstance(each.op, InputFeatures) and each.op.swaps_near_and_far for each in model.graph.nodes):
        common.say(
            "these weights were trained with near and far motion swapped, which a preset folder cannot "
            "record; run the folder with the opposite `depth_inverted`, or moving edges will be worse"
        )


def _export_cnn2(model: Model, source: str, output: Path, overwrite: bool) -> None:
    check_destination(output, overwrite=overwrite, sources=(Path(source),))
    with error_context(f"cannot export {source} as a CNN2 file"):
        network, effects = take_apart(model)
        content = cnn2.write(network)
    with replacing(output) as temporary:
        temporary.write_bytes(content)
    common.say(f"wrote {output}: {len(network.weights)} layers at mip level {network.mip_level}")
    reloaded, _ = take_apart(cnn2.read(model.name, content))
    if options := " ".join(_restoring(network, reloaded)):
        common.say(f"the file cannot hold all of the model's settings; run it with {options}")
    if effects:
        common.say("the file cannot hold the model's effects; give them again with --fx")


def _restoring(wanted: Network, loaded: Network) -> Iterator[str]:
    """The options that turn `loaded` into `wanted`."""
    changed = {
        name: getattr(wanted, name)
        for name in ("activation", "wave", "border", "blend")
        if getattr(wanted, name) != getattr(loaded, name)
    }
    for profile, settings in PROFILES.items():
        if settings.items() <= changed.items():
            yield f"--profile {profile}"
            changed = {name: value for name, value in changed.items() if name not in settings}
    yield from (f"--{name} {value}" for name, value in changed.items())
    if wanted.network_alpha:
        yield "--network-alpha"
