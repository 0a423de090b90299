"""Places beyond a tensor's edge, and windows that reach there. Places before the first wrap below 0."""

from dataclasses import dataclass

from d4r_kernels.index import Index
from d4r_shaders import Value, boolean, clamp, i32, maximum, minimum, select, typed, u32


def moved(place: Value, pixels: int) -> Value:
    return place + pixels if pixels >= 0 else place - -pixels


def bordered(place: Value, length: Value, border: str) -> tuple[Value, Value]:
    """Return where to read for a place, and whether to. Only a `constant` border has nothing to read."""
    if border == "constant":
        return place, place < length
    signed = place.to(i32)
    if border == "edge":
        inside = clamp(signed, 0, length.to(i32) - 1).to(u32)
    elif border == "reflect":
        period = maximum(2 * length - 2, 1)
        phase = maximum(signed, 0 - signed).to(u32) % period
        inside = minimum(phase, period - phase)
    else:
        inside = select(signed < 0, length - 1 - (0 - place - 1) % length, place % length)
    return inside, typed(True, boolean)


@dataclass(frozen=True)
class Window:
    """The taps of a sliding window. Pairs are y, x."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    lead: tuple[int, ...]
    """Padding before the first pixel."""
    border: str = "constant"

    def covered(self, axis: int, outputs: int) -> int:
        """Count the source pixels that lie under `outputs` neighbouring windows."""
        return (outputs - 1) * self.stride[axis] + (self.taps[axis] - 1) * self.dilation[axis] + 1

    def locate(self, x: Index, y: Index, width: Value, height: Value) -> tuple[Index, Index, Value]:
        """The source's pixel for a place in the padded source, and whether there is one."""
        column, has_column = bordered(moved(x.value, -self.lead[1]), width, self.border)
        row, has_row = bordered(moved(y.value, -self.lead[0]), height, self.border)
        return Index(column), Index(row), has_column & has_row
