"""Damage is named, gives exit status 1, and costs nothing but itself."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

from clips import moving, packets_of, pixels, read_clip, same_frames, sound, splice, times, write_clip
from helpers import d4r_command
from video_runs import EXACT, SAME, command, pieces_left_by, piped, run

pytestmark = pytest.mark.usefixtures("in_empty_folder")

FORMS = ["in.mkv", "in.mp4", "in.ts", "in.avi"]


def write_recording(name):
    """Write 2.4 seconds with a key frame every 0.4. Return the bytes, and where each frame's start."""
    muxing = {".mp4": {"movflags": "faststart"}, ".mkv": {"cluster_time_limit": "300"}}.get(
        Path(name).suffix, {}
    )
    options = {"g": "10", "bf": "0", "crf": "5", "sc_threshold": "0"}
    frames = [moving(number, (32, 24)) for number in range(60)]
    write_clip(name, frames, options=options, muxing=muxing, extras=partial(sound, codec="mp2", seconds=2.4))
    with av.open(name) as file:
        return bytearray(Path(name).read_bytes()), [each.pos for each in file.demux(video=0) if each.size]


def place(done, words):
    found = re.search(rf"{words} at 0:(\d\d\.\d)", done.stderr)
    assert done.returncode == 1 and found, done.stderr
    return float(found[1])


@pytest.mark.parametrize("name", FORMS)
def test_a_cut_off_file_gives_all_before_the_cut(name):
    content, starts = write_recording(name)
    whole = run(name, "whole.mkv", *SAME, *EXACT)
    Path(name).write_bytes(content[: starts[30] + 30])
    assert place(command(name, "out.mkv", *SAME, *EXACT), "cut off") == pytest.approx(1.2, abs=0.11)
    results = read_clip("out.mkv")
    assert len(whole) == 60 and pixels(results[:30]) == pixels(whole[:30]) and len(results) <= 31
    assert packets_of("out.mkv", "audio")[0][-1][0] > 0.8


@pytest.mark.parametrize("name", FORMS)
def test_after_a_drop_out_the_rest_is_there_and_in_step(name):
    content, starts = write_recording(name)
    whole = run(name, "whole.mkv", *SAME, *EXACT)
    content[starts[23] : starts[35]] = bytes(starts[35] - starts[23])
    Path(name).write_bytes(content)
    assert place(command(name, "out.mkv", *SAME, *EXACT), "picture is damaged") == pytest.approx(
        0.9, abs=0.21
    )
    results = read_clip("out.mkv")
    for part in (np.s_[:22], np.s_[-20:]):
        assert pixels(results[part]) == pixels(whole[part]) and times(results[part]) == times(whole[part])
    assert packets_of("out.mkv", "audio")[0][-20:] == packets_of("whole.mkv", "audio")[0][-20:]
    run(name, "out.mkv", *SAME, *EXACT, "--start", 2)


@pytest.mark.parametrize(("name", "codec"), [("in.ts", "libx264"), ("in.vob", "mpeg2video")])
def test_a_clean_splice_is_no_damage(name, codec):
    splice(name, *[{"frames": 25, "codec": codec, "extras": partial(sound, codec="ac3")}] * 3)
    assert len(run(name, "out.mkv", *SAME, *EXACT)) == 75


@pytest.mark.parametrize("output", ["out.mkv", "out.webm"])
def test_a_bad_sound_packet_costs_only_itself(output):
    def track(file):
        packets = sound(file, "aac")
        packets[25].update(b"\xff" * packets[25].size)
        return packets

    write_clip("in.mkv", 25, extras=track)
    assert place(command("in.mkv", output, *SAME), "sound is damaged") == 0.5
    assert len(read_clip(output)) == 25
    with av.open(output) as file:
        assert list(file.decode(audio=0))[-1].time == pytest.approx(1, abs=0.05)


def test_spoilt_pieces_are_made_again():
    write_clip("in.mp4", 100, options={"g": "25"})
    short, changed, swapped, good, *_ = pieces_left_by("in.mp4", "out.mkv", *SAME, *EXACT)
    short.write_bytes(short.read_bytes()[:-500])
    changed.write_bytes(changed.read_bytes()[:500] + bytes(9) + changed.read_bytes()[509:])
    swapped.write_bytes(good.read_bytes())
    run("in.mp4", "out.mkv", *SAME, *EXACT, says="3 of its finished pieces are damaged")
    assert len(run("in.mp4", "whole.mkv", *SAME, *EXACT)) == 100 and same_frames("out.mkv", "whole.mkv")


def write_with_a_bad_frame(name):
    """Only a decoder finds the fault."""
    content, starts = write_recording(name)
    content[starts[45] : starts[45] + 8] = b"\xff" * 8
    Path(name).write_bytes(content)


def test_damage_in_a_finished_piece_is_still_named_after_resuming():
    write_with_a_bad_frame("in.mp4")
    assert pieces_left_by("in.mp4", "out.mkv", *SAME, *EXACT)
    done = command("in.mp4", "out.mkv", *SAME, *EXACT)
    assert "60 of 60 frames done" in done.stderr
    assert place(done, "picture is damaged") == pytest.approx(1.8, abs=0.21)


def test_a_damaged_video_in_a_folder_is_named_and_written():
    Path("in").mkdir()
    write_with_a_bad_frame("in/bad.mp4")
    write_clip("in/good.mp4", 3)
    done = d4r_command("run", "in", "-o", "out", "--backend", "cpu", *SAME)
    assert (
        done.returncode == 1
        and "bad.mp4: its picture is damaged" in done.stderr
        and "good" not in done.stderr
    )
    assert [len(read_clip(f"out/{each}.mp4")) for each in ("bad", "good")] == [59, 3]


def test_an_avi_that_was_written_to_a_pipe_is_whole():
    with Path("in.avi").open("wb") as file, av.open(SimpleNamespace(write=file.write), "w", "avi") as output:
        stream = output.add_stream("ffv1", 25, width=32, height=24)
        output.mux([packet for each in [*map(moving, range(3)), None] for packet in stream.encode(each)])
    assert len(run("in.avi", "out.mkv", *SAME)) == 3


def test_a_pipe_that_is_cut_off_gives_its_whole_frames():
    write_clip("in.y4m", 10, codec="rawvideo")
    piped(
        Path("in.y4m").read_bytes()[:-99], "-o", "out.mkv", *SAME, *EXACT, says="cut off at 0:00.4", status=1
    )
    assert pixels(read_clip("out.mkv")) == pixels(map(moving, range(9)))
