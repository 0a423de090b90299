"""`d4r.upscale`: a whole run in one call. `d4r run` is this, with its arguments from the command line."""

import inspect
import logging
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from d4r.device.selection import DRIVER_ADVICE
from d4r.engine.engine import Engine
from d4r.engine.gpu import GpuExecutor
from d4r.engine.values import NamedValues
from d4r.errors import IncompleteError, InputError, did_you_mean
from d4r.files import is_pipe
from d4r.graph.output_size import Sizing, frame_rules
from d4r.loading import DEFAULT_MODEL, DEFAULT_TEMPORAL_MODEL, load
from d4r.media import CONTAINERS, PICTURE_SUFFIXES
from d4r.media.numbering import is_pattern
from d4r.model import Model
from d4r.networks.blocks import NOISE
from d4r.pipelines.context import RunContext
from d4r.pipelines.destinations import existing, folder_made
from d4r.pipelines.in_memory import is_in_memory, run_in_memory
from d4r.pipelines.inputs import Given, Kind, expanded, has_wildcards, lists_frames, recognised
from d4r.pipelines.options import Options
from d4r.pipelines.progress import Callback, Progress

if TYPE_CHECKING:
    from d4r.pipelines.cluster import Cluster
    from d4r.pipelines.runs import Result

log = logging.getLogger(__name__)
_Name = str | os.PathLike[str]
_FOR_LOADING = tuple(inspect.signature(load).parameters)[1:]


def upscale(
    source: Any,
    output: _Name | None = None,
    model: Model | _Name | Sequence[_Name] | None = None,
    *,
    progress: Callback | None = None,
    **options: Any,
) -> Any:
    """Run a model on a source, and return the same kind: a path, a Pillow image, an array, or a list.

    Args:
        source: the path of a picture, a video, a folder or a frames.json; a Pillow image; an array or a
            tensor, as for `Engine.run`; or several paths or pictures, as a list or by wildcards.
        output: a file or a folder, which is made if need be. By default a path's result lies beside it.
        model: a `Model`, or what `load` takes. By default the built-in one for such a source.
        progress: is called with a `Progress` as the work goes on. What it raises stops the run.
        options: those of `d4r run`, with underscores; see docs/python.md.

    Raises:
        IncompleteError: at the end, if some of several files failed, or a video was damaged.
    """
    is_list = isinstance(source, Iterable) and not (isinstance(source, str | bytes) or is_in_memory(source))
    sources = list(source) if is_list else [source]
    are_paths = all(isinstance(each, str | os.PathLike) for each in sources)
    if not sources or not (are_paths or all(map(is_in_memory, sources))):
        found = ", ".join(sorted({type(each).__name__ for each in sources})) or "an empty list"
        raise InputError(f"give paths, or else arrays or Pillow images, not {found}")
    if any(isinstance(each, str) and not each for each in (*sources, output)):
        raise InputError("a name is empty; for the current folder, give a dot")
    if are_paths:
        is_list = is_list or has_wildcards(Path(source))
        sources = [path for each in sources for path in expanded(Path(each))]
    failures: Sequence[tuple[Path, str]] = ()
    try:
        with _Run(model, options, progress, is_rendered=are_paths and all(map(lists_frames, sources))) as run:
            if are_paths:
                results, text, failures = run.on_files(sources, output)
            else:
                results, text = run.in_memory(sources, output)
    except _Stop as stop:
        raise stop.reason from stop.reason.__cause__
    log.info("%s, %s", text, run.summary())
    result = results if is_list else results[0]
    if failures:
        path, reason = failures[0]
        first = reason if str(path) in reason else f"{path}: {reason}"
        others = f", and {len(failures) - 1} more" if failures[1:] else ""
        raise IncompleteError(first + others, result, failures)
    return result


class _Stop(BaseException):
    """Carries what a progress callback raised past the handlers that keep one file's error from the rest."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class _Run(ExitStack):
    """A model with its options. What it opens and makes for the work lasts until its block ends."""

    def __init__(
        self,
        model: Model | _Name | Sequence[_Name] | None,
        options: Mapping[str, Any],
        progress: Callback | None,
        *,
        is_rendered: bool,
    ) -> None:
        super().__init__()
        self._started, self._progress = time.perf_counter(), progress
        known = [*_FOR_LOADING, *(each.name for each in fields(Options))]
        for name in options.keys() - known:
            raise InputError(f"there is no option `{name}`{did_you_mean(name, known)}")
        shaping = {name: each for name, each in options.items() if name in _FOR_LOADING and each is not None}
        self._options = Options(**{name: each for name, each in options.items() if name not in _FOR_LOADING})
        self._names = [] if isinstance(model, Model) else _names_of(model)
        self._settings = self._options.settings(existing(*self._names, shaping.get("fx")))
        self._for_engine = self._options.for_engine()
        if isinstance(model, Model) and shaping:
            raise InputError(f"`{min(shaping)}` shapes a model as it is loaded; give it to d4r.load")
        self._model = model if isinstance(model, Model) else self._loaded(shaping, is_rendered)
        NamedValues(self._model, ()).read(self._settings.values)
        self._label = "+".join(Path(each).stem for each in self._names or [self._model.name])
        self._advice: list[str] = []
        """This waits until the input has passed its checks."""
        self._workers: Cluster | None = None

    def _loaded(self, shaping: dict[str, Any], is_rendered: bool) -> Model:
        """Effects run alone, but the built-in upscaler goes before them for a picture that is to grow."""
        if NOISE in self._settings.values:
            shaping = {"noise_plane": True} | shaping
        if not self._names and is_rendered:
            return load(DEFAULT_TEMPORAL_MODEL, **shaping)
        sizing = Sizing(1, self._options.scale, self._for_engine["output_size"])
        if not self._names and "fx" in shaping and (sizing.size or (sizing.scale or 1) > 1):
            return replace(load(DEFAULT_MODEL, **shaping), is_on_demand=True)
        return load(self._names, **shaping)

    def in_memory(self, sources: Sequence[Any], output: _Name | None) -> tuple[list[Any], str]:
        self._check_fit({"an array"}, "an array")
        target = None if output is None else Path(output)
        if target:
            self.enter_context(folder_made(target.parent))
        results = run_in_memory(self._context(), sources, target)
        return results, f"wrote {target}" if target else f"ran {len(results)} in memory"

    def on_files(self, paths: Sequence[Path], output: _Name | None) -> "Result":
        from d4r.pipelines.runs import Result, run_one
        from d4r.pipelines.sequence import run_sequence

        if paths[1:]:
            return self._on_several(paths, output)
        source, target, settings = paths[0], None if output is None else Path(output), self._settings
        wanted = settings.suffix or (target.suffix.lower() if target else "")
        given = self.enter_context(recognised(source, target, wanted))
        self._check_fit({given.kind}, source)
        if target and not is_pipe(target):
            is_folder = given.kind in ("a picture", "a video") and _names_a_folder(output)
            self.enter_context(folder_made(target if is_folder else target.parent))
        if given.kind != "a frames.json":
            return run_one(self._context(), given, target, self._label)
        folder = target or source.with_name(f"{source.stem}_{self._label}")
        rules = frame_rules(self._model.graph)
        written = run_sequence(source, rules, folder, self._open, settings, self._tell)
        return Result([folder], f"wrote {written}")

    def _on_several(self, paths: Sequence[Path], output: _Name | None) -> "Result":
        from d4r.pipelines.runs import run_several

        target = None if output is None else Path(output)
        is_file = target and target.suffix.lower() in {*PICTURE_SUFFIXES, *CONTAINERS} and not target.is_dir()
        if target and not _names_a_folder(output) and (is_file or is_pipe(target) or is_pattern(target)):
            raise InputError(
                f"several inputs need a folder, not {target}; "
                "to make a video of pictures, give their folder, or a name such as frames/%05d.png"
            )
        inputs: dict[Path, Given | Exception] = {}
        for path in paths:
            try:
                if is_pipe(path) or lists_frames(path):
                    raise InputError(f"{path} cannot be one of several inputs; run it alone")
                with recognised(path, None, self._settings.suffix or "") as given:
                    inputs[path] = given
            except (InputError, OSError) as error:
                inputs[path] = error
        kinds = {each.kind for each in inputs.values() if isinstance(each, Given)}
        self._check_fit(kinds, paths[0], are_several=True)
        if target:
            self.enter_context(folder_made(target))
        result = run_several(self._context(), inputs, target, self._label)
        outputs = dict(zip(inputs, result.outputs, strict=True))
        return result._replace(outputs=[outputs[path] for path in paths])

    def _check_fit(self, kinds: Collection[Kind], source: object, *, are_several: bool = False) -> None:
        """Refuse a model or an option that is for another kind of input."""
        name = " + ".join(self._names) or self._model.name
        if "a frames.json" in kinds and not self._model.is_temporal:
            raise InputError(
                f"{source} lists frames for a temporal model, but {name} is for single pictures; "
                "name a temporal model with -m, or leave it out"
            )
        if "a frames.json" not in kinds and self._model.is_temporal:
            raise InputError(
                f"{name} is a temporal model, which needs motion and depth too; "
                f"give it {'one' if are_several else 'a'} frames.json, not {source}"
            )
        self._options.check_fit(kinds, are_several=are_several)

    def _open(self, **changes: Any) -> Engine:
        options, model = self._options, self._model
        self._engine = engine = self.enter_context(Engine(model, **self._for_engine | changes))
        if options.prebuilt:
            self.push(lambda failure, *_: None if failure else tell_of_unbuilt(engine))
        is_chosen = options.backend != "auto" or self._for_engine["device"] not in (None, "all")
        if engine.backend == "cpu" and not (is_chosen or options.exact or options.cluster):
            self._advice.append(
                f"no GPU was found, so this runs on the cpu, slowly. To use one, {DRIVER_ADVICE}"
            )
        if options.precision == engine.precision == "f16" and model.safe_precision == "f32":
            self._advice.append(
                f"this model loses accuracy in f16 ({model.f16_psnr} dB on hard edges); leave out --precision"
            )
        return engine

    def _context(self) -> RunContext:
        if not (address := self._options.cluster):
            return RunContext(self._open(), self._settings, self._tell)
        engine = self._open(backend="cpu", device=None)
        if not find_spec("distributed") or (address == "local" and not find_spec("cryptography")):
            raise InputError(
                "--cluster needs more packages; run pip install 'dask[distributed]' cryptography"
            )
        from d4r.pipelines.cluster import connected

        self._workers = self.enter_context(connected(address, self._model, self._for_engine, self._settings))
        return RunContext(engine, self._settings, self._tell, self._workers)

    def _tell(self, progress: Progress) -> None:
        while self._advice:
            log.warning(self._advice.pop(0))
        try:
            if self._progress:
                self._progress(progress)
        except Exception as error:
            raise _Stop(error) from None

    def summary(self) -> str:
        """Return the words for what ran, where, and for how long."""
        where = f"{self._engine.backend} ({self._engine.device_name})"
        if self._workers:
            kinds = Counter(self._workers.devices.values())
            where = ", ".join(f"{count} × {kind}" for kind, count in kinds.items()) or "a cluster"
        return f"{self._model.name} on {where}, {time.perf_counter() - self._started:.1f} s"


def _names_of(model: Any) -> list[str]:
    names = [] if model is None else model if isinstance(model, list | tuple) else [model]
    if not all(isinstance(each, str | os.PathLike) for each in names):
        raise InputError(
            f"the model must be one from d4r.load, a name, or a list of names, not {model!r:.60}"
        )
    return [os.fspath(each) for each in names]


def _names_a_folder(output: _Name | None) -> bool:
    """A folder that is yet to be made has a closing slash, or no suffix."""
    text = os.fspath(output or "")
    is_bare = not (Path(text).suffix or is_pattern(Path(text)) or is_pipe(Path(text)))
    return is_bare or text.endswith(("/", os.sep))


def tell_of_unbuilt(engine: Engine) -> None:
    used = engine.executor.compiler.code.used if isinstance(engine.executor, GpuExecutor) else {}
    if missing := used.keys() - engine.model.kernels.keys():
        log.warning(
            "%d of %d kernels were not prebuilt for this device, and were compiled", len(missing), len(used)
        )
