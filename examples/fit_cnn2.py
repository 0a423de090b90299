"""Fits a CNN2 that turns one picture into another. It needs PyTorch: pip install 'd4r[train]'."""

import argparse
import shlex
from pathlib import Path

import OpenImageIO
import torch
from torch import Tensor, nn


class Cnn2(nn.Module):
    """The `early` profile at mip level 0, with a zero border and no depth picture."""

    def __init__(self, kernel_sizes: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(12, 4, k, padding=k // 2, bias=False) for k in kernel_sizes)
        # Start near the identity, for a value that is clamped gives no gradient.
        for layer in self.layers:
            nn.init.dirac_(layer.weight)
            layer.weight.data += 0.003 * torch.randn_like(layer.weight)

    def forward(self, colour: Tensor) -> Tensor:
        _, height, width = colour.shape
        v, u = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / width, indexing="ij")
        depth = one = torch.ones_like(u)
        static = torch.stack([*colour, depth, u, v, torch.sin(10 * u), one])
        values = static[:4]
        for at, layer in enumerate(self.layers):
            values = layer(torch.cat([values, static]))
            values = values.clamp(0, 1) if at in (0, len(self.layers) - 1) else values.relu()
        return values[:3]


def read_colour(path: Path) -> Tensor:
    """3×H×W, in 0..1."""
    picture = OpenImageIO.ImageBuf(str(path))
    if not picture.read() or picture.nchannels < 3:
        raise SystemExit(f"cannot read {path} as a colour picture. {picture.geterror()}")
    return torch.from_numpy(picture.get_pixels()[..., :3]).permute(2, 0, 1)


def fit(network: Cnn2, source: Tensor, target: Tensor, steps: int) -> None:
    optimiser = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, cycle_momentum=False)
    for step in range(1, steps + 1):
        loss = nn.functional.mse_loss(network(source), target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0 or step == steps:
            print(f"step {step}: {-10 * loss.log10().item():.2f} dB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path, help="what the network should make of the source")
    parser.add_argument("checkpoint", type=Path, help="the .pth file to write")
    parser.add_argument("--kernel-sizes", type=int, nargs="+", default=[3, 3, 3], choices=range(1, 16, 2))
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args()
    source, target = read_colour(arguments.source), read_colour(arguments.target)
    if source.shape != target.shape:
        parser.error("the two pictures must have one size")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.checkpoint.exists() or not arguments.checkpoint.parent.is_dir():
        parser.error("the checkpoint must be a new file in a folder that exists")

    torch.manual_seed(0)
    network = Cnn2(arguments.kernel_sizes)
    fit(network, source, target, arguments.steps)
    config = {"kernel_sizes": arguments.kernel_sizes, "num_layers": len(network.layers), "mip_level": 0}
    torch.save({"model_state_dict": network.state_dict(), "config": config}, arguments.checkpoint)

    weights, result = arguments.checkpoint.with_suffix(".bin"), arguments.checkpoint.with_suffix(".png")
    print("Now export it, run it and check it:")
    for command in (
        ["export", arguments.checkpoint, "--format", "cnn2", "-o", weights],
        ["run", arguments.source, "-m", weights, "-o", result],
        ["compare", result, arguments.target],
    ):
        print("  d4r", shlex.join(map(str, command)))


if __name__ == "__main__":
    main()
