"""A network for single pictures, whose scales share their first layers, and how it becomes packages.

It has no biases, and its only curve is PReLU, so scaling the input scales the output. Each filter of the
first layer sums to zero over each colour, so a flat picture gives no features at all. The network predicts
what bilinear enlargement lacks.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import loop
from d4r import Model
from d4r.engine.rounding_trials import worst_f16_psnr
from d4r.graph import Conv, Elementwise, GraphBuilder, Resize

OUTPUT_GAIN = 1 / 8


class Design(NamedTuple):
    names: dict[int, str]
    """Of the packages, by scale."""
    width: int
    shared_layers: int
    tails: dict[tuple[int, ...], list[int]]
    """For scales that have the same features, the widths of the layers that are theirs alone."""


class Chain(nn.Module):
    """3×3 layers, each followed by PReLU."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1, bias=False) for pair in pairwise(widths))
        self.slopes = nn.ParameterList(torch.full([width], 0.3) for width in widths[1:])
        with torch.no_grad():
            # Each layer starts by passing its input on, so that depth does not slow the first steps.
            for layer in self.layers:
                layer.weight.mul_(0.5)[:, :, 1, 1] += 0.9 * torch.eye(*layer.weight.shape[:2])

    def forward(self, x: Tensor) -> Tensor:
        for layer, slope in zip(self.layers, self.slopes, strict=True):
            x = _prelu(layer(x), slope)
        return x


class Upscaler(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, width = design, design.width
        self.first = nn.Parameter(torch.randn(width, 3, 3, 3) / 2)
        self.first_slope = nn.Parameter(torch.full([width], 0.3))
        self.trunk = Chain([width] * (design.shared_layers + 1))
        self.tails = nn.ModuleList(Chain([width, *widths]) for widths in design.tails.values())
        self.ends = nn.ParameterList(
            torch.randn(sum(_outputs(scales)), widths[-1], 3, 3) / 300
            for scales, widths in design.tails.items()
        )

    def matrices(self) -> list[Tensor]:
        return [layer.weight for chain in (self.trunk, *self.tails) for layer in chain.layers]

    def forward(self, *batches: Tensor) -> dict[int, Tensor]:
        """Take a batch for each tail, and give the results by scale."""
        small, results = torch.cat(batches), {}
        # The mean changes nothing, and f16 is finer without it. Matrix units want channels in eights.
        centred = functional.pad(small - small.mean((2, 3), keepdim=True), (1,) * 4, "replicate")
        x, first = (
            functional.pad(each, (0, 0, 0, 0, 0, 5)).contiguous(memory_format=torch.channels_last)
            for each in (centred, self.first - self.first.mean((2, 3), keepdim=True))
        )
        with torch.autocast(loop.DEVICE, torch.float16, enabled=loop.DEVICE == "cuda"):
            shared = self.trunk(_prelu(functional.conv2d(x, first), self.first_slope))
            parts = shared.split([len(each) for each in batches])
            for scales, tail, end, x, batch in zip(
                self.design.tails, self.tails, self.ends, parts, batches, strict=True
            ):
                padded = functional.pad(end, (0, 0, 0, 0, 0, 0, 0, -len(end) % 8))
                details = functional.conv2d(tail(x), padded, padding=1)[:, : len(end)].float() * OUTPUT_GAIN
                for scale, detail in zip(scales, details.split(_outputs(scales), 1), strict=True):
                    base = functional.interpolate(batch, scale_factor=scale, mode="bilinear")
                    results[scale] = functional.pixel_shuffle(detail, scale) + base
        return results

    def as_model(self, scale: int) -> Model:
        """This is all it takes to bring a network of one's own, short of exporting it to ONNX."""
        scales, tail, ends = next(
            each for each in zip(self.design.tails, self.tails, self.ends, strict=True) if scale in each[0]
        )
        weights = [_in_f16(each.weight) for each in (*self.trunk.layers, *tail.layers)]
        weights.append(_in_f16(ends.split(_outputs(scales))[scales.index(scale)] * OUTPUT_GAIN))
        slopes = (self.first_slope, *self.trunk.slopes, *tail.slopes)
        net = GraphBuilder(3)
        x = net.add(Conv(_summing_to_zero(self.first), None, border="edge"), net.input, name="layer0")
        for at, (slope, weight) in enumerate(zip(slopes, weights, strict=True), 1):
            x = net.add(
                Conv(weight, None), net.add(Elementwise("prelu", _in_f16(slope)), x), name=f"layer{at}"
            )
        if scale > 1:
            net.apply("add", net.shuffle(x, scale), net.add(Resize(scale, "bilinear"), net.input))
        else:
            net.apply("add", x, net.input)
        graph = net.build()
        return Model(
            name=self.design.names[scale],
            architecture="Plain",
            graph=graph,
            licence="CC-BY-4.0",
            f16_psnr=worst_f16_psnr(graph),
        )

    @torch.no_grad()
    def take_weights(self, models: dict[int, Model]) -> None:
        """Undo `as_model`, given its result for each scale."""
        for scales, tail, ends in zip(self.design.tails, self.tails, self.ends, strict=True):
            for scale, end in zip(scales, ends.split(_outputs(scales)), strict=True):
                mine = [self.first, self.first_slope]
                for chain in (self.trunk, tail):
                    for layer, slope in zip(chain.layers, chain.slopes, strict=True):
                        mine += [layer.weight, slope]
                given = [each for node in models[scale].graph.nodes for each in node.op.arrays.values()]
                for weight, array in zip([*mine, end], given, strict=True):
                    weight.copy_(torch.tensor(array))
                end /= OUTPUT_GAIN

    @torch.no_grad()
    def grow_from(self, narrow: "Upscaler") -> None:
        """Give a narrower network's results at the scales that both have. It must have as many layers.

        The further channels keep their random filters, and nothing that counts reads them yet.
        """

        def embed(mine: Tensor, given: Tensor) -> None:
            mine[: len(given)] = 0
            mine[tuple(map(slice, given.shape))] = given

        pairs = [(self.first, narrow.first), (self.first_slope, narrow.first_slope)]
        pairs += zip(self.trunk.parameters(), narrow.trunk.parameters(), strict=True)
        for at, (scales, theirs) in enumerate(zip(self.design.tails, narrow.design.tails, strict=True)):
            pairs += zip(self.tails[at].parameters(), narrow.tails[at].parameters(), strict=True)
            ends = dict(zip(theirs, narrow.ends[at].split(_outputs(theirs)), strict=True))
            for scale, end in zip(scales, self.ends[at].split(_outputs(scales)), strict=True):
                pairs.append((end, ends.get(scale, torch.zeros_like(end))))
        for mine, given in pairs:
            embed(mine, given)


def _outputs(scales: tuple[int, ...]) -> list[int]:
    return [3 * scale**2 for scale in scales]


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slope.to(x.dtype)[:, None, None])


def _in_f16(weight: Tensor) -> np.ndarray:
    return weight.detach().cpu().half().float().contiguous().numpy()


def _summing_to_zero(weight: Tensor) -> np.ndarray:
    """Round each filter to whole steps that f16 holds, and give its middle tap what the others lack."""
    weight = (weight - weight.mean((2, 3), keepdim=True)).detach().cpu().contiguous().numpy()
    step = np.exp2(np.ceil(np.log2(np.abs(weight).max((2, 3), keepdims=True) / 2040)).clip(-24))
    counts = np.rint(weight / step)
    counts[:, :, 1, 1] -= counts.sum((2, 3))
    return counts * step
