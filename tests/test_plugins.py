"""Plugins as outsiders write them: installed beside d4r, and found through their entry points."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import d4r
from d4r import plugin
from d4r.formats import pytorch, safetensors
from d4r.formats.archive import Zip
from helpers import DATA, ROOT, d4r_command, install_plugin

EXAMPLE = ROOT / "examples/plugin"


@pytest.fixture(scope="module")
def with_example(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, EXAMPLE], check=True)
    return {"PYTHONPATH": str(site)}


def test_the_example_is_listed_inherits_the_suite_and_loads_its_format(with_example, tmp_path):
    listed = json.loads(d4r_command("devices", "--json", **with_example).stdout)
    assert "example" in {each["backend"] for each in listed["devices"]}

    with Zip(DATA / "compact_zip.pth") as archive:
        np.savez(tmp_path / "weights.npz", **pytorch.read_zip(archive))
    done = d4r_command("verify", tmp_path / "weights.npz", "--backend", "example", **with_example)
    assert done.returncode == 0 and "same" in done.stdout

    # Most kernels are left to the wgpu backend, which runs the same WGSL.
    wanted = "compact-x2-f16 or past_a_device or budget or rerun or stream or timestamp"
    command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib", "-k", wanted, EXAMPLE]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("VK_INST", "PYTEST"))
    }
    done = subprocess.run(command, env=environment | with_example, capture_output=True, text=True)
    assert done.returncode == 0 and int(re.search(r"(\d+) passed", done.stdout)[1]) > 5, done.stdout


PROBING = """
import sys, time, numpy, d4r
from concurrent.futures import ThreadPoolExecutor
backend, uses_wgpu_first = sys.argv[1:]
searches = []
if uses_wgpu_first:
    import wgpu
    own = wgpu.gpu.request_adapter_sync().request_device_sync()
    search = wgpu.gpu.enumerate_adapters_sync
    wgpu.gpu.enumerate_adapters_sync = lambda: searches.append(time.sleep(0.3)) or search()
def run(_):
    with d4r.Engine(d4r.load("bicubic"), backend) as engine:
        return engine.run(numpy.full((4, 4, 3), 7, numpy.uint8)).tobytes()
assert set(ThreadPoolExecutor(4).map(run, range(24))) == {bytes([7]) * 192}
assert len(searches) <= 1
"""


@pytest.mark.parametrize(
    ("backend", "uses_wgpu_first"),
    [pytest.param("example", "", marks=pytest.mark.full), ("example", "yes"), ("wgpu", "yes")],
)
def test_threads_open_devices_at_once_without_probing_opengl(with_example, backend, uses_wgpu_first):
    """Where Mesa's EGL is installed, two probes at once abort the process."""
    command = [sys.executable, "-c", PROBING, backend, uses_wgpu_first]
    done = subprocess.run(command, env=os.environ | with_example, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


BACKEND = """
from d4r import plugin
class Mine(plugin.Backend):
    name = {name!r}
    def devices(self): {devices}
    open = compile = None
@plugin.hookimpl
def d4r_backends(): return [Mine()]
@plugin.hookimpl(tryfirst=True)
def d4r_load_model(path): {load}
"""
BROKEN = {
    "imports": ("import not_installed_anywhere", "No module named 'not_installed_anywhere'"),
    "syntax": ("def", "SyntaxError"),
    "exits": ("raise SystemExit('gave up')", "gave up"),
    "future": ("D4R_CONTRACT = 99", "needs plugin contract 99, and this d4r has 3; upgrade d4r"),
    "typo": ("from d4r import plugin\n@plugin.hookimpl\ndef d4r_backend(): pass", "unknown hook"),
    "stranger": ("from d4r import plugin\n@plugin.hookimpl\ndef d4r_backends(): return [1]", "no instance"),
    "thief": (BACKEND.format(name="vulkan", devices="pass", load="1 / 0"), "'vulkan' is taken"),
    "crashes": (BACKEND.format(name="crashes", devices="1 / 0", load="pass"), "ZeroDivisionError"),
    "empty": (BACKEND.format(name="empty", devices="return []", load="pass"), "it has no device"),
}


def test_broken_plugins_are_listed_with_their_reasons_and_harm_nothing_else(tmp_path):
    for name, (source, _) in BROKEN.items():
        environment = install_plugin(tmp_path, name, source)
    done = d4r_command("devices", **environment)
    assert done.returncode == 0
    for name, (_, reason) in BROKEN.items():
        assert re.search(f"^{name} is not available: .*{re.escape(reason)}", done.stdout, re.MULTILINE)
    done = d4r_command(
        "bench", DATA / "compact_zip.pth", "--size", "8x8", "--backend", "vulkan", **environment
    )
    assert done.returncode == 0
    done = d4r_command("bench", "bicubic", "--backend", "imports", **environment)
    assert done.returncode == 2 and "not_installed_anywhere" in done.stderr


def test_a_format_plugin_that_crashes_keeps_no_other_from_loading(tmp_path):
    source = BACKEND.format(name="mine", devices="return []", load="1 / 0")
    environment = install_plugin(tmp_path, "mine", source)
    assert d4r_command("inspect", DATA / "compact_zip.pth", **environment).returncode == 0
    done = d4r_command("inspect", __file__, **environment)
    assert done.returncode == 2 and "the mine plugin failed on it (ZeroDivisionError" in done.stderr


def test_every_public_name_is_documented():
    for module, page in ((d4r, "python.md"), (plugin, "plugins.md")):
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", text)] == []


ARCHITECTURE = """
from d4r import plugin
D4R_CONTRACT = 2
@plugin.hookimpl
def d4r_recognise_weights(weights):
    if "head.weight" not in weights:
        return None
    net = plugin.Layers(weights, channels=3)
    x = net.apply("prelu", net.conv(net.input, "head", stride=(2, 2)), constant=net.weight("slope"))
    return net.model("Mine", net.shuffle(net.conv(x, "tail"), 4))
"""


def test_a_plugin_adds_an_architecture(tmp_path):
    shapes = {"head.weight": (5, 3, 3, 3), "slope": (5,), "tail.weight": (48, 5, 1, 1)}
    weights = {f"params.{name}": np.ones(shape, np.float32) for name, shape in shapes.items()}
    (tmp_path / "net.safetensors").write_bytes(safetensors.write(weights))
    environment = install_plugin(tmp_path, "mine", ARCHITECTURE)
    report = json.loads(d4r_command("inspect", tmp_path / "net.safetensors", "--json", **environment).stdout)
    assert [report[key] for key in ("name", "architecture", "scale", "size_multiple")] == [
        "net",
        "Mine",
        2,
        2,
    ]
