"""`d4r.load`: finds a model by its name or path, and applies the options."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from d4r.errors import InputError
from d4r.formats import hub
from d4r.loading.asking import first_model
from d4r.model import Model
from d4r.networks.adapters import for_colour, with_range
from d4r.networks.bicubic import bicubic
from d4r.networks.cnn2 import configure
from d4r.networks.effects import with_effects

DEFAULT_MODEL, DEFAULT_TEMPORAL_MODEL = "picture", "temporal"


def _shipped(name: str) -> Model:
    return _through_plugins(Path(__file__).parents[1] / "built_in" / f"{name}.d4r")


_BUILT_IN: dict[str, Callable[[str], Model]] = {
    DEFAULT_MODEL: _shipped,
    DEFAULT_TEMPORAL_MODEL: _shipped,
    "bicubic": partial(bicubic, scale=2),
    "bicubic-x3": partial(bicubic, scale=3),
    "bicubic-x4": partial(bicubic, scale=4),
}


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    fx: str | os.PathLike[str] | Sequence[Mapping[str, Any]] | None = None,
    value_range: float | None = None,
    colour: str | None = None,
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
    """The model in a file or folder, or the built-in one of that name. No code from the file is run.

    Args:
        fx: effects to follow it, as text, a file or a list. With no source, there are only these.
        value_range: what the network takes for white, such as 255, where its file does not say. By default 1.
        colour: how a one-channel model takes RGB: `luma` or `channels`.
        frame: which of a capture's frames to take it from. By default the first.
        ldr: give a temporal model's variant for colours in 0..1.
        profile, activation, wave, border, mip_level, blend, network_alpha: for CNN2; see docs/cnn2.md.
    """
    options: dict[str, Any] = {"profile": profile, "activation": activation, "wave": wave, "border": border}
    options |= {"mip_level": mip_level, "blend": blend, "network_alpha": network_alpha}
    given = {name: value for name, value in options.items() if value is not None}
    model = None
    if source is not None or fx is None or given or ldr or frame is not None:
        model = _read(DEFAULT_MODEL if source is None else source, frame, ldr)
        model = configure(model, **given) if given else model
    if value_range is not None or colour is not None:
        if model is None:
            raise InputError(
                "a value range and a way to treat colour are for a model, and there are only effects"
            )
        model = model if value_range is None else with_range(model, value_range)
        model = model if colour is None else for_colour(model, colour)
    if fx is not None:
        from d4r.formats.chains import read_chain

        chain = read_chain(fx)
        model = with_effects(model, chain.steps, chain.places)
    assert model
    return model


def _read(source: str | os.PathLike[str], frame: int | None, ldr: bool) -> Model:
    path, built_in = Path(source), _BUILT_IN.get(source) if isinstance(source, str) else None
    try:
        if isinstance(source, str) and source.startswith(hub.PREFIX):
            path = hub.fetch(source)
        if not (built_in or path.exists()):
            raise InputError(f"there is no such file, and the built-in models are {', '.join(_BUILT_IN)}")
        if (frame is not None or ldr) and not built_in:
            from d4r import captures

            if captures.is_capture(path):
                return captures.read_model(captures.Capture(path), frame or 0, ldr=ldr)
        if frame is not None:
            raise InputError("it is not a capture, so it has no frames to choose from")
        model = built_in(str(source)) if built_in else _through_plugins(path)
        return _as_ldr(model) if ldr else model
    except InputError as error:
        raise InputError(f"cannot load the model {os.fspath(source)}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot load the model {os.fspath(source)}: {error.strerror or error}") from None


def _as_ldr(model: Model) -> Model:
    from d4r.networks.temporal import preset_of

    variant = replace(preset_of(model), hdr=False).model(model.name)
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
