"""Schedules that a software driver would not be given, forced on it with few enough channels to compile."""

from dataclasses import replace

import numpy as np
import pytest

from d4r import reference
from d4r.runtime.agreement import agreement
from d4r.runtime.gpu import GpuRunner
from d4r.runtime.runner import Job
from d4r.runtime.selection import select
from d4r.testing.graphs import compact, picture
from d4r.testing.guard import GuardedBackend
from d4r_kernels.convolution import candidates
from d4r_kernels.convolution.direct import Direct
from d4r_kernels.convolution.resident import Resident
from d4r_kernels.convolution.streamed import Streamed
from d4r_vulkan import VulkanBackend


@pytest.mark.usefixtures("silent_validation")
@pytest.mark.parametrize("place", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("kind", [Resident, Streamed, Direct])
def test_a_hardware_schedule_gives_the_same_picture(kind, place):
    def choose(convolution, target):
        for_hardware = candidates(convolution, replace(target, software=False))
        yield [each for each in for_hardware if isinstance(each, kind)][place]

    graph = compact(features=8).graph
    image = picture(graph, 75, 43, "uint8")
    result = np.empty((86, 150, 3), np.uint8)
    # So few multiprocessors make each workgroup's share span several strips.
    runner = GpuRunner(
        graph, select(GuardedBackend(VulkanBackend(), compute_units=1), None), "f16", None, choose
    )
    runner.start(Job(image, (slice(None), slice(None)), result))
    runner.finish()
    runner.close()
    assert agreement(result, reference.evaluate(graph, reference.to_unit(image)), "f16").is_same
