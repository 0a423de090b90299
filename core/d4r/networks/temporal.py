"""The temporal upscaler: one frame of preset M or L as a graph with state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from d4r.errors import InputError
from d4r.graph import (
    Downsample,
    Exposure,
    Graph,
    Heads,
    Input,
    InputFeatures,
    Node,
    Op,
    Previous,
    Reconstruct,
    TokenExpand,
    TokenMerge,
    WindowLayer,
)
from d4r.graph.graph import outline
from d4r.graph.ops import Floats
from d4r.graph.temporal import IMAGES, TemporalStage
from d4r.model import Model


class LayerKind(NamedTuple):
    channels: int
    heads: int
    merged: int = 0
    """An encoder's channels after its merge."""
    coarse: int = 0
    """The channels of a decoder's coarse input."""
    embeds: bool = False
    storage: str = "fp8"


KINDS = {
    "enc0l": LayerKind(32, 2, merged=64, embeds=True),
    "enc1": LayerKind(64, 2, merged=96),
    "enc2": LayerKind(96, 4, merged=128),
    "tube": LayerKind(128, 4),
    "dec2": LayerKind(96, 4, coarse=128),
    "dec1": LayerKind(64, 2, coarse=96),
    "dec0l": LayerKind(32, 2, coarse=64, storage="f16"),
}


class Layer(NamedTuple):
    name: str
    kind: str
    shift: int
    """The usual one, on even frames, for both axes."""


LAYERS = (
    Layer("enc1", "enc1", 2),
    Layer("enc2", "enc2", 2),
    *(Layer(f"tube{place}", "tube", 2 - place % 2 * 2) for place in range(6)),
    Layer("dec2", "dec2", 0),
    Layer("dec1", "dec1", 0),
)
L_INPUT, L_OUTPUT = Layer("enc0", "enc0l", 2), Layer("dec0", "dec0l", 0)


class Constants(NamedTuple):
    change_scale: float
    change_gain: float
    sharpness_limit: float
    correlation_gain: float
    gate_gain: float


M_CONSTANTS = Constants(9.045065879821777, 0.22356846928596497, 8.0, 0.07863261550664902, 2.7530112)
"""M's constants are fixed. L's come with its weights."""

# These tensors of the whole frame supply the roles' images.
_SOURCES = {
    "near": "features.near",
    "far": "features.far",
    "own": "features.own",
    "values": "dec0",
    "feature": "heads",
    "gates": "heads.gates",
    "mix": "heads.mix",
    "shape": "heads.shape",
    "packed": "reconstruction",
    "history": "reconstruction.history",
    "half": "reconstruction.half",
}


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A temporal model's weights and settings. M has products round its layers, and L two more layers."""

    hdr: bool
    dither: Floats
    constants: Constants
    first: TokenMerge | WindowLayer
    layers: Sequence[WindowLayer]
    """The layers are in the order of LAYERS."""
    last: TokenExpand | WindowLayer
    swaps_near_and_far: bool = False

    @property
    def letter(self) -> str:
        return "M" if isinstance(self.first, TokenMerge) else "L"

    def model(self, name: str) -> Model:
        architecture = f"Preset {self.letter}, {'HDR' if self.hdr else 'LDR'}"
        return Model(name=name, architecture=architecture, graph=Graph(self.nodes()))

    def nodes(self) -> list[Node]:
        constants, letter, hdr = self.constants, self.letter, self.hdr
        nodes = [Node(role, Input.like(IMAGES[role])) for role in ("color", "motion", "depth")]
        for role in ("near", "feature", "history", "half", *(["exposure"] if hdr else [])):
            state = Previous.like(IMAGES[role], source=_SOURCES.get(role, role))
            nodes.append(Node(f"previous_{role}", state))

        def add(name: str, op: Op, *inputs: str) -> None:
            by_role = [_SOURCES.get(role, role) for role in op.roles] if isinstance(op, TemporalStage) else []
            nodes.append(Node(name, op, (*by_role, *inputs)))

        if hdr:
            add("exposure", Exposure())
        settings: dict[str, Any] = {
            "change_scale": constants.change_scale,
            "change_gain": constants.change_gain,
            "swaps_near_and_far": self.swaps_near_and_far,
        }
        add("features", InputFeatures(hdr=hdr, dither=self.dither, border=2 * (letter == "L"), **settings))
        tokens = "features"
        skips: list[str] = []
        for layer, op in zip(
            (L_INPUT, *LAYERS, L_OUTPUT), (self.first, *self.layers, self.last), strict=True
        ):
            add(layer.name, op, tokens, *([skips.pop()] if op.arity == 2 and skips else []))
            tokens = layer.name
            if isinstance(op, WindowLayer) and op.merge is not None:
                skips.append(tokens)
                tokens += ".merged"
        sharpness, correlation = constants.sharpness_limit, constants.correlation_gain
        add("heads", Heads(preset=letter, sharpness_limit=sharpness, correlation_gain=correlation))
        add("reconstruction", Reconstruct(preset=letter, hdr=hdr, gate_gain=constants.gate_gain))
        add("downsample", Downsample(hdr=hdr))
        return nodes


def preset_of(model: Model) -> Preset:
    """The preset that a model was made from."""
    ops = {node.name: node.op for node in model.graph.nodes}
    features, heads, blend = (ops.get(name) for name in ("features", "heads", "reconstruction"))
    first, last = ops.get(L_INPUT.name), ops.get(L_OUTPUT.name)
    layers = [op for layer in LAYERS if isinstance(op := ops.get(layer.name), WindowLayer)]
    if (
        isinstance(features, InputFeatures)
        and isinstance(heads, Heads)
        and isinstance(blend, Reconstruct)
        and isinstance(first, TokenMerge | WindowLayer)
        and isinstance(last, TokenExpand | WindowLayer)
        and isinstance(first, WindowLayer) == isinstance(last, WindowLayer)
        and len(layers) == len(LAYERS)
    ):
        change = features.change_scale, features.change_gain
        shape = heads.sharpness_limit, heads.correlation_gain
        preset = Preset(
            hdr=features.hdr,
            dither=features.dither,
            constants=Constants(*change, *shape, blend.gate_gain),
            first=first,
            layers=layers,
            last=last,
            swaps_near_and_far=features.swaps_near_and_far,
        )
        if outline(preset.nodes()) == outline(model.graph.nodes):
            return preset
    raise InputError("it is not a temporal upscaler of preset M or L")
