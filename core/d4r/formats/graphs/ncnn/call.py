"""A layer with its inputs. ncnn's arrays have no batch: a picture is channels, rows and columns."""

from collections.abc import Callable, Sequence

from d4r.errors import InputError
from d4r.formats.graphs.arithmetic import Views
from d4r.formats.graphs.converting import Conversion, Converters
from d4r.formats.graphs.infer_lengths import Trial
from d4r.formats.graphs.ncnn.expressions import evaluate
from d4r.formats.graphs.ncnn.param import ParamLayer
from d4r.formats.graphs.ncnn.weights import WeightReader
from d4r.formats.graphs.views import Operand, View
from d4r.graph.shapes import Shape

CONVERTERS = Converters()
converts = CONVERTERS.register

UNSET = -233
"""ncnn's mark for a number that is left to be worked out."""


class LayerCall(Conversion):
    inputs: Sequence[Operand]

    def __init__(
        self, layer: ParamLayer, inputs: Sequence[Operand], weights: WeightReader, views: Views
    ) -> None:
        super().__init__(inputs, views)
        self.layer, self.weights = layer, weights

    def picture(self, place: int = 0) -> str:
        return self.views.tensor(self.inputs[place], "cyx")

    def reference(self) -> Shape:
        """The shape of the second input, which some layers take only for its size."""
        self.views.overhangs.measured.add(tensor := self.picture(1))
        return self.net.shapes[tensor]

    def shapes(self, trial: Trial) -> list[tuple[int, ...]]:
        return [
            self.views.shape(each, trial) if isinstance(each, View) else each.shape for each in self.inputs
        ]

    def sizes(self, key: int) -> Callable[[Trial], list[int]]:
        """A setting that is an expression."""
        self.views.overhangs.measured.update(each.tensor for each in self.inputs if isinstance(each, View))
        return lambda trial: evaluate(self.layer.texts[key], self.shapes(trial))

    def refuse(self, key: int, what: str) -> None:
        """Raise an error if a setting is used, since it asks for something that d4r does not have."""
        if any(self.layer.stored(key)):
            raise InputError(f"it has {what} (setting {key}), which d4r does not support")
