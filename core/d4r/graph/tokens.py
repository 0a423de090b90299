"""Operations on FP8 tokens: window attention, and the products that change a grid's size.

A token is a row vector, so a matrix is [input][output]. Matrices hold FP8 values, and vectors f16 ones.
docs/temporal-network.md gives the maths.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from d4r.errors import InputError
from d4r.graph.checks import check_array, check_choice, check_count, check_shape
from d4r.graph.ops import Floats, Op
from d4r.graph.shapes import Grid, Shape

HEAD_WIDTH = 32
WINDOW_TOKENS = 16
_WIDTHS = (32, 64, 96, 128)


def check_exact(name: str, array: Any, form: str, *shape: int) -> None:
    import ml_dtypes

    element = ml_dtypes.float8_e4m3fn if form == "FP8" else np.float16
    check_shape(name, array, *shape)
    with np.errstate(all="ignore"):
        if (array.astype(element).astype(np.float32) != array).any():
            raise InputError(f"its {name} holds values that {form} cannot")


def check_product(form: str, name: str, weight: Any, bias: Any, inputs: int, outputs: int) -> None:
    check_exact(name, weight, form, inputs, outputs)
    check_exact(f"{name} bias", bias, "f16", outputs)


_check_product = partial(check_product, "FP8")


def check_optional_products(op: Op, *names: str) -> None:
    for name in names:
        if (getattr(op, name) is None) != (getattr(op, f"{name}_bias") is None):
            raise InputError(f"its {name} and {name}_bias go together")


def _columns(name: str, weight: Any) -> int:
    check_array(name, weight, 2)
    return int(weight.shape[1])


def _grid_of(source: Shape, border: int = 0) -> Grid:
    """Return the grid of tokens without their border."""
    length = source.grid.across
    if not source.is_temporal or source.storage != "fp8" or length.offset != 2 * border * bool(length.ratio):
        raise InputError(f"it takes FP8 tokens with a border of {border}")
    if length.of_output or not Fraction(1, 16) <= length.ratio <= 1:
        raise InputError("its tokens must lie on the render grid, or one up to 16 times coarser")
    check_choice("token width", source.channels, _WIDTHS)
    return Grid.square(length + -2 * border)


def _tokens(channels: int, grid: Grid, factor: Fraction = Fraction(1)) -> Shape:
    return Shape.temporal(
        channels, Grid.square(replace(grid.across, ratio=grid.across.ratio * factor)), "fp8"
    )


def _merged(weight: Any, bias: Any, channels: int, grid: Grid) -> Shape:
    width = _columns("merge", weight)
    check_choice("merged width", width, _WIDTHS)
    _check_product("merge", weight, bias, 4 * channels, width)
    return _tokens(width, grid, Fraction(1, 2))


@dataclass(frozen=True, eq=False)
class TokenMerge(Op):
    """Each 2×2 tokens, side by side in reading order, become one. Results are clamped to ±2π."""

    kind = "token_merge"
    weight: Floats
    bias: Floats

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        return {"": _merged(self.weight, self.bias, inputs[0].channels, _grid_of(inputs[0]))}


@dataclass(frozen=True, eq=False)
class TokenExpand(Op):
    """Each token becomes 2×2, which take a quarter of the columns each, in reading order."""

    kind = "token_expand"
    weight: Floats
    bias: Floats

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        channels = _columns("weight", self.weight) // 4
        check_count("channels", channels, max(_WIDTHS))
        _check_product("weight", self.weight, self.bias, inputs[0].channels, 4 * channels)
        return {"": _tokens(channels, _grid_of(inputs[0]), Fraction(2))}


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowLayer(Op):
    """Attention and an MLP over windows of 4×4 tokens, with C channels and n heads.

    With `expand` it is a decoder, and takes coarse tokens and then a skip. With `embed` it takes features
    with a border of 2. With `merge` it has a second result, `merged`.
    """

    kind = "window_layer"
    shift_x: int
    """0 or 2, on even frames; odd frames take the other."""
    shift_y: int
    attention_gain: Floats
    query: Floats
    """[C][32 n]: the heads side by side. Queries serve as keys too."""
    value: Floats
    score_bias: Floats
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
    expand: Floats | None = None
    expand_bias: Floats | None = None
    embed: Floats | None = None
    """[2][C][C]: two products, with a rectifier between them."""
    embed_bias: Floats | None = None
    """[2][C]."""
    merge: Floats | None = None
    merge_bias: Floats | None = None
    storage: str = "fp8"
    """Of its first result: `fp8`, or `f16`, which leaves out the last rounding."""

    @property
    def arity(self) -> int:
        return 1 if self.expand is None else 2

    @property
    def channels(self) -> int:
        return len(self.query)

    @property
    def heads(self) -> int:
        return len(self.score_bias)

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        channels, grid = inputs[-1].channels, _grid_of(inputs[-1], 0 if self.embed is None else 2)
        self._check_block(channels)
        check_optional_products(self, "expand", "embed", "merge")
        if self.expand is not None:
            if self.embed is not None or _tokens(channels, _grid_of(inputs[0]), Fraction(2)) != inputs[1]:
                raise InputError("a decoder takes tokens, and a skip on a grid twice as fine")
            _check_product("expand", self.expand, self.expand_bias, inputs[0].channels, 4 * channels)
        if self.embed is not None:
            check_exact("embed", self.embed, "FP8", 2, channels, channels)
            check_exact("embed_bias", self.embed_bias, "f16", 2, channels)
        check_choice("storage", self.storage, ("fp8", "f16") if self.merge is None else ("fp8",))
        results = {"": replace(_tokens(channels, grid), storage="f16" if self.storage == "f16" else "fp8")}
        if self.merge is not None:
            results["merged"] = _merged(self.merge, self.merge_bias, channels, grid)
        return results

    def _check_block(self, channels: int) -> None:
        for name in ("shift_x", "shift_y"):
            check_choice(name, getattr(self, name), (0, 2))
        check_array("score_bias", self.score_bias, 3)
        check_count("heads", self.heads, 4)
        check_exact("score_bias", self.score_bias, "f16", self.heads, WINDOW_TOKENS, WINDOW_TOKENS)
        for name in ("query", "value"):
            check_exact(name, getattr(self, name), "FP8", channels, HEAD_WIDTH * self.heads)
        for name in ("attention_gain", "mlp_gain"):
            check_exact(name, getattr(self, name), "f16", channels)
        _check_product("projection", self.projection, self.projection_bias, HEAD_WIDTH * self.heads, channels)
        _check_product("hidden", self.hidden, self.hidden_bias, channels, 4 * channels)
        _check_product("output", self.output, self.output_bias, 4 * channels, channels)
