"""What preset K's output stage takes from the present frame. Its positions and most of its steps are f16."""

import numpy as np

from d4r.graph import FrameValues
from d4r.reference.preset_k.scene import SQUARE, Scene, away, single
from d4r.reference.rounding import Doubles, round_f16
from d4r.reference.sampling import pair

_BLOCK = 16
_LEAST_EXPONENT = -12

h = round_f16


class Present:
    """The frame round some pixels. `exact` rounds every product and every step of the luma filter."""

    def __init__(self, scene: Scene, frame: FrameValues, pixels: Doubles, exact: bool) -> None:
        self._scene, self._exact = scene, exact
        self._steepness = h(-16 * pair(frame.sizes.output) / pair(frame.sizes.input))

        def in_texels(positions: Doubles) -> Doubles:
            return single(positions * scene.step + scene.shift)

        self._corner = away(in_texels(pixels // _BLOCK * _BLOCK + 0.5)) - 4
        self._pixel, *self._sub_pixels = (
            h(single(in_texels(pixels + pair(place)) - self._corner))
            for place in [(0.5, 0.5), *((0.25 + a / 2, 0.25 + b / 2) for a, b in SQUARE)]
        )
        first, last = self._corner.min(axis=(1, 2)) - 4, self._corner.max(axis=(1, 2)) + _BLOCK + 12
        colours = scene.present(np.stack(np.meshgrid(*map(np.arange, first, last))))
        colours[:3] *= scene.down(colours[0])
        self._texels, self._first = h(colours.clip(-65504, 65504)), first.reshape(2, 1, 1)

    def add_product(self, a: Doubles, b: Doubles, c: Doubles | float) -> Doubles:
        return h((h(a * b) if self._exact else a * b) + c)

    def _read(self, places: Doubles, channels: int | slice) -> Doubles:
        x, y = (self._corner + places - self._first).astype(np.intp)
        return self._texels[channels, y, x]

    def bilinear(self) -> Doubles:
        """Return the compressed Y, Co and Cg, and alpha."""
        first = np.floor(self._pixel)
        shares = (h(1 - (self._pixel - first)), self._pixel - first)
        colour = np.zeros((4, *first.shape[1:]))
        for a, b in SQUARE:
            texel = self._read(first + pair((a, b)), slice(None))
            colour = self.add_product(h(shares[a][0] * shares[b][1]), texel, colour)
        return colour

    def filtered(self, filters: Doubles) -> tuple[Doubles, Doubles]:
        """Return each sub-pixel's luma and confidence. `filters` has each pixel's entry of the table."""
        slope, a_is_x, gain, base = filters[3:7]

        def swapped(positions: Doubles) -> Doubles:
            """Go from x and y to A and B, or back."""
            return np.where(a_is_x, positions, positions[::-1])

        pixel_a, pixel_b = swapped(self._pixel)
        line = np.floor(pixel_a) - 1
        middle = h(pixel_b + h(h(line - pixel_a) * slope))
        starts = []
        for number in range(4):
            starts.append(np.array([line + number, np.rint(middle) - 1]))
            middle = h(middle + slope)
        taps = np.array([self._read(swapped(each + pair((0, b))), 0) for each in starts for b in range(3)])

        lumas, confidences, steepness = [], [], swapped(self._steepness)
        for place in map(swapped, self._sub_pixels):
            exponents = np.array([each for start in starts for each in self._line(filters, start - place)])
            nearest = np.take_along_axis(taps[::-1], exponents[::-1].argmax(axis=0)[None], axis=0)[0]
            is_missed = (exponents < _LEAST_EXPONENT).all(axis=0)
            lumas.append(np.where(is_missed, nearest, self._mean(taps, exponents)))

            to_a = np.rint(place[0]) - place[0]
            crossing = self.add_product(to_a, slope, place[1])
            gaps = np.abs([to_a, np.rint(crossing) - crossing])
            near_a, near_b = self.add_product(steepness, gaps, 4.5).clip(0, 1)
            confidences.append(h(self.add_product(gain, near_a, base) * near_b))
        return np.array(lumas), np.array(confidences)

    def _line(self, filters: Doubles, offset: Doubles) -> list[Doubles]:
        """Return the exponents of a line's three taps, of which the first lies at this offset."""
        (kaa, kbb, kab), (a, b) = filters[:3], offset
        if not self._exact:
            return [kaa * a * a + kbb * (b + tap) ** 2 + kab * a * (b + tap) for tap in range(3)]
        a, b, exponents = h(a), h(b), []
        cross = h(a * kab)
        rest = self.add_product(b, cross, h(h(a * a) * kaa))
        for _ in range(3):
            exponents.append(self.add_product(h(b * b), kbb, rest))
            b, rest = h(b + 1), h(rest + cross)
        return exponents

    def _mean(self, taps: Doubles, exponents: Doubles) -> Doubles:
        weights = np.exp2(exponents)
        if not self._exact:
            return np.asarray((weights * taps).sum(axis=0) / weights.sum(axis=0))
        weighted = total = np.zeros_like(taps[0])
        for weight, tap in zip(h(weights), taps, strict=True):
            weighted, total = self.add_product(weight, tap, weighted), h(total + weight)
        return h(single(weighted / total))
