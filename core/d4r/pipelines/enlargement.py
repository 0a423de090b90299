"""How a picture's colour, alpha, further channels and windows go through the engine."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from d4r.engine.mending import mended
from d4r.media.alpha import confine, premultiply, ranges, replace_hidden, sharpen, unpremultiply
from d4r.media.pictures import (
    Bitmap,
    Channel,
    Format,
    bands,
    windows,
)
from d4r.media.pictures.bitmap import nearest
from d4r.pipelines.floats import light_of

if TYPE_CHECKING:
    from d4r.pipelines.picture import RunContext


def is_grey(colour: NDArray[Any]) -> bool:
    return all((colour[rows] == colour[rows, :, :1]).all() for rows in bands(colour))


class Enlargement:
    """One frame or page on its way through the engine. It keeps no colour of the source's."""

    def __init__(
        self, context: "RunContext", picture: Bitmap, form: Format, values: Mapping[str, Any]
    ) -> None:
        self._context, self._form, self._windows = context, form, picture.windows
        self._keeps_window = form.name == "openexr" and not context.has_effects
        if self._keeps_window:
            picture = windows.extended(picture)
        elif picture.windows and form.name == "openexr":
            picture = windows.within(picture, windows.around(*picture.windows))
        else:
            picture = windows.displayed(picture)
        engine, model, (colour, alpha, *_) = context.engine, context.engine.model, picture
        colour, alpha = mended(colour), None if alpha is None else mended(alpha)
        self._size = picture.size
        further = picture.further if form.several == "pages" else ()
        masks = [each.values for each in further if not self._is_discrete(each)]
        self._source = picture._replace(colour=colour[:0].copy(), alpha=None, further=further)
        self._alpha = None
        if alpha is not None:
            glow = unpremultiply(colour, alpha) if picture.is_premultiplied else None
            if model.input_channels == 4:
                colour = np.dstack([np.broadcast_to(colour, (*colour.shape[:2], 3)), alpha])
            else:
                replace_hidden(colour, alpha)
            masks += [alpha] if model.output_channels != 4 else []
            masks += [] if glow is None else list(np.moveaxis(glow, 2, 0))
            if context.sharpens_alpha and alpha.min() < alpha.max():
                self._alpha = alpha.copy()
                masks += ranges(alpha) if context.moves_pixels else []  # They must move as alpha does.
        self._was_grey = colour.shape[2] == 1
        if self._was_grey and context.may_tint:
            colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
        self.frames = [engine.prepare(colour, values, masks=masks, light=light_of(model, colour))]
        if self._alpha is not None:
            self.frames.append(engine.prepare(self._alpha, values, is_alpha=context.has_effects))

    def _is_discrete(self, channel: Channel) -> bool:
        """Between two depths or two objects' numbers lies nothing to interpolate."""
        is_named = re.search(r"(^|\.)z$|depth|crypto|(^|[._])id$", channel.name, re.IGNORECASE)
        return bool(is_named or channel.stored == "uint") and not self._context.has_effects

    def result(self) -> Bitmap:
        source, (frame, *sharp) = self._source, self.frames
        colour, masks = frame.result(), list(frame.masks())
        size = colour.shape[1], colour.shape[0]
        further = tuple(
            each._replace(values=nearest(each.values, size) if self._is_discrete(each) else masks.pop(0))
            for each in source.further
        )
        if colour.shape[2] == 4:
            colour, masks = colour[..., :3], [colour[..., 3:], *masks]
        if self._alpha is not None and self._context.moves_pixels:
            *masks, least, most = masks
            confine(masks[0], sharp[0].result()[..., :1], least, most)
        elif self._alpha is not None:
            sharpen(masks[0], sharp[0].result()[..., :1], self._alpha)
        alpha, glows = masks[0] if masks else None, masks[1:]
        if self._was_grey and is_grey(colour):
            colour = colour[..., :1]
        metadata = source.metadata.resized(self._size, size)
        picture = source._replace(colour=colour, alpha=alpha, metadata=metadata, further=further)
        picture = self._composited(picture, glows)
        if not (self._windows and source.windows):
            return picture
        canvas = source.windows[0]
        data, display, whole = (windows.scaled(each, canvas, size) for each in (*self._windows, canvas))
        picture = picture._replace(windows=(whole, display))
        return windows.within(picture, data) if self._keeps_window else picture

    def _composited(self, picture: Bitmap, glows: Sequence[NDArray[Any]]) -> Bitmap:
        """Combine colour and alpha as the format wants them."""
        (colour, alpha, *_), form = picture, self._form
        if alpha is None:
            return picture
        multiplies = form.name == "openexr" or (form.name == "tiff" and picture.is_premultiplied)
        if alpha.dtype.kind == "f":
            alpha.clip(0, 1, out=alpha)
        if multiplies:
            premultiply(colour, alpha)
            for channel in range(colour.shape[2] if glows else 0):
                colour[..., channel] += glows[channel % len(glows)][..., 0].clip(0)
        if form.has_alpha:
            return picture._replace(is_premultiplied=multiplies)
        background = self._context.settings.background
        if colour.shape[2] == 1 and len({*background}) > 1:
            colour = colour.repeat(3, axis=2)
        premultiply(colour, alpha, background[: colour.shape[2]])
        return picture._replace(colour=colour, alpha=None, is_premultiplied=False)
