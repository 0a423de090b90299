"""The exceptions that users see. Each message names the cause and, where there is one, the remedy."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class Error(Exception):
    """Anything that d4r refuses or fails to do."""


class InputError(Error):
    """A file, array, option or backend that cannot be used. Commands exit with status 2."""


class DeviceError(Error):
    """A driver failed while working. Commands exit with status 1."""


class DeviceLostError(DeviceError):
    """A device stopped working. Opening it again may help."""


class OutOfMemoryError(DeviceError):
    """A device refused an allocation. Smaller tiles may help."""


class CompileError(DeviceError):
    """A compiler or a driver refused a kernel. Trying again would not help."""


class IncompleteError(Error):
    """A run went to its end, but some files failed or were damaged. Commands exit with status 1."""

    def __init__(self, message: str, result: Any = None, failures: Sequence[tuple[Path, str]] = ()) -> None:
        super().__init__(message)
        self.result = result
        """The call would have returned this."""
        self.failures = list(failures)
        """Each is a source, with what went wrong."""


class AccuracyWarning(RuntimeWarning):
    """The result is good, but was not got in the way that was asked for. Commands print it."""


@contextmanager
def error_context(source: object) -> Iterator[None]:
    """Errors in the block begin with the name of what is being read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def first_line(complaint: object) -> str:
    """Shorten what a library said, to quote it in a message."""
    return str(complaint).strip().partition("\n")[0][:200] or "no reason given"


def did_you_mean(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return the end of a message: the known name that is nearest to a mistyped one, or else other advice."""
    spellings = {each.lower(): each for each in known}
    nearest = get_close_matches(name[:80].lower(), spellings, 1)
    advice = f"did you mean `{spellings[nearest[0]]}`?" if nearest else otherwise
    return advice and f"; {advice}"
