"""The effects on the GPU. docs/effects.md has the formulas, and says how to add one."""

import math

from d4r_kernels.effects.registry import EFFECTS, Affine, Pixel, effect
from d4r_kernels.elementwise import LOG2_E
from d4r_kernels.tensors import mix
from d4r_kernels.trigonometry import quick_sine, sine_and_cosine
from d4r_shaders import (
    Value,
    clamp,
    exp2,
    f32,
    floor,
    fma,
    i32,
    inverse_sqrt,
    maximum,
    minimum,
    round_even,
    select,
    sqrt,
    u32,
    vector,
)

__all__ = ["EFFECTS"]


@effect("affine")
def rotate(size: Value, angle: Value, center_x: Value, center_y: Value) -> Affine:
    sine, cosine = sine_and_cosine(angle, quarter=90)
    return Affine((vector(cosine, sine), vector(-sine, cosine)), vector(center_x, center_y))


@effect("affine")
def zoom(size: Value, amount: Value, center_x: Value, center_y: Value) -> Affine:
    step = select(amount.equals(1.0), 1.0, 1.0 / amount)
    return Affine((vector(step, 0.0), vector(0.0, step)), vector(center_x, center_y))


@effect("affine")
def flip(size: Value, vertical: Value, horizontal: Value) -> Affine:
    across, down = (select(switch > 0.5, -1.0, 1.0) for switch in (horizontal, vertical))
    return Affine((vector(across, 0.0), vector(0.0, down)), (size - 1.0) * 0.5)


@effect("shift")
def ripple(
    pixel: Pixel,
    amplitude: Value,
    frequency: Value,
    decay: Value,
    phase: Value,
    center_x: Value,
    center_y: Value,
) -> Value:
    away = pixel.place - vector(center_x, center_y)
    # The small term makes the shift fade out within a thousandth of a pixel of the centre.
    square = fma(away[0], away[0], fma(away[1], away[1], 1e-6))
    closeness = inverse_sqrt(square)
    distance = square * closeness
    turns = phase * (0.5 / math.pi)
    wave = quick_sine(fma(distance, (0.5 / math.pi) / frequency, floor(turns) - turns), amplitude)
    fading = exp2(distance * (decay * -LOG2_E / maximum(*pixel.size)))
    return away * (wave * fading * closeness)


@effect("colour")
def invert(colour: Value, pixel: Pixel, amount: Value) -> Value:
    return select(amount > 0.5, 1.0 - colour, colour)


@effect("colour")
def brightness(colour: Value, pixel: Pixel, factor: Value) -> Value:
    return colour * factor


@effect("colour")
def hue_shift(colour: Value, pixel: Pixel, degrees: Value) -> Value:
    shift = clamp(fma(round_even(degrees * (1 / 360)), -360.0, degrees) * (1 / 360), -0.5, 0.5)
    red, green, blue = colour
    most = maximum(maximum(red, green), blue)
    chroma = most - minimum(minimum(red, green), blue)
    of_others = select(most.equals(green), fma(chroma, 2.0, blue - red), fma(chroma, 4.0, red - green))
    turns = fma(select(most.equals(red), green - blue, of_others), 1.0 / fma(chroma, 6.0, 1e-30), shift)
    hue = turns - round_even(turns)
    # A channel is full within a sixth of a turn of its own hue, and at its least beyond a third.
    others = (fma(abs(abs(hue - own) - 0.5), -6.0, 2.0) for own in (1 / 3, -1 / 3))
    fading = clamp(vector(fma(abs(hue), 6.0, -1.0), *others), 0.0, 1.0)
    return select(shift.equals(0.0), colour, fma(fading, -chroma, most))


@effect("colour")
def color_cycle(colour: Value, pixel: Pixel, speed: Value, time: Value) -> Value:
    turns = speed * time
    return hue_shift(colour, pixel, (turns - floor(turns)) * 360.0)


@effect("colour")
def grayscale(colour: Value, pixel: Pixel, amount: Value) -> Value:
    return fma(colour, 1.0 - amount, _luma(colour) * amount)


@effect("colour")
def saturation(colour: Value, pixel: Pixel, amount: Value) -> Value:
    return grayscale(colour, pixel, 1.0 - amount)


@effect("colour")
def sepia(colour: Value, pixel: Pixel, amount: Value) -> Value:
    rows = ((0.393, 0.769, 0.189), (0.349, 0.686, 0.168), (0.272, 0.534, 0.131))
    return mix(colour, vector(*(_dot(colour, vector(*row)) for row in rows)), amount)


@effect("colour")
def contrast(colour: Value, pixel: Pixel, amount: Value) -> Value:
    return fma(colour, amount, 0.5 - 0.5 * amount)


@effect("colour")
def color_adjust(colour: Value, pixel: Pixel, **amounts: Value) -> Value:
    contrasted = contrast(colour + amounts["brightness"], pixel, amounts["contrast"])
    return saturation(contrasted, pixel, amounts["saturation"])


@effect("colour")
def posterize(colour: Value, pixel: Pixel, levels: Value) -> Value:
    steps = maximum(round_even(levels), 2.0) - 1.0
    return round_even(clamp(colour, 0.0, 1.0) * steps) / steps


@effect("colour")
def threshold(colour: Value, pixel: Pixel, level: Value) -> Value:
    return select(_luma(colour) >= level, vector(1.0, 1.0, 1.0), 0.0)


@effect("colour")
def vignette(colour: Value, pixel: Pixel, strength: Value, radius: Value) -> Value:
    away = 2.0 * pixel.place + (1.0 - pixel.size)
    distance = sqrt(_dot(away, away) / _dot(pixel.size, pixel.size))
    ramp = clamp((distance - radius) / maximum(1.0 - radius, 1e-3), 0.0, 1.0)
    return colour * (1.0 - strength * ramp * ramp * (3.0 - 2.0 * ramp))


@effect("colour")
def scanlines(colour: Value, pixel: Pixel, intensity: Value, spacing: Value) -> Value:
    is_line = (pixel.place[1].to(u32) % round_even(clamp(spacing, 1.0, 2.0**30)).to(u32)).equals(0)
    return colour * select(is_line, 1.0 - intensity, 1.0)


@effect("colour")
def noise(colour: Value, pixel: Pixel, amount: Value, seed: Value) -> Value:
    return fma(2.0 * _random(pixel, seed) - 1.0, amount, colour)


@effect("colour")
def film_grain(colour: Value, pixel: Pixel, amount: Value, seed: Value) -> Value:
    first, second, _ = _random(pixel, seed)
    tone = clamp(_luma(colour), 0.0, 1.0)
    return colour + (first - second) * amount * (4.0 * tone * (1.0 - tone))


@effect("colour")
def blend(colour: Value, pixel: Pixel, amount: Value) -> Value:
    return fma(colour, 1.0 - amount, pixel.other() * amount)


def _dot(a: Value, b: Value) -> Value:
    first, *others = zip(a, b, strict=True)
    total = first[0] * first[1]
    for pair in others:
        total = fma(*pair, total)
    return total


def _luma(colour: Value) -> Value:
    return _dot(colour, vector(0.299, 0.587, 0.114))


def _hash(number: Value) -> Value:
    """One step of O'Neill's PCG generator, with its RXS-M-XS output."""
    state = number * 747796405 + 2891336453
    word = ((state >> (state >> 28) + 4) ^ state) * 277803737
    return (word >> 22) ^ word


def _random(pixel: Pixel, seed: Value) -> Value:
    """Three numbers from 0 up to 1."""
    x, y = pixel.place.to(u32)
    start = _hash(x + _hash(y + _hash(floor(clamp(seed, -(2.0**30), 2.0**30)).to(i32).to(u32))))
    return (_hash(start + vector(0, 1, 2)) >> 8).to(f32) * 2.0**-24
