"""Encodes PNG, JPEG and AVIF with libvips, which needs no copy of the pixels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from d4r.errors import Error
from d4r.media.pictures.bitmap import Bitmap, converted

_SPACES = {(1, "uint8"): "b-w", (1, "uint16"): "grey16", (3, "uint8"): "srgb", (3, "uint16"): "rgb16"}


def encode(
    picture: Bitmap,
    sample: str,
    saver: str,
    write: Callable[[bytes], object],
    blocks: Mapping[str, bytes] = {},
    keep: str = "none",
    **options: Any,
) -> None:
    """Hand a file to `write`, piece by piece. `blocks` and `keep` are its metadata, by libvips's names."""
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
        for name, block in blocks.items():
            image.set_type(pyvips.GValue.blob_type, name, block)
        getattr(image, f"{saver}_target")(target, keep=keep, **options)
    except pyvips.Error as error:
        failures.append(Error(f"the picture could not be encoded: {error.message}"))
    if failures:
        raise failures[0]
