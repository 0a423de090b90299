"""ncnn's .param.bin: the .param as little-endian words of 32 bits, with numbers in place of names."""

import struct

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED
from d4r.formats.graphs.ncnn.param import ARRAY_KEY, MAX_BYTES, ParamLayer
from d4r.graph.graph import MAX_NODES

KINDS = (
    *("AbsVal", "ArgMax", "BatchNorm", "Bias", "BNLL"),
    *("Concat", "Convolution", "Crop", "Deconvolution", "Dropout"),
    *("Eltwise", "ELU", "Embed", "Exp", "Flatten"),
    *("InnerProduct", "Input", "Log", "LRN", "MemoryData"),
    *("MVN", "Pooling", "Power", "PReLU", "Proposal"),
    *("Reduction", "ReLU", "Reshape", "ROIPooling", "Scale"),
    *("Sigmoid", "Slice", "Softmax", "Split", "SPP"),
    *("TanH", "Threshold", "Tile", "RNN", "LSTM"),
    *("BinaryOp", "UnaryOp", "ConvolutionDepthWise", "Padding", "Squeeze"),
    *("ExpandDims", "Normalize", "Permute", "PriorBox", "DetectionOutput"),
    *("Interp", "DeconvolutionDepthWise", "ShuffleChannel", "InstanceNorm", "Clip"),
    *("Reorg", "YoloDetectionOutput", "Quantize", "Dequantize", "Yolov3DetectionOutput"),
    *("PSROIPooling", "ROIAlign", "Packing", "Requantize", "Cast"),
    *("HardSigmoid", "SELU", "HardSwish", "Noop", "PixelShuffle"),
    *("DeepCopy", "Mish", "StatisticsPooling", "Swish", "Gemm"),
    *("GroupNorm", "LayerNorm", "Softplus", "GRU", "MultiHeadAttention"),
    *("GELU", "Convolution1D", "Pooling1D", "ConvolutionDepthWise1D", "Convolution3D"),
    *("ConvolutionDepthWise3D", "Pooling3D", "MatMul", "Deconvolution1D", "DeconvolutionDepthWise1D"),
    *("Deconvolution3D", "DeconvolutionDepthWise3D", "Einsum", "DeformableConv2D", "GLU"),
    *("Fold", "Unfold", "GridSample", "CumulativeSum", "CopyTo"),
    *("Erf", "Diag", "CELU", "Shrink", "RMSNorm"),
    *("Spectrogram", "InverseSpectrogram", "Flip", "SDPA", "RotaryEmbed"),
)
"""A layer's type is its place here, as in the list of layers in ncnn's src/CMakeLists.txt."""

_END_OF_SETTINGS = -233
_TEXT_KEY = -23400
"""Setting n is written as this − n if it is a text: a count of bytes, and those padded to whole words."""


class _Words:
    def __init__(self, content: bytes) -> None:
        self._content, self._at = content, 0

    def take_bytes(self, count: int) -> bytes:
        if not 0 <= count <= len(self._content) - self._at:
            raise InputError(f"its .param.bin ends within a layer; {DAMAGED}")
        start, self._at = self._at, self._at + count + -count % 4
        return self._content[start : start + count]

    def take(self, count: int) -> tuple[int, ...]:
        content = self.take_bytes(4 * count)
        return struct.unpack(f"<{count}i", content)

    def one(self) -> int:
        return self.take(1)[0]


def parse_binary(content: bytes) -> list[ParamLayer]:
    if len(content) > MAX_BYTES:
        raise InputError(f"its .param.bin is larger than {MAX_BYTES >> 20} MiB")
    words = _Words(content)
    _, count, _ = words.take(3)
    if not 0 < count <= MAX_NODES:
        raise InputError(f"it has {count} layers; the limit is {MAX_NODES}")
    return [_layer(words, place) for place in range(count)]


def _layer(words: _Words, place: int) -> ParamLayer:
    index, *counts = words.take(3)
    kind = KINDS[index] if 0 <= index < len(KINDS) else f"type {index}"
    inputs, outputs = [[f"blob {number}" for number in words.take(count)] for count in counts]
    settings: dict[int, list[float]] = {}
    texts = {}
    while (key := words.one()) != _END_OF_SETTINGS:
        if key <= _TEXT_KEY:
            texts[_TEXT_KEY - key] = (
                words.take_bytes(words.one()).partition(b"\0")[0].decode(errors="replace")
            )
        elif key <= ARRAY_KEY:
            settings[ARRAY_KEY - key] = [*words.take(words.one())]
        else:
            settings[key] = [words.one()]
    return ParamLayer(kind, f"layer{place}", 0, inputs, outputs, settings, texts, is_binary=True)
