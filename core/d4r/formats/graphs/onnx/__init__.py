"""ONNX models. docs/models.md lists what is understood."""

import posixpath
import re
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED, read_file
from d4r.formats.graphs.arithmetic import Views
from d4r.formats.graphs.onnx import activations, arrays, layers  # noqa: F401 (They fill CONVERTERS.)
from d4r.formats.graphs.onnx.branches import all_graphs, names_read
from d4r.formats.graphs.onnx.functions import inlined
from d4r.formats.graphs.onnx.importer import Importer, Value, needed_nodes, stored_tensors
from d4r.formats.graphs.onnx.tensors import FLOATS, TensorReader
from d4r.formats.graphs.views import View
from d4r.graph import Input, Setting
from d4r.graph.effects import is_value_name
from d4r.model import Model
from d4r.networks.effects import OTHER

OPSETS = range(7, 30)

_MOVES = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Slice")

# ONNX's name for each range of a picture → the factor and term that take 0..1 there.
_RANGES = {"nominalrange_0_255": (255, 0), "normalized_1_1": (2, -1), "nominalrange_16_235": (219, 16)}


def read(path: Path) -> Model:
    content = read_file(path)
    try:
        proto = onnx.ModelProto.FromString(content)
    except (DecodeError, RecursionError):
        raise InputError(DAMAGED) from None
    views, result = convert(inlined(proto), TensorReader(path, len(content)))
    metadata = _metadata(proto)
    licence = metadata.get("model_license") or metadata.get("license")
    return Model(name=path.stem, architecture="ONNX", graph=views.build(result), licence=licence)


def external_files(path: Path) -> list[str]:
    """Name the files that hold a model's weights. `read` says what is wrong with a damaged one."""
    try:
        proto = onnx.ModelProto.FromString(read_file(path))
    except (DecodeError, RecursionError):
        return []
    nodes = [node for body in (proto.graph, *proto.functions) for node in body.node]
    inner = list(all_graphs(nodes))
    nodes += (node for graph in inner for node in graph.node)
    tensors = [each for graph in (proto.graph, *inner) for each in graph.initializer]
    tensors += (each.t for node in nodes for each in node.attribute)
    named = {str(each.value) for tensor in tensors for each in tensor.external_data if each.key == "location"}
    return sorted(posixpath.normpath(each.replace("\\", "/")) for each in named)


def convert(proto: onnx.ModelProto, reader: TensorReader) -> tuple[Views, str]:
    """The network, at whatever size it comes to, and its output."""
    views, output = convert_to_view(proto, reader)
    if output.rank not in (3, 4):
        raise InputError(f"its output has {output.rank} axes, so it is no picture")
    is_last = bool(output.dimensions[-1]) and not output.is_spatial(-1)
    result = views.tensor(output, ("1yxc" if is_last else "1cyx")[-output.rank :])
    factor, term, is_bgr = _convention(proto, proto.graph.output[0])
    result = views.net.affine(result, 1 / factor, -term / factor)
    return views, views.net.pick(result, [2, 1, 0]) if is_bgr else result


def convert_to_view(proto: onnx.ModelProto, reader: TensorReader) -> tuple[Views, View]:
    graph = proto.graph
    opset = next((each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")), None)
    if opset is None or not graph.output:
        raise InputError(DAMAGED)
    if opset not in OPSETS:
        raise InputError(f"it uses opset {opset}, and d4r reads {OPSETS[0]} to {OPSETS[-1]}; export it again")
    nodes = needed_nodes(graph)
    if _is_bytes(graph.output[0]):
        _leave_unrounded(nodes)
    unknown = {name for node in nodes for name in names_read(node)} - stored_tensors(graph).keys()
    inputs = [each for each in graph.input if each.name in unknown]
    if not inputs:
        raise InputError("it has no input; d4r runs networks that take a picture")
    first = max(inputs, key=_likeness_to_a_picture)
    views, layout = _views(first, graph)
    values: dict[str, Value] = {}
    for each in (first, *(each for each in inputs if each is not first)):
        if _is_bytes(each):
            _check_cast_first(nodes, each.name)
        values[each.name] = (
            _picture(proto, views, each, views.net.input, layout)
            if each is first
            else _further(proto, views, each, layout)
        )
    importer = Importer(views, opset, reader, values)
    with np.errstate(all="ignore"):
        output = importer.run(graph, nodes)
    if not isinstance(output, View):
        raise InputError("its output does not depend on the picture")
    return views, output


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """A size that is free is 0."""
    return [max(each.dim_value, 0) for each in value.type.tensor_type.shape.dim]


def _is_number(value: onnx.ValueInfoProto) -> bool:
    sizes = _sizes(value)
    return value.type.tensor_type.HasField("shape") and set(sizes[1:]) <= {1} and sizes[:1] <= [1]


def _likeness_to_a_picture(value: onnx.ValueInfoProto) -> tuple[bool, bool]:
    return not _is_number(value), 1 not in _sizes(value)[-3:]


def _picture(
    proto: onnx.ModelProto, views: Views, value: onnx.ValueInfoProto, tensor: str, layout: str
) -> View:
    factor, term, is_bgr = _convention(proto, value)
    return views.view(
        views.net.affine(views.net.pick(tensor, [2, 1, 0]) if is_bgr else tensor, factor, term), layout
    )


def _further(proto: onnx.ModelProto, views: Views, value: onnx.ValueInfoProto, layout: str) -> View:
    """A number or a plane becomes a value that the user sets by its name. A picture becomes `other`."""
    net, sizes = views.net, _sizes(value)
    name = re.sub(r"\W", "_", str(value.name), flags=re.ASCII)[:58]
    name = name if is_value_name(name) else f"input_{name}"
    if _is_number(value):
        return View(net.add(Setting(name, is_plane=False), net.input), ((),) * len(sizes))
    own = dict(zip(layout, sizes, strict=False))
    if len(sizes) == len(layout) and (own["y"], own["x"]) in (views.sizing.declared, (0, 0)):
        if own["c"] == 1:
            return views.view(net.add(Setting(name), net.input), layout)
        if own["c"] == 3 and OTHER not in net.nodes:
            return _picture(proto, views, value, net.add(Input(3), name=OTHER), layout)
    raise InputError(
        f"its further input {value.name!r:.40} has the shape {sizes!s:.40}; beside its picture, d4r can "
        "give a network numbers, planes filled with one number, and one more RGB picture of the same size"
    )


def _is_bytes(picture: onnx.ValueInfoProto) -> bool:
    return bool(picture.type.tensor_type.elem_type == onnx.TensorProto.UINT8)


def _check_cast_first(nodes: list[onnx.NodeProto], picture: str) -> None:
    """Arithmetic on bytes would wrap and round, unlike d4r's."""
    in_bytes = {picture}
    for node in nodes:
        if in_bytes.intersection(names_read(node)) and node.op_type not in ("Cast", "Shape"):
            if node.op_type not in _MOVES:
                raise InputError(f"it does {node.op_type!s:.40} on bytes; export it with floats as its input")
            in_bytes.update(node.output)


def _leave_unrounded(nodes: list[onnx.NodeProto]) -> None:
    """Take out the last conversion to bytes, since d4r rounds the result to its file's own depth."""
    wanted = nodes[-1].output[:1] if nodes else []
    for node in reversed(nodes):
        if node.output[:1] == wanted and node.op_type in ("Cast", "Round", "Clip", *_MOVES):
            if node.op_type in ("Cast", "Round"):
                node.op_type = "Identity"
            wanted = node.input[:1]


def _views(picture: onnx.ValueInfoProto, graph: onnx.GraphProto) -> tuple[Views, str]:
    described = picture.type.tensor_type
    if described.elem_type not in FLOATS and not _is_bytes(picture):
        raise InputError("its input is of neither floats nor bytes; export it without the conversion")
    sizes = _sizes(picture) or [0] * 4
    if len(sizes) not in (3, 4):
        raise InputError(f"its input has {len(sizes)} axes, so it is no picture")
    layout = "1cyx"[-len(sizes) :]
    if sizes[-1] in (1, 3, 4) and not 1 <= sizes[-3] <= 4 and (not sizes[-3] or sizes[-3] > sizes[-1] * 3):
        layout = "1yxc"[-len(sizes) :]
    channels, height, width = (sizes[layout.index(letter)] for letter in "cyx")
    if not channels:
        weights = {each.name: each.dims for each in graph.initializer}
        kernels = (
            weights.get(name, ()) for node in graph.node if node.op_type == "Conv" for name in node.input[1:2]
        )
        channels = next((dims[1] for dims in kernels if len(dims) == 4), 3)
        channels = channels if channels in (1, 4) else 3
    return Views(channels, (height, width) if height and width else None), layout


def _metadata(proto: onnx.ModelProto) -> dict[str, str]:
    return {str(each.key).lower(): str(each.value) for each in proto.metadata_props}


def _convention(proto: onnx.ModelProto, picture: onnx.ValueInfoProto) -> tuple[float, float, bool]:
    """The factor and term that take 0..1 to its range, and whether it is BGR."""
    metadata = _metadata(proto) if picture.type.denotation == "IMAGE" else {}
    plain = (255, 0) if _is_bytes(picture) else (1, 0)
    factor, term = _RANGES.get(metadata.get("image.nominalpixelrange", "").lower(), plain)
    return factor, term, metadata.get("image.bitmappixelformat", "").lower() == "bgr8"
