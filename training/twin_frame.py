"""Preset M's whole recurrent frame in PyTorch. docs/temporal-network.md gives the maths.

Images are [channel][batch][y][x], and pairs [x or y][batch][1][1]. Each member of a batch has its own
ratio, range and size of motion. They share one canvas for the reconstruction, which a small one does not fill
and a large one overruns.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch._inductor import config

import loop
import twin_network
from d4r.networks.temporal import M_CONSTANTS
from twin_network import GATES, MIX, SHAPE, fp8, octave, straight_through

config.unroll_reductions_threshold = 17  # Sums over taps then fuse with what gathers them.

_HDR_RANGE = 2.45
_DOWNSAMPLE = torch.tensor([0xA94B, 0x2D96, 0x38F6, 0x35F4, 0xA8E7]).to(torch.int16).view(torch.half).tolist()


class Frame(NamedTuple):
    color: Tensor
    motion: Tensor
    depth: Tensor
    jitter: Tensor
    exposure: Tensor
    reset: Tensor
    noise: Tensor
    """The dither's top seven bits, for each pixel."""
    large: Tensor
    """The reconstruction's size."""
    height: Tensor
    """Of the whole render that this stands for a part of."""
    is_hdr: Tensor
    """Where it is not, the exposure must be 1."""
    fine_motion: Tensor
    """At the output's size and in its pixels."""
    has_fine_motion: Tensor


class State(NamedTuple):
    history: Tensor
    half: Tensor
    near: Tensor
    feature: Tensor
    exposure: Tensor
    jitter: Tensor


def blank_state(batch: int, render: tuple[int, int], canvas: tuple[int, int]) -> State:
    sizes = (
        (3, *canvas),
        (3, canvas[0] // 2, canvas[1] // 2),
        (2, *render),
        (4, *render),
        (1, 1, 1),
        (2, 1, 1),
    )
    return State(
        *(torch.ones(channels, batch, height, width, device=loop.DEVICE) for channels, width, height in sizes)
    )


def exposure_of(color: Tensor) -> Tensor:
    return (
        0.23547 / ((color[0] + 2 * color[1] + color[2]) / 4).mean((1, 2), keepdim=True).clamp(min=0.005)[None]
    )


def _compress(colour: Tensor, is_hdr: Tensor) -> Tensor:
    return torch.where(is_hdr, 0.36 * torch.log10((1 + 100 * colour).clamp(min=1e-4)), colour)


def _expand(colour: Tensor, is_hdr: Tensor) -> Tensor:
    return torch.where(is_hdr, (torch.exp(colour.clamp(1e-4, 3) * (math.log(10) / 0.36)) - 1) / 100, colour)


def _range(is_hdr: Tensor) -> Tensor:
    return torch.where(is_hdr, _HDR_RANGE, 1)


def _coded(values: Tensor, largest: float) -> Tensor:
    return straight_through(values, torch.round(values * largest) / largest)


def _size(image: Tensor) -> Tensor:
    return image.shape[2] + (image.shape[3] - image.shape[2]) * (1 - _steps(2, image))


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device, dtype=torch.float32).view(-1, 1, 1, 1)


def centres(image: Tensor) -> Tensor:
    y, x = (torch.arange(length, device=image.device) + 0.5 for length in image.shape[2:])
    return torch.stack(torch.broadcast_tensors(x[None, None], y[None, :, None]))


def _texels(image: Tensor, x: Tensor, y: Tensor, size: Tensor | None = None) -> Tensor:
    """Places may have a further axis in front, which follows the channels in the result."""
    _, batch, height, width = image.shape
    last = (_size(image) if size is None else torch.minimum(size, _size(image))) - 1
    x, y = (torch.minimum(each.clamp(min=0), end).int() for each, end in zip((x, y), last, strict=True))
    at = (torch.arange(batch, device=image.device, dtype=torch.int32).view(-1, 1, 1) * height + y) * width + x
    return image.flatten(1).index_select(1, at.flatten()).view(-1, *at.shape)


def linear(image: Tensor, place: Tensor, size: Tensor | None = None) -> Tensor:
    (left, top), (across, down), tap = (place - 0.5).floor(), (place - 0.5) % 1, _steps(4, image)
    i, k = tap % 2, tap // 2
    return (_texels(image, left + i, top + k, size) * (1 - (i - across).abs()) * (1 - (k - down).abs())).sum(
        1
    )


def _cubic(image: Tensor, place: Tensor, size: Tensor) -> Tensor:
    (left, top), part, tap = (place - 0.5).floor(), (place - 0.5) % 1, _steps(12, image)
    tap = tap + 1 + (tap > 1).float() + (tap > 9).float()  # Of 4×4, without the corners.
    i, k = tap % 4 - 1, tap // 4 - 1

    def keys(d: Tensor) -> Tensor:
        return torch.where(d < 1, 1 + d * d * (1.5 * d - 2.5), (d - 2) ** 2 * (1 - d) / 2)

    weights = keys((i - part[0]).abs()) * keys((k - part[1]).abs())
    return (_texels(image, left + i, top + k, size) * weights).sum(1) / weights.sum(0)


def _unless_fine(frame: Frame, place: Tensor, *motions: Tensor) -> list[Tensor]:
    """Motion at the output's size replaces them all. `place` is in the reconstruction."""
    fine = 1.5 * _texels(frame.fine_motion, *(place / 1.5), frame.large / 1.5)
    return [torch.where(frame.has_fine_motion, fine, each) for each in motions]


def _is_usable(place: Tensor, frame: Frame, state: State) -> Tensor:
    inside = (place >= 0) & (place <= torch.minimum(frame.large, _size(state.history)))
    return inside[0] & inside[1] & ~frame.reset


def _dithered(values: Tensor, noise: Tensor) -> Tensor:
    step = octave(values).clamp(min=2**-14) / 8
    return fp8(
        straight_through(
            values, values.sign() * torch.floor(values.abs() / step + (noise + 0.5) / 128) * step
        )
    )


@loop.compiled
def observe(frame: Frame, state: State) -> tuple[Tensor, ...]:
    """The 15 colours, the change, the three motions, and where the last feature lies and whether it does."""
    centre, ratio = centres(frame.color), frame.large / _size(frame.color)
    own = near = far = frame.motion * ratio
    lowest = highest = frame.depth
    tap = _steps(9, own)
    around = _texels(torch.cat([frame.depth, own]), centre[0] + tap % 3 - 1, centre[1] + tap // 3 - 1)
    for depth, motion in zip(around[0], around[1:].unbind(1), strict=True):
        near, far = torch.where(depth > highest, motion, near), torch.where(depth < lowest, motion, far)
        lowest, highest = torch.minimum(depth, lowest), torch.maximum(depth, highest)
    is_hdr, scene = frame.is_hdr, (centre - frame.jitter) * ratio
    near, own, far = _unless_fine(frame, scene, near, own, far)
    colours = [_compress(frame.exposure * frame.color, is_hdr)]
    for place in (scene + near, scene + own, scene + far, centre * ratio + own):
        half = linear(state.half, place * (frame.large // 2 / frame.large), frame.large // 2)
        history = _compress(_expand(_range(is_hdr) * half, is_hdr) * frame.exposure / state.exposure, is_hdr)
        colours.append(torch.where(_is_usable(place, frame, state), history, colours[0]))
    before = (scene + near) / ratio + state.jitter
    difference = torch.hypot(*((near - linear(state.near, before)) / ratio)) * ~frame.reset
    change = M_CONSTANTS.change_gain * torch.log1p(M_CONSTANTS.change_scale * 540 / frame.height * difference)
    seen = _dithered(torch.cat([*colours, change[None]]), frame.noise)
    return seen, torch.stack([near, own, far]), before, _is_usable(scene + near, frame, state)


@loop.compiled
def features(
    seen: Tensor, feature: Tensor, before: Tensor, is_usable: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The network's input, and the last feature, moved."""
    old = linear(feature, before) * is_usable
    return torch.cat([seen[:15], _dithered(old, noise), seen[15:]]).permute(1, 2, 3, 0).contiguous(), old


@loop.compiled
def heads(values: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    """The feature; and the mix, gates and shape as one image."""
    v = values.permute(3, 0, 1, 2)
    feature = _coded(torch.lerp(old, v[2:6].tanh(), v[6:10].sigmoid()), 127)
    gates, mix = torch.stack([v[at] for at in GATES]).sigmoid(), v[MIX[0] : MIX[-1] + 1].softmax(0)
    across, down = (M_CONSTANTS.sharpness_limit * v[at].sigmoid() for at in SHAPE[:2])
    shape = torch.stack(
        [across**2, down**2, across * down * torch.tanh(M_CONSTANTS.correlation_gain * v[SHAPE[2]])]
    )
    return feature, torch.cat([_coded(mix, 255), _coded(gates, 255), shape])


@loop.compiled
def resample(frame: Frame, guides: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """The taps' total weight, and their mean colour, mix and gates."""
    centre, ratio = centres(history), frame.large / _size(frame.color)
    x, y = centre / ratio + frame.jitter
    tap, above = _steps(9, guides), (centre[1] // 2 * 2 + 0.5) / ratio[1] + frame.jitter[1]
    column, row = (x - 0.5).floor() + tap % 3 - 1, (above - 0.5).floor() + tap // 3 - 1
    dx, dy, shape = column + 0.5 - x, row + 0.5 - y, _texels(guides[6:], column, row)
    weights = torch.exp(-0.5 * (shape[0] * dx * dx + shape[1] * dy * dy) - shape[2] * dx * dy)
    total = weights.sum(0)
    parts = (_compress(frame.exposure * frame.color, frame.is_hdr), guides[:6])
    return total, torch.cat([(_texels(each, column, row) * weights).sum(1) for each in parts]) / total.clamp(
        min=1e-15
    )


@loop.compiled
def blend(
    frame: Frame, state: State, motions: Tensor, total: Tensor, means: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What is shown, the history and its half-size copy."""
    centre, (compressed, mix, gates) = centres(state.history), means.split(3)
    place = centre / (frame.large / _size(frame.color)) + frame.jitter
    near, own, far = _texels(motions[0], *place), linear(motions[1], place), _texels(motions[2], *place)
    (near, own, far), is_hdr = _unless_fine(frame, centre, near, own, far), frame.is_hdr
    drops_far = (mix[2] <= mix[0]) & (mix[2] <= mix[1])
    drops_near = ~drops_far & (mix[0] < mix[1])
    fallback = _compress(state.exposure * _texels(frame.color, *place), is_hdr)
    mixed = claims = 0
    for takes_own, share, motion in ((drops_near, mix[0], near), (drops_far, mix[2], far)):
        before = centre + torch.where(takes_own, own, motion)
        claim = (1.1 * torch.where(takes_own, mix[1], share) - 0.05).clamp(0, 1)
        sample = torch.where(
            _is_usable(before, frame, state), _cubic(state.history, before, frame.large), fallback
        )
        mixed, claims = mixed + claim * sample, claims + claim
    old, current = (
        _expand(mixed / claims.clamp(min=1e-6), is_hdr) * frame.exposure / state.exposure,
        _expand(compressed, is_hdr),
    )
    trust = (M_CONSTANTS.gate_gain * total * gates[0]).clamp(0, 1)
    keep, show = (torch.lerp(old, current, gate + trust * (1 - gate)) for gate in gates[1:])
    half = _compress(torch.nn.functional.avg_pool2d(keep.detach(), 2), is_hdr) / _range(is_hdr)
    shown = torch.minimum(_compress(show, is_hdr).clamp(min=0), _range(is_hdr))
    return shown, _compress(keep, is_hdr), _coded(half.clamp(0, 1), 1023)


def _narrowed(image: Tensor) -> Tensor:
    """Three pixels to two, along the last axis."""
    padded = torch.cat([image[..., :1], image[..., :1], image, image[..., -1:], image[..., -1:]], -1)
    phases = []
    for first, weights in ((0, _DOWNSAMPLE), (2, _DOWNSAMPLE[::-1])):
        taps = [padded[..., first + at :: 3][..., : image.shape[-1] // 3] for at in range(5)]
        lowest, highest = torch.stack(taps).detach().aminmax(dim=0)
        phases.append(
            sum(tap * weight for tap, weight in zip(taps, weights, strict=True)).clamp(lowest, highest)
        )
    return torch.stack(phases, -1).flatten(-2)


@loop.compiled
def downsample(shown: Tensor, is_hdr: Tensor) -> Tensor:
    """As exposed linear light."""
    return _expand(_narrowed(_narrowed(shown).mT).mT, is_hdr)


def run(weights: dict, frame: Frame, state: State, parity: int) -> tuple[Tensor, State]:
    """The output, still exposed, and the next state. No gradient goes back through the network's colours."""
    seen, motions, before, is_usable = observe(frame, State(*(each.detach() for each in state)))
    given, old = features(seen, state.feature, before, is_usable, frame.noise)
    feature, guides = heads(twin_network.forward(weights, given, parity), old)
    total, means = resample(frame, guides, state.history.detach())
    shown, history, half = blend(frame, state._replace(feature=state.near), motions, total, means)
    return downsample(shown, frame.is_hdr), State(
        history, half, motions[0].clone(), feature, frame.exposure, frame.jitter
    )
