"""A static site that runs a model on WebGPU."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files
from importlib.resources.abc import Traversable
from itertools import product
from typing import Any

from d4r.compiler import IoTypes, Precision, make_plan
from d4r.compiler.plan import packed
from d4r.engine.rounding_trials import wide_operations
from d4r.engine.values import FRAMES_A_SECOND, NamedValues
from d4r.exports.web.graphs import alpha_graph, colour_graph
from d4r.exports.web.program import describe
from d4r.graph import Graph
from d4r.model import Model
from d4r.networks.series import has_styling
from d4r_kernels.frame import frame_bytes, frame_fields
from d4r_shaders import Kernel
from d4r_shaders.known_targets import WEBGPU
from d4r_shaders.wgsl import emit_wgsl

_VERSION = 1
"""The module reads only a model of its own version."""
_TARGETS = {"gpu": WEBGPU, "software": replace(WEBGPU, software=True)}
_FIRST_CHANNELS = {"colour": 0, "alpha": 3}


def site(model: Model, values: Mapping[str, float] = {}) -> dict[str, bytes]:
    """Return the files by name. The `values` become the defaults of the model's named values."""
    exported = {f"model/{name}": content for name, content in _ModelFiles(model, values).files.items()}
    return dict(_sources(files("d4r_hosts") / "web")) | exported


def _sources(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _sources(each, f"{prefix}{each.name}/")
        else:
            yield prefix + each.name, each.read_bytes()


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class _ModelFiles:
    """A program for each plane, kind of device and precision. They share their kernels and weights."""

    def __init__(self, model: Model, values: Mapping[str, float]) -> None:
        colour, named = colour_graph(model), NamedValues(model, ())
        defaults = named.read(values)
        graphs = {"colour": colour} | ({} if colour.output_channels == 4 else {"alpha": alpha_graph(colour)})
        self.files: dict[str, bytes] = {}
        self._weights, self._offsets = bytearray(), dict[bytes, int]()
        self._wide = wide_operations(model)
        for (plane, graph), device in product(graphs.items(), _TARGETS):
            for precision in ("f16", "f32"):
                program = self._program(graph, plane, device, precision)
                self.files[f"{plane}-{device}-{precision}.json"] = _json(program)
                if not any("overflow" in step["bindings"] for step in program["steps"]):
                    break
        is_styled = has_styling(colour.nodes)
        self.files["weights.bin"] = bytes(self._weights)
        self.files["model.json"] = _json(
            {
                "version": _VERSION,
                "name": model.name,
                "architecture": model.architecture,
                "licence": model.licence,
                "scale": model.scale,
                "channels": [colour.input_channels, colour.output_channels],
                "keepsGrey": colour.input_channels == colour.output_channels == 3 and not is_styled,
                "values": {name: defaults[name] for name in colour.value_names},
                "divisors": list(named.divisors),
                "framesASecond": FRAMES_A_SECOND,
                "weightBytes": len(self._weights),
            }
        )

    def _program(self, graph: Graph, plane: str, device: str, precision: Precision) -> dict[str, Any]:
        target, names = _TARGETS[device], graph.value_names
        plan = make_plan(graph, target, precision, IoTypes.of(graph, "uint8"), wide=self._wide)
        return describe(plan, target, _FIRST_CHANNELS[plane], self._kernel_file, self._weights_offset) | {
            "frameBytes": frame_bytes(len(names)),
            "values": {name[1:]: offset for name, offset, _ in frame_fields(names) if name[0] == "$"},
        }

    def _kernel_file(self, kernel: Kernel) -> str:
        if (name := f"kernels/{kernel.name}_{kernel.key}.wgsl") not in self.files:
            self.files[name] = emit_wgsl(kernel).encode()
        return name

    def _weights_offset(self, data: bytes) -> int:
        if data not in self._offsets:
            self._offsets[data] = len(self._weights)
            self._weights += packed([data])[0]
        return self._offsets[data]
