"""EXR files of luma and chroma, through OpenEXR."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d4r.media.pictures.bitmap import Bitmap, Header, Window
from d4r.media.pictures.decoders.common import check_size
from d4r.media.pictures.errors import DecodeError
from d4r.media.pictures.windows import around
from d4r.pixels import nearest


@dataclass
class ChromaDecoder:
    """An EXR whose colour is subsampled, which OpenImageIO refuses."""

    path: Path

    def header(self) -> Header:
        windows = next(self.frames()).windows
        assert windows
        return Header(windows[1].size, "float16")

    def frames(self) -> Generator[Bitmap, None, None]:
        import OpenEXR

        try:
            head = OpenEXR.File(str(self.path), header_only=True).header()
            data, display = (
                Window(int(low[0]), int(low[1]), int(high[0] - low[0] + 1), int(high[1] - low[1] + 1))
                for low, high in (head["dataWindow"], head["displayWindow"])
            )
            check_size(self.path, *around(data, display).size)
            if not {"Y", "RY", "BY"} <= {each.name for each in head["channels"]}:
                raise DecodeError("its channels cannot be read")
            channels = OpenEXR.File(str(self.path), separate_channels=True).channels()
            planes = {name: each.pixels.astype(np.float32)[..., None] for name, each in channels.items()}
            luma = planes["Y"]
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise DecodeError(str(error)) from None
        red, blue = ((nearest(planes[each], data.size) + 1) * luma for each in ("RY", "BY"))
        colour = np.dstack([red, (luma - 0.2126 * red - 0.0722 * blue) / 0.7152, blue])
        yield Bitmap(colour, planes.get("A"), "A" in planes, windows=(data, display))
