"""Tells text, files and lists apart."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from d4r.errors import InputError, error_context
from d4r.formats.archive import text_of
from d4r.formats.chains.dicts import read_dicts, read_json
from d4r.formats.chains.forms import MAX_BYTES, TOO_LARGE
from d4r.formats.chains.sexpressions import read_forms
from d4r.formats.chains.steps import Chain, build_chain

ChainSource = str | os.PathLike[str] | Sequence[Mapping[str, object]]

_CHAIN_START = re.compile(r"\ufeff?\s*+(?:[(\[{;]|\Z)")
_JSON_START = re.compile(r'[\s\[]*+(?:\{\s*+[^\s:;]|"|//|/\*)')


def read_chain(source: ChainSource) -> Chain:
    """A string is the chain itself if it starts with a bracket or a comment, and otherwise a file's name."""
    if isinstance(source, str) and len(source) > MAX_BYTES:
        raise InputError(TOO_LARGE)
    if isinstance(source, str) and _CHAIN_START.match(source):
        with error_context("the effect chain"):
            return _parse(source.encode(errors="replace"))
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        with error_context(f"{path!s:.300}"):
            return _parse(_read(path))
    with error_context("the effect chain"):
        return build_chain(read_dicts(source))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        if isinstance(error, IsADirectoryError | PermissionError):
            raise InputError(f"cannot read the effect chain: {error.strerror}") from None
        raise InputError(
            "there is no such file; a chain given as text is in brackets, as in (rotate :angle 30)"
        ) from None


def _parse(content: bytes) -> Chain:
    if len(content) > MAX_BYTES:
        raise InputError(TOO_LARGE)
    # Only comments and a recipe's own strings can be other than ASCII, so a legacy encoding does no harm.
    text = text_of(content)
    if "\0" in text:
        raise InputError("it is not text; a chain is an s-expression or JSON")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError("it is empty; a chain of no effects is written (->)")
    return build_chain(read_json(text) if _JSON_START.match(text) else read_forms(text))
