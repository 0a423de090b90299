"""Runs scripts through the real vspipe, which has a Python of its own."""

import json
import os
import subprocess
import threading
from textwrap import dedent
from types import SimpleNamespace

import numpy as np
import pytest

import d4r
from d4r.engine.feeder import Feeder
from d4r.formats import package
from d4r.graph import Channels
from d4r.testing.graphs import alone, compact

PRELUDE = """
import json, random, threading, warnings
import numpy as np
import vapoursynth as vs
import d4r
from d4r.engine.feeder import Feeder
from d4r.vapoursynth import apply

core, found = vs.core, {}
core.std.BlankClip(length=1).set_output()

def clip_of(frames, form, **options):
    height, width = frames[0][0].shape
    blank = core.std.BlankClip(None, width, height, form, len(frames), **options)
    def fill(n, f):
        frame = f.copy()
        for at, plane in enumerate(frames[n]):
            np.asarray(frame[at])[...] = plane
        return frame
    return blank.std.ModifyFrame(blank, fill).std.RemoveFrameProps()

def planes_of(frame):
    return [np.array(frame[at], float) for at in range(len(frame))]

def ramps(side):
    y, x = (np.mgrid[:side, :side] + 0.5) / side
    return [0.1 + 0.8 * x, 0.9 - 0.8 * y, 0.9 - 0.5 * x - 0.3 * y]
"""


def vspipe(folder, script):
    """The script leaves what it finds in `found`. Its frames go to `frames.raw`."""
    ending = "open('found.json', 'w').write(json.dumps(found))"
    (folder / "script.vpy").write_text(f"{PRELUDE}\n{dedent(script)}\n{ending}\n")
    command = [os.environ["D4R_TEST_VSPIPE"], "script.vpy", "frames.raw"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def found_by(folder, script):
    done = vspipe(folder, script)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    return json.loads((folder / "found.json").read_text())


# Each case has a format, the options with which VapourSynth's resizer makes it, and the properties that
# d4r is then shown in place of the resizer's own.
FORMATS = {
    "rgb": ("RGB24", {}, {}),
    "rgb-10": ("RGB30", {}, None),
    "rgb-limited": ("RGB48", {"range_s": "limited"}, None),
    "rgb-half": ("RGBH", {}, {}),
    "rgb-single": ("RGBS", {}, None),
    "untagged": ("YUV420P8", {"matrix": 6}, {}),
    "unspecified": ("YUV420P9", {"matrix": 6}, {"_Matrix": 2}),
    "709-centre": ("YUV420P10", {"matrix": 1, "chromaloc": 1}, None),
    "2020-top-left": ("YUV420P12", {"matrix": 9, "chromaloc": 2}, None),
    "full-top": ("YUV420P16", {"matrix": 1, "chromaloc": 3, "range_s": "full"}, None),
    "old-full": ("YUV444P8", {"matrix": 6, "range_s": "full"}, {"_ColorRange": 0}),
    "422": ("YUV422P14", {"matrix": 7}, None),
    "422-bottom": ("YUV422P10", {"matrix": 1, "chromaloc": 5}, None),
    "440": ("YUV440P8", {"matrix": 4}, None),
    "half": ("YUV444PH", {"matrix": 1}, None),
    "single": ("YUV420PS", {"matrix": 9}, {"_Matrix": 9, "_Range": 0}),
    "grey": ("GRAY8", {}, {}),
    "grey-full": ("GRAY10", {"range_s": "full"}, None),
    "grey-single": ("GRAYS", {}, None),
}


@pytest.fixture(scope="module")
def differences(tmp_path_factory):
    """The model rotates the channels, doubles the size and halves the brightness. On ramps, every kind of
    interpolation agrees away from the edges, so only a wrong matrix, range or siting shows."""
    folder = tmp_path_factory.mktemp("formats")
    model = alone(3, lambda net, x: net.resize(net.add(Channels((1, 2, 0)), x), 2, "bilinear"))
    package.write(model, folder / "model.d4r")
    script = f"""
        model = d4r.load("model.d4r", fx="(brightness :factor 0.5)")
        for name, (form, options, props) in {FORMATS}.items():
            form, (red, green, blue) = core.get_video_format(getattr(vs, form)), ramps(32)
            pictures, base = (ramps(16), [green / 2, blue / 2, red / 2]), vs.RGBS
            if form.color_family == vs.GRAY:
                pictures, base = (ramps(16)[:1], [red / 2]), vs.GRAYS
            clips = (clip_of([each], base) for each in pictures)
            source, wanted = (each.resize.Bilinear(format=form, **options) for each in clips)
            if props is not None:
                source = source.std.RemoveFrameProps().std.SetFrameProps(**props)
            result = apply(source, model, backend="cpu")
            assert (result.format.id, result.width, result.height) == (form.id, 32, 32)
            pairs = zip(planes_of(result.get_frame(0)), planes_of(wanted.get_frame(0)))
            step = 1 if form.sample_type == vs.INTEGER else 2**-10
            middle = lambda plane: plane[tuple(slice(3 * side // 8, 5 * side // 8) for side in plane.shape)]
            found[name] = max(np.abs(middle(a - b)).max() for a, b in pairs) / step
    """
    return found_by(folder, script)


@pytest.mark.parametrize("name", FORMATS)
def test_colours_agree_with_vapoursynths_own_to_a_code(differences, name):
    assert differences[name] <= 1


def test_threads_in_any_order_give_each_frame_its_own_result(tmp_path):
    package.write(compact(features=4, depth=0), tmp_path / "model.d4r")
    fx, order = (
        "(brightness :factor (+ (* gain t) (/ frame_num 100)))",
        [*range(24), 7, 7, 23, 0, 16, 8, 1, 2],
    )
    frames = np.random.default_rng(0).integers(0, 256, (24, 3, 10, 14), np.uint8)
    np.save(tmp_path / "frames.npy", frames)
    script = f"""
        # The first frames get no further until four of them are there at once.
        core.num_threads, together, passes, run = 12, threading.Barrier(4), [0] * 4, Feeder.run
        def gathering(self, frame):
            if passes and passes.pop() == 0:
                together.wait(60)
            run(self, frame)
        Feeder.run = gathering
        clip = clip_of(np.load("frames.npy"), vs.RGB24, fpsnum=24000, fpsden=1001)
        clip = apply(clip, d4r.load("model.d4r", fx={fx!r}), values={{"gain": 0.5}}, backend="vulkan")
        core.std.Splice([clip[each] for each in {order}]).set_output()
    """
    found_by(tmp_path, script)
    results = np.fromfile(tmp_path / "frames.raw", np.uint8).reshape(len(order), 3, 20, 28)
    with d4r.Engine(d4r.load(tmp_path / "model.d4r", fx=fx), "reference") as engine:
        for number, (green, blue, red) in zip(order, results, strict=True):  # vspipe has FFmpeg's order.
            wanted = engine.run(np.dstack(frames[number]), gain=0.5, frame_num=number, t=number * 1.001 / 24)
            np.testing.assert_allclose(np.dstack([red, green, blue]), wanted, atol=1)


@pytest.fixture(scope="module")
def properties(tmp_path_factory):
    script = """
        def through(clip, model="bicubic", number=0, **options):
            return apply(clip, model, backend="cpu", **options).get_frame(number)

        plain = core.std.BlankClip(None, 16, 12, vs.YUV420P10, 2, color=[500, 300, 700])
        tagged = plain.std.SetFrameProps(
            _Matrix=1, _Range=1, _SARNum=8, _SARDen=9, _PictType="B", Raw=b"\\xff", List=[1.5, 2.5]
        )
        found["kept"] = [repr(sorted(each.props.items())) for each in (through(tagged), tagged.get_frame(0))]
        stretched = through(tagged, output_size=(32, 18)).props
        found["aspect"] = [stretched["_SARNum"], stretched["_SARDen"]]
        found["matrix"] = [through(plain, output_size=(each, 2)).props.get("_Matrix") for each in (32, 1280)]

        grey = d4r.load(fx="(grayscale)")
        mixed = plain[0].std.SetFrameProps(_Matrix=1) + plain[0].std.SetFrameProps(_Matrix=6)
        mixed = apply(mixed, grey, backend="cpu")
        found["lumas"] = [planes_of(each)[0][0, 0] for each in mixed.frames()]

        edge = clip_of([[np.tile(1023 * (np.arange(16) < 4), (12, 1))]], vs.GRAY10)
        edge = edge.std.SetFrameProps(_Range=1)
        alpha = through(plain[0].std.ClipToProp(edge), d4r.load("bicubic", fx="(flip)")).props["_Alpha"]
        found["alpha"] = [alpha.format.name, alpha.props["_Range"], planes_of(alpha)[0].tolist()]

        white = core.std.BlankClip(None, 4, 4, vs.RGBS, 2, fpsnum=0, color=[1, 1, 1])
        timed = through(white.std.SetFrameProps(_AbsoluteTime=1.5), d4r.load(fx="(brightness :factor t)"))
        found["time"] = planes_of(timed)[0][0, 0]

        spoilt = np.full((3, 8, 8), 0.5)
        spoilt[0, 4, 4] = np.nan
        found["mended"] = np.ptp(planes_of(through(clip_of([spoilt], vs.RGBS))))

        with warnings.catch_warnings(record=True, action="always") as caught:
            through(plain.std.SetFieldBased(2))
        found["warnings"] = [str(each.message) for each in caught]

        core.num_threads = 1
        levels = core.std.Splice([plain[0].std.BlankClip(color=[each, 512, 512]) for each in range(100, 112)])
        levels = apply(levels, "bicubic", backend="cpu")
        held = [levels.get_frame(each) for each in range(12)]
        found["held"] = [planes_of(each)[0].mean() for each in held]
    """
    return found_by(tmp_path_factory.mktemp("properties"), script)


def test_properties_are_kept(properties):
    result, source = properties["kept"]
    assert result == source and "Raw" in result


def test_a_stretched_picture_keeps_its_shape(properties):
    assert properties["aspect"] == [2, 3]


def test_a_guessed_matrix_is_named_where_players_would_guess_another(properties):
    assert properties["matrix"] == [None, 6]


def test_each_frame_has_its_own_matrix(properties):
    assert len(set(properties["lumas"])) == 2


def test_alpha_is_enlarged_and_moved_within_its_range(properties):
    name, is_full, alpha = properties["alpha"]
    assert (name, is_full, np.shape(alpha)) == ("Gray10", 1, (24, 32))
    assert set(np.ravel(np.array(alpha)[:, :20])) == {0} and set(np.ravel(np.array(alpha)[:, 25:])) == {1023}


def test_a_clip_without_a_rate_gives_its_frames_own_times(properties):
    assert properties["time"] == pytest.approx(1.5)


def test_a_sample_that_is_no_number_spoils_nothing(properties):
    assert properties["mended"] < 1e-6


def test_fields_are_warned_of(properties):
    assert ["deinterlace" in each for each in properties["warnings"]] == [True]


def test_results_that_are_still_held_are_not_written_over(properties):
    assert properties["held"] == [*range(100, 112)]


REFUSALS = {
    "apply(None)": "takes a video clip",
    "apply(core.std.Splice([blank, blank.std.Crop(2)], mismatch=True))": "size varies",
    "apply(core.std.Splice([blank, blank.std.BlankClip(format=vs.RGB24)], mismatch=True))": "format or size",
    "apply(blank.std.BlankClip(format=vs.GRAY32))": "more than 16 bits",
    "apply(blank.std.BlankClip(format=vs.YUV411P8))": "too little chroma",
    "apply(blank, 'temporal')": "motion and depth",
    "apply(blank, 'bicubic', backend='cpu', output_size=(33, 32))": "does not fit a result of 33×32",
    "apply(blank, d4r.load(fx='(brightness :factor gain)'), backend='cpu')": "`gain`",
    "first(blank.std.SetFrameProps(_ChromaLocation=5))": "frame 0: _ChromaLocation 5",
    "first(blank.std.ClipToProp(blank.std.BlankClip(8, 8, vs.GRAY8)))": "frame 0: _Alpha",
}


def test_what_cannot_be_done_is_refused_with_its_reason(tmp_path):
    script = f"""
        blank = core.std.BlankClip(None, 16, 16, vs.YUV420P8, 4)
        first = lambda clip: apply(clip, "bicubic", backend="cpu").get_frame(0)
        for call in {list(REFUSALS)}:
            try:
                eval(call)
            except vs.Error if call.startswith("first") else d4r.InputError as error:
                found[call] = str(error)
        apply(blank + blank.std.SetFrameProps(_Matrix=14), "bicubic", backend="cpu").set_output()
    """
    done = vspipe(tmp_path, script)
    assert done.returncode == 1 and "_Matrix 14 is not supported" in done.stderr, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    for call, reason in REFUSALS.items():
        assert reason in found[call]


def test_a_feeder_fills_the_device_before_it_waits_and_each_thread_gets_its_own_error():
    events, failures, queued = [], [], threading.Semaphore(0)

    def submit(frame):
        if frame.number == 2:
            raise d4r.InputError("refused")
        frame.jobs = [None]
        events.append(f"submit {frame.number}")

    def run(number):
        frame = SimpleNamespace(number=number, jobs=(), result=lambda: events.append(f"wait {number}"))
        try:
            feeder.run(frame)
        except d4r.InputError:
            failures.append(number)

    feeder = Feeder(SimpleNamespace(submit=submit, executor=SimpleNamespace(depth=3)))
    gate, enqueue = threading.Event(), feeder._worker.submit
    enqueue(gate.wait)
    feeder._worker.submit = lambda call: (enqueue(call), queued.release())[0]
    threads = [threading.Thread(target=run, args=[number], daemon=True) for number in range(5)]
    for thread in threads:
        thread.start()
        queued.acquire()
    gate.set()
    for thread in threads:
        thread.join()
    assert events == ["submit 0", "submit 1", "wait 0", "submit 3", "wait 1", "submit 4", "wait 3", "wait 4"]
    assert failures == [2]
