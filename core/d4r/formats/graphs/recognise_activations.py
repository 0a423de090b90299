"""Finds activations that an exporter spelt out, such as GELU through erf, by the values that they give."""

from functools import cache

import numpy as np

from d4r.graph import Elementwise, GraphBuilder
from d4r.graph.ops import Floats
from d4r.reference.ops import apply

_PROBES = np.array(
    [sign * size for sign in (-1, 1) for size in (0.1, 0.4, 0.8, 1.3, 2, 2.7, 4, 6, 10, 30)], np.float32
)
_SMOOTH = {
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "reciprocal",
    "exp",
    "log",
    "erf",
    "tanh",
    "sigmoid",
    "softplus",
}
"""A function that is made of these has no surprises between the probes or beyond them."""
_KNOWN = ("silu", "gelu", "gelu_tanh", "mish", "sigmoid")
_TOLERANCE = 1e-4
"""This allows for constants that were rounded to f16, and still tells the two GELUs apart."""
_MOST_STEPS = 16


@cache
def _values(function: str) -> Floats:
    return apply(Elementwise(function), _PROBES)


class Spellings:
    def __init__(self, net: GraphBuilder) -> None:
        self._net = net
        self._curves: dict[str, dict[str, Floats]] = {}

    def simplest(self, tensor: str) -> str:
        """The tensor itself, or an equal one that is a single function of an earlier one."""
        for source, curve in self._curves_of(tensor, _MOST_STEPS).items():
            for function in _KNOWN:
                is_spelt_out = (
                    source not in (tensor, *self._net.nodes[tensor].inputs) or function != "sigmoid"
                )
                if is_spelt_out and np.allclose(curve, _values(function), rtol=0, atol=_TOLERANCE):
                    return self._net.apply(function, source)
        return tensor

    def _curves_of(self, tensor: str, depth: int) -> dict[str, Floats]:
        """Evaluate a tensor at the probes of each tensor that it is a function of, the nearest first."""
        if tensor not in self._curves:
            node, curves = self._net.nodes[tensor], {tensor: _PROBES}
            if (
                depth
                and isinstance(op := node.op, Elementwise)
                and op.function in _SMOOTH
                and (op.constant is None or (op.constant == op.constant[0]).all())
            ):
                inputs = [self._curves_of(name, depth - 1) for name in node.inputs]
                constants = [] if op.constant is None else [op.constant[:1]]
                with np.errstate(all="ignore"):
                    for source in [name for name in inputs[0] if name in inputs[-1]][:_MOST_STEPS]:
                        curves[source] = apply(
                            Elementwise(op.function), *(each[source] for each in inputs), *constants
                        )
            self._curves[tensor] = curves
        return self._curves[tensor]
