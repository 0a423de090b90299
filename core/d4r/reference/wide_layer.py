"""Preset K's layer. docs/preset-k.md gives the maths.

With `exact` the arithmetic is stepped: a product's sum is rounded to f16 after every 16 terms.
"""

import numpy as np

from d4r.graph import WideLayer
from d4r.graph.ops import Floats
from d4r.graph.tokens import HEAD_WIDTH
from d4r.graph.wide_layer import HEAD_RESULTS, WIDE_SIDE, WIDE_TOKENS
from d4r.reference import bands
from d4r.reference.primitives import activation, wide_attention_weight
from d4r.reference.rounding import Doubles, Reals, round_f16

_STEP = 16


def _product(left: Reals, right: Reals, start: Reals | None, exact: bool) -> Doubles:
    """Compute start + left·right over the last two axes, as f16."""
    depth, left, right = left.shape[-1], left.astype(np.float64, copy=False), right.astype(np.float64)
    if right.ndim == 2 and left.ndim > 2:  # One large product is much faster than a stack of them.
        first = start.reshape(-1, start.shape[-1]) if start is not None and start.ndim > 1 else start
        return _product(left.reshape(-1, depth), right, first, exact).reshape(*left.shape[:-1], -1)
    total, step = np.zeros(1) if start is None else start, _STEP if exact else depth
    for at in range(0, depth, step):
        total = round_f16(left[..., at : at + step] @ right[..., at : at + step, :] + total)
    return np.asarray(total, np.float64)


def _normalised(op: WideLayer, tokens: Doubles) -> Doubles:
    """A token with no length stays 0."""
    squares = round_f16(np.einsum("...c,...c->...", tokens, tokens))[..., None]
    scale = np.where(squares > 0, round_f16(1 / np.sqrt(squares)), 0)
    return round_f16(tokens * (scale if op.is_folded else round_f16(scale * op.attention_gain)))


def _block(op: WideLayer, tokens: Doubles, exact: bool) -> Doubles:
    """Tokens are [window][token][channel], in and out."""
    normal = _normalised(op, tokens)

    def by_head(matrix: Floats) -> Doubles:
        return (
            _product(normal, matrix, None, exact)
            .reshape(-1, WIDE_TOKENS, op.heads, HEAD_WIDTH)
            .swapaxes(1, 2)
        )

    shares: Reals = op.table
    if op.is_scored:
        scores = _product(by_head(op.query), by_head(op.key).swapaxes(2, 3), op.table, exact)
        weights = wide_attention_weight(scores)
        shares = round_f16(weights * round_f16(1 / round_f16(weights.sum(-1, keepdims=True))))
    attended = _product(shares, by_head(op.value), None, exact).swapaxes(1, 2).reshape(*tokens.shape[:2], -1)
    tokens = round_f16(tokens + _product(attended, op.projection, op.projection_bias, exact))
    gained = tokens if op.is_folded else round_f16(tokens * op.mlp_gain)
    hidden = activation(_product(gained, op.hidden, op.hidden_bias, exact))
    return _product(hidden, op.output, round_f16(tokens + op.output_bias), exact)


def _block_input(
    op: WideLayer, inputs: tuple[Floats, ...], x: bands.Indices, y: bands.Indices, exact: bool
) -> Doubles:
    """Gather [window][y][x][channel] tokens, at positions that may lie outside the grid."""
    tokens = bands.reflected(inputs[-1], x, y)
    if op.embed is not None:
        return _product(tokens, op.embed, op.embed_bias, exact).clip(min=0)
    if op.expand is None:
        return tokens
    # Shifts are even, so a window is the expansion of 4×4 coarse tokens. These are reflected, not it.
    coarse = bands.reflected(inputs[0], x[:, :, ::2] // 2, y[:, ::2] // 2)
    quarters = _product(coarse, op.expand, op.expand_bias, exact).reshape(*coarse.shape[:3], 2, 2, -1)
    return round_f16(quarters.swapaxes(2, 3).reshape(tokens.shape) + tokens)


def wide_layer(op: WideLayer, *inputs: Floats, frame_number: int, exact: bool) -> tuple[Floats, ...]:
    (height, width, _), (shift_x, shift_y), side = inputs[-1].shape, op.shift(frame_number), WIDE_SIDE
    across, down = -(-(width + shift_x) // side), -(-(height + shift_y) // side)
    covered = np.empty(
        (side * down, side * across, op.channels if op.head is None else HEAD_RESULTS), np.float32
    )
    for windows in bands.runs(across * down, WIDE_TOKENS * 4 * op.channels):
        row, column = np.divmod(windows[:, None, None], across)
        x, y = side * column + np.arange(side), side * row + np.arange(side)[:, None]
        tokens = _block_input(op, inputs, x - shift_x, y - shift_y, exact)
        result = _block(op, tokens.reshape(len(windows), WIDE_TOKENS, -1), exact)
        if op.head is not None:
            result = _product(result, op.head, op.head_bias, exact)[..., :HEAD_RESULTS]
        covered[y, x] = result.reshape(*tokens.shape[:3], -1)
    output = np.ascontiguousarray(covered[shift_y:, shift_x:][:height, :width])
    return (output,) if op.merge is None else (output, _merged(output, op.merge, op.merge_bias, exact))


def _merged(tokens: Floats, weight: Floats, bias: Floats | None, exact: bool) -> Floats:
    height, width = (length // 2 for length in tokens.shape[:2])
    blocks = tokens[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1).swapaxes(1, 2)

    def band(y: bands.Indices) -> list[Doubles]:
        return [_product(blocks[y].reshape(len(y), width, -1), weight, bias, exact)]

    return bands.assemble(height, width * len(weight), band)[0]
