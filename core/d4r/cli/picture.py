"""`d4r run` on a picture."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.cli import common
from d4r.errors import InputError
from d4r.files import check_destination
from d4r.graph import Cnn2Layer, Effects
from d4r.model import Model
from d4r.networks.bicubic import bicubic
from d4r.networks.effects import geometry_of
from d4r.runtime.engine import Engine


def run_picture(
    source: Path,
    output: Path | None,
    model: Model,
    open_engine: Callable[[], Engine],
    *,
    label: str,
    sources: tuple[Path, ...],
    further: Mapping[str, Path | None],
    values: Mapping[str, float],
    overwrite: bool,
) -> tuple[Engine, str]:
    """Returns the engine, closed, and what was written. `label` goes into the output's default name."""
    from d4r.media.pictures import Picture, check_writable, write_picture

    colour, alpha = common.read_picture(source, model.scale)
    height, width = (model.scale * length for length in colour.shape[:2])
    suffix = ".exr" if colour.dtype.kind == "f" else ".png"
    output = output or source.with_name(f"{source.stem}_{label}{suffix}")
    check_destination(
        output, overwrite=overwrite, sources=(source, *sources, *filter(None, further.values()))
    )
    makes_alpha = (model.input_channels, model.output_channels) == (3, 4)
    check_writable(output, width, height, alpha=makes_alpha or alpha is not None)
    pictures = _further_pictures(model, further)

    # Effects and CNN2 may tint a grey picture, which then cannot stay grey.
    may_tint = colour.shape[2] == 1 < model.input_channels and any(
        isinstance(node.op, Effects | Cnn2Layer) for node in model.graph.nodes
    )
    with open_engine() as engine:
        colour = engine.run(colour.repeat(3, axis=2) if may_tint else colour, **{**pictures, **values})
    if makes_alpha:
        colour, alpha = colour[..., :3], colour[..., 3:]
    elif alpha is not None:
        alpha = _follow(model, alpha, values)
    if may_tint and (colour == colour[..., :1]).all():
        colour = colour[..., :1]
    write_picture(output, Picture(colour, alpha))
    return engine, f"{output}: {width}×{height}"


def _further_pictures(model: Model, paths: Mapping[str, Path | None]) -> dict[str, Any]:
    graph, pictures = model.graph, {}
    for name, path in paths.items():
        if path and name not in graph.inputs:
            raise InputError(f"--{name} does not apply to this model; leave it out")
        if path:
            colour = common.read_picture(path).colour
            is_grey = (colour == colour[..., :1]).all()
            pictures[name] = colour[..., :1] if is_grey else colour
        elif name in graph.inputs and name not in graph.optional:
            raise InputError(f"this needs a second picture; give it with --{name}")
    return pictures


def _follow(model: Model, alpha: NDArray[Any], values: Mapping[str, Any]) -> NDArray[Any]:
    """Alpha is enlarged and moved as the colour was."""
    enlarging = [bicubic("alpha", model.scale, channels=1)] if model.scale > 1 else []
    for step in (*enlarging, *geometry_of(model.graph)):
        with Engine(step, "cpu") as engine:
            wanted = {name: each for name, each in values.items() if name in ("t", *step.graph.value_names)}
            alpha = engine.run(alpha, **wanted)
    return np.asarray(alpha)
