"""The stand-in's clang. It runs the real one, and then builds the same source for the host, as its twin.

clang.py REAL_CLANG ROCM_PATH ARGUMENTS...
"""

import os
import re
import subprocess
import sys
from pathlib import Path

clang, rocm, *arguments = sys.argv[1:]
if status := subprocess.call([clang, *arguments]):
    sys.exit(status)
if "-xhip" in arguments:
    source = Path(next(each for each in arguments if each.endswith(".hip")))
    architecture = re.search(r"--offload-arch=(\w+)", " ".join(arguments))[1]
    text = source.read_text()
    entry_point = re.search(r"^void (\w+)\($", text, re.MULTILINE)[1]
    # Source that does not ask for its architecture needs one twin for all.
    generation = f"GFX{architecture[3:5]}" if "__GFX" in text else "ANY"
    twin = Path(rocm, "twins", f"{generation}-{entry_point}.so")
    if not twin.exists():
        unfinished = twin.with_suffix(f".{os.getpid()}")
        building = ["-xc++", "-O1", "-march=native", "-fwrapv", "-w", f"-D__{generation}__", "-DTWIN"]
        linking = ["-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld", f"-L{rocm}/lib", "-lamdhip64"]
        header = Path(__file__).with_name("lanes.h")
        subprocess.check_call([clang, *building, "-include", header, source, *linking, "-o", unfinished])
        unfinished.replace(twin)
    link = twin.with_name(f"{architecture}-{entry_point}.so")
    unfinished = link.with_suffix(f".{os.getpid()}")
    unfinished.symlink_to(twin.name)
    unfinished.replace(link)
