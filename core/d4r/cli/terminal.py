"""Notes and progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from d4r.cli.common import say
from d4r.pipelines import Report


class Terminal(Report):
    def __init__(self) -> None:
        self._bars: Any = None
        self.before_work: list[str] = []
        """Advice that waits until the input has passed its checks."""

    def note(self, message: str) -> None:
        say(message)

    @contextmanager
    def progress(self, unit: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
        while self.before_work:
            say(self.before_work.pop(0))
        if not sys.stderr.isatty():
            yield lambda count: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        with ExitStack() as shown:
            if not self._bars:
                columns = (BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn())
                console = Console(file=sys.stderr)
                self._bars = shown.enter_context(
                    Progress(*columns, console=console, transient=True, redirect_stdout=False)
                )
                shown.callback(setattr, self, "_bars", None)
            bars = self._bars
            bar = bars.add_task(unit, total=total, completed=done)
            shown.callback(bars.remove_task, bar)
            yield lambda count: bars.advance(bar, count)
