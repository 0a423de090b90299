"""The ways from a convolution's finished tiles to its output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple

from d4r_kernels.elementwise import PARTIAL
from d4r_kernels.fields import Apply, Concatenated, Field, Offset, PerChannel, Site, Sum, Uniform
from d4r_kernels.index import Index, round_up
from d4r_kernels.output import Output
from d4r_kernels.tensors import GROUP, Features
from d4r_shaders import (
    MatrixUnits,
    Shared,
    Tile,
    Value,
    barrier,
    boolean,
    f32x4,
    lane_index,
    load_tile,
    local_index,
    loop,
    map_tiles,
    narrow_tile,
    store_tile,
    subgroup_barrier,
    subgroup_index,
    typed,
    when,
    widen_tile,
    zero_tile,
)


class Block(NamedTuple):
    """The sums that a workgroup finishes between two flushes."""

    units: MatrixUnits
    threads: int
    rows: int
    width: int
    channels: int
    subgroup_tiles: int
    """A subgroup finishes so many tiles of channels, side by side."""


class Corner(NamedTuple):
    """A block's place. Only rows from `top` up to `bottom` are wanted; `y` may have wrapped below 0."""

    x: Index
    y: Value
    top: Value
    bottom: Value

    def wants(self, y: Value) -> Value:
        return y - self.top < self.bottom - self.top


class Operand(NamedTuple):
    """A field of the epilogue that is stored features, from channel `first` on."""

    field: Field
    features: Features
    first: int


class TileWriter(ABC):
    def __init__(self, output: Output, block: Block, first_channel: Index) -> None:
        self.output, self.block, self.first_channel = output, block, first_channel
        output.read_extents()

    @staticmethod
    def workgroup_memory(output: Output, block: Block) -> int:
        return 0

    @abstractmethod
    def put(self, sums: Mapping[int, Tile], corner: Corner, x: Index, channel: Index) -> None:
        """Take finished tiles, by their rows. Rows, x and channel count from the block's corner."""

    def put_row(self, sums: Mapping[Index, Tile], corner: Corner, row: int, x: Index) -> None:
        """Take one row's finished tiles, by their channels."""
        for channel, finished in sums.items():
            self.put({row: finished}, corner, x, channel)

    def start(self, channel: Index) -> Tile:
        """The tile that sums are to start from."""
        return zero_tile()

    def expect(self, corner: Corner, row: int, x: Index, channel: Index) -> None:  # noqa: B027
        """Start the loads for a tile's epilogue, before the tile's last products."""

    def flush(self, corner: Corner) -> None:  # noqa: B027
        """Finish a block. The workgroup must pass a barrier before it puts the next one's tiles."""


class RegisterWriter(TileWriter):
    """Runs the epilogue on the tiles themselves, and stores them straight to the output."""

    def __init__(self, output: Output, block: Block, first_channel: Index) -> None:
        super().__init__(output, block, first_channel)
        self._expected: dict[tuple[Operand, int, Index], Tile] = {}
        self._given: Field = Sum()
        """The field that finished tiles hold."""
        self._held: dict[tuple[Field, Index], Tile] = {}
        assert isinstance(output.tensor, Features)
        self._tensor = output.tensor

    def hold_constants(self, channels: Iterable[Index]) -> None:
        """Load the constants of these tiles now, for all the blocks to come."""
        for field, channel in product(self.output.value.walk(), channels):
            if isinstance(field, PerChannel):
                self._held[field, channel] = self._constants(field, channel)

    def expect(self, corner: Corner, row: int, x: Index, channel: Index) -> None:
        units = self.block.units
        for operand in operands_of(self.output):
            # No branch guards these, so a tile outside the tensor is read from its edge.
            features = operand.features
            inside = (corner.x + x).at_most(features.extent()[2] - units.m)
            first = (self.first_channel + channel + operand.first).at_most(features.depth - units.n)
            self._expected[operand, row, channel] = _load(features, inside, corner.y + row, first)

    def _constants(self, field: PerChannel, channel: Index) -> Tile:
        if held := self._held.get((field, channel)):
            return held
        last_tile = self._tensor.depth - self.block.units.n
        return field.tile((self.first_channel + channel).at_most(last_tile))

    def _operand(self, operand: Operand, corner: Corner, row: int, x: Index, channel: Index) -> Tile:
        early, first = self._expected.pop((operand, row, channel), None), self.first_channel + channel
        return widen_tile(
            early or _load(operand.features, corner.x + x, corner.y + row, first + operand.first)
        )

    def put(self, sums: Mapping[int, Tile], corner: Corner, x: Index, channel: Index) -> None:
        if len(sums) == 1:
            ((row, finished),) = sums.items()
            self.put_row({channel: finished}, corner, row, x)
            return
        with when(self._exists(corner, x, channel)):
            for row, result in self._results(sums, corner, x, channel):
                with when(corner.wants(corner.y + row)):
                    self._store(result, corner, row, x, channel)

    def put_row(self, sums: Mapping[Index, Tile], corner: Corner, row: int, x: Index) -> None:
        """One branch surrounds the tiles, so that they share the work of their addresses."""
        first = next(iter(sums))
        with when(corner.wants(corner.y + row) & self._exists(corner, x, first)):
            for channel, finished in sums.items():
                is_sure = channel is first or self._has_whole_blocks
                with nullcontext() if is_sure else when(self._exists(corner, x, channel)):
                    for _, result in self._results({row: finished}, corner, x, channel):
                        self._store(result, corner, row, x, channel)

    @property
    def _has_whole_blocks(self) -> bool:
        return round_up(self._tensor.channels, self.block.units.n) % self.block.channels == 0

    def _exists(self, corner: Corner, x: Index, channel: Index) -> Value:
        exists = typed(True, boolean)
        if self.block.width > self.block.units.m:
            exists &= (corner.x + x).value < self._tensor.extent()[0]
        if not self._has_whole_blocks:
            exists &= (self.first_channel + channel).value < self._tensor.channels
        return exists

    def _results(
        self, sums: Mapping[int, Tile], corner: Corner, x: Index, channel: Index
    ) -> Iterator[tuple[int, Tile]]:
        """Run the epilogue on each row. All loads come first, so that they wait for memory together."""
        fields = dict.fromkeys(self.output.value.walk())
        site = Site(corner.x + x, Index(), self.first_channel + channel)
        constants = {
            each: self._constants(each, channel)
            for each in fields
            if isinstance(each, PerChannel) and each not in self._given.parts
        }
        uniforms = {each: each.at(site) for each in fields if isinstance(each, Uniform)}
        operands = {
            row: {
                each.field: self._operand(each, corner, row, x, channel) for each in operands_of(self.output)
            }
            for row in sums
        }
        for row, finished in sums.items():
            tiles: dict[Field, Tile] = {self._given: finished, **constants, **operands[row]}  # type: ignore[dict-item]

            def epilogue(*values: Value, keys: Iterable[Field] = tiles) -> Value:
                known = dict(zip((*keys, *uniforms), (*values, *uniforms.values()), strict=True))
                return self.output.value.at(site._replace(known=known))

            yield row, map_tiles(epilogue, *tiles.values())

    def _store(self, result: Tile, corner: Corner, row: int, x: Index, channel: Index) -> None:
        tensor = self._tensor
        at = tensor.address(tensor.pixel(corner.x + x, Index(corner.y + row)), self.first_channel + channel)
        store_tile(narrow_tile(result), tensor.buffer(writable=True), at.value, tensor.pixel_vectors)


class BiasedWriter(RegisterWriter):
    """Has the sums start from the bias, so that the epilogue neither waits for it nor adds it."""

    def __init__(self, output: Output, block: Block, first_channel: Index) -> None:
        super().__init__(output, block, first_channel)
        bias = bias_of(output)
        assert bias
        self._bias, self._given = bias, Apply("add", (Sum(), bias))

    def start(self, channel: Index) -> Tile:
        return self._constants(self._bias, channel)


class SharedWriter(TileWriter):
    """Passes the sums through workgroup memory, for epilogues that must know where each value lies."""

    def __init__(self, output: Output, block: Block, first_channel: Index) -> None:
        super().__init__(output, block, first_channel)
        self._stride = self._pixel_stride(block)
        self._sums = Shared("sums", f32x4, block.rows * block.width * self._stride)

    @staticmethod
    def _pixel_stride(block: Block) -> int:
        return block.channels // 4 | 1

    @staticmethod
    def workgroup_memory(output: Output, block: Block) -> int:
        return block.rows * block.width * SharedWriter._pixel_stride(block) * 16

    def put(self, sums: Mapping[int, Tile], corner: Corner, x: Index, channel: Index) -> None:
        for row, finished in sums.items():
            at = (x + row * self.block.width) * self._stride + channel // 4
            store_tile(finished, self._sums, at.value, self._stride)

    def flush(self, corner: Corner) -> None:
        output, block = self.output, self.block
        runs, vectors = block.width // output.run, output.group_sums // 4
        groups = min(block.channels // output.group_sums, output.groups)
        width = output.extent()[0]
        barrier()
        for item in map(Index, loop(block.rows * runs * groups, start=local_index(), step=block.threads)):
            # Neighbouring threads take what lies side by side in the output.
            if isinstance(output.tensor, Features):
                group, x = item % groups, item // groups % runs * output.run
            else:
                group, x = item // runs % groups, item % runs * output.run
            row = item // (runs * groups)
            x_out, y_out = corner.x + x, corner.y + row.value
            group_out = group + self.first_channel // output.group_sums
            with when(corner.wants(y_out) & (x_out.value < width) & (group_out.value < output.groups)):
                first = (row * block.width + x) * self._stride + group * vectors
                run = [
                    [
                        lane
                        for part in range(vectors)
                        for lane in self._sums[(first + pixel * self._stride + part).value]
                    ]
                    for pixel in range(output.run)
                ]
                output.write(x_out, Index(y_out), group_out, run)


class SubgroupWriter(TileWriter):
    """Each subgroup passes its own sums through workgroup memory, and so can store whole vectors of features.

    Any epilogue suits it, and it needs no barrier of the whole workgroup.
    """

    def __init__(self, output: Output, block: Block, first_channel: Index) -> None:
        super().__init__(output, block, first_channel)
        self.factor: Callable[[int, Index], Value] | None = None
        """If this is set, a pixel's sums are multiplied by what it gives for that row and x."""
        self._sums = Shared("sums", f32x4, self.workgroup_memory(output, block) // 16)
        self._stride = self._pixel_stride(block)
        self._start = Index(subgroup_index()) * (block.units.m * self._stride)
        self._waiting: dict[int, list[Tile]] = {}
        self._place = Index(), Index()

    @staticmethod
    def _pixel_stride(block: Block) -> int:
        return block.subgroup_tiles * block.units.n // 4 | 1

    @staticmethod
    def workgroup_memory(output: Output, block: Block) -> int:
        subgroups = block.threads // block.units.subgroup_size
        return subgroups * block.units.m * SubgroupWriter._pixel_stride(block) * 16

    def put(self, sums: Mapping[int, Tile], corner: Corner, x: Index, channel: Index) -> None:
        if not self._waiting:
            self._place = x, channel
        for row, finished in sums.items():
            self._waiting.setdefault(row, []).append(finished)

    def _items(self, x: Index, channel: Index) -> list[tuple[Index, Index, Index]]:
        """List this lane's vectors, each by its place among the sums, its x and its group."""
        units = self.block.units
        groups = self.block.subgroup_tiles * units.n // GROUP
        items = (Index(lane_index()) + first for first in range(0, units.m * groups, units.subgroup_size))
        first = (self.first_channel + channel) // GROUP
        return [
            (
                self._start + each // groups * self._stride + each % groups * 2,
                x + each // groups,
                first + each % groups,
            )
            for each in items
        ]

    def _row(self, corner: Corner, row: int) -> Index:
        return Index(corner.y + row).at_most(self.output.extent()[1] - 1)

    def read_operands(self, corner: Corner, rows: Iterable[int], x: Index, channel: Index) -> None:
        """Load the epilogue's stored operands now, so that they wait for memory together."""
        for features, row in product(self._in_place(self.output.value), rows):
            for _, pixel, group in self._items(x, channel) if self.output.shuffle == 1 else ():
                features.at(Site(corner.x + pixel, self._row(corner, row), group * GROUP))

    def _in_place(self, field: Field) -> Iterator[Field]:
        if isinstance(field, Features | Concatenated | Offset) and Sum() not in field.walk():
            yield field
        for part in field.parts if isinstance(field, Apply) else ():
            yield from self._in_place(part)

    def flush(self, corner: Corner) -> None:
        output, step = self.output, self.block.units.n // 4
        self.read_operands(corner, self._waiting, *self._place)
        items, width = self._items(*self._place), output.extent()[0]
        for row, tiles in self._waiting.items():
            subgroup_barrier()
            for at, tile in enumerate(tiles):
                store_tile(tile, self._sums, (self._start + at * step).value, self._stride)
            subgroup_barrier()
            for place, x, group in items:
                sums = [lane for part in (0, 1) for lane in self._sums[(place + part).value]]
                if self.factor:
                    factor = self.factor(row, x)
                    sums = [each * factor for each in sums]
                # No branch surrounds the epilogue, so that rows share its constants.
                real = group.at_most(output.groups - 1) if output.shuffle > 1 else group
                first, values = output.evaluate(corner.x + x, self._row(corner, row), real, [sums])
                exists = ((corner.x + x).value < width) & (group.value < output.groups)
                with when(exists & corner.wants(corner.y + row)):
                    output.store(first, values)
        self._waiting = {}


def _load(features: Features, x: Index, y: Value, channel: Index) -> Tile:
    at = features.address(features.pixel(x, Index(y).at_most(features.extent()[1] - 1)), channel)
    return load_tile("narrow", features.buffer(), at.value, features.pixel_vectors)


def operands_of(output: Output) -> list[Operand]:
    def within(field: Field) -> Iterator[Operand]:
        match field:
            case Features():
                yield Operand(field, field, 0)
            case Offset(Features() as features, y=0, x=0):
                yield Operand(field, features, field.channel)
            case _:
                for part in field.parts:
                    yield from within(part)

    return list(dict.fromkeys(within(output.value)))


def bias_of(output: Output) -> PerChannel | None:
    """Find what is added to the sums, if the epilogue has no other use for either."""

    def users(field: Field) -> list[Field]:
        return list({each for each in output.value.walk() if field in each.parts})

    match users(Sum()):
        case [Apply("add", (Sum(), PerChannel() as bias), guarded=False)] if len(users(bias)) == 1:
            return bias
    return None


def writer_for(output: Output, units: MatrixUnits) -> type[TileWriter]:
    def suits_tiles(field: Field) -> bool:
        if isinstance(field, Apply):
            return field.function not in PARTIAL or output.tensor.channels % GROUP == 0
        if isinstance(field, Offset) and isinstance(field.source, Features):
            return (field.y, field.x, field.channel % units.n) == (0, 0, 0)
        return field.half if isinstance(field, Features) else isinstance(field, Sum | PerChannel | Uniform)

    in_place = output.shuffle == 1 and all(map(suits_tiles, (output.tensor, *output.value.walk())))
    return RegisterWriter if in_place else SharedWriter
