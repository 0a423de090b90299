"""Files that hold a network as well as its weights: ONNX and ncnn."""

from pathlib import Path

from d4r.model import Model

NCNN_MAGIC = b"7767517"


def read(path: Path, start: bytes) -> Model | None:
    """`start` is the file's first few bytes."""
    # ncnn's weights have no mark of their own, and editors put one before its text.
    is_param = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(NCNN_MAGIC) or path.suffix.lower() == ".param"
    if is_param or is_ncnn_weights(path):
        from d4r.formats.graphs.ncnn import read as read_ncnn

        param, weights = (path, companion(path, ".bin")) if is_param else (companion(path, ".param"), path)
        return read_ncnn(param, weights)
    # A model's first field is its IR version, a small number.
    if (start[:1] == b"\x08" and b"\x03" <= start[1:2] <= b"\x20") or path.suffix.lower() == ".onnx":
        from d4r.formats.graphs.onnx import read as read_onnx

        return read_onnx(path)
    return None


def is_ncnn_weights(path: Path) -> bool:
    return path.suffix.lower() == ".bin" and companion(path, ".param").is_file()


def companion(path: Path, suffix: str) -> Path:
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)
