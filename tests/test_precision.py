"""`auto` moves to f32 only the stages that need it."""

from unittest import mock

import numpy as np
import pytest

import d4r
from d4r.engine import rounding_trials
from d4r.formats import package
from d4r.graph import Conv
from d4r.metrics import psnr
from d4r.reference.probes import probes
from d4r.testing.graphs import Sketch, compact, picture
from d4r.testing.guard import GuardedBackend
from d4r_vulkan import VulkanBackend


def detour(shift, factor):
    """Two of its five layers carry the picture far from 0..1, and back."""
    net, same = Sketch(3), np.eye(3, dtype=np.float32)[..., None, None]
    x = net.add(Conv(same), net.input)
    x = net.add(Conv(same * np.float32(factor), np.full(3, shift, np.float32)), x)
    x = net.add(Conv(same / np.float32(factor), np.full(3, -shift / factor, np.float32)), x)
    net.add(Conv(same), net.add(Conv(same), x))
    return net.model()


def uses_matrix_units(engine, image):
    executable = engine.compile(engine.prepare(image))
    stages = (each for each in executable.segments[0].batches[0] if each.flops)
    return [bool(executable.shaders[each.shader].matrix) for each in stages]


@pytest.mark.usefixtures("silent_validation")
def test_only_the_stage_that_f16_spoils_runs_in_f32():
    model, image = detour(300, 1), probes(3)["noise"]
    with (
        d4r.Engine(model, "vulkan", "f16") as plain,
        d4r.Engine(model, GuardedBackend(VulkanBackend())) as engine,
    ):
        assert psnr(plain.run(image), image) < 30 and psnr(engine.run(image), image) > 60
        assert uses_matrix_units(engine, image).count(False) == 1


@pytest.mark.usefixtures("silent_validation")
@pytest.mark.parametrize("tile", [None, 8])
def test_an_overflow_moves_only_the_stage_that_reads_it(tile):
    model = detour(0, 4096)
    dim = picture(model.graph, 12, 10)
    with d4r.Engine(model, GuardedBackend(VulkanBackend()), tile=tile) as engine:
        assert all(uses_matrix_units(engine, dim))
        images = [dim, dim * 100, dim, dim * 100]
        with pytest.warns(d4r.AccuracyWarning, match="the stages that need it") as said:
            results = list(engine.stream(images))
        results.append(engine.run(dim * 100))
        np.testing.assert_allclose(results, [*images, dim * 100], rtol=3e-3, atol=1e-4)
        assert len(said) == 1 and uses_matrix_units(engine, dim) == [True, True, False, True, True]


def test_effects_do_not_hide_a_network_from_the_probes(tmp_path):
    package.write(detour(300, 1), tmp_path / "touchy.d4r")
    model = d4r.load(tmp_path / "touchy.d4r", fx="(-> (invert) (blend :amount 0.5))")
    assert [type(each) for each in rounding_trials.wide_operations(model)] == [Conv]


def test_a_network_is_probed_once_and_a_sound_one_is_left_alone():
    with mock.patch.object(rounding_trials, "_wide_parts", wraps=rounding_trials._wide_parts) as probing:
        found = [rounding_trials.wide_operations(each) for each in (detour(301, 1), detour(301, 1))]
    assert probing.call_count == 1 and [len(each) for each in found] == [1, 1]
    assert not rounding_trials.wide_operations(compact())


@pytest.mark.full
def test_a_touchy_real_network_holds_50_db_on_the_probes(shared):
    model = d4r.load(shared / "models/span_ntire24_ch28_x4.pth")
    with d4r.Engine(model, "vulkan") as engine, d4r.Engine(model, "reference") as reference:
        for probe in probes(3).values():
            assert psnr(engine.run(probe).clip(0, 1), reference.run(probe).clip(0, 1)) >= 50
