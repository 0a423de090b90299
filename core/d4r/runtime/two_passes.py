"""Effects that move pixels need the whole picture. A model before them may have to run in tiles first."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from d4r.graph import Graph
from d4r.reference import from_unit, to_unit
from d4r.runtime.frames import Frame

if TYPE_CHECKING:
    from d4r.runtime.engine import Engine


class TwoPasses:
    """Between the two, the picture is on the host, in f32. `owner` releases them."""

    def __init__(
        self, halves: tuple[Graph, Graph], open_engine: Callable[[Graph], "Engine"], owner: ExitStack
    ) -> None:
        self._engines = [owner.enter_context(open_engine(graph)) for graph in halves]

    def run(self, frame: Frame) -> None:
        picture = to_unit(frame.source)
        for engine in self._engines:
            graph = engine.model.graph
            wanted = (*graph.inputs, *graph.value_names)
            given: dict[str, Any] = {**frame.further, **frame.values}
            picture = engine.run(picture, **{name: each for name, each in given.items() if name in wanted})
        frame.target[...] = from_unit(picture, frame.target.dtype)
