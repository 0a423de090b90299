"""What a token kernel computes, and where its weights lie."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.index import round_up
from d4r_kernels.rounding import LARGEST_FP8
from d4r_kernels.tensors import GROUP, Features
from d4r_kernels.tokens.layout import Layout, Matrix, cell_order
from d4r_kernels.tokens.tile_math import TileMath

_ROUNDINGS = 1.125
"""Rounding to FP8 adds at most a sixteenth to a value, and the steps in f16 far less."""
HEAD = 32
WINDOW = 16
FINDING_VECTORS = 16


def stays_within_fp8(arrays: Mapping[str, NDArray[Any]]) -> bool:
    """Tell whether a layer's norms, queries, attended values and hidden channels fit FP8 for any tokens.

    A norm's result is its gains times a vector no longer than 1, which bounds its product with a column.
    Attention takes means of the values, and the activation enlarges nothing.
    """
    reaches = []
    for name, gain in (("query", "attention_gain"), ("value", "attention_gain"), ("hidden", "mlp_gain")):
        gains, matrix = np.abs(arrays[gain]), np.abs(arrays[name])
        # The second term is for values that round to FP8's subnormal numbers.
        products = np.linalg.norm(gains[:, None] * matrix, axis=0) + matrix.sum(axis=0) * 2.0**-10
        reaches += [gains.max(), (products + np.abs(arrays.get(f"{name}_bias", 0))).max()]
    return bool(max(reaches) * _ROUNDINGS <= LARGEST_FP8)


@dataclass(frozen=True, kw_only=True)
class TokenLayer(Layout):
    """Gather windows; expand or embed; attention and the MLP; store; merge. Any step may be absent."""

    channels: int
    heads: int = 0
    """Zero means no attention and no MLP."""
    source: Features | None = None
    """The tokens, or a decoder's skip."""
    coarse: Features | None = None
    embeds: bool = False
    """The source then has a border of 2."""
    result: Features | None = None
    rounds_result: bool = True
    merged: Features | None = None
    is_bounded: bool = False
    """If this is set, nothing between a norm and the residual needs a clamp; see `stays_within_fp8`."""

    @property
    def width(self) -> int:
        return round_up(self.channels, HEAD)

    @property
    def changes_grid(self) -> bool:
        return self.coarse is not None or self.merged is not None

    def matrices(self) -> Iterator[Matrix]:
        width, attended = self.width, HEAD * self.heads
        if self.coarse:
            yield Matrix("expand", self.coarse.channels, 4 * width)
        if self.embeds:
            yield from (Matrix("embed", width, width), Matrix("embedded", width, width))
        if self.heads:
            yield Matrix("query", width, attended, has_bias=False)
            yield Matrix("value", width, attended, has_bias=False, side="left")
            yield Matrix("score_bias", WINDOW, self.heads * WINDOW, has_bias=False, side="left")
            yield Matrix("identity", WINDOW, WINDOW, has_bias=False)
            yield Matrix("ones", WINDOW, WINDOW, has_bias=False)
            yield Matrix("projection", attended, width)
            yield from (Matrix("hidden", width, 4 * width), Matrix("output", 4 * width, width))
        if self.merged:
            yield Matrix("merge", 4 * width, self.merged.channels)

    def _other_constants(self) -> dict[str, int]:
        return {"shift": 4}

    @property
    def gains(self) -> dict[str, int]:
        """The start of each norm's gains among the weights, after the matrices."""
        end = sum(each.inputs * each.outputs // GROUP for each in self.matrices())
        return {"attention_gain": end, "mlp_gain": end + self.width // GROUP} if self.heads else {}

    @property
    def finding(self) -> int:
        """The start of the last weights, which are zeros until a preparation notes there what it found."""
        return round_up(self.gains["mlp_gain"] + self.width // GROUP, FINDING_VECTORS)

    @property
    def flops(self) -> int:
        """The arithmetic for each token. A merge or an expansion serves four."""
        shares = {"expand": 1, "merge": 1, "ones": 0, "score_bias": 0, "identity": 0}
        products = sum(each.inputs * each.outputs * shares.get(each.name, 4) // 4 for each in self.matrices())
        return 2 * (products + 2 * self.heads * HEAD * WINDOW)

    def pack(
        self, math: TileMath, arrays: Mapping[str, NDArray[Any]], shift: tuple[int, int]
    ) -> dict[str, bytes]:
        """The buffers' contents, from arrays that are named and shaped as in the graph's window layer."""
        named = {**arrays, "ones": np.ones((WINDOW, WINDOW)), "shift": np.array([*shift, 0, 0])}
        for suffix in ("", "_bias"):
            if self.embeds:
                named[f"embed{suffix}"], named[f"embedded{suffix}"] = arrays[f"embed{suffix}"]
            if self.coarse:
                quarters = arrays[f"expand{suffix}"].reshape(-1, 4, self.channels)
                padded = np.pad(quarters, ((0, 0), (0, 0), (0, self.width - self.channels)))
                named[f"expand{suffix}"] = padded.reshape(len(padded), -1)
        if self.heads:
            biases = arrays["score_bias"][:, cell_order(4)][:, :, cell_order(4)]
            named |= {"score_bias": biases.reshape(-1, WINDOW).T, "identity": np.eye(WINDOW)}
        packed = self._packed(math, named)
        packed["weights"] += b"".join(arrays[name].astype("<f2").tobytes() for name in self.gains)
        if self.heads:
            packed["weights"] = packed["weights"].ljust(16 * (self.finding + FINDING_VECTORS), b"\0")
        return packed
