"""The suite's cases for norms, attention and sampling, and for prologues."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from d4r.graph import (
    Canvas,
    Condense,
    Coordinates,
    GlobalAttention,
    Interleave,
    Length,
    Setting,
    Warp,
    WindowAttention,
)
from d4r.graph.attention import CONDENSED_SIDE
from d4r.model import Model
from d4r.networks.heads import attend_across
from d4r.testing.graphs import Sketch, alone, between_convolutions


def _windows(heads: int, width: int, window: tuple[int, int], **settings: Any) -> Model:
    """The biases are so large that a softmax without its largest would overflow."""
    op = WindowAttention(window=window, bias=np.zeros(0, np.float32), **settings)
    bias = np.random.default_rng(0).normal(20, 2, (heads, math.prod(window), math.prod(op.key_window)))

    def attend(net: Sketch, x: str) -> str:
        if op.key_step == 1:
            inputs = net.split(net.conv(x, 3 * heads * width, 1, 1), 3)
        else:
            pairs = net.conv(x, 2 * heads * width, 2, 2, stride=(2, 2), padding=(0, 0, 0, 0))
            inputs = [net.conv(x, heads * width, 1, 1), *net.split(pairs, 2)]
        return net.apply("prelu", net.add(replace(op, bias=bias.astype(np.float32)), *inputs))

    return between_convolutions(8, attend)


def _on_a_grid(net: Sketch, x: str) -> str:
    dealt = net.normalise(net.add(Interleave("x", 4), net.add(Interleave("y", 4), x)), 1e-5, "channels")
    op = WindowAttention(window=(4, 4), bias=np.zeros((1, 16, 16), np.float32))
    attended = net.add(Interleave("x", 4, undoes=True), net.add(op, *net.split(net.conv(dealt, 48, 1, 1), 3)))
    return net.apply("add", net.add(Interleave("y", 4, undoes=True), net.conv(attended, 8, 1, 1)), x)


def _everywhere(net: Sketch, x: str) -> str:
    random = np.random.default_rng(0)
    weight, bias = (random.normal(0, 0.3, shape).astype(np.float32) for shape in ((8, 4, 4), 8))
    small = net.add(Condense(weight, bias), x)
    keys, values = (
        net.add(Canvas((Length.fixed(CONDENSED_SIDE),) * 2), net.conv(small, each, 1, 1)) for each in (32, 64)
    )
    return net.add(GlobalAttention(2, 1), net.conv(x, 32, 1, 1), keys, values)


def _across_channels(width: int, used: int, **regions: int) -> Model:
    def attend(net: Sketch, x: str) -> str:
        inputs = net.split(net.conv(x, 6 * width, 1, 1), 3)
        return attend_across(net, inputs, np.array([3, -1], np.float32), used, **regions)

    return between_convolutions(8, attend)


def _wide_norm(net: Sketch, x: str) -> str:
    return net.apply("mul", net.normalise(net.concat(net.conv(x, 172, 1, 1), x), 1e-5, "channels"))


def _mlp(net: Sketch, x: str) -> str:
    """The first layer takes a norm as it reads, and the second two filters and their product."""
    normal = net.apply("add", net.apply("mul", net.normalise(x, 1e-5, "channels")))
    both = net.convolve(normal, net.layer(normal, 74, 1, 1))
    gate, kept = (net.conv(each, 37, groups=37) for each in net.split(both, 2))
    return net.apply("add", net.conv(net.apply("mul", net.apply("gelu", gate), kept), 20, 1, 1), x)


def _large_kernel(net: Sketch, x: str) -> str:
    x = net.concat(net.conv(net.pick(x, range(8)), 8, 17, 17), net.pick(x, range(8, 24)))
    return net.apply("mul", x, net.apply("sigmoid", net.conv(x, 24)))


def _offsets(net: Sketch, x: str) -> str:
    offsets = net.shuffle(net.affine(net.conv(x, 18, 1, 1), 4, 0), 3)
    return net.add(Warp(reach=2), net.conv(x, 11), offsets)


def _places(net: Sketch, x: str) -> str:
    places, sizes = net.split(net.add(Coordinates(), x), 2)
    spread = net.affine(net.apply("div", places, sizes), 3.1, -1.5)
    near = net.apply("add", spread, net.affine(net.pick(x, [0, 1]), 0.1, 0))
    return net.concat(
        net.add(Warp("pixels", mode="nearest", border="constant"), x, net.affine(places, 1.25, -1.1)),
        net.add(Warp("edges", border="constant"), x, near),
        net.add(Warp("centres", border="mirror"), x, near),
        net.add(Warp("edges", mode="bicubic", border="mirror"), x, near),
    )


def _setting(net: Sketch, x: str) -> str:
    return net.conv(net.concat(x, net.affine(net.add(Setting("level", 7), x), 0.1, 0)), 3)


TRANSFORMER_CASES: dict[str, Callable[[], Model]] = {
    "wide-norm": lambda: between_convolutions(8, _wide_norm),
    "mlp": lambda: between_convolutions(20, _mlp),
    "large-kernel": lambda: between_convolutions(24, _large_kernel),
    "windows-shifted": partial(_windows, 2, 16, (7, 7), shift=(3, 3)),
    "windows-oblong": partial(_windows, 3, 32, (8, 32), shift=(4, 16), multiple=32),
    "windows-overlapping": partial(_windows, 1, 48, (8, 8), margin=2),
    "windows-of-blocks": partial(_windows, 2, 16, (6, 10), shift=(3, 4), key_step=2),
    "windows-on-a-grid": lambda: between_convolutions(8, _on_a_grid),
    "keys-everywhere": lambda: between_convolutions(8, _everywhere),
    "channels-everywhere": partial(_across_channels, 32, 30),
    "channels-in-windows": partial(_across_channels, 16, 16, window=6),
    "channels-on-a-grid": partial(_across_channels, 16, 5, period=3),
    "offsets": lambda: between_convolutions(8, _offsets),
    "places": lambda: alone(2, _places),
    "setting": lambda: alone(3, _setting),
}
