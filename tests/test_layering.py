import ast
import subprocess
import sys

import pytest

from helpers import ROOT

LAYERS = ["shaders/d4r_shaders", "kernels/d4r_kernels", "core/d4r"]
BACKENDS = sorted(f"backends/{path.name}" for path in ROOT.glob("backends/d4r_*"))


def imported_packages(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", LAYERS + BACKENDS)
def test_imports_run_one_way(folder):
    below = LAYERS[: LAYERS.index(folder)] if folder in LAYERS else LAYERS
    allowed = {each.partition("/")[2] for each in (*below, folder)}
    assert {name for name in imported_packages(folder) if name.startswith("d4r")} <= allowed


def test_the_reference_imports_no_kernel():
    assert not {"d4r_kernels", "d4r_shaders"} & set(imported_packages("core/d4r/reference"))


def test_running_an_array_needs_no_heavy_library():
    script = (
        "import sys, numpy, d4r\n"
        "d4r.Engine(d4r.load('bicubic'), 'cpu').run(numpy.zeros((4, 4, 3)))\n"
        "print(sorted({'OpenImageIO', 'vulkan', 'wgpu', 'typer', 'rich', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
