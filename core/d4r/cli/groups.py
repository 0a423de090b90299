"""Lets commands share a group of options, which Typer would otherwise need spelt out in each signature."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter whose type is a dataclass appears as that class's fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    shown = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{each.name: given.pop(each.name) for each in fields(group)})
        command(**given)

    gathering.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    gathering.__annotations__ = {each.name: each.annotation for each in shown}
    return gathering
