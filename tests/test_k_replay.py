"""`replay` on captures of preset K, whose results are the golden ones."""

import json
import shutil

import numpy as np
import pytest

import d4r
import golden_k
import golden_k_stages
from d4r import reference
from d4r.graph import FrameValues, Sizes
from helpers import d4r_command
from recorder import Recorder, set_argument
from recorder_k import NAMES, record_layer, record_stage, stage_kernel
from test_replay import differing, is_identical, outcomes

BACKENDS = ["cpu", pytest.param("vulkan", marks=pytest.mark.full)]


def layer_tensors(name, width=8, height=8):
    """An encoder's or dec5's input and results, with the shift 4, 4."""
    op = golden_k.layer(NAMES.index(name), (4, 4))
    tokens = golden_k.noise(1, 2, height, width, 16 if name == "enc0" else op.channels)
    size = (width, height)
    return [tokens], list(reference.run_node(op, [tokens], FrameValues(Sizes(size, size))))


@pytest.mark.parametrize("backend", BACKENDS)
def test_golden_layers(shared, tmp_path, backend):
    recorder = Recorder(tmp_path)
    for name, (op, inputs, results) in zip(
        np.repeat(["enc0", "enc2", "enc4", "dec5", "dec3", "dec0"], 2),
        golden_k.layer_cases(shared / "golden/k"),
        strict=True,
    ):
        last = record_layer(recorder, name, op.shift(0), inputs.values(), results)
    found = outcomes(tmp_path, frame=1, backend=backend)
    assert [differing(each) for each in found] == [[]] * 6
    assert is_identical(outcomes(tmp_path, "enc4", 0, exact=True)[0])
    set_argument(last, 56, "2i", 2, 6)
    assert differing(outcomes(tmp_path, "dec0", 1)[0]) == ["output"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", golden_k_stages.SEEDS)
def test_golden_stages(shared, tmp_path, name, backend):
    recorder = Recorder(tmp_path)
    for stage in ("input", "output"):
        reset, later = golden_k_stages.stage_cases(shared, name, stage)
        inputs = {role: each for role, each in reset.inputs.items() if not role.startswith("previous_")}
        record_stage(recorder, reset._replace(inputs=inputs))
        last = record_stage(recorder, later)
    found = outcomes(tmp_path, backend=backend)
    assert [(len(each.results), differing(each), each.notes) for each in found] == [
        (count, [], []) for count in (1, 1, 4, 4)
    ]
    height, parts = later.frame.sizes.output[1], found[-1].breakdowns
    assert (parts["output"].padding, parts["lumas"].padding.span.start) == (None, height)
    assert parts["feature"].padding.span == range(-(-height // 4), 16)
    set_argument(last, 176, "f", 0.5)
    assert "smallest_blend is 0.5, and d4r uses 0.02" in outcomes(tmp_path, "output", 1)[0].notes[0]


@pytest.mark.parametrize(
    ("stage", "argument", "message"),
    [
        ("input", (136, "f", 0), "1 over a size"),
        ("input", (64, "i", 99), "that of the output's token grid"),
        ("input", (80, "i", 1 << 30), "the render size less 1, within"),
        ("input", (96, "i", 3), r"\(depth_extent\) is \(3, 24\)"),
        ("input", (24, "f", np.nan), "within ±2"),
        ("input", (144, "f", -1), "positive and finite"),
        ("output", (136, "i", 1 << 30), "from 1 to 8192"),
        ("output", (90, "B", 1), "bytes 89 to 91"),
        ("output", (208, "i", 99), "its launch takes 31×25×4 from"),
        ("enc0", (0, "i", 9), "even, from 8 to 2048"),
        ("enc0", (0, "2i", 2048, 2048), "too few for argument 32"),
        ("enc0", (56, "i", 3), "even, from 0 to 6"),
    ],
)
def test_unusable_arguments_are_named(shared, tmp_path, stage, argument, message):
    if stage == "enc0":
        launch = record_layer(Recorder(tmp_path), stage, (4, 4), *layer_tensors(stage))
    else:
        launch = record_stage(Recorder(tmp_path), next(golden_k_stages.stage_cases(shared, "hdr", stage)))
    set_argument(launch, *argument)
    with pytest.raises(d4r.InputError, match=f"preset K: .*{message}"):
        outcomes(tmp_path)


def test_a_result_is_in_the_last_of_the_launches_that_finish_it(tmp_path):
    recorder, (inputs, results) = Recorder(tmp_path), layer_tensors("enc1")
    unfinished = [each + 1 for each in results]
    steps = [("", unfinished), ("_post1", unfinished), ("_post2", results), ("_post1", unfinished)]
    folders = [record_layer(recorder, "enc1", (4, 4), inputs, each, suffix) for suffix, each in steps]
    shutil.rmtree(folders[1])
    (outcome,) = outcomes(tmp_path)
    assert is_identical(outcome)
    for file in tmp_path.glob("dump/*_post2*"):
        file.unlink()
    assert outcomes(tmp_path)[0].skipped


def test_a_result_of_zeros_from_dec5_is_explained(tmp_path):
    inputs, (result,) = layer_tensors("dec5", 9)
    record_layer(Recorder(tmp_path), "dec5", (4, 4), inputs, [0 * result])
    done = d4r_command("replay", tmp_path, "--backend", "cpu")
    assert done.returncode == 2
    assert "preset K" in done.stderr and "all zeros, which an old translation layer causes" in done.stderr


def test_the_report_finds_a_channel_and_tells_the_padding_apart(tmp_path):
    recorder, (inputs, results) = Recorder(tmp_path), layer_tensors("enc4", 16, 16)
    results[0][12:, :, 17] += 1
    record_layer(recorder, "enc4", (4, 4), inputs, results)

    def report():
        done = d4r_command("replay", tmp_path, "--backend", "cpu", "--repeat", 3, "--stage", "enc4", "--json")
        assert done.returncode == 1
        return json.loads(done.stdout)["results"]

    assert report()[0]["inside"] is None
    recorder.launch(stage_kernel("output"), [(80, "2i", 256, 256), (136, "2i", 1000, 720)])
    output, merged = report()
    assert [at for at, each in enumerate(output["channels"]) if each["identical"] < 1] == [17]
    assert [(output[name]["first_row"], output[name]["rows"]) for name in ("inside", "padding")] == [
        (0, 12),
        (12, 4),
    ]
    assert (output["inside"]["identical"], output["padding"]["identical"]) == (1, 127 / 128)
    assert (merged["inside"]["rows"], merged["runs"], merged["result"]) == (6, 3, "same")

    done = d4r_command("replay", tmp_path, "--backend", "cpu", "--stage", "enc4")
    lines = [line.split()[2:] for line in done.stdout.splitlines()]
    assert ["output", "inside", "0–11", "100.00%", "0", "inf", "dB"] in lines
    (channels,) = (line[2:] for line in lines if line[:2] == ["output", "16–31"])
    assert [at for at, each in enumerate(channels) if each != "inf"] == [1]
    assert "at least 1" in d4r_command("replay", tmp_path, "--repeat", 0).stderr
