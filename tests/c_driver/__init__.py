"""Builds `drive.c` round the C host, with sanitizers, and writes the words that it obeys."""

import os
import shutil
import subprocess
from itertools import count
from pathlib import Path

import numpy as np

from d4r.exports.c.formats import FORMATS
from d4r.exports.c.variant import PORTS
from helpers import ROOT

HOST, EXAMPLE = ROOT / "hosts/d4r_hosts/c", ROOT / "examples/c"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]

H100 = {
    **{"vendor": 0x10DE, "type": 2, "minor_version": 3, "workgroup_memory": 48 << 10, "f16": 1},
    **{"rounds_to_even": 1, "tile": 16, "subgroup": 32, "compute_units": 132, "buffer_range": 2**32 - 1},
}
"""These are the mock's settings for one card."""


def tools():
    """Return the folder that has clang, CMake, and Vulkan's headers and loader."""
    clang = shutil.which("clang-22")
    assert clang, "`make test` installs clang-22; source .tools/env to use it"
    return Path(clang).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout[-2000:] + done.stderr
    return done.stdout


def build(folder):
    sources = [HOST / "d4r.c", EXAMPLE / "gpu.c", *Path(__file__).parent.glob("*.c")]
    options = ["-std=c99", "-g1", *WARNINGS, *SANITIZERS, "-I", HOST, "-I", EXAMPLE]
    libraries = ["-Wl,--wrap=malloc,--wrap=calloc", "-lvulkan", "-lm"]
    run(tools() / "bin/clang", *options, *sources, *libraries, "-o", folder / "drive")
    return folder / "drive"


class Script:
    """With a `card`, it runs on the mock. Otherwise it runs on the real device, under validation."""

    def __init__(self, program, folder, card=None):
        self._program, self._folder, self._is_real = program, folder, card is None
        self._words, self._names, self._results, self._formats = [], count(), [], {}
        self.say("real" if card is None else "mock", **card or {})

    def say(self, *words, **fields):
        self._words += words
        for name, value in fields.items():
            self._words += [name, *np.ravel(value).astype(float).tolist()]
        return self

    def file(self, content):
        (path := self._folder / f"file{next(self._names)}").write_bytes(content)
        return path.name

    def formats(self, **formats):
        self._formats = {port: FORMATS[name] for port, name in formats.items()}
        return self.say("formats", *(self._formats[each].number if each in formats else 0 for each in PORTS))

    def load(self, content):
        return self.say("load", self.file(content))

    def start(self, **formats):
        return self.formats(**formats).say("create", "setup")

    def frame(self, kind, like, *, in_place=False, **images):
        """Submit a frame whose result has the shape and type of `like`. `kind` says where its images lie."""
        for port, image in images.items():
            size, aspects = image.shape[1::-1], self._formats[port].aspects
            self.say("give", PORTS.index(port), *size, aspects, self.file(image.tobytes()), kind)
        self._results.append(like)
        return self.say("take", *like.shape[1::-1], like.nbytes, *([1] if in_place else [0, kind]))

    def lines(self):
        # Drivers keep memory until the process ends. The mock finds the host's own leaks.
        environment = os.environ | {"ASAN_OPTIONS": f"detect_leaks={int(not self._is_real)}"}
        words = " ".join(map(str, self._words))
        return run(self._program, input=words, cwd=self._folder, env=environment).splitlines()

    def results(self):
        """Return each frame's picture, and its overflow flag. The validation layer must have been silent."""
        lines = self.lines()
        assert {each.split(" ")[0] for each in lines} <= {"name", "needs", "overflow"}, "\n".join(lines)
        pictures = [
            np.fromfile(self._folder / f"result{at}", like.dtype).reshape(like.shape)
            for at, like in enumerate(self._results)
        ]
        return pictures, [int(each.split()[1]) for each in lines if each.startswith("overflow")]
