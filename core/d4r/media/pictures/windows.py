"""An EXR stores a window of pixels, which may be a part of the frame that it displays, or overhang it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d4r.media.pictures.bitmap import Bitmap, Window


def _mapped(picture: Bitmap, change: Callable[[NDArray[Any]], NDArray[Any]], data: Window) -> Bitmap:
    assert picture.windows
    return picture._replace(
        colour=change(picture.colour),
        alpha=None if picture.alpha is None else change(picture.alpha),
        further=tuple(each._replace(values=change(each.values)) for each in picture.further),
        windows=(data, picture.windows[1]),
    )


def within(picture: Bitmap, window: Window) -> Bitmap:
    """Crop the picture to a window. What it does not cover is zero."""
    if not picture.windows or (data := picture.windows[0]) == window:
        return picture

    def placed(plane: NDArray[Any]) -> NDArray[Any]:
        result = np.zeros((window.height, window.width, plane.shape[2]), plane.dtype)
        result[window.shared(data)] = plane[data.shared(window)]
        return result

    return _mapped(picture, placed, window)


def displayed(picture: Bitmap) -> Bitmap:
    return within(picture, picture.windows[1]) if picture.windows else picture


def around(first: Window, second: Window) -> Window:
    left, top = min(first.left, second.left), min(first.top, second.top)
    right = max(each.left + each.width for each in (first, second))
    bottom = max(each.top + each.height for each in (first, second))
    return Window(left, top, right - left, bottom - top)


def extended(picture: Bitmap) -> Bitmap:
    """Repeat the edges until the frame is covered, so that a network sees no false border."""
    if not picture.windows or (data := picture.windows[0]) == (whole := around(*picture.windows)):
        return picture
    rows, columns = whole.shared(data)
    margins = ((rows.start, whole.height - rows.stop), (columns.start, whole.width - columns.stop), (0, 0))
    return _mapped(picture, lambda plane: np.pad(plane, margins, "edge"), whole)


def scaled(window: Window, canvas: Window, size: tuple[int, int]) -> Window:
    """Return where a window lies once the canvas has this size."""
    x, y = size[0] / canvas.width, size[1] / canvas.height
    left, top = round((window.left - canvas.left) * x), round((window.top - canvas.top) * y)
    width = round((window.left + window.width - canvas.left) * x) - left
    height = round((window.top + window.height - canvas.top) * y) - top
    return Window(round(canvas.left * x) + left, round(canvas.top * y) + top, max(width, 1), max(height, 1))
