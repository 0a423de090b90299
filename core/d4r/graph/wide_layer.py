"""Preset K's layer: attention over windows of 8×8 f16 tokens. docs/preset-k.md gives the maths.

A token is a row vector, so a matrix is [input][output]. Every array holds f16 values.
"""

from dataclasses import dataclass
from functools import partial

from d4r.errors import InputError
from d4r.graph.checks import check_array, check_choice, check_count, check_numbers
from d4r.graph.ops import Floats, Op
from d4r.graph.shapes import Grid, Shape
from d4r.graph.tokens import HEAD_WIDTH, check_exact, check_optional_products, check_product

WIDE_SIDE = 8
WIDE_TOKENS = WIDE_SIDE**2
SHIFT_CYCLE = 8
"""The shifts repeat after so many frames."""
HEAD_COLUMNS, HEAD_RESULTS = 48, 40
"""The last layer's head has so many columns, of which the first are its result."""
_WIDTHS = (32, 64, 96, 128, 160)


def _grid_of(source: Shape, *widths: int) -> Grid:
    if not source.is_temporal or source.storage != "f16" or source.grid.across.offset:
        raise InputError("it takes f16 tokens without a border")
    check_choice("token width", source.channels, widths)
    return source.grid


def _halved(grid: Grid) -> Grid:
    return Grid.square(grid.across // 2)


_check_product = partial(check_product, "f16")


@dataclass(frozen=True, eq=False, kw_only=True)
class WideLayer(Op):
    """Attention and an MLP, with C channels and n heads.

    With `embed` it takes 16 features. With `expand` it is a decoder, and takes coarse tokens and then a
    skip. With `merge` it has a second result, `merged`. With `head` its result is the head's.
    """

    kind = "wide_layer"
    shifts: tuple[int, ...]
    """These are x and y, from 0 to 7, for each frame of the cycle."""
    is_scored: bool
    """Otherwise the table itself gives the attention's weights, and `query` and `key` are unused."""
    is_folded: bool
    """If this is set, the gains are in the matrices already, and are not applied."""
    attention_gain: Floats
    query: Floats
    """[C][32 n]: the heads side by side, as in `key` and `value`."""
    key: Floats
    value: Floats
    table: Floats
    """[n][query][key]."""
    projection: Floats
    """[32 n][C]."""
    projection_bias: Floats
    mlp_gain: Floats
    hidden: Floats
    """[C][4 C]."""
    hidden_bias: Floats
    output: Floats
    """[4 C][C]."""
    output_bias: Floats
    embed: Floats | None = None
    embed_bias: Floats | None = None
    expand: Floats | None = None
    """[L][4 C]."""
    expand_bias: Floats | None = None
    merge: Floats | None = None
    """[4 C][N]."""
    merge_bias: Floats | None = None
    head: Floats | None = None
    """[C][48]."""
    head_bias: Floats | None = None

    @property
    def arity(self) -> int:
        return 1 if self.expand is None else 2

    @property
    def channels(self) -> int:
        return len(self.value)

    @property
    def heads(self) -> int:
        return len(self.table)

    def shift(self, frame_number: int) -> tuple[int, int]:
        at = 2 * (frame_number % SHIFT_CYCLE)
        return self.shifts[at], self.shifts[at + 1]

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        self._check_block()
        channels = self.channels
        grid = _grid_of(inputs[-1], channels if self.embed is None else 16)
        if self.embed is not None:
            _check_product("embed", self.embed, self.embed_bias, 16, channels)
        if self.expand is not None:
            if self.embed is not None or _grid_of(inputs[0], *_WIDTHS) != _halved(grid):
                raise InputError("a decoder takes tokens, and a skip on a grid twice as fine")
            _check_product("expand", self.expand, self.expand_bias, inputs[0].channels, 4 * channels)
        if self.head is not None:
            if self.merge is not None:
                raise InputError("it cannot have both a head and a merge")
            _check_product("head", self.head, self.head_bias, channels, HEAD_COLUMNS)
        results = {"": Shape.temporal(channels if self.head is None else HEAD_RESULTS, grid, "f16")}
        if self.merge is not None:
            check_array("merge", self.merge, 2)
            check_choice("merged width", width := self.merge.shape[1], _WIDTHS)
            _check_product("merge", self.merge, self.merge_bias, 4 * channels, width)
            results["merged"] = Shape.temporal(width, _halved(grid), "f16")
        return results

    def _check_block(self) -> None:
        check_optional_products(self, "embed", "expand", "merge", "head")
        check_numbers("shifts", self.shifts, 2 * SHIFT_CYCLE, 0, WIDE_SIDE - 1)
        if (self.merge is not None or self.expand is not None) and any(each % 2 for each in self.shifts):
            raise InputError("its shifts must be even, since it merges or expands tokens")
        for name in ("is_scored", "is_folded"):
            check_choice(name, getattr(self, name), (False, True))
        check_array("value", self.value, 2)
        check_array("table", self.table, 3)
        check_choice("token width", channels := self.channels, _WIDTHS)
        check_count("heads", self.heads, 8)
        check_exact("table", self.table, "f16", self.heads, WIDE_TOKENS, WIDE_TOKENS)
        for name in ("query", "key", "value"):
            check_exact(name, getattr(self, name), "f16", channels, HEAD_WIDTH * self.heads)
        for name in ("attention_gain", "mlp_gain"):
            check_exact(name, getattr(self, name), "f16", channels)
        _check_product("projection", self.projection, self.projection_bias, HEAD_WIDTH * self.heads, channels)
        _check_product("hidden", self.hidden, self.hidden_bias, channels, 4 * channels)
        _check_product("output", self.output, self.output_bias, 4 * channels, channels)
