"""Padding and cropping. Pairs are y, x."""

from collections.abc import Sequence

from d4r.formats.onnx_export.converting import Call, Pair, convert
from d4r.formats.onnx_export.values import END, Value, Whole
from d4r.graph import Canvas, Length

LONGEST_SIDE = 1 << 24
"""No tensor is longer: this is the longest side of a picture, at the largest scale."""


def padded(
    source: Value, lead: Sequence[Whole], trail: Sequence[Whole], border: str = "constant", value: float = 0
) -> Value:
    """No amount may be negative. A reflection must be shorter than the picture; see `reflected`."""
    if all(each == 0 for each in (*lead, *trail)):
        return source
    return source.apply("Pad", [0, 0, *lead, 0, 0, *trail], *[value] * bool(value), mode=border)


def reflected(source: Value, size: Pair, lead: Sequence[Whole], trail: Sequence[Whole], most: int) -> Value:
    """Pad by up to `most` pixels. ONNX reflects only once, so a small picture doubles until it is enough.

    For any other, all the steps but one add nothing.
    """

    def within(amounts: Sequence[Whole], limits: Pair) -> list[Whole]:
        return [0 if own == 0 else limit.at_most(own) for own, limit in zip(amounts, limits, strict=True)]

    # A single pixel has no reflection, and is repeated instead.
    limits, border = [(2 - length).at_least(0) for length in size], "edge"
    for doubling in range(most.bit_length() + 1):
        first, last = within(lead, limits), within(trail, limits)
        source = padded(source, first, last, border)
        lead, trail = (
            [own - done for own, done in zip(*each, strict=True)] for each in ((lead, first), (trail, last))
        )
        limits, border = [(length - 1).at_least(1) * (1 << doubling) for length in size], "reflect"
    return source


def framed(
    source: Value, size: Pair, lead: Sequence[int], trail: Sequence[int], border: str, value: float = 0
) -> Value:
    """Pad by fixed amounts, and then crop by those that are negative."""
    first, last = ([max(each, 0) for each in side] for side in (lead, trail))
    if border == "reflect":
        source = reflected(source, size, first, last, max(first + last))
    else:
        source = padded(source, first, last, border, value)
    for axis, before, after in zip((2, 3), lead, trail, strict=True):
        if min(before, after) < 0:
            source = source.cut(axis, max(-before, 0), after if after < 0 else END)
    return source


def _growth(old: Length, new: Length) -> range:
    """Return the range of the numbers of pixels by which one length can exceed the other."""
    if old.ratio != new.ratio:
        return range(-LONGEST_SIDE, LONGEST_SIDE)
    if (old.multiple, old.minimum) == (new.multiple, new.minimum) and (new.offset - old.offset) % 1 == 0:
        return range(int(new.offset - old.offset), int(new.offset - old.offset) + 1)
    return range(-LONGEST_SIDE, new.at(1) + int(old.slack + new.slack) + 1)


@convert.register
def _canvas(op: Canvas, call: Call) -> Value:
    (source,), old, new = call.inputs, call.size(), call.around.size(call.result.grid)
    growths = list(map(_growth, call.shapes[0].grid, op.size))
    if all(len(each) == 1 for each in growths):
        ends = [start + growth[0] for start, growth in zip(op.origin, growths, strict=True)]
        return framed(source, old, [-start for start in op.origin], ends, op.border, op.value)
    if not op.stays_within(call.shapes[0]):
        lead = [max(-start, 0) for start in op.origin]
        trail = [(own + start - its).at_least(0) for start, own, its in zip(op.origin, new, old, strict=True)]
        if op.border == "reflect":
            most = max(*lead, *(start + growth[-1] for start, growth in zip(op.origin, growths, strict=True)))
            source = reflected(source, old, lead, trail, most)
        else:
            source = padded(source, lead, trail, op.border, op.value)
    starts = [max(start, 0) for start in op.origin]
    return source.apply(
        "Slice", starts, [length + start for length, start in zip(new, starts, strict=True)], [2, 3]
    )
