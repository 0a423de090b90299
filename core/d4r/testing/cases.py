"""Every operation on awkward shapes, alone and fused. To add a case, add a line."""

from collections.abc import Callable
from functools import partial
from typing import Any

from d4r.graph import Concat, Pool
from d4r.graph.geometry import BORDERS
from d4r.graph.ops import FUNCTION_ARITY
from d4r.model import Model
from d4r.testing.graphs import Sketch, alone, between_convolutions, compact
from d4r.testing.transformer_cases import TRANSFORMER_CASES


def _layer(inputs: int, outputs: int, height: int, width: int) -> Model:
    return between_convolutions(inputs, lambda net, x: net.conv(x, outputs, height, width))


def _functions(net: Sketch, x: str, *, fused: bool) -> str:
    """Apply every function, several to a kernel: each costs as long to compile as they do together."""
    total = x
    names = list(FUNCTION_ARITY)
    for first in range(0, len(names), 5):
        y = net.conv(x, net.channels(x), 1, 1) if fused else net.apply("sub", x)
        for name in names[first : first + 5]:
            if name in ("pow", "reciprocal", "sqrt", "log"):
                y = net.apply("add", net.apply("abs", y), constant=0.75)
            y = net.apply(name, y, constant=-1.3 if name == "div" else None)
        total = net.apply("sub", y, total)
    return total


def _resize(factor: int, mode: str) -> Model:
    return alone(3, lambda net, x: net.resize(x, factor, mode))


def _gate(net: Sketch, x: str) -> str:
    inner = net.conv(x, 12)
    return net.apply("mul", net.apply("add", inner, x), net.apply("sub", net.apply("sigmoid", inner)))


def _three_tiles(net: Sketch, x: str) -> str:
    """Such layers take tiles of half the width, where a card has them."""
    inner = net.apply("silu", net.conv(net.apply("prelu", net.conv(x, 48)), 43))
    return net.apply("add", net.conv(inner, 48), x)


def _many_branches(net: Sketch, x: str) -> str:
    """This network has more stored operands than a kernel has bindings."""
    total = net.conv(x, 5, 1, 1)
    for step in range(7):
        total = net.apply("sub" if step % 2 else "add", total, net.apply("mul", net.conv(x, 5, 1, 1)))
    return total


def _concatenations(net: Sketch, x: str) -> str:
    """Concatenate at a multiple of eight channels and between them, with operations on both sides."""
    wide = net.add(Concat(4), net.conv(x, 8, 1, 1), net.apply("prelu", x), x, net.conv(x, 10, 1, 1))
    return net.add(Concat(2), net.conv(net.apply("mul", wide), 2, 1, 1), x)


def _routes(net: Sketch, x: str) -> str:
    """Slices and shuffles of channels: read by a convolution, and by other operations."""
    low, high = net.pick(x, range(3, 12)), net.pick(x, range(11, 20))
    gated = net.apply("mul", low, net.pick(high, range(8, -1, -1)))
    return net.conv(net.concat(net.pick(x, range(16, 20)), gated, net.input, net.pick(x, [9, 9, 8])), 7)


def _dense_block(net: Sketch, x: str) -> str:
    """This network joins more tensors than WebGPU can bind."""
    joined = x
    for _ in range(4):
        joined = net.concat(joined, net.conv(joined, 8, 1, 1))
    return net.apply("add", net.conv(joined, 16), x)


def _growing(net: Sketch, x: str) -> str:
    """With matrix units, this dense block's layers are paired."""
    joined = x
    for activation in ("prelu", "tanh", "relu", "prelu"):
        joined = net.concat(joined, net.apply(activation, net.conv(joined, 16, 1, 3)))
    return net.apply("add", net.conv(joined, 8, 1, 3), x)


def _separable(net: Sketch, x: str, channels: int) -> str:
    return net.conv(net.apply("add", net.conv(x, channels, 1, 1, bias=False)), channels, groups=channels)


def _distilling(net: Sketch, x: str) -> str:
    """With matrix units, these layers are chained, and some chains have several results."""
    distilled = []
    for _ in range(2):
        distilled.append(net.apply("prelu", net.conv(x, 7, 1, 1)))
        x = net.apply("gelu", net.apply("add", _separable(net, x, 20), x))
    return net.conv(net.concat(*distilled, _separable(net, x, 9)), 8, 1, 1)


def _spatial_gate(net: Sketch, x: str) -> str:
    """With matrix units, the narrow layer reads round the first one, which joins the gate's chain."""
    x = net.conv(x, 20, 1, 1)
    narrow = net.conv(x, 6, 1, 1)
    small = net.add(Pool("max", (3, 3), stride=(2, 2)), narrow)
    mixed = net.apply("add", net.like(small, x), net.conv(narrow, 6, 1, 1))
    return net.apply("mul", x, net.apply("sigmoid", net.conv(mixed, 20, 1, 1)))


def _repeating(net: Sketch, x: str) -> None:
    """Convolutions read through both enlargements."""
    x = net.conv(net.resize(net.conv(net.resize(x, 3), 16, border="reflect"), 2), 16)
    net.conv(x, 3, 1, 1)


def _windows(*layers: tuple[int, int, int, dict[str, Any]]) -> Model:
    """Convolutions in a row, whose result is brought back to the input's size."""

    def body(net: Sketch, x: str) -> None:
        for channels, height, width, settings in layers:
            x = net.conv(x, channels, height, width, **settings)
        net.like(x, net.input, "nearest")

    return between_convolutions(12, body)


def _u_net(net: Sketch, x: str) -> str:
    """This network loses a margin, and needs even sizes."""
    skip = net.conv(x, 8, padding=(0, 0, 0, 0))
    small = net.add(Pool("max", (2, 2), stride=(2, 2), padding=(0, 0, 0, 0)), skip)
    wide = net.convolve_transposed(small, net.layer(small, 6, 4, 4, stride=(2, 2), padding=(3, 3, 3, 3)))
    wide = net.concat(wide, net.pad(skip, (-2, -2, -2, -2)))
    return net.convolve_transposed(wide, net.layer(wide, 3, 3, 3, stride=(2, 2), padding=(1, 1, 0, 0)))


def _pools(net: Sketch, x: str) -> str:
    pooled = net.add(
        Pool("mean", (3, 2), stride=(2, 1), padding=(1, 0, 1, 1), counts_padding=True, rounds_up=True), x
    )
    pooled = net.add(
        Pool("max", (2, 5), stride=(1, 3), dilation=(2, 1), padding=(0, 2, 2, 1), rounds_up=True), pooled
    )
    return net.add(Pool("mean", (3, 3)), net.like(pooled, x))


def _attention(net: Sketch, x: str) -> str:
    """Attend by channel, by place and by row."""
    x = net.apply("mul", x, net.apply("sigmoid", net.conv(net.reduce(x, "mean", "y", "x"), 70, 1, 1)))
    x = net.apply("sub", x, net.reduce(x, "min", "channels"))
    return net.apply("sub", x, net.reduce(x, "max", "x"))


def _paddings(net: Sketch, x: str) -> str:
    for border in BORDERS:
        x = net.pad(net.pad(x, (3, 2, 1, 4), border, 0.25), (0, -5, -4, -1))
        x = net.apply("add", x, net.apply("mul", x, constant=-0.5))
    return x


def _resamplings(net: Sketch, x: str) -> str:
    x = net.scale(x, (1.5, 0.75), "bicubic", cubic=-0.75, border="edge")
    x = net.scale(x, (0.5, 3), "nearest", alignment="starts", rounding="up")
    x = net.scale(x, (2, 2), "bicubic", alignment="corners", border="skip")
    return net.like(x, net.input, "nearest", rounding="half_down")


# Input channels, output channels, kernel height and width.
_LAYERS = [
    (1, 1, 1, 1),
    (8, 8, 3, 3),
    (7, 9, 3, 3),
    (16, 40, 1, 1),
    (17, 33, 3, 3),
    (64, 64, 3, 3),
    (70, 150, 1, 3),
]
_LAYERS += [(5, 6, 5, 5), (9, 4, 7, 1), (12, 3, 15, 15)]

CASES: dict[str, Callable[[], Model]] = {
    **{"conv-{}to{}-{}x{}".format(*layer): partial(_layer, *layer) for layer in _LAYERS},
    "conv-without-bias": lambda: alone(2, lambda net, x: net.conv(x, 5, bias=False)),
    "conv-wide-pictures": lambda: alone(19, lambda net, x: net.conv(x, 35)),
    "conv-strides": lambda: _windows(
        (9, 3, 4, {"stride": (2, 3)}), (17, 3, 3, {"stride": (1, 2), "dilation": (1, 2)})
    ),
    "conv-dilations": lambda: _windows((9, 3, 2, {"dilation": (3, 2)}), (5, 3, 3, {"dilation": (40, 50)})),
    "conv-borders": lambda: _windows(*((12, 5, 3, {"border": border}) for border in BORDERS[1:])),
    "conv-groups": lambda: _windows((18, 3, 3, {"groups": 3}), (18, 3, 5, {"groups": 18, "stride": (2, 1)})),
    "conv-1x21": lambda: alone(3, lambda net, x: net.conv(x, 3, 1, 21, padding=(0, 7, 0, 13))),
    "depthwise-of-picture": lambda: alone(3, lambda net, x: net.conv(x, 3, groups=3, border="edge")),
    "functions": lambda: alone(3, partial(_functions, fused=False)),
    "functions-fused": lambda: between_convolutions(11, partial(_functions, fused=True)),
    "routes": lambda: between_convolutions(20, _routes),
    "dense-block": lambda: between_convolutions(16, _dense_block),
    "growing": lambda: between_convolutions(8, _growing),
    "distilling": lambda: between_convolutions(20, _distilling),
    "spatial-gate": lambda: between_convolutions(20, _spatial_gate),
    "repeating": lambda: alone(3, _repeating),
    "u-net": lambda: alone(3, _u_net),
    "pools": lambda: alone(3, _pools),
    "attention": lambda: between_convolutions(70, _attention),
    "channel-norm": lambda: between_convolutions(13, lambda net, x: net.normalise(x, 0.1, "channels")),
    **TRANSFORMER_CASES,
    "paddings": lambda: alone(2, _paddings),
    "resamplings": lambda: alone(1, _resamplings),
    "unshuffle": lambda: alone(2, lambda net, x: net.shuffle(net.conv(net.unshuffle(x, 3), 27), 3)),
    "residual": lambda: between_convolutions(20, lambda net, x: net.apply("add", net.conv(x, 20), x)),
    "residual-of-picture": lambda: alone(3, lambda net, x: net.conv(net.apply("sub", x, net.conv(x, 3)), 3)),
    "gate": lambda: between_convolutions(12, _gate),
    "three-tiles": lambda: between_convolutions(48, _three_tiles),
    "many-branches": lambda: alone(3, _many_branches),
    "concat": lambda: alone(3, _concatenations),
    "shuffle": lambda: alone(12, lambda net, x: net.shuffle(x, 2)),
    "shuffle-twice": lambda: alone(3, lambda net, x: net.shuffle(net.shuffle(net.conv(x, 16), 2), 2)),
    "shuffle-into-features": lambda: between_convolutions(
        8, lambda net, x: net.apply("prelu", net.shuffle(net.apply("prelu", net.conv(x, 40)), 2))
    ),
    "nearest-3": partial(_resize, 3, "nearest"),
    "nearest-of-features": lambda: between_convolutions(10, lambda net, x: net.resize(x, 2)),
    **{f"bicubic-{factor}": partial(_resize, factor, "bicubic") for factor in (3, 4)},
    "bicubic-of-features": lambda: between_convolutions(10, lambda net, x: net.resize(x, 2, "bicubic")),
    **{f"compact-x{scale}": partial(compact, scale=scale) for scale in (1, 2, 3, 4, 8)},
    "compact-grey": partial(compact, channels=1, scale=3),
}
