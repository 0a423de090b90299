"""Trains a network for single pictures at all its scales, and packages each.

    python training/train_picture.py PHOTOS picture.d4r --teachers X2_MODEL X4_MODEL

With `--recipe restore`, a wider network learns to undo compression, noise and blur as well.
"""

import argparse
from functools import partial
from itertools import chain
from multiprocessing import Pool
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

SHARES = {2: 5 / 8, 4: 3 / 8}
"""Of a batch, by the scale of its samples. Each feeds one tail of the network."""
TAUGHT_SHARE = 0.72
DERIVED = {1: (2, Image.Resampling.BICUBIC), 3: (4, Image.Resampling.LANCZOS)}
"""These scales learn from another's samples, reduced by a filter."""


class Recipe(NamedTuple):
    design: Design
    damage: pages.Damage
    loss_shares: dict[int, float]


RECIPES = {
    "picture": Recipe(
        Design({2: "picture", 3: "picture-x3", 4: "picture-x4"}, 32, 10, {(2,): [32] * 3, (3, 4): [64] * 3}),
        damage.slight,
        {2: 0.6, 3: 0.1, 4: 0.3},
    ),
    "restore": Recipe(
        Design({1: "restore-x1", 2: "restore", 4: "restore-x4"}, 48, 10, {(1, 2): [48] * 3, (4,): [64] * 3}),
        damage.chain,
        {1: 0.2, 2: 0.55, 4: 0.25},
    ),
}


def make_pages(arguments: argparse.Namespace) -> dict[int, tuple[Tensor, Tensor]]:
    """Return the small and the large pages for each scale, on the device, in 8 bits."""
    count, taught, made = arguments.pages, round(arguments.pages * TAUGHT_SHARE), {}
    given = RECIPES[arguments.recipe].damage, arguments.seed
    with Pool(initializer=pages.read_sources, initargs=[arguments.photos]) as pool:
        untaught = pool.map(partial(pages.for_a_teacher, *given), range(taught), 8)
        for scale, teacher in zip(SHARES, arguments.teachers, strict=True):
            originals = pool.imap(partial(pages.with_original, *given, scale), range(count - taught), 2)
            smalls, larges = made[scale] = tuple(
                torch.empty(count, side, side, 3, dtype=torch.uint8, device=loop.DEVICE)
                for side in (pages.SIDE, scale * pages.SIDE)
            )
            with d4r.Engine(d4r.load(teacher)) as engine:
                lessons = ((small, engine.run(clean)) for small, clean in untaught)
                for at, pair in enumerate(chain(lessons, originals)):
                    smalls[at], larges[at] = (torch.from_numpy(each.copy()) for each in pair)
    return made


def cut(stack: Tensor, picks: Tensor, side: int) -> Tensor:
    """Each pick is a page's number, a top and a left in small pixels, and whether to flip each axis."""
    scale = stack.shape[1] // pages.SIDE
    steps = torch.arange(scale * side, device=picks.device)
    rows, columns = (
        scale * picks[:, 1:3, None] + torch.where(picks[:, 3:, None] > 0, steps.flip(0), steps)
    ).unbind(1)
    return stack[picks[:, 0, None, None], rows[:, :, None], columns[:, None]]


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
    small_2, large_2, small_4, large_4 = (each.permute(0, 3, 1, 2) / 255 for each in samples)
    truths = {2: large_2, 4: large_4}
    for scale, rows in reductions.items():
        truths[scale] = (rows @ truths[DERIVED[scale][0]] @ rows.T).clamp(0, 1)
    marks = {scale: judged(result, truths[scale]) for scale, result in network(small_2, small_4).items()}
    return sum(share * marks[scale][0] for scale, share in shares.items()), marks[2][1]


def main() -> None:
    parser = loop.parser(__doc__, steps=105_000, batch=32)
    parser.add_argument("--recipe", choices=RECIPES, default="picture")
    parser.add_argument("--teachers", nargs=2, required=True, metavar=("X2_MODEL", "X4_MODEL"))
    parser.add_argument("--pages", type=int, default=2000, help="how many; each takes 10 MB on the device")
    parser.add_argument("--side", type=int, default=96, help="of a sample, in small pixels")
    parser.add_argument("--go-on", action="store_true", help="start from the weights that d4r ships")
    arguments = loop.start(parser)
    design, _, loss_shares = RECIPES[arguments.recipe]
    made, side, network = make_pages(arguments), arguments.side, Upscaler(design)
    if arguments.go_on:
        network.take_weights({each.scale: each for each in map(d4r.load, design.names.values())})
    network.to(loop.DEVICE, memory_format=torch.channels_last)
    optimiser = loop.Optimiser(network, network.matrices(), (0.0016, 0.0008), decay=0.02)
    limits = (arguments.pages, *[pages.SIDE - side + 1] * 2, 2, 2)
    order = torch.stack([torch.randint(each, (arguments.steps + 1, arguments.batch)) for each in limits], 2)
    order[..., 3:] *= order[..., :1] < round(arguments.pages * TAUGHT_SHARE)  # Text is not mirrored.
    order = order.to(loop.DEVICE)
    picks, judge, split = order[0].clone(), loop.compiled(judge_all), round(SHARES[2] * arguments.batch)
    reductions = {scale: reduction(scale, side) for scale in design.names if scale in DERIVED}
    gain = 16384  # It keeps small gradients within f16's range. Neither optimiser depends on their scale.

    def step() -> Tensor:
        parts = zip(made.values(), (picks[:split], picks[split:]), strict=True)
        samples = [cut(stack, part, side) for stacks, part in parts for stack in stacks]
        loss, psnr = judge(network, loss_shares, reductions, *samples)
        optimiser.step(loss * gain, 0.2 * gain)
        return psnr

    if loop.train(arguments, optimiser, lambda number: picks.copy_(order[number]), step):
        for model in map(network.as_model, design.names):
            package.write(model, arguments.package.with_stem(model.name))


if __name__ == "__main__":
    main()
