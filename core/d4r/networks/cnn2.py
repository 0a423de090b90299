"""CNN2: a few layers of 12 channels in and 4 out, which see colour, depth and their place in the picture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from d4r.errors import InputError
from d4r.graph import Cnn2Inputs, Cnn2Layer, Effects, Graph, Input, Node
from d4r.graph.checks import check_choice, check_count
from d4r.graph.cnn2 import BORDERS, MIP_LEVELS, WAVES
from d4r.graph.graph import outline
from d4r.graph.ops import Floats
from d4r.model import Model

NAME = "CNN2"
MAX_LAYERS = 64
ACTIVATIONS = ("clamp", "sigmoid")
PROFILES = {"early": {"activation": "clamp", "wave": "u"}, "late": {"activation": "sigmoid", "wave": "v"}}


@dataclass(frozen=True, eq=False)
class Network:
    weights: Sequence[Floats]
    activation: str = "clamp"
    """The activation of the first and the last layer."""
    wave: str = "u"
    border: str = "zero"
    mip_level: int = 0
    blend: float = 1.0
    network_alpha: bool = False

    def __post_init__(self) -> None:
        check_layer_count(len(self.weights))
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("wave", self.wave, WAVES)
        check_choice("border", self.border, BORDERS)
        check_choice("mip level", self.mip_level, MIP_LEVELS)
        check_choice("value of network_alpha", self.network_alpha, (False, True))
        if not (isinstance(self.blend, Real) and 0 <= float(self.blend) <= 1):
            raise InputError(f"blend must be a number from 0 to 1, not {self.blend!r:.40}")

    def with_options(self, profile: str | None = None, **options: Any) -> "Network":
        """An option that is None stays as it is."""
        given = {name: value for name, value in options.items() if value is not None}
        if profile is not None:
            check_choice("profile", profile, PROFILES)
            given = PROFILES[profile] | given
        return replace(self, **given)

    def nodes(self) -> list[Node]:
        nodes = [
            Node("input", Input(3)),
            Node("depth", Input(1, optional=True)),
            Node("pixels", Cnn2Inputs(), ("input", "depth")),
        ]
        if self.mip_level:
            nodes.append(Node("mip", Cnn2Inputs(self.mip_level), ("input", "depth")))
        before, static, last = "pixels", nodes[-1].name, len(self.weights) - 1
        for at, weight in enumerate(self.weights):
            op = Cnn2Layer(weight, self.activation if at in (0, last) else "relu", self.wave, self.border)
            if at == last:
                blend = None if self.blend == 1 else float(self.blend)
                op = replace(op, channels=4 if self.network_alpha else 3, blend=blend)
            nodes.append(Node(f"layers.{at}", op, (before, static, "input")[: op.arity]))
            before = nodes[-1].name
        return nodes


def check_layer_count(count: int) -> None:
    check_count("its number of layers", count, MAX_LAYERS)


def build(name: str, weights: Sequence[Floats], **options: Any) -> Model:
    """The options are `profile` and the settings of a Network."""
    return Model(name=name, architecture=NAME, graph=Graph(Network(weights).with_options(**options).nodes()))


def configure(model: Model, **options: Any) -> Model:
    """Change only the options given. Effects that follow the network stay."""
    try:
        network, following = take_apart(model)
    except InputError as error:
        names = ", ".join(name.replace("_", " ") for name in options)
        raise InputError(f"cannot set {names} for {model.name}: {error}") from None
    return replace(model, graph=Graph([*network.with_options(**options).nodes(), *following]))


def take_apart(model: Model) -> tuple[Network, list[Node]]:
    """The model's network, and the nodes of the effects that follow it."""
    nodes = model.graph.nodes
    layers = [node.op for node in nodes if isinstance(node.op, Cnn2Layer)]
    if not layers:
        raise InputError(f"its architecture is {model.architecture}, not {NAME}")
    last = layers[-1]
    network = Network(
        [layer.weight for layer in layers],
        last.activation,
        last.wave,
        last.border,
        max((node.op.mip_level for node in nodes if isinstance(node.op, Cnn2Inputs)), default=0),
        1.0 if last.blend is None else last.blend,
        last.channels == 4,
    )
    # A package may join these operations in any way, and settings can describe only the usual one.
    usual = outline(network.nodes())
    found = outline(node for node in nodes if node.name in usual)
    following = [node for node in nodes if node.name not in usual]
    if found != usual or not all(isinstance(node.op, Effects | Input) for node in following):
        raise InputError(f"its graph is not that of a {NAME} network")
    return network, following
