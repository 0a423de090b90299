"""A layer with its inputs. ncnn's arrays have no batch: a picture is channels, rows and columns."""

from collections.abc import Callable, Sequence
from typing import Any

from d4r.errors import InputError
from d4r.formats.graphs.ncnn.param import Layer
from d4r.formats.graphs.ncnn.weights import Weights
from d4r.formats.graphs.views import Operand, View, Views

Converter = Callable[["Call"], Operand | list[Any]]
CONVERTERS: dict[str, Converter] = {}

UNSET = -233
"""ncnn's mark for a number that is left to be worked out."""


def converts(*kinds: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(kinds, converter))
        return converter

    return register


class Call:
    def __init__(self, layer: Layer, inputs: Sequence[Operand], weights: Weights, views: Views) -> None:
        self.layer, self.inputs, self.weights = layer, inputs, weights
        self.views, self.net, self.sizing = views, views.net, views.sizing

    def view(self, place: int = 0) -> View:
        if not isinstance(value := self.inputs[place], View):
            raise InputError(f"its input {place + 1} must come from the picture")
        return value

    def picture(self, place: int = 0) -> str:
        return self.views.tensor(self.inputs[place], "cyx")

    def refuse(self, key: int, what: str) -> None:
        """If a setting asks for something that d4r does not have."""
        if self.layer.settings.get(key, [0]) not in ([0], [], ""):
            raise InputError(f"it has {what} (setting {key}), which d4r does not support")
