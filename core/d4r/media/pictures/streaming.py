"""Encodes PNG and JPEG with libvips, which needs no copy of the pixels and leaves the writing to Python."""

from collections.abc import Callable
from typing import Any

import numpy as np

from d4r.errors import Error
from d4r.media.pictures.bitmap import Bitmap, converted

_SPACES = {(1, "uint8"): "b-w", (1, "uint16"): "grey16", (3, "uint8"): "srgb", (3, "uint16"): "rgb16"}


def encode(
    picture: Bitmap, sample: str, saver: str, write: Callable[[bytes], object], **options: Any
) -> None:
    """Hand a file without metadata to `write`, piece by piece."""
    import pyvips

    pyvips.cache_set_max(0)  # Otherwise it would keep the pixels alive.
    arrays = [np.ascontiguousarray(converted(each, sample)) for each in picture.planes]
    kind = "uchar" if sample == "uint8" else "ushort"
    image, *alpha = (
        pyvips.Image.new_from_memory(each.data, *picture.size, each.shape[2], kind) for each in arrays
    )
    image = image.bandjoin(alpha[0]) if alpha else image
    failures: list[BaseException] = []

    def take(piece: Any) -> int:
        try:
            write(bytes(piece))
        except BaseException as error:  # No exception can pass through the library.
            failures.append(error)
            return -1
        return len(piece)

    target = pyvips.TargetCustom()
    target.on_write(take)
    try:
        image = image.copy(interpretation=_SPACES[picture.colour.shape[2], sample])
        getattr(image, f"{saver}_target")(target, keep="none", **options)
    except pyvips.Error as error:
        failures.append(Error(f"the picture could not be encoded: {error.message}"))
    if failures:
        raise failures[0]
