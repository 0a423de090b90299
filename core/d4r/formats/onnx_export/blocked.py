"""Forms of per-channel functions that only the `cpu` backend uses.

On x86, onnxruntime convolves tensors whose channels lie in blocks. For PRelu or a constant operand, it takes
a tensor out of that layout and back. It stays in it for a batch normalisation, which can do the same work.
"""

import platform

import numpy as np
from numpy.typing import ArrayLike

from d4r.formats.onnx_export.values import Value
from d4r.graph import Elementwise

_HAS_BLOCKS = platform.machine().lower() in ("x86_64", "amd64")
_FEWEST_CHANNELS = 8


def entering_blocks(source: Value, channels: int) -> Value:
    """Return the same values. A residual that came in another layout would keep all later sums in that."""
    if not _HAS_BLOCKS or channels < 2 * _FEWEST_CHANNELS:
        return source
    return source.apply("Conv", np.ones((channels, 1, 1, 1)), group=channels)


def in_blocks(op: Elementwise, source: Value) -> Value | None:
    """Return the result, or None where the usual form is as good."""
    if not _HAS_BLOCKS or (constant := op.constant) is None or len(constant) < _FEWEST_CHANNELS:
        return None

    def affine(values: Value, factor: ArrayLike, term: ArrayLike) -> Value:
        given = (np.broadcast_to(each, constant.shape).astype(np.float32) for each in (factor, term, 0, 1))
        return values.apply("BatchNormalization", *given, epsilon=0.0)

    if op.function == "prelu" and len(set(constant)) > 1:
        return affine(affine(source, -1, 0).apply("Relu"), 1 - constant, 0) + source
    forms: dict[str, tuple[ArrayLike, ArrayLike]] = {
        "add": (1, constant),
        "sub": (1, -constant),
        "mul": (constant, 0),
    }
    return affine(source, *forms[op.function]) if op.function in forms else None
