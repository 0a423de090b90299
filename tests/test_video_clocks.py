"""Recordings whose clocks start late, wrap or jump."""

from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clips import (
    counted,
    counting,
    packets_of,
    same_frames,
    sound,
    splice,
    subtitles,
    times,
    write_clip,
)
from d4r.media.video.clock import Clock
from video_runs import EXACT, SAME, run

pytestmark = pytest.mark.usefixtures("in_empty_folder")

WRAP = 2**33 // 90000
PRIMING = 481 / 48000
"""MP2 starts so much before its first sample."""


def recording(numbers, start=0, heard=1.0):
    """It starts at a whole second, and has so many seconds of sound."""
    return {
        "frames": counting(numbers),
        "times": range(25 * start, 25 * start + len(numbers)),
        "options": {"crf": "1"},
        "extras": heard and partial(sound, codec="mp2", start=start, seconds=heard),
    }


def sound_times(path):
    return np.array([time for time, _ in packets_of(path, "audio")[0]])


@pytest.mark.parametrize(("source", "start"), [("in.ts", 9 * 3600), ("in.mkv", 9 * 3600), ("in.ts", WRAP)])
def test_a_late_or_wrapping_clock_starts_at_0(source, start):
    write_clip(source, **recording(range(50), start, 2))
    results = run(source, "out.mkv", *SAME, *EXACT)
    assert counted(results) == [*range(50)]
    lead = 0 if source == "in.mkv" else PRIMING  # Matroska marks the priming, which then lies before 0.
    assert times(results) == pytest.approx(lead + np.arange(50) / 25, abs=1e-3)
    assert sound_times("out.mkv") == pytest.approx(lead - PRIMING + np.arange(84) * 0.024, abs=1e-3)
    assert counted(run(source, "out.mkv", *SAME, *EXACT, "--start", 1, "--end", 1.2)) == [*range(25, 30)]


@pytest.mark.parametrize(
    ("starts", "heard"),
    [((10, 10, 10), (0.6, 0.6, 0.6)), ((100, 5000, 20), (1.4, 1.4, 1.4)), ((10, 10, 10), (1, 0, 1))],
)
def test_splices_keep_every_frame_and_the_sound_in_step(starts, heard):
    splice("in.ts", *map(recording, [range(25), range(25, 50), range(50, 75)], starts, heard))
    results = run("in.ts", "out.mkv", *SAME, *EXACT)
    assert counted(results) == [*range(75)]
    shown, played = np.reshape(times(results), (3, 25)), sound_times("out.mkv")
    assert np.diff(shown) == pytest.approx(0.04, abs=1e-3)
    assert np.diff(shown[:, 0]) == pytest.approx(max(1, *heard), abs=0.03)
    assert len(played) == len(packets_of("in.ts", "audio")[0])
    firsts = [each[0] for each in played.reshape(np.count_nonzero(heard), -1)]
    assert firsts == pytest.approx(shown[np.nonzero(heard)[0], 0] - PRIMING, abs=2e-3)


def with_a_wild_time(content, stream_id, count, seconds):
    """A PES header has one or two times from its tenth byte on: 3, 15 and 15 bits, each before a set bit."""
    content, at = bytearray(content), -1
    for _ in range(count):
        at = content.index(bytes([0, 0, 1, stream_id]), at + 1)
    for first in (at + 9, at + 14)[: 1 + (content[at + 7] >> 6 & 1)]:
        old = int.from_bytes(content[first : first + 5])
        time = ((old >> 33 & 7) << 30 | (old >> 17 & 0x7FFF) << 15 | old >> 1 & 0x7FFF) + 90000 * seconds
        new = old & 0xF1_0001_0001 | time >> 30 << 33 | (time >> 15 & 0x7FFF) << 17 | (time & 0x7FFF) << 1
        content[first : first + 5] = new.to_bytes(5)
    return content


@pytest.mark.parametrize(("stream_id", "middle"), [(0xE0, 12), (0xC0, 4)], ids=["picture", "sound"])
def test_one_wild_time_in_a_broadcast_changes_nothing(stream_id, middle):
    write_clip("in.ts", **recording(range(25), 100))
    run("in.ts", "clean.mkv", *SAME, *EXACT)
    for count, seconds in ((middle, 5), (middle, -50), (1, 3000)):
        Path("wild.ts").write_bytes(with_a_wild_time(Path("in.ts").read_bytes(), stream_id, count, seconds))
        run("wild.ts", "out.mkv", *SAME, *EXACT)
        assert same_frames("out.mkv", "clean.mkv")
        assert packets_of("out.mkv", "audio") == packets_of("clean.mkv", "audio")


def test_one_wild_time_among_reordered_frames_moves_no_others():
    write_clip("in.mkv", counting(range(50)), options={"crf": "1"})
    with av.open("in.mkv") as clean, av.open("wild.mkv", "w") as wild:
        stream = wild.add_stream_from_template(clean.streams[0])
        for number, packet in enumerate(each for each in clean.demux() if each.size):
            packet.stream, packet.pts = stream, packet.pts + 20_000 * (number == 20)
            wild.mux(packet)
    results = run("wild.mkv", "out.mkv", *SAME, *EXACT)
    assert counted(results) == [*range(50)] and times(results) == pytest.approx(np.arange(50) / 25)


@pytest.mark.parametrize("source", ["in.ts", "in.mkv"])
def test_a_real_pause_between_frames_is_kept(source):
    shown = [*range(22), *range(400, 425)]
    write_clip(source, counting(range(47)), times=shown, options={"crf": "1"})
    results = run(source, "out.mkv", *SAME, *EXACT)
    assert counted(results) == [*range(47)] and times(results) == pytest.approx(np.array(shown) / 25)


def test_sound_may_start_long_before_the_picture():
    track = partial(sound, codec="mp2", start=1, seconds=36, rate=16000)
    write_clip("in.ts", 25, times=range(900, 925), extras=track)
    assert run("in.ts", "out.mkv", *SAME, *EXACT)[0].time == pytest.approx(35, abs=0.04)
    assert len(sound_times("out.mkv")) == len(sound_times("in.ts"))


@pytest.mark.parametrize("output", ["out.mkv", "out.mov"])
def test_packets_shorter_than_a_tick_keep_their_times(output):
    """TrueHD's have 40 samples, and Matroska counts milliseconds."""

    def track(file):
        stream = file.add_stream("pcm_s16le", 48000, layout="mono")
        for first in range(0, 48000, 40):
            packet = av.Packet(bytes(80))
            packet.pts, packet.dts, packet.duration = first, first, 40
            packet.stream, packet.time_base = stream, Fraction(1, 48000)
            yield packet

    write_clip("in.mkv", 25, extras=track)
    run("in.mkv", output, *SAME)
    if output == "out.mkv":
        assert packets_of(output, "audio") == packets_of("in.mkv", "audio")
    else:
        with av.open(output) as file:
            assert float(file.streams[1].duration * file.streams[1].time_base) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("out.mkv", [(0.1, b"One"), (0.3, b"Two"), (0.3, b"Six")]),
        ("out.webm", [(0.1, b"One"), (0.3, b"Two"), (0.3, b"Six")]),
        ("out.mp4", [(0.1, b"One"), (0.3, b"One\nTwo\nSix"), (0.5, b"One\nSix"), (0.7, b"Six")]),
    ],
)
def test_overlapping_subtitles_survive(output, expected):
    cues = [(100, 700, "One"), (300, 500, "Two"), (300, 900, "Six")]
    write_clip("in.mkv", 25, extras=lambda file: subtitles(file, *cues))
    run("in.mkv", output, *SAME)
    (found,) = packets_of(output, "subtitle")
    if output == "out.mp4":
        found = [(time, text[2 : 2 + text[1]]) for time, text in found if text[1]]
    assert found == expected


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0, 50, 9000]), st.integers(12, 60), st.integers(-4, 4)),
        min_size=1,
        max_size=5,
    ),
    st.integers(-120, 120),
)
def test_a_mended_clock_only_rises_and_moves_a_part_s_tracks_alike(parts, lag):
    """A part has a start in seconds, frames of 40 ms, and so many more of sound, stored `lag` ms late."""
    streams, packets = (
        [SimpleNamespace(index=at, type=kind) for at, kind in enumerate(("video", "audio"))],
        [],
    )
    for part, (start, frames, more) in enumerate(parts):
        own = [
            SimpleNamespace(
                stream=stream,
                pts=time,
                dts=time,
                was=time,
                part=part,
                duration=40,
                time_base=Fraction(1, 1000),
                is_discard=False,
            )
            for stream, count in zip(streams, (frames, frames + more), strict=True)
            for time in range(1000 * start, 1000 * start + 40 * count, 40)
        ]
        packets += sorted(own, key=lambda each: each.dts + lag * each.stream.index)
    mended = list(Clock({0, 1}, is_broadcast=True).mended(packets))
    assert sorted(map(id, mended)) == sorted(map(id, packets))
    for stream in streams:
        steps = np.diff([each.dts for each in mended if each.stream is stream])
        assert steps.min() >= 40 and steps.max() <= 5 * 40
    assert len({(each.part, each.pts - each.was) for each in mended}) == len(parts)
