"""What a token kernel computes, and where its weights lie."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.index import round_up
from d4r_kernels.tensors import GROUP, Features
from d4r_kernels.tokens.products import Weights
from d4r_kernels.tokens.tile_math import Side, TileMath

HEAD = 32
WINDOW = 16

_TOKEN_ORDER = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]
"""A window's tokens are kept 2×2 by 2×2, so that four lines side by side are one merged or expanded token."""


def side_of(matrix: str) -> Side:
    """Values are computed transposed."""
    return "left" if matrix == "value" else "right"


@dataclass(frozen=True, kw_only=True)
class TokenLayer:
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

    @property
    def width(self) -> int:
        return round_up(self.channels, HEAD)

    def _matrices(self) -> Iterator[tuple[str, int, int]]:
        """Yield each matrix's name, inputs and outputs."""
        width, attended = self.width, HEAD * self.heads
        if self.coarse:
            yield "expand", self.coarse.channels, 4 * width
        if self.embeds:
            yield from (("embed", width, width), ("embedded", width, width))
        if self.heads:
            yield from (("query", width, attended), ("value", width, attended), ("ones", WINDOW, WINDOW))
            yield from (
                ("projection", attended, width),
                ("hidden", width, 4 * width),
                ("output", 4 * width, width),
            )
        if self.merged:
            yield "merge", 4 * width, self.merged.channels

    @property
    def weights(self) -> dict[str, Weights]:
        matrices = list(self._matrices())
        starts = accumulate((inputs * outputs // GROUP for _, inputs, outputs in matrices), initial=0)
        return {
            name: Weights(start, outputs, inputs)
            for (name, inputs, outputs), start in zip(matrices, starts, strict=False)
        }

    @property
    def gains(self) -> dict[str, int]:
        """The start of each norm's gains among the weights, after the matrices."""
        end = sum(inputs * outputs // GROUP for _, inputs, outputs in self._matrices())
        return {"attention_gain": end, "mlp_gain": end + self.width // GROUP} if self.heads else {}

    @property
    def constants(self) -> dict[str, int]:
        """The start of each constant, in vectors of four floats."""
        lengths = {"shift": 4}
        lengths |= {
            f"{name}_bias": size
            for name, _, size in self._matrices()
            if name not in ("query", "value", "ones")
        }
        if self.heads:
            lengths["score_bias"] = self.heads * WINDOW**2
        return dict(
            zip(lengths, accumulate((each // 4 for each in lengths.values()), initial=0), strict=False)
        )

    @property
    def flops(self) -> int:
        """The arithmetic for each token. A merge or an expansion serves four."""
        shares = {"expand": 1, "merge": 1, "ones": 0}
        products = sum(
            inputs * outputs * shares.get(name, 4) // 4 for name, inputs, outputs in self._matrices()
        )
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
            named["score_bias"] = arrays["score_bias"][:, _TOKEN_ORDER][:, :, _TOKEN_ORDER]
        matrices = []
        for name, inputs, _ in self._matrices():
            span = math.span(side_of(name))
            matrices.append(math.arrange(named[name].T.reshape(-1, span, inputs // math.k, math.k)))
        return {
            "weights": b"".join(
                each.astype("<f2").tobytes() for each in (*matrices, *map(arrays.__getitem__, self.gains))
            ),
            "constants": b"".join(named[name].astype("<f4").tobytes() for name in self.constants),
        }
