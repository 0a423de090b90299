"""Trains the built-in picture upscaler, and packages it.

python training/train_picture.py PHOTOS picture.d4r
"""

import io
from functools import partial
from itertools import pairwise
from multiprocessing import Pool

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import drawings
import loop
from d4r import Model
from d4r.engine.rounding_trials import worst_f16_psnr
from d4r.formats import package
from d4r.graph import Conv, GraphBuilder, Resize

WIDTH, HIDDEN_LAYERS = 32, 7
SIDE, MARGIN = 96, 4
"""In small pixels. The margin is reduced too, and then cut off."""
PAIRS_FOR_EACH_STEP, MOST_PAIRS = 4, 32_000
FILTERS = {"BICUBIC": 0.64, "BOX": 0.14, "BILINEAR": 0.08, "LANCZOS": 0.11, "NEAREST": 0.03}
JPEG_SHARE = 0.2
LUMA = (0.299, 0.587, 0.114)

photos: list[Image.Image] = []


def pair(seed: int, number: int) -> tuple[np.ndarray, np.ndarray]:
    random, side = np.random.default_rng([seed, number]), SIDE + 2 * MARGIN
    photo = photos[random.integers(len(photos))]
    makers = (
        partial(drawings.crop, photos=photos),
        partial(drawings.leaves, photo=photo),
        drawings.text,
        drawings.line_art,
    )
    pixels = np.asarray(makers[random.choice(4, p=[0.8, 0.06, 0.07, 0.07])](random, 2 * side))
    pixels = np.rot90(pixels[:: random.choice([1, -1])], random.integers(4))
    if random.random() < 0.4:
        pixels = pixels[..., random.permutation(3)]
    if random.random() < 0.4:
        grey = pixels @ np.c_[list(LUMA)]
        tinted = grey + (pixels - grey) * random.choice([0, random.uniform(0.7, 1.8)], p=[0.2, 0.8])
        pixels = np.uint8(
            np.rint(128 + (tinted - random.uniform(100, 156)) * random.uniform(0.7, 1.4)).clip(0, 255)
        )
    large = Image.fromarray(np.ascontiguousarray(pixels))
    small = large.resize(
        (side, side), Image.Resampling[random.choice(list(FILTERS), p=list(FILTERS.values()))]
    )
    if random.random() < JPEG_SHARE:
        file = io.BytesIO()
        small.save(
            file, "jpeg", quality=int(random.integers(70, 97)), subsampling=int(random.choice([0, 2, 2]))
        )
        small = Image.open(file)
    left, top = random.integers(2, 2 * MARGIN - 1, 2)
    return (
        np.asarray(small)[top : top + SIDE, left : left + SIDE],
        pixels[2 * top : 2 * (top + SIDE), 2 * left : 2 * (left + SIDE)],
    )


class Upscaler(nn.Module):
    """3×3 layers with rectifiers, which predict what bilinear enlargement lacks."""

    def __init__(self) -> None:
        super().__init__()
        widths = [3, *[WIDTH] * (HIDDEN_LAYERS + 1), 12]
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
        with torch.no_grad():
            # Each layer starts by passing its input on, so that depth does not slow the first steps.
            for layer in self.layers[1:-1]:
                layer.weight.mul_(0.5)[:, :, 1, 1] += 0.9 * torch.eye(WIDTH)
                layer.bias.zero_()
            first, last = self.layers[0], self.layers[-1]
            first.weight.mul_(5).sub_(0.8 * first.weight.mean((2, 3), keepdim=True))
            first.bias.zero_()
            last.weight.mul_(0.1)
            last.bias.zero_()

    def forward(self, small: Tensor) -> Tensor:
        with torch.autocast(loop.DEVICE, torch.float16, enabled=loop.DEVICE == "cuda"):
            x = functional.conv2d(
                functional.pad(small - 0.5, (1,) * 4, "replicate"), self.layers[0].weight, self.layers[0].bias
            )
            for layer in self.layers[1:]:
                x = layer(x.relu())
        return functional.pixel_shuffle(x.float(), 2) / 8 + functional.interpolate(
            small, scale_factor=2, mode="bilinear"
        )

    def as_model(self) -> Model:
        """This is all it takes to bring a network of one's own, short of exporting it to ONNX."""
        net = GraphBuilder(3)
        x = net.input
        for at, layer in enumerate(self.layers):
            weight, bias = (each.detach().cpu().contiguous().numpy() for each in (layer.weight, layer.bias))
            factor = 1 / 8 if layer is self.layers[-1] else 1
            weight = (weight * factor).astype(np.float16).astype(np.float32)
            bias = bias * factor - (0 if at else weight.sum((1, 2, 3)) / 2)
            x = net.add(
                Conv(weight, bias, border="constant" if at else "edge"),
                net.apply("relu", x) if at else x,
                name=f"layer{at}",
            )
        net.apply("add", net.shuffle(x, 2), net.add(Resize(2, "bilinear"), net.input))
        graph = net.build()
        return Model(
            name="picture",
            architecture="Plain",
            graph=graph,
            licence="CC-BY-4.0",
            f16_psnr=worst_f16_psnr(graph),
        )


def judged(network: Upscaler, small: Tensor, large: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the PSNR. Each pair's root mean square keeps text, with its large errors, from ruling."""
    result, truth = network(small.permute(0, 3, 1, 2) / 255), large.permute(0, 3, 1, 2) / 255
    # Overshoot beyond black or white is clipped in the end, but floats are not, so it counts a little.
    error = torch.lerp(result.clamp(0, 1), result, 0.25) - truth
    luma = sum(share * error[:, channel] for channel, share in enumerate(LUMA))
    squares = luma.square().mean((1, 2))
    loss = (squares + 0.4 * error.square().mean((1, 2, 3)) + 1e-6).sqrt().mean() + 0.5 * error.abs().mean()
    return loss, -10 * squares.detach().clamp(min=1e-6).log10().mean()


def main() -> None:
    arguments = loop.options(__doc__, steps=54_000, batch=32)
    count = min(MOST_PAIRS, PAIRS_FOR_EACH_STEP * arguments.steps)
    with Pool(initializer=_read_photos, initargs=[arguments.photos]) as pool:
        pairs = pool.map(partial(pair, arguments.seed), range(count), 50)
    smalls, larges = (torch.from_numpy(np.stack(each)).to(loop.DEVICE) for each in zip(*pairs, strict=True))
    network = Upscaler().to(loop.DEVICE, memory_format=torch.channels_last)
    optimiser = loop.Optimiser(
        network, [each.weight for each in network.layers[1:-1]], (0.002, 0.001), decay=0.03
    )
    order = torch.randint(count, (arguments.steps + 1, arguments.batch)).to(loop.DEVICE)
    picks, judge = order[0].clone(), loop.compiled(judged)
    gain = 4096  # It keeps small gradients within f16's range. Neither optimiser depends on their scale.

    def step() -> Tensor:
        loss, psnr = judge(network, smalls[picks], larges[picks])
        optimiser.step(loss * gain, 0.2 * gain)
        return psnr

    if loop.train(arguments, optimiser, lambda number: picks.copy_(order[number]), step):
        package.write(network.as_model(), arguments.package)


def _read_photos(folder) -> None:
    photos.extend(drawings.read_photos(folder))


if __name__ == "__main__":
    main()
