"""The element-wise functions, by their names in the graph."""

import math
from collections.abc import Callable

from d4r_shaders import Value, exp2, minimum, select


def sigmoid(x: Value) -> Value:
    # The cap keeps the power finite: WGSL and Vulkan promise nothing about infinities.
    return 1.0 / (1.0 + exp2(minimum(x * -math.log2(math.e), 120.0)))


# The rectifiers pass NaN on, as `maximum` might not, so that a fault shows in the result.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "prelu": lambda x, slope: select(x < 0.0, x * slope, x),
    "relu": lambda x: select(x < 0.0, 0.0, x),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
}
