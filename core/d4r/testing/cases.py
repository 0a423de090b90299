"""Every operation on awkward shapes, alone and fused. To add a case, add a line."""

from collections.abc import Callable
from functools import partial

from d4r.graph import Concat
from d4r.graph.ops import FUNCTION_ARITY
from d4r.model import Model
from d4r.testing.graphs import Sketch, alone, between_convolutions, compact


def _layer(inputs: int, outputs: int, height: int, width: int) -> Model:
    return between_convolutions(inputs, lambda net, x: net.conv(x, outputs, height, width))


def _fused_function(name: str) -> Model:
    return between_convolutions(8, lambda net, x: net.apply(name, net.conv(x, 11)))


def _lone_function(name: str) -> Model:
    return alone(3, lambda net, x: net.apply(name, net.apply("sub", x)))


def _resize(factor: int, mode: str) -> Model:
    return alone(3, lambda net, x: net.resize(x, factor, mode))


def _gate(net: Sketch, x: str) -> str:
    inner = net.conv(x, 12)
    return net.apply("mul", net.apply("add", inner, x), net.apply("sub", net.apply("sigmoid", inner)))


def _many_branches(net: Sketch, x: str) -> str:
    """More stored operands than a kernel has bindings."""
    total = net.conv(x, 5, 1, 1)
    for step in range(7):
        total = net.apply("sub" if step % 2 else "add", total, net.apply("mul", net.conv(x, 5, 1, 1)))
    return total


def _concatenations(net: Sketch, x: str) -> str:
    """At a multiple of eight channels and between them, with operations on both sides."""
    wide = net.add(Concat(4), net.conv(x, 8, 1, 1), net.apply("prelu", x), x, net.conv(x, 10, 1, 1))
    return net.add(Concat(2), net.conv(net.apply("mul", wide), 2, 1, 1), x)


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
    **{f"conv-{name}": partial(_fused_function, name) for name in FUNCTION_ARITY},
    **{name: partial(_lone_function, name) for name in FUNCTION_ARITY},
    "residual": lambda: between_convolutions(20, lambda net, x: net.apply("add", net.conv(x, 20), x)),
    "residual-of-picture": lambda: alone(3, lambda net, x: net.conv(net.apply("sub", x, net.conv(x, 3)), 3)),
    "gate": lambda: between_convolutions(12, _gate),
    "many-branches": lambda: alone(3, _many_branches),
    "concat": lambda: alone(3, _concatenations),
    "shuffle": lambda: alone(12, lambda net, x: net.shuffle(x, 2)),
    "shuffle-twice": lambda: alone(3, lambda net, x: net.shuffle(net.shuffle(net.conv(x, 16), 2), 2)),
    "shuffle-into-features": lambda: between_convolutions(
        8, lambda net, x: net.apply("prelu", net.shuffle(net.apply("prelu", net.conv(x, 40)), 2))
    ),
    "nearest-3": partial(_resize, 3, "nearest"),
    "nearest-of-features": lambda: between_convolutions(10, lambda net, x: net.resize(x, 2)),
    **{f"bicubic-{factor}": partial(_resize, factor, "bicubic") for factor in (1, 2, 3, 4)},
    "bicubic-of-features": lambda: between_convolutions(10, lambda net, x: net.resize(x, 2, "bicubic")),
    **{f"compact-x{scale}": partial(compact, scale=scale) for scale in (1, 2, 3, 4, 8)},
    "compact-grey": partial(compact, channels=1, scale=3),
}
