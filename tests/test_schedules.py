"""Schedules that a software driver would not be given, forced on it with few enough channels to compile."""

from dataclasses import replace

import numpy as np
import pytest

import d4r
from d4r.compiler import IoTypes
from d4r.compiler.planner import make_plan
from d4r.graph import Conv, GraphBuilder
from d4r.testing.cases import CASES
from d4r.testing.graphs import compact, picture
from d4r.testing.guard import GuardedBackend
from d4r.testing.suite import assert_same_picture
from d4r_kernels.convolution import candidates
from d4r_kernels.convolution.direct import Direct
from d4r_kernels.convolution.resident import Resident
from d4r_kernels.convolution.streamed import Streamed
from d4r_shaders.known_targets import VULKAN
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


def small_layers(channels, **window):
    """The second layer reads features, with so few channels that a software driver compiles it soon."""
    random, net = np.random.default_rng(0), GraphBuilder(3)
    x = net.dense(net.input, random.normal(0, 0.5, (channels, 3)).astype("f4"))
    weight, bias = (random.normal(0, 0.1, shape).astype("f4") for shape in [(16, channels, 3, 3), 16])
    x = net.apply("prelu", net.add(Conv(weight, bias, **window), x), constant=bias * 9)
    net.dense(x, random.normal(0, 0.3, (3, 16)).astype("f4"))
    return d4r.Model(name="layers", architecture="test", graph=net.build())


@pytest.mark.parametrize(
    ("channels", "window"),
    [
        (8, {}),
        (5, {"border": "reflect"}),
        pytest.param(8, {"border": "edge"}, marks=pytest.mark.full),
        pytest.param(8, {"padding": (2, 0, 0, 2)}, marks=pytest.mark.full),
    ],
)
def test_blind_loads_leave_the_border_right(force, channels, window):
    """Its strips are narrower than the picture, so some steps lie wholly inside."""
    force(small_layers(channels, **window), Resident, 0, columns=1, channel_subgroups=1, channel_tiles=2)


def test_joined_inputs_are_read_in_unrolled_chunks(force):
    force(CASES["dense-block"](), Streamed, 0, rows=2)


@pytest.mark.parametrize(("name", "width"), [("tensor-cores", 8), ("rdna4", 16)])
def test_48_channels_take_half_tiles_where_the_card_has_them(name, width):
    graph = compact(features=48).graph
    plan = make_plan(
        graph,
        VULKAN[name],
        "f16",
        IoTypes.of(graph, "uint8"),
        lambda each: next(iter(each), None),
        frozenset(),
        False,
    )
    middle = plan.stages[1].schedule
    assert (middle.convolution.source.channels, middle.kernel.matrix.n) == (48, width)
