"""The checks that the suite leans on really catch what they are there for."""

import numpy as np
import pytest

import d4r
from d4r.compiler import link
from d4r.device import cache
from d4r.device.cache import CacheEntry
from d4r.testing.graphs import compact, picture
from d4r.testing.guard import GuardedBackend
from d4r.testing.suite import assert_same_picture
from d4r.tools.agreement import agreement
from d4r_kernels.pointwise import Pointwise
from d4r_vulkan import VulkanBackend
from helpers import plan_for

MODEL = compact()
IMAGE = picture(MODEL.graph, 20, 20)


def test_validation_reports_a_missing_barrier(monkeypatch, capfd):
    monkeypatch.setattr("d4r_vulkan.recording.VulkanRecording._barrier", lambda *_: None)
    with d4r.Engine(MODEL, "vulkan") as engine:
        engine.run(IMAGE)
    assert "SYNC-HAZARD" in capfd.readouterr().out


def test_poison_shows_unwritten_values(monkeypatch):
    monkeypatch.setattr(Pointwise, "grid", lambda *_: (1, 1, 1))
    with d4r.Engine(d4r.load("bicubic"), GuardedBackend(VulkanBackend())) as engine:
        assert np.isnan(engine.run(IMAGE)[-1]).all()


def test_guard_bytes_show_a_stray_write(monkeypatch):
    true_assign = link.assign

    def a_row_short(uses):
        numbers, buffers = true_assign(uses)
        return numbers, tuple(
            each._replace(size=each.size - 480 * (each.role == "output")) for each in buffers
        )

    monkeypatch.setattr(link, "assign", a_row_short)
    engine = d4r.Engine(d4r.load("bicubic"), GuardedBackend(VulkanBackend()))
    executable = engine.compile(engine.prepare(IMAGE))
    instance = engine.executor.runner.load(executable)
    instance.write({executable.inputs[0]: IMAGE})
    instance.run(executable.segments[0].batches[0][0])
    with pytest.raises(AssertionError, match="wrote past the end"):
        engine.close()


@pytest.mark.parametrize(
    ("precision", "error", "everywhere", "is_same"),
    [
        ("f32", 9e-4, True, True),
        ("f32", 11e-4, False, False),
        ("f16", 1.9 / 255, False, True),
        ("f16", 2.1 / 255, False, False),
        ("f16", 2e-3, True, False),
        ("f16", np.nan, False, False),
    ],
)
def test_tolerances(precision, error, everywhere, is_same):
    actual = IMAGE.copy()
    actual[... if everywhere else (0, 0, 0)] += error
    assert agreement(actual, IMAGE, precision).is_same == is_same


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.usefixtures("silent_validation")
def test_pipelines_are_cached_and_damage_is_rebuilt(cache_folder):
    def run():
        with d4r.Engine(MODEL, "vulkan", "f16") as engine:
            assert_same_picture(engine, IMAGE)
        return {path: (path.stat().st_ino, path.stat().st_size) for path in cache_folder.glob("kernels/*")}

    entries = run()
    plan = plan_for(MODEL.graph, VulkanBackend().devices()[0].target, "f16", "float32")
    assert len(entries) == len(plan.kernels)
    assert run() == entries
    for path in entries:
        path.write_bytes(b"damage")
    assert all(size > len(b"damage") for _, size in run().values())


def test_a_cache_that_cannot_be_written_is_no_error(cache_folder):
    cache_folder.write_text("a file where the folder should be")
    CacheEntry("key").write(b"content")
    assert CacheEntry("key").read() is None
