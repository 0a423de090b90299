"""Fetches what the tests need from conda-forge into a folder, without root, and writes its `env` file.

That is a software Vulkan driver, the loader, the validation layers, the SPIR-V tools, a clang that builds
both AMD code objects and the stand-in HIP runtime, and the real HIP runtime, for its compiler.
"""

import asyncio
import os
import shlex
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

PACKAGES = [
    "mesa-lavapipe >=26.2",
    "libvulkan-loader",
    "vulkan-validation-layers",
    "spirv-tools",
    "clangxx 22.*",
    "lld 22.*",
    "llvm-tools 22.*",
]
ROCM_PACKAGES = ["hip-runtime-amd"]

# Only these go on the library path. The driver needs a newer C++ runtime than the one that NumPy may load
# from the system, and the rest of the folder would shadow libraries that Python itself uses.
EXPOSED = ["libvulkan.so.1", "libstdc++.so.6", "libgcc_s.so.1", "libVkLayer_khronos_validation.so"]


async def fetch(prefix: Path, packages: list[str]) -> None:
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


def write_environment(prefix: Path) -> None:
    exposed = prefix / "exposed"
    exposed.mkdir(exist_ok=True)
    for name in EXPOSED:
        (exposed / name).unlink(missing_ok=True)
        (exposed / name).symlink_to(prefix / "lib" / name)
    folder = shlex.quote(str(prefix))
    (prefix / "env").write_text(
        f'export PATH="$PATH":{folder}/bin\n'
        f"export LD_LIBRARY_PATH={folder}/exposed${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}\n"
        f"export VK_ADD_DRIVER_FILES={folder}/share/vulkan/icd.d\n"
        f"export VK_ADD_LAYER_PATH={folder}/share/vulkan/explicit_layer.d\n"
        f"export D4R_TEST_ROCM={folder}/rocm\n"
    )


if __name__ == "__main__":
    tools = Path(sys.argv[1]).resolve()
    asyncio.run(fetch(tools, PACKAGES))
    asyncio.run(fetch(tools / "rocm", ROCM_PACKAGES))
    write_environment(tools)
    # Rattler's threads may still call into Python as it shuts down, which aborts the process.
    os._exit(0)
