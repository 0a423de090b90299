"""Brings the nodes of a package of format 1 up to date.

Format 1 let the farthest of 3×3 pixels lead where the nearest must, and named its tensors after that. The
rule that a model needs follows from its weights, and no change of weights can stand in for it: the leading
motion also moves the recurrent feature. A package does not say where its weights came from, and its name
and licence are the user's to choose. So weights that d4r's own code trained are known by their form.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from d4r.graph import InputFeatures, Node, Previous, TokenMerge

_EMPTY_SLOTS = [10, 11, 14, 15, 18, 19, 22, 23, 26, 27, 30, 31]
_MOST_CORRELATION = 0.1
"""Shuffled neighbours correlate by about ±0.016. Those in blue or ordered noise do so far more."""


def from_format_1(nodes: Sequence[Node]) -> list[Node]:
    """The nodes have not been checked yet."""
    stages = [node for node in nodes if isinstance(node.op, InputFeatures)]
    names = {"previous_far": "previous_near", "previous_near": "previous_far"} if stages else {}
    for far, near in ((f"{each.name}.far", f"{each.name}.near") for each in stages):
        names |= {far: near, near: far}

    def updated(node: Node) -> Node:
        op = node.op
        if isinstance(op, Previous) and isinstance(op.source, str):
            op = replace(op, source=names.get(op.source, op.source))
        elif isinstance(op, InputFeatures):
            readers = [each.op for each in nodes if each.inputs == (node.name,)]
            is_trained = any(
                isinstance(each, TokenMerge) and _ignores_empty_slots(each.weight) for each in readers
            )
            op = replace(op, swaps_near_and_far=is_trained and _is_shuffled_ramp(op.dither))
        return Node(names.get(node.name, node.name), op, tuple(names.get(each, each) for each in node.inputs))

    return [updated(node) for node in nodes]


def _ignores_empty_slots(weight: object) -> bool:
    """The training knows only the 20 slots that hold a feature, and fills the other rows with zeros."""
    if not isinstance(weight, np.ndarray) or weight.shape != (128, 64):
        return False
    return not weight.reshape(4, 32, 64)[:, _EMPTY_SLOTS].any()


def _is_shuffled_ramp(dither: object) -> bool:
    """The training's dither has each multiple of 256 once on each page, in a random order."""
    if not isinstance(dither, np.ndarray) or dither.shape != (8, 16, 16):
        return False
    if (np.sort(dither.reshape(8, 256)) != 256 * np.arange(256)).any():
        return False
    centred = (dither - dither.mean()) / dither.std()
    neighbours = (np.roll(centred, 1, axis=1) + np.roll(centred, 1, axis=2)) / 2
    return bool(abs((centred * neighbours).mean()) < _MOST_CORRELATION)
