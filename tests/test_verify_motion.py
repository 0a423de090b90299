"""`d4r verify` on a frames.json: each fault is named, its advice mends it, and correct frames pass."""

import json
import re
from functools import cache
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import OpenEXR
import pytest

import ray_tracer
import scenes
from d4r.media.raw import RawImage
from d4r.media.sequence import read_sequence
from helpers import NO_DRIVER, d4r_command

pytestmark = pytest.mark.usefixtures("in_empty_folder")
RENDER, OUTPUT = (112, 80), (224, 160)
UV = np.divide(1, RENDER)
IMAGES = ("color", "motion", "depth")


@cache
def film(seed=11, pace=5, count=6, render=RENDER, renderer=ray_tracer):
    return list(islice(renderer.film(seed, render, OUTPUT, pace), count))


def layers():
    return film(112, 3, renderer=scenes)


def write(frames, output=OUTPUT):
    entries = []
    for number, frame in enumerate(frames):
        entry = {key: np.asarray(value).tolist() for key, value in frame.items() if key not in IMAGES}
        frame = frame | {"color": np.dstack([frame["color"], frame["color"][..., :1]])}
        for role in frame.keys() & IMAGES:
            entry[role] = f"{role}{number}.raw"
            np.float32(frame[role]).tofile(entry[role])
        entries.append(entry | {"render": frame["color"].shape[1::-1], "bits": 32})
    Path("frames.json").write_text(json.dumps({"output": output, "frames": entries}))


def check(frames=None):
    if frames:
        write(frames)
    done = d4r_command("verify", "temporal", "frames.json", "--backend", "cpu", "--json")
    found = json.loads(done.stdout)["frames"]
    assert done.returncode == ("wrong" in results(found)), done.stderr
    return found


def results(found):
    return found["motion"]["result"], found["jitter"]["result"]


def follow(change):
    """Do what the words say, as a user would."""
    top = json.loads(Path("frames.json").read_text())
    for step in change.split("; then "):
        old = json.loads(json.dumps(top["frames"]))
        for number, entry in enumerate(top["frames"]):
            before = old[max(number - 1, 0)]
            names = dict(zip("whxy", [*entry["render"], *entry.get("jitter", [0, 0])], strict=True))
            if found := re.match(r'set "(motion_\w+)" to (\[.*?\])', step):
                entry[found[1]] = eval(found[2], names)
            elif found := re.match(r"change each frame's \"jitter\" from \[x, y\] to (\[.*?\])", step):
                entry["jitter"] = eval(found[1], names)
            elif found := re.match(r"add (\[.*?\]) times \(its jitter - the previous frame's\)", step):
                added = np.subtract(entry["jitter"], before["jitter"]) * eval(found[1], names)
                entry["motion_offset"] = (added + entry.get("motion_offset", 0)).tolist()
            elif found := re.match(r'give each frame the "jitter" that the (\w+) frame', step):
                entry["jitter"] = old[(number + {"next": 1, "previous": -1}[found[1]]) % len(old)]["jitter"]
            elif step.startswith('give each frame the "motion" file of the frame before'):
                entry["motion"] = before["motion"]
            elif found := re.match(r'name the channels of each "motion" .* as in ".*(#.*)"', step):
                entry["motion"] += found[1]
            else:
                assert step == 'write the "motion" files again with their two channels swapped'
                np.fromfile(entry["motion"], "<f4").reshape(-1, 2)[:, ::-1].tofile(entry["motion"])
    Path("frames.json").write_text(json.dumps(top))


def changed(key, change):
    return lambda frames: [each | {key: change(np.asarray(each[key]))} for each in frames]


def times(key, factors):
    return changed(key, lambda values: values * factors)


def swapped(key):
    return changed(key, lambda values: values[..., ::-1])


def listing(**keys):
    return lambda frames: [each | keys for each in frames]


def taken_from(key, later):
    return lambda frames: [
        each | {key: frames[(at + later) % len(frames)][key]} for at, each in enumerate(frames)
    ]


def with_steps(key, factor):
    def add(frames):
        steps = [(0, 0), *(np.subtract(now["jitter"], before["jitter"]) for before, now in pairwise(frames))]
        return [
            each | {key: each.get(key, 0) + np.multiply(factor, step)}
            for each, step in zip(frames, steps, strict=True)
        ]

    return add


def at_output_size(frames):
    return [
        {
            "color": each["color"],
            "jitter": each["jitter"],
            "motion": 2 * each["motion"].repeat(2, 0).repeat(2, 1),
        }
        for each in frames
    ]


def noisy(deviation, is_seed_fixed=False):
    def add(frames):
        for number, frame in enumerate(frames):
            random = np.random.default_rng(0 if is_seed_fixed else number)
            light = random.gamma(deviation**-2, deviation**2, frame["depth"].shape)
            fireflies = 300 * (random.random(light.shape) < 0.001)
            yield frame | {"color": frame["color"] * (light + fireflies)[..., None]}

    return lambda frames: list(add(frames))


def spoilt(frames, faults):
    for fault in faults:
        frames = fault(frames)
    return frames


def two_sizes():
    return film()[:4] + film(count=8, render=(140, 100))[4:]


# The words for the motion and for the jitter, and then the faults.
FAULTS = {
    "x flipped": ("x is flipped", None, times("motion", (-1, 1))),
    "y flipped": ("y is flipped", None, times("motion", (1, -1))),
    "forward": ("from the previous frame to this one", None, times("motion", -1)),
    "swapped": ("swapped", None, swapped("motion")),
    "UV": ("UV", None, times("motion", UV)),
    "clip space": ("clip space; y is flipped", None, times("motion", UV * (2, -2))),
    "output pixels": ("output pixels", None, times("motion", 2)),
    "a factor": ("times what they should be", None, times("motion", 37)),
    "two factors": ("times and", None, times("motion", (0.01, 7))),
    "unsigned": ("stored as 0.5", None, changed("motion", lambda motion: motion / RENDER + 0.5)),
    "a wrong scale listed": ("times what they should be", None, listing(motion_scale=OUTPUT)),
    "a needless offset": ('"motion_offset"', None, with_steps("motion_offset", 1)),
    "jitter in motion": ("include the jitter", None, with_steps("motion", -1)),
    "negated jitter in motion": ("include the jitter", None, with_steps("motion", 1)),
    "jitter in UV": ("include the jitter", None, with_steps("motion", -1), times("motion", UV)),
    "flipped at output size": ("y is flipped", None, at_output_size, times("motion", (1, -1))),
    "flipped under noise": ("both axes", None, noisy(0.2), times("motion", -1)),
    "jitter x": (None, "x is flipped", times("jitter", (-1, 1))),
    "jitter y": (None, "y is flipped", times("jitter", (1, -1))),
    "jitter negated": (None, "both axes are flipped", times("jitter", -1)),
    "jitter swapped": (None, "swapped", swapped("jitter")),
    "jitter in output pixels": (None, "output pixels", times("jitter", 2)),
    "jitter in clip space": (None, "clip space; y is flipped", times("jitter", UV * (2, -2))),
    "jitter by a factor": (None, "times what they should be", times("jitter", 0.2)),
    "jitter from 0 to 1": (None, "corner", changed("jitter", lambda jitter: jitter + 0.5)),
    "sample places": (None, "flipped; it is measured", changed("jitter", lambda jitter: 0.5 - jitter)),
    "jitter early": (None, "one frame early", taken_from("jitter", 1)),
    "y up in both": ("y is flipped", "y is flipped", times("motion", (1, -1)), times("jitter", (1, -1))),
}  # fmt: skip


def assert_named_and_mended(frames, words):
    found = check(frames)
    for part, expected in zip(("motion", "jitter"), words, strict=True):
        if expected:
            assert found[part]["result"] == "wrong" and expected in found[part]["reason"], found
        else:
            assert found[part]["result"] == "right", found
    for part in ("jitter", "motion"):
        if found[part]["change"]:
            follow(found[part]["change"])
    assert results(check()) == ("right", "right")


def as_the_engine_sees(frames):
    return np.array(
        [each.get("motion_scale", 1) * (each["motion"] + each.get("motion_offset", 0)) for each in frames]
    )


IN_QUICK_RUNS = (
    *("y flipped", "forward", "swapped", "UV", "output pixels", "a factor", "jitter in motion"),
    *("flipped at output size", "jitter x", "jitter swapped", "jitter in clip space", "sample places"),
)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        pytest.param(make, name, marks=[pytest.mark.full] * (make is film or name not in IN_QUICK_RUNS))
        for make in (layers, film)
        for name in FAULTS
    ],
)
def test_a_fault_is_named_and_its_advice_mends_it(make, name):
    assert_named_and_mended(spoilt(make(), FAULTS[name][2:]), FAULTS[name][:2])
    mended = list(read_sequence(Path("frames.json")).frames())
    truth = at_output_size(make()) if "output size" in name else make()
    # A factor that is not a usual one is estimated. All else comes back as it was.
    error = 0.15 if "factor" in name else 1e-4
    motions, true_motions = as_the_engine_sees(mended), as_the_engine_sees(truth)
    assert np.abs(motions - true_motions)[1:].max() < error * np.abs(true_motions).max()
    jitters, true_jitters = ([each["jitter"] for each in frames[1:]] for frames in (mended, truth))
    assert np.allclose(jitters, true_jitters, atol=error / 2)


def test_vectors_to_the_next_frame_are_told_from_negated_ones():
    """The two differ only where the speed changes, so this camera takes steps of very different lengths."""
    times_shown, (whole,) = (0, 1, 5, 6, 10, 12, 17), film(101, 0, 1, (160, 120), scenes)
    frames = [
        {
            "color": whole["color"][at : at + 80, 2 * at : 2 * at + 112],
            "motion": np.full((80, 112, 2), (2 * (at - following), at - following)),
            "depth": np.ones((80, 112)),
        }
        for at, following in pairwise(times_shown)
    ]
    motion = check(frames)["motion"]
    assert "between its frame and the next" in motion["reason"]
    follow(motion["change"])
    assert results(check()) == ("right", "unknown")


def test_advice_follows_a_changing_render_size():
    assert_named_and_mended(times("motion", -1)(two_sizes()), ("both axes", None))


def test_jitter_in_the_motion_of_a_still_scene():
    motion = check(with_steps("motion", -1)(film(pace=0)))["motion"]
    assert motion["reason"] == "the vectors include the jitter"
    follow(motion["change"])
    assert results(check()) == ("unknown", "right")


def test_swapped_channels_of_an_exr_are_named():
    write(layers())
    top = json.loads(Path("frames.json").read_text())
    for entry, frame in zip(top["frames"], layers(), strict=True):
        entry["motion"] += ".exr"
        channels = {"V.X": frame["motion"][..., 1].copy(), "V.Y": frame["motion"][..., 0].copy()}
        OpenEXR.File({}, channels).write(entry["motion"])
    Path("frames.json").write_text(json.dumps(top))
    assert_named_and_mended(None, ("swapped", None))


@pytest.mark.parametrize("pace", [0.6, 5])
def test_zero_motion_is_missing(pace):
    motion = check(times("motion", 0)(film(101, pace, renderer=scenes)))["motion"]
    assert motion["result"] == "wrong" and "it is missing" in motion["reason"]


def test_motion_of_another_scene_is_wrong():
    frames = [each | {"motion": other["motion"] - 2} for each, other in zip(layers(), film(), strict=True)]
    assert check(frames)["motion"]["result"] == "wrong"


@pytest.mark.parametrize(
    ("fault", "words"), [(times("jitter", 0), "missing"), (taken_from("jitter", 3), "not the pictures'")]
)
def test_unlisted_jitter_is_measured(fault, words):
    found = check(fault(film()))
    assert found["motion"]["result"] != "wrong" and words in found["jitter"]["reason"]
    steps = re.findall(r"(\[.*?\]) at frame (\d)", found["jitter"]["change"])
    assert len(steps) == 3
    for step, number in steps:
        before, now = (each["jitter"] for each in film()[int(number) - 1 : int(number) + 1])
        assert np.allclose(json.loads(step), np.subtract(now, before), atol=0.15)


def test_jitter_that_was_not_rendered():
    still = film(pace=0)
    found = check([still[0] | {"jitter": each["jitter"]} for each in still])
    assert results(found) == ("unknown", "wrong") and "do not move with it" in found["jitter"]["reason"]


def chessboard():
    """Point samples of edges along the pixel grid, which move by whole pixels."""
    for number, frame in enumerate(film()):
        x, y = np.meshgrid(
            *(np.arange(n) + 0.5 - j + 0.3 * number for n, j in zip(RENDER, frame["jitter"], strict=True))
        )
        colour = np.dstack([0.1 + (x // 9 + y // 9) % 2] * 3)
        yield frame | {"color": colour, "motion": np.full((*x.shape, 2), 0.3)}


def brightening():
    return [each | {"color": each["color"] * 3**at} for at, each in enumerate(film())]


def damaged(image):
    image = image.copy()
    image[::17, ::13], image[5::19, ::11], image[9::23, ::7] = np.nan, np.inf, -np.inf
    return image


RIGHT, STILL, UNKNOWN = ("right", "right"), ("unknown", "right"), ("unknown", "unknown")
CORRECT = {
    "perspective": (film, RIGHT),
    "layers": (layers, RIGHT),
    "bright": (lambda: times("color", 3e4)(film()), RIGHT),
    "dim": (lambda: times("color", 1e-6)(film()), RIGHT),
    "changing exposure": (brightening, RIGHT),
    "not finite": (lambda: spoilt(film(), [changed(role, damaged) for role in IMAGES]), None),
    "noisy": (lambda: noisy(0.2)(film()), RIGHT),
    "noise of a fixed seed": (lambda: noisy(0.4, True)(film()), None),
    "only such noise": (lambda: noisy(0.4, True)(changed("color", np.ones_like)(film())), UNKNOWN),
    "still": (lambda: film(pace=0), STILL),
    "frozen": (lambda: film(pace=0)[:1] * 5, UNKNOWN),
    "flat": (lambda: changed("color", np.ones_like)(film()), UNKNOWN),
    "black": (lambda: times("color", 0)(film()), UNKNOWN),
    "chessboard": (lambda: list(chessboard()), None),
    "one frame": (lambda: film()[:1], UNKNOWN),
    "two frames": (lambda: layers()[:2], RIGHT),
    "all reset": (lambda: listing(reset=True)(film()), UNKNOWN),
    "motion at output size": (lambda: at_output_size(film()), RIGHT),
    "two sizes": (two_sizes, RIGHT),
}  # fmt: skip


@pytest.mark.parametrize("name", CORRECT)
def test_correct_frames_are_not_blamed(name):
    make, expected = CORRECT[name]
    found = results(check(make()))
    assert "wrong" not in found and found == (expected or found)


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_cut_is_no_fault(is_reset):
    found = check([*film()[:4], layers()[0] | {"reset": is_reset}, *layers()[1:4]])
    assert results(found) == RIGHT and found["breaks"] == [4] * (not is_reset)


def test_a_long_sequence_is_sampled(monkeypatch):
    write(film())
    top = json.loads(Path("frames.json").read_text())
    top["frames"][0]["reset"] = True
    Path("frames.json").write_text(json.dumps(top | {"frames": top["frames"] * 100}))
    reads, read = [], RawImage.read
    monkeypatch.setattr(RawImage, "read", lambda *arguments: reads.append(0) or read(*arguments))
    found = check()
    assert results(found) == RIGHT and found["compared"][-1] == 599 and len(reads) <= 20 * len(IMAGES)


@pytest.mark.full
def test_devices_are_verified_beside_a_jitter_out_of_range():
    write(changed("jitter", lambda jitter: jitter + 0.5)(film(count=2, render=(64, 64))), (64, 64))
    done = d4r_command("verify", "temporal", "frames.json", "--backend", "wgpu")
    assert done.returncode == 1 and re.search(r"jitter +wrong.*\n(.*\n)+wgpu .* same", done.stdout)
    assert "to [x - 0.5, y - 0.5]" in done.stderr
    assert "`d4r verify`" in d4r_command("run", "frames.json").stderr


@pytest.mark.full
def test_frames_are_checked_even_without_a_device():
    write(times("motion", -1)(layers()))
    done = d4r_command("verify", "temporal", "frames.json", **NO_DRIVER)
    assert (
        done.returncode == 2
        and 'set "motion_scale" to [-2, -2]' in done.stderr
        and "no device" in done.stderr
    )
