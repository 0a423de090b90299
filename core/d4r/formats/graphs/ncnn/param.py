"""ncnn's .param text: a line for each layer, with its blobs and its numbered settings."""

import math
import re
import struct
from collections import deque
from typing import NamedTuple

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED, text_of
from d4r.formats.graphs import NCNN_MAGIC
from d4r.graph.graph import MAX_NODES

MAX_BYTES = 32 << 20
ARRAY_KEY = -23300
"""Setting n is written as this − n if it is an array that starts with its length."""


class ParamLayer(NamedTuple):
    kind: str
    name: str
    line: int
    inputs: list[str]
    outputs: list[str]
    settings: dict[int, list[float]]
    texts: dict[int, str]
    is_binary: bool = False
    """Binary settings are words, read as integers. Only the layer knows which of them hold a float's bits."""

    def stored(self, key: int) -> list[float]:
        if key in self.texts:
            raise InputError(f"its setting {key} is {self.texts[key]!r:.40}, where d4r takes only numbers")
        return self.settings.get(key, [])

    def numbers(self, key: int) -> list[float]:
        values = self.stored(key)
        if self.is_binary:
            return list(struct.unpack(f"<{len(values)}f", struct.pack(f"<{len(values)}i", *values)))
        return values

    def real(self, key: int, default: float = 0) -> float:
        return next(iter(self.numbers(key)), default)

    def whole(self, key: int, default: int = 0) -> int:
        return _whole(key, next(iter(self.stored(key)), default))

    def wholes(self, key: int) -> list[int]:
        return [_whole(key, each) for each in self.stored(key)]

    def pair(self, key: int, default: int) -> tuple[int, int]:
        """Return a height and a width, where the height is ten keys on and defaults to the width."""
        width = self.whole(key, default)
        return self.whole(key + 10, width), width


def _whole(key: int, number: float) -> int:
    if not math.isfinite(number) or number != int(number):
        raise InputError(f"its setting {key} must be a whole number, not {number}")
    return int(number)


def parse(content: bytes) -> list[ParamLayer]:
    if len(content) > MAX_BYTES:
        raise InputError(f"its .param is larger than {MAX_BYTES >> 20} MiB")
    # A line break is a space like any other. As in ncnn, what follows the last layer is not read.
    lines = enumerate(text_of(content).partition("\0")[0].splitlines(), 1)
    words = deque((number, word) for number, line in lines for word in line.split())
    if len(words) < 3 or words.popleft()[1] != NCNN_MAGIC:
        raise InputError(f"an ncnn .param starts with the line {NCNN_MAGIC}, and this does not")
    (_, count), _ = words.popleft(), words.popleft()
    if not re.fullmatch("[0-9]{1,9}", count):
        raise InputError(f"its .param announces {count:.20} layers; {DAMAGED}")
    if int(count) > MAX_NODES:
        raise InputError(f"it has {count} layers; the limit is {MAX_NODES}")
    layers: list[ParamLayer] = []
    while words and len(layers) < int(count):
        layers.append(_layer(words))
    if len(layers) < int(count):
        raise InputError(f"its .param announces {count} layers, and lists {len(layers)}; {DAMAGED}")
    return layers


def _layer(words: deque[tuple[int, str]]) -> ParamLayer:
    """Take one layer's words."""
    line = words[0][0]
    try:
        kind, name, *counts = (words.popleft()[1] for _ in range(4))
        if min(map(int, counts)) < 0:
            raise ValueError
        inputs, outputs = [[words.popleft()[1] for _ in range(int(each))] for each in counts]
        pairs = []
        while words and re.match(r"[-+]?[0-9]+=", words[0][1]):
            pairs.append(words.popleft()[1].split("=", 1))
        texts = {key: text for key, text in pairs if text.startswith('"') or text[:1].isalpha()}
        settings = dict(_numbers(int(key), text) for key, text in pairs if key not in texts)
        return ParamLayer(
            kind,
            name,
            line,
            inputs,
            outputs,
            settings,
            {int(key): text.strip('"') for key, text in texts.items()},
        )
    except (ValueError, IndexError):
        raise InputError(
            f"line {line} of its .param is not a layer: TYPE NAME INPUTS OUTPUTS BLOBS... KEY=VALUE..."
        ) from None


def _numbers(key: int, text: str) -> tuple[int, list[float]]:
    values = [float(each) for each in text.removesuffix(",").split(",")]
    if key > ARRAY_KEY:
        return key, values
    if values[0] != len(values) - 1:
        raise ValueError
    return ARRAY_KEY - key, values[1:]
