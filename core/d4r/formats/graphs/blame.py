"""Errors that name a file's own node."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from d4r.errors import InputError


@contextmanager
def node_context(node: str) -> Iterator[None]:
    """Errors begin with the file's own name for the node. Its numbers may be anything at all."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{node}: {re.sub(r'^layer .*?.: ', '', str(error))}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{node} has inputs or settings that do not fit together") from None
