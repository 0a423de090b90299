import json
import shutil
import struct
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import d4r
from d4r.captures import Capture
from d4r.captures.k_parameters import parameter_block
from d4r.captures.survey import Survey
from d4r.media.pictures import read_picture
from helpers import d4r_command, damaged
from recorder import (
    Recorder,
    assert_same_graph,
    first_file,
    golden_capture,
    record,
    seeded_preset,
    set_argument,
)

K_INPUT = "hiluma_engine_input_depthinv_mvlo_hdr_v2_rel"
K_OUTPUT = "hiluma_engine_output_depthinv_mvlo_hdr_max_v2_rel"


@pytest.fixture
def capture(tmp_path):
    return record(tmp_path / "game", "M", dump=False)


def edit_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def rename_kernel(folder, old, new):
    edit_text(folder / "manifest.txt", old, new)
    folder.rename(folder.with_name(folder.name.replace(old, new)))


@pytest.mark.parametrize("letter", "ML")
def test_a_capture_loads_as_the_model_that_made_it(tmp_path, letter):
    path, preset = record(tmp_path / "game", letter, dump=False, spare=b"spare"), seeded_preset(letter)
    for model in (d4r.load(path), d4r.load(path / "replay")):
        assert (model.name, model.architecture) == ("game", f"Preset {letter}, HDR")
        assert model.extras == {"enc2.spare": b"spare"}
        assert_same_graph(model.graph, preset.model("").graph)
    assert_same_graph(d4r.load(path, ldr=True).graph, replace(preset, hdr=False).model("").graph)
    later = {node.name: node.op for node in d4r.load(path, frame=1).graph.nodes}
    assert [(later[name].shift_x, later[name].shift_y) for name in ("enc1", "tube1")] == [(0, 2), (2, 0)]


def test_ldr_launches_are_preferred_for_an_ldr_model_and_serve_alone(tmp_path):
    path = record(tmp_path / "game", "L", dump=False)
    later = max(path.glob("replay/*enc0*"))
    set_argument(later, 268, "f", 7.0)
    rename_kernel(later, "hdr", "ldr")

    def summary(**options):
        features = next(node.op for node in d4r.load(path, **options).graph.nodes if node.name == "features")
        return features.hdr, features.change_scale

    assert (summary(), summary(ldr=True)) == ((True, 5.125), (False, 7.0))
    shutil.rmtree(first_file(path, "replay/*enc0*hdr"))
    assert summary() == (False, 7.0)


@pytest.mark.parametrize("letter", "ML")
def test_kernels_for_motion_at_output_size_give_the_same_model(tmp_path, letter):
    for folder in list(record(tmp_path, letter, dump=False).glob("replay/*mvlo*")):
        rename_kernel(folder, "mvlo", "mvhi")
    assert_same_graph(d4r.load(tmp_path).graph, seeded_preset(letter).model("").graph)


def test_pointers_resolve_without_records_and_unknown_records_are_skipped(capture):
    edit_text(first_file(capture, "replay/*enc1*/manifest.txt"), "pointer 0 0 256", "image-bind 3 what ever")
    assert_same_graph(d4r.load(capture).graph, seeded_preset("M").model("").graph)


def cut(path, size=100):
    path.write_bytes(path.read_bytes()[:size])


def overwrite_weights(folder):
    (folder / "alloc-0.bin").write_bytes(b"\xff" * (folder / "alloc-0.bin").stat().st_size)


def shorten_weights(folder):
    edit_text(folder / "manifest.txt", f" {(folder / 'alloc-0.bin').stat().st_size}\n", " 1000\n")
    cut(folder / "alloc-0.bin", 1000)


def add_preset_l(folder):
    source = first_file(folder.parent, "*enc0*")
    rename_kernel(shutil.copytree(source, folder.parent / source.name.replace("-000", "-002")), "_folded", "")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "alloc-0.bin").unlink(), r"enc1_4x4.alloc-0\.bin is missing"),
        (lambda folder: cut(folder / "alloc-0.bin"), r"enc1_4x4.alloc-0\.bin is truncated: it has 100 bytes"),
        (lambda folder: cut(folder / "args.bin"), r"args\.bin is truncated"),
        (lambda folder: cut(folder / "manifest.txt", 30), r"manifest\.txt: line 2 is not a valid `launch`"),
        (lambda folder: (folder / "manifest.txt").unlink(), r"manifest\.txt is missing"),
        (
            lambda folder: edit_text(folder / "manifest.txt", "alloc 0 ", "unread 0 "),
            r"alloc-0\.bin is missing: the recorder could not read",
        ),
        (
            lambda folder: edit_text(folder / "manifest.txt", "pointer 0 0 256", "pointer 0 0 99999"),
            r"manifest\.txt: the pointer in argument 0 \(weights\) lies outside its allocation",
        ),
        (
            lambda folder: set_argument(folder, 0, "Q", 64),
            r"args\.bin: the pointer .* outside its allocation",
        ),
        (lambda folder: set_argument(folder, 0, "B", 64), r"manifest\.txt and args\.bin disagree"),
        (lambda folder: set_argument(folder, 8, "i", 1), r"args\.bin: its shift is 1, 2"),
        (overwrite_weights, r"alloc-0\.bin: its attention_gain holds values that are not finite"),
        (shorten_weights, r"alloc-0\.bin: its weights take 71872 bytes, and only 744"),
        (add_preset_l, r"both presets, M \(replay-000993.*\) and L \(replay-002993"),
        (lambda folder: [shutil.rmtree(each) for each in folder.parent.glob("*enc0*")], "no input launch"),
        (lambda folder: [shutil.rmtree(each) for each in folder.parent.glob("*")], "holds no launches"),
    ],
)
def test_damage_is_named(capture, spoil, message):
    spoil(first_file(capture, "replay/*enc1*"))
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(capture)


def test_a_frame_must_exist_and_belong_to_a_capture(capture):
    with pytest.raises(d4r.InputError, match="no frame 2; its frames are 0 to 1"):
        d4r.load(capture, frame=2)
    with pytest.raises(d4r.InputError, match="not a capture"):
        d4r.load("bicubic", frame=0)
    with pytest.raises(d4r.InputError, match="not a temporal upscaler"):
        d4r.load("bicubic", ldr=True)


@pytest.mark.parametrize("name", ["manifest.txt", "args.bin"])
def test_any_damage_to_a_launch_is_listed_or_refused(tmp_path, name):
    path = record(tmp_path / "game", "L", only=["input"])
    file = first_file(path, f"replay/*/{name}")

    @settings(max_examples=60)
    @given(damaged(file.read_bytes()))
    def check(content):
        file.write_bytes(content)
        survey = Survey(Capture(path))
        assert len(survey.report["launches"]) == 2
        assert all(file.parent.name in problem or "dump" in problem for problem in survey.problems)
        with suppress(d4r.InputError):
            assert len(Capture(path).launches[0].before("weights")) <= 30464

    check()


INTEGERS = {1: "u1", 2: "<u2", 3: "<u4", 8: "i1", 9: "<i2", 10: "<i4"}
NORMALISED = {192: "u1", 195: "<u2", 198: "i1", 201: "<i2"}


def every_format():
    """Each format's number, its stored 2×1 image, and the values that this stands for."""
    for number, element in INTEGERS.items():
        stored = np.array([[[np.iinfo(element).min, 7, 100], [1, 2, 3]]], element)
        yield number, stored, stored
    for number, element in ((16, "<f2"), (32, "<f4")):
        stored = np.array([[[-1.5, 65504], [np.inf, 2**-20]]], element)
        yield number, stored, stored
    word = 1023 | 1 << 10 | 512 << 20 | 2 << 30
    yield 80, np.array([[[word], [0]]], "<u4"), [[[1, 1 / 1023, 512 / 1023, 2 / 3], [0, 0, 0, 0]]]
    for first, element in NORMALISED.items():
        lowest, highest = np.iinfo(element).min, np.iinfo(element).max
        for step, channels in enumerate((1, 2, 4)):
            stored = np.array([[[lowest] * channels, [highest, 1, 2, 3][:channels]]], element)
            values = [[[-1 if lowest else 0] * channels, [1, *np.arange(1, 4) / highest][:channels]]]
            yield first + step, stored, values


def test_inspect_saves_every_texture_format_as_exr(tmp_path):
    cases = list(every_format())
    images = {
        8 * place: (number, np.shape(values)[2], stored)
        for place, (number, stored, values) in enumerate(cases)
    }
    Recorder(tmp_path / "game").launch("some_kernel", textures=images | {320: (999, 1, cases[0][1])})
    done = d4r_command("inspect", tmp_path / "game", "--textures", tmp_path / "out")
    assert done.returncode == 0
    assert "unknown pixel format 999" in done.stderr
    assert "2×1×4 snorm16" in done.stdout
    assert len(list((tmp_path / "out").iterdir())) == len(cases) == 21
    for number, _, values in cases:
        colour, alpha, *_ = read_picture(first_file(tmp_path / "out", f"*-fmt{number}.exr"))
        pixels = colour if alpha is None else np.dstack([colour, alpha])
        np.testing.assert_allclose(pixels[..., : np.shape(values)[2]], values, rtol=1e-6, err_msg=str(number))


def test_inspect_lists_a_capture_and_then_names_a_truncated_texture(tmp_path):
    path = record(tmp_path / "game", "L")
    cut(texture := first_file(path, "dump/*enc0*arg080*"))
    shutil.rmtree(max(path.glob("replay/*downsample*")))
    done = d4r_command("inspect", path, "--json", "--textures", tmp_path / "out")
    assert done.returncode == 2
    assert f"{texture} is truncated: it has 100 bytes, and 66×64 pixels of f16 take 33792" in done.stderr
    assert not (tmp_path / "out").exists()
    report = json.loads(done.stdout)
    assert (report["preset"], report["frames"], len(report["other_dumps"])) == ("L", 2, 4)
    assert [(each["frame"], each["stage"]) for each in report["launches"][16:19]] == [
        (1, "enc2"),
        (1, "tube0"),
        (1, "tube1"),
    ]
    entry = report["launches"][14]
    assert (entry["arguments"]["jitter"], entry["arguments"]["dither_page"]) == ([-0.375, 0.25], 1)
    resources = {each["role"]: each for each in entry["resources"]}
    assert (resources["weights"]["delta"], resources["weights"]["allocation_bytes"]) == (256, 256 + 30464)
    assert (resources["near"]["kind"], resources["previous_half"]["dump"]["format"]) == ("surface", 80)


def test_an_allocation_that_the_recorder_could_not_read_is_a_gap(capture):
    edit_text(first_file(capture, "replay/*enc1*/manifest.txt"), "alloc 1 ", "unread 1 ")
    survey = Survey(Capture(capture))
    assert (len(survey.gaps), survey.problems) == (1, [])
    assert d4r.load(capture).architecture == "Preset M, HDR"


def record_k(path):
    recorder = Recorder(path)

    def exposures(**values):
        return {int(key[2:]): (16, 1, np.full((1, 1), value, "<f2")) for key, value in values.items()}

    values = [(24, "2fB", 0.25, -0.5, 1), (144, "2f", 2, 3), (156, "f", 5)]
    recorder.launch(K_INPUT, values, textures=exposures(at200=0.5, at208=0, at216=4))
    recorder.launch("dltss_pwin_enc0_layer", [(0, "2i", 80, 48), (56, "2i", 4, 0)])
    tables = {272: (bytes(3 * 32768),) * 2, 280: (bytes(32768),) * 2}
    values = [(160, "f", 2), (184, "5e", 1, 2, 3, 4, 5)]
    return recorder.launch(K_OUTPUT, values, arena=tables, textures=exposures(at256=3, at264=1.5))


def test_preset_k_is_decoded(tmp_path):
    output = record_k(tmp_path / "game")
    first, layer, last = Survey(Capture(tmp_path / "game")).report["launches"]
    block = bytes.fromhex(first["parameter_block"])
    assert (len(block), struct.unpack_from("<2f", block, 8)) == (128, (0.25, -0.5))
    assert struct.unpack_from("<I3f", block, 108) == (1, 5, 12, 0.5)
    assert layer["arguments"] == {"grid": (80, 48), "shift": (4, 0)}
    block = bytes.fromhex(last["parameter_block"])
    assert (len(block), struct.unpack_from("<I2f", block, 144)) == (188, (3 * 256, 1, 2))
    assert struct.unpack_from("<5f", block, 168) == (3, 4, 5, 1, 2)

    done = d4r_command("pack", tmp_path / "game", "-o", tmp_path / "k.d4r")
    assert (done.returncode, (tmp_path / "k.d4r").exists()) == (2, False)
    assert "preset K" in done.stderr and "no enc1 launch" in done.stderr
    set_argument(output, 90, "B", 1)
    assert "bytes 89 to 91 are not 0" in Survey(Capture(tmp_path / "game")).problems[0]


def test_preset_k_gives_the_golden_blocks(shared, tmp_path):
    capture = Capture(golden_capture(shared, "K", tmp_path))
    expected = np.load(shared / "golden" / "swin" / "k-params.npz")
    assert (capture.preset(), capture.frames, len(capture.launches)) == ("K", 3, 6)
    for launch in capture.launches:
        block = b"".join(field.content for field in parameter_block(launch))
        assert block == expected[f"{launch.stage}_blocks"][launch.frame].tobytes()
