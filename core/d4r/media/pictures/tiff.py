"""TIFF's pages and tags. tifffile writes them."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import compress
from mmap import ACCESS_READ, mmap
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from d4r.media.pictures import exif
from d4r.media.pictures.bitmap import Bitmap, converted
from d4r.media.pictures.formats import WRITABLE
from d4r.media.pictures.metadata import Metadata
from d4r.media.pictures.streaming import encode

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_XMP, _PHOTOSHOP, _ICC = 700, 34377, 34675
_DESCRIPTIVE = {269, 270, 271, 272, 285, 305, 306, 315, 316, 18246, 18249, 33432, *range(40091, 40096)}
_DESCRIPTIVE |= {exif.EXIF, exif.GPS}
_GEOMETRY = {exif.ORIENTATION, exif.X_RESOLUTION, exif.Y_RESOLUTION, exif.RESOLUTION_UNIT}
_NOT_A_PAGE = 0b101
"""These bits of a directory's type mark a reduced copy and a mask."""
_LARGEST_PLAIN = 3 << 30
_STRIP_ROWS = 32
_JPEG = 7


class Page(NamedTuple):
    number: int
    metadata: Metadata
    has_alpha: bool
    """True if the first extra sample is declared to be alpha, or is not declared at all."""
    is_premultiplied: bool
    is_grey: bool


def read_pages(file: BinaryIO) -> list[Page]:
    pages, others = list[Page](), list[Page]()
    with mmap(file.fileno(), 0, access=ACCESS_READ) as content:
        layout = exif.Layout.of(content)
        for number, (entries, _) in enumerate(exif.chain(content)):
            values = {tag: each.value for tag, each in entries.items()}
            kept = {tag: entries[tag] for tag in entries.keys() & (_DESCRIPTIVE | _GEOMETRY)}
            metadata = Metadata(
                profile=values.get(_ICC),
                exif=exif.block_of(content, kept) if kept else b"",
                xmp=values.get(_XMP, b""),
                iptc=values.get(exif.IPTC, b""),
                is_lossy=layout.number(values.get(259, b"")) in (6, _JPEG),
                format="tiff",
            ).with_resources(values.get(_PHOTOSHOP, b""))
            extra = layout.number(values[338][:2]) if 338 in values else 2
            is_other = layout.number(values.get(254, b"")) & _NOT_A_PAGE
            is_grey = layout.number(values.get(262, b"")) < 2
            (others if is_other else pages).append(Page(number, metadata, extra > 0, extra == 1, is_grey))
    return pages or others[:1]


def _strips(page: Bitmap, sample: str, order: str, *, quality: int | None) -> Iterator[bytes]:
    planes = [*page.planes, *(each.values for each in page.further)]
    for first in range(0, page.size[1], _STRIP_ROWS):
        strip = np.dstack([converted(each[first : first + _STRIP_ROWS], sample) for each in planes])
        if quality:
            pieces: list[bytes] = []
            encode(Bitmap(strip), sample, "jpegsave", pieces.append, Q=quality, subsample_mode="off")
            yield b"".join(pieces)
            continue
        if strip.dtype.kind == "u":
            strip[:, 1:] -= strip[:, :-1].copy()
        yield zlib.compress(strip.astype(strip.dtype.newbyteorder("<" if order == "<" else ">")).data)


def _tags(writer: Any, metadata: Metadata, layout: exif.Layout) -> list[tuple[int | str, int, int, Any]]:
    """Write the directories below a page's own, and return the tags of that."""
    block, file = metadata.exif, writer.filehandle
    entries = exif.main_entries(block) if exif.Layout.of(block).order == layout.order else {}
    entries = {tag: entries[tag] for tag in entries.keys() & _DESCRIPTIVE}
    if (start := file.seek(0, 2)) == 8 and entries:
        file.write(block[8:] + bytes(len(block) % 2))  # Here all its offsets hold, a maker note's too.
    else:
        entries, content = exif.moved(block, entries, layout, start + start % 2)
        file.write(bytes(start % 2) + content)
    blocks = {_XMP: metadata.whole_xmp, _PHOTOSHOP: metadata.photoshop and metadata.resources}
    entries |= {tag: exif.Entry(1, each) for tag, each in blocks.items() if each}
    entries |= {exif.IPTC: exif.Entry(exif.UNDEFINED, metadata.iptc)} if metadata.iptc else {}
    names = {exif.EXIF: "ExifTag", exif.GPS: "GPSTag"}  # tifffile takes these two only by name.
    return [
        (names[tag], each.kind, 1, layout.number(each.value))
        if tag in names
        else (tag, each.kind, each.length, each.value)
        for tag, each in entries.items()
    ]


def write(file: BinaryIO, pages: Sequence[Bitmap], samples: Sequence[str], quality: int | None) -> None:
    """With a quality, pages that JPEG can hold are compressed so."""
    import tifffile

    folded = [page.metadata.with_text_folded() for page in pages]
    counts = [sum(each.shape[2] for each in page.planes) + len(page.further) for page in pages]
    total = sum(
        page.size[0] * page.size[1] * count * np.dtype(sample).itemsize
        for page, count, sample in zip(pages, counts, samples, strict=True)
    )
    layout = exif.Layout(exif.Layout.of(folded[0].exif or b"II").order, total > _LARGEST_PLAIN)
    in_jpeg = []
    with tifffile.TiffWriter(file, bigtiff=layout.is_big, byteorder=layout.order, ome=False) as writer:
        for page, metadata, count, sample in zip(pages, folded, counts, samples, strict=True):
            extras = ["assocalpha" if page.is_premultiplied else "unassalpha"] * (page.alpha is not None)
            extras += ["unspecified"] * len(page.further)
            fits_jpeg = sample == "uint8" and not extras and page.size[0] <= WRITABLE[".jpg"].longest_side
            lossy, density = quality if fits_jpeg else None, metadata.density
            in_jpeg.append(bool(lossy))
            is_grey = page.colour.shape[2] == 1
            writer.write(
                _strips(page, sample, layout.order, quality=lossy),
                shape=(page.size[1], page.size[0], *[count] * (count > 1)),
                dtype=sample,
                photometric="minisblack" if is_grey else "ycbcr" if lossy else "rgb",
                planarconfig="contig" if count > 1 else None,
                extrasamples=extras or None,
                rowsperstrip=_STRIP_ROWS,
                compression="zlib",
                subsampling=(1, 1) if lossy and not is_grey else None,
                predictor=sample.startswith("uint") and not lossy,
                iccprofile=metadata.profile,
                resolution=density and density[:2],
                resolutionunit="inch" if density and density.is_per_inch else "none",
                extratags=[(*each, False) for each in _tags(writer, metadata, layout)],
                software=False,
                metadata=None,
            )
    if any(in_jpeg):  # tifffile names only a compression that it could do itself.
        file.seek(0)
        with tifffile.TiffFile(file, mode="r+") as written:
            for each in compress(written.pages, in_jpeg):
                each.tags["Compression"].overwrite(_JPEG)
