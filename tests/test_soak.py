"""Long use leaves memory, threads and open files where they were."""

import gc

import pytest
import wgpu

import d4r
import soak


@pytest.mark.full
@pytest.mark.parametrize("backend", ["vulkan", "wgpu"])
@pytest.mark.parametrize("trial", [soak.engines, soak.frames])
def test_nothing_grows(backend, trial):
    early, late = trial(backend)
    # The C library takes up to 30 MB more as new threads come upon new arenas.
    assert late.host < early.host + 40 and late.device <= early.device
    assert late.threads <= early.threads and late.files <= early.files


def test_closing_frees_a_wgpu_device_at_once():
    d4r.Engine(soak.MODEL, "wgpu").close()
    gc.collect()
    before = wgpu.diagnostics.wgpu_native_counts.get_dict()["Device"]["count"]
    gc.disable()
    try:
        d4r.Engine(soak.MODEL, "wgpu").close()
        assert wgpu.diagnostics.wgpu_native_counts.get_dict()["Device"]["count"] == before
    finally:
        gc.enable()
