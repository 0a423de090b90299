"""The functions that an ONNX file defines for itself, as some exporters do for each module."""

from collections.abc import Iterable
from functools import cache

import onnx
from onnx import inliner

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED
from d4r.graph.graph import MAX_NODES


def inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The nodes are counted first, since calls within calls multiply."""
    if not proto.functions:
        return proto
    bodies = {(each.domain, each.name, each.overload): each.node for each in proto.functions}

    @cache
    def called(key: tuple[str, str, str]) -> int:
        return count(bodies[key]) if key in bodies else 1

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(
            max(1, called((node.domain, node.op_type, node.overload)))
            + sum(count(each.g.node) for each in node.attribute)
            for node in nodes
        )

    try:
        if (total := count(proto.graph.node)) > MAX_NODES:
            raise InputError(f"it has {total} nodes; the limit is {MAX_NODES}")
        return inliner.inline_local_functions(proto)
    except (RuntimeError, ValueError, onnx.checker.ValidationError):
        raise InputError(f"its functions cannot be expanded; {DAMAGED}") from None
