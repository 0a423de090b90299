"""The effects' names, kinds and parameters, and the arities of the functions in their expressions."""

from typing import Literal, NamedTuple

Postfix = tuple[float | str, ...]
"""An expression in postfix order: numbers, names, and calls such as `mul()`."""
Kind = Literal["affine", "shift", "colour"]


class Signature(NamedTuple):
    kind: Kind
    defaults: dict[str, Postfix]
    """A default may name an earlier parameter of the same effect."""
    nonzero: tuple[str, ...]
    """The parameters that the effect divides by."""
    takes_other: bool


def _effect(
    kind: Kind, /, nonzero: tuple[str, ...] = (), takes_other: bool = False, **defaults: float | Postfix
) -> Signature:
    postfix = {name: each if isinstance(each, tuple) else (float(each),) for name, each in defaults.items()}
    return Signature(kind, postfix, nonzero, takes_other)


_X: Postfix = ("width", 0.5, "mul()", 0.5, "sub()")
_Y: Postfix = ("height", 0.5, "mul()", 0.5, "sub()")

EFFECTS = {
    "rotate": _effect("affine", angle=0, center_x=_X, center_y=_Y),
    "zoom": _effect("affine", nonzero=("amount",), amount=1, center_x=_X, center_y=_Y),
    "flip": _effect("affine", vertical=0, horizontal=("vertical", 0.5, "le()")),
    "ripple": _effect(
        "shift", nonzero=("frequency",), amplitude=10, frequency=8, decay=2, phase=0, center_x=_X, center_y=_Y
    ),
    "invert": _effect("colour", amount=1),
    "brightness": _effect("colour", factor=1),
    "hue_shift": _effect("colour", degrees=0),
    "color_cycle": _effect("colour", speed=1, time=("t",)),
    "grayscale": _effect("colour", amount=1),
    "saturation": _effect("colour", amount=1),
    "sepia": _effect("colour", amount=1),
    "contrast": _effect("colour", amount=1),
    "color_adjust": _effect("colour", brightness=0, contrast=1, saturation=1),
    "posterize": _effect("colour", levels=4),
    "threshold": _effect("colour", level=0.5),
    "vignette": _effect("colour", strength=0.5, radius=0.5),
    "scanlines": _effect("colour", intensity=0.3, spacing=2),
    "noise": _effect("colour", amount=0.1, seed=("frame_num",)),
    "film_grain": _effect("colour", amount=0.1, seed=("frame_num",)),
    "blend": _effect("colour", takes_other=True, amount=0.5),
}

ARITY = {
    **dict.fromkeys(("add", "sub", "mul", "div", "mod", "fmod", "pow"), 2),
    **dict.fromkeys(("neg", "abs", "sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil", "round"), 1),
    **{"min": 2, "max": 2, "clamp": 3},
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), 2),
    **{"not": 1, "and": 2, "or": 2, "if": 3},
}
