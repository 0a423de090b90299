"""Spells out the token operations of a temporal graph as launches of the stepped kernels.

A layer goes through its heads one at a time, and through its hidden channels a quarter at a time, which
leaves the order of its sums as it is. So no tensor on the way is much larger than the layer's own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from d4r.compiler.plan import Stage, Stored
from d4r.graph import Node, TokenExpand, TokenMerge, WideLayer, WindowLayer
from d4r.graph.ops import Floats
from d4r.graph.shapes import Grid
from d4r.graph.tokens import HEAD_WIDTH
from d4r.graph.wide_layer import HEAD_RESULTS, SHIFT_CYCLE, WIDE_SIDE
from d4r_kernels.stepped import tables
from d4r_kernels.stepped.kernels import NEVER, Combine, Normalise, Product, Regroup, SteppedKernel
from d4r_kernels.stepped.tables import Function, codes, fp8, table
from d4r_kernels.tensors import Features
from d4r_shaders import Target

TOKEN_OPS = (TokenMerge, TokenExpand, WindowLayer, WideLayer)

_NORM_TREE, _SHARES_TREE = (2, 32, 64, 16, 4, 8, 1), (8, 2, 4, 1)
"""Presets M and L add a token's squares, and a row of attention weights, in these orders."""
_STILL = (0, 0) * SHIFT_CYCLE


class _Cells(NamedTuple):
    """A tensor, seen as cells of `side` × `side` tokens."""

    stored: Stored
    side: int = 1

    @property
    def columns(self) -> int:
        return self.stored.tensor.pixel_elements // self.side**2


_Operand = _Cells | Floats


def _period(operand: _Operand) -> int:
    """A vector serves every row, and a table every cell."""
    return NEVER if isinstance(operand, _Cells) else len(np.atleast_2d(operand))


class _Launches:
    """One node's stages. Those methods that add one write to a new tensor, unless they are given one."""

    def __init__(self, name: str, step: int, target: Target) -> None:
        self.stages: list[Stage] = []
        self._name, self._step, self._target = name, step, target

    def _new(self, grid: Grid, side: int, columns: int) -> _Cells:
        width = side**2 * columns
        return _Cells(
            Stored(f"{self._name}.steps", Features(channels=width, depth=width, half=True), grid), side
        )

    def _add(
        self, schedule: SteppedKernel, result: _Cells, flops: int = 0, **operands: _Operand | bytes
    ) -> _Cells:
        read = {name: each.stored for name, each in operands.items() if isinstance(each, _Cells)}
        data = {
            name: each if isinstance(each, bytes) else codes(each)
            for name, each in operands.items()
            if not isinstance(each, _Cells)
        }
        reads, written = tuple(dict.fromkeys(read.values())), result.stored
        data["settings"], bindings = schedule.setting_bytes, read | {"result": written}
        self.stages.append(
            Stage((), reads, (written,), written.grid, flops, schedule, (written, *reads), bindings, data)
        )
        return result

    def regroup(
        self, source: _Cells, side: int, to: Grid | Stored, offsets: Sequence[int] = _STILL
    ) -> _Cells:
        result = _Cells(to, side) if isinstance(to, Stored) else self._new(to, side, source.columns)
        words = source.columns // 2
        schedule = Regroup(
            self._target,
            threads=side**2 * words,
            words=words,
            side=side,
            source_side=source.side,
            offsets=tuple(offsets),
        )
        return self._add(schedule, result, left=source)

    def product(
        self,
        left: _Operand,
        right: _Operand,
        start: _Operand | None,
        *finish: Function,
        transposes: bool = False,
        to: Stored | None = None,
    ) -> _Cells:
        """A tensor on the right is a matrix in each cell. Its tokens are rows, unless it `transposes`."""
        like = left if isinstance(left, _Cells) else right
        assert isinstance(like, _Cells)
        tokens = like.side**2
        rows, width = (tokens, right.columns) if isinstance(right, _Cells) else right.shape
        by_cell = rows * width * isinstance(right, _Cells)
        depth, columns, *strides = (width, rows, 1, width) if transposes else (rows, width, width, 1)
        start = np.zeros(columns, np.float32) if start is None else start
        schedule = Product(
            self._target,
            threads=tokens * columns // 2,
            depth=depth,
            step=self._step,
            columns=columns,
            left_period=_period(left),
            start_period=_period(start),
            right_strides=(by_cell, strides[0], strides[1]),
            finishes=bool(finish),
        )
        result = _Cells(to) if to else self._new(like.stored.grid, like.side, columns)
        flops = 2 * tokens * depth * columns
        return self._add(schedule, result, flops, left=left, right=right, start=start, finish=table(*finish))

    def combine(self, left: _Cells, right: _Operand, *, multiplies: bool = False) -> _Cells:
        period, threads = NEVER if isinstance(right, _Cells) else right.size, left.side**2 * left.columns // 2
        schedule = Combine(self._target, threads=threads, multiplies=multiplies, period=period)
        return self._add(
            schedule, self._new(left.stored.grid, left.side, left.columns), left=left, right=right
        )

    def normalise(
        self,
        rows: _Cells,
        factors: Sequence[Function],
        *finish: Function,
        gains: Floats | None = None,
        squares: bool = False,
        tree: tuple[int, ...] = (),
    ) -> _Cells:
        schedule = Normalise(
            self._target,
            threads=rows.side**2,
            columns=rows.columns,
            squares=squares,
            tree=tree,
            finishes=bool(finish),
        )
        result = self._new(rows.stored.grid, rows.side, rows.columns)
        gains = np.ones(rows.columns, np.float32) if gains is None else gains
        return self._add(
            schedule, result, left=rows, right=gains, factors=table(*factors), finish=table(*finish)
        )

    def mlp(self, op: WindowLayer | WideLayer, seen: _Cells, tokens: _Cells, *finish: Function) -> _Cells:
        """`finish` rounds the hidden values, and the result unless the layer keeps that as f16."""
        total = self.combine(tokens, op.output_bias)
        quarters = zip(
            np.hsplit(op.hidden, 4), np.split(op.hidden_bias, 4), np.split(op.output, 4), strict=True
        )
        for at, (hidden, bias, output) in enumerate(quarters):
            activated = self.product(seen, hidden, bias, tables.activation, *finish)
            is_last = at == 3 and isinstance(op, WindowLayer) and op.storage == "fp8"
            total = self.product(activated, output, total, *(finish if is_last else ()))
        return total

    def merge(
        self, tokens: _Cells, offsets: Sequence[int], weight: Any, bias: Any, to: Stored, *finish: Function
    ) -> None:
        squares = self.regroup(tokens, 2, to.grid, offsets)
        self.product(_Cells(squares.stored), weight, bias, *finish, to=to)

    def windows(
        self,
        op: WindowLayer | WideLayer,
        inputs: Sequence[Stored],
        grid: Grid,
        side: int,
        offsets: Sequence[int],
        *finish: Function,
    ) -> _Cells:
        """Cut the tokens into windows, of which there are enough for any shift, and add the coarse ones."""
        cells = Grid(*((length + 2 * (side - 1)) // side for length in grid))
        tokens = self.regroup(_Cells(inputs[-1]), side, cells, offsets)
        if op.expand is None:
            return tokens
        expanded = self.product(_Cells(inputs[0]), op.expand, op.expand_bias, *finish)
        return self.combine(self.regroup(_Cells(expanded.stored, 2), side, cells, offsets), tokens)


def stepped_stages(node: Node, inputs: list[Stored], results: list[Stored], target: Target) -> list[Stage]:
    """The last stage stands for the node, and so has all of its results."""
    op = node.op
    launches = _Launches(node.name, 16 if isinstance(op, WideLayer) else 32, target)
    match op:
        case TokenMerge():
            launches.merge(
                _Cells(inputs[0]), _STILL, op.weight, op.bias, results[0], tables.within_a_turn, fp8
            )
        case TokenExpand():
            _token_expand(launches, op, inputs[0], results[0])
        case WindowLayer():
            _window_layer(launches, op, inputs, results)
        case WideLayer():
            _wide_layer(launches, op, inputs, results)
    *others, last = launches.stages
    return [*others, replace(last, nodes=(node.name,), results=tuple(results))]


def _token_expand(launches: _Launches, op: TokenExpand, source: Stored, result: Stored) -> None:
    padding = (0, result.tensor.pixel_elements - result.tensor.channels)
    rows = np.vstack([op.weight, op.bias])
    padded = np.pad(rows.reshape(len(rows), 4, -1), ((0, 0), (0, 0), padding)).reshape(len(rows), -1)
    expanded = launches.product(_Cells(source), padded[:-1], padded[-1], fp8)
    launches.regroup(_Cells(expanded.stored, 2), 1, result)


def _head(matrix: Floats, head: int) -> Floats:
    return matrix[:, HEAD_WIDTH * head : HEAD_WIDTH * (head + 1)]


def _window_layer(launches: _Launches, op: WindowLayer, inputs: list[Stored], results: list[Stored]) -> None:
    def normalised(tokens: _Cells, gains: Floats) -> _Cells:
        factors = (tables.raised, tables.inverse_root)
        return launches.normalise(tokens, factors, fp8, gains=gains, squares=True, tree=_NORM_TREE)

    shifts = (op.shift_x, op.shift_y, 2 - op.shift_x, op.shift_y) * (SHIFT_CYCLE // 2)
    border = 0 if op.embed is None else 2
    tokens = launches.windows(op, inputs, results[0].grid, 4, [border - each for each in shifts], fp8)
    if op.embed is not None and op.embed_bias is not None:
        inner = launches.product(tokens, op.embed[0], op.embed_bias[0], tables.rectified, fp8)
        tokens = launches.product(inner, op.embed[1], op.embed_bias[1])
    normal, total = normalised(tokens, op.attention_gain), launches.combine(tokens, op.projection_bias)
    for head, projection in enumerate(np.split(op.projection, op.heads)):
        queries = launches.product(normal, _head(op.query, head), None, fp8)
        weights = launches.product(queries, queries, op.score_bias[head], tables.weight, transposes=True)
        shares = launches.normalise(weights, [tables.reciprocal], tree=_SHARES_TREE)
        values = launches.product(normal, _head(op.value, head), None)
        total = launches.product(launches.product(shares, values, None, fp8), projection, total)
    output = launches.mlp(op, normalised(total, op.mlp_gain), total, fp8)
    if op.merge is not None:
        launches.merge(output, shifts, op.merge, op.merge_bias, results[1], tables.within_a_turn, fp8)
    launches.regroup(output, 1, results[0], shifts)


def _wide_layer(launches: _Launches, op: WideLayer, inputs: list[Stored], results: list[Stored]) -> None:
    tokens = launches.windows(op, inputs, results[0].grid, WIDE_SIDE, [-each for each in op.shifts])
    if op.embed is not None:
        tokens = launches.product(tokens, op.embed, op.embed_bias, tables.rectified)
    gains = None if op.is_folded else op.attention_gain
    normal = launches.normalise(tokens, [tables.inverse_root_or_zero], gains=gains, squares=True)
    total: _Operand = op.projection_bias
    for head, projection in enumerate(np.split(op.projection, op.heads)):
        shares: _Operand = op.table[head]
        if op.is_scored:
            queries, keys = (launches.product(normal, _head(each, head), None) for each in (op.query, op.key))
            weights = launches.product(queries, keys, shares, tables.wide_weight, transposes=True)
            shares = launches.normalise(weights, [tables.reciprocal])
        values = launches.product(normal, _head(op.value, head), None)
        total = launches.product(launches.product(shares, values, None), projection, total)
    tokens = launches.combine(tokens, total)
    gained = tokens if op.is_folded else launches.combine(tokens, op.mlp_gain, multiplies=True)
    output = launches.mlp(op, gained, tokens)
    if op.head is not None and op.head_bias is not None:
        output = launches.product(output, op.head[:, :HEAD_RESULTS], op.head_bias[:HEAD_RESULTS])
    if op.merge is not None:
        launches.merge(output, op.shifts, op.merge, op.merge_bias, results[1])
    launches.regroup(output, 1, results[0], op.shifts)
