"""Walks an ONNX graph. Each value is a constant, an array that follows from sizes, or a view of a picture."""

import heapq
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper

from d4r.errors import InputError
from d4r.formats.elements import as_floats
from d4r.formats.graphs.arithmetic import Views
from d4r.formats.graphs.converting import Conversion, Converters, node_context
from d4r.formats.graphs.infer_lengths import Trial
from d4r.formats.graphs.onnx.branches import SIZE_DECIDES, all_graphs, branch, decide, either, names_read
from d4r.formats.graphs.onnx.folding import FOLDED, ConstantFolder, Sized, at_size
from d4r.formats.graphs.onnx.tensors import TensorReader
from d4r.formats.graphs.ramps import as_ramp
from d4r.formats.graphs.views import Array, Operand, View
from d4r.graph.graph import MAX_NODES
from d4r.graph.ops import Floats

Value = Array | Sized | View

CONVERTERS = Converters()
"""Only the nodes that take a picture have converters."""
converts = CONVERTERS.register

_TYPE_OR_SIZE_ONLY = {"Shape": 0, "CastLike": 1}
"""The input whose values these do not read."""


class NodeCall(Conversion):
    inputs: Sequence[Value | None]

    def __init__(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None], views: Views, opset: int, samples: bool
    ) -> None:
        super().__init__(inputs, views)
        self._samples = samples
        self.op, self.outputs, self.opset = node.op_type, len(node.output), opset
        self._attributes = {each.name: each for each in node.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        value = helper.get_attribute_value(self._attributes[name]) if name in self._attributes else default
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def has(self, place: int) -> bool:
        """Empty arrays stand for inputs that were left out, too."""
        value = self.inputs[place] if place < len(self.inputs) else None
        return value is not None and not (isinstance(value, np.ndarray) and value.size == 0)

    def picture(self) -> str:
        """The first input, as N×C×H×W."""
        return self.views.tensor(self.view(), "1cyx")

    def sized(self, place: int, attribute: str | None = None) -> Callable[[Trial], Array]:
        """An input that may depend on the picture's size. Earlier opsets had it as an attribute."""
        value = self.inputs[place] if self.has(place) else self.attribute(attribute or "")
        if isinstance(value, View):
            raise InputError(f"its input {place + 1} must be a constant, and is computed from the picture")
        if value is None:
            raise InputError(f"its input {place + 1} is missing")
        return lambda trial: at_size(value if isinstance(value, Sized) else np.asarray(value), trial)

    def element(self, place: int, index: int, attribute: str | None = None) -> Callable[[Trial], int]:
        at = self.sized(place, attribute)
        return lambda trial: int(at(trial)[index])

    def constant(self, place: int, attribute: str | None = None, default: Any = None) -> Array:
        if default is not None and not self.has(place) and attribute not in self._attributes:
            return np.asarray(default)
        at = self.sized(place, attribute)
        value = at(self.sizing.typical)
        if (
            self.has(place)
            and isinstance(self.inputs[place], Sized)
            and not all(np.array_equal(at(each), value) for each in self.sizing.trials())
        ):
            raise InputError(f"its input {place + 1} depends on the picture's size")
        return value

    def integers(self, place: int, attribute: str | None = None, default: Any = None) -> list[int]:
        return [int(each) for each in self.constant(place, attribute, default).ravel()]

    def floats(self, place: int) -> Floats:
        return as_floats(self.constant(place))

    def operand(self, place: int) -> Operand:
        value = self.inputs[place]
        if isinstance(value, View):
            return value
        like = next((each for each in self.inputs if isinstance(each, View)), None)
        if like and value is not None and (ramp := self.ramp(value, like)):
            return ramp
        return self.floats(place)

    def ramp(self, value: Array | Sized, like: View) -> View | None:
        """Return a view of an array that is made of coordinates or sizes.

        In a file of one size, only a network that samples shows how those go on beyond that size.
        """
        if isinstance(value, Sized) if not self.sizing.declared else self._samples:
            return as_ramp(self.views, partial(at_size, value), like)
        return None


def stored_tensors(graph: onnx.GraphProto) -> dict[str, Any]:
    sparse = {each.values.name: each for each in graph.sparse_initializer}
    return sparse | {each.name: each for each in graph.initializer}


def needed_nodes(graph: onnx.GraphProto, outputs: int = 1) -> list[onnx.NodeProto]:
    """List the nodes that the first outputs depend on, in the file's order as far as that can be run."""
    if (count := sum(len(each.node) for each in (graph, *all_graphs(graph.node)))) > MAX_NODES:
        raise InputError(f"it has {count} nodes; the limit is {MAX_NODES}")
    made = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    sorter, seen = TopologicalSorter[int](), set()
    waiting = [made[each.name] for each in graph.output[:outputs] if each.name in made]
    while waiting:
        if (at := waiting.pop()) not in seen:
            seen.add(at)
            earlier = [made[name] for name in names_read(graph.node[at]) if name in made]
            sorter.add(at, *earlier)
            waiting += earlier
    try:
        sorter.prepare()
    except CycleError as error:
        raise InputError(
            f"the graph has a cycle, at node {_label(graph.node[error.args[1][0]])!r:.80}"
        ) from None
    nodes, ready = [], list[int]()
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        sorter.done(at := heapq.heappop(ready))
        nodes.append(graph.node[at])
    return nodes


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def _refuse_attention(node: onnx.NodeProto, pictures: set[str]) -> None:
    """This is looked for first, since the reshapes before it would be blamed otherwise."""
    is_product = (
        node.op_type in ("MatMul", "Gemm", "Einsum") and sum(each in pictures for each in node.input[:2]) > 1
    )
    if is_product or str(node.op_type).endswith("Attention"):
        raise InputError(
            f"it has attention (node {_label(node)!r:.80}), which d4r does not read from ONNX. Give its "
            "checkpoint instead, the .pth or .safetensors file: d4r runs SwinIR, HAT, DRCT, SRFormer, DAT, "
            "RGT and OmniSR from that"
        )


def _check_supported(nodes: Iterable[onnx.NodeProto], pictures: set[str]) -> None:
    """Whether an If gives a picture is not known yet, so what follows one is checked again in its turn."""
    missing, undecided = set(), set[str]()
    for node in nodes:
        is_standard = node.domain in ("", "ai.onnx")
        read = {name for at, name in enumerate(node.input) if at != _TYPE_OR_SIZE_ONLY.get(node.op_type)}
        has_converter, folds = node.op_type in CONVERTERS, node.op_type in {*FOLDED, "Constant", "Shape"}
        if node.op_type == "If" or (undecided & read and not pictures & read):
            undecided.update(filter(None, node.output))
            known = has_converter or folds or node.op_type == "If"
        elif pictures & read:
            pictures.update(filter(None, node.output))
            known = has_converter
            _refuse_attention(node, pictures)
        else:
            known = folds
        if not (is_standard and known):
            missing.add(
                f"{node.op_type!s:.40}" if is_standard else f"{node.domain!s:.40}.{node.op_type!s:.40}"
            )
    if missing:
        raise InputError(f"it uses operations that d4r does not have: {', '.join(sorted(missing)):.1000}")


class Importer:
    def __init__(self, views: Views, opset: int, reader: TensorReader, inputs: dict[str, Value]) -> None:
        self._views, self._opset, self._reader, self._values = views, opset, reader, inputs
        self._folder = ConstantFolder(opset, lambda: reader.bytes_read)
        self._samples = False

    def run(self, graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> Value | None:
        self._samples = any(node.op_type == "GridSample" for node in nodes)
        self._run(graph, nodes, self._values)
        self._views.net.label = None
        return self._values.get(graph.output[0].name)

    def _run(
        self, graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], values: MutableMapping[str, Value]
    ) -> None:
        stored = stored_tensors(graph)

        def check(nodes: Sequence[onnx.NodeProto]) -> None:
            names = (name for node in nodes for name in node.input)
            _check_supported(nodes, {name for name in names if isinstance(values.get(name), View)})

        check(nodes)
        for node in nodes:
            check([node])
            self._views.net.label = label = _label(node)
            with node_context(f"node {label!r:.80} ({node.op_type!s:.40})"):
                for name in names_read(node):
                    if name not in values:
                        if name not in stored:
                            raise InputError(f"nothing gives its input {name!r:.80}")
                        values[name] = self._reader.read(stored[name])
                if node.op_type == "If":
                    results: Value | list[Value] = self._choose(node, values)
                else:
                    results = self._convert(node, [values[name] if name else None for name in node.input])
            values.update(zip(node.output, results if isinstance(results, list) else [results], strict=False))

    def _choose(self, node: onnx.NodeProto, values: MutableMapping[str, Value]) -> list[Value]:
        condition, sizing = values[node.input[0]], self._views.sizing
        if (holds := decide(node, condition, sizing)) is not None:
            return self._branch(branch(node, holds), values)
        assert isinstance(condition, Sized)
        graphs = [branch(node, False), branch(node, True)]
        try:
            choices = [self._branch(graph, values) for graph in graphs]
        except InputError as error:
            raise InputError(f"{SIZE_DECIDES} ({error})") from None
        return [either(condition, pair, sizing) for pair in zip(*choices, strict=True)]

    def _branch(self, graph: onnx.GraphProto, outer: MutableMapping[str, Value]) -> list[Value]:
        own: dict[str, Value] = {
            name: self._reader.read(each) for name, each in stored_tensors(graph).items()
        }
        values = ChainMap(own, outer)
        self._run(graph, needed_nodes(graph, len(graph.output)), values)
        return [values[each.name] for each in graph.output]

    def _convert(self, node: onnx.NodeProto, inputs: list[Any]) -> Value | list[Any]:
        call = NodeCall(node, inputs, self._views, self._opset, self._samples)
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self._reader.read(value)
            return np.array(value, np.float32 if "float" in node.attribute[0].name else np.int64)
        if node.op_type == "Shape":
            return self._shape(inputs[0], slice(call.attribute("start"), call.attribute("end")))
        if node.op_type == "CastLike" and isinstance(inputs[1], View):
            inputs[1] = np.zeros(1, np.float32)
        if any(isinstance(each, View) for each in inputs):
            self._views.overhangs.measured.update(
                *(each.tensors for each in inputs if isinstance(each, Sized))
            )
            return CONVERTERS[node.op_type](call)
        return self._folder.fold(node, inputs, self._views.sizing.typical)

    def _shape(self, value: Value, part: slice) -> Value:
        views, typical = self._views, self._views.sizing.typical
        if isinstance(value, View):
            varies = np.array([value.is_spatial(axis) for axis in range(value.rank)], bool)[part]
            return Sized(
                lambda trial: np.array(views.shape(value, trial)[part], np.int64),
                varies,
                frozenset([value.tensor]),
            ).simplest(typical)
        if isinstance(value, Sized) and value.varies is None:
            return Sized(
                lambda trial: np.array(value.at(trial).shape[part], np.int64),
                None,
                value.tensors,
                value.depth + 1,
            )
        return np.array(at_size(value, typical).shape[part], np.int64)
