"""ncnn models: a .param or .param.bin that lists the layers, and a .bin with their weights."""

from itertools import product
from pathlib import Path

import numpy as np

from d4r.errors import InputError
from d4r.formats.archive import read_file
from d4r.formats.graphs import NCNN_BINARY_MAGIC
from d4r.formats.graphs.arithmetic import Views
from d4r.formats.graphs.converting import node_context
from d4r.formats.graphs.ncnn import activations, arrays, layers  # noqa: F401 (They fill CONVERTERS.)
from d4r.formats.graphs.ncnn.binary import parse_binary
from d4r.formats.graphs.ncnn.call import CONVERTERS, LayerCall
from d4r.formats.graphs.ncnn.param import ParamLayer, parse
from d4r.formats.graphs.ncnn.weights import WeightReader
from d4r.formats.graphs.views import Operand, View
from d4r.formats.placeholders import refuse_placeholder
from d4r.model import Model


def read(param: Path, weights: Path) -> Model:
    refuse_placeholder(param, param.name)
    content = read_file(param)
    listed = parse_binary(content) if content.startswith(NCNN_BINARY_MAGIC) else parse(content)
    if missing := {f"{layer.kind:.40}" for layer in listed} - {*CONVERTERS, "Input"}:
        raise InputError(f"it uses layers that d4r does not have: {', '.join(sorted(missing)):.1000}")
    if weights == param:
        raise InputError(
            "it lists an ncnn model's layers; name it NAME.param.bin, beside the weights' NAME.bin"
        )
    if not weights.is_file():
        raise InputError(f"its weights must lie beside it, as {weights.name}")
    refuse_placeholder(weights, weights.name, may_be_empty=True)
    views, result = convert(listed, read_file(weights))
    return Model(name=weights.stem, architecture="ncnn", graph=views.build(result))


def convert(listed: list[ParamLayer], content: bytes) -> tuple[Views, str]:
    """The network, at whatever size it comes to, and its output."""
    listed = _with_needed_inputs(listed)
    inputs = [layer for layer in listed if layer.kind == "Input"]
    if len(inputs) != 1:
        raise InputError(f"it has {len(inputs)} inputs; d4r runs networks that take one picture")
    height, width, channels = (inputs[0].whole(key) for key in (1, 0, 2))
    declared, failures = (height, width) if min(height, width) > 0 else None, []
    # ncnn ignores what the Input says, and most files leave the channels unsaid, so the weights tell.
    counts = dict.fromkeys([channels, 3, 1, 4] if channels > 0 else [3, 1, 4])
    for size, count in product(dict.fromkeys([declared, None]), counts):
        try:
            return _convert(listed, WeightReader(content), Views(count, size))
        except InputError as error:
            failures.append(error)
    raise next((each for each in failures if "channels" not in str(each)), failures[0])


def _with_needed_inputs(listed: list[ParamLayer]) -> list[ParamLayer]:
    """An Input that nothing reads is dropped. A file with none takes the picture in its first blob."""
    read = [name for layer in listed for name in layer.inputs]
    if read and not any(layer.kind == "Input" for layer in listed):
        return [ParamLayer("Input", "input", 0, [], read[:1], {}, {}), *listed]
    used = set(read)
    return [
        layer for layer in listed if layer.kind != "Input" or not used or used.intersection(layer.outputs)
    ]


def _convert(listed: list[ParamLayer], weights: WeightReader, views: Views) -> tuple[Views, str]:
    blobs: dict[str, Operand] = {}
    for layer in listed:
        views.net.label = layer.name
        line = f", line {layer.line}" if layer.line else ""
        with (
            node_context(f"layer {layer.name!r:.80} ({layer.kind}{line})"),
            np.errstate(all="ignore"),
        ):
            for name in layer.inputs:
                if name not in blobs:
                    raise InputError(f"no earlier layer gives its input {name!r:.80}")
            call = LayerCall(layer, [blobs[name] for name in layer.inputs], weights, views)
            results = (
                views.view(views.net.input, "cyx") if layer.kind == "Input" else CONVERTERS[layer.kind](call)
            )
            blobs.update(zip(layer.outputs, results if isinstance(results, list) else [results], strict=True))
    weights.check_rest()
    read = {name for layer in listed for name in layer.inputs}
    ends = [name for layer in reversed(listed) for name in layer.outputs if name not in read]
    # The converters' own names for the output come first, and then the last layer that gives a picture.
    found = (blobs[name] for name in sorted(ends, key=lambda name: name not in ("out0", "output")))
    output = next((each for each in found if isinstance(each, View)), None)
    if output is None:
        raise InputError("its last layer does not give a picture")
    return views, views.tensor(output, "cyx")
