"""An engine survives what the program round it does: Ctrl-C at any moment, and forks."""

import gc
import multiprocessing
import os
import sys
from contextlib import suppress

import numpy as np
import pytest

import d4r
from d4r.runtime.arrays import Pool
from d4r.testing.temporal_suite import without_layers
from d4r.tools.probes import rendered_frame
from d4r.worker import Worker
from faulty_backend import FaultyBackend

MODEL = d4r.load("bicubic")
IMAGES = [np.random.default_rng(0).integers(0, 256, (20 + at, 30 - at, 3), np.uint8) for at in range(6)]


def interrupted(work, line):
    """Raise KeyboardInterrupt at the n-th line that d4r runs. Return how many it ran."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        if "d4r" not in frame.f_code.co_filename or frame.f_code.co_name in (
            "__del__",
            "give_back",
            "<genexpr>",
        ):
            return None
        count += event == "line"
        if count == line and event == "line":
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            work()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("make", [Worker, lambda: Pool().allocate((4,), np.uint8)])
def test_what_an_interrupt_left_half_made_goes_without_a_traceback(make, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (complaints := []).append)
    for line in range(interrupted(make, 0)):
        interrupted(make, line + 1)
    gc.collect()
    assert not complaints


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("vulkan", {}),
        ("vulkan", {"tile": 16}),
        ("wgpu", {}),
        ("cpu", {"tile": 16}),
        ("auto", {"device": "vulkan:0,cpu"}),
    ],
)
def test_an_engine_gives_right_pictures_after_an_interrupt_anywhere(backend, options):
    with d4r.Engine(MODEL, backend, **options) as engine:
        expected = [engine.run(each) for each in IMAGES]

        def work():
            return engine.run(IMAGES[1]), list(engine.stream(IMAGES[:1] * 3))

        lines = interrupted(work, 0)
        for line in np.random.default_rng(0).choice(lines, 25 if backend == "vulkan" else 8, replace=False):
            interrupted(work, line + 1)
            for at in (0, 5):
                np.testing.assert_allclose(
                    engine.run(IMAGES[at]), np.int16(expected[at]), atol=backend == "auto"
                )


def test_an_interrupted_temporal_engine_resets_and_says_so():
    backend, frames = FaultyBackend(), [rendered_frame(64, 64, number) for number in range(3)]

    def interrupt(_, call, __):
        if call == "wait":
            backend.fails = lambda *_: False
            raise KeyboardInterrupt
        return False

    with d4r.Engine(without_layers(), backend) as engine:
        start = engine.save_state()
        expected = [engine.run(**each, reset=True) for each in frames][2]
        engine.restore_state(start)
        engine.run(**frames[0])
        backend.fails = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.run(**frames[1])
        with pytest.warns(d4r.AccuracyWarning, match="reset at frame 2"):
            np.testing.assert_array_equal(engine.run(**frames[2]), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["vulkan", "wgpu"])
def test_a_forked_child_is_told_to_spawn_and_can_use_the_cpu(backend):
    def child():
        for attempt in (
            lambda: engine.run(IMAGES[0]),
            lambda: d4r.Engine(MODEL, backend),
            lambda: d4r.Engine(MODEL),
        ):
            with pytest.raises(d4r.Error, match="spawn"):
                attempt()
        engine.close()
        np.testing.assert_allclose(d4r.Engine(MODEL, "cpu").run(IMAGES[0]), np.int16(expected), atol=1)

    with d4r.Engine(MODEL, backend) as engine:
        expected = engine.run(IMAGES[0]).copy()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        np.testing.assert_array_equal(list(engine.stream(IMAGES[:1] * 5)), [expected] * 5)
