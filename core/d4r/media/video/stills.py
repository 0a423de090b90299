"""Picture files as the frames of a video, and a video's frames as pictures. Floats are linear light."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av
import numpy as np

from d4r.errors import InputError
from d4r.media.alpha import premultiply, unpremultiply
from d4r.media.pictures import Bitmap, Format, read_picture
from d4r.media.pictures.bitmap import converted
from d4r.media.pictures.metadata import Density, Metadata
from d4r.media.srgb import light_of, srgb_of
from d4r.media.threads import overlapped
from d4r.media.video.clip import Clip, Timed, tick_of
from d4r.media.video.damage import Damage
from d4r.media.video.fields import Fields
from d4r.media.video.formats import FULL, RGB, UNKNOWN, Storage, Tags, is_opaque, planes_of
from d4r.media.video.survey import SAMPLES, Survey, with_fields
from d4r.reference import to_unit

_TAGS = Tags(RGB, FULL, UNKNOWN, UNKNOWN, "left")
_RUN, _BETWEEN_RUNS = 30, 150
"""Fields are looked at in runs of so many pictures, which start at least so many apart."""


def _frame_of(picture: Bitmap) -> tuple[av.VideoFrame, Storage]:
    colour, alpha, *_ = picture
    if alpha is not None and picture.is_premultiplied:
        unpremultiply(colour, alpha)
    storage = Storage(8 if colour.dtype == np.uint8 else 16, (1, 1), True, alpha is not None)
    colour = srgb_of(colour) if colour.dtype.kind == "f" else colour
    channels = [*np.moveaxis(np.broadcast_to(colour, (*colour.shape[:2], 3)), 2, 0)]
    frame = av.VideoFrame(*picture.size, storage.name)
    for plane, values in zip(
        planes_of(frame), channels + ([] if alpha is None else [alpha[..., 0]]), strict=True
    ):
        plane[...] = converted(values, plane.dtype.name)
    return frame, storage


def _pixel_aspect(density: Density | None) -> Fraction:
    """FFmpeg writes and reads a pixel's width and height in place of densities that have no unit."""
    if not density or min(density[:2]) <= 0:
        return Fraction(1)
    ratio = Fraction(density.across / density.down).limit_denominator(10_000)
    return 1 / ratio if density.is_per_inch else ratio


def pixel_format(source: Storage, form: Format) -> str:
    """Return the planar format in which the device is to deliver such pictures."""
    is_deep = form.samples[0] != "uint8" or (source.bits > 8 and len(form.samples) > 1)
    return Storage(16 if is_deep else 8, (1, 1), True, source.has_alpha and form.has_alpha).name


def picture_of(each: Timed, form: Format) -> Bitmap:
    planes, aspect = planes_of(each.frame), each.clip.pixel_aspect
    colour, alpha = np.dstack(planes[:3]), planes[3][..., None] if planes[3:] else None
    if is_linear := form.name == "openexr":
        colour, alpha = light_of(to_unit(colour)), None if alpha is None else to_unit(alpha)
        if alpha is not None:
            premultiply(colour, alpha)
    density = None if aspect == 1 else Density(aspect.numerator, aspect.denominator, is_per_inch=False)
    return Bitmap(colour, alpha, is_linear, Metadata(density=density))


class Stills:
    """It answers as a `Source` does. A picture that cannot be read is damage, and leaves a gap."""

    codec, origin, is_pipe = "", 0.0, False

    def __init__(self, name: Path, files: Sequence[Path], rate: Fraction) -> None:
        self.name, self.files, self.damage = name, list(files), Damage()
        self._rate, self._tick = rate, tick_of(1 / rate, rate)
        self._ticks = int(1 / (rate * self._tick))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def _read(self, number: int) -> Timed | InputError:
        try:
            picture = read_picture(self.files[number])
        except InputError as error:
            self.damage.add(f"picture {self.files[number].name}", float(number / self._rate))
            return error
        frame, storage = _frame_of(picture)
        clip = Clip(
            picture.size, storage, _TAGS, self._tick, self._rate, _pixel_aspect(picture.metadata.density)
        )
        return Timed(frame, number * self._ticks, self._ticks, clip)

    def _all(self, numbers: range) -> Iterator[Timed | InputError]:
        def bytes_of(number: int) -> int:
            with suppress(OSError):
                return 8 * self.files[number].stat().st_size
            return 0

        with closing(overlapped(self._read, numbers, bytes_of)) as read:
            yield from read

    def frames(
        self, key: int | None = None, *, may_seek: bool = False, other: Callable[[Any], object] | None = None
    ) -> Iterator[Timed]:
        return self._readable(range(key or 0, len(self.files)))

    def _readable(self, numbers: range) -> Iterator[Timed]:
        return (each for each in self._all(numbers) if isinstance(each, Timed))

    def survey(self, fields: Fields | None) -> Survey:
        count, clips, is_clear, failure = len(self.files), Counter[Clip](), False, None
        for each in self._all(range(0, count, -(-count // SAMPLES))):
            if isinstance(each, InputError):
                failure = failure or each
            else:
                clips[each.clip] += 1
                is_clear |= not is_opaque(each.frame)
        if failure and not clips:
            raise failure
        if count > SAMPLES and not is_clear and any(each.storage.has_alpha for each in clips):
            is_clear = not all(is_opaque(each.frame) for each in self.frames())
        storage = Storage(max(each.storage.bits for each in clips), (1, 1), True, is_clear)
        times = range(0, count * self._ticks, self._ticks)
        survey = Survey(
            replace(clips.most_common(1)[0][0], storage=storage),
            is_uniform=len({each.size for each in clips}) == 1,
            times=times,
            keys={time: number for number, time in enumerate(times)},
        )
        starts = range(0, count, max(count // SAMPLES, _BETWEEN_RUNS))
        runs = (self._readable(range(count)[start : start + _RUN]) for start in starts)
        return with_fields(survey, fields, runs) if fields else survey
