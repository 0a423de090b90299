"""The kernel language's own rules. What its operations compute is checked through the kernels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from d4r_kernels.index import Index
from d4r_shaders import Buffer, Target, f32, kernel, local_index, loop, u32, when, zero_tile
from d4r_shaders.ir import walk
from d4r_shaders.spirv import emit_spirv
from d4r_shaders.wgsl import emit_wgsl

SOURCE, RESULT = Buffer("source", f32), Buffer("result", f32, writable=True)


def trace(function):
    return kernel(Target(), workgroup_size=32)(function)


def scaled(factor):
    def scale():
        RESULT[local_index()] = SOURCE[local_index()] * factor + SOURCE[local_index()]

    return trace(scale)


def test_a_repeated_read_is_traced_once():
    assert [step.op for step in walk(scaled(2.0).body)] == ["builtin", "load", "mul", "add", "store"]


def test_bindings_are_the_buffers_touched():
    assert [(each.name, each.writable) for each in scaled(2.0).buffers] == [
        ("source", False),
        ("result", True),
    ]


def test_equal_kernels_have_equal_keys_and_code():
    for view in (lambda each: each.key, emit_spirv, emit_wgsl):
        assert view(scaled(2.0)) == view(scaled(2.0)) != view(scaled(3.0))


def escape_from_a_branch():
    with when(local_index() < 4):
        value = SOURCE[0]
    RESULT[0] = value


def leave_a_loop():
    steps = loop(4)
    next(steps)
    leave_a_loop.steps = steps


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: local_index() + SOURCE[0], "expected u32, got f32"),
        (lambda: local_index() * 0.5, "no u32 constant"),
        (lambda: local_index() / 2, "takes f32"),
        (lambda: bool(local_index() < 4), "use `when` or `select`"),
        (lambda: SOURCE.__setitem__(0, 1.0), "read-only"),
        (lambda: Buffer("a; b", u32), "cannot name an array"),
        (zero_tile, "no matrix units"),
        (escape_from_a_branch, "finished loop or branch"),
        (leave_a_loop, "cannot leave a `loop`"),
    ],
)
def test_mistakes_show_while_tracing(mistake, message):
    with pytest.raises(TypeError, match=message):
        trace(mistake)


@given(
    st.integers(0, 999),
    st.lists(st.tuples(st.sampled_from(["+", "+base", "*", "//", "%"]), st.integers(1, 12)), max_size=6),
)
def test_index_arithmetic_is_integer_arithmetic(base, steps):
    index, number = Index(base), base  # A Python integer stands in for the GPU's value.
    for operation, operand in steps:
        if operation == "+base":
            index, number = index + Index(base, operand, 1), number + base * operand + 1
        else:
            method = {"+": "__add__", "*": "__mul__", "//": "__floordiv__", "%": "__mod__"}[operation]
            index, number = getattr(index, method)(operand), getattr(number, method)(operand)
        assert (index.base or 0) * index.step + index.offset == number
