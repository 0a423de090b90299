"""The HIP backend. Real code objects are built and checked; their twins run, on the stand-in runtime."""

import os
import subprocess
import threading
import zlib

import numpy as np
import pytest

import d4r
import hip_stand_in
from d4r.compiler import IoTypes, make_plan
from d4r.device.code_object import read_code_object
from d4r.device.contract import Binding, Launch
from d4r.device.selection import select
from d4r.errors import CompileError, OutOfMemoryError
from d4r.formats import package
from d4r.graph.temporal import LEAST_RATIOS
from d4r.testing import BackendSuite
from d4r.testing.graphs import compact, picture
from d4r.testing.guard import GuardedBackend
from d4r.testing.suite import assert_same_picture
from d4r.testing.temporal_suite import without_layers
from d4r_hip import HipBackend, compilers
from d4r_hip.recording import HipRecording
from d4r_kernels.index import round_up
from d4r_shaders.hip import emit_hip, entry_point
from d4r_shaders.ir import walk
from d4r_shaders.known_targets import AMD
from helpers import d4r_command, plan_for

MODEL = compact()
IMAGE = picture(MODEL.graph, 20, 20)


class CheckedHip(HipBackend):
    """The suite itself refuses to load a kernel that spills."""

    def compile(self, kernel, target):
        code = super().compile(kernel, target)
        found = read_code_object(code)
        assert (found.architecture, found.entry_point) == (target.architecture, entry_point(kernel))
        assert (found.wave_size, round_up(found.lds_bytes, 16)) == (32, kernel.workgroup_memory)
        if any(step.op == "tile_multiply" for step in walk(kernel.body)):
            listing = subprocess.run(
                ["llvm-objdump-22", "-d", "-"], input=code, capture_output=True, check=True
            )
            assert b"v_wmma_f32_16x16x16_f16" in listing.stdout
        return code


class OnTheStandIn(BackendSuite):
    backend = CheckedHip()

    @pytest.fixture(autouse=True)
    def plugged_in(self, cards):
        # Never the first card, which is current by default.
        cards("gfx906", self.device)
        before = hip_stand_in.open_handles()
        yield
        assert hip_stand_in.open_handles() <= before


class TestRdna2(OnTheStandIn):
    device = "gfx1030"
    in_quick_runs = r"(17to33-3x3|attention)-f16|compact-x2-f32"


class TestRdna3(OnTheStandIn):
    device = "gfx1100"
    in_quick_runs = (
        r"(17to33-3x3|16to40-1x1|strides|gate|pools|compact-x3|functions|windows-shifted)-f16|nearest_even|round_trip"
        r"|effects\[geometry-uint8|expression|stages\[M|rerun|stream|timestamp|f32\[relu|planes.*420"
    )


class TestRdna4(OnTheStandIn):
    device = "gfx1201"
    in_quick_runs = (
        r"(17to33-3x3|dense-block|distilling|mlp|windows-overlapping)-f16"
        r"|window_layer\[enc1|wide_layer\[dec1|stepped_8x8\[enc2"
    )


@pytest.mark.installed_hip
class TestInstalledRuntime(BackendSuite):
    backend = "hip"


@pytest.mark.parametrize("architecture", AMD)
def test_f16_convolutions_take_wmma_from_rdna3_on(architecture):
    target = AMD[architecture]
    kernel = plan_for(MODEL.graph, target, "f16", "uint8").stages[1].schedule.kernel
    assert (kernel.matrix is not None) == (architecture >= "gfx1100")
    CheckedHip().compile(kernel, target)


@pytest.mark.parametrize("ratio", LEAST_RATIOS, ids=str)
def test_workgroup_memory_is_counted_with_its_padding(ratio):
    target = AMD["gfx1201"]
    graph = without_layers().graph
    plan = make_plan(graph, target, "f16", IoTypes.of(graph, "float32")._replace(least_ratio=ratio))
    (kernel,) = (stage.schedule.kernel for stage in plan.stages if stage.name == "reconstruction")
    CheckedHip().compile(kernel, target)
    assert len(repr(kernel)) < 1 << 20


@pytest.mark.parametrize("architecture", ["gfx1030", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("features", "scale"),
    [*(pytest.param(*each, marks=pytest.mark.full) for each in ((24, 2), (32, 4), (48, 3))), (64, 4)],
)
def test_networks_of_real_widths_run_without_spills(cards, architecture, features, scale):
    cards(architecture)
    backend = GuardedBackend(CheckedHip())
    with d4r.Engine(compact(features=features, scale=scale), backend) as engine:
        assert_same_picture(engine, picture(engine.model.graph, 37, 19, "uint8"))
    layers = [each for each in backend.kernels if each.name != "copy"]
    assert {each.matrix is not None for each in layers} == {architecture != "gfx1030"}


@pytest.mark.parametrize("wanted", ["gfx1201", pytest.param("gfx1030,gfx1100", marks=pytest.mark.full)])
def test_the_real_hiprtc_builds_code_objects_without_spills(tmp_path, wanted):
    package.write(compact(features=64, scale=4), tmp_path / "plain.d4r")
    rocm = os.environ["D4R_TEST_ROCM"]
    arguments = (
        "pack",
        tmp_path / "plain.d4r",
        "-o",
        tmp_path / "built.d4r",
        "--hip",
        wanted,
    )
    assert d4r_command(*arguments, ROCM_PATH=rocm, PATH="").returncode == 0
    built = [read_code_object(code) for code in d4r.load(tmp_path / "built.d4r").kernels.values()]
    assert {each.architecture for each in built} == set(wanted.split(","))
    assert {(each.spills, each.scratch_bytes, each.wave_size) for each in built} == {(0, 0, 32)}


def test_cards_are_described_and_unsupported_ones_passed_over(cards):
    cards("gfx906", "gfx1030:xnack-", "gfx1151")
    first, second = HipBackend().devices()
    assert (first.index, first.name, first.driver, first.kind) == (
        0,
        "Stand-in (gfx1030)",
        "HIP 6.3",
        "discrete",
    )
    assert (first.memory, first.target.compute_units, first.target.matrix) == (8 << 30, 4, None)
    assert (second.index, second.target.architecture) == (1, "gfx1151")


def test_two_cards_work_side_by_side_from_any_thread(cards):
    cards("gfx1100", "gfx1201")
    with d4r.Engine(MODEL, "hip", device=0) as first, d4r.Engine(MODEL, "hip", device=1) as second:
        results = [assert_same_picture(engine, IMAGE) for engine in (first, second, first)]
        thread = threading.Thread(target=lambda: results.append(second.run(IMAGE)))
        thread.start()
        thread.join()
    np.testing.assert_array_equal(results[3], results[1])


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("binding", "hip-python is not installed; install d4r with its hip extra"),
        ("runtime", "install ROCm"),
        ("card", "finds no card (hipErrorNoDevice)"),
        ("support", "and not Stand-in (gfx906); use the vulkan backend"),
    ],
)
def test_what_is_missing_is_named(tmp_path, missing, message):
    (tmp_path / "hip.py").write_text("raise ImportError")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so").write_text("no library")
    environment = {
        "binding": {"PYTHONPATH": str(tmp_path)},
        "runtime": {"ROCM_PATH": str(tmp_path)},
        "card": {},
        "support": {"STAND_IN_CARDS": "gfx906"},
    }[missing]
    done = d4r_command("bench", "bicubic", "--backend", "hip", **environment)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    "fault",
    [
        "hipStreamCreateWithFlags:1",
        "hipModuleLoadData:2",
        "hipModuleGetFunction:2",
        "hipMalloc:1",
        "hipMalloc:3",
        "hipHostMalloc:4",
        "hipEventCreate:3",
        "hipStreamBeginCapture:1",
        "hipModuleLaunchKernel:2",
        "hipStreamEndCapture:1",
        "hipGraphInstantiateWithFlags:1",
        "hipMemcpyAsync:4",
        "hipGraphLaunch:1",
        "hipEventSynchronize:3",
    ],
)
def test_a_failed_call_is_made_good_and_leaks_nothing(cards, monkeypatch, fault):
    cards("gfx1201")
    before = hip_stand_in.open_handles()
    monkeypatch.setenv("STAND_IN_FAIL", fault)
    message = f"HIP failed in {fault.partition(':')[0]}: hipErrorUnknown"
    with pytest.warns(d4r.AccuracyWarning, match=message), d4r.Engine(MODEL, "hip") as engine:
        assert_same_picture(engine, IMAGE)
    assert hip_stand_in.open_handles() <= before


def test_the_stand_in_gives_the_real_runtimes_errors(cards):
    cards("gfx1100")
    backend, info = select("hip", None)
    first, second, _ = plan_for(MODEL.graph, info.target, "f16", "float32").kernels.values()
    code = backend.compile(first, info.target)
    with backend.open(info) as device:
        with pytest.raises(CompileError, match="hipErrorNoBinaryForGpu"):
            device.load(first, backend.compile(first, AMD["gfx1201"]))
        with pytest.raises(CompileError, match="hipErrorNotFound"):
            device.load(second, code)
        with pytest.raises(OutOfMemoryError, match="hipErrorOutOfMemory"):
            device.allocate(1 << 40)
        with pytest.raises(d4r.InputError, match="not a whole AMD code object"):
            device.load(first, code[:-100])
        with device.load(first, code) as program, device.allocate(16) as buffer:
            program.threads = 2048
            with pytest.raises(d4r.DeviceError, match="hipErrorInvalidValue"):
                device.record([Launch(program, [Binding(buffer, 0, 16)], (1, 1, 1))])


@pytest.mark.parametrize(
    ("architecture", "right", "wrong"),
    [
        ("gfx1100", "my_row() % 2 * 8 + my_row() / 2", "my_row()"),
        ("gfx1100", "stride, row, 1)", "stride, row, my_side())"),
        ("gfx1201", "_gfx12(right, left,", "_gfx12(left, right,"),
        ("gfx1201", "__builtin_amdgcn_s_barrier();", ""),
    ],
    ids=["result-rows", "operand-halves", "transpose", "barrier"],
)
def test_the_stand_in_catches_a_wrong_kernel(cards, monkeypatch, architecture, right, wrong):
    def renamed(kernel):
        return f"{entry_point(kernel)}_{zlib.crc32(right.encode())}"

    def damaged(kernel):
        return emit_hip(kernel).replace(right, wrong).replace(entry_point(kernel), renamed(kernel))

    cards(architecture)
    monkeypatch.setattr(compilers, "emit_hip", damaged)
    monkeypatch.setattr("d4r_hip.resources.entry_point", renamed)
    with (
        d4r.Engine(MODEL, "hip") as engine,
        pytest.raises(
            (AssertionError, d4r.DeviceError, d4r.AccuracyWarning), match=r"is_same=False|LaunchFailure|f16"
        ),
    ):
        assert_same_picture(engine, IMAGE)


def test_the_stand_in_catches_a_missing_wait(cards, monkeypatch):
    cards("gfx1201")
    with d4r.Engine(MODEL, "hip") as engine, monkeypatch.context() as patch:
        right = engine.run(1 - IMAGE)
        engine.run(IMAGE)
        patch.setattr(HipRecording, "wait", lambda _: None)
        assert (engine.run(1 - IMAGE) != right).mean() > 0.9
        patch.undo()
        assert_same_picture(engine, IMAGE)


def test_code_objects_are_cached_and_reproducible(monkeypatch):
    kernel = plan_for(MODEL.graph, AMD["gfx1100"], "f16", "uint8").stages[0].schedule.kernel
    code = compilers.compile_kernel(kernel, "gfx1100")
    assert compilers.find_compiler().build(emit_hip(kernel), "gfx1100") == code
    monkeypatch.setattr(compilers.find_compiler(), "build", None)
    assert compilers.compile_kernel(kernel, "gfx1100") == code


def test_a_compiler_failure_gives_its_reason():
    kernel = plan_for(MODEL.graph, AMD["gfx1030"], "f16", "uint8").stages[0].schedule.kernel
    with pytest.raises(CompileError, match=r"could not compile convolve_direct for gfx9999: .*gfx9999"):
        compilers.compile_kernel(kernel, "gfx9999")
