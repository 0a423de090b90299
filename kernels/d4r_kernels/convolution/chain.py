"""Light layers that share a kernel: what each reads, and where that lies in workgroup memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from d4r_kernels.fields import Field, Site
from d4r_shaders import Value


@dataclass(frozen=True)
class Slab(Field):
    """A block of one tensor, which a workgroup holds as f16. Its padding is finite."""

    number: int
    tiles: int
    """Its channels fill so many matrix tiles."""

    def _compute(self, site: Site) -> Value:
        raise TypeError("a slab is read by tiles")


class Link(NamedTuple):
    """A 1×1 layer, or a depthwise filter that keeps the size and has zeros for a border."""

    sources: tuple[Slab, ...]
    operands: tuple[Slab, ...]
    """Its epilogue reads these."""
    result: Slab
    reach: int
    """A filter reads so many pixels to each side. It is 0 for a 1×1 layer."""

    @property
    def reads(self) -> tuple[Slab, ...]:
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

    @property
    def weight_tiles(self) -> int:
        return self.result.tiles * self.products


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...]
    kept: tuple[Slab, ...]
    """These results are stored."""

    @cached_property
    def inputs(self) -> list[Slab]:
        results = {link.result for link in self.links}
        return list(dict.fromkeys(each for link in self.links for each in link.reads if each not in results))

    @property
    def filtered(self) -> set[Slab]:
        return {link.sources[0] for link in self.links if link.reach}

    @cached_property
    def margins(self) -> dict[Slab, int]:
        """Each slab is needed for so many pixels round those that are stored."""
        margins = dict.fromkeys(self.kept, 0)
        for link in reversed(self.links):
            for slab in link.reads:
                needed = margins[link.result] + link.reach * (slab in link.sources)
                margins[slab] = max(margins.get(slab, 0), needed)
        return margins

    @property
    def halo(self) -> int:
        return max(self.margins.values())

    @cached_property
    def places(self) -> dict[Slab, int]:
        """Each slab starts at this tile of a pixel. A result takes the room of what is no longer needed."""
        last_use = {slab: at for at, link in enumerate(self.links) for slab in link.reads}
        places: dict[Slab, int] = {}

        def first_gap(slab: Slab, others: Iterable[Slab]) -> int:
            start = 0
            for other in sorted(others, key=places.__getitem__):
                if start + slab.tiles <= places[other]:
                    break
                start = places[other] + other.tiles
            return start

        for slab in self.inputs:
            places[slab] = first_gap(slab, places)
        for at, link in enumerate(self.links):
            # An operand's tile is read only by the subgroup that then stores the result's.
            spent = [each for each in link.operands if last_use[each] == at and each not in link.sources]
            live = [each for each in places if last_use.get(each, -1) >= at]
            places[link.result] = places[spent[0]] if spent else first_gap(link.result, live)
        return places

    @property
    def tiles(self) -> int:
        """A pixel takes the room of so many."""
        return max(start + slab.tiles for slab, start in self.places.items())

    def overlap(self, one: Slab, other: Slab) -> bool:
        """Tell whether two slabs use some of the same room, each in its time."""
        return -other.tiles < self.places[other] - self.places[one] < one.tiles
