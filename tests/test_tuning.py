"""`d4r tune`. The tests decide which schedule is fastest, so that none depends on a clock."""

import json
import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import d4r
from d4r.compiler.code import CodeSource
from d4r.compiler.tuned import Tuned, problem_of
from d4r.device import cache
from d4r.device.selection import select
from d4r.engine.gpu import GpuExecutor
from d4r.formats import package
from d4r.testing.graphs import compact, picture
from d4r.testing.suite import assert_same_picture
from d4r.tools import tuning
from d4r_kernels.convolution.direct import Direct
from d4r_shaders.known_targets import VULKAN, WEBGPU
from d4r_vulkan import VulkanBackend
from helpers import DATA, d4r_command, plan_for

MODEL = compact(features=8)


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Four pixels in a thread are twice as fast as eight, and nothing else matters."""

    def measure(engine, *arguments, **options):
        timing = real(engine, *arguments, **options)
        times = {each.name: getattr(each.schedule, "pixels", 8) for each in stages_of(engine)}
        stages = tuple(replace(each, milliseconds=times.get(each.name, 0)) for each in timing.stages)
        return replace(timing, gpu_milliseconds=sum(times.values()), stages=stages)

    real = tuning.measure
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "cache")
    monkeypatch.setattr(tuning, "measure", measure)
    monkeypatch.setattr("d4r.tools.timing.WARM_UP_SECONDS", 0)
    monkeypatch.setattr(Direct, "choices", {"pixels": (4, 8)})
    package.write(MODEL, path := tmp_path / "model.d4r")
    return lambda *more: d4r_command(
        "tune", path, "--backend", "wgpu", "--size", "20x12", "--frames", 1, *more
    )


def stages_of(engine):
    return engine.executor.check(engine.prepare(picture(MODEL.graph, 31, 17, "uint8")))[0].stages


def executor_on(choice):
    return closing(GpuExecutor(choice, None, None, {}))


def read_tuned(choice):
    with executor_on(choice) as executor:
        return executor.read_tuned()


def pixels_in_use():
    with d4r.Engine(MODEL, "wgpu") as engine:
        assert_same_picture(engine, picture(MODEL.graph, 31, 17, "uint8"))
        return {each.schedule.pixels for each in stages_of(engine)}


def test_the_winners_are_kept_and_used_until_their_kernels_change(tune):
    assert 8 in pixels_in_use()
    report = json.loads(tune("--json").stdout)
    assert report["tuned_milliseconds"] < report["default_milliseconds"] and report["is_complete"]
    assert {each["schedule"] for each in report["layers"]} == {"Direct: pixels 4"}
    assert pixels_in_use() == {4}
    choice = select("wgpu", None)
    assert read_tuned(choice._replace(info=replace(choice.info, driver="newer"))) == {}
    with executor_on(choice) as executor:
        executor.write_tuned({key: each._replace(kernel="older") for key, each in read_tuned(choice).items()})
    assert 8 in pixels_in_use()


def test_a_wrong_winner_is_not_kept(tune, monkeypatch):
    pack = Direct.pack
    monkeypatch.setattr(Direct, "pack", lambda self, weight: pack(self, weight) * np.float32(self.pixels / 8))
    done = tune()
    assert done.returncode == 1 and "none is kept" in done.stderr and not read_tuned(select("wgpu", None))


def test_a_schedule_that_the_driver_refuses_is_passed_over(tune, monkeypatch):
    def measure(engine, *arguments, **options):
        if engine.executor.compiler.code.tuned:
            raise d4r.DeviceError("too many registers")
        return real(engine, *arguments, **options)

    real = tuning.measure
    monkeypatch.setattr(tuning, "measure", measure)
    assert "the defaults stay" in tune().stdout


def test_running_out_of_time_and_the_cpu_are_told(tune):
    assert "time ran out" in tune("--seconds", 0).stderr
    assert "for one GPU" in tune("--backend", "cpu").stderr


def neighbours(model, target):
    source = CodeSource(VulkanBackend(), target, {})
    plan_for(model.graph, target, "f16", "uint8", source.pick)
    for offered in source.offers.values():
        for first in {type(each): each for each in reversed(offered)}.values():
            yield from ((problem_of(offered), offered, each) for each in first.neighbours())


@pytest.mark.parametrize("target", [WEBGPU, VULKAN["tensor-cores"]], ids=["plain", "matrices"])
def test_every_neighbour_is_found_again_from_its_record(target, monkeypatch):
    monkeypatch.setattr(VulkanBackend, "compile", lambda *_: b"")
    found = list(neighbours(MODEL, target))[::3]
    assert len(found) > 3 and all(Tuned.of(each).among(offered) == each for _, offered, each in found)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["vulkan", "wgpu"])
def test_every_neighbour_gives_the_same_picture(backend):
    for problem, _, schedule in neighbours(MODEL, select(backend, None).info.target):
        with d4r.Engine(MODEL, backend) as engine:
            engine.executor.compiler.code.tuned = {problem: Tuned.of(schedule)}
            assert_same_picture(engine, picture(MODEL.graph, 75, 43, "uint8"))
            assert schedule in engine.executor.compiler.code.offers


def test_a_layers_name_is_the_same_in_every_process(monkeypatch):
    monkeypatch.setattr(VulkanBackend, "compile", lambda *_: b"")
    for model in (d4r.load("temporal"), *map(d4r.load, DATA.glob("exports/*_old_11.onnx"))):
        source = CodeSource(VulkanBackend(), VULKAN["tensor-cores"], {})
        plan_for(model.graph, VULKAN["tensor-cores"], "f16", "float32", source.pick)
        texts = [repr(offered[0]) for offered in source.offers.values()]
        assert texts and not re.search(r" at 0x|set\(", "".join(texts))
