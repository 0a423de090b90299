"""Videos whose streams change part-way."""

from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from av.stream import Disposition

from clips import counted, counting, frame_of, packets_of, planes, sound, splice, times, tone, write_clip
from helpers import d4r_process
from video_runs import EXACT, SAME, command, run

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_a_change_of_size_loses_no_frame(codec):
    parts = [(range(10), (32, 24)), (range(10, 20), (64, 48)), (range(20, 30), (32, 24))]
    splice(
        "in.ts", *({"frames": counting(*each), "codec": codec, "options": {"qmax": "2"}} for each in parts)
    )
    results = run("in.ts", "out.mkv", *SAME, *EXACT)
    assert counted(results) == [*range(30)] and {(each.width, each.height) for each in results} == {(32, 24)}
    assert times(results) == pytest.approx(np.arange(30) / 25)


@pytest.mark.parametrize(
    ("size", "aspect", "inside"),
    [
        ((32, 32), 1, np.s_[:, 16:48]),
        ((64, 16), 1, np.s_[8:24]),
        ((32, 32), 2, np.s_[:]),
        ((64, 32), 2, np.s_[8:24]),
    ],
)
def test_another_shape_gets_bars_and_is_not_stretched(size, aspect, inside):
    splice(
        "in.ts",
        {"frames": counting([90] * 5, (64, 32)), "sample_aspect_ratio": 1},
        {"frames": counting([90] * 3, size), "sample_aspect_ratio": aspect},
    )
    expected = np.full((32, 64), 16)
    expected[inside] = 200
    luma, *chroma = planes(run("in.ts", "out.mkv", *SAME, *EXACT)[-1])
    np.testing.assert_allclose(luma, expected, atol=1)
    assert np.unique(chroma).tolist() == [128]


def test_matrix_range_and_depth_follow_each_frame():
    """Each part is pure red in its own standard."""
    standards = [
        ("yuv420p", 1, 1, (63, 102, 240)),
        ("yuv420p", 6, 1, (81, 90, 240)),
        ("yuv420p", 6, 2, (76, 85, 255)),
        ("yuv444p10le", 9, 1, (294, 387, 960)),
    ]
    parts = [
        {
            "frames": [frame_of(red, pixel_format=form) for _ in range(3)],
            "colorspace": matrix,
            "color_range": levels,
        }
        for form, matrix, levels, red in standards
    ]
    splice("in.ts", *(each | {"options": {"crf": "1"}} for each in parts))
    results = run("in.ts", "out.mkv", *SAME, *EXACT)
    seen = [[plane[3, 3] for plane in planes(each)] for each in results]
    np.testing.assert_allclose(seen, [(63, 102, 240)] * 12, atol=1)


@pytest.mark.parametrize(("rate", "layout"), [(48000, "5.1"), (32000, "stereo")])
def test_sound_keeps_its_pitch_when_its_channels_or_rate_change(rate, layout):
    forms = [(48000, "stereo"), (rate, layout)]
    splice(
        "in.ts",
        *({"frames": 25, "extras": partial(sound, codec="aac", rate=r, layout=at)} for r, at in forms),
    )
    run("in.ts", "out.mp4", *SAME, says="changes its rate or its channels")
    with av.open("out.mp4") as file:
        assert (file.streams[1].layout.name, file.streams[1].rate) == (layout, 48000)
        wave = np.hstack([each.to_ndarray() for each in file.decode(audio=0)]).sum(0)
    assert len(wave) / 48000 == pytest.approx(2.05, abs=0.08)
    for first in (12000, 62000):
        spectrum = np.abs(np.fft.rfft(wave[first : first + 24000]))
        assert 2 * spectrum.argmax() == pytest.approx(48000 / 20 / 2 / np.pi, abs=2)


@pytest.mark.parametrize("source", ["in.ts", "in.vob"])
def test_a_track_that_starts_late_is_kept(source):
    def tracks(file):
        first, late = (file.add_stream("ac3", 48000, layout="mono", bit_rate=64000) for _ in range(2))
        return tone(first, seconds=14) + tone(late, start=12)

    write_clip(source, 70, times=range(0, 350, 5), codec="mpeg2video", extras=tracks)
    run(source, "out.mkv", *SAME, *EXACT)
    first, late = packets_of("out.mkv", "audio")
    assert late[0][0] - first[0][0] == pytest.approx(12, abs=1e-3) and len(late) == 32


def test_a_pipe_tells_of_a_track_that_came_too_late():
    def tracks(file):
        first, late = (file.add_stream("ac3", 48000, layout="mono", bit_rate=64000) for _ in range(2))
        return tone(first, seconds=14) + tone(late, start=12)

    write_clip("in.vob", 70, times=range(0, 350, 5), codec="mpeg2video", extras=tracks)
    process = d4r_process("run", "-", "-o", "out.mkv", "--backend", "cpu", *SAME)
    assert b"a track that starts late is left out" in process.communicate(Path("in.vob").read_bytes())[1]


@pytest.mark.parametrize("output", ["out.mkv", "out.mp4"])
def test_a_dvd_s_late_subtitles_are_all_kept(output):
    # Its size and the place of its commands, two fields of pixels, and commands to show it and to hide it.
    cue = bytes.fromhex(
        "002a000c 00010001 00010001 00000024 033210 04fff0 0500a01d00a00d 0600040008 01ff 0058002402ff"
    )

    def track(file):
        for second in (11, 13):
            stream = file.add_mux_stream("dvd_subtitle")
            packet = av.Packet(cue)
            packet.pts, packet.dts, packet.stream, packet.time_base = second, second, stream, Fraction(1)
            yield packet

    write_clip("in.vob", 38, times=range(0, 380, 10), codec="mpeg2video", extras=track)
    run("in.vob", output, *SAME)
    assert packets_of(output, "subtitle") == [[(11, cue)], [(13, cue)]]


def test_a_disc_s_uncompressed_sound_loses_nothing():
    write_clip("in.vob", 25, codec="mpeg2video", extras=partial(sound, codec="pcm_dvd", layout="stereo"))
    done = command("in.vob", "out.mkv", *SAME)
    assert done.returncode == 0 and "becomes flac" in done.stderr
    waves = []
    for name in ("in.vob", "out.mkv"):
        with av.open(name) as file:
            resampler = av.AudioResampler("s32")
            waves.append(
                np.hstack([resampler.resample(each)[0].to_ndarray() for each in file.decode(audio=0)])
            )
    np.testing.assert_array_equal(*waves)


@pytest.mark.parametrize(("source", "codec"), [("in.mkv", "mjpeg"), ("in.mp4", "libx264")])
def test_the_film_is_found_behind_a_thumbnail(source, codec):
    with av.open(source, "w") as file:
        thumbnail = file.add_stream(codec, 25, width=64, height=64, pix_fmt="yuvj420p")
        thumbnail.disposition = Disposition.default.value
        film = file.add_stream("libx264", 25, {"crf": "1"}, width=32, height=24)
        for stream, frames in ((thumbnail, counting([99], (64, 64))), (film, counting(range(20)))):
            for number, frame in enumerate(frames):
                frame.pts = number
            file.mux([packet for frame in [*frames, None] for packet in stream.encode(frame)])
    assert counted(run(source, "out.mkv", *SAME, *EXACT)) == [*range(20)]
    assert [len(each) for each in packets_of("out.mkv", "video")] == [20, 1]
