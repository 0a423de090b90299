"""Calls into OpenImageIO, which decodes most stills and encodes EXR and JPEG XL."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import OpenImageIO

from d4r.errors import first_line
from d4r.media.pictures import jxl
from d4r.media.pictures.bitmap import Bitmap, Window, converted
from d4r.media.pictures.errors import DecodeError
from d4r.media.pictures.metadata import Density, Metadata, decoded
from d4r.pixels import bands

_TYPE_NAMES = {"uint8": "uint8", "uint16": "uint16", "float16": "half", "float32": "float"}
_OF_THE_FILE = re.compile(
    r"(oiio|tiff|jpeg|jpeg2000|jpegxl|png|openexr|webp|bmp|gif|targa|dpx|pnm|hdr|psd|dds|ICCProfile):.*|"
    r"thumbnail.*|compression|planarconfig|textureformat|wrapmodes|Orientation|CICP|ICCProfile|"
    r".Resolution|ResolutionUnit|(Exif:)?(Image(Width|Length|Height)|Pixel.Dimension|YCbCr.*|"
    r"Subject(Area|Location))",
    re.IGNORECASE,
)
"""Its attributes for how the pixels were stored, or for where things lay among them."""
_SHORTEST_JXL = 128
_INCHES = {"in": 1, "inch": 1, "cm": 2.54, "mm": 25.4, "m": 0.0254}


def complaint(source: Any) -> str:
    """Take the pending error of OpenImageIO or of one of its files. It may quote a damaged file's bytes."""
    try:
        return str(source.geterror())
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")


@contextmanager
def _native_name(path: Path) -> Iterator[str]:
    """OpenImageIO takes only UTF-8, and reads options after a question mark."""
    name = str(path.absolute())
    if "?" not in name and name.encode(errors="ignore").decode() == name:
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder) / f"picture{path.suffix if path.suffix[1:].isalnum() else ''}"
        link.symlink_to(name)
        yield str(link)


@contextmanager
def _long_enough(path: Path) -> Iterator[Path]:
    """OpenImageIO does not recognise a very short JPEG XL file."""
    content = path.read_bytes() if path.stat().st_size < _SHORTEST_JXL else b""
    if not content.startswith((jxl.CODESTREAM, jxl.CONTAINER)):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (padded := Path(folder) / "picture.jxl").write_bytes(jxl.padded(content, _SHORTEST_JXL))
        yield padded


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    wishes = OpenImageIO.ImageSpec()
    wishes["oiio:UnassociatedAlpha"] = 1
    with _long_enough(path) as readable, _native_name(readable) as name:
        file = OpenImageIO.ImageInput.open(name, wishes)
        if file is None:
            raise DecodeError(complaint(OpenImageIO))
        with closing(file):
            try:
                yield file
            finally:
                complaint(file)  # An error that nobody takes is printed.


def sample_of(kind: object) -> str:
    return next((ours for ours, its in _TYPE_NAMES.items() if its == str(kind)), "float32")


def windows_of(spec: Any) -> tuple[Window, Window]:
    data = Window(spec.x, spec.y, spec.width, spec.height)
    return data, Window(spec.full_x, spec.full_y, spec.full_width, spec.full_height)


def legible(value: Any) -> Any:
    """OpenImageIO gives bytes that are not UTF-8 as surrogates, and does not take them back."""
    if isinstance(value, tuple):
        return tuple(map(legible, value))
    return decoded(value.encode(errors="surrogateescape")) if isinstance(value, str) else value


def described(spec: Any, blocks: Metadata | None) -> Metadata:
    """Add the attributes to a file's blocks. In a format without blocks, they are all there is."""
    attributes = {}
    for each in spec.extra_attribs:
        with suppress(UnicodeDecodeError):  # Such text is in the blocks as it was.
            if not _OF_THE_FILE.fullmatch(each.name) and each.value is not None:
                attributes[legible(each.name)] = (each.type, legible(each.value))
    if blocks is None:
        inches = _INCHES.get(spec.get_string_attribute("ResolutionUnit"), 0)
        x, y = (spec.get_float_attribute(f"{axis}Resolution") * inches for axis in "XY")
        text = {name: value for name, (_, value) in attributes.items() if isinstance(value, str) and value}
        blocks = Metadata(text=text, density=Density(x, y) if 0 < x < 1e9 and 0 < y < 1e9 else None)
    profile = spec.getattribute("ICCProfile")
    profile = blocks.profile or (None if profile is None else bytes(profile))
    return replace(blocks, attributes=attributes, profile=profile)


def _spec(picture: Bitmap, sample: str, form: str) -> Any:
    metadata, count = picture.metadata, picture.colour.shape[2]
    own = [*("Y" if count == 1 else "RGB"), *"A" * (picture.alpha is not None)]
    own = list(picture.names) if len(picture.names) == len(own) else own
    spec = OpenImageIO.ImageSpec(*picture.size, len(own) + len(picture.further), _TYPE_NAMES[sample])
    spec.channelnames = (*own, *(each.name for each in picture.further))
    spec.alpha_channel = -1 if picture.alpha is None else count
    spec["oiio:UnassociatedAlpha"] = int(not picture.is_premultiplied)
    if profile := metadata.profile:
        spec.attribute("ICCProfile", f"uint8[{len(profile)}]", np.frombuffer(profile, np.uint8))
    if form != "openexr":
        return spec
    if picture.further:
        kinds = [each.stored if each.stored in ("half", "uint") else "float" for each in picture.further]
        spec.channelformats = tuple(map(OpenImageIO.TypeDesc, [_TYPE_NAMES[sample]] * len(own) + kinds))
    if picture.windows:
        (spec.x, spec.y, *_), (spec.full_x, spec.full_y, spec.full_width, spec.full_height) = picture.windows
    for name, text in metadata.text.items():
        spec.attribute(name, text.partition("\0")[0])
    for name, (kind, value) in metadata.attributes.items():
        spec.attribute(name, kind, value)
    if metadata.density and metadata.density.is_per_inch:
        spec["XResolution"], spec["YResolution"] = map(float, metadata.density[:2])
        spec["ResolutionUnit"] = "in"
    return spec


def write(
    path: Path, parts: Sequence[Bitmap], samples: Sequence[str], form: str, quality: int | None
) -> None:
    specs = [_spec(part, sample, form) for part, sample in zip(parts, samples, strict=True)]
    if quality:
        specs[0]["compression"] = f"{form}:{quality}"
    file, is_written = OpenImageIO.ImageOutput.create(form), True
    with _native_name(path) as name:
        try:
            for number, (part, spec) in enumerate(zip(parts, specs, strict=True)):
                how = (spec, "AppendSubimage") if number else (tuple(specs) if parts[1:] else spec,)
                is_written = is_written and file.open(name, *how)
                planes = [*part.planes, *(each.values for each in part.further)]
                common = "float32" if part.further else part.colour.dtype.name
                for rows in bands(part.colour):
                    pixels = np.ascontiguousarray(
                        np.dstack([converted(each[rows], common) for each in planes])
                    )
                    first, end = spec.y + rows.start, spec.y + rows.stop
                    is_written = is_written and file.write_scanlines(first, end, 0, pixels)
        finally:
            is_closed = file.close()
    if not (is_closed and is_written and _reads_back(path, parts)):
        raise OSError(f"{first_line(complaint(file) or 'it came out damaged')}; is the disk full?")


def _reads_back(path: Path, parts: Sequence[Bitmap]) -> bool:
    """OpenImageIO overlooks a write that fails as it closes the file."""
    try:
        with opened(path) as file:
            for number, part in enumerate(parts):
                top = part.windows[0].top if part.windows and file.format_name() == "openexr" else 0
                for rows in bands(part.colour):
                    if file.read_scanlines(number, 0, top + rows.start, top + rows.stop, 0, 0, 1) is None:
                        return False
            return not complaint(file)
    except DecodeError:
        return False
