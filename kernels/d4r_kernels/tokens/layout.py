"""Where a token kernel's matrices and constants lie in their buffers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from numpy.typing import NDArray

from d4r_kernels.tensors import GROUP
from d4r_kernels.tokens.products import Weights
from d4r_kernels.tokens.tile_math import Side, TileMath


class Matrix(NamedTuple):
    """A left operand is packed from its transpose, so that either side's is [input][output]."""

    name: str
    inputs: int
    outputs: int
    has_bias: bool = True
    side: Side = "right"


def cell_order(side: int) -> list[int]:
    """Tokens are kept 2×2 by 2×2, so that four lines side by side are one merged or expanded token."""
    corners = [y * side + x for y in range(0, side, 2) for x in range(0, side, 2)]
    return [corner + step for corner in corners for step in (0, 1, side, side + 1)]


class Layout(ABC):
    @abstractmethod
    def matrices(self) -> Iterator[Matrix]: ...

    @abstractmethod
    def _other_constants(self) -> dict[str, int]:
        """The number of floats in each constant that is no product's bias."""

    @property
    def weights(self) -> dict[str, Weights]:
        matrices = list(self.matrices())
        starts = accumulate((each.inputs * each.outputs // GROUP for each in matrices), initial=0)
        return {
            each.name: Weights(start, each.outputs, each.inputs)
            for each, start in zip(matrices, starts, strict=False)
        }

    @property
    def constants(self) -> dict[str, int]:
        """The start of each constant, in vectors of four floats."""
        lengths = {f"{each.name}_bias": each.outputs for each in self.matrices() if each.has_bias}
        lengths |= self._other_constants()
        return dict(
            zip(lengths, accumulate((each // 4 for each in lengths.values()), initial=0), strict=False)
        )

    def _packed(self, math: TileMath, named: Mapping[str, NDArray[Any]]) -> dict[str, bytes]:
        tiles = (
            named[each.name].T.reshape(-1, math.span(each.side), each.inputs // math.k, math.k)
            for each in self.matrices()
        )
        return {
            "weights": b"".join(math.arrange(each).astype("<f2").tobytes() for each in tiles),
            "constants": b"".join(named[name].astype("<f4").tobytes() for name in self.constants),
        }
