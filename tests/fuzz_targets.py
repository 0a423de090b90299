"""Our parsers, each as a function of bytes. `scripts/fuzz.py` feeds them, and the tests replay kept cases.

A format of several files starts from a sound set. The first byte picks the file that the rest replaces.
"""

import hashlib
import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import d4r
from d4r.captures import Capture, presets
from d4r.captures.survey import Survey
from d4r.files import write_folder
from d4r.formats import package
from d4r.loading.plugin import d4r_load_model
from d4r.media.pictures import Bitmap, write_picture
from d4r.media.sequence import read_sequence
from d4r.testing.temporal_suite import without_layers
from d4r.tools.probes import companions
from d4r_shaders.known_targets import WEBGPU
from helpers import DATA, plan_for, unzip, write_zip
from recorder import record

CASES = DATA / "fuzz"
CHAIN = (
    '(-> (rotate :angle (* t 30) :center_x 2) (effect hue_shift :degrees "1 + 0.1f * cosf(3 * glow)") (flip))'
)
CHAIN_AS_JSON = (
    '[{"op": "ripple", "amplitude": "sin(t) / 2"}, {"op": "zoom", "amount": 1.5}, {"op": "invert"}]'
)


class Target(NamedTuple):
    paths: list[Path]
    read: Callable[[Path], object]
    """It is given the one that was replaced."""

    def seeds(self) -> list[bytes]:
        return [bytes([at]) + path.read_bytes() for at, path in enumerate(self.paths)]

    def __call__(self, data: bytes) -> None:
        path = self.paths[sum(data[:1]) % len(self.paths)]
        sound = path.read_bytes()
        path.write_bytes(data[1:])
        try:
            with suppress(d4r.Error):
                self.read(path)
        finally:
            path.write_bytes(sound)


def _use(path: Path) -> None:
    try:
        model = d4r.load(path)
    except d4r.Error as error:
        if "plugin failed on it" in str(error):  # Users get a message for a crash, but it is a fault still.
            d4r_load_model(path)
            raise AssertionError(str(error)) from None
        raise
    _try(model)


def _try(model: d4r.Model) -> None:
    """What loads must also plan and run, or be refused."""
    if model.is_temporal:
        return
    image = np.full((5, 7, model.input_channels), 99, np.uint8)
    with d4r.Engine(model, "cpu", memory=64 << 20) as engine, warnings.catch_warnings(action="ignore"):
        engine.run(image, **companions(model.graph, 7, 5))
    plan_for(model.graph, WEBGPU, "f16", "uint8")


def _written(folder: Path, files: dict[str, bytes]) -> list[Path]:
    write_folder(folder, files)
    return [folder / name for name in files]


def _copied(folder: Path, *patterns: str) -> list[Path]:
    return _written(
        folder, {path.name: path.read_bytes() for each in patterns for path in sorted(DATA.glob(each))}
    )


def _package(folder: Path) -> Target:
    models = {
        "temporal": without_layers(),
        "effects": d4r.load(DATA / "cnn2_v2.bin", fx=CHAIN),
        "net": d4r.load(DATA / "exports/u_net.param"),
        "sizes": d4r.load(DATA / "exports/gated.param"),
    }
    paths = _copied(folder, "package_v1.d4r")
    for name, model in models.items():
        package.write(replace(model, name=name), folder / "packed")
        paths += _written(folder / name, unzip(folder / "packed"))

    def read(path: Path) -> None:
        manifest = path.with_name("model.json")
        if path.suffix != ".safetensors":
            _use(path.parent if path == manifest else path)
            return
        text = manifest.read_text()  # Its hash would keep the weights from being read.
        stated = json.loads(text)["files"][path.name]
        manifest.write_text(text.replace(stated, hashlib.sha256(path.read_bytes()).hexdigest()))
        try:
            _use(path.parent)
        finally:
            manifest.write_text(text)

    return Target(paths, read)


def _checkpoint(folder: Path) -> Target:
    paths, zips = _copied(folder, "compact_legacy.pth", "compact_zip.pth"), {}
    for source in ("compact_training.pth", "compact_bfloat16.pth", "cnn2.pth"):
        zips[source] = files = unzip(DATA / source)
        paths += _written(
            folder, {source: next(each for name, each in files.items() if name.endswith(".pkl"))}
        )

    def read(path: Path) -> None:
        if files := zips.get(path.name):  # Zipped afresh, so that the checksum holds.
            files = {
                name: path.read_bytes() if name.endswith(".pkl") else each for name, each in files.items()
            }
            path = write_zip(folder / "zipped.pth", files)
        _use(path)

    return Target(paths, read)


def _capture(folder: Path) -> Target:
    record(folder, "M", dump=False)
    launches = sorted((folder / "replay").iterdir())
    first_frame = launches[: len(launches) // 2]
    paths = [each / name for each in first_frame for name in ("manifest.txt", "args.bin")]

    def read(path: Path) -> None:
        with suppress(d4r.Error):
            Survey(Capture(folder))
        _use(folder)

    return Target(paths, read)


def _preset(folder: Path) -> Target:
    """With its manifest, a changed file would only fail its hash."""
    files = presets.write(d4r.load("temporal"))
    _written(folder / "listed", files)
    del files["model.json"]
    small = [path for path in _written(folder / "bare", files) if path.name != "weights8.bin"]
    return Target([*small, folder / "listed/model.json"], lambda path: _use(path.parent))


def _frames(folder: Path) -> Target:
    raw = {"c.raw": 8, "m.raw": 4, "d.raw": 4}
    _written(folder, {name: bytes(64 * 64 * size) for name, size in raw.items()})
    for name in ("c.exr", "m.exr"):
        write_picture(folder / name, Bitmap(np.ones((64, 64, 3), np.float32)))
    settings = {"jitter": [0.25, -0.1], "motion_scale": [2, 2], "motion_offset": [0, 0], "reset": True}
    frames = [
        dict(zip(("color", "motion", "depth"), raw, strict=True), render=[64, 64], bits=16, **settings),
        {"color": "c.exr", "motion": "m.exr#R,G", "depth": "m.exr#B", "depth_inverted": False},
    ]
    paths = _written(folder, {"frames.json": json.dumps({"output": [128, 96], "frames": frames}).encode()})
    return Target(paths, lambda path: list(read_sequence(path).frames()))


TARGETS: dict[str, Callable[[Path], Target]] = {
    "package": _package,
    "checkpoint": _checkpoint,
    "ncnn": lambda folder: Target(_copied(folder, "exports/*.param", "exports/*.bin"), _use),
    "onnx": lambda folder: Target(_copied(folder, "exports/*_old_11.onnx", "exports/*_18_fixed.onnx"), _use),
    "cnn2": lambda folder: Target(_copied(folder, "cnn2_v*.bin"), _use),
    "capture": _capture,
    "preset": _preset,
    "chain": lambda folder: Target(
        _written(folder, {"chain.fx": CHAIN.encode(), "chain.json": CHAIN_AS_JSON.encode()}),
        lambda path: _try(d4r.load(fx=path)),
    ),
    "frames": _frames,
}
