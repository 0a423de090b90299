"""The stepped kernels against the golden codes, and their arithmetic against whole numbers."""

from fractions import Fraction

import numpy as np
import pytest

import d4r
import golden_k
import goldens
from d4r import reference
from d4r.compiler import IoTypes, make_plan
from d4r.formats import package
from d4r.graph import FrameValues, Sizes
from d4r.reference import primitives
from d4r.testing.random_k_layers import lone_k_layer
from d4r.testing.random_presets import random_preset
from d4r.testing.temporal_suite import without_layers
from d4r.tools.stages import step_through
from d4r_kernels.stepped import halves, tables
from d4r_shaders import f32, u32, vector
from d4r_shaders.known_targets import WEBGPU
from helpers import d4r_command
from test_token_functions import HALVES, on_device  # noqa: F401

BACKENDS = [pytest.param(each, marks=pytest.mark.full) for each in ("vulkan", "wgpu", "hip")]


def stepped(model, backend, frame, inputs):
    with d4r.Engine(model, backend, exact=True) as engine:
        (step,) = step_through(engine, frame, inputs)
    return step.results


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_golden_codes_of_presets_m_and_l(shared, cards, backend):
    cards("gfx1100")
    cases = [goldens.layer_case(shared, *each, exact=True) for each in goldens.STEPPED_LAYERS]
    for case in cases + [goldens.product_case(shared, name) for name in goldens.PRODUCTS]:
        model = d4r.Model(name="case", architecture="test", graph=case.graph)
        for name, values in stepped(model, backend, case.frame, case.inputs).items():
            np.testing.assert_array_equal(case.known(name, values), case.expected[name], name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_golden_codes_of_preset_k(shared, cards, backend):
    cards("gfx1100")
    for op, inputs, expected in golden_k.layer_cases(shared / "golden/k"):
        size = inputs["tokens"].shape[1::-1]
        results = stepped(lone_k_layer(op), backend, FrameValues(Sizes(size, size)), inputs)
        for actual, golden in zip(results.values(), expected, strict=True):
            np.testing.assert_array_equal(actual, golden)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tables.fp8, reference.round_fp8),
        (tables.activation, primitives.activation),
        (tables.weight, primitives.attention_weight),
        (tables.wide_weight, primitives.wide_attention_weight),
    ],
)
def test_tables(ours, theirs):
    np.testing.assert_array_equal(np.frombuffer(tables.table(ours), "<f2"), theirs(HALVES))


def nearest(number):
    """Round a whole number of 2⁻⁴⁸ to f16. In f64, its last bit stands for all that follow."""
    units = number * 2**48
    dropped = max(abs(int(units)).bit_length() - 50, 0)
    kept = abs(int(units)) >> dropped | bool(abs(units) % (1 << dropped))
    return np.float16(np.copysign(np.ldexp(float(kept), dropped - 48), float(number)))


def test_sums_and_products_of_any_codes(on_device):  # noqa: F811
    """The long sum takes away nearly all of its first term, and ends with a tiny one that breaks ties."""

    def fused(a, b):
        total = halves.ExactSum()
        for left, right in ((a, a), (b, halves.ONE), (a ^ 0x8000, a ^ 1), (a & 0x8003, 1)):
            total.add(left, right)
        return total.rounded()

    def apply(function):
        return (
            on_device(
                lambda pair: vector(*[function(*pair.to(u32)).to(f32)] * 2),
                np.float32(codes).ravel(),
                lambda x: x,
            )[::2]
            .astype(np.uint16)
            .view(np.float16)
        )

    edges = [0, 1, 0x3FF, 0x400, 0x3C00, 0x3C01, 0x1000, 0x0C01, 0x7BFF, 0x7C00, 0x7E00]
    edges += [each | 0x8000 for each in edges]
    codes = np.random.default_rng(0).integers(0, 1 << 16, (4096, 2), np.uint16)
    codes[: len(edges) ** 2] = [(a, b) for a in edges for b in edges]
    first = codes[:, 0]
    a, b, beside, tiny = (
        each.view(np.float16).astype(float) for each in (first, codes[:, 1], first ^ 1, first & 0x8003)
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(apply(halves.add), np.float16(a + b))
        np.testing.assert_array_equal(apply(halves.multiply), np.float16(a * b))
        terms = np.stack([a * a, b, -a * beside, tiny * 2.0**-24], axis=1)
        sums = [nearest(sum(map(Fraction, row))) if np.isfinite(row).all() else sum(row) for row in terms]
    np.testing.assert_array_equal(apply(fused), np.float16(sums))


def test_a_frame_of_1080p_fits_the_default_limits_of_webgpu():
    graph = random_preset("M").model("M").graph
    plan = make_plan(graph, WEBGPU, "f16", IoTypes.of(graph, "float16"), exact=True)
    sizes = Sizes((1920, 1080), (3840, 2160))
    steps = [each for stage in plan.stages for each in stage.results if each.name.endswith(".steps")]
    assert max(each.bytes(sizes) for each in steps) <= WEBGPU.binding_size
    assert len(plan.weights[0]) < 8e6


@pytest.mark.full
def test_verify_takes_it(tmp_path):
    package.write(without_layers(), tmp_path / "model.d4r")
    done = d4r_command("verify", tmp_path / "model.d4r", "--exact", "--backend", "vulkan")
    assert done.returncode == 0, done.stderr
