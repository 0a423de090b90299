"""A ray tracer for the scenes of worlds.py, in a few large tensor operations.

A value for each ray is [scene][ray], and a vector has its three parts in front of that. Each ray from the
eye is followed by one to the sun and one in the mirror direction. Light from all else is smooth, so a picture
has no noise but what `luck` brings. There is no matrix product here, since a GPU's would round places.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import loop
import scenes

Stage = dict[str, Tensor]
"""From `worlds.stage`. Values of the things, after the sky's, are [...][scene][thing]."""
Vector = Sequence[Tensor]
FAR = 1e4
_LIFT = 2e-3
"""Later rays start so far above a surface."""


def _dot(a: Vector, b: Vector) -> Tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _unit(vector: Vector) -> list[Tensor]:
    factor = (_dot(vector, vector) + 1e-20).rsqrt()
    return [each * factor for each in vector]


def _along(start: Vector, way: Vector, distance: Tensor | float) -> list[Tensor]:
    return [a + distance * b for a, b in zip(start, way, strict=True)]


def _mapped(matrix: Sequence[Vector], point: Vector) -> list[Tensor]:
    return [_dot(row, point) + row[3] for row in matrix]


@loop.compiled
def _distances(stage: Stage, start: Tensor, way: Tensor) -> Tensor:
    """[scene][thing][ray]: how far along each ray it enters each thing, or FAR."""
    inward, form, cells, bars, is_leafy = (
        stage[name][..., 1:, None] for name in ("inward", "form", "cells", "bars", "is_leafy")
    )
    start, way = _mapped(inward, start[:, :, None]), [_dot(row, way[:, :, None]) for row in inward]
    way = [torch.where(each.abs() < 1e-9, 1e-9, each) for each in way]
    # Starting from the nearest approach keeps thin and distant things exact in 32 bits.
    weighted = [a * b for a, b in zip(form, way, strict=True)]
    square = _dot(weighted, way)
    middle = -_dot(weighted, start) / square
    room = 1 - _dot(form, [each * each for each in _along(start, way, middle)])
    half = (room.clamp(min=0) / square).sqrt()
    enters, leaves = middle - half, middle + half
    for place, step in zip(start, way, strict=True):
        rate = step.reciprocal()
        enters = torch.maximum(enters, -place * rate - rate.abs())
        leaves = torch.minimum(leaves, -place * rate + rate.abs())
    x, y = ((start[axis] + enters * way[axis]) * cells[axis] for axis in (0, 1))
    x = x + is_leafy * 0.38 * y.floor()
    x, y = x - x.floor(), y - y.floor()
    is_leaf = (x - y).abs() + 2 * (x + y - 1) ** 2 < 0.5
    is_solid = ((is_leafy > 0) & is_leaf) | ((is_leafy == 0) & ((x < bars[0]) | (y < bars[1])))
    return torch.where((enters < leaves) & (enters > 0) & is_solid, enters, FAR)


@loop.compiled
def _nearest(distances: Tensor) -> tuple[Tensor, Tensor]:
    least, number = torch.full_like(distances[:, 0], FAR), torch.zeros_like(distances[:, 0])
    for at, each in enumerate(distances.unbind(1), 1):
        least, number = torch.minimum(each, least), torch.where(each < least, at, number)
    return least, number


def cast(stage: Stage, start: Tensor, way: Tensor) -> tuple[Tensor, Tensor]:
    """The distance to what each ray meets, and its number, which is 0 for the sky."""
    return _nearest(_distances(stage, start, way))


class _Met:
    """The values of the thing that each ray has met, by their names."""

    def __init__(self, stage: Stage, number: Tensor) -> None:
        first = torch.arange(len(number), device=number.device)[:, None] * stage["texture"].shape[1]
        self._stage, self._at = stage, first + number.long()

    def __getattr__(self, name: str) -> Tensor | list:
        def picked(values: Tensor) -> Tensor | list:
            return values.flatten()[self._at] if values.ndim == 2 else [picked(each) for each in values]

        return picked(self._stage[name])


@loop.compiled
def _surface(
    stage: Stage, textures: Tensor, start: Tensor, way: Tensor, distance: Tensor, number: Tensor
) -> tuple[Tensor, Tensor]:
    """The normal and the colour of what is met."""
    met, is_sky = _Met(stage, number), number == 0
    inward, form, size = met.inward, met.form, met.size
    local = _mapped(inward, _along(start, way, distance))
    local = [torch.where(is_sky, 6 * step, each) for each, step in zip(local, way, strict=True)]
    x, y, z = (each.abs() for each in local)
    is_x, is_y = (x >= y) & (x >= z), (y > x) & (y >= z)
    faces, curve = (is_x, is_y, ~is_x & ~is_y), [a * b for a, b in zip(form, local, strict=True)]
    is_flat = torch.maximum(torch.maximum(x, y), z) > _dot(curve, local)
    slope = [
        torch.where(is_flat, face * each.sign(), bent)
        for face, each, bent in zip(faces, local, curve, strict=True)
    ]
    normal = _unit([_dot(column, slope) for column in zip(*inward, strict=True)][:3])

    x, y, z = (a * b for a, b in zip(local, size, strict=True))
    is_top = is_y & (is_flat | (form[1] > 0))
    u, v = torch.where(is_x, z, x), torch.where(is_top, z, y)
    # Detail fades where many of its periods fall into a pixel, as it does in a renderer's smaller textures.
    stretch = torch.where(is_sky, 6, distance * (_dot(normal, way).abs() + 0.02).rsqrt())
    blur, texel, period = stretch / (stage["focal"] * stage["crispness"]), met.texel, met.period
    texels = scenes.texels(torch, textures, met.texture, met.is_blocky, u / texel, v / texel)
    squares = (2 * u / period + 0.3).floor() + met.is_checked * (2 * v / period + 0.3).floor()
    pattern = met.pattern * (0.5 + (squares % 2 - 0.5) / (1 + (2 * blur / period) ** 2))
    textured = met.textured / (1 + (blur / texel) ** 2)
    colour = [
        paint * (1 + textured * (2 * each - 1)) * (1 + pattern * (other - 1))
        for paint, each, other in zip(met.paint, texels, met.other, strict=True)
    ]
    return torch.stack(normal), torch.stack(colour)


@loop.compiled
def _from_the_eye(stage: Stage, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    way = _unit([row[0] * x + row[1] * y + row[2] * stage["focal"] for row in stage["axes"]])
    return torch.stack([each.expand_as(x) for each in stage["eye"]]), torch.stack(way)


@loop.compiled
def _onward(
    stage: Stage, start: Tensor, way: Tensor, distance: Tensor, number: Tensor, normal: Tensor, luck: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Where the later rays start; the whole way to a point of the sun; and the mirrored way."""
    point = _along(_along(start, way, distance), normal, _LIFT)
    width = stage["sun_size"] * _dot(stage["sun_place"], stage["sun_place"]).sqrt()
    mirrored = _along(_along(way, normal, -2 * _dot(way, normal)), luck, _Met(stage, number).roughness)
    to_sun = _along(_along(stage["sun_place"], point, -1), luck, width)
    return torch.stack(point), torch.stack(to_sun), torch.stack(_unit(mirrored))


def _sunlight(stage: Stage, to_sun: Vector, normal: Vector) -> Tensor:
    """It is 1 on a surface at the scene's middle that faces the sun."""
    nearness = _dot(stage["sun_place"], stage["sun_place"]) / (_dot(to_sun, to_sun) + 0.5)
    return nearness * _dot(_unit(to_sun), normal).clamp(min=0)


def _skylight(stage: Stage, normal: Vector) -> list[Tensor]:
    """With some of the sun's, as the floor throws it back."""
    return [
        sky * (0.65 + 0.35 * normal[1]) + 0.06 * sun * (1.2 - normal[1])
        for sky, sun in zip(stage["sky"], stage["sun"], strict=True)
    ]


@loop.compiled
def _reflected(
    stage: Stage, start: Tensor, way: Tensor, distance: Tensor, number: Tensor, normal: Tensor, colour: Tensor
) -> Tensor:
    """What a mirror shows. It has no shadows, and no further reflections."""
    lit = _sunlight(stage, _along(stage["sun_place"], _along(start, way, distance), -1), normal)
    glow, parts = _Met(stage, number).glow, (colour, stage["sun"], stage["sky"], _skylight(stage, normal))
    return torch.stack(
        [
            own * torch.where(number == 0, sky, sun * lit + around + glow)
            for own, sun, sky, around in zip(*parts, strict=True)
        ]
    )


@loop.compiled
def _shaded(
    stage: Stage,
    way: Tensor,
    number: Tensor,
    normal: Tensor,
    colour: Tensor,
    to_sun: Tensor,
    free: Tensor,
    reflection: Tensor,
) -> Tensor:
    """`free` is the share of the way to the sun that nothing blocks."""
    met, is_sky = _Met(stage, number), number == 0
    lit = ((free >= 1) & ~is_sky) * _sunlight(stage, to_sun, normal)
    halfway, tightness, mirror = _unit(_along(_unit(to_sun), way, -1)), met.tightness, met.mirror
    highlight = met.gloss * tightness / 8 * torch.exp(tightness * (_dot(halfway, normal) - 1))
    mirror = mirror + (mirror > 0) * 0.6 * (1 - mirror) * (1 - _dot(way, normal).abs()) ** 5
    direct, scattered, steady = [], [], []
    parts = (colour, reflection, stage["sun"], stage["sky"], _skylight(stage, normal))
    for own, seen, sun, sky, around in zip(*parts, strict=True):
        tint = torch.where(met.is_metal > 0, 0.4 + 0.6 * own.clamp(max=1), 1)
        direct.append(sun * lit * ((1 - mirror) * own + highlight * tint))
        scattered.append(~is_sky * ((1 - mirror) * own * around + mirror * tint * seen))
        steady.append(own * torch.where(is_sky, sky, met.glow))
    return torch.stack([*direct, *scattered, *steady]) * stage["light"]


def light_at(stage: Stage, textures: Tensor, x: Tensor, y: Tensor, luck: Tensor) -> Tensor:
    """[direct, scattered or emitted][channel][scene][ray]. A path tracer has other noise in each.

    Places are in output pixels from the view's centre. `luck` is a point within the unit ball for each ray.
    It picks a point of the sun, and bends a rough mirror's ray.
    """
    start, way = _from_the_eye(stage, x, y)
    met = cast(stage, start, way)
    normal, colour = _surface(stage, textures, start, way, *met)
    point, to_sun, mirrored = _onward(stage, start, way, *met, normal, luck)
    (free, _), seen = cast(stage, point, to_sun), cast(stage, point, mirrored)
    reflection = _reflected(stage, point, mirrored, *seen, *_surface(stage, textures, point, mirrored, *seen))
    return _shaded(stage, way, met[1], normal, colour, to_sun, free, reflection).unflatten(0, (3, 3))


@loop.compiled
def _guides(stage: Stage, x: Tensor, y: Tensor, distance: Tensor, number: Tensor) -> Tensor:
    focal = stage["focal"]
    z = distance * focal * (x * x + y * y + focal * focal).rsqrt()
    across, down, ahead = _mapped(_Met(stage, number).back, (x * z / focal, y * z / focal, z))
    before = (z + ahead).clamp(min=0.01)
    return torch.stack([(focal * across - x * ahead) / before, (focal * down - y * ahead) / before, 0.1 / z])


def guides_at(stage: Stage, x: Tensor, y: Tensor) -> Tensor:
    """The motion's x and y, back to the frame before, in output pixels; and depth: more is nearer.

    Reflections and shadows do not follow this motion, as in any renderer.
    """
    return _guides(stage, x, y, *cast(stage, *_from_the_eye(stage, x, y)))
