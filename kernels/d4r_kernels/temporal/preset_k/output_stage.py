"""Preset K's output stage, which blends the present frame with the history. A thread takes a pixel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from d4r_kernels.frame import FRAME
from d4r_kernels.rounding import LARGEST_F16, cut_f16, is_finite, is_nan, nearest_f16
from d4r_kernels.schedule import Grid, Schedule
from d4r_kernels.temporal.preset_k.old_lumas import old_lumas, stored_lumas
from d4r_kernels.temporal.preset_k.present import BLOCK, Filtered, Present
from d4r_kernels.temporal.preset_k.scene import Exposed, Scene, is_usable
from d4r_kernels.temporal.stage import is_within, rgb
from d4r_kernels.tensors import Features, mix
from d4r_kernels.texels import Texels
from d4r_shaders import (
    Buffer,
    Kernel,
    Shared,
    Value,
    Variable,
    barrier,
    clamp,
    f32,
    fma,
    inverse_sqrt,
    kernel,
    local_index,
    maximum,
    pack_exact,
    round_even,
    select,
    u32,
    u32x4,
    unpack_half,
    vector,
    when,
    workgroup_id,
)

OUTPUT_BINDINGS = 14
"""It takes so many if each image has its own."""
_ENTRIES = 2048
_QUADS = BLOCK // 2
_QUAD_WORDS = 5
"""The network gives ten values for each quad."""


def _blend(share: Value, confidence: Value) -> Value:
    least = (share - 0.040008544921875) * 1.0419921875
    return clamp(fma(confidence, share - least, least), 0.0, 1.0)


def _cut_words(values: Value) -> list[Value]:
    """The source's stores round toward zero, and the choice of a filter counts on that."""
    cut = cut_f16(values)
    return [pack_exact(cut[at], cut[at + 1]) for at in (0, 2)]


@dataclass(frozen=True, kw_only=True)
class BlendPixels(Schedule):
    """The launch covers the token grid. Beyond the history it stores only the feature."""

    output: Texels
    history: Texels
    lumas: Texels
    feature: Texels
    scene: Scene
    values: Features
    previous_history: Texels
    previous_lumas: Texels
    tables: int
    steepest: int
    """No filter has a steeper slope."""
    rows: int = BLOCK
    """A workgroup takes so many rows of a block."""
    choices: ClassVar[Mapping[str, Sequence[int]]] = {"rows": (4, 8, 16)}

    @property
    def fits(self) -> bool:
        return BLOCK * self.rows <= self.target.workgroup_size

    def grid(self, width: int, height: int) -> Grid:
        return 4 * width // BLOCK, 4 * height // self.rows, 1

    def trace(self) -> Kernel:
        @kernel(self.target, workgroup_size=BLOCK * self.rows)
        def blend_pixels() -> None:
            corner = vector(workgroup_id()[0] * BLOCK, workgroup_id()[1] * self.rows)
            # Side jobs go to different threads, so that no subgroup has them all.
            with when((token := local_index() - (BLOCK - 1) * self.rows) < self.rows):
                self._store_feature(corner // 4 + vector(token % 4, token // 4))
            with when(is_within(corner // BLOCK * BLOCK, FRAME.output)):
                self._block(corner)

        return blend_pixels

    def _store_feature(self, token: Value) -> None:
        first = (token[1] * self.values.extent()[2] + token[0]) * (4 * _QUAD_WORDS)
        values = [each for at in range(4 * _QUAD_WORDS) for each in unpack_half(self._words[first + at])]
        means = vector(*(reduce(Value.__add__, values[at + 3 : at + 8]) for at in range(0, 40, 10))) * 0.2
        feature = means * inverse_sqrt(reduce(Value.__add__, means * means) + 1.0)
        self.feature.store_words(token[0], token[1], _cut_words(feature))

    @property
    def _words(self) -> Buffer:
        return Buffer(self.values.binding, u32)

    def _read_quad(self, quad: Value) -> tuple[Value, Value]:
        """Return the trust in the new frame, which is negative if it is no number, and the filter's shape."""
        (x, y), (a, b) = quad >> 1, quad & 1
        first = ((y * self.values.extent()[2] + x) * 4 + a + 2 * b) * _QUAD_WORDS
        shapes, last = unpack_half(self._words[first]), unpack_half(self._words[first + 4])[1]
        steps = clamp(round_even(8.0 * nearest_f16(shapes / nearest_f16(1.0 + abs(shapes)))), -8.0, 7.0) + 8.0
        high, low = (select(is_finite(each), step, 8.0) for each, step in zip(shapes, steps, strict=True))
        level = clamp(last * 0.5, -3.0, 3.0)
        trust = fma(level * fma(level, level, 27.0) / fma(level * level, 9.0, 27.0), 0.5, 0.5)
        return select(is_nan(last), -1.0, clamp(trust, 0.0, 1.0)), fma(high, 16.0, low).to(u32)

    def _block(self, corner: Value) -> None:
        thread, light = vector(local_index() % BLOCK, local_index() // BLOCK), Exposed(self.scene)
        pixel, present = corner + thread, Present(corner, self.rows, self.steepest)
        quads = _QUADS * self.rows // 2
        trusts, shapes, brights = (
            Shared(name, kind, quads) for name, kind in (("trusts", f32), ("shapes", u32), ("brights", u32))
        )
        earlier = pixel.to(f32) + 0.5 + self.scene.way_of_pixel(pixel)
        with when((at := local_index() - 2 * quads) < quads):
            trusts[at], shapes[at] = self._read_quad(corner // 2 + vector(at % _QUADS, at // _QUADS))
            brights[at] = 0
        present.stage(self.scene.color, light)
        old, kept = (Variable(vector(0.0, 0.0, 0.0, each)) for each in (0.0, 1.0))
        with when(is_usable(earlier)):
            colour = self.previous_history.bilinear(earlier)
            lumas = old_lumas(self.previous_lumas, light, earlier)
            with when(is_finite(fma(lumas[0], lumas[1], lumas[2] * lumas[3]) + fma(*rgb(colour)))):
                old.value, kept.value = lumas, colour
        barrier()

        quad, colour = thread[1] // 2 * _QUADS + thread[0] // 2, present.bilinear(thread)
        with when(colour[0] > 0.8):
            brights[quad] = 1024
        with when((trust := trusts[quad]) < 0.0):
            old.value, kept.value = vector(0.0, 0.0, 0.0, 0.0), vector(0.0, 0.0, 0.0, 1.0)
        barrier()

        # A fresh pixel has the weight 1, with which its trust has no effect.
        weight = kept.value[3]
        share, kept_share = (fma(each, 1.0 - weight, weight) for each in (trust, trust * trust))
        flags = select((trust < 0.25) & (share < 0.25), 512, 0) + select(share < 0.0200042724609375, 256, 0)
        entry = brights[quad] + shapes[quad] + flags + (FRAME.table * _ENTRIES if self.tables > 1 else 0)
        new = present.filtered(thread, Buffer("filters", u32x4)[entry])
        lumas, mixed = _mixed(old.value, rgb(kept.value), new, rgb(colour), share)
        self._store(light, pixel, lumas, mixed, colour[3], kept_share)

    def _store(
        self, light: Exposed, pixel: Value, lumas: Value, mixed: Value, alpha: Value, share: Value
    ) -> None:
        (x, y), luma = pixel, reduce(Value.__add__, lumas) * 0.25
        co, cg = vector(mixed[1], mixed[2]) * (luma / maximum(mixed[0], 1e-5))
        self.lumas.store_words(x, y, stored_lumas(lumas))

        # The chroma that is kept is limited so that no RGB value is negative.
        positive, most = maximum(luma, 0.0), maximum(-cg, cg + abs(co)) + 1e-5
        limit, weight = select(most > positive, positive / most, 1.0), clamp(share / (1.0 + share), 0.02, 1.0)
        self.history.store_words(x, y, _cut_words(vector(positive, limit * co, limit * cg, weight)))

        with when(is_within(pixel, FRAME.output)):
            shown = vector(luma + co - cg, luma + cg, luma - co - cg) * (light.up(luma) / light.exposure)
            if self.output.storage == "f32":  # The other kinds saturate as they are stored.
                shown = clamp(shown, -LARGEST_F16, LARGEST_F16)
            self.output.store(x, y, cut_f16(vector(*shown, alpha)))


def _mixed(old: Value, old_colour: Value, new: Filtered, colour: Value, share: Value) -> tuple[Value, Value]:
    """Blend the sub-pixels' lumas, and the colour."""
    is_good = is_finite(reduce(Value.__mul__, new.lumas) * colour[0])
    lumas = mix(old, select(is_good, new.lumas, 0.0), _blend(share, new.confidences))
    confidence = reduce(Value.__add__, new.confidences) * 0.25
    factor = _blend(fma(share, 0.89990234375, 0.0999755859375), confidence)
    return lumas, mix(old_colour, select(is_good, colour, 0.0), factor)
