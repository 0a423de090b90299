"""Writes the small checkpoints in this folder with PyTorch itself, and PyTorch's result for them."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

here = Path(__file__).parent
torch.manual_seed(0)
body = nn.Sequential(
    nn.Conv2d(3, 6, 3, padding=1),
    nn.PReLU(6),
    nn.Conv2d(6, 6, 3, padding=1),
    nn.PReLU(6),
    nn.Conv2d(6, 12, 3, padding=1),
)
for parameter in body.parameters():
    # Values that every float type holds exactly, so that all files give one result.
    parameter.data = torch.randint(-24, 25, parameter.shape) / 128
network = nn.ModuleDict({"body": body})
weights = network.state_dict()

image = torch.rand(1, 3, 5, 7)
with torch.no_grad():
    result = functional.pixel_shuffle(body(image), 2) + functional.interpolate(image, scale_factor=2)
np.savez(here / "compact_result.npz", image=image[0].permute(1, 2, 0), result=result[0].permute(1, 2, 0))

torch.save({"params": weights}, here / "compact_zip.pth")
torch.save(weights, here / "compact_legacy.pth", _use_new_zipfile_serialization=False)
torch.save({name: each.bfloat16() for name, each in weights.items()}, here / "compact_bfloat16.pth")
# As a trainer leaves it: two copies of the network, parameters in other layouts, and records of the run.
channels_last = network.half().to(memory_format=torch.channels_last)
training = {
    "params": {name: torch.zeros_like(each) for name, each in weights.items()},
    "params_ema": {f"module.{name}": each for name, each in channels_last.named_parameters()},
    "best_psnr": np.float64(31.5),
    "options": argparse.Namespace(rate=1e-4),
    "step": torch.tensor(1000),
}
torch.save(training, here / "compact_training.pth", pickle_protocol=4)
