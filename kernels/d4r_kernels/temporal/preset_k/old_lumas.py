"""Resamples preset K's luma history, in which a pixel's two words are its two rows of sub-pixels."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import LARGEST_F16
from d4r_kernels.temporal.preset_k.scene import Exposed
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Value,
    Variable,
    clamp,
    floor,
    fma,
    i32,
    maximum,
    minimum,
    pack_half,
    select,
    u32,
    unpack_half,
    vector,
    when,
)

_HIGHLIGHT, _STRETCH = 0.99, 1000.0
"""Stored lumas are stretched above this, to keep the precision of highlights."""
_FIRST_HIGHLIGHT_CODE = 0x3BEC
_LARGEST_PLAIN_RATIO = 10.0
"""Up to this ratio of exposures, a luma that is no highlight stays below the knee of the compression."""

Words = list[list[Value]]
"""Rows of sub-pixels, each three words of two."""
Filter = Callable[[Sequence[Value]], Value]


def stored_lumas(lumas: Value) -> list[Value]:
    """Return the words of a pixel's four lumas."""
    stretched = minimum(maximum(lumas, fma(lumas, _STRETCH, _HIGHLIGHT * (1 - _STRETCH))), LARGEST_F16)
    return [pack_half(stretched[at], stretched[at + 1]) for at in (0, 2)]


def _cubic(part: Value, *, is_plain: bool) -> Filter:
    """The filter is linear, with a share of the rest of Catmull-Rom, which sees only 0..1."""
    edge = -0.5 * part * (1.0 - part)
    before, after, own = edge - edge * part, edge * part, fma(part * part, fma(part, 1.5, -2.5), 1.0)
    share = own / (1.0 - edge)
    rests = [each * FRAME.sharpness for each in (before, own - share, share - own - edge, after)]
    whole = [rests[0], rests[1] + share, rests[2] + (1.0 - share), rests[3]]

    def plain(taps: Sequence[Value]) -> Value:
        return fma(taps[3], whole[3], fma(taps[2], whole[2], fma(taps[1], whole[1], taps[0] * whole[0])))

    def general(taps: Sequence[Value]) -> Value:
        total = fma(taps[1], share, taps[2] * (1.0 - share))
        for tap, rest in zip(taps, rests, strict=True):
            total = fma(clamp(tap, 0.0, 1.0), rest, total)
        return total

    return plain if is_plain else general


def _filtered(words: Words, is_odd: Sequence[Value], part: Value, *, is_plain: bool) -> Value:
    """Filter the 5×5 sub-pixels that start at the first row and column, or where odd at the second."""
    rows = []
    for upper, lower in pairwise(words):
        left, middle, right = (select(is_odd[1], *each) for each in zip(lower, upper, strict=True))
        moved = (left >> 16 | middle << 16, middle >> 16 | right << 16, right >> 16)
        pairs = (select(is_odd[0], *each) for each in zip(moved, (left, middle, right), strict=True))
        taps = [tap for word in pairs for tap in unpack_half(word)][:5]
        unstretched = (fma(tap, 1 / _STRETCH, _HIGHLIGHT * (1 - 1 / _STRETCH)) for tap in taps)
        rows.append(taps if is_plain else list(map(minimum, taps, unstretched)))
    # Even plain lumas may overshoot 0..1 once they are filtered across.
    across, down = _cubic(part[0], is_plain=is_plain), _cubic(part[1], is_plain=False)
    results = []
    for b, a in ((0, 0), (0, 1), (1, 0), (1, 1)):
        low, high = (
            pick(*(pick(row[a + 1], row[a + 2]) for row in rows[b + 1 : b + 3]))
            for pick in (minimum, maximum)
        )
        results.append(clamp(down([across(row[a : a + 4]) for row in rows[b : b + 4]]), low, high))
    return vector(*results)


def _repeating_the_edge(words: Words, first: Value, last: Value) -> Words:
    """A pixel beyond the edge was read as the edge's own, and must show only its outer sub-pixels."""
    (x, y), (last_x, last_y) = first, last
    rows = [list(each) for each in words]
    for column in range(3):
        rows[1][column] = select(y < 0, words[0][column], words[1][column])
        for at in (2, 4):
            rows[at][column] = select(y + at // 2 > last_y, words[at + 1][column], words[at][column])
    for row in rows:
        row[0] = select(x < 0, (row[0] & 0xFFFF) * 0x10001, row[0])
        for column in (1, 2):
            row[column] = select(x + column > last_x, (row[column] >> 16) * 0x10001, row[column])
    return rows


def old_lumas(lumas: Texels, light: Exposed, position: Value) -> Value:
    """Return the sub-pixels' lumas at a usable position, in this frame's exposure.

    Most pixels lie away from the edge and see no highlight, and take a shorter way.
    """
    start = floor(fma(position, 2.0, -2.0))
    part, odd = fma(position, 2.0, -2.0) - start, start.to(i32).to(u32) & 1
    first = ((start.to(i32) + 2).to(u32) >> 1).to(i32) - 1
    last, is_odd = vector(*lumas.extent()[:2]).to(i32) - 1, [each.equals(1) for each in odd]
    places = [lumas.inside(first + step) for step in range(3)]
    pixels = [[lumas.load_words(column[0], row[1]) for column in places] for row in places]
    words = [[pixel[b] for pixel in row] for row in pixels for b in (0, 1)]

    # A code that is negative or a highlight sets its top bit, in itself or in this sum.
    lift = (0x8000 - _FIRST_HIGHLIGHT_CODE) * 0x10001
    tops = reduce(Value.__or__, (word + lift | word for row in words for word in row)) & 0x80008000
    is_inner = (minimum(*first) >= 0) & (first[0] + 2 <= last[0]) & (first[1] + 2 <= last[1])
    is_plain = tops.equals(0) & is_inner & (light.ratio <= _LARGEST_PLAIN_RATIO)

    result = Variable(vector(0.0, 0.0, 0.0, 0.0))
    with when(is_plain):
        luma = _filtered(words, is_odd, part, is_plain=True)
        result.value = luma * light.ratio / fma(luma, light.ratio - 1.0, 1.0) if light.is_hdr else luma
    with when(~is_plain):
        luma = _filtered(_repeating_the_edge(words, first, last), is_odd, part, is_plain=False)
        linear = [each * light.up(each) * light.ratio for each in luma]
        result.value = vector(*(each * light.down(each) for each in linear))
    return result.value
