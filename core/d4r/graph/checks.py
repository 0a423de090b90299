"""Checks on operations' settings, which may come from any file."""

from collections.abc import Collection
from typing import Any

import numpy as np

from d4r.errors import InputError


def check_count(name: str, count: object, most: int) -> None:
    if type(count) is not int or not 1 <= count <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most}, not {count!r:.40}")


def check_numbers(name: str, numbers: object, count: int, least: int, most: int) -> None:
    if not (
        isinstance(numbers, tuple)
        and len(numbers) == count
        and all(type(each) is int and least <= each <= most for each in numbers)
    ):
        raise InputError(
            f"its {name} must be {count} whole numbers from {least} to {most}, not {numbers!r:.40}"
        )


def check_real(name: str, number: Any) -> None:
    if type(number) not in (int, float) or not abs(number) <= float(np.finfo(np.float32).max):
        raise InputError(f"its {name} must be a finite number, not {number!r:.40}")


def check_choice(name: str, choice: object, choices: Collection[str | int]) -> None:
    if not any(type(choice) is type(each) and choice == each for each in choices):
        raise InputError(f"unknown {name} {choice!r:.40}; known are {', '.join(map(str, choices))}")


def check_array(name: str, array: object, axes: int) -> None:
    if not isinstance(array, np.ndarray) or array.dtype != np.float32 or array.ndim != axes:
        raise InputError(f"its {name} must be a {axes}-dimensional array of floats")
    if not np.isfinite(array).all():
        raise InputError(
            f"its {name} holds values that are not finite; the file is damaged or training diverged"
        )


def check_shape(name: str, array: Any, *shape: int) -> None:
    check_array(name, array, len(shape))
    if array.shape != shape:
        raise InputError(f"its {name} has the shape {array.shape}, and needs {shape}")
