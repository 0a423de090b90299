"""Lets files be read and written while the device works."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = min(16, os.cpu_count() or 1)
_MEMORY_BUDGET = 512 << 20


def overlapped(
    work: Callable[[Item], Result], items: Iterable[Item], bytes_of: Callable[[Item], int]
) -> Generator[Result, None, None]:
    """Map `work` over items, with the next few under way in threads, as far as their memory allows.

    `items` is advanced by the caller's thread alone. Work that has begun is finished, however this ends.
    """
    pending: deque[tuple[Future[Result], int]] = deque()
    with ThreadPoolExecutor(_THREADS) as threads:
        for item in items:
            pending.append((threads.submit(work, item), bytes_of(item)))
            while len(pending) > _THREADS or sum(size for _, size in pending) > _MEMORY_BUDGET:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()


def ahead(items: Iterator[Item], count: int) -> Generator[Item, None, None]:
    """The same items, which a thread makes up to `count` steps before they are asked for."""
    thread = ThreadPoolExecutor(1)

    def step() -> list[Item]:
        for item in items:
            return [item]
        return []

    try:
        pending = deque(thread.submit(step) for _ in range(count))
        while made := pending.popleft().result():
            pending.append(thread.submit(step))
            yield made.pop()
    finally:
        thread.shutdown(cancel_futures=True)
        if isinstance(items, Generator):
            items.close()
