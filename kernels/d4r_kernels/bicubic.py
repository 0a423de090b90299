"""Bicubic enlargement: Keys' kernel with a = −0.5, half-pixel centres and a mirrored edge."""

from d4r_kernels.fields import Enlarged, Site
from d4r_kernels.index import Index
from d4r_kernels.tensors import Tensor
from d4r_shaders import Value, clamp, f32, fma, i32, maximum, minimum, typed, u32


class Bicubic(Enlarged):
    """Its source is a stored tensor."""

    def _compute(self, site: Site) -> Value:
        assert isinstance(self.source, Tensor)
        width, height, _ = self.source.extent()
        columns = self._taps(site.x, width)
        total = typed(0.0, f32)
        for y, row_weight in self._taps(site.y, height):
            row = typed(0.0, f32)
            for x, weight in columns:
                row = fma(self.source.at(Site(x, y, site.channel)), weight, row)
            total = fma(row, row_weight, total)
        return total

    def _taps(self, place: Index, length: Value) -> list[tuple[Index, Value]]:
        """The four source positions along one axis, with their weights."""
        # The centre is (2·place + 1 − factor) / (2·factor). Two pixels more keep it unsigned.
        centre = place * 2 + (1 + 3 * self.factor)
        whole = centre // (2 * self.factor)
        t = (centre % (2 * self.factor)).value.to(f32) * (0.5 / self.factor)
        weights = (
            t * ((1.0 - 0.5 * t) * t - 0.5),
            (1.5 * t - 2.5) * t * t + 1.0,
            t * ((2.0 - 1.5 * t) * t + 0.5),
            (0.5 * t - 0.5) * t * t,
        )
        last = length.to(i32) - 1
        taps = []
        for tap, weight in enumerate(weights):
            at = (whole + tap).value.to(i32) - 3
            mirrored = minimum(maximum(at, -1 - at), 2 * last + 1 - at)
            taps.append((Index(clamp(mirrored, 0, last).to(u32)), weight))
        return taps
