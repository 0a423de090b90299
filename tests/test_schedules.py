"""Schedules that a software driver would not be given, forced on it with few enough channels to compile."""

from dataclasses import replace

import pytest

import d4r
from d4r.testing.cases import CASES
from d4r.testing.graphs import compact, picture
from d4r.testing.guard import GuardedBackend
from d4r.testing.suite import assert_same_picture
from d4r_kernels.convolution import candidates
from d4r_kernels.convolution.direct import Direct
from d4r_kernels.convolution.resident import Resident
from d4r_kernels.convolution.streamed import Streamed
from d4r_vulkan import VulkanBackend


@pytest.fixture
def force(monkeypatch, silent_validation):
    def check(model, kind, place, *, unfit=0, **settings):
        """`unfit` is how many layers cannot take the settings, and keep their own."""
        fitted = []

        def only_one(convolution, target):
            for_hardware = candidates(convolution, replace(target, software=False))
            usual = [each for each in for_hardware if isinstance(each, kind)][place]
            fitted.append(usual.with_settings(settings).fits)
            yield usual.with_settings(settings) if fitted[-1] else usual

        monkeypatch.setattr("d4r.compiler.fused_stage.candidates", only_one)
        # So few multiprocessors make each workgroup's share span several strips.
        with d4r.Engine(model, GuardedBackend(VulkanBackend(), compute_units=1)) as engine:
            assert_same_picture(engine, picture(model.graph, 75, 43, "uint8"))
        assert fitted.count(False) == unfit < len(fitted)

    return check


@pytest.mark.parametrize("place", [pytest.param(0, marks=pytest.mark.full), -1], ids=["first", "last"])
@pytest.mark.parametrize("kind", [Resident, Streamed, Direct])
def test_a_hardware_schedule_gives_the_same_picture(force, kind, place):
    force(compact(features=8), kind, place)


@pytest.mark.parametrize("stages_weights", [False, True])
def test_residuals_are_read_early_whichever_way_the_weights_come(force, stages_weights):
    force(CASES["gate"](), Resident, -2, stages_weights=stages_weights)


@pytest.mark.parametrize("starts_from_bias", [False, True])
def test_the_bias_comes_first_or_last(force, starts_from_bias):
    """The layer that writes the picture can only add it last."""
    force(compact(features=8), Resident, -1, unfit=int(starts_from_bias), starts_from_bias=starts_from_bias)
