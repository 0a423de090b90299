"""Turns the nodes round preset K's layers into stages."""

import math
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from d4r.compiler.lowering import Picker, Slots, picked
from d4r.compiler.plan import Stage, Stored
from d4r.graph import Graph, KExposure, KInput, KOutput, Length
from d4r.graph.preset_k import KStage
from d4r.graph.shapes import GRIDS, Grid
from d4r_kernels.schedule import Schedule
from d4r_kernels.temporal import preset_k
from d4r_kernels.temporal.exposure import PARTIAL_SIDE
from d4r_kernels.temporal.preset_k.scene import Scene
from d4r_kernels.texels import Texels
from d4r_shaders import Target


def has_own_buffer(graph: Graph, name: str, target: Target) -> bool:
    """Images share buffers only where bindings are scarce, for that costs narrow loads, and copies."""
    is_picture = graph.shapes[name].grid == GRIDS["output"] and name not in graph.inputs
    return is_picture or target.bindings >= preset_k.OUTPUT_BINDINGS


def k_stages(
    name: str, op: KStage, inputs: list[Stored], results: list[Stored], target: Target, pick: Picker
) -> Iterator[Stage]:
    if isinstance(op, KExposure):
        yield from _exposure(name, *inputs, *results, target=target)
        return
    slots = Slots(results)
    images = dict(zip(op.roles, map(slots.bind, inputs), strict=True))
    scene = Scene(**{each.name: images.pop(each.name) for each in fields(Scene) if each.name in images})
    if isinstance(op, KInput):
        usual = preset_k.GatherTokens(target, tokens=slots.results[0], scene=scene, **images)
        yield slots.stage([name], picked(pick, _fitting(usual), name, target), results[0].grid, {})
    elif isinstance(op, KOutput):
        filters = op.filters
        images |= zip(("output", "history", "lumas", "feature"), slots.results, strict=True)
        steepest = max(1, math.ceil(np.abs(filters[::2, :, 3]).max()))  # No frame uses an odd table.
        blend = preset_k.BlendPixels(target, scene=scene, tables=len(filters), steepest=steepest, **images)
        data = {"filters": filters.astype("<f2").tobytes()}
        yield slots.stage([name], picked(pick, _fitting(blend), name, target), results[-1].grid, data)


def _fitting(usual: Schedule) -> Iterator[Schedule]:
    """Yield a schedule's forms that fit, from its usual number of rows down."""
    counts = (each for each in reversed(usual.choices["rows"]) if each <= usual.settings["rows"])
    return (form for each in counts if (form := usual.with_settings({"rows": each})).fits)


def _exposure(
    name: str, color: Stored, previous: Stored, exposure: Stored, *, target: Target
) -> Iterator[Stage]:
    grid = Grid.square(Length.fixed(PARTIAL_SIDE))
    partial = Stored(f"{name}.sums", Texels(channels=1, storage="f32"), grid)
    slots = Slots([partial])
    summing = preset_k.SumLogarithms(target, partial=slots.bind(partial), color=slots.bind(color))
    yield slots.stage([], summing, grid, {})
    slots = Slots([exposure])
    choosing = preset_k.ChooseExposure(
        target,
        exposure=slots.bind(exposure),
        previous_exposure=slots.bind(previous),
        partial=slots.bind(partial),
    )
    yield slots.stage([name], choosing, exposure.grid, {})
