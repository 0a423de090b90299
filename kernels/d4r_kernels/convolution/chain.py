"""Light layers that share a kernel: what each reads, and where that lies in workgroup memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from d4r_kernels.fields import Field, Site
from d4r_shaders import Value


@dataclass(frozen=True)
class Plane(Field):
    """A block of one tensor, which a workgroup holds as f16. Its padding is finite."""

    number: int
    tiles: int
    """Its channels fill so many matrix tiles."""

    def _compute(self, site: Site) -> Value:
        raise TypeError("a plane is read by tiles")


class Link(NamedTuple):
    """A 1×1 layer, or a depthwise filter that keeps the size and has zeros for a border."""

    sources: tuple[Plane, ...]
    operands: tuple[Plane, ...]
    """Its epilogue reads these."""
    result: Plane
    reach: int
    """A filter reads so many pixels to each side. It is 0 for a 1×1 layer."""

    @property
    def reads(self) -> tuple[Plane, ...]:
        return self.sources + self.operands

    @property
    def taps(self) -> int:
        return 2 * self.reach + 1

    @property
    def depth(self) -> int:
        """A tile of sums takes so many tiles of channels at each tap."""
        return 1 if self.reach else sum(each.tiles for each in self.sources)

    @property
    def products(self) -> int:
        """A tile of sums takes so many tiles of weights."""
        return self.taps**2 * self.depth


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...]
    kept: tuple[Plane, ...]
    """These results are stored."""

    @cached_property
    def inputs(self) -> list[Plane]:
        results = {link.result for link in self.links}
        return list(dict.fromkeys(each for link in self.links for each in link.reads if each not in results))

    @cached_property
    def margins(self) -> dict[Plane, int]:
        """Each plane is needed for so many pixels round those that are stored."""
        margins = dict.fromkeys(self.kept, 0)
        for link in reversed(self.links):
            for plane in link.reads:
                needed = margins[link.result] + link.reach * (plane in link.sources)
                margins[plane] = max(margins.get(plane, 0), needed)
        return margins

    @property
    def halo(self) -> int:
        return max(self.margins.values())

    @cached_property
    def places(self) -> dict[Plane, int]:
        """Each plane starts at this tile of a pixel. A result takes the room of what is no longer needed."""
        last_use = {plane: at for at, link in enumerate(self.links) for plane in link.reads}
        places: dict[Plane, int] = {}

        def first_gap(plane: Plane, others: Iterable[Plane]) -> int:
            start = 0
            for other in sorted(others, key=places.__getitem__):
                if start + plane.tiles <= places[other]:
                    break
                start = places[other] + other.tiles
            return start

        for plane in self.inputs:
            places[plane] = first_gap(plane, places)
        for at, link in enumerate(self.links):
            # An operand's tile is read only by the subgroup that then stores the result's.
            spent = [each for each in link.operands if last_use[each] == at and each not in link.sources]
            live = [each for each in places if last_use.get(each, -1) >= at]
            places[link.result] = places[spent[0]] if spent else first_gap(link.result, live)
        return places

    @property
    def tiles(self) -> int:
        """A pixel takes the room of so many."""
        return max(start + plane.tiles for plane, start in self.places.items())
