"""The temporal kernels against other people's figures, on every backend."""

import numpy as np
import pytest

import d4r
import goldens
from d4r import reference
from d4r.graph import TokenMerge
from d4r.tools.agreement import stage_agreement
from d4r.tools.stages import step_through

PATHS = {
    "vulkan": {"backend": "vulkan"},
    "wgpu": {"backend": "wgpu"},
    "vulkan-plain": {"backend": "vulkan", "matrix_units": False},
    **{name: {"backend": "hip", "device": name} for name in ("gfx1030", "gfx1100", "gfx1201")},
}


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.full] * (name != "vulkan")) for name in PATHS])
def run(request, cards):
    cards("gfx1030", "gfx1100", "gfx1201")

    def run(case):
        with d4r.Engine(
            d4r.Model(name="case", architecture="test", graph=case.graph), **PATHS[request.param]
        ) as engine:
            (step,) = step_through(engine, case.frame, case.inputs)
        return {name: case.known(name, values) for name, values in step.results.items()}

    return run


@pytest.mark.parametrize(("kind", "shift_x", "shift_y"), goldens.LAYERS)
def test_layers_pass_the_gate(shared, run, kind, shift_x, shift_y):
    case = goldens.layer_case(shared, kind, shift_x, shift_y)
    results = run(case)
    found = stage_agreement(results[kind], case.expected[kind], case.op.storage, through_layer=True)
    print(kind, found)
    assert found.psnr >= 39 and found.largest_error <= 1 and found.is_same
    if case.op.merge is not None:
        merged = results[f"{kind}.merged"]
        (of_its_own,) = reference.run_node(
            TokenMerge(case.op.merge, case.op.merge_bias), [results[kind]], case.frame
        )
        assert np.abs(merged).max() == 6.5 and (merged == of_its_own).mean() >= 0.98
        assert stage_agreement(merged, case.expected[f"{kind}.merged"], "fp8", merged=True).is_same


@pytest.mark.parametrize("name", goldens.PRODUCTS)
def test_products(shared, run, name):
    case = goldens.product_case(shared, name)
    assert (run(case)[name] == case.expected[name]).mean() >= 0.99


@pytest.mark.parametrize(("preset", "light", "number", "stage"), goldens.STAGES)
def test_stages(shared, run, preset, light, number, stage):
    case = goldens.stage_case(shared, preset, light, number, stage)
    for name, values in run(case).items():
        found = stage_agreement(values, case.expected[name], case.graph.shapes[name].storage)
        print(name, found)
        assert found.is_same and (stage != "exposure" or found.identical == 1)
        if name == "features":
            steps = np.abs(values - case.expected[name]) / np.maximum(
                np.abs(case.expected[name]) / 8, 2.0**-9
            )
            assert (steps <= 1).mean() >= 0.995
