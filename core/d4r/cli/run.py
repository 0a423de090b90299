"""`d4r run`."""

import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import typer

from d4r.cli import common, file_options
from d4r.cli.inputs import RUNS, Kind, Result, lists_frames, recognised
from d4r.cli.model_options import ModelOptions
from d4r.cli.sequence import run_sequence
from d4r.cli.terminal import Terminal
from d4r.device.selection import DRIVER_ADVICE
from d4r.engine.engine import Engine
from d4r.engine.precision import PrecisionChoice
from d4r.engine.values import NamedValues
from d4r.errors import InputError
from d4r.graph.output_size import frame_rules
from d4r.loading import DEFAULT_MODEL, DEFAULT_TEMPORAL_MODEL
from d4r.media import CONTAINERS, FrameFormat
from d4r.model import Model
from d4r.networks.blocks import NOISE
from d4r.pipelines import Settings

if TYPE_CHECKING:
    from d4r.pipelines.cluster import Cluster

_FOR_PICTURES = ("--quality", "--background", "--time")
_FOR_VIDEO = ("--codec", "--crf", "--pixel-format", "--encoder-option", "--start", "--end", "--fps")
_FOR_SINGLE_FRAMES = ("--tile", "--precision f32", "--other", "--depth", "--scale", "--size", "--wrap")
_NOT_FOR: dict[Kind, tuple[str, ...]] = {
    "a picture": ("--exact", "--cluster", *_FOR_VIDEO),
    "a video": ("--exact", "--background", "--time"),
    "a folder": ("--exact", "--fps"),
    "a frames.json": ("--cluster", *_FOR_SINGLE_FRAMES, *_FOR_PICTURES, *_FOR_VIDEO),
}


def run(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT",
            help="A picture, a video, a folder, frames/%05d.png, a frames.json, or - for a pipe.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A file, a folder, frames/%05d.png or -. By default INPUT_MODEL, beside the input.",
        ),
    ] = None,
    model_names: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", help=f"{common.MODEL_HELP} Repeat it to run several in order."),
    ] = None,
    *,
    shaping: ModelOptions,
    scale: file_options.Scale = None,
    size: file_options.Size = None,
    wrap: file_options.Wrap = False,
    named_values: common.SetOption = None,
    seconds: Annotated[
        float | None, typer.Option("--time", help="`t` in the effects, for a picture.")
    ] = None,
    other: Annotated[
        Path | None,
        typer.Option(metavar="PICTURE", help="What `blend` blends with, or a model's second picture."),
    ] = None,
    depth: Annotated[
        Path | None, typer.Option(metavar="PICTURE", help="Depth, in grey.", rich_help_panel="CNN2")
    ] = None,
    backend: common.BackendOption = "auto",
    device: Annotated[
        str | None,
        typer.Option(
            metavar="N|NAME|all", help="As in `d4r devices`. `all` or a list, as in 0,wgpu:1, shares."
        ),
    ] = None,
    memory: common.MemoryOption = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS|local", help="A Dask scheduler, for a folder or a video.")
    ] = None,
    precision: Annotated[
        PrecisionChoice, typer.Option(help="How tensors are stored. auto is f16, but f32 for deep pictures.")
    ] = "auto",
    tile: Annotated[
        int | None, typer.Option(min=1, help="The largest tile, in input pixels before the overlap.")
    ] = None,
    files: file_options.FileOptions,
    exact: common.ExactOption = False,
    matrix_units: common.MatrixOption = True,
    prebuilt: common.PrebuiltOption = False,
    overwrite: common.OverwriteOption = False,
) -> None:
    """Run a model or effects on pictures or video, or a temporal model on rendered frames."""
    started = time.perf_counter()
    names = model_names or []
    values = common.named_values(named_values) | ({} if seconds is None else {"t": seconds})
    if NOISE in values and shaping.noise_plane is None:
        shaping = replace(shaping, noise_plane=True)
    model = _model(names, shaping, source, may_enlarge=size is not None or (scale or 1) > 1)
    NamedValues(model, ()).read(values)
    settings = files.settings(
        values=values,
        extra_inputs={name: path for name, path in (("other", other), ("depth", depth)) if path},
        overwrite=overwrite,
        protected=common.existing(*names, shaping.fx),
    )
    options = files.by_flag() | {
        "--tile": tile, "--precision f32": precision == "f32" or None, "--exact": exact or None,
        "--other": other, "--depth": depth, "--time": seconds, "--scale": scale, "--size": size,
        "--wrap": wrap or None, "--cluster": cluster,
    }  # fmt: skip
    label, report = "+".join(Path(each).stem for each in names or [model.name]), Terminal()

    engine_options: dict[str, Any] = {
        "backend": backend, "precision": precision, "device": device, "memory": common.memory_bytes(memory),
        "tile": tile, "matrix_units": matrix_units, "prebuilt": prebuilt, "exact": exact,
        "scale": scale, "output_size": file_options.size_of(size), "wrap": wrap,
    }  # fmt: skip

    def open_engine(**more: Any) -> Engine:
        engine = Engine(model, **engine_options | more)
        if backend == "auto" and engine.backend == "cpu" and not (exact or cluster or device == "cpu"):
            advice.append(f"no GPU was found, so this runs on the cpu, slowly. To use one, {DRIVER_ADVICE}")
        if precision == engine.precision == "f16" and model.safe_precision == "f32":
            advice.append(
                f"this model loses accuracy in f16 ({model.f16_psnr} dB on hard edges); leave out --precision"
            )
        return engine

    advice, workers = report.before_work, None
    wanted = settings.suffix or (output.suffix.lower() if output else "")
    with recognised(source, output, wanted) as given, common.native_messages_hidden():
        _check_fit(model, " + ".join(names) or model.name, given.kind, source, settings, options)
        if given.kind == "a frames.json":
            folder = output or source.with_name(f"{source.stem}_{label}")
            frames = cast(FrameFormat, (settings.suffix or ".exr")[1:])
            rules = frame_rules(model.graph)
            engine, written = run_sequence(source, rules, folder, frames, open_engine, settings, report)
            result = Result(f"wrote {written}")
        else:
            from d4r.pipelines.picture import RunContext

            with (
                open_engine(**{"backend": "cpu", "device": None} if cluster else {}) as engine,
                _connected(cluster, model, engine_options, settings, report) as workers,
            ):
                result = RUNS[given.kind](given, output, label, RunContext(engine, settings, report, workers))
    if prebuilt:
        common.report_unbuilt(engine)
    where = f"{engine.backend} ({engine.device_name})"
    if workers:
        kinds = Counter(workers.devices.values())
        where = ", ".join(f"{count} × {kind}" for kind, count in kinds.items()) or "a cluster"
    common.say(f"{result.text}, {model.name} on {where}, {time.perf_counter() - started:.1f} s")
    if result.has_failures:
        raise typer.Exit(1)


def _model(names: list[str], shaping: ModelOptions, source: Path, *, may_enlarge: bool) -> Model:
    """Effects run alone, but the built-in upscaler goes before them for a picture that is to grow."""
    if not names and lists_frames(source):
        return shaping.load(DEFAULT_TEMPORAL_MODEL)
    if not names and shaping.fx is not None and may_enlarge:
        return replace(shaping.load(DEFAULT_MODEL), is_on_demand=True)
    return shaping.load(names)


def _connected(address: str | None, *arguments: Any) -> AbstractContextManager["Cluster | None"]:
    if not address:
        return nullcontext()
    if not find_spec("distributed") or (address == "local" and not find_spec("cryptography")):
        raise InputError("--cluster needs more packages; run pip install 'dask[distributed]' cryptography")
    from d4r.pipelines.cluster import connected

    return connected(address, *arguments)


def _check_fit(
    model: Model, name: str, kind: Kind, source: Path, settings: Settings, options: dict[str, Any]
) -> None:
    """Refuse a model or an option that is for another kind of input."""
    if kind == "a frames.json" and not model.is_temporal:
        raise InputError(
            f"{source} lists frames for a temporal model, but {name} is for single pictures; "
            "name a temporal model with -m, or leave it out"
        )
    if kind != "a frames.json" and model.is_temporal:
        raise InputError(
            f"{name} is a temporal model, which needs motion and depth too; "
            f"give it a frames.json, not {source}"
        )
    for option in _NOT_FOR[kind]:
        if options[option] is not None:
            raise InputError(f"{option} does not apply to {kind}; leave it out")
    if settings.end is not None and settings.end <= (settings.start or 0):
        raise InputError("--end must come after --start")
    if settings.suffix:
        from d4r.media.pictures import WRITABLE

        frames = [f".{each}" for each in get_args(FrameFormat)]
        known = {"a picture": [*WRITABLE], "a frames.json": frames}
        choices = known.get(kind, [*WRITABLE, *CONTAINERS])
        if settings.suffix not in choices:
            raise InputError(f"--format for {kind} is one of {', '.join(each[1:] for each in choices)}")
