"""Fuzzes one of our parsers with atheris, which must be installed.

    python scripts/fuzz.py package --seconds 300

Anything but a d4r.Error is a fault, and so is a hang or a large allocation. Its input is saved in
build/fuzz. Once the fault is fixed, a small one moves to tests/data/fuzz, where the tests replay it.
"""

import argparse
import random
import re
import resource
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import atheris

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

with atheris.instrument_imports(include=["d4r"], enable_loader_override=False):
    import d4r.captures
    import d4r.formats.chains
    import d4r.formats.graphs.ncnn
    import d4r.formats.graphs.onnx  # noqa: F401
    from fuzz_targets import TARGETS

SPARE_BYTES, HANG_SECONDS = 256 << 20, 20
_NUMBER, _WORD = rb"(?<![\w.])-?\d[\d.e+-]*", rb'"[^"\n]{0,60}"(?!:)|\b[A-Za-z_]\w*\b(?!")'
_TOKENS = list(map(re.compile, (_NUMBER, _NUMBER, _WORD, rb"\[[^][]{0,200}\]|\{[^{}]{0,300}\}|\([^()]*\)")))
_NUMBERS = (
    0,
    1,
    2,
    3,
    7,
    -1,
    -2,
    64,
    255,
    4096,
    65536,
    2**31 - 1,
    2**31,
    2**32 - 1,
    -(2**31),
    2**63,
    10**400,
)
_ODD = [str(each).encode() for each in _NUMBERS]
_ODD += [
    *b'0.5 -0.0 1e38 1e39 1e999 1e-320 NaN Infinity nan inf null true [] {} [[]] [0] "" "\\u0000"'.split()
]
_ODD += [b'"\\ud800"', b'"../x"', b'"/"', b'"%s"' % (b"x" * 5000), b"9" * 5000, b"[" * 3000, "²٣".encode()]


def mutate(seeds: list[bytes], data: bytes, most: int, seed: int) -> bytes:
    """Changing single bytes seldom gives a wrong type or an extreme count, so whole values change too."""
    chance = random.Random(seed)
    data = chance.choice(seeds) if chance.random() < 0.3 else data  # Most of what is kept fails early.
    tokens, way = list(chance.choice(_TOKENS).finditer(data, 1, 30_000)), chance.random()
    if tokens and way < 0.55:
        old = chance.choice(tokens)
        odd = _ODD[: len(_NUMBERS)] if old[0][:1].isdigit() and chance.random() < 0.5 else _ODD
        new = chance.choice(odd) if chance.random() < 0.7 else chance.choice(tokens)[0]
        return (data[: old.start()] + new + data[old.end() :])[:most]
    if way < 0.75 and len(data) > 9:
        size = chance.choice((1, 1, 4, 8))
        at = 1 + chance.randrange(min(len(data) - 9, chance.choice((200, 2000, most)))) // size * size
        return data[:at] + (chance.choice(_NUMBERS) % 256**size).to_bytes(size, "little") + data[at + size :]
    return data[:1] + atheris.Mutate(data[1:], most - 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=300)
    arguments = parser.parse_args()
    found, seen = ROOT / "build/fuzz", set()
    (corpus := found / f"{arguments.target}.corpus").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        target = TARGETS[arguments.target](Path(folder) / "files")
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed{number}").write_bytes(seed)
            target(seed)

        def attempt(data: bytes) -> None:
            """Each place that fails is reported once, and the search goes on."""
            # Atheris keeps what compared arrays give, so the cap has to follow what is held.
            held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (held + SPARE_BYTES, -1))
            try:
                target(data)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = [each for each in frames if ROOT / "core" in Path(each.filename).parents][-1]
                place = f"{Path(last.filename).stem}-{last.name.strip('<>_')}"
                name = f"{arguments.target}-{place}-{type(error).__name__}"
                if name not in seen:
                    seen.add(name)
                    (found / name).write_bytes(data)
                    print(f"FAULT {name}, line {last.lineno}: {error!s:.200}", flush=True)

        options = {
            "max_total_time": arguments.seconds,
            "timeout": HANG_SECONDS,
            "len_control": 0,
            "rss_limit_mb": 8000,
        }
        options |= {
            "max_len": max(map(len, target.seeds())) + 8192,
            "artifact_prefix": f"{found}/{arguments.target}-",
        }
        flags = [f"-{name}={value}" for name, value in options.items()]
        atheris.Setup(
            [sys.argv[0], str(corpus), *flags], attempt, custom_mutator=partial(mutate, target.seeds())
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
