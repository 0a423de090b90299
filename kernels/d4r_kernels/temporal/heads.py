"""The network's values for a pixel → its gates, mixing weights, filter shape and recurrent feature."""

from dataclasses import dataclass

from d4r_kernels.elementwise import LOG2_E, sigmoid
from d4r_kernels.fields import Site
from d4r_kernels.frame import FRAME
from d4r_kernels.index import Index
from d4r_kernels.temporal.stage import THREADS, PixelStage, is_within
from d4r_kernels.tensors import Features, mix
from d4r_kernels.texels import Texels
from d4r_shaders import Kernel, Value, Variable, exp2, f32, f32x4, kernel, maximum, typed, vector, when


def _tanh(x: Value) -> Value:
    return 2.0 * sigmoid(2.0 * x) - 1.0


@dataclass(frozen=True, kw_only=True)
class ApplyHeads(PixelStage):
    feature: Texels
    gates: Texels
    mix: Texels
    shape: Texels
    values: Features
    near: Texels | None = None
    previous_feature: Texels | None = None
    channels: tuple[tuple[int, ...], ...]
    """The channels of the gates, the new feature, its blend with the old (or none), the mix and the shape."""
    sharpness_limit: float
    correlation_gain: float

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=THREADS)
        def apply_heads() -> None:
            x, y = pixel = self.corner_from_below(FRAME.render[1]) + self.thread()
            with when(is_within(pixel, FRAME.render)):
                gates, feature, blend, choices, shape = (
                    [self.values.at(Site(Index(x), Index(y), Index.of(channel))) for channel in head]
                    for head in self.channels
                )
                new = _tanh(vector(*feature))
                if blend:
                    new = mix(self._old_feature(pixel), new, sigmoid(vector(*blend)))
                self.feature.store(x, y, new)
                self.gates.store(x, y, sigmoid(vector(*gates)))

                largest = maximum(maximum(choices[0], choices[1]), choices[2])
                odds = exp2((vector(*choices) - largest) * LOG2_E)
                self.mix.store(x, y, odds / (odds[0] + odds[1] + odds[2]))

                across, down = sigmoid(vector(*shape[:2])) * self.sharpness_limit
                tilt = _tanh(shape[2] * self.correlation_gain)
                self.shape.store(x, y, vector(across * across, down * down, across * down * tilt))

        return apply_heads

    def _old_feature(self, pixel: Value) -> Value:
        assert self.near and self.previous_feature
        position = (pixel.to(f32) + 0.5 - FRAME.jitter) * FRAME.ratio + self.near.load(*pixel)
        old = Variable(typed(0.0, f32x4))
        with when(FRAME.is_usable(position)):
            old.value = self.previous_feature.bilinear(position * FRAME.inverse_ratio + FRAME.previous_jitter)
        return old.value
