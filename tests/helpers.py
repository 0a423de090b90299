import io
import json
import os
import subprocess
import sys
import warnings
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import strategies as st

from d4r.cli import main
from d4r.compiler import ArraySpec, Compiler, IoTypes, Limits, Signature, make_plan
from d4r.compiler.code import CodeSource
from d4r.graph import Sizes
from d4r_shaders import MatrixUnits, Target

DATA = Path(__file__).parent / "data"
ROOT = Path(__file__).parents[1]
NO_DRIVER = {"VK_DRIVER_FILES": "none.json", "VK_ADD_DRIVER_FILES": "none.json"}
UNITS = MatrixUnits(m=16, n=16, k=16, subgroup_size=32, operand_registers=4, registers=255)
TENSOR_CORES = Target(workgroup_memory=49152, has_f16=True, matrix=UNITS, compute_units=132)


def d4r_process(*arguments, environment=(), **options):
    """Start the command in a process of its own, as users do."""
    inherited = {name: value for name, value in os.environ.items() if name != "VK_INSTANCE_LAYERS"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "d4r", *map(str, arguments)]
    return subprocess.Popen(command, env=inherited | dict(environment), **pipes | options)


def d4r_command(*arguments, **environment):
    """Run the command. It gets a process of its own only if it needs an environment, which saves a second."""
    if environment:
        process = d4r_process(*arguments, environment=environment, text=True)
        output, errors = process.communicate()
        assert "Traceback" not in errors
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
    with (
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        mock.patch("sys.argv", ["d4r", *map(str, arguments)]),
        mock.patch("signal.signal"),
        warnings.catch_warnings(action="default"),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return subprocess.CompletedProcess(arguments, ending.value.code, output.getvalue(), errors.getvalue())


def unzip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def edited_package(path, edit):
    files = unzip(DATA / "package_v1.d4r")
    manifest = json.loads(files["model.json"])
    edit(manifest)
    return write_zip(path, files | {"model.json": json.dumps(manifest)})


@st.composite
def damaged(draw, content):
    """`content` with a few bytes changed, and perhaps cut short."""
    result = bytearray(content)
    for _ in range(draw(st.integers(1, 4))):
        result[draw(st.integers(0, len(content) - 1))] = draw(st.integers(0, 255))
    return bytes(result[: draw(st.none() | st.integers(0, len(content)))])


def install_plugin(site, name, source):
    """What pip would leave for a plugin of one module. Returns the environment that finds it."""
    (site / f"plugin_{name}.py").write_text(source)
    record = site / f"plugin_{name}-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: plugin_{name}\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[d4r]\n{name} = plugin_{name}\n")
    return {"PYTHONPATH": str(site)}


def plan_for(graph, target, precision, sample, *pick):
    return make_plan(graph, target, precision, IoTypes.of(graph, sample), *pick)


class NoCode:
    """A backend for executables that are only looked at."""

    name = "none"

    def compile(self, kernel, target):
        return b""

    def spills(self, code):
        return False


def compiler_for(target):
    return Compiler(target, CodeSource(NoCode(), target, {}))


def signature_for(graph, size, sample="uint8", output=None, **options):
    sizes = Sizes(size, output or (size[0] * graph.scale, size[1] * graph.scale))
    ends = (*graph.inputs, *graph.outputs)
    return Signature(
        graph,
        sizes,
        tuple((name, ArraySpec(sample, graph.shapes[name].channels)) for name in ends),
        **options,
    )


def compiled(compiler, signature, limits=None, tile=None):
    """Return the plan and the executable."""
    plan = compiler.plan(signature.graph, "f16", signature.io)
    return plan, compiler.compile(plan, signature, limits or Limits(), tile)


def dispatches(segment):
    return [each for batch in segment.batches for each in batch]
