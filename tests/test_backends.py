"""The equivalence suite, on each built-in backend and on the paths that other devices would take."""

import subprocess
from typing import ClassVar

import pytest

from d4r.testing import BackendSuite
from d4r_vulkan import VulkanBackend
from d4r_wgpu import WgpuBackend


class ValidatedVulkan(VulkanBackend):
    def compile(self, kernel, target):
        code = super().compile(kernel, target)
        version = "vulkan1.3" if target.rounds_to_half else "vulkan1.1"
        done = subprocess.run(["spirv-val", "--target-env", version, "-"], input=code, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return code


class Thorough(BackendSuite):
    @pytest.mark.full
    @pytest.mark.parametrize("seed", range(10, 40))
    def test_more_random_graphs(self, seed):
        self.test_random_graph(seed)


@pytest.mark.usefixtures("silent_validation")
class TestVulkan(Thorough):
    backend = ValidatedVulkan()

    def test_matrix_tiles_are_in_use(self):
        """Without them this class would quietly repeat the next."""
        assert any(info.target.matrix for info in self.backend.devices())


@pytest.mark.usefixtures("silent_validation")
class TestVulkan11(BackendSuite):
    """No matrix units, no f16, and the least workgroup memory and threads that Vulkan allows."""

    backend = ValidatedVulkan()
    target_changes: ClassVar = {
        "matrix": None,
        "rounds_to_half": False,
        "workgroup_memory": 16384,
        "workgroup_size": 128,
    }
    # These kernels differ little from wgpu's, and take long to compile in software.
    only_in_full_runs = ("f32", "random_graph", "integer_pictures", "temporal", "history", "window_layer")


class TestWgpuAtDefaultLimits(Thorough):
    backend = WgpuBackend(large_buffers=False)
