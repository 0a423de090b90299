"""What the temporal network learns from: films that run side by side, and their frames on the device.

Most show the 3D scenes of worlds.py, and the rest the layers of scenes.py. Images are [channel][film][y][x].
A frame's truth is a square of OUTPUT pixels, which a film with a small ratio does not fill.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

import loop
import scenes
import tracer
import worlds

RENDER, OUTPUT, SAMPLES = 64, 128, 16
LAYERED_SHARE = 0.25
CUT_CHANCE, RESET_SHARE = 0.11, 0.4
"""At each step; and of the cuts, those that the renderer announces."""
RATIOS = {2: 0.45, 1: 0.1}
"""The shares of these. The other films take any ratio from 1 to 3."""
HDR_SHARE, FINE_MOTION_SHARE = 0.75, 0.2
NOISY_SHARE, FILTERED_SHARE = 0.4, 0.1
"""Films with a path tracer's noise; and those whose samples spread over the render's pixel."""
LASTING = ("output", "height", "is_hdr")
"""These change only at a reset."""
_FIREFLY = 40
"""Such a path brings so many times the scattered light of others."""
Arrays = dict[str, np.ndarray]


class Plan(NamedTuple):
    """One frame of each film, as arrays on the host or as tensors."""

    film: dict
    """Each is [film][1][1], but the jitter has its x and y in front."""
    layers: dict
    """The table and the time of the first films."""
    stage: dict
    """Of the others."""


class Shot(NamedTuple):
    color: Tensor
    motion: Tensor
    depth: Tensor
    truth: Tensor
    fine_motion: Tensor
    """At the truth's size and in its pixels."""


def _cut(is_cut: np.ndarray, fresh: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(is_cut.reshape(-1, *[1] * (fresh.ndim - 1)), fresh, old)


class Films:
    """Where each film of a batch stands. There are two or more, so that both kinds of scene occur."""

    def __init__(self, batch: int, textures: int) -> None:
        self._batch, self._layered, self._textures = batch, max(1, round(LAYERED_SHARE * batch)), textures
        self._film: Arrays = {}
        self._layers: Arrays = {}
        self._world: Arrays = {}

    def _fresh(self, random: Generator) -> Arrays:
        batch = self._batch

        def spread(low: float, high: float) -> np.ndarray:
            return np.exp(random.uniform(np.log(low), np.log(high), batch))

        def chance(share: float) -> np.ndarray:
            return random.random(batch) < share

        ratio = random.choice([*RATIOS, 0], batch, p=[*RATIOS.values(), 1 - sum(RATIOS.values())])
        paths = np.where(chance(NOISY_SHARE), spread(1, 200).round(), np.inf)
        return {
            "time": np.zeros(batch),
            "output": 2 * np.round(np.where(ratio, ratio, spread(1, 3)) * RENDER / 2),
            "phases": random.choice([8, 16, 32, 64, 1000, 1], batch, p=[0.15, 0.22, 0.33, 0.15, 0.13, 0.02]),
            "phase": random.integers(0, 64, batch),
            "signs": random.choice([-1, 1], (batch, 2)),
            "height": spread(64, 1080),
            "exposure": np.exp(random.normal(0, 0.45, batch)),
            "is_hdr": chance(HDR_SHARE),
            "has_fine_motion": chance(FINE_MOTION_SHARE),
            "footprint": chance(FILTERED_SHARE) * random.uniform(0.4, 1.3, batch).clip(0, 1),
            # More paths than are traced have the same kind of noise, but weaker.
            "paths": np.minimum(paths, SAMPLES),
            "noise": np.sqrt(np.minimum(paths, SAMPLES) / paths),
            "sun_chance": np.where(chance(0.4), 1, random.uniform(0.3, 0.95, batch)),
            "scatter": random.uniform(0.4, 1.3, batch),
            "speckle": random.uniform(0, 0.5, batch),
            "fireflies": chance(0.3) * spread(1e-4, 4e-3),
        }

    def advance(self, random: Generator, frames: int) -> list[Plan]:
        """Cut some films to new scenes, and plan the next frames of all."""
        first, is_new = self._layered, not self._film
        is_cut = (random.random(self._batch) < CUT_CHANCE) | is_new
        resets = is_cut & ((random.random(self._batch) < RESET_SHARE) | is_new)
        table = scenes.draw_scenes(random, first, self._textures, 1.5 * OUTPUT).swapaxes(0, 1)
        for now, fresh, part in (
            (self._film, self._fresh(random), slice(None)),
            (self._layers, {"table": table}, slice(first)),
            (self._world, worlds.draw(random, self._batch - first, self._textures), slice(first, None)),
        ):
            for name, values in fresh.items():
                now[name] = _cut((resets if name in LASTING else is_cut)[part], values, now.get(name, values))
        plans = [self._plan(resets & (at == 0), is_cut & (at == 0), at) for at in range(frames)]
        self._film["time"] = self._film["time"] + frames
        return plans

    def _plan(self, resets: np.ndarray, is_cut: np.ndarray, later: int) -> Plan:
        film, first = dict(self._film), self._layered
        time, phase, phases, signs = (film.pop(name) for name in ("time", "phase", "phases", "signs"))
        time = time + later
        numbers = (time.astype(int) + phase) % phases + 1
        jitter = np.stack([scenes.halton(numbers, base) - 0.5 for base in (2, 3)]) * signs.T * (phases > 1)
        film |= {"jitter": jitter, "reset": resets, "cut": is_cut}
        return Plan(
            {name: each[..., None, None] for name, each in film.items()},
            {"table": self._layers["table"].swapaxes(0, 1), "time": time[:first, None, None, None]},
            worlds.stage(self._world, time[first:]),
        )


def pattern() -> np.ndarray:
    """[5][sample]: a sample's place within its pixel, and its luck, which lies on a spiral round a ball."""
    height = (np.arange(SAMPLES) * 7 % SAMPLES + 0.5) / SAMPLES * 2 - 1
    angle, radius = height * SAMPLES * 1.2, np.sqrt(1 - height**2)
    return np.float32([*scenes.subsamples(SAMPLES), radius * np.cos(angle), height, radius * np.sin(angle)])


def displayed(light: Tensor) -> Tensor:
    return (light / (1 + light) + 0.004) ** (1 / 2.2)


@loop.compiled
def _rays(film: dict[str, Tensor], samples: Tensor, dice: Tensor) -> tuple[Tensor, ...]:
    """The x, y and luck of the rays for light, and the x and y of those for motion. The render's come first.

    A noisy film's paths each pick one of the truth's samples by `dice`, so their mean is the truth's.
    """
    count, ratio = len(dice), film["output"] / RENDER
    coarse, fine = (torch.arange(side, device=dice.device) + 0.5 for side in (RENDER, OUTPUT))
    in_order = torch.arange(SAMPLES, device=dice.device).view(-1, 1, 1)
    picks = torch.where(film["noise"][:, None] > 0.8, (dice * SAMPLES).long() % SAMPLES, in_order)

    def joined(render: Tensor, truth: Tensor, each: int) -> Tensor:
        parts = render.expand(count, each, RENDER, RENDER), truth.expand(count, each, OUTPUT, OUTPUT)
        return torch.cat([part.flatten(1) for part in parts], 1)

    places, middles = [], []
    for axis, shape in enumerate(((1, -1), (-1, 1))):
        render = ((coarse.view(shape) - film["jitter"][axis]) * ratio - OUTPUT / 2)[:, None]
        truth, spread = fine.view(shape) - OUTPUT / 2, (film["footprint"] * ratio)[:, None]
        offsets = samples[axis]
        places.append(joined(render + spread * offsets[picks], truth + offsets.view(-1, 1, 1), SAMPLES))
        middles.append(joined(render, truth, 1))
    luck = [joined(each[picks], each.view(-1, 1, 1), SAMPLES) for each in samples[2:]]
    return *places, torch.stack(luck), *middles


@loop.compiled
def _layered_light(layers: dict[str, Tensor], textures: Tensor, x: Tensor, y: Tensor) -> Tensor:
    place = x[:, None, None], y[:, None, None]
    return torch.stack(scenes.colour_at(torch, layers["table"], textures, layers["time"], *place)).flatten(2)


@loop.compiled
def _layered_guides(layers: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    place = x[:, None, None], y[:, None, None]
    return torch.stack(scenes.guides_at(torch, layers["table"], layers["time"], *place)).flatten(2)


def _apart(values: Tensor, each: int) -> tuple[Tensor, Tensor]:
    """The rays' axis becomes [sample][y][x], for the render and for the truth."""
    render, truth = values.split([each * RENDER**2, each * OUTPUT**2], -1)
    return render.unflatten(-1, (each, RENDER, RENDER)), truth.unflatten(-1, (each, OUTPUT, OUTPUT))


@loop.compiled
def _develop(
    film: dict[str, Tensor], layered: Tensor, traced: Tensor, even: Tensor, normal: Tensor
) -> tuple[Tensor, Tensor]:
    """The colour and the truth. `even` and `normal` are random numbers for the render's paths.

    A path finds the sun only by chance, and its scattered light varies widely. Each factor's mean is 1.
    """
    p = {name: each[:, None] for name, each in film.items()}
    direct, scattered, emitted = (
        _apart(torch.cat([share * layered, part], 1), SAMPLES)
        for share, part in zip((0.6, 0.4, 0), traced, strict=True)
    )
    finds_sun = (even[0] < p["sun_chance"]) / p["sun_chance"]
    varies = torch.exp(
        p["scatter"] * normal[3] + p["speckle"] * normal[:3] - (p["scatter"] ** 2 + p["speckle"] ** 2) / 2
    )
    varies = varies * (1 - _FIREFLY * p["fireflies"]) + _FIREFLY * (even[1] < p["fireflies"])
    paths = emitted[0] + sum(
        part[0] * (1 + p["noise"] * (factor - 1))
        for part, factor in ((direct, finds_sun), (scattered, varies))
    )
    counts = torch.arange(SAMPLES, device=even.device).view(-1, 1, 1) < p["paths"]
    colour, truth = (paths * counts).sum(2) / film["paths"], direct[1] + scattered[1] + emitted[1]
    # A renderer that works in LDR maps each sample's tones before it is filtered.
    return (
        torch.where(film["is_hdr"] > 0, colour, displayed(colour * film["exposure"])),
        torch.where(p["is_hdr"] > 0, truth, displayed(truth * p["exposure"])).mean(2),
    )


def shoot(plan: Plan, textures: Tensor, samples: Tensor) -> Shot:
    """`samples` is the `pattern`, on the device."""
    first, shape = len(plan.layers["time"]), (len(plan.film["output"]), SAMPLES, RENDER, RENDER)
    x, y, luck, *middles = _rays(plan.film, samples, torch.rand(shape, device=samples.device))
    colour, truth = _develop(
        plan.film,
        _layered_light(plan.layers, textures, x[:first], y[:first]),
        tracer.light_at(plan.stage, textures, x[first:], y[first:], luck[:, first:]),
        torch.rand(2, *shape, device=samples.device),
        torch.randn(4, *shape, device=samples.device),
    )
    guides = (
        _layered_guides(plan.layers, *(each[:first] for each in middles)),
        tracer.guides_at(plan.stage, *(each[first:] for each in middles)),
    )
    coarse, fine = (each[:, :, 0] for each in _apart(torch.cat(guides, 1), 1))
    motion = coarse[:2] * (RENDER / plan.film["output"])
    return Shot(colour, motion, coarse[2:].contiguous(), truth, fine[:2].contiguous())


def tensors_for(plan: Plan) -> Plan:
    """They are empty until `send` fills them."""
    return Plan(
        *({name: torch.empty(each.shape, device=loop.DEVICE) for name, each in part.items()} for part in plan)
    )


def send(plan: Plan, tensors: Plan) -> Plan:
    for part, targets in zip(plan, tensors, strict=True):
        for name, each in part.items():
            loop.upload(targets[name], each)
    return tensors
