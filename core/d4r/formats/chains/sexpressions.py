"""Reads s-expressions into forms."""

import re

from d4r.formats.chains.forms import MAX_DEPTH, TOO_DEEP, TOO_LONG, Form, Place
from d4r.graph.effects import MAX_TERMS

_MAX_TOKENS = 5 * MAX_TERMS
"""No chain within the limits needs more tokens. It makes the refusal of a longer one quick."""
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

# A comma is white space, except before a digit: 1,5 must not pass for two numbers.
_TOKEN = re.compile(
    r"""(?:\s|,(?!\d)|;.*)*+
    (?: "(?P<string>(?:[^"\\]|\\[\s\S])*+)"
      | (?P<mark>[()\[\]{}"])
      | (?P<word>(?:[^\s,;()\[\]{}"]|,(?=\d))++)
      | \Z )""",
    re.VERBOSE,
)


def read_forms(text: str) -> list[Form]:
    items: list[Form] = []
    unclosed: list[tuple[str, Place, list[Form]]] = []
    for count, match in enumerate(_TOKEN.finditer(text)):
        if not match.lastgroup:
            break
        token, place = match[match.lastgroup], Place(text, match.start(match.lastgroup))
        if count == _MAX_TOKENS:
            raise place.error(TOO_LONG)
        if match.lastgroup == "string":
            items.append(Form("string", place, token))
        elif match.lastgroup == "word":
            items.append(Form("keyword" if token[0] == ":" else "symbol", place, token.removeprefix(":")))
        elif token == '"':
            raise place.error("this string is never closed")
        elif token in _CLOSERS:
            if len(unclosed) == MAX_DEPTH:
                raise place.error(TOO_DEEP)
            unclosed.append((token, place, items))
            items = []
        elif not unclosed:
            raise place.error(f"this `{token}` closes nothing")
        else:
            opener, start, outer = unclosed.pop()
            if token != _CLOSERS[opener]:
                raise place.error(f"the `{opener}` at {start} needs `{_CLOSERS[opener]}`, not `{token}`")
            outer.append(Form("map" if opener == "{" else "list", start, items=items))
            items = outer
    if unclosed:
        opener, start, _ = unclosed[-1]
        raise start.error(f"this `{opener}` is never closed")
    return items
