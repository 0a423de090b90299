"""Turns one target's executable into the records of the C host, with conversions from the caller's images."""

import math
import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from d4r import executable as plain
from d4r.compiler import Compiler, Limits, Plan, Precision, Signature, Stage
from d4r.compiler.plan import BINDING_ALIGNMENT
from d4r.errors import InputError
from d4r.exports.c.file import (
    Binding,
    Buffer,
    Dispatch,
    Format,
    Needs,
    Number,
    Piece,
    Port,
    Rule,
    Shader,
    Variant,
    When,
)
from d4r.exports.c.formats import formats_for, packing_of
from d4r.exports.c.rules import Rules
from d4r.graph.shapes import GRIDS, Size
from d4r.graph.temporal import LEAST_RATIOS
from d4r_kernels.frame import frame_bytes
from d4r_kernels.index import round_up
from d4r_kernels.repack import Packing, Repack
from d4r_shaders import Target

PORTS = ("color", "motion", "depth", "other", "output")
"""These are in the order of `d4r_port`."""
_FIRST_BUFFERS = ("constants", "values", "overflow", "weights")
_LIMITS = Limits(buffer=1 << 31, grid=Target().grid_size)
"""Kernels count bytes in a u32, and Vulkan promises no more workgroups."""


def variant(
    name: str, compiler: Compiler, signature: Signature, precision: Precision, rules: Rules
) -> Variant:
    """A temporal model's signature has the largest render size."""
    ratios, small = [signature.io.least_ratio], signature.sizes.input
    if ratios == [LEAST_RATIOS[-1]]:
        # The reconstruction has a faster kernel for the render sizes that it enlarges more.
        ratios.insert(0, LEAST_RATIOS[0])
        width, height = GRIDS["reconstruction"].size(signature.sizes)
        small = int(width / LEAST_RATIOS[0]), int(height / LEAST_RATIOS[0])
    plans = [
        compiler.plan(signature.graph, precision, signature.io._replace(least_ratio=each), signature.wide)
        for each in ratios
    ]
    return _Builder(compiler, signature, rules, plans).variant(name, small)


class _Builder:
    """All the plans have the same buffers and weights, and differ in a few kernels."""

    def __init__(self, compiler: Compiler, signature: Signature, rules: Rules, plans: Sequence[Plan]) -> None:
        self._compiler, self._signature, self._rules, self._plans = compiler, signature, rules, plans
        self._executables = [compiler.compile(each, signature, Limits()) for each in plans]
        self._first = first = self._executables[0]
        assert all(each.buffers == first.buffers for each in self._executables)
        needs = Limits(0, max(each.size for each in first.buffers), 0, 0)
        launches = [each for segment in first.segments for batch in segment.batches for each in batch]
        if passed := _LIMITS.passed_by(needs._replace(grid=max(max(each.grid) for each in launches))):
            raise InputError(f"the C host does not tile, and this would pass {passed}; give a smaller --size")
        self._shaders: dict[Shader, int] = {}
        self._sizes: dict[Hashable, int] = dict.fromkeys(_FIRST_BUFFERS, 16)
        """Each buffer goes by its role, its number in the executable, or what else it is for."""
        self._sizes["weights"] = max(len(plans[0].weights[0]), 16)
        self._sizes["values"] = frame_bytes(len(signature.graph.value_names))
        self._optional: set[Hashable] = set()
        self._constants, self._words = bytearray(), list[Rule]()

    def variant(self, name: str, small: Size) -> Variant:
        dispatches = list(self._dispatches())
        setup = [self._launch(self._first, each, {}) for each in self._first.setup]
        ports = tuple(map(self._port, PORTS))
        self._sizes["constants"] = len(self._constants)
        twins: dict[Hashable, int] = dict(self._first.twin_of.items())
        keys = list(self._sizes)
        buffers = [
            Buffer(size, keys.index(twins.get(key, key)), key in self._optional)
            for key, size in self._sizes.items()
        ]
        graph = self._signature.graph
        return Variant(
            needs=self._needs(name),
            has_large_motion=graph.is_temporal and graph.shapes["motion"].grid == GRIDS["output"],
            small_size=small,
            ports=ports,
            shaders=list(self._shaders),
            buffers=buffers,
            constants=bytes(self._constants),
            rules=self._words,
            weights=self._weights(),
            setup=setup,
            dispatches=dispatches,
        )

    def _needs(self, name: str) -> Needs:
        target = self._compiler.target
        kernels = [each for plan in self._plans for each in plan.kernels.values()]
        # A card that has half tiles has whole ones too.
        units = next(
            (each.matrix for each in kernels if each.matrix not in (None, target.matrix)), target.matrix
        )
        return Needs(
            name,
            target.software,
            target.has_f16,
            target.workgroup_memory,
            workgroup_size=max(128, *(each.workgroup_size for each in kernels)),
            bindings=max(each.bindings - each.uniforms.bit_count() for each in self._shaders),
            matrix=(units.m, units.n, units.k, units.subgroup_size, units.operand_registers)
            if units
            else (0, 0, 0, 0, 0),
        )

    def _weights(self) -> list[Piece]:
        content, offsets = self._plans[0].weights
        starts = sorted({*offsets.values(), len(content)})
        return [Piece(start, content[start:end]) for start, end in pairwise(starts)]

    def _bound(self, key: Hashable, offset: int, size: int) -> Binding:
        """The buffer grows to hold the range."""
        self._sizes[key] = max(self._sizes.get(key, 0), offset + size)
        return Binding(list(self._sizes).index(key), offset, size)

    def _key(self, buffer: int, pool: str | None = None) -> Hashable:
        """A temporal model's inputs arrive before its first launch, so their pool is no one's scratch."""
        role = self._first.buffers[buffer].role
        return pool if pool == "inputs" else role if role in _FIRST_BUFFERS else buffer

    def _block(self, content: bytes, rules: Iterable[Rule]) -> Binding:
        """Add a launch's `sizes` to the constants."""
        offset = len(self._constants)
        self._constants += content.ljust(round_up(len(content), BINDING_ALIGNMENT), b"\0")
        for word, number in rules:
            struct.pack_into("<I", self._constants, offset + 4 * word, number.table[-1])
            self._words += [Rule(offset // 4 + word, number)] * (len(number.table) > 1)
        return self._bound("constants", offset, len(content))

    def _shader(self, shader: plain.Shader) -> int:
        uniforms = sum(each.uniform << at for at, each in enumerate(shader.buffers))
        subgroup_size = shader.matrix.subgroup_size if shader.matrix else 0
        record = Shader(shader.code, len(shader.buffers), uniforms, subgroup_size)
        return self._shaders.setdefault(record, len(self._shaders))

    def _dispatches(self) -> Iterator[Dispatch]:
        """The host copies a temporal model's inputs to where the kernels read them, so those launches go."""
        graph = self._signature.graph
        needless = {f"copy in {name}" for name in graph.inputs if graph.is_temporal}
        forms = []
        for plan, executable in zip(self._plans, self._executables, strict=True):
            (segment,), stages = executable.segments, {each.name: each for each in plan.stages}
            launches = [each for batch in segment.batches for each in batch if each.label not in needless]
            forms.append([(executable, each, stages) for each in launches])
        for alike in zip(*forms, strict=True):
            if len({executable.shaders[each.shader].key for executable, each, _ in alike}) == 1:
                yield self._launch(*alike[0])
            else:
                for form, when in zip(alike, (When.SMALL, When.LARGE), strict=True):
                    yield self._launch(*form)._replace(when=when)

    def _launch(
        self, executable: plain.Executable, launch: plain.Dispatch, stages: Mapping[str, Stage]
    ) -> Dispatch:
        shader, stage = executable.shaders[launch.shader], stages.get(launch.label)
        bindings = []
        for parameter, (buffer, offset, size) in zip(shader.buffers, launch.bindings, strict=True):
            if parameter.name == "sizes":
                block = executable.buffers[buffer].content[offset : offset + size]
                bindings.append(self._block(block, self._rules.of_stage(stage) if stage else ()))
            else:
                bindings.append(self._bound(self._key(buffer, parameter.name), offset, size))
        grid = self._rules.grid(stage.schedule, stage.grid) if stage else map(Number.fixed, launch.grid)
        return Dispatch(self._shader(shader), When.ALWAYS, tuple(grid), bindings)

    def _port(self, port: str) -> Port:
        graph, first = self._signature.graph, self._first
        name = {"color": graph.input, "output": graph.output}.get(port, port)
        is_pooled = graph.is_temporal and port != "output"
        ends = first.tensors if is_pooled else (*first.inputs, *first.outputs)
        array = next((each for each in ends if each.name == name), None)
        if array is None or name not in dict(self._signature.arrays):
            return Port(Number.fixed(0), Number.fixed(0), [])
        grid, own = graph.shapes[name].grid, packing_of(array.element, array.shape[2])
        texels, size = round_up(math.prod(array.shape[:2]), 4), self._rules.size(grid)
        pool = getattr(self._plans[0].stored[name].tensor, "pool", None)
        home = self._bound(self._key(array.buffer, pool), array.offset, round_up(texels * own.size, 16))
        is_output, groups = port == "output", self._rules.grid(Repack(Target(), own, own), grid)
        block = self._block(bytes(32), map(Rule, (0, 4, 5), (groups[0], *size)))
        inner, outer = ("source", "result") if is_output else ("result", "source")

        def conversion(packing: Packing, given: Binding | None) -> list[Dispatch]:
            """Without a buffer, the caller's texels are in an image."""
            schedule = Repack(Target(), *((own, packing) if is_output else (packing, own)))
            if not given:
                schedule = replace(schedule, image="result" if is_output else "source")
            shader, ranges = self._compiler.code.shader(schedule.kernel), {"sizes": block, inner: home}
            ranges |= {outer: given} if given else {}
            bindings = [ranges[each.name] for each in shader.buffers]
            return [Dispatch(self._shader(shader), When.ALWAYS, groups, bindings)]

        formats = []
        for number, packing, aspects, suits_views in formats_for(port, array.element):
            given, converted = home, []
            if packing != own:
                self._optional.add(key := (port, packing.size))
                converted = conversion(
                    packing, given := self._bound(key, 0, round_up(texels * packing.size, 16))
                )
            viewed = conversion(packing, None) if suits_views else []
            formats.append(
                Format(number, aspects, packing.size, given.buffer, given.offset, converted, viewed)
            )
        return Port(*size, formats)
