"""Collects expressions in postfix order, and checks each term where it stands."""

import math
import re

from d4r.formats.chains.forms import TOO_LONG, Place, quoted, unknown
from d4r.graph.effects import LARGEST_NUMBER, MAX_NAMES, MAX_TERMS, NAME, RESERVED_NAMES, SIZE_NAMES
from d4r.graph.signatures import ARITY
from d4r.reference.effects import evaluate_expression

NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?[fF]?"

OPERATORS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "fmod", "**": "pow"},
    **{"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne", "&&": "and", "||": "or"},
}
_SIGNS_ONLY = ("add", "sub", "mul", "div", "neg", "lt", "le", "gt", "ge", "eq", "ne")
_C_FUNCTIONS = {
    **{name: name for name in ("fmod", "pow", "sqrt", "exp", "log", "sin", "cos", "tan")},
    **{"floor": "floor", "ceil": "ceil", "round": "round", "fabs": "abs", "fmin": "min", "fmax": "max"},
}
_FUNCTIONS = {name: name for name in ARITY if name not in _SIGNS_ONLY}
_SPELLINGS = _FUNCTIONS | {name + end: each for name, each in _C_FUNCTIONS.items() for end in ("", "f")}
_FOLDS = {"add": 1, "mul": 1, "min": 1, "max": 1, "sub": 2, "div": 2, "and": 2, "or": 2}
"""The functions that take any number of arguments, from the left, and the fewest that they take."""
_CONSTANTS = {"pi": math.pi, "m_pi": math.pi, "true": 1.0, "false": 0.0}
_CONSTANTS |= {"inf": math.inf, "-inf": -math.inf, "infinity": math.inf, "nan": math.nan}


def function_called(spelling: str, place: Place) -> str:
    if spelling not in _SPELLINGS:
        raise place.error(unknown("function", spelling, _FUNCTIONS))
    return _SPELLINGS[spelling]


class Postfix:
    """All of one chain's expressions, one after another."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        """The place where each named value first stands."""
        self._terms: list[float | str] = []
        self._start = 0
        self._operands: list[float | None] = []
        """The stack that the terms would leave: a constant's value, or None."""

    def word(self, text: str, place: Place) -> None:
        """A number, a constant or a named value."""
        if re.fullmatch(f"[+-]?{NUMBER}", text):
            self.term(float(text.rstrip("fF")), place)
        elif text.lower() in _CONSTANTS:
            self.term(_CONSTANTS[text.lower()], place)
        else:
            self.term(_value_name(text, place), place)

    def term(self, term: float | str, place: Place) -> None:
        if len(self._terms) == MAX_TERMS:
            raise place.error(TOO_LONG)
        self._terms.append(term)
        if not isinstance(term, str):
            if not abs(term) <= LARGEST_NUMBER:
                raise place.error(f"a number must be finite and within ±{LARGEST_NUMBER:g}, not {term:g}")
            self._operands.append(term)
        elif term.endswith("()"):
            self._fold(term, place)
        else:
            self._operands.append(None)
            if term not in self.places and term not in SIZE_NAMES:
                if len(self.places) == MAX_NAMES:
                    raise place.error(f"a chain may have up to {MAX_NAMES} named values")
                self.places[term] = str(place)

    def call(self, function: str, place: Place) -> None:
        self.term(f"{function}()", place)

    def apply(self, function: str, spelling: str, count: int, place: Place) -> None:
        """End a call whose `count` arguments were each followed by `argument`."""
        if function in _FOLDS:
            if count < _FOLDS[function]:
                raise place.error(f"`{spelling}` takes {_FOLDS[function]} or more arguments, not {count}")
        elif count == ARITY[function]:
            self.call(function, place)
        else:
            wanted = f"{ARITY[function]} argument{'s' * (ARITY[function] > 1)}"
            raise place.error(f"`{spelling}` takes {wanted}, not {count}")

    def argument(self, function: str, count: int, place: Place) -> None:
        """A call's argument number `count`, from 1, has been added."""
        if function in _FOLDS and count > 1:
            self.call(function, place)

    def finish(self) -> tuple[list[float | str], float | None]:
        """The expression since the last one, and its value if it is constant."""
        terms, self._start = self._terms[self._start :], len(self._terms)
        return terms, self._operands.pop()

    def _fold(self, call: str, place: Place) -> None:
        count = ARITY[call[:-2]]
        constants = [each for each in self._operands[-count:] if each is not None]
        value = evaluate_expression([*constants, call], {}) if len(constants) == count else None
        if value is not None and not math.isfinite(value):
            operands = " and ".join(f"{each:g}" for each in constants)
            raise place.error(f"this has no finite result for {operands}")
        self._operands[-count:] = [value]


def _value_name(text: str, place: Place) -> str:
    name = text[0] + text[1:].replace("-", "_")
    if name in _SPELLINGS:
        raise place.error(f'`{name}` is a function; call it as ({name} ...) or "{name}(...)"')
    if name in RESERVED_NAMES:
        raise place.error(f"a value cannot be called `{name}`, which names an input; choose another name")
    if NAME.fullmatch(name):
        return name
    if re.fullmatch("[+-]?[0-9]*,[0-9]+", text):
        advice = "write numbers with a decimal point, and no comma"
    elif re.search("[-+*/%<>]", text):
        advice = 'write arithmetic as (* t 30), or in quotes as "t * 30"'
    else:
        advice = "a name is up to 64 ASCII letters, digits and underscores, and a number has no unit"
    raise place.error(f"{quoted(text)} is neither a number nor a name; {advice}")
