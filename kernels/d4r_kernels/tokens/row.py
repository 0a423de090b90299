"""A workgroup takes a row of windows. It gathers or expands their tokens, and scatters and merges them."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from d4r_kernels.fields import CONSTANTS
from d4r_kernels.frame import FRAME
from d4r_kernels.index import Index, ceil_div
from d4r_kernels.rounding import nearest_fp8, to_fp8
from d4r_kernels.schedule import Grid
from d4r_kernels.tensors import Features
from d4r_kernels.tokens.functions import MERGE_LIMIT
from d4r_kernels.tokens.layer import WINDOW, TokenLayer
from d4r_kernels.tokens.products import Quarters, Staged, pitch_for
from d4r_kernels.tokens.scouts import Part, Scouts
from d4r_kernels.tokens.windows import Windows
from d4r_kernels.tokens.workgroup import TeamSchedule, Workgroup
from d4r_shaders import (
    Kernel,
    Shared,
    Value,
    barrier,
    clamp,
    i32,
    kernel,
    minimum,
    narrow_pair,
    pack_half,
    select,
    u32x4,
    vector,
    when,
    workgroup_id,
)


@dataclass(frozen=True, kw_only=True)
class RowSchedule(TeamSchedule):
    """A whole layer in one kernel. Tokens stay in workgroup memory, and the residual in registers."""

    layer: TokenLayer
    windows: int
    hidden: int
    """The number of the MLP's channels in one step."""
    scout_rows: int = 0
    """The launch begins with so many rows of `Scouts`."""

    in_place: ClassVar[bool] = False
    """Cells take the lines' place rather than scratch memory, at the cost of two more barriers."""

    @property
    @abstractmethod
    def block_vectors(self) -> int:
        """The scratch memory that `transform` needs."""

    @abstractmethod
    def transform(self, lines: Staged, scratch: Shared) -> None:
        """Run the attention and the MLP in place, on lines that still wait for a barrier."""

    @property
    def tokens(self) -> int:
        return self.windows * WINDOW

    @property
    def _cell_vectors(self) -> int:
        return self.tokens // 4 * pitch_for(4 * self.layer.width) * self.layer.changes_grid

    @property
    def line_vectors(self) -> int:
        """A lone merge or expansion has only its coarse tokens there."""
        layer = self.layer
        needs = [self.tokens // 4 * pitch_for(each.channels) for each in (layer.coarse, layer.merged) if each]
        lines = self.tokens * pitch_for(layer.width) if layer.heads else 0
        return max([*needs, lines, self._cell_vectors if self.in_place else 0])

    @property
    def scratch_vectors(self) -> int:
        return max(self.block_vectors if self.layer.heads else 0, 0 if self.in_place else self._cell_vectors)

    @property
    def workgroup_memory(self) -> int:
        return 16 * (self.line_vectors + self.scratch_vectors) + 4 * self.threads

    @property
    def fits(self) -> bool:
        layer, math = self.layer, self.math
        return (
            max(math.m, math.n, math.k) <= WINDOW
            and self.threads % math.team_size == 4 * layer.width % self.hidden == 0
            and not (layer.changes_grid and self.tokens // 4 % math.m)
            and self.threads <= self.target.workgroup_size
            and self.workgroup_memory <= self.target.workgroup_memory
        )

    def grid(self, width: int, height: int) -> Grid:
        shift = 2 if self.layer.heads else 0
        return ceil_div(width + shift, 4 * self.windows), ceil_div(height + shift, 4) + self.scout_rows, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=self.threads)
        def transform_tokens() -> None:
            _Row(self).run()

        return transform_tokens


class _Row(Workgroup):
    """Tokens lie in `lines`, and on their way to or from a coarser grid in `cells`."""

    def __init__(self, schedule: RowSchedule) -> None:
        super().__init__(schedule)
        self.schedule, self.layer = schedule, schedule.layer
        width = self.layer.width
        self.lines = Staged(Shared("tokens", u32x4, schedule.line_vectors), width)
        self.scratch = Shared("scratch", u32x4, schedule.scratch_vectors)
        self.cells = Staged(self.lines.array if schedule.in_place else self.scratch, 4 * width)

    def _corner(self) -> Value:
        column, row, _ = workgroup_id().to(i32)
        corner = vector(column * (2 * self.schedule.windows), (row - self.schedule.scout_rows) * 2)
        if not self.layer.heads:
            return corner
        shift_x, shift_y, _, _ = CONSTANTS[self.constants["shift"]].to(i32)
        shift_x = select((FRAME.number & 1).equals(0), shift_x, 2 - shift_x)
        return corner - minimum(vector(shift_x, shift_y), 1)

    def run(self) -> None:
        schedule, layer, corner = self.schedule, self.layer, self._corner()
        windows = Windows(corner, schedule.windows, schedule.threads, not schedule.target.software)
        tokens = self.lines if layer.heads else Quarters(self.cells)
        whole, scouts = layer.result or layer.source, Scouts(schedule.scout_rows)
        assert whole
        width, height, _ = whole.extent()

        # The launch is sized for the larger shift. Scouts lie above the grid.
        with when((corner[0] * 2 < width.to(i32)) & (corner[1] * 2 < height.to(i32))):
            with scouts.part(Part.INPUT):
                if layer.coarse:
                    self._expand(windows, layer.coarse)
                elif layer.source:
                    windows.gather(layer.source, tokens, border=2 * layer.embeds)
            if layer.heads:
                schedule.transform(self.lines, self.scratch)
            with scouts.part(Part.OUTPUT):
                if layer.result:
                    self._scatter(windows, tokens, layer.result)
                if layer.merged:
                    self._merge(windows, layer.merged)

    def _scatter(self, windows: Windows, tokens: Staged | Quarters, tensor: Features) -> None:
        """Store the tokens, and for a merge copy them to the cells."""
        barrier()
        if self.layer.merged:
            for words, line, channel in self._all_read(windows.scattered(tokens, tensor)):
                self.cells.array[Quarters(self.cells).at(line, channel).value] = words
        else:
            windows.scatter(tokens, tensor)

    def _wait_for_readers(self) -> None:
        if self.schedule.in_place:
            barrier()

    def _all_read(self, pieces: Iterable[tuple[Value, Index, Index]]) -> Iterable[tuple[Value, Index, Index]]:
        """Make it safe to move vectors between the lines and the cells."""
        held = list(pieces) if self.schedule.in_place else pieces
        self._wait_for_readers()
        return held

    def _expand(self, windows: Windows, tensor: Features) -> None:
        """Fill the cells, and with a skip the lines. Until then, the coarse tokens lie in their place."""
        skip, coarse = self.layer.source, Staged(self.lines.array, tensor.channels)
        windows.request(tensor, coarse=True)
        if skip:
            windows.request(skip)
        windows.gather(tensor, coarse, coarse=True)
        sums = self.dense_after_barrier(coarse, self.schedule.tokens // 4, "expand")
        self._wait_for_readers()
        self.store(sums, self.cells, to_fp8)
        if skip:
            barrier()
            joined = (
                (self._joined(words, line, channel), line, channel)
                for words, line, channel in windows.read(skip)
            )
            for words, line, channel in self._all_read(joined):
                self.lines.array[self.lines.at(line, channel).value] = words

    def _joined(self, skip: Value, line: Index, channel: Index) -> Value:
        pairs = zip(skip, self.cells.array[Quarters(self.cells).at(line, channel).value], strict=True)
        return vector(*(pack_half(*(narrow_pair(own) + narrow_pair(other))) for own, other in pairs))

    def _merge(self, windows: Windows, tensor: Features) -> None:
        merged = Staged(self.lines.array, tensor.channels)
        sums = self.dense_after_barrier(self.cells, self.schedule.tokens // 4, "merge")
        self._wait_for_readers()
        self.store(sums, merged, lambda z: nearest_fp8(clamp(z, -MERGE_LIMIT, MERGE_LIMIT)))
        barrier()
        windows.scatter(merged, tensor, coarse=True)
