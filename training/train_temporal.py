"""Trains the built-in temporal upscaler on generated scenes, and packages it.

    python training/train_temporal.py PHOTOS temporal.d4r

Hundreds of films run side by side, each with its own history. A step takes some of them a few frames
further, and gradients go back only through those.
"""

from dataclasses import replace
from functools import partial
from multiprocessing import Pool

import numpy as np
import torch
from torch import Tensor

import drawings
import loop
import scenes
import twin_frame
from d4r.formats import package
from twin_frame import Frame, State
from twin_network import Network

RENDER, OUTPUT, CANVAS = 64, 128, 192
FRAMES, GROUPS = 4, 8
"""In a step; and the batches of films that take turns."""
TRUTH_SAMPLES = 16
TEXTURE_BATCHES, TEXTURES_A_BATCH = 64, 8
CUT_CHANCE, RESET_SHARE = 0.11, 0.4
"""At each step; and of the cuts, those that the renderer announces."""
RATIOS = {2: 0.38, 1: 0.1}
"""The shares of these. The other films take any ratio from 1 to 3."""
HDR_SHARE, FINE_MOTION_SHARE = 0.7, 0.25
LASTING = ("output", "height", "is_hdr")
"""These change only at a reset."""


def textures_of(folder, seed: int, number: int) -> np.ndarray:
    return scenes.make_textures(
        np.random.default_rng([seed, number]), TEXTURES_A_BATCH, drawings.read_photos(folder)
    )


class Films:
    """Where each film of a batch stands."""

    def __init__(self, batch: int, textures: int) -> None:
        self._batch, self._textures, self._now = batch, textures, {}

    def _fresh(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        batch = self._batch
        ratio = random.choice([*RATIOS, 0], batch, p=[*RATIOS.values(), 1 - sum(RATIOS.values())])
        ratio = np.where(ratio, ratio, 3 ** random.random(batch))
        return {
            "table": scenes.draw_scenes(random, batch, self._textures, 1.5 * OUTPUT),
            "time": np.zeros(batch),
            "output": 2 * np.round(ratio * RENDER / 2),
            "phases": random.choice([8, 16, 32, 64, 1000, 1], batch, p=[0.15, 0.22, 0.33, 0.15, 0.13, 0.02]),
            "phase": random.integers(0, 64, batch),
            "signs": random.choice([-1, 1], (2, batch)),
            "height": np.exp(random.uniform(np.log(64), np.log(1080), batch)),
            "exposure": np.exp(random.normal(0, 0.45, batch)),
            "is_hdr": random.random(batch) < HDR_SHARE,
            "has_fine_motion": random.random(batch) < FINE_MOTION_SHARE,
            "grain": (random.random(batch) < 0.08) * random.uniform(0, 0.15, batch),
        }

    def advance(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        fresh, is_new = self._fresh(random), not self._now
        is_cut = (random.random(self._batch) < CUT_CHANCE) | is_new
        resets = is_cut & ((random.random(self._batch) < RESET_SHARE) | is_new)
        for name, values in fresh.items():
            changes = is_cut[:, None] if name == "table" else resets if name in LASTING else is_cut
            self._now[name] = np.where(changes, values, self._now.get(name, values))
        now = dict(self._now)
        self._now["time"] = now["time"] + FRAMES
        times = now["time"] + np.arange(FRAMES)[:, None]
        numbers = (times.astype(int) + now["phase"]) % now["phases"] + 1
        jitter = (
            np.stack([scenes.halton(numbers, base) - 0.5 for base in (2, 3)], 1)
            * now["signs"]
            * (now["phases"] > 1)
        )
        return now | {
            "time": times,
            "jitter": jitter,
            "reset": resets * (np.arange(FRAMES) == 0)[:, None],
            "cut": is_cut,
        }


@loop.compiled
def shoot(table: Tensor, textures: Tensor, time: Tensor, jitter: Tensor, output: Tensor) -> Tensor:
    """Colour, motion and depth."""
    pixels, ratio = torch.arange(RENDER, device=table.device) + 0.5, output / RENDER
    x, y = (
        (each - shift) * ratio - OUTPUT / 2
        for each, shift in zip((pixels, pixels[:, None]), jitter, strict=True)
    )
    *motion, depth = scenes.guides_at(torch, table, time, x, y)
    return torch.stack(
        [*scenes.colour_at(torch, table, textures, time, x, y), motion[0] / ratio, motion[1] / ratio, depth]
    )[:, :, 0]


def _displayed(light: Tensor) -> Tensor:
    return (light / (1 + light) + 0.004) ** (1 / 2.2)


def _given(light: Tensor, bias: Tensor, is_hdr: Tensor) -> Tensor:
    """A renderer that works in LDR maps each sample's tones before it is filtered."""
    return torch.where(is_hdr, light, _displayed(light * bias))


@loop.compiled
def supersample(
    table: Tensor, textures: Tensor, time: Tensor, offsets: Tensor, bias: Tensor, is_hdr: Tensor
) -> tuple[Tensor, Tensor]:
    """The truth, and the motion at its size."""
    pixels = torch.arange(OUTPUT, device=table.device) + 0.5 - OUTPUT / 2
    light = scenes.colour_at(torch, table, textures, time, pixels + offsets[0], pixels[:, None] + offsets[1])
    *motion, _ = scenes.guides_at(torch, table, time, pixels, pixels[:, None])
    return _given(torch.stack(light), bias[:, None], is_hdr[:, None]).mean(2), torch.stack(motion)[:, :, 0]


def _tones(colour: Tensor, is_hdr: Tensor) -> Tensor:
    """As a display would show it, and with more weight on the highlights."""
    return torch.cat(
        [torch.where(is_hdr, each, colour) for each in (_displayed(colour), colour / (1 + 0.5 * colour))]
    )


@loop.compiled
def judged(
    result: Tensor, truth: Tensor, last_error: Tensor, output: Tensor, calm: Tensor, is_hdr: Tensor
) -> tuple[Tensor, ...]:
    """The loss, the PSNR and the errors. `calm` is the weight of flicker."""
    pixels = torch.arange(OUTPUT, device=result.device)
    counts = (pixels < output - 2) & (pixels[:, None] < output - 2)
    error = (_tones(result, is_hdr) - _tones(truth, is_hdr)) * counts
    squares, flicker = (each.square().mean((0, 2, 3)) for each in (error, error - last_error))
    loss = (squares + 1e-6).sqrt().mean() + 0.7 * error.abs().mean() + (calm * (flicker + 1e-7).sqrt()).mean()
    return loss, -10 * (squares.detach() + 1e-6).log10().mean(), error


def main() -> None:
    arguments = loop.start(loop.parser(__doc__, steps=4600, batch=32))
    with Pool() as pool:
        made = pool.map(
            partial(textures_of, arguments.photos, arguments.seed),
            range(min(TEXTURE_BATCHES, arguments.steps)),
        )
    textures = torch.from_numpy(np.hstack(made)).to(loop.DEVICE)
    offsets = torch.from_numpy(scenes.subsamples(TRUTH_SAMPLES)).to(loop.DEVICE).view(2, -1, 1, 1)
    dither = (
        np.random.default_rng(arguments.seed)
        .permuted(np.tile(np.arange(256), (8, 1)), axis=1)
        .reshape(8, 16, 16)
        * 256
    )
    pages = torch.from_numpy(np.tile(dither >> 9, (1, RENDER // 16, RENDER // 16))).float().to(loop.DEVICE)
    network = Network().to(loop.DEVICE)
    optimiser = loop.Optimiser(network, network.matrices(), (0.006, 0.002), decay=0.02)
    groups = [Films(arguments.batch, len(made) * TEXTURES_A_BATCH) for _ in range(GROUPS)]
    blank = twin_frame.blank_state(arguments.batch, (RENDER, RENDER), (CANVAS, CANVAS))
    kept = [
        torch.stack([each] * GROUPS)
        for each in (*blank, blank.history.new_zeros(6, arguments.batch, OUTPUT, OUTPUT))
    ]
    given: dict[str, Tensor] = {}

    def prepare(number: int) -> None:
        films = groups[number % GROUPS].advance(np.random.default_rng([arguments.seed, 2, number]))
        where = {
            "group": np.array([number % GROUPS]),
            "page": (np.arange(FRAMES) + number // GROUPS * FRAMES) % 8,
        }
        for name, values in (films | where).items():
            tensor = torch.from_numpy(values.astype(np.int64 if name in where else np.float32))
            given.setdefault(name, tensor.to(loop.DEVICE)).copy_(tensor, non_blocking=True)

    def step() -> Tensor:
        *state, error = (each[given["group"]][0] for each in kept)
        state, table, weights = State(*state), given["table"], network.weights()
        for each in (state.history, state.feature, error):
            each.requires_grad_()  # As at the later frames, which then share their compiled code.
        output, height, bias, grain = (
            given[name].view(-1, 1, 1) for name in ("output", "height", "exposure", "grain")
        )
        is_hdr, has_fine_motion = (given[name].view(-1, 1, 1) > 0 for name in ("is_hdr", "has_fine_motion"))
        losses, scores = [], []
        for at in range(FRAMES):
            time, jitter = (
                given["time"][at].view(-1, 1, 1, 1).clone(),
                given["jitter"][at].view(2, -1, 1, 1).clone(),
            )
            color, motion, depth = (
                each.clone()
                for each in shoot(table, textures, time, jitter[:, :, None], output[:, None]).split([3, 2, 1])
            )
            color = _given(color * (1 + grain * torch.randn_like(depth)).clamp(min=0), bias, is_hdr)
            exposure = torch.where(is_hdr, twin_frame.exposure_of(color) * bias, 1)
            truth, fine_motion = supersample(table, textures, time, offsets, bias, is_hdr)
            reset, noise = given["reset"][at].view(-1, 1, 1) > 0, pages[given["page"][at : at + 1]]
            sizes, kinds = (torch.stack([1.5 * output] * 2), height), (is_hdr, fine_motion, has_fine_motion)
            frame = Frame(color, motion, depth, jitter, exposure, reset, noise, *sizes, *kinds)
            result, state = twin_frame.run(weights, frame, state, at % 2)
            is_still = motion.abs().mean((0, 2, 3)) < 0.05
            calm = torch.where(is_still, 0.6, 0.1) * (1 - given["cut"] * (at == 0))
            loss, score, error = judged(result, truth * exposure, error, output, calm, is_hdr)
            losses.append(loss)
            scores.append(score)
        optimiser.step(sum(losses), 1.0)
        for store, each in zip(kept, (*state, error), strict=True):
            store.index_copy_(0, given["group"], each.detach()[None])
        return sum(scores) / FRAMES

    if loop.train(arguments, optimiser, prepare, step):
        model = network.as_preset(dither.astype(np.float32)).model("temporal")
        package.write(replace(model, licence="CC-BY-4.0"), arguments.package)


if __name__ == "__main__":
    main()
