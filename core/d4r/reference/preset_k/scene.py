"""A frame as both of preset K's stages see it. Positions and values are [component][y][x]."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from d4r.graph import FrameValues
from d4r.graph.ops import Floats
from d4r.reference.rounding import Doubles, Reals
from d4r.reference.sampling import Texture, pair

SQUARE = ((0, 0), (1, 0), (0, 1), (1, 1))
"""A quad's pixels, and a pixel's sub-pixels, come in this order."""
_KNEE, _LIFT = 0.999001026153564453125, 0.012675800360739231
_DIAGONALS = ((-1, -1), (1, -1), (-1, 1), (1, 1))


def single(values: Reals) -> Doubles:
    """Round to f32. Positions are defined in it, since they decide which texels are read."""
    return values.astype(np.float32).astype(np.float64)


def away(values: Doubles) -> Doubles:
    return np.asarray(np.trunc(values + np.copysign(0.5, values)))


def _finite(image: Floats) -> Floats:
    return np.where(np.isfinite(image), image, np.float32(0))


class Scene:
    def __init__(self, hdr: bool, images: Mapping[str, Floats], frame: FrameValues) -> None:
        self.hdr, self._frame = hdr, frame
        factors: list[float] = images["exposure"][0, 0].tolist() if hdr else [1, 1, 1]
        self.exposure, self.ratio, self.gain = factors[:3]
        self._color, self._motion = (Texture(_finite(images[name])) for name in ("color", "motion"))
        self._depth = Texture(images["depth"]) if "depth" in images else None
        self._inverse_output = single(1 / pair(frame.sizes.output))
        self.step = single(pair(frame.sizes.input) * self._inverse_output)
        """These are the render pixels in an output pixel."""
        self.shift = single(pair(frame.jitter) - 0.5)

    def texel_at(self, positions: Doubles) -> Doubles:
        """Find the render texels nearest to positions in the output. They may lie outside the image."""
        return away(single(positions * self.step + self.shift))

    def present(self, texels: Doubles) -> Doubles:
        """Return the exposed Y, Co and Cg, and alpha."""
        *colour, alpha = self._color.texel(*texels)
        red, green, blue = (np.array(colour) * self.exposure).clip(0, 1e30 if self.hdr else 65504)
        outer = (red + blue) / 4
        return np.array([green / 2 + outer, (red - blue) / 2, green / 2 - outer, alpha])

    def motion(self, centres: Doubles) -> Doubles:
        """Return the way from pixels' centres to where they were, in output pixels."""
        frame, scale = self._frame, pair(self._frame.motion_scale)
        if self._depth:
            centres = self._in_front(self._depth, self.texel_at(centres))
            scale = scale * pair(frame.sizes.output) / pair(frame.sizes.input)
        return single(single(scale) * single(self._motion.texel(*centres) + pair(frame.motion_offset)))

    def _in_front(self, depth: Texture, texels: Doubles) -> Doubles:
        """Replace a texel behind an edge by the nearest of it and its diagonal neighbours."""
        steps = np.array([(0, 0), *_DIAGONALS])
        depths = np.array([depth.texel(*(texels + pair(step)))[0] for step in steps], np.float32)
        own, *around = depths = depths if self._frame.depth_inverted else -depths
        means = np.fmax(around[0] + around[3], around[1] + around[2]) / 2
        nearest = np.where(np.isnan(depths), -np.inf, depths).argmax(axis=0)
        is_behind = own < means - np.float32(0.001) * np.abs(own)
        return np.where(is_behind, texels + np.moveaxis(steps[nearest], -1, 0), texels)

    def is_usable(self, positions: Doubles) -> NDArray[np.bool_]:
        scaled = single(positions * self._inverse_output)
        return np.asarray(((scaled >= 0) & (scaled <= 1)).all(axis=0) & (not self._frame.reset))

    def down(self, luma: Doubles) -> Doubles:
        """Return the factor that compresses a colour of this luma."""
        factor = np.where(luma < 1000, 1 / (1 + luma), (np.log1p(9 * luma) / 9 - _LIFT) / luma)
        return factor if self.hdr else np.ones_like(luma)

    def up(self, luma: Doubles) -> Doubles:
        """Return the factor that undoes `down`, from the compressed luma."""
        factor = np.where(luma < _KNEE, 1 / (1 - luma), np.expm1(9 * (luma + _LIFT)) / (9 * luma))
        return factor if self.hdr else np.ones_like(luma)
