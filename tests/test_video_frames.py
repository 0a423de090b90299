"""Pictures as a video's frames, and frames through pipes."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from clips import moving, pixels, read_clip, times, write_clip
from video_runs import EXACT, SAME, command, pieces_left_by, piped, run

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def picture(number):
    return np.random.default_rng(number).integers(0, 256, (24, 32, 3), np.uint8)


def write_pictures(numbers):
    Path("in").mkdir()
    for number in numbers:
        Image.fromarray(picture(number)).save(f"in/shot {number}.png")


def assert_shows(frames, numbers):
    np.testing.assert_array_equal(
        [each.to_ndarray(format="rgb24") for each in frames], [*map(picture, numbers)]
    )


@pytest.mark.parametrize(
    ("source", "options", "rate"),
    [("in", (), 25), ("in/shot %d.png", ("--fps", 12), 12), ("in", ("--fps", "30000/1001"), 30000 / 1001)],
)
def test_pictures_become_a_video_in_natural_order_and_come_back(source, options, rate):
    write_pictures(range(7, 13))
    results = run(source, "out.mkv", *SAME, *EXACT, *options)
    assert_shows(results, range(7, 13))
    assert times(results) == pytest.approx(np.arange(6) / rate, abs=1e-3)
    assert command("out.mkv", "back/%05d.png", *SAME).returncode == 0
    files = sorted(Path("back").iterdir())
    assert [each.name for each in files] == [f"{number:05}.png" for number in range(1, 7)]
    np.testing.assert_array_equal([Image.open(each) for each in files], [*map(picture, range(7, 13))])


def test_a_video_of_pictures_can_be_cut_and_resumed():
    write_pictures(range(50))
    assert_shows(run("in", "out.mkv", *SAME, *EXACT, "--start", 1.6, "--end", 1.8), range(40, 45))
    pieces_left_by("in", "out.mkv", *SAME, *EXACT)[-1].unlink()
    assert_shows(run("in", "out.mkv", *SAME, *EXACT, says="resuming"), range(50))


def test_an_unreadable_picture_is_named_and_the_others_keep_their_times():
    write_pictures(range(4))
    Path("in/shot 2.png").write_bytes(Path("in/shot 2.png").read_bytes()[:99])
    results = run("in", "out.mkv", *SAME, *EXACT, says="shot 2.png is damaged", status=1)
    assert_shows(results, [0, 1, 3])
    assert times(results) == [0, 0.04, 0.12]


@pytest.mark.parametrize(("numbers", "is_named"), [([8, 9, 12], True), ([2, 4, 6], False)])
def test_a_gap_in_the_numbers_is_named(numbers, is_named):
    write_pictures(numbers)
    done = command("in", "out.mkv", *SAME, *EXACT)
    assert done.returncode == 0 and ("missing" in done.stderr) == ("shot 9.png" in done.stderr) == is_named
    assert_shows(read_clip("out.mkv"), numbers)


@pytest.mark.parametrize("name", ["in.gif", "in.png"])
def test_an_animation_becomes_a_video_with_its_own_times(name):
    """In the PNG, another chunk comes before the one that tells of the animation."""
    first, *others = (Image.new("RGB", (32, 24), (80 * number, 0, 0)) for number in range(3))
    (text := PngImagePlugin.PngInfo()).add_text("Title", "Three reds")
    first.save(name, save_all=True, append_images=others, duration=[100, 300, 100], pnginfo=text)
    results = run(name, "out.mkv", *SAME, *EXACT)
    assert [each.to_ndarray(format="rgb24")[0, 0, 0] for each in results] == [0, 80, 160]
    assert times(results) == [0, 0.1, 0.4]


def test_y4m_goes_through_pipes_unchanged():
    frames = [moving(number, pixel_format="yuv422p") for number in range(40)]
    header = b"YUV4MPEG2 W32 H24 F24000:1001 Ip A4:3 C422 XCOLORRANGE=LIMITED\n"
    content = header + b"".join(b"FRAME\n" + each for each in pixels(frames))
    output = piped(content, "--format", "y4m", *SAME)
    assert output.startswith(header) and len(output) == len(content)
    with av.open(io.BytesIO(output)) as file:
        assert pixels(file.decode(video=0)) == pixels(frames)


def test_y4m_repeats_a_frame_across_a_gap():
    write_clip("in.mkv", 6, codec="ffv1", times=[0, 1, 2, 5, 6, 7])
    assert pixels(run("in.mkv", "out.y4m", *SAME)) == pixels(map(moving, [0, 1, 2, 2, 2, 3, 4, 5]))


def test_pictures_end_to_end_go_through_pipes():
    content = io.BytesIO()
    for number in range(5):
        Image.fromarray(picture(number)).save(content, "png")
    with av.open(io.BytesIO(piped(content.getvalue(), *SAME)), format="png_pipe") as file:
        assert_shows(file.decode(video=0), range(5))


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_pictures_of_a_rotated_video_are_upright(degrees):
    write_clip(
        "in.mov",
        [av.VideoFrame.from_ndarray(picture(0))],
        codec="png",
        extras=lambda file: file.streams[0].set_display_rotation(degrees) or (),
    )
    assert command("in.mov", "%d.png", *SAME).returncode == 0
    np.testing.assert_array_equal(Image.open("1.png"), np.rot90(picture(0), degrees // 90))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("in/none %d.png", "out.mp4"), "no such pictures"),
        (("in/shot %d.png", "in/shot %d.png"), "is also an input"),
        (("in", "out.mp4", "--fps", 0), "--fps"),
        (("in.mp4", "out.mp4", "--fps", Fraction(30)), "have their own times"),
        (("in.mp4", "out.y4m", "--crf", 20), "takes no --codec"),
        (("in.mp4", "out.y4m", "--pixel-format", "rgb24"), "Y4M cannot take"),
        (("in.mp4", "out/%d.png", "--codec", "h264"), "takes no --codec"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(arguments, message):
    write_pictures(range(2))
    write_clip("in.mp4", 2)
    done = command(*arguments)
    assert done.returncode == 2 and message in done.stderr and len(list(Path().rglob("*"))) == 4
