"""One frame of preset K as a graph with state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from d4r.errors import InputError
from d4r.graph import Graph, Input, KExposure, KInput, KOutput, Node, Previous, WideLayer
from d4r.graph.graph import outline
from d4r.graph.ops import Floats
from d4r.graph.preset_k import ENTRY_WORDS, TABLE_ENTRIES, TABLES, KStage, k_image
from d4r.graph.shapes import GRIDS, Grid
from d4r.model import Model
from d4r.networks.preset_k_layers import K_LAYERS, layer_nodes

TABLE_BYTES = 2 * TABLE_ENTRIES * ENTRY_WORDS

# These tensors of the whole frame supply the roles' images.
_SOURCES = {"values": "dec0", **{role: f"reconstruction.{role}" for role in ("history", "lumas", "feature")}}


def tables_of(lut: bytes) -> Floats:
    """Return the content of lut.bin as `PresetK` takes it."""
    if len(lut) not in (TABLE_BYTES, TABLES * TABLE_BYTES):
        raise InputError(
            f"preset K's filter tables take {TABLES * TABLE_BYTES} or {TABLE_BYTES} bytes, not {len(lut)}"
        )
    return np.frombuffer(lut, "<u2").astype(np.float32).reshape(-1, TABLE_ENTRIES, ENTRY_WORDS)


def frame_nodes(
    hdr: bool, tables: Floats, network: Sequence[Node], tokens: Grid = GRIDS["tokens"]
) -> list[Node]:
    """Put the stages round a network that reads `features` and gives `dec0`."""
    nodes = [Node(role, Input.like(k_image(role))) for role in ("color", "motion", "depth")]
    for role in ("history", "lumas", "feature", *(["exposure"] if hdr else [])):
        state = Previous.like(k_image(role, tokens), source=_SOURCES.get(role, role))
        nodes.append(Node(f"previous_{role}", state))

    def stage(name: str, op: KStage) -> Node:
        return Node(name, op, tuple(_SOURCES.get(role, role) for role in op.roles))

    return [
        *nodes,
        *([stage("exposure", KExposure())] if hdr else []),
        stage("features", KInput(hdr=hdr)),
        *network,
        stage("reconstruction", KOutput(hdr=hdr, tables=tables)),
    ]


@dataclass(frozen=True, kw_only=True)
class PresetK:
    """Preset K's weights and settings."""

    hdr: bool
    layers: Sequence[WideLayer]
    """The layers are in the order of K_LAYERS."""
    tables: Floats
    """This is what `tables_of` gives."""

    @property
    def lut(self) -> bytes:
        """This is the content of lut.bin."""
        return self.tables.astype("<u2").tobytes()

    def model(self, name: str) -> Model:
        architecture = f"Preset K, {'HDR' if self.hdr else 'LDR'}"
        return Model(name=name, architecture=architecture, graph=Graph(self.nodes()))

    def nodes(self) -> list[Node]:
        return frame_nodes(self.hdr, self.tables, layer_nodes(self.layers, "features"))


def preset_k_of(model: Model) -> PresetK:
    """The preset that a model was made from."""
    ops = {node.name: node.op for node in model.graph.nodes}
    layers = [op for kind in K_LAYERS if isinstance(op := ops.get(kind.name), WideLayer)]
    if isinstance(last := ops.get("reconstruction"), KOutput) and len(layers) == len(K_LAYERS):
        preset = PresetK(hdr=last.hdr, layers=layers, tables=last.tables)
        if outline(preset.nodes()) == outline(model.graph.nodes):
            return preset
    raise InputError("it is not a temporal upscaler of preset K")
