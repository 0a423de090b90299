"""`d4r.load`: finds a model by its name or path, and applies the options."""

import math
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from d4r.errors import InputError, did_you_mean
from d4r.formats import downloads, hub
from d4r.formats.package import MANIFEST
from d4r.graph import Cnn2Layer, Graph
from d4r.graph.checks import check_choice
from d4r.graph.preset_k import is_preset_k
from d4r.loading import catalogue
from d4r.loading.asking import first_model
from d4r.model import Conventions, Model
from d4r.networks.adapters import (
    BASES,
    for_colour,
    is_grey,
    takes_noise_plane,
    with_conventions,
    with_noise_setting,
)
from d4r.networks.bicubic import bicubic
from d4r.networks.cnn2 import configure
from d4r.networks.effects import with_effects
from d4r.networks.series import in_series

DEFAULT_MODEL, DEFAULT_TEMPORAL_MODEL = "picture", "temporal"

_Source = str | os.PathLike[str]


def _shipped(name: str) -> Model:
    return _through_plugins(Path(__file__).parents[1] / "built_in" / f"{name}.d4r")


def _at_every_scale(name: str, scales: tuple[int, ...]) -> Model:
    others = {scale: partial(_shipped, f"{name}-x{scale}") for scale in scales}
    return replace(_shipped(name), other_scales=others)


_BUILT_IN: dict[str, Callable[[str], Model]] = {
    DEFAULT_MODEL: partial(_at_every_scale, scales=(3, 4)),
    f"{DEFAULT_MODEL}-x3": _shipped,
    f"{DEFAULT_MODEL}-x4": _shipped,
    "restore": partial(_at_every_scale, scales=(1, 4)),
    "restore-x1": _shipped,
    "restore-x4": _shipped,
    DEFAULT_TEMPORAL_MODEL: _shipped,
    "bicubic": partial(bicubic, scale=2),
    "bicubic-x3": partial(bicubic, scale=3),
    "bicubic-x4": partial(bicubic, scale=4),
}
BUILT_IN_NAMES = tuple(_BUILT_IN)


def load(
    source: _Source | Sequence[_Source] | None = None,
    *,
    fx: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | None = None,
    value_range: float | None = None,
    residual: str | None = None,
    colour: str | None = None,
    noise_plane: bool | None = None,
    frame: int | None = None,
    ldr: bool = False,
    profile: str | None = None,
    activation: str | None = None,
    wave: str | None = None,
    border: str | None = None,
    mip_level: int | None = None,
    blend: float | None = None,
    network_alpha: bool | None = None,
) -> Model:
    """The model in a file or folder, at an address, or of that name. No code from the file is run.

    Args:
        source: a list gives one model that runs them all in order.
        fx: effects to follow it, as text, a file or a list. With no source, there are only these.
        value_range: what the network takes for white, such as 255. By default a probe finds it.
        residual: how the input is enlarged to be added to the network's output: `nearest`, `bilinear`,
            `bicubic` or `none`. By default a probe finds it.
        colour: how a one-channel model takes RGB: `luma` or `channels`.
        noise_plane: if a network takes one more channel than it gives, fill that from the value `noise`.
            By default a probe finds whether it is a denoiser.
        frame: which of a capture's frames to take it from. By default the first.
        ldr: give a temporal model's variant for colours in 0..1.
        profile, activation, wave, border, mip_level, blend, network_alpha: for CNN2; see docs/cnn2.md.
    """
    options: dict[str, Any] = {"profile": profile, "activation": activation, "wave": wave, "border": border}
    options |= {"mip_level": mip_level, "blend": blend, "network_alpha": network_alpha}
    given = {name: value for name, value in options.items() if value is not None}
    if value_range is not None and not (isinstance(value_range, int | float) and 0 < value_range < math.inf):
        raise InputError(f"the value range must be a positive number, such as 255, not {value_range!r:.40}")
    if residual is not None:
        check_choice("residual", residual, BASES)
    sources = [] if source is None else [source] if isinstance(source, str | os.PathLike) else list(source)
    if not sources and (fx is None or given or ldr or frame is not None):
        sources = [DEFAULT_MODEL]
    if not sources and (value_range, residual, colour) != (None, None, None):
        raise InputError(
            "a value range, a residual and a way to treat colour are for a model, and there are only effects"
        )
    models = [_read(each, frame, ldr, value_range, residual, noise_plane) for each in sources]
    if given:
        models = _where_it_fits(models, _is_cnn2, partial(configure, **given))
    if colour is not None:
        models = _where_it_fits(models, is_grey, partial(for_colour, way=colour))
    model = in_series(models) if models else None
    if fx is not None:
        from d4r.formats.chains import read_chain

        chain = read_chain(fx)
        model = with_effects(model, chain.steps, chain.places)
    assert model
    return model


def _is_cnn2(graph: Graph) -> bool:
    return any(isinstance(node.op, Cnn2Layer) for node in graph.nodes)


def _where_it_fits(
    models: list[Model], fits: Callable[[Graph], bool], change: Callable[[Model], Model]
) -> list[Model]:
    """Apply an option to the models that it is for. If there are none, `change` says why it cannot apply."""
    fits_any = any(fits(each.graph) for each in models)
    return [change(each) if fits(each.graph) or not fits_any else each for each in models]


def _read(
    source: _Source,
    frame: int | None,
    ldr: bool,
    white: float | None,
    residual: str | None,
    noise_plane: bool | None,
) -> Model:
    model, path = _find(source, frame, ldr)
    if path and not _is_package(path):
        from d4r.tools.conventions import find_conventions, heeds_noise_level

        if noise_plane is not False and takes_noise_plane(model.graph):
            adapted = with_noise_setting(model)
            model = adapted if noise_plane or heeds_noise_level(adapted.graph) else model
        return with_conventions(model, find_conventions(model.graph, white, residual))
    if white or residual:
        return with_conventions(model, Conventions(white or 1, white or 1, residual or "none"))
    return model


def _is_package(path: Path) -> bool:
    """A package's graph holds the conventions that it was packed with, which a probe must not overrule."""
    if path.is_dir():
        return (path / MANIFEST).exists()
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()
    return False


def _find(source: _Source, frame: int | None, ldr: bool) -> tuple[Model, Path | None]:
    """Return the model, and its path unless it is built in."""
    path, built_in = Path(source), _BUILT_IN.get(source) if isinstance(source, str) else None
    try:
        entry = None
        if isinstance(source, str) and source.startswith(hub.PREFIX):
            path = hub.fetch(source)
        elif isinstance(source, str) and source.lower().startswith(downloads.PREFIXES):
            path = downloads.fetch(source)
        elif not (built_in or path.exists()):
            if not (entry := catalogue.find(os.fspath(source))):
                known, advice = [*_BUILT_IN, *catalogue.MODELS], "`d4r models` lists those that it can fetch"
                raise InputError(
                    f"there is no such file, and the built-in models are {', '.join(_BUILT_IN)}"
                    + did_you_mean(os.fspath(source), known, advice)
                )
            path = downloads.fetch(entry.url, entry.sha256)
        if (frame is not None or ldr) and not built_in:
            from d4r import captures

            if captures.is_capture(path):
                return captures.read_model(captures.Capture(path), frame or 0, ldr=ldr), path
        if frame is not None:
            raise InputError("it is not a capture, so it has no frames to choose from")
        model = built_in(str(source)) if built_in else _through_plugins(path)
        model = replace(model, name=entry.name, licence=entry.licence) if entry else model
        return _as_ldr(model) if ldr else model, None if built_in else path
    except InputError as error:
        raise InputError(f"cannot load the model {os.fspath(source)}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot load the model {os.fspath(source)}: {error.strerror or error}") from None


def _as_ldr(model: Model) -> Model:
    from d4r.networks.preset_k import preset_k_of
    from d4r.networks.temporal import preset_of

    if not model.is_temporal:
        raise InputError("it is not a temporal upscaler, so it has no LDR variant")
    preset = preset_k_of(model) if is_preset_k(model.graph) else preset_of(model)
    variant = replace(preset, hdr=False).model(model.name)
    return replace(model, architecture=variant.architecture, graph=variant.graph)


def _through_plugins(path: Path) -> Model:
    found = first_model("d4r_load_model", path)
    if isinstance(found, Model):
        return found
    raise InputError(
        found
        or "it is not a .d4r package, an ONNX or ncnn model, a PyTorch checkpoint, a safetensors file, "
        "a CNN2 file, a capture or a preset folder"
    )
