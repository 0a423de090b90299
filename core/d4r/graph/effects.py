"""A chain of effects. docs/effects.md gives their formulas."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from d4r.errors import InputError
from d4r.graph.axes import Axis, Length
from d4r.graph.checks import check_choice, check_real
from d4r.graph.ops import Op, PictureOp
from d4r.graph.shapes import Shape, merged_axes
from d4r.graph.signatures import ARITY, EFFECTS
from d4r.graph.temporal import IMAGES

MAX_EFFECTS = 1000
MAX_TERMS = 20_000
"""This limits all of a chain's expressions together, defaults included. Each becomes code."""
MAX_NAMES = 256
LARGEST_NUMBER = 3.4e38

SIZE_NAMES = ("width", "height")
TIME_NAMES = ("t", "frame_num")
RESERVED_NAMES = (
    *("image", "color", "out", "other", "depth"),
    *("motion", "jitter", "reset", "motion_scale", "motion_offset", "depth_inverted"),
)
"""`Engine.run` has keywords of these names, so a value cannot."""
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")

Step = Mapping[str, Any]
"""`op`, the effect's name, and every one of its parameters as an expression in postfix order: a list of
numbers, names, and calls such as `mul()`."""


def _check_expression(terms: Any) -> None:
    depth = 0
    for term in terms if isinstance(terms, list | tuple) else []:
        if isinstance(term, str) and term.endswith("()"):
            check_choice("function", term[:-2], ARITY)
            depth -= ARITY[term[:-2]]
        elif isinstance(term, str):
            if not NAME.fullmatch(term) or term in RESERVED_NAMES:
                raise InputError(f"a value cannot be called {term!r:.80}")
        elif type(term) not in (int, float) or not abs(term) <= LARGEST_NUMBER:
            raise InputError(f"{term!r:.40} is no number that a parameter can have")
        if depth < 0:
            break
        depth += 1
    if depth != 1:
        raise InputError("a parameter is not one expression in postfix order")


@dataclass(frozen=True, eq=False)
class Setting(PictureOp):
    """One channel of its input's size, filled with a number that the frame gives, such as a noise level."""

    kind = "setting"
    name: str
    default: float | None = None
    is_plane: bool = True
    """If this is False, it has one pixel."""

    @property
    def value_names(self) -> tuple[str, ...]:
        return (self.name,)

    def infer(self, *inputs: Shape) -> Shape:
        if not (isinstance(self.name, str) and is_value_name(self.name)):
            raise InputError(f"a value cannot be called {self.name!r:.80}")
        if self.default is not None:
            check_real("default", self.default)
        return replace(inputs[0], channels=1) if self.is_plane else Shape(1, (Axis(Length.fixed(1)),) * 2)


def is_value_name(name: str) -> bool:
    return bool(NAME.fullmatch(name)) and name not in (*RESERVED_NAMES, *SIZE_NAMES)


@dataclass(frozen=True, eq=False)
class Effects(Op):
    """Moves pixels first, with one sample, and then changes colour. Grey becomes RGB, and alpha only moves.

    With `blend` in it, it takes a second picture of the same size.
    """

    kind = "effects"
    chain: Sequence[Step]

    def _steps(self) -> Sequence[Step]:
        if not isinstance(self.chain, list | tuple) or len(self.chain) > MAX_EFFECTS:
            raise InputError(f"its chain must be a list of up to {MAX_EFFECTS} effects")
        for step in self.chain:
            check_choice("effect", step.get("op") if isinstance(step, Mapping) else step, EFFECTS)
            if not isinstance(step, Mapping) or step.keys() != {"op", *EFFECTS[step["op"]].defaults}:
                raise InputError("each effect must give all of its parameters, and no other")
        return self.chain

    def expressions(self) -> Iterator[Sequence[Any]]:
        return (step[name] for step in self.chain for name in EFFECTS[step["op"]].defaults)

    @property
    def arity(self) -> int:
        return 1 + any(EFFECTS[step["op"]].takes_other for step in self._steps())

    @property
    def is_local(self) -> bool:
        return all(EFFECTS[step["op"]].kind == "colour" for step in self.chain)

    @property
    def geometry(self) -> "Effects":
        """These are its effects that move pixels, alone."""
        return Effects([step for step in self.chain if EFFECTS[step["op"]].kind != "colour"])

    @property
    def value_names(self) -> tuple[str, ...]:
        terms = (term for expression in self.expressions() for term in expression)
        names = (term for term in terms if isinstance(term, str) and not term.endswith("()"))
        return tuple(dict.fromkeys(name for name in names if name not in SIZE_NAMES))

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        for expression in self.expressions():
            _check_expression(expression)
        if sum(map(len, self.expressions())) > MAX_TERMS or len(self.value_names) > MAX_NAMES:
            raise InputError(
                f"its expressions may have {MAX_TERMS} terms and {MAX_NAMES} named values in all"
            )
        source = inputs[0]
        if any(each.channels not in (1, 3, 4) or each.grid != source.grid for each in inputs):
            raise InputError("effects take grey, RGB or RGBA pictures of one size")
        if source.is_temporal and inputs != (IMAGES["output"],):
            raise InputError("in a temporal graph, effects take the output alone")
        return {"": replace(source, channels=max(source.channels, 3), axes=merged_axes(inputs))}
