"""The equivalence suite, on each built-in backend and on the paths that other devices would take."""

import subprocess
import sys
from dataclasses import replace
from typing import ClassVar

import pytest

from d4r.compiler.code import CodeSource
from d4r.device.selection import select
from d4r.networks.preset_k_layers import K_LAYERS
from d4r.testing import BackendSuite
from d4r_shaders import MatrixUnits
from d4r_vulkan import VulkanBackend
from d4r_wgpu import WgpuBackend


class KeptOpen:
    """A backend whose engines share one device. NVIDIA's driver opens them slowly, and one at a time."""

    kept: ClassVar = {}

    def open(self, info):
        if (key := (self, info.index)) not in self.kept:
            self.kept[key] = super().open(info)
            self.kept[key].close = lambda: None
        return self.kept[key]


@pytest.fixture(scope="module", autouse=True)
def close_the_kept_devices():
    yield
    while KeptOpen.kept:
        device = KeptOpen.kept.popitem()[1]
        type(device).close(device)


class KeptWgpu(KeptOpen, WgpuBackend):
    pass


class ValidatedVulkan(KeptOpen, VulkanBackend):
    def compile(self, kernel, target):
        code = super().compile(kernel, target)
        if sys.platform == "win32":  # It has no spirv-val here, and the code is the same everywhere.
            return code
        version = "vulkan1.3" if target.has_f16 else "vulkan1.1"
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
    # A software driver takes a second to compile a kernel. Each path runs those that are most its own.
    in_quick_runs = (
        r"^(?!.*(f32\]|random_graph\[[^12]|integer_pictures\[(?!compact-x3)|window_layer\[(?!enc1)|stages\[L"
        r"|preset_k_stages\[ldr|wide_layer\[(?!enc0|dec2)|stepped_(?!4x4\[enc2|8x8\[dec0)"
        r"|windows-(?!shifted-f16)|keys-|channels-(?!in-windows-f16)|large-kernel|wide-norm|untiled\[(mlp|off|set|dis|spa)"
        r"|fused-f16|bicubic-4|compact-x[148]|many-branches|three-tiles|distilling|spatial-gate|to(1-1x1|8-3x3|6-5x5|150-1x3)|equals_untiled\[[bc]))"
    )

    def test_matrix_tiles_are_in_use(self):
        """Without them this class would quietly repeat the next."""
        assert any(info.target.matrix for info in self.backend.devices())


@pytest.mark.usefixtures("silent_validation")
class TestVulkan11(BackendSuite):
    """No matrix units, no f16, and the least workgroup memory and threads that Vulkan allows."""

    backend = ValidatedVulkan()
    target_changes: ClassVar = {
        "matrix": None,
        "has_f16": False,
        "asks_for_infinities": False,
        "workgroup_memory": 16384,
        "workgroup_size": 128,
    }
    in_quick_runs = r"(17to33-3x3|compact-x2|attention)-f16|nearest_even|effects\[geometry-uint8"


class OnArcsTiles(BackendSuite):
    """lavapipe multiplies tiles of any multiple of its own shape, though it lists only that."""

    backend = ValidatedVulkan()

    @pytest.fixture(autouse=True)
    def on_lavapipe(self):
        if select(self.backend, self.device).info.kind != "software":
            pytest.skip("a card has only its own tiles")


ARC = MatrixUnits(m=8, n=8, k=16, subgroup_size=8, operand_registers=8, registers=128, has_known_lanes=False)


class TestVulkanOnArcATiles(OnArcsTiles):
    target_changes: ClassVar = {"matrix": replace(ARC, has_narrow_sums=False), "workgroup_size": 512}
    in_quick_runs = r"\[(residual|windows-of-blocks|keys-everywhere)-f16"

    @pytest.fixture
    def leanest(self, monkeypatch):
        def leanness(each):
            math = getattr(each, "math", each)
            return [getattr(each, name, False) for name in ("is_lean", "unrolls_steps")] + [
                getattr(math, "hides_strides", False)
            ]

        chosen = []

        def best(_, listed, tuned):
            chosen.append(max(listed, key=leanness))
            return chosen[-1]

        monkeypatch.setattr(CodeSource, "_best", best)
        yield
        assert any(any(leanness(each)) for each in chosen)

    @pytest.mark.parametrize("case", ["windows-shifted", "windows-of-blocks"])
    def test_attention_at_its_leanest(self, leanest, case):
        self.test_operation(case, "f16")

    @pytest.mark.parametrize("kind", ["enc0l", "dec0l"])
    def test_window_layers_at_their_leanest(self, leanest, kind):
        self.test_window_layer(kind)

    def test_a_wide_layer_at_its_leanest(self, leanest):
        self.test_wide_layer(K_LAYERS[2])


class TestVulkanOnArcBTiles(OnArcsTiles):
    target_changes: ClassVar = {"matrix": replace(ARC, n=16)}
    in_quick_runs = r"17to33-3x3-f16"

    def test_layers_with_their_steps_unrolled(self, monkeypatch):
        monkeypatch.setattr(
            CodeSource,
            "_best",
            lambda _, listed, tuned: max(listed, key=lambda each: getattr(each, "unrolls_steps", 0)),
        )
        self.test_window_layer("enc1")
        self.test_wide_layer(K_LAYERS[1])


class TestWgpuWithSumsInF16(BackendSuite):
    """The adapter's own limits, and the pairs of f16 that a software driver is otherwise spared."""

    backend = KeptWgpu()
    target_changes: ClassVar = {"sums_in_f16": True}
    in_quick_runs = r"(17to33-3x3|5to6-5x5|conv-strides|dense-block)-f16|untiled\[compact"

    @pytest.fixture(autouse=True)
    def with_f16(self):
        if not select(self.backend, self.device).info.target.computes_f16:
            pytest.skip("f16 is no faster on this adapter, so it is not asked for")


class TestWgpuAtDefaultLimits(Thorough):
    backend = KeptWgpu(portable=True)
    in_quick_runs = (
        r"(17to33-3x3|residual|pools|resamplings)-f16|(compact-x2|functions)-f32|nearest_even|round_trip|past_a_device"
        r"|wide_layer\[dec2|effects\[(geometry|tones)-uint8|expression|rerun|timestamp|f32\[relu|planes.*420"
        r"|stepped_4x4\[dec1|stepped_overflow|(windows-of-blocks|keys-everywhere|channels-on-a-grid)-f16"
    )
