"""The numbers that a frame gives to effects, and to a network's settings."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from d4r.errors import InputError, did_you_mean
from d4r.graph import Effects, Setting
from d4r.graph.effects import LARGEST_NUMBER, SIZE_NAMES, TIME_NAMES
from d4r.graph.signatures import EFFECTS
from d4r.model import Model

FRAMES_A_SECOND = 30
_SMALLEST_DIVISOR = 1.2e-38


class NamedValues:
    """Checks a model's keywords. `others` are those that are not named values."""

    def __init__(self, model: Model, others: Collection[str]) -> None:
        self._names, self._places, self._others = model.graph.value_names, model.value_places, others
        self._defaults = model.graph.defaults
        self._settings = {node.op.name for node in model.graph.nodes if isinstance(node.op, Setting)}
        self._known = {*self._names, *TIME_NAMES, *others}
        steps = [step for node in model.graph.nodes if isinstance(node.op, Effects) for step in node.op.chain]
        self.divisors = {
            step[name][0]: f"{step['op']}'s {name}"
            for step in steps
            for name in EFFECTS[step["op"]].nonzero
            if len(step[name]) == 1 and step[name][0] not in TIME_NAMES
        }
        """These names cannot be 0. Each has the words for where it is used."""

    def read(self, given: Mapping[str, Any], count: int = 0) -> dict[str, float]:
        """`count` is the frame's number where the user gives neither that nor its time."""
        known, given = self._known, {**self._defaults, **given}
        strangers = [name for name in given if name not in known]
        for name in self._names:
            if name not in given and name not in TIME_NAMES:
                place = f" ({self._places[name]})" if name in self._places else ""
                hint = did_you_mean(name, [*strangers, *TIME_NAMES, *SIZE_NAMES, "pi"])
                if name in self._settings:
                    raise InputError(
                        f"the model takes `{name}`, which was given no value; set it to a number{hint}"
                    )
                raise InputError(f"the effects use `{name}`{place}, which was given no value{hint}")
        if strangers:
            raise InputError(f"this model takes no `{strangers[0]}`{did_you_mean(str(strangers[0]), known)}")
        values = {name: self._number(name, given[name]) for name in given.keys() - self._others}
        if "t" not in values:
            values["t"] = values.setdefault("frame_num", count) / FRAMES_A_SECOND
        values.setdefault(
            "frame_num", min(max(round(values["t"] * FRAMES_A_SECOND, 0), -LARGEST_NUMBER), LARGEST_NUMBER)
        )
        return values

    def _number(self, name: str, value: object) -> float:
        if not isinstance(value, float | int | Real) or not -LARGEST_NUMBER <= value <= LARGEST_NUMBER:  # type: ignore[operator]
            raise InputError(f"`{name}` must be a finite number, not {value!r:.40}")
        if name in self.divisors and abs(float(value)) < _SMALLEST_DIVISOR:
            raise InputError(f"`{name}` cannot be 0, for it is {self.divisors[name]}")
        return float(value)
