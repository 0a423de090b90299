"""Writes graphs as ONNX, in operators that both onnxruntime and TensorRT have. See docs/onnx.md."""

# These modules register their conversions.
from d4r.formats.onnx_export import (  # noqa: F401
    attention,
    channel_attention,
    cnn2,
    effects,
    moves,
    padding,
    pixels,
    resizing,
    windows,
)
from d4r.formats.onnx_export.tiles import TileProgram, write_steps
from d4r.formats.onnx_export.whole import write

__all__ = ["TileProgram", "write", "write_steps"]
