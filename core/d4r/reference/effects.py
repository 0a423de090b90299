"""Effect chains, in f64. docs/effects.md gives the formulas. Places and colours are [component][y][x]."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from d4r.graph.effects import Effects
from d4r.graph.frame import FrameValues
from d4r.graph.ops import Floats
from d4r.graph.signatures import ARITY
from d4r.reference.bands import Indices, assemble
from d4r.reference.rounding import Doubles
from d4r.reference.sampling import Texture, pair

_RIM = 1 / 256
"""A place still counts as inside this far past the outermost pixel centres."""
_LUMA = np.array([0.299, 0.587, 0.114])
_SEPIA = np.array([[0.393, 0.769, 0.189], [0.349, 0.686, 0.168], [0.272, 0.534, 0.131]])

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "mod": np.mod,
    "fmod": np.fmod,
    "pow": lambda base, power: np.nan if base == 0 and power < 0 else np.power(base, power),
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": lambda x: np.log(x) if x > 0 else np.nan,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "min": np.minimum,
    "max": np.maximum,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
    "if": lambda test, then, otherwise: then if test else otherwise,
}


def evaluate_expression(terms: Iterable[float | str], values: Mapping[str, float]) -> float:
    """The value of postfix terms. What lies beyond the range of f32 is infinite, as it is on a GPU."""
    stack: list[float] = []
    with np.errstate(all="ignore"):
        for term in terms:
            if isinstance(term, str) and term.endswith("()"):
                function, count = _FUNCTIONS[term[:-2]], ARITY[term[:-2]]
                result = float(function(*stack[-count:]))
                stack[-count:] = [result if np.isfinite(np.float32(result)) else result * np.inf]
            else:
                stack.append(float(np.float32(values[term] if isinstance(term, str) else term)))
    return stack.pop()


class _Pixels(NamedTuple):
    """Some rows of the result."""

    place: Doubles
    """The position in the whole picture, with centres at whole numbers."""
    size: Doubles
    """The size of the whole picture."""
    other: Doubles | None


def _rotate(place: Doubles, _: _Pixels, angle: float, center_x: float, center_y: float) -> Doubles:
    centre, cos, sin = pair((center_x, center_y)), np.cos(np.radians(angle)), np.sin(np.radians(angle))
    x, y = place - centre
    return np.asarray(centre + np.stack([x * cos + y * sin, y * cos - x * sin]))


def _zoom(place: Doubles, _: _Pixels, amount: float, center_x: float, center_y: float) -> Doubles:
    centre = pair((center_x, center_y))
    return centre + (place - centre) / amount


def _flip(place: Doubles, pixels: _Pixels, horizontal: float, vertical: float) -> Doubles:
    return np.where(pair((horizontal, vertical)) > 0.5, pixels.size - 1 - place, place)


def _ripple(
    pixels: _Pixels,
    amplitude: float,
    frequency: float,
    decay: float,
    phase: float,
    center_x: float,
    center_y: float,
) -> Doubles:
    outward = pixels.place - pair((center_x, center_y))
    radius = np.hypot(*outward)
    length = amplitude * np.sin(radius / frequency - phase) * np.exp(-decay * radius / pixels.size.max())
    return np.where(radius > 0.001, length * outward / radius, 0)


def _luma(colour: Doubles) -> Doubles:
    return np.tensordot(_LUMA, colour, 1)


def _invert(colour: Doubles, _: _Pixels, amount: float) -> Doubles:
    return 1 - colour if amount > 0.5 else colour


def _brightness(colour: Doubles, _: _Pixels, factor: float) -> Doubles:
    return colour * factor


def _hue_shift(colour: Doubles, _: _Pixels, degrees: float) -> Doubles:
    (red, green, blue), top, span = colour, colour.max(axis=0), np.ptp(colour, axis=0)
    # Hues are in sixths of a turn: red is 0, green 2 and blue 4.
    hue = np.select(
        [span == 0, top == red, top == green],
        [0, (green - blue) / span, 2 + (blue - red) / span],
        4 + (red - green) / span,
    )
    primaries = np.array([0, 2, 4]).reshape(3, 1, 1)
    distance = np.abs((hue + degrees % 360 / 60 - primaries + 3) % 6 - 3)
    return np.asarray(top - span * (distance - 1).clip(0, 1))


def _color_cycle(colour: Doubles, pixels: _Pixels, speed: float, time: float) -> Doubles:
    return _hue_shift(colour, pixels, 360 * speed * time)


def _grayscale(colour: Doubles, _: _Pixels, amount: float) -> Doubles:
    return colour + amount * (_luma(colour) - colour)


def _saturation(colour: Doubles, _: _Pixels, amount: float) -> Doubles:
    return _luma(colour) + amount * (colour - _luma(colour))


def _sepia(colour: Doubles, _: _Pixels, amount: float) -> Doubles:
    return colour + amount * (np.tensordot(_SEPIA, colour, 1) - colour)


def _contrast(colour: Doubles, _: _Pixels, amount: float) -> Doubles:
    return 0.5 + amount * (colour - 0.5)


def _color_adjust(
    colour: Doubles, pixels: _Pixels, brightness: float, contrast: float, saturation: float
) -> Doubles:
    return _saturation(_contrast(colour + brightness, pixels, contrast), pixels, saturation)


def _posterize(colour: Doubles, _: _Pixels, levels: float) -> Doubles:
    steps = float(max(round(levels), 2) - 1)
    return np.asarray(np.rint(colour.clip(0, 1) * steps) / steps)


def _threshold(colour: Doubles, _: _Pixels, level: float) -> Doubles:
    return np.where(_luma(colour) >= level, np.ones_like(colour), 0)


def _vignette(colour: Doubles, pixels: _Pixels, strength: float, radius: float) -> Doubles:
    distance = np.hypot(*(pixels.place - (pixels.size - 1) / 2)) / (np.hypot(*pixels.size) / 2)
    ramp = ((distance - radius) / max(1 - radius, 0.001)).clip(0, 1)
    return np.asarray(colour * (1 - strength * ramp**2 * (3 - 2 * ramp)))


def _scanlines(colour: Doubles, pixels: _Pixels, intensity: float, spacing: float) -> Doubles:
    return np.where(pixels.place[1] % np.rint(max(spacing, 1)) == 0, colour * (1 - intensity), colour)


def _hash(value: NDArray[np.uint32]) -> NDArray[np.uint32]:
    state = value * np.uint32(747796405) + np.uint32(2891336453)
    word = ((state >> ((state >> 28) + 4)) ^ state) * np.uint32(277803737)
    return np.asarray((word >> 22) ^ word, np.uint32)


def _random(pixels: _Pixels, seed: float, count: int) -> Doubles:
    """Return `count` numbers for each pixel, from 0 up to 1."""
    x, y = pixels.place.astype(np.uint32)
    start = np.floor(np.clip([seed], -(2**30), 2**30)).astype(np.int32).view(np.uint32)
    own = _hash(x + _hash(y + _hash(start)))
    return np.stack([(_hash(own + np.uint32(k)) >> 8) / 2**24 for k in range(count)])


def _noise(colour: Doubles, pixels: _Pixels, amount: float, seed: float) -> Doubles:
    return colour + amount * (2 * _random(pixels, seed, 3) - 1)


def _film_grain(colour: Doubles, pixels: _Pixels, amount: float, seed: float) -> Doubles:
    (first, second), tone = _random(pixels, seed, 2), _luma(colour).clip(0, 1)
    return np.asarray(colour + amount * (first - second) * 4 * tone * (1 - tone))


def _blend(colour: Doubles, pixels: _Pixels, amount: float) -> Doubles:
    assert pixels.other is not None
    return (1 - amount) * colour + amount * pixels.other


def _by_name(*functions: Callable[..., Doubles]) -> dict[str, Callable[..., Doubles]]:
    return {function.__name__.removeprefix("_"): function for function in functions}


_MAPS = _by_name(_rotate, _zoom, _flip)
"""These map a place in the effect's result to the place in its input."""
_SHIFTS = _by_name(_ripple)
_COLOURS = _by_name(
    *(_invert, _brightness, _hue_shift, _color_cycle, _grayscale, _saturation, _sepia, _contrast),
    *(_color_adjust, _posterize, _threshold, _vignette, _scanlines, _noise, _film_grain, _blend),
)

_Step = tuple[str, dict[str, float]]


def _moved(texture: Texture, pixels: _Pixels, geometry: Sequence[_Step]) -> Doubles:
    """Take the one sample. A chain with geometry is never tiled, so `texture` is the whole picture."""
    place = pixels.place
    for name, parameters in reversed(geometry):
        if name in _MAPS:
            place = _MAPS[name](place, pixels, **parameters)
    place = place - sum(_SHIFTS[name](pixels, **each) for name, each in geometry if name in _SHIFTS)
    inside = ((place >= -_RIM) & (place <= pixels.size - 1 + _RIM)).all(axis=0)
    inside &= all(np.isfinite(value) for _, parameters in geometry for value in parameters.values())
    return np.where(inside, texture.linear(np.where(inside, place, 0) + 0.5), 0)


def _planes(rows: Floats) -> Doubles:
    return np.moveaxis(rows, -1, 0).astype(np.float64)


def _rgb(planes: Doubles) -> Doubles:
    return np.broadcast_to(planes[:3], (3, *planes.shape[1:]))


def effects(op: Effects, inputs: Sequence[Floats], frame: FrameValues) -> Floats:
    image = inputs[0]
    height, width, _ = image.shape
    scale = width / frame.sizes.input[0]
    origin = pair(frame.place.origins.input) * scale
    size = pair(frame.tile.wholes.input) * scale if frame.tile else pair((width, height))
    values = {**frame.values, "width": size.item(0), "height": size.item(1)}
    steps = [
        (step["op"], {name: evaluate_expression(step[name], values) for name in step if name != "op"})
        for step in op.chain
    ]
    geometry = [(name, parameters) for name, parameters in steps if name not in _COLOURS]
    colouring = [
        (_COLOURS[name], {key: value if np.isfinite(value) else 0.0 for key, value in parameters.items()})
        for name, parameters in steps
        if name in _COLOURS
    ]
    texture = Texture(image) if geometry else None

    def band(rows: Indices) -> tuple[Doubles]:
        other = _rgb(_planes(inputs[1][rows])) if inputs[1:] else None
        pixels = _Pixels(origin + np.stack(np.meshgrid(np.arange(width), rows)), size, other)
        sample = _moved(texture, pixels, geometry) if texture else _planes(image[rows])
        colour = _rgb(sample)
        for function, parameters in colouring:
            colour = function(colour, pixels, **parameters)
        return (np.moveaxis(np.concatenate([colour, sample[3:]]), 0, -1),)

    with np.errstate(all="ignore"):
        return assemble(height, 4 * width, band)[0]
