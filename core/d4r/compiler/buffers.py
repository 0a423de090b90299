"""Gives each stored tensor a buffer, reusing those whose tensors have been read for the last time."""

from collections.abc import Hashable, Mapping, Sequence

from d4r.compiler.plan import Placement, Stage, Stored
from d4r.graph import Sizes
from d4r_kernels.texels import Texels

_TYPICAL = Sizes((1024, 1024), (2048, 2048))
"""Only to tell large tensors from small ones."""


def _pool(stored: Stored) -> str | None:
    return stored.tensor.pool if isinstance(stored.tensor, Texels) else None


def place(stages: Sequence[Stage], kept: Sequence[Stored], state: Mapping[Stored, Stored]) -> Placement:
    """`kept` are the inputs and the output. `state` maps the previous frame's tensors to this frame's."""
    numbers: dict[Hashable, int] = {}
    pooled = [stored for stage in stages for stored in stage.results if _pool(stored)]
    # The state comes in one order for both frames, so that twin pools have one layout.
    buffers = {
        stored: numbers.setdefault(_pool(stored) or stored, len(numbers))
        for stored in (*kept, *state, *state.values(), *pooled)
    }
    twins = {buffers[a]: buffers[b] for pair in state.items() for a, b in (pair, pair[::-1])}
    pools = frozenset(buffer for stored, buffer in buffers.items() if _pool(stored))

    last_user = {stored: stage for stage in stages for stored in stage.slots}
    capacity: dict[int, int] = {}  # Of the reusable buffers.
    free: list[int] = []
    for stage in stages:
        for result in (each for each in stage.results if each not in buffers):
            need = result.bytes(_TYPICAL)
            free = free or [len(numbers) + len(capacity)]
            # The tightest that is large enough, or else the one that has to grow least.
            spare = {each: capacity.get(each, 0) - need for each in free}
            chosen = min(free, key=lambda each: (spare[each] < 0, abs(spare[each])))
            free.remove(chosen)
            capacity[chosen] = max(capacity.get(chosen, 0), need)
            buffers[result] = chosen
        free += [
            buffers[each] for each in stage.slots if last_user[each] is stage and buffers[each] in capacity
        ]
    return Placement(buffers, pools, twins)
