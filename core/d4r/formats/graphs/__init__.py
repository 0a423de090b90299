"""Files that hold a network as well as its weights: ONNX and ncnn."""

from pathlib import Path

from d4r.formats.archive import text_of
from d4r.model import Model

NCNN_MAGIC = "7767517"
NCNN_BINARY_MAGIC = int(NCNN_MAGIC).to_bytes(4, "little")
_PARAM_ENDINGS = (".param", ".param.bin")


def read(path: Path, start: bytes) -> Model | None:
    """`start` is the file's first few bytes."""
    # ncnn's weights have no mark of their own.
    is_param = text_of(start).lstrip().startswith(NCNN_MAGIC) or start.startswith(NCNN_BINARY_MAGIC)
    is_param |= path.name.lower().endswith(_PARAM_ENDINGS)
    if param := path if is_param else _param_of(path):
        from d4r.formats.graphs.ncnn import read as read_ncnn

        return read_ncnn(param, _weights_of(path) if is_param else path)
    # A model's first field is its IR version, a small number.
    if (start[:1] == b"\x08" and b"\x03" <= start[1:2] <= b"\x20") or path.suffix.lower() == ".onnx":
        from d4r.formats.graphs.onnx import read as read_onnx

        return read_onnx(path)
    return None


def is_ncnn_weights(path: Path) -> bool:
    return _param_of(path) is not None


def _param_of(weights: Path) -> Path | None:
    if weights.suffix.lower() != ".bin" or weights.name.lower().endswith(_PARAM_ENDINGS):
        return None
    return next(filter(Path.is_file, (_with_ending(weights, each) for each in _PARAM_ENDINGS)), None)


def _weights_of(param: Path) -> Path:
    # A .bin cannot be its own weights, so NAME.param.bin and NAME.proto.bin both go with NAME.bin.
    return _with_ending(param.with_suffix("") if param.suffix.lower() == ".bin" else param, ".bin")


def _with_ending(path: Path, ending: str) -> Path:
    return path.with_suffix(ending.upper() if path.suffix.isupper() else ending)
