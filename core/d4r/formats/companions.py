"""The further files that must be fetched with a model."""

from pathlib import Path

_NCNN_PAIR = {".param": ".bin", ".bin": ".param", ".PARAM": ".BIN", ".BIN": ".PARAM"}


def is_plain(name: str) -> bool:
    return not {"", ".", ".."} & set(name.replace("\\", "/").split("/"))


def companions(path: Path) -> list[str]:
    """Name the other files of a model, from its folder."""
    if path.name.endswith(".param.bin"):
        return [path.name.removesuffix(".param.bin") + ".bin"]
    if path.suffix in _NCNN_PAIR:
        return [path.stem + _NCNN_PAIR[path.suffix]]
    if path.suffix.lower() != ".onnx":
        return []
    from d4r.formats.graphs.onnx import external_files

    return [each for each in external_files(path) if is_plain(each)]
