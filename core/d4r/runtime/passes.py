"""A frame that the engine's own graph cannot take as it stands goes through other graphs, in turn.

Effects that move pixels need the whole picture, while the model before them may have to run in tiles. And a
model for one channel needs another graph for a colour picture.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from d4r.graph import Graph
from d4r.reference import from_unit, to_unit
from d4r.runtime.frames import Frame

if TYPE_CHECKING:
    from d4r.runtime.engine import Engine


class Passes:
    """Between two of them, the picture is on the host, in f32. `owner` releases them."""

    def __init__(
        self, graphs: Sequence[Graph], open_engine: Callable[[Graph], "Engine"], owner: ExitStack
    ) -> None:
        self._engines = [owner.enter_context(open_engine(graph)) for graph in graphs]

    def run(self, frame: Frame) -> None:
        picture = to_unit(frame.source) if self._engines[1:] else frame.source
        for engine in self._engines:
            graph = engine.model.graph
            wanted = (*graph.inputs, *graph.value_names)
            given: dict[str, Any] = {**frame.further, **frame.values}
            picture = engine.run(picture, **{name: each for name, each in given.items() if name in wanted})
        frame.target[...] = from_unit(picture, frame.target.dtype) if self._engines[1:] else picture
