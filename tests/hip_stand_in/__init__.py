"""A ROCm folder with a stand-in runtime and compiler, under the real hip-python and the real backend."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def install(rocm):
    clang = shutil.which("clang-22")
    for folder in ("lib", "llvm/bin", "twins"):
        (rocm / folder).mkdir(parents=True)

    wrapper = rocm / "llvm/bin/clang"
    command = [sys.executable, "-IS", HERE / "clang.py", clang, rocm]
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    wrapper.chmod(0o755)

    # Fortified longjmp refuses to change stacks.
    build = [clang, "--driver-mode=g++", "-std=c++20", "-O2", "-march=native", "-U_FORTIFY_SOURCE", "-shared"]
    library = ["-fPIC", "-Wl,-soname,libamdhip64.so", "-o", rocm / "lib/libamdhip64.so"]
    subprocess.run([*build, HERE / "runtime.cpp", *library], check=True)
    # An empty hiprtc hides the machine's own, which would build no twins.
    subprocess.run([*build, "-xc++", os.devnull, "-o", rocm / "lib/libhiprtc.so"], check=True)


def _runtime():
    return ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so")


def open_handles():
    return _runtime().stand_in_open_handles()


def host_waits():
    """Count the times that the host has waited for a stream or an event."""
    return _runtime().stand_in_host_waits()
