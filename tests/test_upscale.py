"""`d4r.upscale`, and the habits of `d4r run` that come with it."""

import inspect
import logging
import os
import shlex
from dataclasses import fields
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import typer
from PIL import Image

import d4r
from clips import moving, read_clip, write_clip
from d4r.cli import app
from d4r.pipelines.options import Options
from d4r.testing.graphs import picture
from helpers import DATA, d4r_command

CHECKPOINT = DATA / "compact_zip.pth"
MODEL = d4r.load(CHECKPOINT)
RGB = picture(MODEL.graph, 12, 8, "uint8")
RGBA = np.dstack([RGB, RGB[::-1, :, 0]])
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def two_pictures(in_empty_folder):
    Image.fromarray(RGB).save("a.png")
    Image.fromarray(RGBA).save("b.png")


def upscale(source, output=None, model=MODEL, **options):
    return d4r.upscale(source, output, model, backend="cpu", **options)


def run(*arguments, status=0):
    done = d4r_command("run", "-m", CHECKPOINT, "-g", "-1", *arguments)
    assert done.returncode == status, done.stderr
    return done.stderr


def expected(image, **options):
    with d4r.Engine(MODEL, "cpu", **options) as engine:
        return engine.run(image)


def holds(path, image):
    with Image.open(path) as opened:
        return np.array_equal(opened, image)


def listed(folder="."):
    return sorted(each.relative_to(folder).as_posix() for each in Path(folder).rglob("[!.]*"))


def test_a_path_gives_the_results_path():
    assert upscale("a.png") == Path("a_compact_zip.png") and holds("a_compact_zip.png", expected(RGB))
    assert upscale(Path("b.png"), "new/deep/b.webp", size="x24") == Path("new/deep/b.webp")
    assert holds("new/deep/b.webp", expected(RGBA, scale=3))
    assert upscale("a.png", "bare") == Path("bare/a_compact_zip.png")
    assert upscale("a.png", "v1.2/", format="jpg") == Path("v1.2/a_compact_zip.jpg")
    assert upscale(".", "all/large") == Path("all/large") and holds("all/large/a.png", expected(RGB))


def test_arrays_lists_and_tensors_give_their_own_kind():
    torch = pytest.importorskip("torch")
    single, batch, tensor = upscale([RGBA, np.stack([RGB, RGB]), torch.from_numpy(RGB)])
    assert (single == expected(RGBA)).all() and (batch == expected(RGB)).all() and len(batch) == 2
    assert isinstance(tensor, torch.Tensor) and (tensor.numpy() == expected(RGB)).all()
    assert listed() == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("mode", "becomes"),
    [
        *((each, each) for each in ("RGB", "RGBA", "L", "LA", "I;16", "F")),
        ("1", "L"),
        ("P", "RGBA"),
        ("CMYK", "RGB"),
    ],
)
def test_a_pillow_image_gives_one(mode, becomes):
    image = Image.fromarray(RGB[..., 0] if mode in ("I;16", "F") else RGBA).convert(mode)
    image.info |= {"dpi": (72, 72), "icc_profile": b"profile"}
    result = upscale(image)
    assert (result.mode, result.info["dpi"], "icc_profile" in result.info) == (
        becomes,
        (144, 144),
        mode != "CMYK",
    )
    np.testing.assert_array_equal(result, expected(np.array(image.convert(becomes))))


def test_a_picture_in_memory_is_also_written_to_an_output():
    assert holds("b.png", RGBA) and (upscale(RGBA, "new/b.png") == expected(RGBA)).all()
    assert holds("new/b.png", expected(RGBA))
    clear = upscale(Image.new("RGBA", (8, 8)), "clear.jpg", background=(255, 0, 0))
    assert clear.mode == "RGBA"
    np.testing.assert_allclose(Image.open("clear.jpg").getpixel((4, 4)), (255, 0, 0), atol=2)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("a.png", {"scael": 2}, "no option `scael`; did you mean `scale`"),
        ("a.png", {"fx": "(invert)"}, "give it to d4r.load"),
        ("a.png", {"quality": 0}, "from 1 to 100"),
        ("a.png", {"values": 3}, "must be a dict"),
        ("a.png", {"scale": "2"}, "positive number"),
        (RGB, {"crf": 20}, "--crf does not apply to an array"),
        (RGB, {"output": "a.png"}, "exists"),
        ([RGB, RGB], {"output": "new/c.png"}, "takes one picture"),
        ([RGB, "a.png"], {}, "not ndarray, str"),
        ("", {}, "a name is empty"),
        ("a.png", {"model": 2}, "a list of names, not 2"),
        (RGB, {"other": RGB}, "Engine.run takes an array"),
        ([], {}, "an empty list"),
        (b"a.png", {}, "not bytes"),
    ],
)
def test_a_wrong_call_is_explained(source, options, message):
    with pytest.raises(d4r.InputError, match=message):
        upscale(source, **options)
    assert listed() == ["a.png", "b.png"]


def test_pillows_limit_on_pixels_is_left_as_the_program_set_it(monkeypatch):
    Image.fromarray(RGB).save("a.gif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert upscale("a.gif").is_file() and Image.MAX_IMAGE_PIXELS == 10


def test_the_command_has_every_option_of_the_function():
    with mock.patch("d4r.cli.run.upscale") as called:
        run("a.png")
    loading = inspect.signature(d4r.load).parameters.keys() - {"source", "frame", "ldr"}
    assert called.call_args.kwargs.keys() == {"progress", *loading, *(each.name for each in fields(Options))}


def test_the_options_of_ncnns_upscalers():
    os.renames("a.png", "in/a.png")
    assert "GPU" not in run("-i", "in", "-o", "out/x3", "-s", 3, "-t", "0,0", "-f", "webp", "-x")
    assert holds("out/x3/a.webp", expected(RGB, scale=3, tta=True))
    assert "redoing 1" in run("-i", "in", "-o", "out/x3", "-s", 3, "-t", 8, "-f", "webp")


def test_several_inputs_of_any_kind_go_into_one_folder():
    Image.fromarray(RGB[::-1]).save("a.bmp")
    write_clip("film.mkv", 2)
    os.renames("b.png", "more/b.png")
    assert "wrote 4 to out" in run("a.png", "a.bmp", "film.mkv", "more", "a.png", "-o", "out", "--crf", 30)
    assert holds("out/a_compact_zip.png", expected(RGB)) and holds(
        "out/a.bmp_compact_zip.png", expected(RGB[::-1])
    )
    assert (
        holds("out/more_compact_zip/b.png", expected(RGBA))
        and len(read_clip("out/film_compact_zip.mkv")) == 2
    )


def test_wildcards_are_expanded_unless_a_file_has_that_name():
    assert upscale("*.png", "out") == [Path("out/a_compact_zip.png"), Path("out/b_compact_zip.png")]
    os.renames("b.png", "[ab]/[a].png")
    os.renames("a.png", "[ab]/a.png")
    assert holds(upscale("[ab]/[a].png", "one.png"), expected(RGBA))
    assert len(upscale("[ab]/*.png", "two")) == len(upscale("**/out/[ab]_*.png", "three")) == 2


def test_a_bad_file_among_several_stops_nothing_and_no_input_is_replaced():
    Path("bad.png").write_bytes(b"\x89PNG")
    Image.fromarray(RGB).save("b_compact_zip.png")
    sources = ["bad.png", "a.png", "gone.png", "b.png", "b_compact_zip.png"]
    with pytest.raises(d4r.IncompleteError, match=r"bad\.png.*and 2 more") as raised:
        upscale(sources, overwrite=True)
    assert [each is not None for each in raised.value.result] == [False, True, False, False, True]
    assert [path.name for path, _ in raised.value.failures] == ["bad.png", "gone.png", "b.png"]
    assert holds("b_compact_zip.png", RGB) and holds("a_compact_zip.png", expected(RGB))
    os.renames("b.png", "in/a_compact_zip.png")
    assert "lies in an input" in run("a.png", "in", "-o", "in", "--overwrite", status=1)
    assert holds("in/a_compact_zip.png", RGBA)


def test_quiet_leaves_only_errors():
    assert run("b.png", "-o", "b.jpg", "-q") == ""
    assert "flattened" in run("b.png", "-o", "c.jpg")
    said = run("a.png", "gone.png", "--quiet", status=1)
    assert said == "d4r: failed: cannot read gone.png: there is no such file\n"


def test_messages_go_through_logging(caplog, capfd):
    with caplog.at_level(logging.INFO, "d4r"):
        upscale("b.png", "b.jpg")
    (warning, summary) = caplog.records
    assert (warning.levelname, summary.levelname) == ("WARNING", "INFO") and capfd.readouterr() == ("", "")
    assert "flattened" in warning.message and "wrote b.jpg: 24×16" in summary.message


def test_progress_counts_files_and_frames_and_can_stop_a_run():
    Path("in").mkdir()
    write_clip("in/film.mkv", 3)
    os.renames("a.png", "in/a.png")

    def stop(state):
        if state.unit == "frames" and state.done == 2:
            raise OSError("enough")

    with pytest.raises(OSError, match="enough"):
        upscale("in", "stopped", progress=stop)
    assert listed("stopped") == ["a.png"]
    states = []
    upscale("in", "out", progress=states.append)
    files, frames = (
        [d4r.Progress(done, total, unit, Path(source)) for done in range(total + 1)]
        for total, unit, source in ((2, "files", "in"), (3, "frames", "in/film.mkv"))
    )
    assert states == [*files[:2], *frames, files[2]]


def test_a_video_takes_numbers_for_its_options():
    write_clip("film.mkv", 10)
    result = upscale("film.mkv", "new/cut.mp4", start=0.08, end=0.2, encoder_options={"preset": "ultrafast"})
    assert [(each.width, each.height) for each in read_clip(result)] == [(64, 48)] * 3


def test_tta_on_video():
    frame = moving(0, (16, 12), "yuv444p")
    write_clip("film.mkv", [frame], codec="ffv1")
    write_clip(
        "flipped.mkv",
        [av.VideoFrame.from_ndarray(frame.to_ndarray()[:, ::-1].copy(), "yuv444p")],
        codec="ffv1",
    )

    def result(name, **options):
        return read_clip(upscale(name, codec="ffv1", overwrite=True, **options))[0].to_ndarray().astype(int)

    assert abs(result("film.mkv", tta=True) - result("flipped.mkv", tta=True)[:, ::-1]).max() <= 1
    assert abs(result("film.mkv") - result("flipped.mkv")[:, ::-1]).max() > 1
    plain, averaged = (result("film.mkv", model="bicubic", tta=tta) for tta in (False, True))
    np.testing.assert_allclose(averaged, plain, atol=1)


@pytest.mark.parametrize(
    ("options", "rotation", "size", "aspect"),
    [
        ({"size": "x240"}, 0, (426, 240), 1),
        ({"size": (128, None)}, 0, (128, 72), 1),
        ({"size": "x128"}, 90, (128, 72), 1),
        ({"scale": 2}, 0, (72, 48), Fraction(32, 27)),
    ],
)
def test_one_side_of_an_anamorphic_video_gives_square_pixels(options, rotation, size, aspect):
    turn = lambda file: file.streams[0].set_display_rotation(rotation) or ()  # noqa: E731
    write_clip("dvd.mp4", [moving(0, (36, 24))], extras=turn, sample_aspect_ratio=Fraction(32, 27))
    with av.open(upscale("dvd.mp4", model="bicubic", **options)) as file:
        film = file.streams[0]
        assert ((film.width, film.height), film.sample_aspect_ratio or 1) == (size, aspect)


@pytest.mark.parametrize(
    "arguments",
    [
        ("pack", CHECKPOINT, "-o", "new/deep/x"),
        ("export", CHECKPOINT, "-f", "onnx", "-o", "new/deep/x"),
        ("compare", "a.png", "b.png", "-o", "new/deep/x.png"),
    ],
)
def test_other_commands_make_folders_and_can_be_quiet(arguments):
    done = d4r_command(*arguments, "-q")
    assert (done.returncode, done.stderr) == (0, "") and Path(arguments[-1]).is_file()


def test_the_version():
    assert d4r_command("--version").stdout == f"d4r {d4r.__version__}\n" == f"d4r {version('d4r')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_its_examples_parse(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text, command = d4r_command(name, "-h").stdout, COMMANDS[name]
    assert max(map(len, text.splitlines())) <= 80 and not {"<", "…"} & set(text)
    assert {flag for each in command.params for flag in each.opts if flag[0] == "-"} <= {
        *text.replace(",", " ").split()
    }
    for example in text.partition("Examples:\n")[2].splitlines():
        _, named, *arguments = shlex.split(example)
        assert command.make_context(named, arguments).info_name == name
