"""Exposure, and the compression that HDR colours are filtered and stored under."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from d4r.graph import FrameValues
from d4r.graph.ops import Floats
from d4r.reference.bands import Indices
from d4r.reference.rounding import Doubles

_EXPOSED_LUMINANCE = 0.23547087609767914
_BRIGHTEST = 32752.0


def _sample_places(render: int, output: int) -> Indices:
    count = output // 2 if output // 2 <= render else max(render // 2, 256)
    gaps = max(count - 1, 1)
    return (2 * np.arange(count) * (render - 1) + gaps) // (2 * gaps)


def exposure(color: Floats, frame: FrameValues) -> Floats:
    x, y = map(_sample_places, *frame.sizes)
    red, green, blue = (color[y[:, None], x, channel].astype(np.float64) for channel in range(3))
    luminance = ((red + 2 * green + blue) / 4).clip(0, 10_000).mean()
    wanted = 1.0 if np.isnan(luminance) else _EXPOSED_LUMINANCE / max(float(luminance), 0.005)
    nearest = np.float16(wanted)
    toward_zero = np.nextafter(nearest, np.float16(0)) if float(nearest) > wanted else nearest
    return np.full((1, 1, 1), toward_zero, np.float32)


@dataclass(frozen=True)
class Light:
    """The scaling of a frame's colours. For LDR, it changes nothing."""

    hdr: bool
    exposure: float = 1.0
    previous_exposure: float = 1.0

    @classmethod
    def of(cls, images: dict[str, Floats], frame: FrameValues) -> Self:
        """Read the exposures from a stage's inputs, by role. A stored exposure of 0 means 1."""
        roles = ("exposure",) if frame.reset else ("exposure", "previous_exposure")
        return cls("exposure" in images, *(images[role].item() or 1.0 for role in roles if role in images))

    @property
    def stored_range(self) -> float:
        """The compressed value that an integer image's largest code stands for."""
        return 2.45 if self.hdr else 1.0

    def compress(self, colour: Doubles) -> Doubles:
        return 0.36 * np.log10(np.maximum(1 + 100 * colour, 1e-4)) if self.hdr else colour

    def expand(self, colour: Doubles) -> Doubles:
        return (np.exp(colour.clip(1e-4, 3) * (np.log(10) / 0.36)) - 1) / 100 if self.hdr else colour

    def admit(self, colour: Doubles) -> Doubles:
        """The frame's own colour: exposed, made finite and compressed."""
        exposed = self.exposure * colour
        return self.compress(np.where(np.isfinite(exposed), np.minimum(exposed, _BRIGHTEST), 0))

    def recall(self, compressed: Doubles) -> Doubles:
        """A colour that the previous frame stored, as linear light under this frame's exposure."""
        return self.expand(compressed) * (self.exposure / self.previous_exposure)
