"""Trains the built-in picture upscaler at all its scales, and packages each.

python training/train_picture.py PHOTOS picture.d4r --teachers X2_MODEL X4_MODEL
"""

import argparse
from functools import partial
from multiprocessing import Pool

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import d4r
import loop
import pages
from d4r.formats import package
from picture_network import NAMES, Upscaler

SHARES = {2: 5 / 8, 4: 3 / 8}
"""Of a batch. ×3 learns from the samples of ×4."""
TAUGHT_SHARE = 0.72


def make_pages(arguments: argparse.Namespace) -> dict[int, tuple[Tensor, Tensor]]:
    """Return the small and the large pages for each scale, on the device, in 8 bits."""
    count, taught, made = arguments.pages, round(arguments.pages * TAUGHT_SHARE), {}
    random = np.random.default_rng(arguments.seed)
    with Pool(initializer=pages.read_sources, initargs=[arguments.photos]) as pool:
        untaught = pool.map(partial(pages.for_a_teacher, arguments.seed), range(taught), 8)
        for scale, teacher in zip(SHARES, arguments.teachers, strict=True):
            pairs = pool.imap(partial(pages.with_original, arguments.seed, scale), range(count - taught), 2)
            smalls, larges = made[scale] = tuple(
                torch.empty(count, side, side, 3, dtype=torch.uint8, device=loop.DEVICE)
                for side in (pages.SIDE, scale * pages.SIDE)
            )
            with d4r.Engine(d4r.load(teacher)) as engine:
                for at in range(count):
                    small, large = (untaught[at], engine.run(untaught[at])) if at < taught else next(pairs)
                    pair = pages.as_saved(random, small), large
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


def judge_all(network: Upscaler, to_thirds: Tensor, *samples: Tensor) -> tuple[Tensor, Tensor]:
    small_2, large_2, small_4, large_4 = (each.permute(0, 3, 1, 2) / 255 for each in samples)
    results, large_3 = network(small_2, small_4), (to_thirds @ large_4 @ to_thirds.T).clamp(0, 1)
    (loss_2, psnr), (loss_3, _), (loss_4, _) = map(judged, results.values(), (large_2, large_3, large_4))
    return 0.6 * loss_2 + 0.1 * loss_3 + 0.3 * loss_4, psnr


def main() -> None:
    parser = loop.parser(__doc__, steps=105_000, batch=32)
    parser.add_argument("--teachers", nargs=2, required=True, metavar=("X2_MODEL", "X4_MODEL"))
    parser.add_argument("--pages", type=int, default=2000, help="how many; each takes 10 MB on the device")
    parser.add_argument("--side", type=int, default=96, help="of a sample, in small pixels")
    parser.add_argument("--go-on", action="store_true", help="start from the weights that d4r ships")
    arguments = loop.start(parser)
    made, side, network = make_pages(arguments), arguments.side, Upscaler()
    if arguments.go_on:
        network.take_weights({each.scale: each for each in map(d4r.load, NAMES.values())})
    network.to(loop.DEVICE, memory_format=torch.channels_last)
    optimiser = loop.Optimiser(network, network.matrices(), (0.0016, 0.0008), decay=0.02)
    limits = (arguments.pages, *[pages.SIDE - side + 1] * 2, 2, 2)
    order = torch.stack([torch.randint(each, (arguments.steps + 1, arguments.batch)) for each in limits], 2)
    order[..., 3:] *= order[..., :1] < round(arguments.pages * TAUGHT_SHARE)  # Text is not mirrored.
    order = order.to(loop.DEVICE)
    picks, judge, split = order[0].clone(), loop.compiled(judge_all), round(SHARES[2] * arguments.batch)
    reduction = Image.fromarray(np.eye(4 * side, dtype=np.float32)).resize(
        (4 * side, 3 * side), Image.Resampling.LANCZOS
    )
    to_thirds = torch.tensor(np.asarray(reduction), device=loop.DEVICE)
    gain = 16384  # It keeps small gradients within f16's range. Neither optimiser depends on their scale.

    def step() -> Tensor:
        samples = [cut(each, picks[:split], side) for each in made[2]] + [
            cut(each, picks[split:], side) for each in made[4]
        ]
        loss, psnr = judge(network, to_thirds, *samples)
        optimiser.step(loss * gain, 0.2 * gain)
        return psnr

    if loop.train(arguments, optimiser, lambda number: picks.copy_(order[number]), step):
        for model in map(network.as_model, NAMES):
            package.write(model, arguments.package.with_stem(model.name))


if __name__ == "__main__":
    main()
