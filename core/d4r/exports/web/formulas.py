"""Whole-number arithmetic that is recorded, so that a host can repeat it for any size."""

from dataclasses import dataclass

from d4r.graph import Length

Row = tuple[str, int, int] | tuple[str, int]
"""A row is `given` with a variable's place, `number` with its value, or an operator with two earlier rows."""


class Table:
    """A host works out all the rows in order. Equal formulas share one."""

    def __init__(self) -> None:
        self._places: dict[Row, int] = {}

    @property
    def rows(self) -> list[Row]:
        return list(self._places)

    def add(self, row: Row) -> "Formula":
        return Formula(self, self._places.setdefault(row, len(self._places)))

    def place(self, number: "Formula | int") -> int:
        return (number if isinstance(number, Formula) else self.add(("number", int(number)))).place


@dataclass(frozen=True, eq=False)
class Formula:
    """It stands in for an int in code that does not branch on it."""

    table: Table
    place: int

    def _with(self, operator: str, other: "Formula | int") -> "Formula":
        return self.table.add((operator, self.place, self.table.place(other)))

    def __add__(self, other: "Formula | int") -> "Formula":
        return self._with("add", other)

    def __sub__(self, other: "Formula | int") -> "Formula":
        return self + -other

    def __mul__(self, other: "Formula | int") -> "Formula":
        return self._with("multiply", other)

    def __floordiv__(self, other: "Formula | int") -> "Formula":
        return self._with("divide", other)

    def __neg__(self) -> "Formula":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("only a host knows a formula's value")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    def along(self, length: Length) -> "Formula":
        """Return a tensor's length, if this is the input's."""
        raised = -(-self._with("max", length.minimum) // length.multiple) * length.multiple
        (times, over), (plus, under) = length.ratio.as_integer_ratio(), length.offset.as_integer_ratio()
        return (raised * (times * under) + plus * over) // (over * under)
