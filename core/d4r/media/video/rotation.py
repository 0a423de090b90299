"""Turns frames upright, for results that cannot hold a rotation."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from d4r.media.video.clip import Clip, Timed
from d4r.media.video.filters import Filters
from d4r.media.video.formats import planar


def upright_clip(clip: Clip) -> Clip:
    if clip.is_transposed:
        steps = clip.storage.steps if len({*clip.storage.steps}) == 1 else (1, 1)
        storage = clip.storage._replace(steps=steps)
        clip = replace(clip, size=clip.size[::-1], pixel_aspect=1 / clip.pixel_aspect, storage=storage)
    return replace(clip, display_matrix=None)


def upright(frames: Iterable[Timed]) -> Iterator[Timed]:
    for clip, alike in groupby(frames, lambda each: each.clip):
        if not (matrix := clip.display_matrix):
            yield from alike
            continue
        across, down = (matrix[3], matrix[1]) if clip.is_transposed else (matrix[0], matrix[4])
        steps = (
            ["transpose=cclock_flip"] * clip.is_transposed + ["hflip"] * (across < 0) + ["vflip"] * (down < 0)
        )
        result, filters = upright_clip(clip), None
        for each in alike:
            frame = planar(each.frame)
            filters = filters or Filters(frame, *steps, "null")
            yield each._replace(frame=filters(frame)[0], clip=result)
