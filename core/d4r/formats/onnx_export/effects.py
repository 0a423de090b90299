"""Effect chains. docs/effects.md gives the formulas."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from d4r.formats.onnx_export.converting import Call, convert
from d4r.formats.onnx_export.expressions import expression, is_finite, modulo
from d4r.formats.onnx_export.moves import as_grid, sampled
from d4r.formats.onnx_export.noise import random
from d4r.formats.onnx_export.values import Value
from d4r.graph import Effects, Warp
from d4r.graph.conversions import LUMA
from d4r.graph.signatures import EFFECTS

_RIM = 1 / 256
"""A place still counts as inside this far past the outermost pixel centres."""
_SEPIA = np.array([[0.393, 0.769, 0.189], [0.349, 0.686, 0.168], [0.272, 0.534, 0.131]])

_Parameters = dict[str, Value]
_Place = tuple[Value, Value]
"""A place is x and then y, with centres at whole numbers."""


class _Pixels(NamedTuple):
    x: Value
    y: Value
    width: Value
    height: Value
    other: Value
    """This is the picture to blend with."""


def _length(x: Value, y: Value) -> Value:
    return (x * x + y * y).apply("Sqrt")


def _mapped(name: str, given: _Parameters, x: Value, y: Value, pixels: _Pixels) -> _Place:
    """Map a place in an affine effect's result to the place in its input."""
    if name == "flip":
        return (
            (given["horizontal"] > 0.5).choose(pixels.width - 1 - x, x),
            (given["vertical"] > 0.5).choose(pixels.height - 1 - y, y),
        )
    x, y = x - given["center_x"], y - given["center_y"]
    if name == "zoom":
        x, y = x / given["amount"], y / given["amount"]
    else:
        angle = modulo(given["angle"], 360) * (math.pi / 180)
        cos, sin = angle.apply("Cos"), angle.apply("Sin")
        x, y = x * cos + y * sin, y * cos - x * sin
    return x + given["center_x"], y + given["center_y"]


def _ripple(given: _Parameters, pixels: _Pixels) -> _Place:
    x, y = pixels.x - given["center_x"], pixels.y - given["center_y"]
    radius = _length(x, y)
    fading = (-given["decay"] * radius / pixels.width.at_least(pixels.height)).apply("Exp")
    length = given["amplitude"] * (radius / given["frequency"] - given["phase"]).apply("Sin") * fading
    share = (radius > 0.001).choose(length / radius, 0)
    return x * share, y * share


def _moved(call: Call, pixels: _Pixels, geometry: Sequence[tuple[str, _Parameters]]) -> Value:
    x, y = pixels.x, pixels.y
    for name, given in reversed(geometry):
        if EFFECTS[name].kind == "affine":
            x, y = _mapped(name, given, x, y, pixels)
    for across, down in (_ripple(given, pixels) for name, given in geometry if name == "ripple"):
        x, y = x - across, y - down
    inside = (x >= -_RIM) & (x <= pixels.width - 1 + _RIM) & (y >= -_RIM) & (y <= pixels.height - 1 + _RIM)
    for value in (value for _, given in geometry for value in given.values()):
        inside &= is_finite(value)
    x, y = as_grid(inside.choose(x, 0), pixels.width), as_grid(inside.choose(y, 0), pixels.height)
    return inside.choose(sampled(Warp("edges"), call.inputs[0], x.join(y)), 0)


def _luma(colour: Value) -> Value:
    return colour.apply("Conv", LUMA.reshape(1, 3, 1, 1))


def _mix(start: Value | float, end: Value, amount: Value) -> Value:
    return start + amount * (end - start)


def _hue_shift(colour: Value, _: _Pixels, degrees: Value) -> Value:
    red, green, blue = (colour.cut(1, at, at + 1) for at in range(3))
    top = colour.apply("ReduceMax", [1])
    span = top - colour.apply("ReduceMin", [1])
    # Hues are in sixths of a turn: red is 0, green 2 and blue 4.
    others = (green >= top).choose(2 + (blue - red) / span, 4 + (red - green) / span)
    hue = (span > 0).choose((red >= top).choose((green - blue) / span, others), 0)
    turned = hue + modulo(degrees, 360) / 60 + np.array([3.0, 1.0, -1.0])[:, None, None]
    return top - span * ((modulo(turned, 6) - 3).apply("Abs") - 1).clip(0, 1)


def _color_adjust(colour: Value, _: _Pixels, brightness: Value, contrast: Value, saturation: Value) -> Value:
    colour = _mix(0.5, colour + brightness, contrast)
    return _mix(_luma(colour), colour, saturation)


def _posterize(colour: Value, _: _Pixels, levels: Value) -> Value:
    steps = levels.apply("Round").at_least(2) - 1
    return (colour.clip(0, 1) * steps).apply("Round") / steps


def _threshold(colour: Value, _: _Pixels, level: Value) -> Value:
    return (_luma(colour) >= level).choose(np.ones((3, 1, 1)), 0)


def _vignette(colour: Value, pixels: _Pixels, strength: Value, radius: Value) -> Value:
    x, y, width, height, _ = pixels
    distance = _length(x - (width - 1) / 2, y - (height - 1) / 2) / (_length(width, height) / 2)
    ramp = ((distance - radius) / (1 - radius).at_least(0.001)).clip(0, 1)
    return colour * (1 - strength * ramp * ramp * (3 - 2 * ramp))


def _scanlines(colour: Value, pixels: _Pixels, intensity: Value, spacing: Value) -> Value:
    return colour * (modulo(pixels.y, spacing.at_least(1).apply("Round")) > 0).choose(1, 1 - intensity)


def _noise(colour: Value, pixels: _Pixels, amount: Value, seed: Value) -> Value:
    return colour + amount * (2 * random(pixels.x, pixels.y, seed, 3) - 1)


def _film_grain(colour: Value, pixels: _Pixels, amount: Value, seed: Value) -> Value:
    both, tone = random(pixels.x, pixels.y, seed, 2), _luma(colour).clip(0, 1)
    return colour + amount * (both.cut(1, 0, 1) - both.cut(1, 1, 2)) * 4 * tone * (1 - tone)


_COLOURS: dict[str, Callable[..., Value]] = {
    "invert": lambda colour, _, amount: (amount > 0.5).choose(1 - colour, colour),
    "brightness": lambda colour, _, factor: colour * factor,
    "hue_shift": _hue_shift,
    "color_cycle": lambda colour, pixels, speed, time: _hue_shift(
        colour, pixels, 360 * modulo(speed * time, 1)
    ),
    "grayscale": lambda colour, _, amount: _mix(colour, _luma(colour), amount),
    "saturation": lambda colour, _, amount: _mix(_luma(colour), colour, amount),
    "sepia": lambda colour, _, amount: _mix(colour, colour.apply("Conv", _SEPIA[..., None, None]), amount),
    "contrast": lambda colour, _, amount: _mix(0.5, colour, amount),
    "color_adjust": _color_adjust,
    "posterize": _posterize,
    "threshold": _threshold,
    "vignette": _vignette,
    "scanlines": _scanlines,
    "noise": _noise,
    "film_grain": _film_grain,
    "blend": lambda colour, pixels, amount: (1 - amount) * colour + amount * pixels.other,
}


def _rgb(picture: Value, channels: int) -> Value:
    return picture if channels == 3 else picture.take(1, [0, 0, 0] if channels == 1 else [0, 1, 2])


@convert.register
def _effects(op: Effects, call: Call) -> Value:
    (y, x), (height, width), channels = call.places(), call.whole_size(), call.shapes[0].channels
    pixels = _Pixels(x, y, width, height, _rgb(call.inputs[-1], call.shapes[-1].channels))

    def named(name: str) -> Value:
        return {"width": width, "height": height}.get(name) or call.around.named(name)

    steps = [
        (step["op"], {name: expression(call.net, step[name], named) for name in step if name != "op"})
        for step in op.chain
    ]
    geometry = [(name, given) for name, given in steps if name not in _COLOURS]
    sample = _moved(call, pixels, geometry) if geometry else call.inputs[0]
    colour = _rgb(sample, channels)
    for name, given in steps:
        if name in _COLOURS:
            finite = {key: is_finite(value).choose(value, 0) for key, value in given.items()}
            colour = _COLOURS[name](colour, pixels, **finite)
    return colour.join(sample.cut(1, 3, 4)) if channels == 4 else colour
