"""Keeps a temporal model's frames in the same buffers while their render size changes."""

from collections.abc import Hashable
from contextlib import suppress

from d4r.compiler import Compiler, Limits, Plan, Signature
from d4r.errors import InputError
from d4r.executable import Executable
from d4r.graph.shapes import Size, Sizes


def room_for(sizes: Sizes, room: Size | None) -> Size:
    """Return the render size to have room for: the first frame's, until one is larger, and then any."""
    if room is None:
        return sizes.input
    return room if sizes.input[0] <= room[0] and sizes.input[1] <= room[1] else sizes.output


class Room:
    """If it `grows_ahead`, it grows to the output's size at once, or as far as the device's limits allow."""

    def __init__(self, compiler: Compiler, *, grows_ahead: bool = True) -> None:
        self._compiler, self._grows_ahead = compiler, grows_ahead
        self.size: Size | None = None
        """The buffers serve render sizes up to this."""
        self._latest: dict[Hashable, Executable] = {}
        """Each graph and set of arrays has its own buffers, which are those of this executable."""

    def compile(self, plan: Plan, signature: Signature, limits: Limits) -> Executable:
        render, held = signature.sizes.input, self.size or signature.sizes.input
        enough = max(render[0], held[0]), max(render[1], held[1])
        ahead = room_for(signature.sizes, self.size) if self._grows_ahead else enough
        (width, height), more = enough, (ahead[0] - enough[0], ahead[1] - enough[1])
        for size in dict.fromkeys(
            (width + more[0] * n // 4, height + more[1] * n // 4) for n in (4, 3, 2, 1, 0)
        ):
            with suppress(InputError):
                return self._compile(plan, signature, limits, size)
        return self._compile(plan, signature, limits, render)

    def _compile(self, plan: Plan, signature: Signature, limits: Limits, size: Size) -> Executable:
        # An array's strides may change with its size, so both it and a dense array must fit.
        dense = tuple((name, spec._replace(strides=None)) for name, spec in signature.arrays)
        latest, kind = self._latest if size == self.size else {}, (signature.graph, dense)
        like = latest.get(kind)
        if like is None and size != signature.sizes.input:
            for arrays in dict.fromkeys((dense, signature.arrays)):
                largest = signature._replace(sizes=Sizes(size, signature.sizes.output), arrays=arrays)
                like = self._compiler.compile(plan, largest, limits, like=like)
        latest[kind] = self._compiler.compile(plan, signature, limits, like=like)
        self.size, self._latest = size, latest
        return latest[kind]
