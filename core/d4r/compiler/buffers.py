"""How arrays lie in buffers, and which buffers can be used again once their contents have been read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d4r.compiler.signature import ArraySpec
from d4r.executable import Allocation, Port, Role
from d4r.graph.shapes import Size
from d4r_kernels.index import round_up
from d4r_kernels.tensors import Tensor


@dataclass(eq=False)
class Need:
    """Memory for one purpose. Scratch needs that never last at the same time may share a buffer."""

    role: Role
    size: int = 0
    content: bytes = b""


class View(NamedTuple):
    """An H×W×C array in a need's memory. Making one enlarges the need to hold it."""

    need: Need
    element: str
    size: Size
    channels: int
    strides: tuple[int, ...]
    """These count elements along y, x and channels."""
    offset: int = 0
    """The first element lies so many bytes in."""

    @staticmethod
    def of_tensor(need: Need, tensor: Tensor, size: Size, offset: int = 0) -> "View":
        need.size = max(need.size, offset + tensor.bytes(*size))
        depth = tensor.pixel_elements
        return View(need, tensor.element, size, depth, (tensor.pitch(size[0]) * depth, depth, 1), offset)

    @staticmethod
    def of_array(need: Need, spec: ArraySpec, size: Size) -> "View":
        strides = spec.strides or (size[0] * spec.channels, spec.channels, 1)
        view = View(need, spec.element, size, spec.channels, strides)
        itemsize = np.dtype(spec.element).itemsize
        need.size = round_up(view.span * itemsize, 16)
        return view._replace(offset=-sum(min(each, 0) for each in view._extents) * itemsize)

    @property
    def _extents(self) -> list[int]:
        return [
            (length - 1) * step
            for length, step in zip((*self.size[::-1], self.channels), self.strides, strict=True)
        ]

    @property
    def span(self) -> int:
        """There are so many elements from its lowest address to its highest."""
        return sum(map(abs, self._extents)) + 1

    @property
    def pitch(self) -> int:
        return self.strides[0] // self.channels

    @property
    def _is_in_order(self) -> bool:
        return self.strides == (self.pitch * self.channels, self.channels, 1) and self.pitch >= self.size[0]

    def can_hold(self, tensor: Tensor, size: Size) -> bool:
        """Say whether kernels can use it as that tensor, with no copy."""
        own = View.of_tensor(Need("scratch"), tensor, size)
        return own[1:] == self[1:] and not getattr(tensor, "pool", None)

    def for_copy_to(self, result: "View") -> tuple["View", "View"]:
        """Return both views as the copy kernel takes them, which is fastest on whole words."""
        if self.channels == 1 < result.channels:
            return self._replace(channels=result.channels, strides=(*self.strides[:2], 0)), result
        itemsize = np.dtype(self.element).itemsize
        is_alike = (self.element, self.channels) == (result.element, result.channels)
        if not (is_alike and self._is_in_order) or self.channels * itemsize % 4:
            return self, result
        words = self.channels * itemsize // 4
        source, result = (
            each._replace(element="uint32", channels=words, strides=(each.pitch * words, words, 1))
            for each in (self, result)
        )
        return source, result

    def port(self, name: str, buffer: int) -> Port:
        """An array with strides of its own travels as all the elements that it spans."""
        if self.need.role != "input" or (self._is_in_order and self.pitch == self.size[0]):
            return Port(name, self.element, (self.size[1], self.pitch, self.channels), buffer, self.offset)
        return Port(name, self.element, (self.span,), buffer)


def assign_like(
    numbers: Mapping[Need, int], buffers: Sequence[Allocation]
) -> tuple[dict[Need, int], tuple[Allocation, ...]]:
    """Put the needs into these buffers of another executable. Only one that is too small grows."""
    grown = list(buffers)
    for need, number in numbers.items():
        grown[number] = Allocation(need.role, max(grown[number].size, need.size), need.content)
    return dict(numbers), tuple(grown)


def assign(uses: Sequence[Sequence[Need]]) -> tuple[dict[Need, int], tuple[Allocation, ...]]:
    """Give each need a buffer's number, and return the buffers too. `uses` has the needs of each moment."""
    last_use = {need: at for at, needs in enumerate(uses) for need in needs}
    numbers: dict[Need, int] = {}
    buffers: list[Allocation] = []
    free: list[int] = []
    for at, needs in enumerate(uses):
        for need in needs:
            if need in numbers:
                continue
            if need.role == "scratch" and free:
                # Take the tightest that is large enough, or else the one that has to grow least.
                spare = {each: buffers[each].size - need.size for each in free}
                numbers[need] = chosen = min(free, key=lambda each: (spare[each] < 0, abs(spare[each])))
                free.remove(chosen)
                buffers[chosen] = Allocation("scratch", max(buffers[chosen].size, need.size))
            else:
                numbers[need] = len(buffers)
                buffers.append(Allocation(need.role, need.size, need.content))
        free += [
            numbers[need] for need in dict.fromkeys(needs) if last_use[need] == at and need.role == "scratch"
        ]
    return numbers, tuple(buffers)
