"""Preset K's stages against other people's figures, in the reference and on every backend."""

import hashlib
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

import d4r
import golden_k
import golden_k_stages
from d4r.graph.preset_k import table_number
from d4r.graph.shapes import Sizes
from d4r.metrics import psnr
from d4r.networks.preset_k import PresetK
from d4r.tools.agreement import k_stage_agreement
from d4r.tools.stages import step_through

PATHS = {
    "cpu": {"backend": "cpu"},
    "exact": {"backend": "cpu", "exact": True},
    "vulkan": {"backend": "vulkan"},
    "wgpu": {"backend": "wgpu"},
    **{name: {"backend": "hip", "device": name} for name in ("gfx1030", "gfx1201")},
}
QUICK = ("cpu", "exact", "vulkan", "wgpu")


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK)) for name in PATHS])
def path(request, cards):
    cards("gfx1030", "gfx1201")
    return request.param


@pytest.fixture
def run(path):
    @cache
    def engine_for(graph):
        model = d4r.Model(name="case", architecture="test", graph=graph)
        return engines.enter_context(d4r.Engine(model, **PATHS[path]))

    def run(case):
        (step,) = step_through(engine_for(case.graph), case.frame, case.inputs)
        return list(step.results.values())

    with ExitStack() as engines:
        yield run


@pytest.mark.parametrize("stage", ["input", "output"])
@pytest.mark.parametrize("name", golden_k_stages.SEEDS)
def test_stages(shared, path, run, name, stage):
    for case in golden_k_stages.stage_cases(shared, name, stage):
        for (role, expected), values in zip(case.expected.items(), run(case), strict=True):
            found = k_stage_agreement(values, expected, "" if (name, role) == ("ldr", "output") else role)
            print(path, name, role, found)
            assert found.is_same and (path != "exact" or found.identical >= 0.99)


@pytest.mark.parametrize("way", golden_k_stages.WAYS)
def test_exposure(shared, run, way):
    golden_k_stages.check_exposures(shared, way, run)


def test_the_seeded_tables_and_their_choice(shared):
    lut = PresetK(hdr=True, layers=[], tables=golden_k_stages.tables()).lut
    assert hashlib.sha256(lut).hexdigest() in (shared / "golden/k/hashes.json").read_text()
    assert [table_number(Sizes((each, each), (600, 600))) for each in (600, 400, 300, 1)] == [4, 10, 14, 14]


@pytest.mark.full
@pytest.mark.parametrize(("backend", "matrix_units"), [("cpu", False), ("vulkan", False), ("vulkan", True)])
def test_whole_frames(shared, backend, matrix_units):
    golden, layers = np.load(shared / "golden/k/frames.npz"), [golden_k.layer(each) for each in range(11)]
    model = PresetK(hdr=True, layers=layers, tables=golden_k_stages.tables()).model("K")
    (y, x), cells = np.mgrid[:128, :128], 2 * golden_k.rand(90, 4096).reshape(-1, 4)
    guides = {
        "motion": np.float32(np.dstack([x * 0 + 1, x * 0])),
        "depth": np.full((128, 128), 0.5, np.float32),
    }
    with d4r.Engine(model, backend, matrix_units=matrix_units) as engine:
        for number, (jitter, least) in enumerate([((0.25, -0.25), 56), ((-0.125, 0.375), 47)]):
            color = np.float16(cells[32 * (y // 8) + (x + number) // 8])
            result, expected = (
                engine.run(color, jitter=jitter, **guides),
                np.float32(golden[f"f{number}_output"]),
            )
            corners = np.float32([result[:48, :48], result[-48:, -48:]])
            decibels = psnr(corners, expected, float(np.abs(expected).max()))
            print(backend, number, decibels)
            assert decibels >= least
            assert engine.save_state().tensors["previous_exposure"][0, 0, 0] == golden[f"f{number}_exposure"]
