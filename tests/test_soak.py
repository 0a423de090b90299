"""Long use leaves memory, threads and open files where they were."""

import pytest

import soak


@pytest.mark.full
@pytest.mark.parametrize("backend", ["vulkan", "wgpu"])
@pytest.mark.parametrize("trial", [soak.engines, soak.frames])
def test_nothing_grows(backend, trial):
    early, late = trial(backend)
    # The C library takes up to 30 MB more as new threads come upon new arenas.
    assert late.host < early.host + 40 and late.device <= early.device
    assert late.threads <= early.threads and late.files <= early.files
