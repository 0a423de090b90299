"""Kernels that a package carries, and kernels written out to be read."""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import d4r
from d4r.compiler import Compiler, IoTypes
from d4r.compiler.code import CodeSource
from d4r.device.code_object import read_code_object
from d4r.device.selection import select
from d4r.formats import package
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.testing.graphs import picture
from d4r.testing.suite import assert_same_picture
from d4r.tools.prebuild import prebuild
from d4r_hip import HipBackend
from d4r_shaders.known_targets import VULKAN, WEBGPU
from d4r_vulkan import VulkanBackend
from d4r_wgpu import WgpuBackend
from helpers import DATA, d4r_command, damaged, unzip, write_zip

CHECKPOINT = DATA / "compact_zip.pth"
IMAGE = picture(d4r.load(CHECKPOINT).graph, 21, 13, "uint8")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("built") / "model.d4r"
    done = d4r_command("pack", CHECKPOINT, "-o", path, "--hip", "gfx1100, GFX1201", "--spirv", "--wgsl")
    assert done.returncode == 0, done.stderr
    return path


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_picture(tmp_path / "in.png", Bitmap(IMAGE))
    return tmp_path


def test_a_prebuilt_package_runs_with_no_compiler(folder, built):
    rocm = folder / "rocm"
    rocm.mkdir()
    for name in ("lib", "twins"):
        (rocm / name).symlink_to(f"{os.environ['ROCM_PATH']}/{name}")
    bare = {"ROCM_PATH": str(rocm), "PATH": "", "XDG_CACHE_HOME": str(folder / "cache")}
    command = ("run", "in.png", "-o", "out.png", "-m", built, "--backend", "hip")

    for card, options in (("gfx1201", []), ("gfx1030", ["--prebuilt"])):
        done = d4r_command(*command, *options, STAND_IN_CARDS=card, **bare)
        assert done.returncode == 2 and "no HIP compiler was found" in done.stderr
        assert not (folder / "out.png").exists()

    done = d4r_command(*command, "--prebuilt", STAND_IN_CARDS="gfx1201", **bare)
    assert done.returncode == 0 and "not prebuilt" not in done.stderr
    with d4r.Engine(d4r.load(built), "reference") as engine:
        np.testing.assert_allclose(read_picture(folder / "out.png").colour, engine.run(IMAGE), atol=1)


def test_kernels_that_it_lacks_are_compiled(built):
    done = d4r_command(
        "run", "in.png", "-m", built, "--backend", "hip", "--prebuilt", STAND_IN_CARDS="gfx1030"
    )
    assert done.returncode == 0 and "4 of 4 kernels were not prebuilt" in done.stderr


@pytest.mark.parametrize("precision", ["f16", pytest.param("f32", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("backend", "target"),
    [(HipBackend, None), (VulkanBackend, VULKAN["plain"]), (WgpuBackend, WEBGPU)],
    ids=["hsaco", "spv", "wgsl"],
)
def test_every_path_is_prebuilt(built, cards, monkeypatch, backend, target, precision):
    cards("gfx1100")
    info = select(backend.name, None).info
    monkeypatch.setattr(backend, "devices", lambda _: [replace(info, target=target or info.target)])
    monkeypatch.setattr(backend, "compile", None)
    with d4r.Engine(d4r.load(built), backend.name, precision, device=0, prebuilt=True) as engine:
        for dtype in ("uint8", "uint16", "float32"):
            assert_same_picture(engine, picture(engine.model.graph, 21, 13, dtype))


def test_carried_code_is_not_touched_unless_asked_for(built, cards):
    cards("gfx1100")
    model = d4r.load(built)
    spoilt = replace(model, kernels={name: code[:200] for name, code in model.kernels.items()})
    with d4r.Engine(spoilt, "hip") as engine:
        assert_same_picture(engine, IMAGE)
    with (
        d4r.Engine(spoilt, "hip", prebuilt=True) as engine,
        pytest.raises(d4r.InputError, match="not a whole"),
    ):
        engine.run(IMAGE)


def test_plain_kernels_do_not_displace_matrix_ones(built):
    model, units = d4r.load(built), replace(VULKAN["tensor-cores"].matrix, m=8)
    target = replace(VULKAN["f16"], matrix=units)
    compiler = Compiler(target, CodeSource(VulkanBackend(), target, model.kernels))
    plan = compiler.plan(model.graph, "f16", IoTypes.of(model.graph, "uint8"))
    assert {kernel.matrix for kernel in plan.kernels.values()} == {units}


def test_kernels_are_hashed_reproducible_and_not_passed_on(folder, built):
    model, files = d4r.load(built), unzip(built)
    assert prebuild(model.graph, ["gfx1201", "gfx1100"], spirv=True, wgsl=True) == model.kernels
    package.write(model, folder / "again.d4r")
    assert (folder / "again.d4r").read_bytes() == built.read_bytes()

    with pytest.raises(d4r.InputError, match="SHA-256"):
        d4r.load(write_zip(folder / "changed.d4r", files | {next(iter(model.kernels)): b"other"}))
    assert "left out" in d4r_command("pack", built, "-o", "bare.d4r").stderr
    assert d4r.load(folder / "bare.d4r").kernels == {}


def test_inspect_shows_what_the_toolchain_reads(built):
    kernels = json.loads(d4r_command("inspect", built, "--json").stdout)["kernels"]
    assert {each["file"].rpartition(".")[2] for each in kernels} == {"hsaco", "spv", "wgsl"}
    first = kernels[0]
    code = unzip(built)[first["file"]]
    notes = subprocess.run(
        ["llvm-readelf-22", "--notes", "-"], input=code, capture_output=True
    ).stdout.decode()
    for key, name in (("vector_registers", "vgpr_count"), ("lds_bytes", "group_segment_fixed_size")):
        assert f".{name}: {first[key]}" in " ".join(notes.split()) and first[key] > 0
    assert "LDS bytes" in d4r_command("inspect", built).stdout


@given(st.data())
def test_a_damaged_code_object_is_read_or_refused(built, data):
    code = next(iter(d4r.load(built).kernels.values()))
    with suppress(d4r.InputError):
        found = read_code_object(
            data.draw(damaged(code[:1500])) + code[1500:-900] + data.draw(damaged(code[-900:]))
        )
        assert isinstance(found.vector_registers, int)


@pytest.mark.parametrize("architectures", ["gfx906", "gfx1100,", "--version", "gfx1100 -o x"])
def test_unknown_architectures_are_refused(folder, architectures):
    done = d4r_command("pack", CHECKPOINT, "-o", "out.d4r", f"--hip={architectures}")
    assert done.returncode == 2 and "choose from RDNA2" in done.stderr and not (folder / "out.d4r").exists()


def test_emit_writes_every_stage_in_every_language(folder):
    assert d4r_command("inspect", CHECKPOINT, "--emit", "out").returncode == 0
    index = json.loads((folder / "out/stages.json").read_text())
    starts = {"wgsl": b"// convolve", "spv": b"\x03\x02\x23\x07", "hip": b"#define"}
    stages = [
        each["name"] for each in json.loads(d4r_command("inspect", CHECKPOINT, "--json").stdout)["stages"]
    ]
    for files in index.values():
        assert list(files) == stages
        for name in files.values():
            assert (folder / "out" / name).read_bytes().startswith(starts[name.rpartition(".")[2]])
    assert {name.partition("-")[0] for name in index} == {"wgsl", "spirv", "hip"}
    assert "is not empty" in d4r_command("inspect", CHECKPOINT, "--emit", "out").stderr
    assert "is a file" in d4r_command("inspect", CHECKPOINT, "--emit", "in.png").stderr
