"""Reads a list of dicts, from Python or JSON, into forms."""

import json
import math
from collections.abc import Iterator, Mapping
from numbers import Real

import numpy as np

from d4r.errors import InputError
from d4r.formats.chains.forms import MAX_BYTES, TOO_DEEP, TOO_LARGE, TOO_LONG, Form, Place, quoted
from d4r.graph.effects import MAX_EFFECTS

_MAX_KEYS = 32


class _Pairs(list[tuple[str, object]]):
    """A JSON object, with any key that it repeats."""


def read_json(text: str) -> list[Form]:
    try:
        return read_dicts(json.loads(text, object_pairs_hook=_Pairs, parse_int=float))
    except json.JSONDecodeError as error:
        cause = error.msg
        if text.startswith(("//", "/*"), error.pos):
            cause = "JSON has no comments"
        elif text.startswith(("]", "}"), error.pos) and text[: error.pos].rstrip().endswith(","):
            cause = "remove the comma before this bracket"
        raise Place(text, error.pos).error(f"it is not valid JSON ({cause})") from None
    except RecursionError:
        raise InputError(TOO_DEEP) from None


def read_dicts(chain: object) -> list[Form]:
    entries = [chain] if isinstance(chain, Mapping | _Pairs) else chain
    if not isinstance(entries, list | tuple):
        raise InputError(f"a chain is text, a path or a list of dicts, not {_kind(chain)}")
    if len(entries) > MAX_EFFECTS:
        raise InputError(TOO_LONG)
    forms, characters = [], 0
    for number, entry in enumerate(entries, 1):
        place, items = Place(entry=f"effect {number}"), []
        for item in _items(entry, place):
            items.append(item)
            characters += len(item.text)
            if characters > MAX_BYTES:
                raise InputError(TOO_LARGE)
        forms.append(Form("map", place, items=items))
    return forms


def _items(entry: object, place: Place) -> Iterator[Form]:
    if not isinstance(entry, Mapping | _Pairs):
        advice = "; give one chain, not a list of chains" if isinstance(entry, list | tuple) else ""
        raise place.error(f'it must be like {{"op": "rotate", "angle": 30}}, not {_kind(entry)}{advice}')
    if len(entry) > _MAX_KEYS:
        raise place.error(f"it has {len(entry)} keys, far more than any effect has parameters")
    for key, value in entry.items() if isinstance(entry, Mapping) else entry:
        if not isinstance(key, str):
            raise place.error(f"its keys must be strings, not {_kind(key)}")
        yield Form("keyword", place, key)
        yield _value(value, place if key == "op" else Place(entry=f"{place}, {quoted(key)}"), key)


def _value(value: object, place: Place, key: str) -> Form:
    if isinstance(value, str):
        return Form("string", place if key == "op" else place._replace(text=value), value)
    if key == "op":
        raise place.error(f"`op` must be an effect's name, not {_kind(value)}")
    if not isinstance(value, Real | np.bool_):
        raise place.error(f"it must be a number, or an expression in a string, not {_kind(value)}")
    try:
        return Form("symbol", place, repr(float(value)))
    except OverflowError:
        return Form("symbol", place, repr(math.inf))


def _kind(value: object) -> str:
    if isinstance(value, Mapping | _Pairs):
        return "a dict"
    return "null" if value is None else f"a value of type {type(value).__name__}"
