"""Gives each stored tensor a buffer, reusing those whose tensors have been read for the last time."""

from collections.abc import Sequence

from d4r.plan.plan import INPUT_BUFFER, OUTPUT_BUFFER, Stage, Stored


def place(stages: Sequence[Stage], source: Stored) -> dict[Stored, int]:
    last_reader = {stored: stage for stage in stages for stored in stage.tensors.values()}
    buffers = {source: INPUT_BUFFER, stages[-1].result: OUTPUT_BUFFER}
    capacity: dict[int, int] = {}  # Of the reusable buffers, in bytes for each input pixel.
    free: list[int] = []
    for stage in stages[:-1]:
        need = stage.result.tensor.pixel_bytes * stage.result.scale**2
        if not free:
            free.append(len(capacity) + 2)
        # The tightest that is large enough, or else the one that has to grow least.
        spare = {each: capacity.get(each, 0) - need for each in free}
        chosen = min(free, key=lambda each: (spare[each] < 0, abs(spare[each])))
        free.remove(chosen)
        capacity[chosen] = max(capacity.get(chosen, 0), need)
        buffers[stage.result] = chosen
        finished = [each for each in stage.tensors.values() if last_reader[each] is stage]
        free += [buffers[each] for each in finished if each is not source]
    return buffers
