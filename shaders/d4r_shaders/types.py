"""The types of the kernel language."""

from dataclasses import dataclass
from typing import Literal

Scalar = Literal["bool", "u32", "i32", "f16", "f32"]
TileRole = Literal["left", "right", "sum", "narrow"]


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of two to four of them."""

    scalar: Scalar
    lanes: int = 1

    @property
    def element(self) -> "Type":
        return Type(self.scalar)

    @property
    def bytes(self) -> int:
        return (2 if self.scalar == "f16" else 4) * self.lanes

    @property
    def is_integer(self) -> bool:
        return self.scalar in ("u32", "i32")

    @property
    def is_float(self) -> bool:
        return self.scalar in ("f16", "f32")

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"{self.scalar}x{self.lanes}"


@dataclass(frozen=True)
class TileType:
    """A matrix that a whole subgroup holds, in `sum += left @ right`.

    `left` (m×k) and `right` (k×n) hold f16 and `sum` (m×n) holds f32; the target gives m, n and k.
    A `narrow` tile is a sum that has been rounded to f16.
    """

    role: TileRole

    def __str__(self) -> str:
        return f"{self.role}_tile"


boolean = Type("bool")
u32 = Type("u32")
i32 = Type("i32")
f16 = Type("f16")
f16x2 = Type("f16", 2)
f32 = Type("f32")
f32x2 = Type("f32", 2)
f32x4 = Type("f32", 4)
u32x2 = Type("u32", 2)
u32x4 = Type("u32", 4)
