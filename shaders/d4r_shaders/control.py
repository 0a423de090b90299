"""Control flow and a thread's place in the launch. Python's own `for` and `if` run while tracing."""

from collections.abc import Iterator
from contextlib import contextmanager

from d4r_shaders.tracer import tracer
from d4r_shaders.types import Type, boolean, u32
from d4r_shaders.values import Value, index_of, typed


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with tracer().inside(tracer().effect("when", None, typed(condition, boolean).instruction)):
        yield


def loop(
    stop: Value | int, *, start: Value | int = 0, step: Value | int = 1, unroll: bool = False
) -> Iterator[Value]:
    """A counted loop on the GPU: `for i in loop(n)` traces its body once."""
    counter = tracer().effect("loop", u32, index_of(start), index_of(stop), index_of(step), detail=unroll)
    with tracer().inside(counter):
        yield Value(counter)


def barrier() -> None:
    """Wait for the whole workgroup, and see what it wrote to workgroup memory."""
    tracer().effect("barrier", None)


def subgroup_barrier() -> None:
    """See what the subgroup's own lanes wrote to workgroup memory. Only kernels with matrix tiles may ask.

    All subgroups must pass it equally often: lavapipe ends a workgroup with its last subgroup.
    """
    tracer().effect("subgroup_barrier", None)


def workgroup_id() -> Value:
    return Value(tracer().pure("builtin", Type("u32", 3), detail="workgroup_id"))


def opaque(number: int) -> Value:
    """The number, in a new form each time, so that a compiler cannot reuse what follows from it."""
    zero = workgroup_id()[2] >> 31
    return zero * next(tracer().serials) + number


def kept(number: Value) -> Value:
    """The number, in a form that costs so much that a compiler holds it, and does not work it out anew."""
    return number // ((workgroup_id()[2] >> 31) + 1)


def local_index() -> Value:
    return Value(tracer().pure("builtin", u32, detail="local_index"))


def subgroup_index() -> Value:
    """The subgroup's index in its workgroup. Only kernels that use matrix tiles may ask for it."""
    return Value(tracer().pure("builtin", u32, detail="subgroup_index"))


def lane_index() -> Value:
    """The lane's index in its subgroup. Only kernels that use matrix tiles may ask for it."""
    return Value(tracer().pure("builtin", u32, detail="lane_index"))
