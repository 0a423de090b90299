"""What happens to pictures before anyone enlarges them. Each function takes and gives 8-bit RGB."""

import io
from fractions import Fraction

import av
import numpy as np
from numpy.random import Generator
from PIL import Image

JPEG_SHARE = 0.1
CLEAN_SHARE = 0.07
CODECS = {
    "libx264": (0.55, 18, 38),
    "libx265": (0.1, 20, 38),
    "libvpx-vp9": (0.1, 25, 55),
    "mpeg2video": (0.15, 3, 14),
    "mpeg4": (0.1, 3, 14),
}
"""Each has its share, and its finest and coarsest quality."""
LONGEST_CLIP, FASTEST_PAN = 6, 3
"""In frames; and in pixels a frame."""


def slight(random: Generator, pixels: np.ndarray) -> np.ndarray:
    """Some pictures have been a good JPEG, whose faults must not be sharpened."""
    return saved(random, pixels, "jpeg", 70, 96) if random.random() < JPEG_SHARE else pixels


def chain(random: Generator, pixels: np.ndarray) -> np.ndarray:
    """A lens, a sensor, and one or two compressions, each of which may be left out."""
    if random.random() < CLEAN_SHARE:
        return pixels
    if random.random() < 0.12:
        pixels = blurred(random, pixels)
    if random.random() < 0.16:
        pixels = noisy(random, pixels)
    for _ in range(random.choice(3, p=[0.07, 0.83, 0.1])):
        kind = random.choice(["jpeg", "webp", "video"], p=[0.72, 0.04, 0.24])
        best = random.choice([65, 96])  # Coarse files have the most to mend, so they are drawn more often.
        pixels = filmed(random, pixels) if kind == "video" else saved(random, pixels, kind, 22, best)
    return pixels


def blurred(random: Generator, pixels: np.ndarray) -> np.ndarray:
    """By a Gaussian that may be oblong, at any angle."""
    down, across = np.fft.fftfreq(len(pixels))[:, None], np.fft.rfftfreq(pixels.shape[1])
    turned = (across + 1j * down) * np.exp(1j * random.uniform(0, np.pi))
    long, short = random.uniform(0.3, 1.3) * np.array([1, min(1, random.uniform(0.3, 1.6))])
    response = np.exp(-2 * np.pi**2 * ((long * turned.real) ** 2 + (short * turned.imag) ** 2))
    spectrum = np.fft.rfft2(pixels, axes=(0, 1)) * response[..., None]
    return _codes(np.fft.irfft2(spectrum, pixels.shape[:2], axes=(0, 1)))


def noisy(random: Generator, pixels: np.ndarray) -> np.ndarray:
    """Grey or coloured, fine or clumped as demosaicing leaves it, and perhaps growing with the light."""
    noise = random.normal(size=(*pixels.shape[:2], 4))
    noise = noise[..., :3] * random.random() + noise[..., 3:] * random.random() ** 2
    clumping = random.choice([0, random.uniform(0, 0.5)])
    for axis in (0, 1):
        noise = noise + clumping * (np.roll(noise, 1, axis) + np.roll(noise, -1, axis))
    level = np.exp(random.uniform(np.log(1.5), np.log(18))) * (pixels / 128 + 0.1) ** random.choice([0, 0.5])
    return _codes(pixels + level * noise / noise.std())


def saved(random: Generator, pixels: np.ndarray, kind: str, worst: int, best: int) -> np.ndarray:
    file, subsampling = io.BytesIO(), int(random.choice([0, 2, 2]))
    Image.fromarray(pixels).save(
        file, kind, quality=int(random.integers(worst, best)), subsampling=subsampling
    )
    return np.asarray(Image.open(file))


def filmed(random: Generator, pixels: np.ndarray) -> np.ndarray:
    """As a frame of a short pan, so that key frames and predicted ones both occur."""
    count = int(random.integers(1, LONGEST_CLIP + 1))
    wanted, pan = random.integers(count), random.integers(-FASTEST_PAN, FASTEST_PAN + 1, 2)
    frames = [np.roll(pixels, pan * (number - wanted), (0, 1)) for number in range(count)]
    return _through_a_codec(random, frames, wanted)


def _through_a_codec(random: Generator, frames: list[np.ndarray], wanted: int) -> np.ndarray:
    codec = list(CODECS)[random.choice(len(CODECS), p=[each[0] for each in CODECS.values()])]
    level, ways = str(random.integers(*CODECS[codec][1:])), av.video.reformatter.Interpolation
    # FFmpeg's quick conversions darken a picture by a code or two, which a network would learn to undo.
    careful = ways.BILINEAR | ways.ACCURATE_RND | ways.FULL_CHR_H_INT
    options = {
        "libx264": {"crf": level, "preset": "veryfast"},
        "libx265": {"crf": level, "preset": "veryfast", "x265-params": "log-level=none:pools=none"},
        "libvpx-vp9": {"crf": level, "b": "0", "cpu-used": "5"},
    }.get(codec, {"qmin": level, "qmax": level})
    # The packets go straight to a decoder, since a container may refuse the times of so short a clip.
    encoder, packets = av.CodecContext.create(codec, "w"), []
    encoder.options, encoder.pix_fmt = options | {"threads": "1"}, "yuv420p"
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.framerate, encoder.time_base = 25, Fraction(1, 25)
    for number, pixels in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", interpolation=careful)
        frame.pts = number
        packets += encoder.encode(frame)
    decoder = av.CodecContext.create(encoder.codec.canonical_name, "r")
    shown = [each for packet in (*packets, *encoder.encode(), None) for each in decoder.decode(packet)]
    return shown[wanted].to_ndarray(format="rgb24", interpolation=careful)


def _codes(values: np.ndarray) -> np.ndarray:
    return np.uint8(np.rint(values).clip(0, 255))
