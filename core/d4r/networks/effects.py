"""Effects alone, or after a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from d4r.errors import InputError
from d4r.graph import Effects, Graph, Input, Node
from d4r.graph.effects import Step
from d4r.model import Model

OTHER = "other"


def with_effects(model: Model | None, steps: Sequence[Step], places: Mapping[str, str]) -> Model:
    op = Effects(steps)
    nodes = list(model.graph.nodes) if model else [Node("input", Input(3))]
    inputs, names = [nodes[-1].name], {node.name for node in nodes}
    if op.arity == 2:
        if model and model.is_temporal:
            raise InputError("`blend` cannot follow a temporal model")
        if OTHER not in names:
            nodes.append(Node(OTHER, Input(3, scale=model.scale if model else 1)))
        inputs.append(OTHER)
    name = next(each for number in range(len(names) + 1) if (each := f"effects{number or ''}") not in names)
    graph = Graph([*nodes, Node(name, op, tuple(inputs))])
    if model is None:
        return Model(name="effects", architecture="Effects", graph=graph, value_places=places)
    architecture = f"{model.architecture}, with effects"
    return replace(
        model, architecture=architecture, graph=graph, value_places={**places, **model.value_places}
    )
