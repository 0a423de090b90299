"""What the kernel for windows of 8×8 tokens computes, and where its weights lie."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r_kernels.index import round_up
from d4r_kernels.tensors import Features
from d4r_kernels.tokens.layer import HEAD
from d4r_kernels.tokens.layout import Layout, Matrix, cell_order
from d4r_kernels.tokens.tile_math import TileMath

SIDE = 8
TOKENS = SIDE**2
SPILL_MARGIN = 2 * (SIDE - 1)
"""A grid with so many more tokens each way has room for all the windows that are launched."""
_ONES = 16


@dataclass(frozen=True, kw_only=True)
class WideTokenLayer(Layout):
    """Gather a window; embed or expand; attention and the MLP; store it or its head; merge."""

    channels: int
    heads: int
    is_scored: bool
    source: Features
    """The tokens, their features if they are to be embedded, or a decoder's skip."""
    coarse: Features | None = None
    result: Features
    """If it has other channels than the tokens, it is their head's."""
    merged: Features | None = None
    spilled: Features | None = None
    """Where workgroup memory is too small for a window's tokens, they lie in this, window after window."""

    @property
    def embeds(self) -> bool:
        return self.source.channels != self.channels

    @property
    def head_columns(self) -> int:
        return round_up(self.result.channels, 16) * (self.result.channels != self.channels)

    @property
    def projects_first(self) -> bool:
        """Fixed attention is linear. So where that is no more work, its values are projected in advance."""
        return not self.is_scored and self.channels == HEAD

    def matrices(self) -> Iterator[Matrix]:
        width, attended = self.channels, HEAD * self.heads
        if self.embeds:
            yield Matrix("embed", self.source.channels, width)
        if self.coarse:
            yield Matrix("expand", self.coarse.channels, 4 * width)
        if self.is_scored:
            yield from (Matrix(name, width, attended, has_bias=False) for name in ("query", "key"))
            yield Matrix("ones", TOKENS, _ONES, has_bias=False)
        else:
            yield Matrix("table", TOKENS, self.heads * TOKENS, has_bias=False, side="left")
        yield Matrix("value", width, attended, has_bias=False, side="left")
        if not self.projects_first:
            yield Matrix("projection", attended, width, has_bias=False)
        yield from (Matrix("hidden", width, 4 * width), Matrix("output", 4 * width, width))
        if self.merged:
            yield Matrix("merge", 4 * width, self.merged.channels)
        if self.head_columns:
            yield Matrix("head", width, self.head_columns)

    def _other_constants(self) -> dict[str, int]:
        return {
            "projection_bias": self.channels,
            "shifts": 4 * 8,
            "scores": self.heads * TOKENS**2 * self.is_scored,
        }

    @property
    def flops(self) -> int:
        """The arithmetic for each token. A merge or an expansion serves four."""
        shares = {"expand": 1, "merge": 1, "ones": 0, "table": 0}
        products = sum(each.inputs * each.outputs * shares.get(each.name, 4) // 4 for each in self.matrices())
        return 2 * (products + (1 + self.is_scored) * self.heads * HEAD * TOKENS)

    def pack(
        self,
        math: TileMath,
        arrays: Mapping[str, NDArray[Any]],
        shifts: Sequence[int],
        *,
        applies_gains: bool,
    ) -> dict[str, bytes]:
        """The buffers' contents, from arrays that are named and shaped as in the graph's wide layer."""
        named, order = dict(arrays), cell_order(SIDE)
        gains = dict.fromkeys(("query", "key", "value"), "attention_gain") | {"hidden": "mlp_gain"}
        for name in gains if applies_gains else ():
            named[name] = arrays[name] * arrays[gains[name]][:, None]
        if self.projects_first:
            values, projections = (
                named["value"].reshape(HEAD, -1, HEAD),
                arrays["projection"].reshape(-1, HEAD, HEAD),
            )
            named["value"] = np.einsum("chv,hvo->cho", values, projections).reshape(HEAD, -1)
        table = arrays["table"][:, order][:, :, order].reshape(-1, TOKENS)
        named |= {
            "table": table.T,
            "scores": table[: len(table) * self.is_scored],
            "ones": np.ones((TOKENS, _ONES)),
        }
        named["shifts"] = np.pad(np.reshape(shifts, (-1, 2)), ((0, 0), (0, 2)))
        return self._packed(math, named)
