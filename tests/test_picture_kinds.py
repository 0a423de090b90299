"""Every kind of picture is read as one, and all of it comes out."""

import struct
import zlib
from pathlib import Path

import numpy as np
import OpenImageIO
import pytest
import pyvips
import tifffile
from PIL import Image, ImageSequence

import d4r
from d4r.media import starts_a_picture
from d4r.media.pictures import Bitmap, read_frames, read_picture, write_picture
from helpers import d4r_command

NOISE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
TEAL = (0, 128, 128)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def run(*arguments, status=0):
    model = () if {"-m", "--fx"} & {*arguments} else ("-m", "bicubic")
    done = d4r_command("run", *arguments, *model, "--backend", "cpu")
    assert done.returncode == status, done.stderr
    return done.stderr


def names(folder):
    return sorted(each.name for each in Path(folder).glob("[!.]*"))


@pytest.mark.parametrize("suffix", ["dds", "ico", "j2k", "jp2", "avif", "tga", "qoi", "sgi"])
def test_a_picture_is_known_without_its_suffix(suffix):
    Image.new("RGBA", (32, 32), (*TEAL, 100)).save(f"a.{suffix}")
    Path(f"a.{suffix}").rename("a")
    run("a")
    np.testing.assert_allclose(Image.open("a_bicubic.png").getpixel((63, 63)), (*TEAL, 100), atol=3)


def test_heif_is_told_from_mp4_by_its_brands():
    assert starts_a_picture(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    assert not starts_a_picture(b"\0\0\0\x18ftypisom\0\0\0\0isomav01" + b"heic")


def test_a_folder_of_textures_keeps_its_formats_and_alpha():
    for suffix in ("avif", "bmp", "dds", "tga"):
        write_picture(
            Path(f"in/a.{suffix}"), Bitmap(np.full((8, 8, 3), TEAL, "u1"), np.full((8, 8, 1), 99, "u1"))
        )
    run("in", "-o", "out")
    assert names("out") == names("in")
    for path in Path("out").glob("a.*"):
        np.testing.assert_allclose(Image.open(path).getpixel((15, 15)), (*TEAL, 99), atol=3)


def test_a_texture_keeps_its_compression_and_has_mipmaps_again():
    Image.new("RGBA", (4, 4), (255, 0, 0, 128)).save("a.dds", pixel_format="DXT5")
    content = bytearray(Path("a.dds").read_bytes())
    content[28] = 3
    Path("a.dds").write_bytes(content + content[128:] * 2)
    run("a.dds", "-o", "b.dds")
    result = Path("b.dds").read_bytes()
    assert (result[84:88], result[28], len(result)) == (b"DXT5", 4, 128 + 16 * (4 + 1 + 1 + 1))
    assert Image.open("b.dds").getpixel((7, 7)) == (255, 0, 0, 128)


def test_a_cube_keeps_its_six_faces():
    Image.new("RGB", (2, 2)).save("a.dds")
    head = bytearray(Path("a.dds").read_bytes()[:128])
    head[112:116] = struct.pack("<I", 0xFE00)
    Path("a.dds").write_bytes(head + bytes(np.uint8(np.arange(6).repeat(12) * 40)))
    run("a.dds")
    result = Path("a_bicubic.dds").read_bytes()
    assert result[112:116] == head[112:116] and result[128:] == bytes(np.uint8(np.arange(6).repeat(48) * 40))


def test_a_deep_avif_keeps_its_depth():
    image = pyvips.Image.new_from_array(np.full((16, 16, 3), 30_080, "u2"), interpretation="rgb16")
    image.heifsave("a.avif", compression="av1", bitdepth=12, Q=100, effort=0)
    np.testing.assert_allclose(read_picture(Path("a.avif")).colour, 30_080, atol=40)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_go_into_avif_as_12(channels):
    colour, alpha = np.full((8, 8, channels), 30_000, "u2"), np.full((8, 8, 1), 20_100, "u2")
    write_picture(Path("a.png"), Bitmap(colour, alpha))
    assert "only 12 bits" in run("a.png", "-o", "b.avif", "--quality", 100)
    result = read_picture(Path("b.avif"))
    np.testing.assert_allclose(np.dstack(result.planes)[3, 3, [0, -1]], (30_000, 20_100), atol=16)


def test_an_avif_of_several_pictures_gives_them_all():
    image = pyvips.Image.new_from_array(np.uint8([40, 200]).repeat(768).reshape(32, 16, 3))
    image.heifsave("in/a.avif", compression="av1", page_height=16, effort=0)
    run("in", "-o", "out")
    np.testing.assert_allclose(
        [each.colour.mean() for each in read_frames(Path("out/a.tif"))], (40, 200), atol=2
    )


def test_a_compression_that_cannot_be_written_is_announced():
    Image.new("RGBA", (4, 4)).save("a.dds", pixel_format="BC3")
    assert "becomes" not in run("a.dds", "-o", "b.dds")
    content = Path("a.dds").read_bytes()
    Path("a.dds").write_bytes(content[:128] + struct.pack("<I", 98) + content[132:148] + b"\x40" + bytes(15))
    assert "BC7 cannot be written, so it becomes DXT5" in run("a.dds", "-o", "c.dds")


def test_an_animated_jpeg_xl_is_announced():
    """libjxl made these bytes from three lossless frames of grey: 10, 100 and 200."""
    content = "ff0a47044d0020260804010040004b188b158055fe7f0002450500b06e080804010044004b188b15801dfcff000490"
    Path("a.jxl").write_bytes(
        bytes.fromhex(content + "0a0018c920010804050044004b188b15805dfcff0004920a0030c24002")
    )
    assert "only the last frame" in run("a.jxl")
    assert (read_picture(Path("a_bicubic.png")).colour == 200).all()


def test_an_animated_png_keeps_16_bits_through_blending_and_disposal():
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    def frame(number, left, width, pixel, disposal, blends):
        control = struct.pack(">5I2H2B", max(2 * number - 1, 0), width, 1, left, 0, 1, 25, disposal, blends)
        pixels = zlib.compress(b"\0" + struct.pack(">4H", *pixel) * width)
        data = chunk(b"fdAT", (2 * number).to_bytes(4) + pixels) if number else chunk(b"IDAT", pixels)
        return chunk(b"fcTL", control) + data

    base, mixed, dot, clear = [1001, 2002, 3003, 65535], [2001, 2002, 3003, 65535], [7, 8, 9, 10], [0] * 4
    content = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBB3x", 2, 1, 16, 6))
    content += chunk(b"acTL", struct.pack(">II", 4, 3)) + frame(0, 0, 2, base, 0, 0)
    content += frame(1, 1, 1, [6001, 2002, 3003, 13107], 2, 1) + frame(2, 0, 1, dot, 1, 0)
    Path("a.png").write_bytes(content + frame(3, 1, 1, dot, 0, 0) + chunk(b"IEND", b""))
    frames = [np.dstack(each.planes)[0].tolist() for each in read_frames(Path("a.png"))]
    assert frames == [[base, base], [base, mixed], [dot, base], [clear, dot]]
    run("a.png")
    first, *rest = read_frames(Path("a_bicubic.png"))
    assert (first.colour == base[:3]).all() and (len(rest), first.milliseconds, first.metadata.plays) == (
        3,
        40,
        3,
    )
    assert "only 8 bits" in run("a.png", "-o", "b.avif")
    Path("a.png").write_bytes(content)
    assert "damaged" in run("a.png", "-o", "c.png", status=2)


@pytest.mark.parametrize("sample", ["u1", "u2"])
def test_a_psd_gives_its_merged_picture_and_metadata(sample):
    pixels, iptc = NOISE[:4, :6].astype(sample) * (np.iinfo(sample).max // 255), b"\x1c\x02\x78\x00\x03cat"
    resources = struct.pack(">4sH2xI", b"8BIM", 1028, len(iptc)) + iptc
    resources += struct.pack(">4sH2xIIHHIHH", b"8BIM", 1005, 16, 300 << 16, 1, 1, 150 << 16, 1, 1)
    head = struct.pack(">4sH6xHIIHH4xI", b"8BPS", 1, 3, 4, 6, 8 * pixels.itemsize, 3, len(resources))
    Path("a.psd").write_bytes(
        head + resources + bytes(6) + np.moveaxis(pixels, 2, 0).astype(f">{sample}").tobytes()
    )
    np.testing.assert_array_equal(read_picture(Path("a.psd")).colour, pixels)
    run("a.psd")
    result = read_picture(Path("a_bicubic.png"))
    assert (result.size, result.colour.dtype, result.metadata.iptc) == ((12, 8), sample, iptc)
    assert result.metadata.density == (600, 300, True)


def test_an_exr_of_luma_and_chroma_has_its_colour():
    listed = b"".join(
        name + struct.pack("<xi4x2i", 1, step, step) for name, step in ((b"BY", 2), (b"RY", 2), (b"Y", 1))
    )
    box, one = struct.pack("<4i", 0, 0, 3, 1), struct.pack("<f", 1)
    attributes = {
        b"channels\0chlist": listed + b"\0", b"compression\0compression": b"\0", b"dataWindow\0box2i": box,
        b"displayWindow\0box2i": box, b"lineOrder\0lineOrder": b"\0", b"pixelAspectRatio\0float": one,
        b"screenWindowCenter\0v2f": bytes(8), b"screenWindowWidth\0float": one,
    }  # fmt: skip
    head = (
        b"v/1\1\2\0\0\0"
        + b"".join(name + struct.pack("<xi", len(value)) + value for name, value in attributes.items())
        + b"\0"
    )
    rows = struct.pack("<2i8e2i4e", 0, 16, 0, -0.5, 0, 1, *[0.5] * 4, 1, 8, *[0.5] * 4)
    Path("a.exr").write_bytes(head + struct.pack("<2Q", len(head) + 16, len(head) + 40) + rows)
    colour = read_picture(Path("a.exr")).colour
    np.testing.assert_allclose(colour[1, ::3], [(0.5, 0.5, 0.5), (1, 0.3766, 0.25)], atol=1e-3)


@pytest.mark.parametrize("output", ["gif", "png", "webp", "avif"])
@pytest.mark.parametrize("source", ["gif", "png", "webp"])
def test_an_animation_keeps_its_frames_times_and_plays(source, output):
    frames = [Image.new("RGBA", (16, 16)) for _ in range(3)]
    for number, frame in enumerate(frames):
        frame.paste((255, 0, 0, 255), (5 * number, 0, 5 * number + 5, 16))
    options = {"loop": 2, "disposal": 2} if source == "gif" else {"loop": 3, "lossless": True}
    frames[0].save(f"a.{source}", save_all=True, append_images=frames[1:], duration=[40, 200, 80], **options)
    run(f"a.{source}", "-o", f"b.{output}")
    result, times = Image.open(f"b.{output}"), []
    for number, frame in enumerate(ImageSequence.Iterator(result)):
        alpha = np.array(frame.convert("RGBA"))[9, 4::10, 3]
        np.testing.assert_allclose(alpha, 255 * (np.arange(3) == number), atol=3)
        times.append(frame.info["duration"])
    assert times == [40, 200, 80]
    assert read_picture(Path(f"b.{output}")).metadata.plays == 3


def test_a_gif_that_plays_once_stays_one_with_its_equal_frames():
    first, second = (Image.new("L", (4, 4), each) for each in (0, 255))
    first.save("a.gif", save_all=True, append_images=[second], duration=50)
    run("a.gif", "--fx", "(brightness :factor 0)")
    result = Image.open(next(Path().glob("a_*.gif")))
    assert result.n_frames == 2 and "loop" not in result.info


def test_pages_keep_their_own_size_depth_and_resolution():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(NOISE, resolution=(300, 300))
        file.write(NOISE[::4, ::4], subfiletype=1)
        file.write(np.full((5, 7), 40_000, np.uint16), resolution=(100, 100))
    run("a.tif")
    with tifffile.TiffFile("a_bicubic.tif") as file:
        assert [(each.shape, each.resolution[0]) for each in file.pages] == [
            ((64, 64, 3), 600),
            ((10, 14), 200),
        ]
        assert (file.pages[1].asarray() == 40_000).all()


@pytest.mark.parametrize(
    ("shape", "kind"), [((8, 8, 4), "rgb"), ((8, 8, 3), "minisblack"), ((8, 8, 6), "rgb")]
)
def test_a_tiffs_unspecified_samples_are_not_alpha(shape, kind):
    pixels = np.full(shape, 40 * np.arange(shape[2], 0, -1), np.uint8)
    extras = ["unspecified"] * (shape[2] - (3 if kind == "rgb" else 1))
    tifffile.imwrite("a.tif", pixels, photometric=kind, extrasamples=extras, planarconfig="contig")
    run("a.tif", "-o", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert set(file.pages[0].extrasamples) == {0} and (file.asarray() == pixels[0, 0]).all()


def write_exr(name, *parts):
    file = OpenImageIO.ImageOutput.create(name)
    for number, (spec, pixels) in enumerate(parts):
        assert (
            file.open(name, spec, "AppendSubimage") if number else file.open(name, tuple(s for s, _ in parts))
        )
        assert file.write_image(pixels)
    file.close()


@pytest.mark.parametrize("corner", [(20, 10), (-4, -2)])
def test_an_exr_keeps_its_windows(corner):
    spec = OpenImageIO.ImageSpec(16, 16, 3, "half")
    (spec.x, spec.y), spec.full_width, spec.full_height = corner, 64, 48
    write_exr("a.exr", (spec, np.ones((16, 16, 3), "f4")))
    run("a.exr", "-o", "b.exr")
    (result,) = read_frames(Path("b.exr"))
    assert result.windows == ((2 * corner[0], 2 * corner[1], 32, 32), (0, 0, 128, 96))
    np.testing.assert_allclose(result.colour, 1)
    run("a.exr", "-o", "b.png")
    shown = read_picture(Path("b.png")).colour
    assert (
        shown.shape == (96, 128, 3)
        and shown[2 * corner[1] + 16, 2 * corner[0] + 16, 0] > 65000 > shown[-1, -1, 0]
    )


def test_an_exr_keeps_its_parts_and_further_channels():
    spec, other = OpenImageIO.ImageSpec(4, 4, 6, "float"), OpenImageIO.ImageSpec(4, 4, 3, "half")
    spec.channelnames, spec.alpha_channel = ("R", "G", "B", "Z", "id", "mist.A"), -1
    spec.channelformats = tuple(map(OpenImageIO.TypeDesc, ["half"] * 3 + ["float", "uint", "half"]))
    spec["name"], other["name"] = "beauty", "diffuse"
    pixels = np.full((4, 4, 6), (0.5, 0.5, 0.5, 1e9, 77 / (2**32 - 1), 0.25), "f4")
    pixels[:2, :, 3] = 2
    write_exr("a.exr", (spec, pixels), (other, pixels[..., :3].copy()))
    run("a.exr", "-o", "b.exr")
    first, second = read_frames(Path("b.exr"))
    further = {each.name: each.values for each in first.further}
    assert first.alpha is None and (first.colour == 0.5).all() and (further["mist.A"] == 0.25).all()
    assert set(further["Z"].flat) == {2, 1e9} and second.metadata.text["name"] == "diffuse"
    file = OpenImageIO.ImageInput.open("b.exr")
    at = file.spec().channelindex("id")
    assert (file.read_image(0, 0, at, at + 1, "uint") == 77).all()


def test_colour_under_clear_pixels_survives_away_from_the_rim():
    write_picture(Path("in/a.png"), Bitmap(NOISE, np.uint8(255 * (np.indices((32, 32, 1))[1] < 8))))
    write_picture(Path("in/b.png"), Bitmap(NOISE))
    run("in", "-o", "out", "--format", "webp")
    np.testing.assert_array_equal(*(read_picture(Path(f"out/{each}.webp")).colour[:, 40:] for each in "ab"))


@pytest.mark.parametrize(
    ("effects", "turns"),
    [
        ((), 0),
        (("--fx", "(-> (invert) (blend :amount 0.5))", "--other", "other.png"), 0),
        (("--fx", "(-> (rotate :angle 180) (invert))"), 2),
    ],
)
def test_alpha_has_the_edges_of_the_network_and_stays_even_elsewhere(effects, turns):
    y, x = np.ogrid[-1:1:24j, -1.2:0.9:24j]
    disc = np.uint8(255 * (8 - 11 * np.hypot(x, y)).clip(0, 1))[..., None]
    write_picture(Path("a.png"), Bitmap(NOISE[:24, :24], disc))
    Image.new("RGB", (48, 48)).save("other.png")
    assert (
        d4r_command("run", "a.png", "-o", "b.png", "--scale", 2, *effects, "--backend", "cpu").returncode == 0
    )
    alpha = np.rot90(read_picture(Path("b.png")).alpha.astype(int), turns)
    with d4r.Engine(d4r.load(), "cpu") as network, d4r.Engine(d4r.load("bicubic"), "cpu") as plain:
        sharp, smooth = network.run(disc), plain.run(disc)
    assert np.abs(alpha - sharp).mean() < np.abs(alpha - smooth).mean() / 2
    assert (alpha[20:28, 20:28] == 255).all() and not alpha[:4, :4].any()


@pytest.mark.parametrize("suffix", ["webp", "jxl", "tif"])
def test_a_result_is_lossy_only_if_its_source_was(suffix):
    write_picture(Path(f"in/exact.{suffix}"), Bitmap(NOISE))
    if suffix == "tif":
        Image.fromarray(NOISE).save("in/lossy.tif", compression="jpeg")
    else:
        write_picture(Path(f"in/lossy.{suffix}"), Bitmap(NOISE), quality=80)
    run("in", "-o", "out")
    run("in", "-o", "png", "--format", "png")
    for name, is_lossy in (("exact", False), ("lossy", True)):
        result, exact = read_picture(Path(f"out/{name}.{suffix}")), read_picture(Path(f"png/{name}.png"))
        error = np.abs(result.colour - exact.colour.astype(int)).mean()
        assert result.metadata.is_lossy == is_lossy == (error > 0) and error < 25


def test_harmless_faults_of_a_jpeg_are_passed_over():
    Image.fromarray(NOISE).save("a.jpg")
    content = Path("a.jpg").read_bytes()
    scan = content.index(b"\xff\xda")
    no_range = content[: scan + 12] + b"\0" + content[scan + 13 :]
    for changed in (no_range, content[:scan] + b"stray" + content[scan:], content[:-2]):
        Path("b.jpg").write_bytes(changed)
        np.testing.assert_array_equal(read_picture(Path("b.jpg")).colour, read_picture(Path("a.jpg")).colour)
    Path("b.jpg").write_bytes(no_range[:-200])
    assert "damaged" in run("b.jpg", status=2)


def test_a_bmp_with_a_short_header_and_two_bits_a_pixel_is_read():
    head = struct.pack("<2sI4xIIiiHH", b"BM", 50, 46, 16, 4, 1, 1, 2)
    Path("a.bmp").write_bytes(head + bytes(range(16)) + bytes((0b11100100, 0, 0, 0)))
    assert read_picture(Path("a.bmp")).colour[0, :, 2].tolist() == [12, 8, 4, 0]


def test_a_bmp_with_the_oldest_header_is_read():
    head = struct.pack("<2sI4xIIHHHH", b"BM", 30, 26, 12, 1, 1, 1, 24)
    Path("a.bmp").write_bytes(head + bytes((1, 2, 3, 0)))
    assert read_picture(Path("a.bmp")).colour.tolist() == [[[3, 2, 1]]]


@pytest.mark.parametrize(
    "suffix", ["png", "jpg", "webp", "tif", "exr", "jxl", "avif", "gif", "tga", "bmp", "dds"]
)
def test_a_file_that_is_cut_off_is_refused(suffix):
    write_picture(path := Path(f"a.{suffix}"), Bitmap(NOISE))
    path.write_bytes(path.read_bytes()[:-300])
    assert "damaged" in run(path, "-o", "in/b.png", status=2) and not any(Path("in").iterdir())


@pytest.mark.parametrize("suffix", ["gif", "png", "tif"])
def test_a_file_that_lacks_its_last_frame_is_refused(suffix):
    first, *rest = (Image.fromarray(np.roll(NOISE, each, 0)) for each in range(3))
    first.save(path := Path(f"a.{suffix}"), save_all=True, append_images=rest)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert "damaged" in run(path, "-o", f"in/b.{suffix}", status=2) and not any(Path("in").iterdir())
