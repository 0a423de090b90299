"""Trains the built-in temporal upscaler on generated scenes, and packages it.

    python training/train_temporal.py PHOTOS temporal.d4r

Hundreds of films run side by side, each with its own history. A step takes some of them a few frames
further, and gradients go back only through those.
"""

from dataclasses import replace
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import d4r
import drawings
import films
import loop
import scenes
import twin_frame
from d4r.formats import package
from d4r.networks.temporal import preset_of
from films import OUTPUT, RENDER
from twin_frame import Frame, State
from twin_network import Network

CANVAS = 3 * OUTPUT // 2
FRAMES = 4
"""In a step."""
TEXTURES_A_BATCH = 32
CALM_WHEN_STILL, CALM_WHEN_MOVING = 0.6, 0.2
"""The weights of flicker in the loss. A step sees all the flicker of a new sample, but only a few frames of
its use, so larger ones risk a history that stops taking samples."""


def textures_of(folder: Path, seed: int, number: int) -> np.ndarray:
    return scenes.make_textures(
        np.random.default_rng([seed, number]), TEXTURES_A_BATCH, drawings.read_photos(folder)
    )


def _tones(colour: Tensor, is_hdr: Tensor) -> Tensor:
    """As a display would show it, and with more weight on the highlights."""
    curves = films.displayed(colour), colour / (1 + 0.5 * colour)
    return torch.cat([torch.where(is_hdr, each, colour) for each in curves])


@loop.compiled
def judged(
    result: Tensor, truth: Tensor, last_error: Tensor, motion: Tensor, film: dict[str, Tensor]
) -> tuple[Tensor, ...]:
    """The loss, the PSNR and the errors. Flicker is how the error changes at a point of the scene."""
    centre, end, is_hdr = (
        twin_frame.centres(result),
        film["output"].clamp(max=OUTPUT + 2) - 2,
        film["is_hdr"] > 0,
    )
    counts, before = (centre[0] < end) & (centre[1] < end), centre + motion
    error = (_tones(result, is_hdr) - _tones(truth, is_hdr)) * counts
    was_seen = (before > 0) & (before < end)
    change = (error - twin_frame.linear(last_error, before)) * (counts & was_seen[0] & was_seen[1])
    squares, flicker = (each.square().mean((0, 2, 3)) for each in (error, change))
    is_still = motion.abs().mean((0, 2, 3)) < 0.1
    calm = torch.where(is_still, CALM_WHEN_STILL, CALM_WHEN_MOVING) * (1 - film["cut"].flatten())
    loss = (squares + 1e-6).sqrt().mean() + 0.7 * error.abs().mean() + (calm * (flicker + 1e-7).sqrt()).mean()
    return loss, -10 * (squares.detach() + 1e-6).log10().mean(), error


class Lessons:
    """Batches of films that take turns, and what the network remembers of each."""

    def __init__(self, textures: np.ndarray, dither: np.ndarray, batch: int, groups: int, seed: int) -> None:
        pages = np.tile(dither // 512, (1, RENDER // 16, RENDER // 16))
        self._textures, self._samples, self._pages = (
            torch.from_numpy(each).float().to(loop.DEVICE) for each in (textures, films.pattern(), pages)
        )
        count = textures.shape[1] // scenes.TEXTURE_SIDE**2
        self._seed, self._groups = seed, [films.Films(batch, count) for _ in range(groups)]
        blank = twin_frame.blank_state(batch, (RENDER, RENDER), (CANVAS, CANVAS))
        error = blank.history.new_zeros(6, batch, OUTPUT, OUTPUT)
        self._kept = [torch.stack([each] * groups) for each in (*blank, error)]
        self._group, self._page = (torch.zeros(n, dtype=torch.long, device=loop.DEVICE) for n in (1, FRAMES))
        self._plans: list[films.Plan] = []

    def prepare(self, number: int) -> None:
        turn, group = divmod(number, len(self._groups))
        plans = self._groups[group].advance(np.random.default_rng([self._seed, 2, number]), FRAMES)
        self._plans = list(map(films.send, plans, self._plans or map(films.tensors_for, plans)))
        loop.upload(self._group, np.array([group]))
        loop.upload(self._page, (np.arange(FRAMES) + turn * FRAMES) % 8)

    def step(self, network: Network, optimiser: loop.Optimiser) -> Tensor:
        *state, error = (each[self._group][0] for each in self._kept)
        state, weights, losses, scores = State(*state), network.weights(), [], []
        for each in (state.history, state.feature, error):
            each.requires_grad_()  # As at the later frames, which then share their compiled code.
        for at, plan in enumerate(self._plans):
            shot, film = films.shoot(plan, self._textures, self._samples), plan.film
            is_hdr = film["is_hdr"] > 0
            frame = Frame(
                color=shot.color,
                motion=shot.motion,
                depth=shot.depth,
                jitter=film["jitter"],
                exposure=torch.where(is_hdr, twin_frame.exposure_of(shot.color) * film["exposure"], 1),
                reset=film["reset"] > 0,
                noise=self._pages[self._page[at : at + 1]],
                large=torch.stack([1.5 * film["output"]] * 2),
                height=film["height"],
                is_hdr=is_hdr,
                fine_motion=shot.fine_motion,
                has_fine_motion=film["has_fine_motion"] > 0,
            )
            result, state = twin_frame.run(weights, frame, state, at % 2)
            loss, score, error = judged(result, shot.truth * frame.exposure, error, shot.fine_motion, film)
            losses.append(loss)
            scores.append(score)
        optimiser.step(sum(losses), 1.0)
        for store, each in zip(self._kept, (*state, error), strict=True):
            # A value that is not finite would otherwise stay in a film's history for ever.
            store.index_copy_(0, self._group, each.detach().nan_to_num(1, 1, 1)[None])
        return sum(scores) / FRAMES


def main() -> None:
    parser = loop.parser(__doc__, steps=4600, batch=32)
    parser.add_argument("--groups", type=int, default=8, help="the batches of films that take turns")
    parser.add_argument("--textures", type=int, default=512)
    arguments = loop.start(parser)
    if arguments.batch < 2:
        parser.error("--batch must be at least 2")
    numbers = range(-(-arguments.textures // TEXTURES_A_BATCH))
    with Pool() as pool:
        textures = np.hstack(pool.map(partial(textures_of, arguments.photos, arguments.seed), numbers))
    ramps = np.tile(np.arange(256, dtype=np.float32) * 256, (8, 1))
    dither = np.random.default_rng(arguments.seed).permuted(ramps, axis=1).reshape(8, 16, 16)
    network = Network()
    if arguments.go_on:
        network.take_weights(preset_of(d4r.load("temporal")))
    network.to(loop.DEVICE)
    optimiser = loop.Optimiser(network, network.matrices(), (0.006, 0.002), decay=0.02)
    lessons = Lessons(textures, dither, arguments.batch, arguments.groups, arguments.seed)
    loop.train(arguments, optimiser, lessons.prepare, partial(lessons.step, network, optimiser))
    model = network.as_preset(dither).model("temporal")
    package.write(replace(model, licence="CC-BY-4.0"), arguments.package)


if __name__ == "__main__":
    main()
