"""The stages round a temporal upscaler's network. docs/temporal-network.md gives the maths."""

from abc import abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from d4r.errors import InputError
from d4r.graph.checks import check_choice, check_shape
from d4r.graph.ops import Floats, Op
from d4r.graph.shapes import GRIDS, Shape, Sizes, Storage

PRESETS = ("M", "L")

LEAST_RATIOS = (Fraction(31, 14), Fraction(3, 2))
"""A plan serves ratios of the reconstruction size to the render size from one of these up. The first is an
output of just under 1.5 times the render size, and the second one of the same size."""


def least_ratio(sizes: Sizes) -> Fraction:
    ratio = min(map(Fraction, GRIDS["reconstruction"].size(sizes), sizes.input))
    return next((each for each in LEAST_RATIOS if each <= ratio), LEAST_RATIOS[-1])


def _image(channels: int, grid: str, storage: Storage | None) -> Shape:
    return Shape.temporal(channels, GRIDS[grid], storage)


IMAGES = {
    "color": _image(4, "render", None),
    "motion": _image(2, "render", None),
    "depth": _image(1, "render", "f32"),
    "exposure": _image(1, "point", "f16"),
    # Motion in reconstruction pixels: of the nearest and the farthest of 3×3 pixels, and the pixel's own.
    "near": _image(2, "render", "f16"),
    "far": _image(2, "render", "f16"),
    "own": _image(2, "render", "f16"),
    "feature": _image(4, "render", "snorm8"),
    "gates": _image(3, "render", "unorm8"),
    "mix": _image(3, "render", "unorm8"),
    "shape": _image(3, "render", "f16"),
    "history": _image(3, "reconstruction", "f16"),
    "half": _image(3, "reconstruction/2", "unorm10"),
    "packed": _image(3, "reconstruction", "unorm11"),
    "output": _image(4, "output", "f16"),
}
"""The stages pass on these images, by role. The role `previous_NAME` is the last frame's NAME."""


MOTION_AT_OUTPUT_SIZE = _image(2, "output", None)


def _check_constants(op: Op, *names: str) -> None:
    for name in names:
        value = getattr(op, name)
        if type(value) not in (int, float) or not 0 < value < 100:
            raise InputError(f"its {name} must lie between 0 and 100, not {value!r:.40}")


@dataclass(frozen=True, eq=False, kw_only=True)
class TemporalStage(Op):
    @property
    @abstractmethod
    def roles(self) -> tuple[str, ...]:
        """Its inputs have these roles, in order."""

    @abstractmethod
    def _outputs(self) -> dict[str, Shape]:
        """Check its settings, and return its results' shapes."""

    @property
    def arity(self) -> int:
        return len(self.roles)

    def _accepts(self, role: str, shape: Shape) -> bool:
        return shape == IMAGES[role.removeprefix("previous_")]

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        outputs = self._outputs()
        for role, shape in zip(self.roles, inputs, strict=True):
            if not self._accepts(role, shape):
                raise InputError(f"its input `{role}` has the wrong channels, grid or storage")
        return outputs


@dataclass(frozen=True, eq=False, kw_only=True)
class ExposedStage(TemporalStage):
    hdr: bool
    """Without HDR there is no exposure and no compression, and colours lie in 0..1."""

    def _if_hdr(self, *roles: str) -> tuple[str, ...]:
        check_choice("hdr", self.hdr, (True, False))
        return roles if self.hdr else ()


@dataclass(frozen=True, eq=False, kw_only=True)
class MotionStage(TemporalStage):
    """A stage that follows the motion, which a frame may give at either size."""

    motion_at_output_size: bool = False
    """The choice is a frame's, so a model has False. `with_motion_at_output_size` makes the other graph."""

    def _by_motion(self, at_render_size: tuple[str, ...] = ("motion", "depth")) -> tuple[str, ...]:
        """Return these roles, unless the motion has the output's size. Then it is read alone."""
        check_choice("motion_at_output_size", self.motion_at_output_size, (True, False))
        return ("motion",) if self.motion_at_output_size else at_render_size

    def _accepts(self, role: str, shape: Shape) -> bool:
        if role == "motion" and self.motion_at_output_size:
            return shape == MOTION_AT_OUTPUT_SIZE
        return super()._accepts(role, shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Exposure(TemporalStage):
    """The factor that brings the frame's mean luminance to a fixed level."""

    kind = "exposure"

    @property
    def roles(self) -> tuple[str, ...]:
        return ("color",)

    def _outputs(self) -> dict[str, Shape]:
        return {"": IMAGES["exposure"]}


@dataclass(frozen=True, eq=False, kw_only=True)
class InputFeatures(ExposedStage, MotionStage):
    """32 dithered FP8 features for each position of the padded grid, and the three motion candidates."""

    kind = "input_features"
    dither: Floats
    """It holds 16-bit numbers as [page][y][x], of which the top seven bits are used."""
    change_scale: float
    change_gain: float
    border: int = 0
    """The border is 0 or 2. Position (x, y) is at [y + border][x + border]."""
    swaps_near_and_far: bool = False
    """If this is set, it reads the depth the wrong way round, for weights that were trained so."""

    @property
    def roles(self) -> tuple[str, ...]:
        state = ("previous_near", "previous_half", "previous_feature")
        return ("color", *self._by_motion(), *state, *self._if_hdr("exposure", "previous_exposure"))

    def _outputs(self) -> dict[str, Shape]:
        check_shape("dither", self.dither, 8, 16, 16)
        if (self.dither != np.floor(self.dither.clip(0, 65535))).any():
            raise InputError("its dither must hold whole numbers from 0 to 65535")
        _check_constants(self, "change_scale", "change_gain")
        check_choice("border", self.border, (0, 2))
        check_choice("swaps_near_and_far", self.swaps_near_and_far, (False, True))
        features = _image(32, "padded+2" if self.border else "padded", "fp8")
        return {"": features} | {name: IMAGES[name] for name in ("near", "far", "own")}


class HeadChannels(NamedTuple):
    """Which of the network's values for a pixel feed each head."""

    gates: tuple[int, ...]
    feature: tuple[int, ...]
    blend: tuple[int, ...]
    mix: tuple[int, ...]
    shape: tuple[int, ...]


_HEAD_CHANNELS = {
    "M": HeadChannels((0, 1, 10), (2, 3, 4, 5), (6, 7, 8, 9), (11, 12, 13), (14, 15, 16)),
    "L": HeadChannels((0, 1, 12), (4, 5, 8, 9), (), (13, 16, 17), (20, 21, 24)),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Heads(TemporalStage):
    """The network's values → what steers the reconstruction, and the feature for the next frame."""

    kind = "heads"
    preset: str
    sharpness_limit: float
    correlation_gain: float

    @property
    def channels(self) -> HeadChannels:
        check_choice("preset", self.preset, PRESETS)
        return _HEAD_CHANNELS[self.preset]

    @property
    def roles(self) -> tuple[str, ...]:
        return ("values", "near", "previous_feature") if self.channels.blend else ("values",)

    def _accepts(self, role: str, shape: Shape) -> bool:
        if role != "values":
            return super()._accepts(role, shape)
        covers_render = shape.is_temporal and shape.grid in (GRIDS["render"], GRIDS["padded"])
        return covers_render and shape.storage in ("fp8", "f16") and shape.channels > max(self.channels.shape)

    def _outputs(self) -> dict[str, Shape]:
        _check_constants(self, "sharpness_limit", "correlation_gain")
        return {"": IMAGES["feature"]} | {name: IMAGES[name] for name in ("gates", "mix", "shape")}


@dataclass(frozen=True, eq=False, kw_only=True)
class Reconstruct(ExposedStage, MotionStage):
    """Blends the frame with the history, at 1.5 times the output's size."""

    kind = "reconstruct"
    preset: str
    gate_gain: float

    @property
    def roles(self) -> tuple[str, ...]:
        guides = ("gates", "mix", "shape", *self._by_motion(("near", "far", "own")))
        return ("color", *guides, "previous_history", *self._if_hdr("exposure", "previous_exposure"))

    def _outputs(self) -> dict[str, Shape]:
        check_choice("preset", self.preset, PRESETS)
        _check_constants(self, "gate_gain")
        return {"": IMAGES["packed"], "history": IMAGES["history"], "half": IMAGES["half"]}


@dataclass(frozen=True, eq=False, kw_only=True)
class Downsample(ExposedStage):
    """Three pixels to two, back to linear light, with the colour's alpha."""

    kind = "downsample"

    @property
    def roles(self) -> tuple[str, ...]:
        return ("packed", "color", *self._if_hdr("exposure"))

    def _outputs(self) -> dict[str, Shape]:
        return {"": IMAGES["output"]}
