"""Writes the small CNN2 files in this folder without d4r, and PyTorch's results for them."""

import struct
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

here = Path(__file__).parent
torch.manual_seed(0)
SIZES, HEIGHT, WIDTH = [3, 1, 3], 10, 13
weights = [(torch.randn(4, 12, size, size) / (3 * size)).half().float() for size in SIZES]
image, depth = torch.rand(1, 3, HEIGHT, WIDTH), torch.rand(1, 1, HEIGHT, WIDTH)


def result(outer, wave, block, border):
    padded = functional.pad(image, (0, -WIDTH % block, 0, -HEIGHT % block), "replicate")
    mip = functional.interpolate(functional.avg_pool2d(padded, block), scale_factor=block, mode="bilinear")
    v, u = torch.meshgrid(torch.arange(HEIGHT) / HEIGHT, torch.arange(WIDTH) / WIDTH, indexing="ij")
    place = torch.stack([u, v, torch.sin(wave(u, v)), torch.ones_like(u)])[None]
    static = torch.cat([mip[..., :HEIGHT, :WIDTH], depth, place], 1)
    values = torch.cat([image, depth], 1)
    for weight, activation in zip(weights, [outer, torch.relu, outer], strict=True):
        features = functional.pad(torch.cat([values, static], 1), [weight.shape[3] // 2] * 4, border)
        values = activation(functional.conv2d(features, weight))
    return values[0].permute(1, 2, 0)


results = {}
for name, border in (("zero", "constant"), ("clamp", "replicate")):
    results[f"v1_{name}"] = result(lambda x: x.clamp(0, 1), lambda u, v: 10 * u, 1, border)
    results[f"v2_{name}"] = result(torch.sigmoid, lambda u, v: 20 * v, 4, border)
np.savez(here / "cnn2_results.npz", image=image[0].permute(1, 2, 0), depth=depth[0, 0], **results)

body, total = b"", 0
for size in SIZES:
    body += struct.pack("<5I", size, 12, 4, total, 48 * size**2)
    total += 48 * size**2
body += b"".join(weight.half().numpy().tobytes() for weight in weights)
(here / "cnn2_v1.bin").write_bytes(b"CNN2" + struct.pack("<3I", 1, len(SIZES), total) + body)
(here / "cnn2_v2.bin").write_bytes(b"CNN2" + struct.pack("<4I", 2, len(SIZES), total, 2) + body)

state = {f"layers.{at}.weight": weight for at, weight in enumerate(weights)}
config = {"kernel_sizes": SIZES, "num_layers": len(SIZES), "mip_level": 2}
torch.save({"epoch": 7, "model_state_dict": state, "config": config}, here / "cnn2.pth")
