import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import d4r
import goldens
from d4r import reference
from d4r.captures import Capture
from d4r.captures.replay import choose_launches, replay
from d4r.graph import Heads
from d4r.media.pictures import Bitmap, write_picture
from d4r.networks.temporal import Constants
from helpers import d4r_command
from recorder import (
    Recorder,
    first_file,
    golden_capture,
    record,
    seeded_preset,
    set_argument,
    two_frames,
    words,
)


def outcomes(path, stage=None, frame=None, *, backend="cpu", exact=False, **options):
    capture, open_engine = Capture(path), partial(d4r.Engine, backend=backend, exact=exact)
    return list(replay(capture, choose_launches(capture, stage, frame), open_engine, **options))


def differing(outcome):
    assert outcome.results
    return [name for name, found in outcome.results.items() if not found.is_same]


def is_identical(outcome):
    return {found.identical for found in outcome.results.values()} == {1}


def stage_capture(folder, stage, letter="M", hdr=True):
    """One stage's two launches."""
    return record(folder / "game", letter, hdr=hdr, computed=True, only=[stage])


@pytest.mark.parametrize(("letter", "hdr", "results"), [("M", True, 24), ("L", False, 25)])
def test_the_reference_repeats_every_stage_of_a_frame(tmp_path, letter, hdr, results):
    found = outcomes(record(tmp_path / "game", letter, hdr=hdr, computed=True), frame=1)
    assert (len(found), sum(len(each.results) for each in found)) == (14, results)
    assert [each.launch.stage for each in found if not is_identical(each) or each.notes] == []


def test_a_layer_takes_the_image_s_rows_from_another_launch_of_its_frame(tmp_path):
    path = record(tmp_path / "game", "M", computed=True, only=["layers", "downsample"])
    set_argument(first_file(path, "replay/*downsample*"), 76, "i", 45)
    parts = outcomes(path, "enc2", 0)[0].breakdowns
    assert [(len(each.channels), each.padding.span) for each in parts.values()] == [
        (96, range(12, 16)),
        (128, range(6, 8)),
    ]


def test_the_command_reports_and_exits_by_what_it_finds(tmp_path):
    path = record(tmp_path / "game", "M", computed=True, only=["expansion", "downsample"])
    done = d4r_command("replay", path, "--backend", "vulkan", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["backend"], len(report["results"])) == (0, "vulkan", 10)
    assert all(row["milliseconds"] > 0 and float(row["psnr"]) > 50 for row in report["results"])

    set_argument(max(path.glob("replay/*dec0*")), 160, "f", 6)
    first_file(path, "dump/*downsample*arg032*").unlink()
    done = d4r_command("replay", path, "--backend", "cpu")
    assert done.returncode == 1
    assert [line.split()[:3] for line in done.stdout.splitlines() if "differs" in line] == [
        ["1", "expansion", "shape"]
    ]
    assert "frame 0, downsample: skipped" in done.stderr

    shutil.rmtree(path / "dump")
    done = d4r_command("replay", path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "nothing to compare" in done.stderr


def test_a_missing_half_history_is_zeros_or_a_file(tmp_path):
    path = stage_capture(tmp_path, "input")
    named = max(path.glob("dump/*arg152*")).replace(tmp_path / "half.raw")
    (without,) = outcomes(path, frame=1)
    assert differing(without) == ["tokens"]
    assert "zeros are used" in without.notes[0]
    write_picture(tmp_path / "half.exr", Bitmap(two_frames("M", True, True)[1][1]["previous_half"]))
    for file in (named, tmp_path / "half.exr"):
        (given,) = outcomes(path, frame=1, half_history=file)
        assert is_identical(given)
        assert given.notes == [f"the previous half-size history is taken from {file}"]
    with pytest.raises(d4r.InputError, match="choose it with --frame"):
        outcomes(path, half_history=named)
    named.write_bytes(b"short")
    with pytest.raises(d4r.InputError, match=r"half\.raw is truncated: it has 5 bytes, and 66×72 pixels"):
        outcomes(path, frame=1, half_history=named)


def test_a_reset_needs_no_earlier_images_and_other_frames_do(tmp_path):
    path = stage_capture(tmp_path, "reconstruction")
    for file in [*path.glob("dump/*arg056*"), *path.glob("dump/*fmt80*")]:
        file.unlink()
    first, second = outcomes(path)
    assert (list(first.results), is_identical(first)) == (["packed", "history"], True)
    assert "argument 112 (half)" in first.notes[0]
    assert "argument 56 (previous_history)" in second.skipped


def test_images_are_cut_from_their_origins_and_the_output_may_be_rgb10a2(tmp_path):
    _, tensors = two_frames("L", False, True)[0]
    path = stage_capture(tmp_path, "downsample", "L", hdr=False)
    for offset, origin, shape, stored in (
        ("arg056", 64, "69x66x4-fmt16", tensors["color"].astype("<f2")),
        ("arg032", 40, "91x98x4-fmt80", words(tensors["downsample"].clip(0, 1), 10, 10, 10, 2)[..., None]),
    ):
        old = first_file(path, f"dump/*{offset}*")
        old.unlink()
        np.pad(stored, ((2, 0), (3, 0), (0, 0))).tofile(
            old.with_name(f"{old.name.rsplit('-', 2)[0]}-{shape}.bin")
        )
        set_argument(first_file(path, "replay/*"), origin, "2i", 3, 2)
    (outcome,) = outcomes(path, frame=0)
    assert outcome.results["output"].identical > 0.999


@pytest.mark.parametrize(
    ("stage", "argument", "message"),
    [
        ("input", (56, "i", 8), r"argument 56 \(render_size\) is \(8, 64\), and must be from 64"),
        ("input", (16, "i", 64), "rounded up to a multiple of 32"),
        ("input", (312, "i", 8), "from 0 to 7"),
        ("input", (168, "f", np.nan), "must be finite"),
        ("input", (248, "i", 1 << 30), "1.5 times an even size"),
        ("layers", (16, "i", 47), "must be even"),
        ("layers", (16, "2i", 16384, 16384), r"fmt-1\.bin has \d+ bytes, too few for argument 40"),
        ("layers", (24, "Q", 8), r"argument 24 \(tokens\) lies outside its allocation"),
        ("layers", (40, "Q", 8), r"argument 40 \(output\) lies outside its allocation"),
        ("expansion", (164, "f", 0), "between 0 and 100"),
        ("reconstruction", (148, "i", 70), r"fmt16\.bin is 66×64×4, and its launch takes 70×64×4"),
        ("downsample", (8, "i", 90), "two thirds"),
    ],
)
def test_unusable_arguments_are_named(tmp_path, stage, argument, message):
    path = record(tmp_path / "game", "M", only=[stage])
    set_argument(first_file(path, "replay/*"), *argument)
    with pytest.raises(d4r.InputError, match=message):
        outcomes(path)


@pytest.mark.parametrize("pattern", ["dump/*arg000*", "dump/*arg104*"])
def test_a_truncated_dump_is_named(tmp_path, pattern):
    file = first_file(record(tmp_path / "game", "M", only=["reconstruction"]), pattern)
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(d4r.InputError) as raised:
        outcomes(tmp_path / "game")
    assert f"{file} is truncated" in str(raised.value)


def test_what_cannot_be_replayed_is_refused_by_name(tmp_path):
    Recorder(tmp_path / "k").launch("dltss_pwin_enc0_layer")
    Recorder(tmp_path / "high").launch("rrlite_post_3_1_mvhi_hdr_folded")
    assert "(mvhi) are not known" in outcomes(tmp_path / "high")[0].skipped
    for name, stage, message in (
        ("k", "tube", "preset K has no stage 'tube'; choose from input, enc0"),
        ("high", "tube", "nothing to compare: .* no tube launch"),
        ("high", "tubes", "no stage 'tubes'; choose from input, enc1"),
        ("none", None, "no such folder"),
    ):
        with pytest.raises(d4r.InputError, match=message):
            outcomes(tmp_path / name, stage)


@pytest.mark.parametrize(("kind", "shift"), [("enc1", 2), ("enc2", 0), ("tube", 2), ("dec2", 0), ("dec1", 2)])
def test_a_single_launch_of_a_golden_layer(shared, tmp_path, kind, shift):
    case, raw = (
        goldens.layer_case(shared, kind, shift, shift, exact=True),
        goldens.arrays(shared, kind)["raw"],
    )
    tensors = list(case.inputs.values()), list(case.expected.values())
    launch = Recorder(tmp_path / "game").layer(kind, raw.tobytes(), (shift, shift), *tensors)
    (stepped,), (plain,) = (outcomes(tmp_path / "game", kind, exact=exact) for exact in (True, False))
    assert (is_identical(stepped), is_identical(plain), differing(plain)) == (True, False, [])
    set_argument(launch, 8, "i", 2 - shift)
    assert "output" in differing(outcomes(tmp_path / "game")[0])


def test_the_golden_expansion_of_l_passes_in_relaxed_arithmetic_and_only_with_its_shift(shared, tmp_path):
    case = goldens.layer_case(shared, "dec0l", 2, 0)
    preset = replace(seeded_preset("L"), last=case.op)
    heads = Heads(preset="L", sharpness_limit=8.0, correlation_gain=preset.constants.correlation_gain)
    images = reference.run_node(heads, [case.expected["dec0l"]], case.frame)
    tensors = dict(zip(("feature", "gates", "mix", "shape"), images, strict=True))
    tensors |= {"dec1": case.inputs["coarse"], "enc0": case.inputs["skip"]}
    Recorder(tmp_path / "game").stages(preset, case.frame, tensors, ["expansion"])
    assert differing(outcomes(tmp_path / "game", backend="vulkan")[0]) == []
    set_argument(first_file(tmp_path / "game", "replay/*"), 8, "i", 0)
    assert differing(outcomes(tmp_path / "game")[0]) == ["feature", "gates", "mix", "shape"]


@pytest.mark.parametrize(("letter", "light"), [("M", "ldr"), ("L", "hdr")])
def test_golden_stages(shared, tmp_path, letter, light):
    data, tensors = goldens.arrays(shared, f"stages-{letter.lower()}-{light}"), {}
    preset = replace(
        seeded_preset(letter, light == "hdr"),
        dither=data["dither"],
        constants=Constants(*data["constants"].tolist()),
    )
    for stage in ("features", "reconstruction", "downsample"):
        case = goldens.stage_case(shared, letter, light, 1, stage)
        tensors |= case.inputs | case.expected
    tokens = reference.run_node(preset.first, [tensors["features"]], case.frame)
    tensors |= zip(("enc0", "enc0.merged"), tokens, strict=False)
    Recorder(tmp_path / "game").stages(preset, case.frame, tensors, ["input", "reconstruction", "downsample"])
    assert [differing(each) for each in outcomes(tmp_path / "game")] == [[], [], []]


def test_golden_captures_have_their_results_in_the_next_launch(shared, tmp_path):
    path = golden_capture(shared, "M", tmp_path)
    assert all(each.skipped for each in outcomes(path, frame=0))
    found = outcomes(path, frame=1, next_launch=True)
    assert [each.launch.stage for each in found if not is_identical(each)] == [
        "input",
        "expansion",
        "reconstruction",
        "downsample",
    ]
