"""Window layers and the products that change a grid's size. docs/temporal-network.md gives the maths.

With `exact` the arithmetic is stepped: products and sums round to f16 as they go.
"""

import numpy as np

from d4r.graph import TokenExpand, TokenMerge, WindowLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH, WINDOW_TOKENS
from d4r.reference import bands
from d4r.reference.primitives import activation, attention_weight
from d4r.reference.rounding import Doubles, Reals, of_f16, round_f16, round_fp8

_STEP = 32
"""Stepped arithmetic adds this many products between two roundings."""
_MERGE_LIMIT = 6.28125
_NORM_FLOOR = 2.0**-13


def _product(rows: Reals, weight: Floats, start: Reals | None, exact: bool) -> Doubles:
    """Compute start + rows·weight, along the last axis. The last rounding is the caller's."""
    flat, matrix = rows.reshape(-1, len(weight)), weight.astype(np.float64)
    step = _STEP if exact else len(matrix)
    total: Doubles = np.zeros(1) if start is None else start.astype(np.float64, copy=False)
    for first in range(0, len(matrix), step):
        part = flat[:, first : first + step] @ matrix[first : first + step]
        total = part.reshape(*rows.shape[:-1], -1) + (round_f16(total) if exact else total)
    return total


def _fold(values: Doubles, *axes: int) -> Doubles:
    """Sum over each axis in turn, keeping it. Neighbours are added in pairs, and every sum is f16."""
    for axis in axes:
        terms = np.split(values, values.shape[axis], axis)
        while len(terms) > 1:
            pairs = [round_f16(a + b) for a, b in zip(terms[::2], terms[1::2], strict=False)]
            terms = pairs + terms[2 * len(pairs) :]
        (values,) = terms
    return values


def _normalise(tokens: Doubles, gain: Floats, exact: bool) -> Doubles:
    if exact:  # The last five axes are the channel's bits 4 to 0.
        by_bit = round_f16(tokens**2).reshape(-1, len(gain) // 32, 2, 2, 2, 2, 2)
        squares = _fold(by_bit, -2, 1, -5, -3, -4, -1).reshape(tokens.shape[:-1])
    else:
        squares = np.einsum("...c,...c->...", tokens, tokens)
    scale = round_f16(1 / np.sqrt(round_f16(squares + _NORM_FLOOR)))
    return round_fp8(tokens * round_f16(scale[..., None] * gain))


def attention_shares(scores: Reals, exact: bool = False) -> Doubles:
    """Compute the stand-in for a softmax over the last axis, the 16 keys."""
    weights = attention_weight(scores)
    if exact:  # The last four axes are the key's bits 3 to 0.
        total = _fold(weights.reshape(-1, 2, 2, 2, 2), -4, -2, -3, -1).reshape(*scores.shape[:-1], 1)
    else:
        total = round_f16(weights.sum(axis=-1, keepdims=True))
    return round_f16(weights * round_f16(1 / total))


@of_f16
def _activated(values: Doubles) -> Doubles:
    return round_fp8(activation(values))


def _block(op: WindowLayer, tokens: Doubles, exact: bool) -> Doubles:
    """Tokens are [window][token][channel], in and out. The last rounding is the caller's."""

    def by_head(values: Doubles) -> Doubles:
        return values.reshape(-1, WINDOW_TOKENS, op.heads, HEAD_WIDTH).swapaxes(1, 2)

    normal = _normalise(tokens, op.attention_gain, exact)
    queries = by_head(round_fp8(_product(normal, op.query, None, exact)))
    values = by_head(round_f16(_product(normal, op.value, None, exact)))
    # Without the copy, BLAS takes its routine for symmetric results, which is slower at this size.
    shares = attention_shares(queries @ queries.swapaxes(2, 3).copy() + op.score_bias, exact)
    attended = round_fp8((shares @ values).swapaxes(1, 2)).reshape(*tokens.shape[:2], -1)
    tokens = round_f16(_product(attended, op.projection, tokens + op.projection_bias, exact))
    hidden = _activated(_product(_normalise(tokens, op.mlp_gain, exact), op.hidden, op.hidden_bias, exact))
    return _product(hidden, op.output, tokens + op.output_bias, exact)


def _spread(rows: Doubles) -> Doubles:
    """[...][y][x][4 C] → [...][2 y][2 x][C]."""
    *outer, height, width, _ = rows.shape
    blocks = rows.reshape(*outer, height, width, 2, 2, -1).swapaxes(-4, -3)
    return blocks.reshape(*outer, 2 * height, 2 * width, -1)


def _block_input(
    op: WindowLayer, inputs: tuple[Floats, ...], x: bands.Indices, y: bands.Indices, exact: bool
) -> Doubles:
    """Gather [window][y][x][channel] tokens, at positions that may lie up to 2 outside the grid."""
    if op.embed is not None and op.embed_bias is not None:
        inner = _product(inputs[0][y + 2, x + 2], op.embed[0], op.embed_bias[0], exact)
        return round_f16(_product(round_fp8(inner.clip(min=0)), op.embed[1], op.embed_bias[1], exact))
    tokens = bands.reflected(inputs[-1], x, y)
    if op.expand is None:
        return tokens
    # Shifts are even, so a window is the expansion of 2×2 coarse tokens. These are reflected, not it.
    coarse = bands.reflected(inputs[0], x[:, :, ::2] // 2, y[:, ::2] // 2)
    return round_f16(_spread(round_fp8(_product(coarse, op.expand, op.expand_bias, exact))) + tokens)


def window_layer(op: WindowLayer, *inputs: Floats, frame_number: int, exact: bool) -> tuple[Floats, ...]:
    height, width = (length - (0 if op.embed is None else 4) for length in inputs[-1].shape[:2])
    shift_x = 2 - op.shift_x if frame_number % 2 else op.shift_x
    across, down = (width + shift_x + 3) // 4, (height + op.shift_y + 3) // 4
    covered = np.empty((4 * down, 4 * across, op.channels), np.float32)
    finish = round_fp8 if op.storage == "fp8" else round_f16
    for windows in bands.runs(across * down, WINDOW_TOKENS * 4 * op.channels):
        row, column = np.divmod(windows[:, None, None], across)
        x, y = 4 * column + np.arange(4), 4 * row + np.arange(4)[:, None]
        tokens = _block_input(op, inputs, x - shift_x, y - op.shift_y, exact)
        result = _block(op, tokens.reshape(len(windows), WINDOW_TOKENS, -1), exact)
        covered[y, x] = finish(result).reshape(tokens.shape)
    output = np.ascontiguousarray(covered[op.shift_y :, shift_x:][:height, :width])
    return (output,) if op.merge is None else (output, _merge(output, op.merge, op.merge_bias, exact))


def _merge(tokens: Floats, weight: Floats, bias: Floats | None, exact: bool) -> Floats:
    height, width = (length // 2 for length in tokens.shape[:2])
    blocks = tokens[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1).swapaxes(1, 2)

    def band(y: bands.Indices) -> Doubles:
        total = _product(blocks[y].reshape(len(y), width, -1), weight, bias, exact)
        return round_fp8(total.clip(-_MERGE_LIMIT, _MERGE_LIMIT))

    return bands.assemble(height, width * len(weight), lambda y: [band(y)])[0]


def token_merge(op: TokenMerge, tokens: Floats, *, exact: bool = True) -> Floats:
    return _merge(tokens, op.weight, op.bias, exact)


def token_expand(op: TokenExpand, tokens: Floats) -> Floats:
    def band(y: bands.Indices) -> Doubles:
        return _spread(round_fp8(_product(tokens[y], op.weight, op.bias, exact=True)))

    return bands.assemble(len(tokens), tokens.shape[1] * len(op.bias), lambda y: [band(y)])[0]
