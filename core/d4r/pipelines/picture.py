"""One picture, from its file to its result's."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from d4r.engine.engine import Engine
from d4r.engine.frames import Frame
from d4r.engine.mending import mended
from d4r.errors import InputError
from d4r.files import check_destination
from d4r.graph import Cnn2Layer, Effects
from d4r.media.alpha import premultiply, replace_hidden, unpremultiply
from d4r.media.amending import LONGEST_JPEG_XMP
from d4r.media.pictures import Bitmap, bands, read_header, read_picture, writable_format, write_picture
from d4r.pipelines import Report, Settings
from d4r.pipelines.floats import light_of

if TYPE_CHECKING:
    from d4r.pipelines.cluster import Cluster

_BITS = {"uint8": "8 bits", "uint16": "16 bits, from 0 to 1"}


class RunContext:
    """What all the files of a run share. With a cluster, the engine only checks them."""

    def __init__(
        self, engine: Engine, settings: Settings, report: Report, cluster: "Cluster | None" = None
    ) -> None:
        self.engine, self.settings, self.report, self.cluster = engine, settings, report, cluster
        graph = engine.model.graph
        self.extra_inputs = _further_pictures(engine, settings.extra_inputs)
        engine.named_values.read(settings.values)
        self.may_tint = graph.input_channels > 1 and any(
            isinstance(each.op, Effects | Cnn2Layer) for each in graph.nodes
        )

    def check_destination(self, source: Path, output: Path) -> None:
        inputs = (source, *self.settings.protected, *self.settings.extra_inputs.values())
        check_destination(output, overwrite=self.settings.overwrite, sources=inputs)


def _further_pictures(engine: Engine, paths: Mapping[str, Path]) -> dict[str, NDArray[Any]]:
    graph, pictures = engine.model.graph, {}
    for name in {*graph.inputs[1:]} - graph.optional - paths.keys():
        raise InputError(f"this needs a second picture; give it with --{name}")
    for name, path in paths.items():
        if name not in graph.inputs:
            raise InputError(f"--{name} does not apply to this model; leave it out")
        colour = read_picture(path).colour
        pictures[name] = colour[..., :1] if _is_grey(colour) else colour
    return pictures


def _is_grey(colour: NDArray[Any]) -> bool:
    return all((colour[rows] == colour[rows, :, :1]).all() for rows in bands(colour))


class PictureTask:
    """Making one checks all that the header shows. `read` and `write` may be called in any thread."""

    frame: Frame

    def __init__(self, context: RunContext, source: Path, output: Path, suffix: str) -> None:
        self._context, self.source, self.output = context, source, output
        self._header = read_header(source)
        self.size = context.engine.sizing.of(*self._header.size)
        self._form = writable_format(suffix, self.size, output)
        context.check_destination(source, output)

    @property
    def bytes(self) -> int:
        """It holds about so many until it is written."""
        return (
            (math.prod(self._header.size) + math.prod(self.size)) * 4 * np.dtype(self._header.sample).itemsize
        )

    def read(self) -> None:
        context, model = self._context, self._context.engine.model
        picture = read_picture(self.source)
        colour, alpha, self._is_premultiplied, self._metadata = picture
        colour, alpha = mended(colour), None if alpha is None else mended(alpha)
        for note in self._notes(picture):
            context.report.note(f"{self.source}: {note}")
        masks = []
        if alpha is not None:
            glow = unpremultiply(colour, alpha) if picture.is_premultiplied else None
            if model.input_channels == 4:
                colour = np.dstack([np.broadcast_to(colour, (*colour.shape[:2], 3)), alpha])
            else:
                replace_hidden(colour, alpha)
            masks += [alpha] if model.output_channels != 4 else []
            masks += [] if glow is None else list(np.moveaxis(glow, 2, 0))
        self._was_grey = colour.shape[2] == 1
        if self._was_grey and context.may_tint:
            colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
        self.frame = context.engine.prepare(
            colour,
            {**context.settings.values, **context.extra_inputs},
            masks=masks,
            light=light_of(model, colour),
        )
        self.frame.is_deep |= self._header.sample == "float32"

    def _notes(self, picture: Bitmap) -> Iterator[str]:
        form, sample = self._form, self._header.sample
        if self._header.is_animated:
            yield "only its first frame or page is used"
        if picture.alpha is not None and not form.has_alpha:
            code = "".join(f"{round(each * 255):02x}" for each in self._context.settings.background)
            shown = "white" if code == "ffffff" else f"#{code}"
            yield f"JPEG has no transparency, so it is flattened on {shown}; see --background"
        if sample not in ("uint8", *form.samples) and form.samples[-1] in _BITS:
            yield f"{form.name} holds only {_BITS[form.samples[-1]]}; .tif or .exr would keep all"
        if form.name == "jpegxl" and (picture.metadata.attributes or picture.metadata.xmp):
            yield "of its metadata, only the colour profile goes into JPEG XL"
        if form.name == "jpeg" and len(picture.metadata.xmp or b"") > LONGEST_JPEG_XMP:
            yield "its XMP is too long for JPEG, which gets only the common fields"

    def write(self) -> None:
        colour, masks, form = self.frame.result(), self.frame.masks(), self._form
        del self.frame
        if colour.shape[2] == 4:
            colour, masks = colour[..., :3], [colour[..., 3:], *masks]
        alpha, *glows = masks or [None]
        if self._was_grey and _is_grey(colour):
            colour = colour[..., :1]
        multiplies = alpha is not None and (
            form.name == "openexr" or (form.name == "tiff" and self._is_premultiplied)
        )
        if alpha is not None and alpha.dtype.kind == "f":
            alpha.clip(0, 1, out=alpha)
        if alpha is not None and multiplies:
            premultiply(colour, alpha)
            for channel in range(colour.shape[2] if glows else 0):
                colour[..., channel] += glows[channel % len(glows)][..., 0].clip(0)
        if alpha is not None and not form.has_alpha:
            background = self._context.settings.background
            if colour.shape[2] == 1:
                colour, background = (
                    (colour.repeat(3, axis=2), background)
                    if len({*background}) > 1
                    else (colour, background[:1])
                )
            premultiply(colour, alpha, background)
            alpha = None
        fits_half = (
            self._header.sample == "float16" and max(-colour.min(), colour.max()) <= np.finfo(np.float16).max
        )
        picture = Bitmap(colour, alpha, multiplies, self._metadata)
        write_picture(
            self.output,
            picture,
            form,
            quality=self._context.settings.quality,
            sample="float16" * bool(fits_half),
        )


def run_picture(context: RunContext, source: Path, output: Path, suffix: str) -> tuple[int, int]:
    """Return the result's size."""
    task = PictureTask(context, source, output, suffix)
    task.read()
    with context.report.progress("picture", None):
        context.engine.submit(task.frame).result()
    task.write()
    return task.size
