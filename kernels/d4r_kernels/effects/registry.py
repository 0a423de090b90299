"""The kinds of effect, and the decorator that makes a function one."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from d4r_shaders import Value

Term = float | str
Postfix = tuple[Term, ...]
"""An expression in postfix order: numbers, names, and calls such as `mul()`."""

Kind = Literal["affine", "shift", "colour"]

MIDDLE_X: Postfix = ("width", 0.5, "mul()", 0.5, "sub()")
MIDDLE_Y: Postfix = ("height", 0.5, "mul()", 0.5, "sub()")


class Pixel(NamedTuple):
    """An output pixel. Centres lie at whole numbers."""

    place: Value
    """x and y in the whole picture, as floats."""
    size: Value
    other: Callable[[], Value]
    """The second picture's colour here."""


class Affine(NamedTuple):
    """From a place in an effect's result to the place in its input: centre + matrix · (place − centre)."""

    rows: tuple[Value, Value]
    centre: Value


class Effect(NamedTuple):
    kind: Kind
    function: Callable[..., object]
    defaults: dict[str, Postfix]
    """A default may name an earlier parameter of the same effect."""
    nonzero: tuple[str, ...]
    """The parameters that it divides by."""
    takes_other: bool


EFFECTS: dict[str, Effect] = {}

Function = TypeVar("Function", bound=Callable[..., object])


def effect(
    kind: Kind, /, nonzero: tuple[str, ...] = (), takes_other: bool = False, **defaults: float | Postfix
) -> Callable[[Function], Function]:
    """The function's name is the effect's. It is given its parameters by name, after:

    - `affine`: the picture's size. It returns an Affine.
    - `shift`: the Pixel. It returns how far the picture moves there.
    - `colour`: the RGB colour and the Pixel. It returns the new colour.
    """

    def register(function: Function) -> Function:
        expressions = {
            name: each if isinstance(each, tuple) else (float(each),) for name, each in defaults.items()
        }
        EFFECTS[function.__name__] = Effect(kind, function, expressions, nonzero, takes_other)
        return function

    return register
