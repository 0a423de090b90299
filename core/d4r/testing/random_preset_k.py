"""Preset K with seeded weights and filter tables. It makes no useful picture."""

from dataclasses import replace

import numpy as np

from d4r.graph import Graph, Node
from d4r.graph.ops import Floats
from d4r.graph.preset_k import TABLE_ENTRIES, TABLES
from d4r.graph.shapes import GRIDS
from d4r.model import Model
from d4r.networks.preset_k import PresetK, frame_nodes
from d4r.networks.preset_k_layers import K_LAYERS
from d4r.testing.random_k_layers import random_k_layer


def random_tables(seed: int = 0, *, count: int = TABLES, steepest: float = 1) -> Floats:
    """One filter in seven is so narrow that it may miss all of its taps."""
    random, size = np.random.default_rng(seed), (count, TABLE_ENTRIES)
    least, most = (-3.5, -3.5, -0.5, -steepest, 0, 0, 0, 0), (-0.5, -0.5, 0.5, steepest, 0, 0.75, 0.25, 0)
    values = random.uniform(least, most, (*size, 8))
    values[:, ::7, :3] *= 32
    words = values.astype(np.float16).view(np.uint16)
    words[..., 4] = random.integers(0, 2, size)
    return words.astype(np.float32)


def random_preset_k(*, hdr: bool = True, seed: int = 0, is_folded: bool = False) -> PresetK:
    layers = [random_k_layer(kind, 100 * seed + at, is_folded=is_folded) for at, kind in enumerate(K_LAYERS)]
    return PresetK(hdr=hdr, layers=layers, tables=random_tables(seed))


def short_preset_k(*, hdr: bool = True, tables: Floats | None = None) -> Model:
    """The stages round one layer, on a small token grid. The layers carry nothing from frame to frame."""
    first, last = (random_k_layer(kind) for kind in (K_LAYERS[0], K_LAYERS[-1]))
    assert last.head is not None
    # Large values reach all of the tables' entries, and both ends of the trust.
    layer = replace(first, merge=None, merge_bias=None, head=4 * last.head, head_bias=last.head_bias)
    network = [Node("dec0", layer, ("features",))]
    nodes = frame_nodes(hdr, random_tables() if tables is None else tables, network, GRIDS["few tokens"])
    return Model(name="short", architecture="test", graph=Graph(nodes))
