"""Puts networks that know 0..1 between the steps that suit them to linear light, which has no upper end."""

import math
from typing import NamedTuple

from d4r.graph import (
    Canvas,
    Channels,
    Concat,
    Conv,
    Elementwise,
    Graph,
    GraphBuilder,
    Op,
    PixelShuffle,
    PixelUnshuffle,
    Pool,
    Resize,
)
from d4r.networks.series import Section, sections

_KNEE = 0.05
"""The curve is straight below this share of white and logarithmic above, which is near to sRGB in 0..1."""
_DIMMEST = 1e-5
"""This share of the knee is added to all light, so that black has a ratio too."""
_HEADROOM = 1.25
_LEVEL_WINDOW = 9
_OVERSHOOT, _DEEPEST = 0.5, 0.5
"""Detail may pass its neighbours by this share of their range, but not sink below this share of the least."""


class Light(NamedTuple):
    """What is known of a picture of linear light."""

    peak: float
    """No sample is above this."""
    is_signed: bool
    """This is true if it has negative samples of its own, as colours beyond its primaries do."""


def is_linear(part: Section) -> bool:
    """A mere filter treats any brightness alike, and so needs no curve."""
    return all(_is_linear(node.op) for node in part.nodes)


def _is_linear(op: Op) -> bool:
    match op:
        case Conv():
            return op.bias is None or not op.bias.any()
        case Elementwise():
            return op.function in (("add", "sub") if op.constant is None else ("mul", "div"))
    return isinstance(op, Resize | PixelShuffle | PixelUnshuffle | Canvas | Channels | Concat)


def for_light(graph: Graph, light: Light) -> Graph:
    """Effects still see the light itself."""
    net = GraphBuilder(graph.input_channels)
    picture = net.input
    for part in sections(graph):
        if part.is_effects:
            picture = part.add_to(net, picture)
        elif is_linear(part):
            picture = _without_undershoot(net, part, picture)
        else:
            result = _through_curve(net, part, net.apply("relu", picture), light.peak)
            if light.is_signed:
                negative = net.apply("min", picture, constant=0)
                result = net.apply("add", result, net.add(Resize(part.scale, "bilinear"), negative))
            picture = result
    return net.build(picture)


def _without_undershoot(net: GraphBuilder, part: Section, source: str) -> str:
    depth = net.add(Pool("max", (5, 5)), net.apply("relu", net.affine(source, -1, 0)))
    floor = net.add(Resize(part.scale), net.affine(depth, -1, 0))
    return net.apply("max", part.add_to(net, source), floor)


def _through_curve(net: GraphBuilder, part: Section, source: str, peak: float) -> str:
    """The network sees a curve of the light. That magnifies its errors, so the source sets the level."""
    knee = _KNEE * min(peak, 1)
    span = math.log1p(peak / knee)
    coded = net.affine(net.apply("log", net.affine(source, 1 / knee, 1)), 1 / span, 0)
    result = part.add_to(net, coded)
    if part.scale == 1:
        # Only the level over a wide area is restored, since a denoiser is meant to change single pixels.
        window = Pool("mean", (_LEVEL_WINDOW,) * 2, counts_padding=False)
        result = net.apply("add", result, net.add(window, net.apply("sub", coded, result)))
    result = net.affine(net.apply("exp", net.affine(net.clip(result, 0, _HEADROOM), span, 0)), knee, -knee)
    result = net.apply("relu", result)
    if part.scale == 1:
        return result
    result = net.affine(result, 1, knee * _DIMMEST)
    # The smooth step does most of the work, and the other makes each source pixel's light exact.
    for mode, wanted in (("bilinear", net.affine(source, 1, knee * _DIMMEST)), ("nearest", source)):
        ratio = net.apply("div", wanted, _of_blocks(net, "mean", result, part.scale))
        if mode == "bilinear":
            gain = net.apply("exp", net.add(Resize(part.scale, mode), net.apply("log", ratio)))
        else:
            gain = net.add(Resize(part.scale, mode), ratio)
        result = net.apply("mul", result, gain)
    return _without_ringing(net, source, result, part.scale, knee * _DIMMEST)


def _of_blocks(net: GraphBuilder, function: str, result: str, scale: int) -> str:
    """Return one value for the pixels that stand for each of the source's."""
    return net.add(Pool(function, (scale, scale), stride=(scale, scale), padding=(0, 0, 0, 0)), result)


def _without_ringing(net: GraphBuilder, source: str, result: str, scale: int, tiny: float) -> str:
    """Weaken each block's detail until it stays near the range of its neighbours. Its mean stays."""
    around = Pool("max", (3, 3))
    highest = net.add(around, source)
    lowest = net.affine(net.add(around, net.affine(source, -1, 0)), -1, 0)
    margin = net.affine(net.apply("sub", highest, lowest), _OVERSHOOT, 0)
    top = net.apply("add", highest, margin)
    bottom = net.apply("max", net.apply("sub", lowest, margin), net.affine(lowest, _DEEPEST, 0))
    base = net.add(Resize(scale), source)
    detail = net.apply("sub", result, base)
    shares = []
    for sign, room in ((1, net.apply("sub", top, source)), (-1, net.apply("sub", source, bottom))):
        furthest = _of_blocks(net, "max", net.affine(detail, sign, 0), scale)
        shares.append(net.apply("div", room, net.apply("max", net.clip(furthest, tiny, None), room)))
    kept = net.apply("mul", detail, net.add(Resize(scale), net.apply("min", *shares)))
    return net.apply("relu", net.apply("add", base, kept))
