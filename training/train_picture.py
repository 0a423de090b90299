"""Trains a network for single pictures, and packages each of its scales.

    python training/train_picture.py PHOTOS picture.d4r --teachers X2_MODEL
    python training/train_picture.py PHOTOS picture-x4.d4r --recipe picture-x4 --teachers X4_MODEL
    python training/train_picture.py PHOTOS restore.d4r --recipe restore

The second gives ×3 as well. The third learns to undo compression, noise and blur, at ×1, ×2 and ×4.
"""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import d4r
import damage
import loop
import pages
from d4r.formats import package
from picture_network import Design, Upscaler
from stock import Order, Stock

GAIN = 16384
"""On the loss. It keeps small gradients within f16's range. Neither optimiser depends on their scale."""
DERIVED = {3: (4, Image.Resampling.LANCZOS)}
"""These scales learn from another's samples, reduced by a filter."""


class Recipe(NamedTuple):
    design: Design
    damage: pages.Damage
    kinds: dict[str, float]
    """The shares of the tiles that have a known original."""
    batch_shares: dict[int, float]
    """For each of the network's tails, the scale of its samples, and their share of a batch."""
    loss_shares: dict[int, float]


PLAIN_KINDS = {"photograph": 0.58, "text": 0.3, "line art": 0.12}
RECIPES = {
    "picture": Recipe(
        Design({2: "picture"}, 32, 10, {(2,): [32] * 3}), damage.slight, PLAIN_KINDS, {2: 1}, {2: 1}
    ),
    "picture-x4": Recipe(
        Design({3: "picture-x3", 4: "picture-x4"}, 32, 10, {(3, 4): [64] * 3}),
        damage.slight,
        PLAIN_KINDS,
        {4: 1},
        {3: 0.25, 4: 0.75},
    ),
    "restore": Recipe(
        Design(
            {1: "restore-x1", 2: "restore", 4: "restore-x4"}, 48, 10, {(1, 2): [48] * 5, (4,): [64] * 3}, True
        ),
        damage.chain,
        {"photograph": 0.36, "turned photograph": 0.28, "collage": 0.2}
        | {"text": 0.05, "askew text": 0.05, "line art": 0.06},
        {2: 13 / 16, 4: 3 / 16},
        {1: 0.12, 2: 0.76, 4: 0.12},
    ),
}


def judged(result: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the PSNR. Each pair's root mean square keeps text, with its large errors, from ruling."""
    # Overshoot beyond black or white is clipped in the end, but floats are not, so it counts a little.
    error = torch.lerp(result.clamp(0, 1), result, 0.25) - truth
    luma = sum(share * error[:, channel] for channel, share in enumerate(pages.LUMA))
    squares = luma.square().mean((1, 2))
    loss = (squares + 0.3 * error.square().mean((1, 2, 3)) + 1e-6).sqrt().mean() + 0.3 * error.abs().mean()
    return loss, -10 * squares.detach().clamp(min=1e-6).log10().mean()


def reduction(scale: int, side: int) -> Tensor:
    """The matrix that makes the rows of a derived scale's sample."""
    source, way = DERIVED[scale]
    rows = Image.fromarray(np.eye(source * side, dtype=np.float32)).resize((source * side, scale * side), way)
    return torch.tensor(np.asarray(rows), device=loop.DEVICE)


def judge_all(
    network: Upscaler,
    shares: dict[int, float],
    reductions: dict[int, Tensor],
    samples: dict[int, list[Tensor]],
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the PSNR at the scale that counts the most."""
    given, truths = [], {}
    for scale, parts in samples.items():
        damaged, clean, truths[scale] = (each.permute(0, 3, 1, 2) / 255 for each in parts)
        given.append(damaged)
        truths.setdefault(1, clean)
    for scale, rows in reductions.items():
        truths[scale] = (rows @ truths[DERIVED[scale][0]] @ rows.T).clamp(0, 1)
    marks = {scale: judged(result, truths[scale]) for scale, result in network(*given).items()}
    loss = sum(share * marks[scale][0] for scale, share in shares.items())
    return loss, marks[max((share, scale) for scale, share in shares.items())[1]][1]


def main() -> None:
    parser = loop.parser(__doc__, steps=105_000, batch=32)
    parser.add_argument("--recipe", choices=RECIPES, default="picture")
    parser.add_argument("--teachers", nargs="+", default=(), help="a model for each scale of the samples")
    parser.add_argument(
        "--pages", type=int, default=2000, help="how many; each takes up to 11 MB on the device"
    )
    parser.add_argument("--side", type=int, default=96, help="of a sample, in small pixels")
    parser.add_argument(
        "--workers", type=int, help="processes that make pages; by default, one for each core"
    )
    arguments = loop.start(parser)
    design, harm, kinds, batch_shares, loss_shares = RECIPES[arguments.recipe]
    order = Order(arguments.photos, harm, kinds, tuple(batch_shares), arguments.seed)
    with closing(Stock(order, arguments.pages, arguments.teachers, arguments.workers)) as stock:
        network = Upscaler(design)
        if arguments.go_on:
            network.take_weights({scale: d4r.load(name) for scale, name in design.names.items()})
        network.to(loop.DEVICE, memory_format=torch.channels_last)
        optimiser = loop.Optimiser(network, network.matrices(), (0.0016, 0.0008), decay=0.02)
        judge = loop.compiled(judge_all)
        counts = {scale: max(1, round(share * arguments.batch)) for scale, share in batch_shares.items()}
        reductions = {scale: reduction(scale, arguments.side) for scale in design.names if scale in DERIVED}

        def step() -> Tensor:
            samples = {scale: stock.samples(scale, count, arguments.side) for scale, count in counts.items()}
            loss, psnr = judge(network, loss_shares, reductions, samples)
            optimiser.step(loss * GAIN, 0.2 * GAIN)
            return psnr

        loop.train(arguments, optimiser, lambda _: stock.refresh(), step)
        for model in map(network.as_model, design.names):
            package.write(model, arguments.package.with_stem(model.name))
        print(f"{stock.taken} pages were used")


if __name__ == "__main__":
    main()
