"""Telecined film and interlaced video. The sources are lossless, so woven pictures must be exact."""

from fractions import Fraction
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clips import frame_of, pixels, planes, read_clip, same_frames, splice, times, write_clip
from video_runs import EXACT, SAME, pieces_left_by, run

pytestmark = pytest.mark.usefixtures("in_empty_folder")

NTSC = Fraction(30000, 1001)


def scene(moment, pixel_format="yuv420p"):
    step = 4 if "10" in pixel_format else 1

    def luma(x, y):
        return step * (125 + 50 * np.sin((x + 2 * moment) / 4 + y / 12) + 40 * np.sin((x - moment) / 7))

    return frame_of((luma, 128 * step, 128 * step), (32, 24), pixel_format)


def pulled_down(moments):
    return [moment for moment, count in zip(moments, cycle((2, 3))) for _ in range(count)]


def woven(fields, order="tt", pixel_format="yuv420p"):
    frames = [scene(each, pixel_format) for each in fields[:-1:2]]
    rows = np.s_[0::2] if order == "bb" else np.s_[1::2]
    for frame, second in zip(frames, fields[1::2], strict=True):
        planes(frame)[0][rows] = planes(scene(second, pixel_format))[0][rows]
    return frames


def write_fields(fields, order="tt", rate=NTSC, pixel_format="yuv420p"):
    """`fields` are the moments that they show, in order of time."""
    frames = woven(fields, order, pixel_format)
    write_clip(
        "in.mkv",
        frames,
        codec="ffv1",
        rate=rate,
        tick=1 / Fraction(rate),
        options={"field_order": order, "g": "1"},
    )


@cache
def all_moments(pixel_format):
    return np.array([planes(scene(each, pixel_format))[0] for each in range(130)], np.int16)


def moments(frames, pixel_format="yuv420p"):
    """Return the moment that each frame shows, and fail if one is combed."""
    step = 4 if "10" in pixel_format else 1
    errors = np.array([np.abs(all_moments(pixel_format) - planes(each)[0]).mean((1, 2)) for each in frames])
    assert errors.min(1).max() < 2 * step
    return errors.argmin(1).tolist()


@pytest.mark.parametrize("order", ["tt", "bb"])
def test_telecined_film_comes_back_exactly(order):
    write_fields(pulled_down(range(48)), order)
    results = run("in.mkv", "out.mkv", *SAME, *EXACT, says="telecined film")
    assert pixels(results) == pixels(map(scene, range(48)))
    assert times(results) == pytest.approx(np.arange(48) * 1001 / 24000, abs=1.5e-3)


@pytest.mark.parametrize(("order", "pixel_format"), [("bb", "yuv420p"), ("tt", "yuv422p10le")])
def test_video_gets_a_frame_for_each_field(order, pixel_format):
    write_fields(range(60), order, 25, pixel_format)
    results = run("in.mkv", "out.mkv", *SAME, *EXACT, says="a frame for each field")
    assert moments(results, pixel_format) == [*range(60)] and results[0].format.name == pixel_format
    assert times(results) == pytest.approx(np.arange(60) / 50)


@pytest.mark.parametrize("order", ["tt", "bb"])
def test_unmarked_fields_are_taken_apart_only_on_request(order):
    write_clip("in.mkv", woven(range(40), order), codec="ffv1")
    assert pixels(run("in.mkv", "out.mkv", *SAME, *EXACT)) == pixels(read_clip("in.mkv"))
    assert moments(run("in.mkv", "out.mkv", *SAME, *EXACT, "--deinterlace")) == [*range(40)]


@pytest.mark.parametrize("rate", [25, NTSC])
def test_whole_frames_that_are_marked_as_interlaced_stay_as_they_are(rate):
    write_fields(np.repeat(range(40), 2), rate=rate)
    assert pixels(run("in.mkv", "out.mkv", *SAME, *EXACT)) == pixels(map(scene, range(40)))


def test_pictures_may_be_telecined_too():
    for number, frame in enumerate(woven(pulled_down(range(24)))):
        Image.fromarray(planes(frame)[0]).save(f"{number}.png")
    results = run("%d.png", "out.mkv", *SAME, *EXACT, "--fps", NTSC, "--deinterlace", says="telecined film")
    np.testing.assert_array_equal(
        [each.to_ndarray(format="rgb24")[..., 0] for each in results],
        [planes(scene(at))[0] for at in range(24)],
    )


def test_film_that_is_stored_whole_with_the_times_of_a_pulldown_is_evenly_timed():
    starts = [5 * number // 2 for number in range(41)]
    frames = [*map(scene, range(41))]
    write_clip("in.mkv", frames, codec="mpeg2video", rate=NTSC, tick=1 / (2 * NTSC), times=starts)
    assert times(run("in.mkv", "out.mkv", *SAME, *EXACT)) == pytest.approx(
        np.arange(41) * 1001 / 24000, abs=1.5e-3
    )
    assert len(run("in.mkv", "out.y4m", *SAME)) == 41 and b" F24000:1001 " in Path("out.y4m").read_bytes()


def test_film_and_video_may_be_mixed():
    write_fields([*pulled_down(range(32)), *range(32, 92), *pulled_down(range(92, 124))])
    results = run("in.mkv", "out.mkv", *SAME, *EXACT)
    assert moments(results) == [*range(124)] and np.diff(times(results)).min() > 0.015
    assert pixels(results[:30] + results[94:]) == pixels(map(scene, [*range(30), *range(94, 124)]))


@pytest.mark.parametrize("lost", [4, 6])
def test_an_edit_may_break_the_cadence(lost):
    fields = pulled_down(range(24)) + pulled_down(range(60, 88))[lost:]
    write_fields(fields)
    assert moments(run("in.mkv", "out.mkv", *SAME, *EXACT)) == sorted({*fields})


def test_work_that_starts_part_way_gives_the_frames_of_an_unbroken_run():
    write_fields([*pulled_down(range(72)), *range(72, 130)])
    whole = run("in.mkv", "whole.mkv", *SAME, *EXACT)
    part = run("in.mkv", "part.mkv", *SAME, *EXACT, "--start", 2.52)
    assert pixels(part) == pixels(each for each in whole if each.time >= 2.52)
    pieces = pieces_left_by("in.mkv", "out.mkv", *SAME, *EXACT)
    for each in pieces[1::2]:
        each.unlink()
    run("in.mkv", "out.mkv", *SAME, *EXACT, says="resuming")
    assert len(pieces) >= 4 and same_frames("out.mkv", "whole.mkv")


def test_interlacing_may_start_part_way():
    splice(
        "in.ts",
        {"frames": [*map(scene, range(20))], "options": {"crf": "1"}},
        {"frames": woven(range(20, 60)), "options": {"crf": "1", "x264-params": "tff=1"}},
    )
    results = run("in.ts", "out.mkv", *SAME, *EXACT)
    assert moments(results) == [*range(60)]
    assert np.diff(times(results)) == pytest.approx([0.04] * 20 + [0.02] * 39)
