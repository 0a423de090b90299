"""The seeded numbers behind preset K's golden data, and its layers from them."""

import math

import numpy as np

from d4r.graph import WideLayer
from d4r.networks.preset_k_layers import K_LAYERS


def _hash(values):
    state = np.asarray(values, np.uint32) * np.uint32(747796405) + np.uint32(2891336453)
    word = (state ^ (state >> ((state >> 28) + 4))) * np.uint32(277803737)
    return word ^ (word >> 22)


def rand(seed, count):
    return (_hash(_hash([seed]) + np.arange(count, dtype=np.uint32)) >> 8) / 2**24


def noise(seed, amplitude, *shape):
    return np.float32(np.float16(amplitude * (2 * rand(seed, math.prod(shape)) - 1))).reshape(shape)


def _parts(kind):
    """Each part of a raw allocation, in order: its name, its length, and its values' centre and reach."""
    c, n, stored = kind.channels, kind.heads, 192 if kind.merged == 160 else kind.merged
    bias = (0, 1 / 4)
    parts = [
        ("embed_bias", c * kind.embeds, *bias),
        ("embed", 16 * c * kind.embeds, 0, 1 / 2),
        ("expand", kind.coarse * 4 * c, 0, 1 / 8),
        ("expand_bias", 4 * c * bool(kind.coarse), *bias),
        ("attention_gain", c, 6, 2),
        ("qkv", 3 * c * 32 * n, 0, 5 / 16),
        ("table", 4096 * n, *((0, 4) if kind.is_scored else (1 / 64, 1 / 8))),
        ("projection_bias", c, *bias),
        ("projection", 32 * n * c, 0, 1 / 8),
        ("mlp_gain", c, 1, 1 / 2),
        ("output_bias", c, *bias),
        ("hidden", 4 * c * c, 0, 1 / 8),
        ("hidden_bias", 4 * c, *bias),
        ("output", 4 * c * c, 0, 1 / 16),
        ("merge", 4 * c * stored, 0, 1 / 16),
        ("merge_bias", stored, *bias),
        ("head_bias", 48 * kind.has_head, *bias),
        ("head", 48 * c * kind.has_head, 0, 1 / 2),
    ]
    return [each for each in parts if each[1]]


def raw_allocation(number):
    _, counts, centres, reaches = zip(*_parts(K_LAYERS[number]), strict=True)
    spread = np.repeat(reaches, counts) * (2 * rand(number, sum(counts)) - 1)
    return (np.repeat(centres, counts) + spread).astype("<f2")


def _matrices(values, rows, columns):
    """The tile's bits are n2 n1 n0, k2 k1, n3, k3 and k0."""
    tiles = values.reshape(-1, columns // 16, rows // 16, 8, 4, 2, 2, 2)
    return tiles.transpose(0, 2, 6, 4, 7, 1, 5, 3).reshape(-1, rows, columns)


def layer(number, shift=None):
    kind, raw = K_LAYERS[number], raw_allocation(number).astype(np.float32)
    names, counts, *_ = zip(*_parts(kind), strict=True)
    arrays, c = dict(zip(names, np.split(raw, np.cumsum(counts)), strict=False)), kind.channels
    for name, rows in {"embed": 16, "expand": kind.coarse, "hidden": c, "merge": 4 * c, "head": c}.items():
        if name in arrays:
            arrays[name] = _matrices(arrays[name], rows, len(arrays[name]) // rows)[0]
    for name in ("projection", "output"):
        arrays[name] = _matrices(arrays[name], 32, c).reshape(-1, c)
    qkv = _matrices(arrays.pop("qkv"), 32, 32).reshape(kind.heads, c // 32, 3, 32, 32)
    arrays["query"], arrays["key"], arrays["value"] = qkv.transpose(2, 1, 3, 0, 4).reshape(3, c, -1)
    tables = arrays["table"].reshape(-1, 4, 4, 8, 4, 2, 2, 2)
    arrays["table"] = tables.transpose(0, 2, 6, 3, 1, 5, 4, 7).reshape(-1, 64, 64)
    if kind.merged == 160:
        columns = 48 * (np.arange(160) // 40) + np.arange(160) % 40
        arrays["merge"], arrays["merge_bias"] = arrays["merge"][:, columns], arrays["merge_bias"][columns]
    arrays = {name: np.ascontiguousarray(each) for name, each in arrays.items()}
    return WideLayer(
        shifts=shift * 8 if shift else kind.shifts, is_scored=kind.is_scored, is_folded=False, **arrays
    )


def layer_cases(folder):
    """Yield each golden layer with its inputs and its expected results."""
    for number, kind in enumerate(K_LAYERS):
        if not (folder / f"{kind.name}.npz").exists():
            continue
        golden = np.load(folder / f"{kind.name}.npz")
        for shift in (name[4:] for name in golden if name.startswith("out_")):
            expected = [golden[each + shift] for each in ("out_", "merged_") if each + shift in golden]
            height, width, _ = expected[0].shape
            if kind.coarse:
                coarse = noise(30 + number, 2, height // 2, width // 2, kind.coarse)
                inputs = {"coarse": coarse, "tokens": noise(50 + number, 2, height, width, kind.channels)}
            else:
                inputs = {
                    "tokens": noise(30 + number, 2, height, width, 16 if kind.embeds else kind.channels)
                }
            yield layer(number, tuple(map(int, shift))), inputs, expected
