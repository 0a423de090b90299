"""The kinds of effect, and the decorator that makes a function one."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from d4r_shaders import Value


class Pixel(NamedTuple):
    """An output pixel. Centres lie at whole numbers."""

    place: Value
    """The x and y in the whole picture, as floats."""
    size: Value
    other: Callable[[], Value]
    """The second picture's colour here."""


class Affine(NamedTuple):
    """A map from a place in an effect's result to one in its input: centre + matrix · (place − centre)."""

    rows: tuple[Value, Value]
    centre: Value


class Effect(NamedTuple):
    kind: str
    function: Callable[..., object]


EFFECTS: dict[str, Effect] = {}

Function = TypeVar("Function", bound=Callable[..., object])


def effect(kind: str) -> Callable[[Function], Function]:
    """Register a function under its own name. It is given the effect's parameters by name, after:

    - `affine`: the picture's size. It returns an Affine.
    - `shift`: the Pixel. It returns how far the picture moves there.
    - `colour`: the RGB colour and the Pixel. It returns the new colour.
    """

    def register(function: Function) -> Function:
        EFFECTS[function.__name__] = Effect(kind, function)
        return function

    return register
