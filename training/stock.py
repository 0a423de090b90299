"""The pages on the device, and the processes that make them.

Without teachers, the training starts on the first few pages, and new ones keep replacing the oldest. Teachers
need the device, so with them all the pages are made first.
"""

import ctypes
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import RawArray
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import d4r
import loop
import pages

TAUGHT_SHARE = 0.72
ON_THE_WAY, FIRST_PAGES = 192, 32
SCALES = (1, 1, 2, 1, 4)
"""A page's pictures are a damaged, a clean and a large one for ×2, and a damaged and a large one for ×4."""
_SIZES = [3 * (scale * pages.SIDE) ** 2 for scale in SCALES]

_slots: list[np.ndarray] = []


class Order(NamedTuple):
    photos: Path
    damage: pages.Damage
    kinds: dict[str, float]
    seed: int


def _pictures(page: np.ndarray) -> list[np.ndarray]:
    parts = zip(np.split(page, np.cumsum(_SIZES)[:-1]), SCALES, strict=True)
    return [part.reshape(scale * pages.SIDE, -1, 3) for part, scale in parts]


def _as_slots(memory: ctypes.Array) -> np.ndarray:
    return np.frombuffer(memory, np.uint8).reshape(-1, sum(_SIZES))


def _start_worker(photos: Path, memory: ctypes.Array) -> None:
    pages.read_sources(photos)
    _slots[:] = _as_slots(memory)


def _make(order: Order, number: int, is_taught: bool) -> None:
    """Pages go through shared memory, since a pipe would need the trainer's attention for each 64 kB."""
    small_2, clean, large_2, small_4, large_4 = _pictures(_slots[number % len(_slots)])
    if is_taught:
        small_2[:], clean[:] = pages.for_a_teacher(order.damage, order.seed, number)
        small_4[:] = small_2
    else:
        small_2[:], clean[:], large_2[:] = pages.with_original(
            order.damage, order.kinds, order.seed, 2, number
        )
        small_4[:], _, large_4[:] = pages.with_original(order.damage, order.kinds, order.seed, 4, number)


def _cut(stack: Tensor, picks: Tensor, side: int) -> Tensor:
    """Each pick is a page's number, a top and a left in small pixels, and whether to flip each axis."""
    scale = stack.shape[1] // pages.SIDE
    steps = torch.arange(scale * side, device=picks.device)
    rows, columns = (
        scale * picks[:, 1:3, None] + torch.where(picks[:, 3:, None] > 0, steps.flip(0), steps)
    ).unbind(1)
    return stack[picks[:, 0, None, None], rows[:, :, None], columns[:, None]]


class Stock:
    def __init__(self, order: Order, count: int, teachers: Sequence[str], workers: int | None) -> None:
        if not order.photos.is_dir():
            raise SystemExit(f"{order.photos} is not a folder of photographs; see docs/built-in.md")
        self._order, self._count, self._has_teachers = order, count, bool(teachers)
        memory = RawArray(ctypes.c_uint8, min(count, ON_THE_WAY) * sum(_SIZES))
        self._slots, self.taken = _as_slots(memory), 0
        self._pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(order.photos, memory))
        # The first order starts the workers, and they must not inherit an open device.
        self._coming: deque[Future] = deque(map(self._place, range(len(self._slots))))
        self._stacks = [
            torch.empty(
                count, scale * pages.SIDE, scale * pages.SIDE, 3, dtype=torch.uint8, device=loop.DEVICE
            )
            for scale in SCALES
        ]
        self._filled, self._flips = (torch.zeros(n, dtype=torch.long, device=loop.DEVICE) for n in (1, count))
        with ExitStack() as stack:
            engines = [stack.enter_context(d4r.Engine(d4r.load(each))) for each in teachers]
            for _ in range(count if teachers else min(count, FIRST_PAGES)):
                self._take(engines)

    def _is_taught(self, number: int) -> bool:
        return self._has_teachers and number * (math.sqrt(5) - 1) / 2 % 1 < TAUGHT_SHARE

    def _place(self, number: int) -> Future:
        return self._pool.submit(_make, self._order, number, self._is_taught(number))

    def _take(self, teachers: Sequence[d4r.Engine] = ()) -> None:
        self._coming.popleft().result()
        number, pictures = self.taken, _pictures(self._slots[self.taken % len(self._slots)])
        if self._is_taught(number):
            for teacher, large in zip(teachers, pictures[2::2], strict=True):
                large[:] = teacher.run(pictures[1])
            self._flips[number] = 1  # The other pages hold text, which is not mirrored.
        for stack, picture in zip(self._stacks, pictures, strict=True):
            loop.upload(stack[number % self._count], picture)
        self.taken += 1
        self._filled.fill_(min(self.taken, self._count))
        if not self._has_teachers or number + len(self._slots) < self._count:
            self._coming.append(self._place(number + len(self._slots)))

    def refresh(self) -> None:
        """Take the next page if it is ready."""
        if self._coming and self._coming[0].done():
            self._take()

    def samples(self, at_2: int, at_4: int, side: int) -> list[Tensor]:
        """So many random parts for each scale, as [sample][y][x][channel], in the order of SCALES."""
        dice = torch.randint(1 << 30, (at_2 + at_4, 5), device=loop.DEVICE)
        page = dice[:, :1] % self._filled
        picks = torch.cat(
            [page, dice[:, 1:3] % (pages.SIDE - side + 1), dice[:, 3:] % 2 * self._flips[page]], 1
        )
        parts = [picks[:at_2]] * 3 + [picks[at_2:]] * 2
        return [_cut(stack, part, side) for stack, part in zip(self._stacks, parts, strict=True)]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
