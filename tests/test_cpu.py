"""The cpu backend, against the reference and as a guest in a program."""

import json
import os
import subprocess
import sys
from textwrap import dedent

import numpy as np
import pytest

import d4r
from d4r.engine import host, sessions
from d4r.formats.onnx_export import pixels
from d4r.testing.cases import CASES
from d4r.testing.effects_suite import chained, random_cnn2
from d4r.testing.graphs import compact, picture
from helpers import ROOT, d4r_command
from test_tiling import Job, any_segments

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import d4r
from d4r.testing.graphs import compact, picture
"""


def printed_by(script, **environment):
    """Run it in a program of its own."""
    command = [sys.executable, "-c", PRELUDE + dedent(script)]
    inherited = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=inherited | environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def assert_agrees(model, sizes, tile=None, **values):
    with d4r.Engine(model, "cpu", tile=tile) as engine, d4r.Engine(model, "reference") as truth:
        for size in sizes:
            image = picture(model.graph, *size)
            np.testing.assert_allclose(engine.run(image, **values), truth.run(image, **values), 1e-5, 2e-5)


@pytest.mark.parametrize("case", CASES)
def test_operation_whole_and_in_tiles(case):
    assert_agrees(CASES[case](), [(1, 1), (2, 9), (53, 41)], tile=24)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(each, marks=pytest.mark.full) for each in range(12, 400))]
)
def test_any_cut_of_any_graph_gives_the_references_result(seed):
    """A job may have effects, planes, masks and a size of its own, which are left to the reference."""
    job = Job(seed)
    expected = job.results("reference")
    with any_segments(seed):
        actual = job.results("cpu", job.random.randint(1, 3), tile=job.random.randint(12, 25))
    np.testing.assert_allclose(actual, np.float32(expected), 1e-5, 1 if job.is_video else 2e-5)


def test_cnn2_needs_no_depth():
    assert_agrees(random_cnn2((3, 1), mip_level=2), [(45, 38)], tile=7)


def test_one_session_serves_every_size_and_value(monkeypatch):
    opened, plain = [], sessions._open
    monkeypatch.setattr(sessions, "_open", lambda *arguments: opened.append(1) or plain(*arguments))
    model = chained("(brightness :factor level)", CASES["setting"]())
    with d4r.Engine(model, "cpu") as engine:
        results = [engine.run(picture(model.graph, side, 5), level=side) for side in (3, 9, 20)]
        assert (engine.device_name, len(opened)) == ("onnxruntime", 1)
    expected = d4r.Engine(model, "reference").run(picture(model.graph, 20, 5), level=20)
    np.testing.assert_allclose(results[-1], expected, atol=1e-4)


@pytest.mark.parametrize(("features", "least", "most"), [(32, 0, 256 << 20), (96, 256 << 20, 1 << 30)])
def test_the_budget_grows_only_if_tiles_would_repeat_much_work(features, least, most):
    with d4r.Engine(compact(features=features, depth=13), "cpu") as engine:
        (cut,) = engine.executor.check(engine.prepare(np.zeros((1080, 1920, 3), np.uint8))).cuts
    assert least < host._peak_bytes(cut) <= most
    assert len(cut.rows) * len(cut.columns) * np.prod(cut.window.input) <= 1.1 * 1920 * 1080


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_budget_is_kept_and_handed_back():
    """One tensor of the whole picture has 130 MB."""
    script = """
        def held(field):
            return next(int(each.split()[1]) for each in open("/proc/self/status") if field in each) // 1000
        model = compact(features=64, depth=0, scale=1)
        images = [picture(model.graph, *size, "uint8") for size in ((900, 570), (301, 702), (640, 333))]
        with d4r.Engine(model, "cpu", memory=60_000_000) as engine:
            engine.run(images[0][:8, :8])
            before = held("VmRSS")
            for image in images:
                engine.run(image)
        print(held("VmHWM") - before, held("VmRSS") - before)
    """
    peak, left = map(int, printed_by(script))
    assert 20 < peak < 70 and left < 15


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has neither forks nor alarms")
def test_ctrl_c_stops_a_long_tile_and_a_forked_child_goes_on():
    """The child leaves as a program does, and so drops the session whose threads it lacks."""
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        os.sched_getaffinity = lambda _: range(3)
        model = compact(features=64, depth=400, scale=1)
        engine, small = d4r.Engine(model, "cpu"), picture(model.graph, 9, 7)
        expected, large = engine.run(small), picture(model.graph, 400, 400)
        engine.check(engine.prepare(large))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        started = time.process_time()
        try:
            engine.run(large)
        except KeyboardInterrupt:
            print(time.process_time() - started < 3, np.array_equal(engine.run(small), expected), flush=True)
        if child := os.fork():
            print(os.waitpid(child, 0)[1], np.array_equal(engine.run(small), expected))
        else:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            print(np.array_equal(engine.run(small), expected))
    """
    assert printed_by(script, OMP_NUM_THREADS="3") == ["True", "True", "True", "0", "True"]


def test_only_a_network_on_cpu_loads_onnxruntime_and_without_telemetry(tmp_path):
    script = """
        for name, backend in (("picture", "reference"), ("bicubic", "cpu"), ("picture", "cpu")):
            d4r.Engine(d4r.load(name), backend).run(np.zeros((4, 4, 3)))
            print("onnxruntime" in sys.modules)
        print(os.environ["ORT_DISABLE_TELEMETRY"])
    """
    assert printed_by(script, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path)) == [
        "False",
        "False",
        "True",
        "1",
    ]
    assert not [each for each in tmp_path.rglob("*") if "d4r" not in each.relative_to(tmp_path).parts]


def test_a_missing_onnxruntime_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(sessions, "_library", sessions.cache(sessions._library.__wrapped__))
    with (
        d4r.Engine(compact(), "cpu") as engine,
        pytest.raises(d4r.InputError, match="pip install onnxruntime"),
    ):
        engine.run(np.zeros((4, 4, 3)))


def test_a_failure_of_onnxruntime_is_one_of_ours():
    with pytest.raises(d4r.Error, match="onnxruntime failed"):
        sessions.Session(b"no model").run({})


@pytest.mark.parametrize(
    ("given", "count"), [("", 6), ("2", 2), ("4,2", 4), ("64", 6), ("0", 6), ("many", 6)]
)
def test_the_number_of_threads(monkeypatch, given, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    assert sessions.thread_count() == count


def test_verify_holds_cpu_to_the_reference_and_names_a_wrong_stage(monkeypatch):
    path = ROOT / "tests/data/exports/gated_old_11.onnx"
    done = d4r_command("verify", path, "--backend", "cpu", "--json")
    (row,) = json.loads(done.stdout)["devices"]
    assert (done.returncode, row["device"], row["precision"], row["result"]) == (
        0,
        "onnxruntime",
        "f32",
        "same",
    )
    assert 0 < row["largest_error"] < 1e-5

    monkeypatch.setitem(pixels._COMPOSED, "sigmoid", lambda x: x.apply("Tanh"))
    done = d4r_command("verify", path, "--device", "cpu")
    (first, *_) = (
        each for each in d4r.load(path).graph.nodes if getattr(each.op, "function", "") == "sigmoid"
    )
    assert done.returncode == 1 and f"the first stage that differs is {first.name}," in done.stderr
