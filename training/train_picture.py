"""Trains a network for single pictures at all its scales, and packages each.

    python training/train_picture.py PHOTOS picture.d4r --teachers X2_MODEL X4_MODEL

With `--recipe restore`, a wider network learns to undo compression, noise and blur as well. It needs no
teachers, and `--go-on` starts it from `picture`.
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

X2_SHARE = 5 / 8
"""Of a batch. Those samples feed the network's first tail, and the others, at ×4, its second."""
GAIN = 16384
"""On the loss. It keeps small gradients within f16's range. Neither optimiser depends on their scale."""
DERIVED = {3: (4, Image.Resampling.LANCZOS)}
"""These scales learn from another's samples, reduced by a filter."""


class Recipe(NamedTuple):
    design: Design
    damage: pages.Damage
    kinds: dict[str, float]
    """The shares of the tiles that have a known original."""
    loss_shares: dict[int, float]


RECIPES = {
    "picture": Recipe(
        Design({2: "picture", 3: "picture-x3", 4: "picture-x4"}, 32, 10, {(2,): [32] * 3, (3, 4): [64] * 3}),
        damage.slight,
        {"photograph": 0.58, "text": 0.3, "line art": 0.12},
        {2: 0.6, 3: 0.1, 4: 0.3},
    ),
    "restore": Recipe(
        Design({1: "restore-x1", 2: "restore", 4: "restore-x4"}, 48, 10, {(1, 2): [48] * 3, (4,): [64] * 3}),
        damage.chain,
        {"photograph": 0.62, "collage": 0.13, "text": 0.1, "askew text": 0.07, "line art": 0.08},
        {1: 0.18, 2: 0.6, 4: 0.22},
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
    network: Upscaler, shares: dict[int, float], reductions: dict[int, Tensor], *samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the PSNR at ×2."""
    small_2, clean, large_2, small_4, large_4 = (each.permute(0, 3, 1, 2) / 255 for each in samples)
    truths = {1: clean, 2: large_2, 4: large_4}
    for scale, rows in reductions.items():
        truths[scale] = (rows @ truths[DERIVED[scale][0]] @ rows.T).clamp(0, 1)
    marks = {scale: judged(result, truths[scale]) for scale, result in network(small_2, small_4).items()}
    return sum(share * marks[scale][0] for scale, share in shares.items()), marks[2][1]


def from_picture(design: Design) -> Upscaler:
    """A network of this design that gives what the built-in `picture` does."""
    shipped, network = Upscaler(RECIPES["picture"].design), Upscaler(design)
    shipped.take_weights({scale: d4r.load(name) for scale, name in shipped.design.names.items()})
    network.grow_from(shipped)
    return network


def main() -> None:
    parser = loop.parser(__doc__, steps=105_000, batch=32)
    parser.add_argument("--recipe", choices=RECIPES, default="picture")
    parser.add_argument("--teachers", nargs=2, default=(), metavar=("X2_MODEL", "X4_MODEL"))
    parser.add_argument("--pages", type=int, default=2000, help="how many; each takes 10 MB on the device")
    parser.add_argument("--side", type=int, default=96, help="of a sample, in small pixels")
    parser.add_argument(
        "--workers", type=int, help="processes that make pages; by default, one for each core"
    )
    arguments = loop.start(parser)
    design, harm, kinds, loss_shares = RECIPES[arguments.recipe]
    if harm is damage.chain:
        damage.require_video_encoder()
    order = Order(arguments.photos, harm, kinds, arguments.seed)
    with closing(Stock(order, arguments.pages, arguments.teachers, arguments.workers)) as stock:
        network = from_picture(design) if arguments.go_on else Upscaler(design)
        network.to(loop.DEVICE, memory_format=torch.channels_last)
        optimiser = loop.Optimiser(network, network.matrices(), (0.0016, 0.0008), decay=0.02)
        judge, split = loop.compiled(judge_all), round(X2_SHARE * arguments.batch)
        reductions = {scale: reduction(scale, arguments.side) for scale in design.names if scale in DERIVED}

        def step() -> Tensor:
            samples = stock.samples(split, arguments.batch - split, arguments.side)
            loss, psnr = judge(network, loss_shares, reductions, *samples)
            optimiser.step(loss * GAIN, 0.2 * GAIN)
            return psnr

        loop.train(arguments, optimiser, lambda _: stock.refresh(), step)
        for model in map(network.as_model, design.names):
            package.write(model, arguments.package.with_stem(model.name))
        print(f"{stock.taken} pages were used")


if __name__ == "__main__":
    main()
