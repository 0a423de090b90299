"""The kernels' roundings and stand-in functions, on every f16. A true GELU would pass the layers' gate."""

from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest

import d4r
import goldens
from d4r import reference
from d4r.device.contract import Binding, Download, Launch, Upload
from d4r.device.selection import select
from d4r.reference.features import dithered_fp8
from d4r.runtime.resources import run_now
from d4r.testing.random_presets import random_preset
from d4r_kernels.rounding import nearest_f16, to_fp8
from d4r_kernels.temporal.features import _dithered, _limited
from d4r_kernels.temporal.stage import quotient
from d4r_kernels.tokens.functions import activation, attention_weight
from d4r_shaders import (
    Buffer,
    f16,
    f32,
    kernel,
    local_index,
    narrow,
    pack_exact,
    pack_half,
    typed,
    u32,
    unpack_half,
    vector,
    workgroup_id,
)
from d4r_shaders.ir import walk
from d4r_shaders.known_targets import VULKAN
from d4r_shaders.types import f32x2
from helpers import plan_for

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
FINITE = np.isfinite(HALVES)


@pytest.fixture(params=["vulkan", "wgpu", "hip"])
def on_device(request, cards):
    """Applies a function to pairs of values: in f16 on vulkan and hip, and in f32 on wgpu."""
    cards("gfx1201")
    backend, info = select(request.param, None)

    def apply(function, values, given=narrow):
        @kernel(info.target, workgroup_size=64)
        def mapped():
            array, at = Buffer("values", f32x2, writable=True), workgroup_id()[0] * 64 + local_index()
            array[at] = function(given(array[at])).to(f32)

        with ExitStack() as held:
            device, size = held.enter_context(backend.open(info)), values.nbytes
            program = held.enter_context(device.load(mapped, backend.compile(mapped, info.target)))
            buffer = held.enter_context(device.allocate(size))
            up, down = (
                held.enter_context(device.allocate_staging(size, way)) for way in ("upload", "download")
            )
            with up.mapped() as memory:
                memory[:] = values.tobytes()
            launch = Launch(program, [Binding(buffer, 0, size)], (len(values) // 128, 1, 1))
            run_now(device, Upload(up, buffer), launch, Download(buffer, down))
            with down.mapped() as memory:
                return np.frombuffer(bytes(memory), np.float32)

    return apply


def assert_primitives(on_device, fp8, activated, weights):
    np.testing.assert_array_equal(on_device(to_fp8, HALVES)[FINITE], fp8[FINITE])
    # The tables round each step to f16, which moves a weight by up to 1/32.
    np.testing.assert_allclose(on_device(activation, HALVES)[FINITE], activated[FINITE], rtol=1e-3, atol=1e-3)
    ratios = on_device(attention_weight, HALVES)[FINITE] / weights[FINITE]
    assert np.abs(ratios - 1).max() < 0.04 and np.abs(ratios - 1)[np.abs(HALVES[FINITE]) > 1].mean() < 0.01


def test_against_the_reference(on_device):
    with np.errstate(all="ignore"):
        values = HALVES.astype(np.float64)
        tables = [
            each(values) for each in (reference.round_fp8, reference.activation, reference.attention_weight)
        ]
    assert_primitives(on_device, *tables)


def test_against_the_goldens(shared, on_device):
    tables = goldens.arrays(shared, "primitives")
    assert_primitives(
        on_device,
        *(goldens.tokens(tables[name]) for name in ("f16_to_e4m3", "activation", "attention_weight")),
    )


def stored_by(on_device, pack, values):
    """The f16 values in the words that `pack` makes of pairs of f32."""

    def codes(pair):
        word = pack(pair)
        return vector(word & 0xFFFF, word >> 16)

    return on_device(codes, values, lambda pair: pair).astype(np.uint16).view(np.float16)


@pytest.mark.parametrize(
    "pack",
    [lambda pair: pack_exact(*nearest_f16(narrow(pair))), lambda pair: pack_half(*pair)],
    ids=["narrowed", "packed"],
)
def test_rounding_to_f16(on_device, pack):
    values = (np.random.default_rng(0).normal(size=4096) * np.logspace(-8, 4, 4096)).astype(np.float32)
    values[:2] = 2049, 2051  # Ties.
    np.testing.assert_array_equal(stored_by(on_device, pack, values), values.astype(np.float16))


@pytest.mark.parametrize("noise", [0, 77, 127])
def test_dithering_rounds_at_each_step(on_device, noise):
    values = (np.random.default_rng(0).normal(size=1 << 16) * np.logspace(-4, 3, 1 << 16)).astype(np.float32)
    found = stored_by(on_device, lambda pair: _dithered(_limited(pair), typed(noise, u32)), values)
    np.testing.assert_array_equal(found, dithered_fp8(values, np.uint16(noise)))


def conversions_there_and_back(traced):
    """To f16 and at once to f32 again, which NVIDIA's compiler takes for no change."""

    def is_narrowed(step):
        if step.op == "convert":
            return step.type.element == f16
        return step.op in ("bitcast", "vector", "lane") and any(map(is_narrowed, step.operands))

    widenings = (step for step in walk(traced.body) if step.op in ("convert", "unpack_half"))
    return [step for step in widenings if step.type.element == f32 and is_narrowed(step.operands[0])]


def test_no_kernel_rounds_by_converting_there_and_back():
    @kernel(VULKAN["f16"], workgroup_size=64)
    def mistaken():
        array = Buffer("values", f32x2, writable=True)
        array[0] = unpack_half(pack_half(*array[0])) + narrow(array[1]).to(f32)

    assert len(conversions_there_and_back(mistaken)) == 2
    models = [*(random_preset(letter).model(letter) for letter in "ML"), d4r.load(fx="(rotate :angle 3)")]
    for model, target in product(models, ("tensor-cores", "f16")):
        for traced in plan_for(model.graph, VULKAN[target], "f16", "float32").kernels.values():
            assert not conversions_there_and_back(traced), traced.name


def test_quotients_are_exact_on_both_sides_of_a_multiple(on_device):
    random = np.random.default_rng(0)
    divisors = np.concatenate([np.arange(1, 1025), random.integers(1, 1 << 16, 7168)])
    quotients = np.minimum(random.integers(1, 1 << 18, len(divisors)), (2**32 - 2) // divisors)
    pairs = np.concatenate([np.stack([quotients * divisors + step, divisors], 1) for step in (-1, 0, 1)])
    found = on_device(
        lambda pair: vector(quotient(*pair), 0),
        pairs.astype(np.uint32).ravel(),
        lambda pair: pair.bits_as(u32),
    )
    np.testing.assert_array_equal(found[::2], pairs[:, 0] // pairs[:, 1])
