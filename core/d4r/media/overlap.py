"""Lets files be read and written while the device works."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8
_MEMORY_BUDGET = 512 << 20


def overlapped(
    work: Callable[[Item], Result], items: Iterable[Item], item_bytes: int
) -> Generator[Result, None, None]:
    """As `map`, with the next few items under way in threads. `item_bytes` is the memory that one holds.

    `items` is advanced by the caller's thread alone. Work that has begun is finished, however this ends.
    """
    ahead = max(1, min(_MAX_THREADS, os.cpu_count() or 1, _MEMORY_BUDGET // item_bytes))
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(ahead) as threads:
        for item in items:
            pending.append(threads.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
