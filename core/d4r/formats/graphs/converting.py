"""What the ONNX and ncnn importers share in converting one node."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from d4r.errors import InputError
from d4r.formats.graphs.arithmetic import Views
from d4r.formats.graphs.views import Operand, View

Converter = Callable[[Any], Operand | list[Any]]
Marked = TypeVar("Marked", bound=Converter)


class Converters(dict[str, Converter]):
    """One format's converters, by the name of the operation."""

    def register(self, *names: str) -> Callable[[Marked], Marked]:
        def mark(converter: Marked) -> Marked:
            self.update(dict.fromkeys(names, converter))
            return converter

        return mark


class Conversion:
    """A node's inputs, and the network that its converter adds to."""

    def __init__(self, inputs: Sequence[Any], views: Views) -> None:
        self.inputs, self.views, self.net, self.sizing = inputs, views, views.net, views.sizing

    def view(self, place: int = 0) -> View:
        if not isinstance(value := self.inputs[place], View):
            raise InputError(f"its input {place + 1} must come from the picture")
        return value


@contextmanager
def node_context(node: str) -> Iterator[None]:
    """Errors begin with the file's own name for the node. Its numbers may be anything at all."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{node}: {re.sub(r'^layer .*?.: ', '', str(error))}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{node} has inputs or settings that do not fit together") from None
