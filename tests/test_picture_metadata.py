"""Metadata travels as blocks, and only what the enlargement changes is rewritten."""

import io
import struct
from pathlib import Path

import brotli
import numpy as np
import pytest
from PIL import Image, ImageCms, IptcImagePlugin
from PIL.PngImagePlugin import PngInfo

from d4r import InputError
from d4r.media.pictures import Bitmap, exif, jxl, read_picture, write_picture
from d4r.media.pictures.boxes import boxed
from d4r.media.pictures.metadata import Metadata
from helpers import d4r_command

TEAL = Image.new("RGB", (16, 8), "teal")
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
CAMERA = {34855: 400, 37385: 16, 37500: b"Maker\0\xff\x01note", 37510: b"ASCII\0\0\0hello", 0xABCD: 7}
IPTC = b"\x1c\x02\x78\x00\x05\xa9 cat"
HOLDERS = ["jpg", "png", "webp", "tif", "avif", "jxl"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(source, output):
    done = d4r_command("run", source, "-o", output, "-m", "bicubic", "--backend", "cpu")
    assert done.returncode == 0, done.stderr
    return read_picture(Path(output)).metadata


def packet(fields):
    return (
        b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        b"<rdf:Description>%s</rdf:Description></rdf:RDF></x:xmpmeta>" % fields
    )


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("suffix", HOLDERS)
def test_exif_and_the_profile_go_there_and_back(suffix, order):
    block = Image.Exif()
    block.endian = order
    block.update({33432: b"\xa9 2020", 282: 300, 283: 150, 296: 2, 274: 6})
    block.get_ifd(exif.EXIF).update(CAMERA | {40962: 16, 40963: 8})
    block.get_ifd(exif.GPS)[1] = "N"
    TEAL.save("a.jpg", exif=block, icc_profile=PROFILE)
    run("a.jpg", f"b.{suffix}")
    run(f"b.{suffix}", "c.jpg")
    result = Image.open("c.jpg")
    found = result.getexif()
    assert found.get_ifd(exif.EXIF) == CAMERA | {40962: 32, 40963: 64} and result.size == (32, 64)
    assert (found[33432], found.get(274, 1), found.get_ifd(exif.GPS)) == ("\xa9 2020", 1, {1: "N"})
    assert (found[282], found[283]) == result.info["dpi"] == (600, 1200)
    assert result.info["icc_profile"] == PROFILE


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_a_maker_note_stays_where_its_offsets_expect_it(suffix):
    block = Image.Exif()
    block.get_ifd(exif.EXIF).update(CAMERA)
    TEAL.save("a.jpg", exif=block)
    result = run("a.jpg", f"b.{suffix}")
    content = Path("b.tif").read_bytes() if suffix == "tif" else result.exif
    assert content.index(CAMERA[37500]) == block.tobytes()[6:].index(CAMERA[37500])


def test_stale_thumbnails_and_sizes_go():
    TEAL.save(small := io.BytesIO(), "JPEG")
    main = struct.pack("<4sIHHHIII", b"II*\0", 8, 1, 274, 3, 1, 1, 26)
    second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, small.tell(), 0)
    fields = b"<xmp:Thumbnails>old</xmp:Thumbnails><exif:PixelXDimension>16</exif:PixelXDimension>"
    TEAL.save("a.jpg", exif=b"Exif\0\0" + main + second + small.getvalue(), xmp=packet(fields))
    result = run("a.jpg", "b.jpg")
    assert len(list(exif.chain(result.exif))) == 1 and b"\xff\xd8" not in result.exif
    assert result.xmp == packet(b"<exif:PixelXDimension>32</exif:PixelXDimension>")


@pytest.mark.parametrize("suffix", [*HOLDERS, "gif"])
def test_xmp_of_any_length_goes_there_and_back(suffix):
    long, text = packet(b"<own:Field>%s</own:Field>" % (b"0123456789" * 20_000)), PngInfo()
    text.add_itxt("XML:com.adobe.xmp", long)
    TEAL.save("a.png", pnginfo=text)
    run("a.png", f"b.{suffix}")
    run(f"b.{suffix}", "c.png")
    assert Image.open("c.png").info["xmp"] == long


@pytest.mark.parametrize("suffix", HOLDERS)
def test_iptc_goes_there_and_back(suffix):
    body = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(IPTC)) + IPTC
    TEAL.save("a.jpg", extra=struct.pack(">HH", 0xFFED, len(body) + 2) + body)
    run("a.jpg", f"b.{suffix}")
    run(f"b.{suffix}", "c.jpg")
    assert IptcImagePlugin.getiptcinfo(Image.open("c.jpg")) == {(2, 120): b"\xa9 cat"}


@pytest.mark.parametrize("suffix", [*HOLDERS, "exr"])
def test_a_generators_text_goes_into_every_format(suffix):
    text = {"parameters": "a cat", "workflow": "猫 & dog", "Copyright": "\xa9 2020"}
    chunks = PngInfo()
    for each in text.items():
        chunks.add_text(*each)
    TEAL.save("a.png", pnginfo=chunks)
    result = run("a.png", f"b.{suffix}")
    if suffix in ("png", "exr"):
        assert text.items() <= result.text.items()
    else:
        found = Image.Exif()
        found.load(result.exif)
        assert found.get_ifd(exif.EXIF)[exif.USER_COMMENT] == b"ASCII\0\0\0a cat" and "2020" in found[33432]
        assert "猫 &amp; dog".encode() in result.xmp


@pytest.mark.parametrize("suffix", ["jpg", "gif"])
@pytest.mark.parametrize("comment", [b"\xa9 2020", "猫".encode("shift-jis"), "猫".encode()])
def test_a_comment_keeps_its_bytes(suffix, comment):
    TEAL.save(f"a.{suffix}", comment=comment)
    run(f"a.{suffix}", f"b.{suffix}")
    assert Image.open(f"b.{suffix}").info["comment"] == comment


@pytest.mark.parametrize("suffix", [*HOLDERS, "bmp", "exr"])
def test_a_page_keeps_its_size_in_print(suffix):
    TEAL.save("a.png", dpi=(300, 300))
    run("a.png", f"b.{suffix}")
    run(f"b.{suffix}", "c.png")
    np.testing.assert_allclose(Image.open("c.png").info["dpi"], 1200, atol=0.1)


def with_compressed_blocks(path, *blocks):
    if path.suffix == ".png":
        text = PngInfo()
        for number, block in enumerate(blocks):
            text.add_text(f"key{number}", block, zip=True)
        TEAL.save(path, pnginfo=text)
        return
    write_picture(path, Bitmap(np.array(TEAL)))
    compressed = (boxed(b"brob", b"xml " + brotli.compress(each)) for each in blocks)
    path.write_bytes(jxl.padded(path.read_bytes(), 0) + b"".join(compressed))


def test_compressed_boxes_of_jpeg_xl_are_read():
    with_compressed_blocks(Path("a.jxl"), packet(b""))
    assert run("a.jxl", "b.png").xmp == packet(b"")


@pytest.mark.parametrize("name", ["a.png", "a.jxl"])
def test_compressed_blocks_share_one_limit(name, monkeypatch):
    monkeypatch.setattr("d4r.media.pictures.metadata._MOST_UNPACKED", 1 << 20)
    with_compressed_blocks(path := Path(name), *[b" " * 500_000] * 2)
    assert read_picture(path).size == TEAL.size
    with_compressed_blocks(path, *[b" " * 500_000] * 3)
    with pytest.raises(InputError, match=f"{name}: its metadata unpacks to more than 1 MiB"):
        read_picture(path)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize(("in_exif", "size"), [({}, (16, 32)), ({274: 1}, (32, 16))])
def test_an_orientation_in_xmp_counts_where_exif_has_none(suffix, in_exif, size):
    block, turned = Image.Exif(), packet(b"<tiff:Orientation>6</tiff:Orientation>")
    block.update(in_exif)
    metadata = Metadata(xmp=turned, exif=block.tobytes()[6:])
    write_picture(Path(f"a.{suffix}"), Bitmap(np.array(TEAL), metadata=metadata))
    assert run(f"a.{suffix}", "b.png").xmp == turned.replace(b">6<", b">1<")
    assert Image.open("b.png").size == size


def test_a_gif_holds_a_profile_and_text():
    chunks = PngInfo()
    chunks.add_text("parameters", "a cat")
    TEAL.save("a.png", icc_profile=PROFILE, pnginfo=chunks)
    assert b">a cat<" in run("a.png", "b.gif").xmp
    assert Path("b.gif").read_bytes().startswith(b"GIF89a") and run("b.gif", "c.png").profile == PROFILE


def test_a_deep_avif_has_the_blocks_as_they_were():
    block = Image.Exif()
    block.get_ifd(exif.EXIF).update(CAMERA | {37500: bytes(range(256)) * 300})
    metadata = Metadata(profile=PROFILE, exif=block.tobytes()[6:], xmp=packet(b""))
    write_picture(Path("a.png"), Bitmap(np.full((8, 8, 3), 30_000, "u2"), metadata=metadata))
    result, info = run("a.png", "b.avif"), Image.open("b.avif").info
    assert (info["icc_profile"], info["xmp"]) == (result.profile, result.xmp) == (PROFILE, metadata.xmp)
    assert info["exif"].endswith(metadata.exif) and result.exif == metadata.exif
