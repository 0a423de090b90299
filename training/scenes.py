"""Scenes for a temporal upscaler: layers that pan, turn, zoom and hide each other, known at any point.

Each layer is an endless plane with a lattice of shapes cut out of it. The functions take NumPy arrays, or
PyTorch's with `xp=torch`. Places are in output pixels from the view's centre, and times in frames.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image

import drawings

Array = Any
LAYERS = 5
"""The first fills the view. The last is sparks and smoke, with no depth or motion of its own."""
TEXTURE_SIDE = 256
RGB = ("red", "green", "blue")


def make_textures(random: Generator, number: int, photos: list[Image.Image] | None = None) -> np.ndarray:
    """Linear light, as [channel][texture, y, x]."""

    def one() -> Image.Image:
        if photos and random.random() < 0.55:
            return drawings.crop(random, TEXTURE_SIDE, photos)
        makers = (drawings.leaves, drawings.clouds, drawings.text, drawings.line_art)
        return makers[random.choice(4, p=[0.35, 0.35, 0.15, 0.15])](random, TEXTURE_SIDE)

    codes = np.stack([np.asarray(one()) for _ in range(number)]).reshape(-1, 3).T
    return np.ascontiguousarray(((np.arange(256, dtype=np.float32) / 255) ** 2.2)[codes])


def _draw(
    random: Generator, scenes: int, textures: int, view: float, pace: float | None
) -> dict[str, np.ndarray]:
    def even(low: float, high: float, each: int = LAYERS) -> np.ndarray:
        return random.uniform(low, high, (scenes, each))

    def spread(low: float, high: float, each: int = LAYERS) -> np.ndarray:
        return np.exp(even(np.log(low), np.log(high), each))

    def chance(share: float, each: int = LAYERS) -> np.ndarray:
        return even(0, 1, each) < share

    layer = np.arange(LAYERS)
    is_veil, is_live = layer == LAYERS - 1, ~chance(0.14, 1) if pace is None else pace > 0
    pace_of = is_live * (spread(0.08, 9, 1) if pace is None else pace)
    camera, own = pace_of * chance(0.8, 1), pace_of * chance(0.6) * spread(0.3, 2)
    camera_turns, camera_zooms = (camera * chance(0.45, 1) * even(-1, 1, 1) for _ in range(2))
    table = {"beat": spread(0.02, 0.3, 1), "phase": even(0, 7, 1), "angle": even(0, 7) * chance(0.75)}
    parallax = 1 + even(0, 0.4, 1) * chance(0.6, 1) * layer
    for axis in "xy":
        table[f"start_{axis}"], table[f"pivot_{axis}"] = (
            even(-500, 500),
            even(-1, 1, 1) * spread(10, 1.5 * view, 1),
        )
        table[f"speed_{axis}"] = camera * even(-1, 1, 1) * chance(0.85, 1) * parallax + own * even(-1, 1)
        table[f"sway_{axis}"] = (
            camera * even(-1, 1, 1) * chance(0.4, 1) + own * even(-1, 1) * chance(0.3)
        ) / table["beat"]
        table[f"tilt_{axis}"] = even(-0.55, 0.55) * chance(0.25) / view
        table[f"slope_{axis}"] = even(-0.3, 0.3) * chance(0.7) / view
        table[f"scroll_{axis}"] = even(-1, 1) * is_live
    table["turn"] = (camera_turns + own * even(-1, 1) * chance(0.4)) * 0.8 / view
    table["zoom"] = (camera_zooms + own * even(-1, 1) * chance(0.3)) * 0.8 / view
    table["scrolls"] = chance(0.04)

    is_shown = np.where(is_veil, chance(0.12), chance(0.68))
    kind = (
        random.choice(4, (scenes, LAYERS), p=[0.52, 0.1, 0.2, 0.18]) * ~is_veil
    )  # Shapes, rings, lines, blots.
    table["cell"] = np.where(kind == 2, spread(7, 120), np.where(is_veil, spread(15, 90), spread(20, 260)))
    table |= {"is_ring": kind == 1, "is_lines": kind == 2, "is_blots": kind == 3, "is_shown": is_shown}
    table["radius"] = np.where(is_veil, spread(0.02, 0.3), even(0.12, 0.36))
    table |= {
        "stretch": spread(0.3, 1),
        "squareness": chance(0.45),
        "line": spread(0.4, 4),
        "crosses": chance(0.4),
    }
    table["opacity"] = even(0.2, 1)

    table |= {"texture": random.integers(textures, size=(scenes, LAYERS)), "texel": spread(0.65, 4)}
    table |= {"textured": chance(0.72) * even(0.5, 1), "is_blocky": chance(0.12)}
    table |= {"pattern": chance(0.36) * even(0.4, 1), "period": spread(3, 50), "is_soft": chance(0.35)}
    table["is_checked"] = chance(0.5)
    level = spread(0.12, 2.5) * np.where(is_veil, spread(0.5, 8), 1)
    tint, dark = even(0, 1.4).clip(0, 1), even(0, 1) ** 2
    for name in RGB:
        table[name] = level * (1 - tint * even(-0.15, 1.1).clip(0, 0.99))
        table[f"other_{name}"] = dark * (1 - tint * even(0, 1))
    table |= {
        "shine": chance(0.2) * chance(0.6, 1) * spread(1.5, 40),
        "spot": spread(0.6, 7),
        "gap": spread(20, 110),
    }
    table |= {
        "flicker": is_live * chance(0.25, 1) * even(0, 0.9, 1),
        "switch": is_live * chance(0.08, 1) * even(0, 0.8, 1),
    }
    table |= {"shadow": chance(0.25, 1) * even(0.3, 0.85, 1), "shadow_edge": spread(0.7, 30, 1)}
    table |= {"shadow_speed": is_live * spread(0.005, 0.1, 1), "shadow_size": spread(12, 90, 1)}
    table |= {
        "light": spread(0.05, 20, 1) if pace is None else 1.0,
        "ceiling": np.where(chance(0.3, 1), 1, 1e4),
    }
    return table


COLUMNS = tuple(_draw(np.random.default_rng(), 1, 1, 100, 1))


def draw_scenes(
    random: Generator, scenes: int, textures: int, view: float, pace: float | None = None
) -> np.ndarray:
    """As [column][scene][layer]. `view` is the longer side. `pace`, in pixels a frame, may be random."""
    table = _draw(random, scenes, textures, view, pace)
    return np.stack([np.broadcast_to(table[name], (scenes, LAYERS)) for name in COLUMNS]).astype(np.float32)


class _Columns:
    """Some of a table's entries, by the columns' names."""

    def __init__(self, table: Array, index: Any) -> None:
        self._table, self._index = table, index

    def __getattr__(self, name: str) -> Array:
        return self._table[COLUMNS.index(name)][self._index]


def _layer(table: Array, layer: int) -> _Columns:
    return _Columns(table[:, :, layer, None, None, None], slice(None))


def _whole(xp: Any, values: Array) -> Array:
    return values.astype(np.intp) if xp is np else values.long()


def _pose(xp: Any, p: Any, time: Array) -> tuple[Array, ...]:
    sway, angle = xp.sin(p.beat * time + p.phase), p.angle + p.turn * 60 * xp.sin(time / 60)
    size = xp.exp(0.7 * xp.sin(p.zoom * time / 0.7))
    # Motion is along the screen's axes at first, however the layer is turned.
    x, y = p.speed_x * time + p.sway_x * sway, p.speed_y * time + p.sway_y * sway
    cos, sin = xp.cos(p.angle), xp.sin(p.angle)
    return (
        xp.cos(angle) * size,
        xp.sin(angle) * size,
        p.start_x + cos * x - sin * y,
        p.start_y + sin * x + cos * y,
    )


def _onto(xp: Any, p: Any, time: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """The point of a layer that shows at a place."""
    cos, sin, across, down = _pose(xp, p, time)
    distance = 1 + p.tilt_x * x + p.tilt_y * y
    x, y = x / distance - p.pivot_x, y / distance - p.pivot_y
    return cos * x - sin * y + across, sin * x + cos * y + down


def _back(xp: Any, p: Any, time: Array, u: Array, v: Array) -> tuple[Array, Array]:
    cos, sin, across, down = _pose(xp, p, time)
    u, v, square = u - across, v - down, cos * cos + sin * sin
    x, y = (cos * u + sin * v) / square + p.pivot_x, (cos * v - sin * u) / square + p.pivot_y
    nearness = 1 - p.tilt_x * x - p.tilt_y * y
    return x / nearness, y / nearness


def _in_cell(xp: Any, u: Array, v: Array, cell: Array) -> tuple[Array, Array, Array]:
    """From a point near the cell's middle, in cells; and a number from −1 to 1 that differs between cells."""
    column, row = xp.floor(u / cell), xp.floor(v / cell)
    first, second = xp.sin(column * 12.9 + row * 4.1), xp.sin(column * 7.3 - row * 9.7)
    return u / cell - column - 0.5 + 0.1 * first, v / cell - row - 0.5 + 0.1 * second, first * second


def _covers(xp: Any, p: Any, u: Array, v: Array) -> Array:
    x, y, own = _in_cell(xp, u, v, p.cell)
    wide, tall = abs(x), abs(y) / p.stretch
    beyond = xp.where(p.squareness > 0, xp.maximum(wide, tall), xp.hypot(wide, tall)) - p.radius * (
        1 + 0.1 * own
    )
    half_line = p.line / 2 / p.cell
    lines = (abs(u / p.cell % 1 - 0.5) < half_line) | (
        (p.crosses > 0) & (abs(v / p.cell % 1 - 0.5) < half_line)
    )
    a, b = 7 * u / p.cell, 7 * v / p.cell
    blots = (
        xp.sin(a + 1.7 * xp.sin(0.8 * b)) * xp.sin(b + xp.sin(1.3 * a)) + 0.2 * xp.sin(5 * a + 3 * b)
        > p.stretch - 0.2
    )
    shapes = xp.where(p.is_ring > 0, abs(beyond) < half_line, beyond < 0)
    return (p.is_shown > 0) & xp.where(p.is_lines > 0, lines, xp.where(p.is_blots > 0, blots, shapes))


def _hit(xp: Any, table: Array, time: Array, x: Array, y: Array) -> tuple[Any, Array, Array, Array]:
    """The nearest layer's columns and number, and the point on it."""
    u, v = _onto(xp, _layer(table, 0), time, x, y)
    top = u * 0
    for layer in range(1, LAYERS - 1):
        point = _onto(xp, p := _layer(table, layer), time, x, y)
        covers = _covers(xp, p, *point)
        u, v, top = xp.where(covers, point[0], u), xp.where(covers, point[1], v), xp.where(covers, layer, top)
    first = xp.cumsum(xp.ones_like(time), 0) - 1
    return _Columns(table.reshape(len(COLUMNS), -1), _whole(xp, first * LAYERS + top)), top, u, v


def texels(xp: Any, textures: Array, number: Array, is_blocky: Array, u: Array, v: Array) -> list[Array]:
    """Red, green and blue of the texture with that number, which repeats as its mirror image."""
    left, top = xp.floor(u), xp.floor(v)
    across, down = (xp.where(is_blocky > 0, xp.floor(part + 0.5), part) for part in (u - left, v - top))

    def mirrored(place: Array) -> Array:
        return _whole(xp, abs(place % (2 * TEXTURE_SIDE - 2) - (TEXTURE_SIDE - 1)))

    taps = [
        (
            (_whole(xp, number) * TEXTURE_SIDE + mirrored(top + j)) * TEXTURE_SIDE + mirrored(left + i),
            wide * tall,
        )
        for j, tall in enumerate((1 - down, down))
        for i, wide in enumerate((1 - across, across))
    ]
    return [sum(textures[channel][at] * weight for at, weight in taps) for channel in range(3)]


def colour_at(xp: Any, table: Array, textures: Array, time: Array, x: Array, y: Array) -> list[Array]:
    """Red, green and blue. Times are [scene][1][1][1], and places have four axes too."""
    p, _, u, v = _hit(xp, table, time, x, y)
    whole, veil = _layer(table, 0), _layer(table, LAYERS - 1)
    drift = p.scrolls * time
    place = (u + p.scroll_x * drift) / p.texel, (v + p.scroll_y * drift) / p.texel
    painted = texels(xp, textures, p.texture, p.is_blocky, *place)
    wave = xp.sin(6.2832 * u / p.period) * xp.where(p.is_checked > 0, xp.sin(6.2832 * v / p.period), 1)
    pattern = p.pattern * (0.5 + 0.5 * xp.where(p.is_soft > 0, wave, xp.sign(wave)))
    across, down, _ = _in_cell(xp, u, v, p.gap)
    shine = p.shine * xp.exp(-((xp.hypot(across, down) * p.gap / p.spot).clip(0, 3) ** 4))
    ground_x, ground_y = (each / whole.shadow_size for each in _onto(xp, whole, time, x, y))
    shade = xp.sin(ground_x + whole.shadow_speed * time) * xp.sin(ground_y - whole.shadow_speed * time)
    light = 1 - whole.shadow * (shade * whole.shadow_size / whole.shadow_edge).clip(0, 1)
    light = light * xp.exp(
        whole.flicker * xp.sin(whole.beat * time) + whole.switch * xp.sign(xp.sin(0.25 * time + 1))
    )
    spark_x, spark_y = _onto(xp, veil, time, x, y)
    cover = veil.opacity * _covers(xp, veil, spark_x + veil.scroll_x * time, spark_y + veil.scroll_y * time)
    colours = []
    for name, texel in zip(RGB, painted, strict=True):
        surface = (1 + p.textured * (2 * texel - 1)) * (1 + pattern * (getattr(p, f"other_{name}") - 1))
        lit = getattr(p, name) * (0.5 * surface * light + shine)
        colours.append(xp.minimum(lit + cover * (getattr(veil, name) - lit), whole.ceiling) * whole.light)
    return colours


def guides_at(xp: Any, table: Array, time: Array, x: Array, y: Array) -> list[Array]:
    """The motion's x and y, back to the frame before, in output pixels; and depth: more is nearer."""
    p, top, u, v = _hit(xp, table, time, x, y)
    # Taking the way back at both times cancels its rounding, so what is still has no motion at all.
    before, now = _back(xp, p, time - 1, u, v), _back(xp, p, time, u, v)
    return [before[0] - now[0], before[1] - now[1], (top + 0.5 + p.slope_x * x + p.slope_y * y) / LAYERS]


def subsamples(number: int) -> np.ndarray:
    """A lattice within a pixel, as x and y from its centre. No two share a row or a column."""
    stride = min(
        range(1, number + 1, 2),
        key=lambda each: abs(each - number * 0.382) + number * (np.gcd(each, number) > 1),
    )
    return ((np.stack([np.arange(number), np.arange(number) * stride % number]) + 0.5) / number - 0.5).astype(
        np.float32
    )


def halton(number: Array, base: int) -> Array:
    return sum(number // base**digit % base / base ** (digit + 1) for digit in range(10))


def film(
    seed: int,
    render: tuple[int, int],
    output: tuple[int, int],
    pace: float = 2,
    samples: int = 0,
    first: int = 0,
) -> Iterator[dict[str, Any]]:
    """One scene without end, as the keywords of `Engine.run`. With `samples` in a pixel, also its `truth`."""
    random, kinds = np.random.default_rng([seed, 1]), 6
    textures, table = make_textures(random, kinds), draw_scenes(random, 1, kinds, max(output), pace)
    steps = np.float32(output) / np.float32(render)
    for number in count(first):
        time = np.full((1, 1, 1, 1), number, np.float32)
        jitter = [halton(number % round(8 * steps.prod()) + 1, base) - 0.5 for base in (2, 3)]
        x, y = np.meshgrid(
            *(
                np.float32((np.arange(n) + 0.5 - j - n / 2) * s)
                for n, j, s in zip(render, jitter, steps, strict=True)
            )
        )
        *motion, depth = (each[0, 0] for each in guides_at(np, table, time, x, y))
        frame = {"color": np.stack(colour_at(np, table, textures, time, x, y), -1)[0, 0].astype(np.float32)}
        frame |= {
            "motion": np.float32(np.dstack(motion) / steps),
            "depth": np.float32(depth),
            "jitter": tuple(jitter),
        }
        if samples:
            x, y = np.meshgrid(*(np.float32(np.arange(n) + 0.5 - n / 2) for n in output))
            parts = (colour_at(np, table, textures, time, x + dx, y + dy) for dx, dy in subsamples(samples).T)
            frame["truth"] = np.float32(sum(np.stack(each, -1)[0, 0] for each in parts) / samples)
        yield frame
