import pickle
import shlex
import struct
import subprocess
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import d4r
from d4r import cli
from d4r.compiler import IoTypes, make_plan
from d4r.compiler.code import CodeSource
from d4r.formats import cnn2 as cnn2_file
from d4r.formats import package
from d4r.graph import Cnn2Inputs, FrameValues, Graph, Sizes
from d4r.media.pictures import Bitmap, read_picture, write_picture
from d4r.networks import cnn2
from d4r.reference.cnn2 import cnn2_inputs
from d4r_shaders import Target
from helpers import DATA, ROOT, damaged, unzip, write_zip

V1, V2, CHECKPOINT = DATA / "cnn2_v1.bin", DATA / "cnn2_v2.bin", DATA / "cnn2.pth"
RECORDED = dict(np.load(DATA / "cnn2_results.npz"))
GOLDENS = [
    ("mixed", "mixed.bin", "early"),
    ("legacy", "legacy.bin", "early"),
    ("mip2", "mip2_v2.bin", "late"),
]


def run(model, image=RECORDED["image"], depth=RECORDED["depth"], backend="cpu", precision="f32", tile=None):
    with d4r.Engine(model, backend, precision, tile=tile) as engine:
        return engine.run(image, **({} if depth is None else {"depth": depth}))


def assert_close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def settings_of(model):
    return {name: value for name, value in vars(cnn2.take_apart(model)[0]).items() if name != "weights"}


def random_weights(*sizes):
    random = np.random.default_rng(0)
    return [random.standard_normal((4, 12, size, size), np.float32) / (3 * size) for size in sizes]


def save_weights(folder, layers, **others):
    weights = {f"layers.{at}.weight": weight for at, weight in enumerate(layers)}
    safetensors.numpy.save_file(weights | others, folder / "model.safetensors")
    return folder / "model.safetensors"


def with_config(folder, config):
    """The checkpoint, whose pickle ends by setting `config` once more."""
    files = unzip(CHECKPOINT)
    key, value = (pickle.dumps(each, 2)[2:-1] for each in ("config", config))
    files["cnn2/data.pkl"] = files["cnn2/data.pkl"][:-1] + key + value + pickle.SETITEM + pickle.STOP
    return write_zip(folder / "model.pth", files)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `d4r` in this process, and gives its exit status and messages."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["d4r", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, capsys.readouterr().err

    return command


@pytest.fixture
def export(command, tmp_path):
    return lambda source, *options: command(
        "export", source, "--format", "cnn2", "-o", tmp_path / "out.bin", *options
    )


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden/cnn2"


@pytest.fixture(scope="module")
def pictures(golden):
    return [read_picture(golden / name).colour / np.float32(255) for name in ("input.png", "depth.png")]


@pytest.mark.parametrize(
    ("case", "file", "profile", "backend", "precision"),
    [
        # Software drivers take seconds to compile a 5×5 layer.
        pytest.param(*each, *path, marks=[pytest.mark.full] * (path[0] != "cpu" and each[0] != "legacy"))
        for each in GOLDENS
        for path in [("cpu", "f32"), ("vulkan", "f32"), ("vulkan", "f16")]
    ],
)
def test_goldens(golden, pictures, case, file, profile, backend, precision):
    image, depth = pictures
    expected, found = np.load(golden / f"{case}.npz"), {}
    for border in ("zero", "clamp"):
        model = d4r.load(golden / file, border=border, network_alpha=True)
        with d4r.Engine(model, backend, precision) as engine:
            found[f"{profile}_{border}"] = engine.run(image, depth=depth[..., 0])
            if border == "zero":
                found[f"{profile}_zero_depth1"] = engine.run(image)
    assert found.keys() == set(expected) - {"static"}
    for name, result in found.items():
        errors = result - expected[name].transpose(1, 2, 0)
        assert np.abs(errors).max() <= (1e-5 if precision == "f32" else 2 / 255), name
        assert np.square(errors).mean() <= 10 ** (-55 / 10), name


@pytest.mark.parametrize(("case", "file", "profile"), GOLDENS)
def test_golden_checkpoints_run_and_export(golden, pictures, export, tmp_path, case, file, profile):
    model = d4r.load(golden / f"{case}.pth", profile=profile, network_alpha=True)
    expected = np.load(golden / f"{case}.npz")[f"{profile}_zero_depth1"].transpose(1, 2, 0)
    assert_close(run(model, pictures[0], None), expected, 3e-4)
    assert export(golden / f"{case}.pth")[0] == 0
    assert (tmp_path / "out.bin").read_bytes() == (golden / file).read_bytes()
    assert export(golden / f"{case}.pth", "--mip-level", 0, "--overwrite")[0] == 0
    assert (tmp_path / "out.bin").read_bytes() == (golden / f"{case}.bin").read_bytes()


def test_golden_static_features(golden, pictures):
    """A layer that only passes four of them on shows u, v, the wave and 1."""
    expected = np.load(golden / "mip2.npz")["static"].transpose(1, 2, 0)
    assert_close(
        cnn2_inputs(Cnn2Inputs(2), pictures, FrameValues(Sizes((70, 46), (70, 46)))), expected[..., :4]
    )
    weight = np.eye(4, 12, 8, np.float32)[..., None, None]
    model = cnn2.build("place", [weight], wave="v", network_alpha=True)
    assert_close(run(model, pictures[0], None), expected[..., 4:].clip(0, 1))


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
@pytest.mark.parametrize("border", ["zero", "clamp"])
@pytest.mark.parametrize("version", [1, 2])
def test_files_give_what_pytorch_gave(version, border, backend):
    model = d4r.load(DATA / f"cnn2_v{version}.bin", border=border, network_alpha=True)
    assert_close(run(model, backend=backend), RECORDED[f"v{version}_{border}"])


def test_a_checkpoint_keeps_its_mip_level_and_is_early():
    assert settings_of(d4r.load(CHECKPOINT)) == settings_of(d4r.load(V1)) | {"mip_level": 2}
    assert_close(run(d4r.load(CHECKPOINT, profile="late")), RECORDED["v2_zero"][..., :3])


def test_blend_acts_on_colour_alone():
    expected = RECORDED["v2_zero"].copy()
    expected[..., :3] = 0.75 * RECORDED["image"] + 0.25 * expected[..., :3]
    assert_close(run(d4r.load(V2, blend=0.25, network_alpha=True)), expected)
    assert_close(run(d4r.load(V2, blend=0)), RECORDED["image"])


def test_depth_is_one_when_missing():
    model = d4r.load(V2)
    assert_close(run(model, depth=None), run(model, depth=np.ones_like(RECORDED["depth"])), 0)


def test_one_layer_applies_its_activation_once():
    model = cnn2.build("one", [np.eye(4, 12, dtype=np.float32)[..., None, None]], activation="sigmoid")
    assert_close(run(model), 1 / (1 + np.exp(-RECORDED["image"])))


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([1, 3, 5]), min_size=1, max_size=3),
    st.sampled_from(range(4)),
    st.sampled_from(["zero", "clamp"]),
    st.sampled_from([(1, 1), (3, 61), (50, 2), (43, 53)]),
    st.integers(9, 19),
)
def test_tiles_give_the_whole_picture(sizes, mip_level, border, shape, tile):
    model = cnn2.build("tiled", random_weights(*sizes), profile="late", mip_level=mip_level, border=border)
    pixels = np.random.default_rng(1).random((*shape, 4), np.float32)
    inputs = pixels[..., :3], pixels[..., 3]
    assert_close(run(model, *inputs, tile=tile), run(model, *inputs), 1e-6)


def test_tiles_give_the_whole_picture_on_a_gpu():
    model = d4r.load(V2, network_alpha=True)
    pixels = np.random.default_rng(1).random((43, 53, 4), np.float32)
    inputs = pixels[..., :3], pixels[..., 3]
    assert_close(run(model, *inputs, backend="vulkan", tile=13), run(model, *inputs))


@pytest.mark.parametrize(("rows", "border"), [(3, "zero"), (4, "clamp"), (6, "zero")])
def test_the_schedules_that_a_card_or_tuning_may_pick_give_the_same_picture(monkeypatch, rows, border):
    monkeypatch.setattr(
        CodeSource, "_best", lambda _, listed, tuned: replace(listed[0], rows=rows, unrolled=listed[0].size)
    )
    model = d4r.load(V2, border=border)
    assert_close(run(model, backend="vulkan"), run(model))


@pytest.mark.parametrize(("sizes", "wave"), [((3,), "v"), ((7, 15), "u")])
def test_workgroups_near_the_border_and_away_from_it_agree_with_the_reference(sizes, wave):
    model = cnn2.build("wide", random_weights(*sizes), wave=wave, activation="sigmoid")
    pixels = np.random.default_rng(1).random((49, 97, 4), np.float32)
    inputs = pixels[..., :3], pixels[..., 3]
    whole = run(model, *inputs, backend="vulkan")
    assert_close(whole, run(model, *inputs))
    assert_close(run(model, *inputs, backend="vulkan", tile=37), whole, 0)


@pytest.mark.parametrize(("mip_level", "gathered"), [(0, []), (1, ["mip"])])
def test_only_a_mip_level_takes_a_launch_beside_the_layers(mip_level, gathered):
    graph = cnn2.build("two", random_weights(3, 3), mip_level=mip_level, blend=0.5).graph
    stages = make_plan(graph, Target(), "f16", IoTypes.of(graph, "uint8", "uint8")).stages
    assert [stage.name for stage in stages] == [*gathered, "layers.0", "layers.1"]
    assert all(len(stage.schedule.kernel.buffers) <= Target().bindings for stage in stages)


def test_bands_of_rows_join_up(monkeypatch):
    monkeypatch.setattr("d4r.reference.bands._RUN_VALUES", 1)
    assert_close(run(d4r.load(V2, network_alpha=True)), RECORDED["v2_zero"])


def test_options_change_only_themselves(tmp_path):
    package.write(d4r.load(V2, border="clamp", blend=0.5, network_alpha=True), tmp_path / "model.d4r")
    packed = {"activation": "sigmoid", "wave": "v", "border": "clamp", "mip_level": 2}
    packed |= {"blend": 0.5, "network_alpha": True}
    others = {"activation": "clamp", "wave": "u", "border": "zero", "mip_level": 0}
    for name, value in (others | {"blend": 1, "network_alpha": False}).items():
        assert settings_of(d4r.load(tmp_path / "model.d4r", **{name: value})) == packed | {name: value}
    early = d4r.load(tmp_path / "model.d4r", profile="early", wave="v")
    assert settings_of(early) == packed | {"activation": "clamp"}


def test_options_keep_a_packages_effects(tmp_path):
    package.write(d4r.load(V2, fx="(invert)"), tmp_path / "model.d4r")
    assert_close(run(d4r.load(tmp_path / "model.d4r", border="clamp")), 1 - RECORDED["v2_clamp"][..., :3])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"profile": "middle"}, "unknown profile 'middle'; known are early, late"),
        ({"activation": "relu"}, "known are clamp, sigmoid"),
        ({"wave": "w"}, "known are u, v"),
        ({"border": "mirror"}, "known are zero, clamp"),
        ({"mip_level": 4}, "known are 0, 1, 2, 3"),
        ({"network_alpha": "no"}, "known are False, True"),
        *(({"blend": value}, "from 0 to 1") for value in (-0.1, 1.5, np.nan, "half")),
    ],
)
def test_bad_options_are_refused(option, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(V1, **option)


def test_options_are_refused_for_other_graphs():
    model = d4r.load(V1)
    *before, last = model.graph.nodes
    mixed = replace(model, graph=Graph([*before, replace(last, op=replace(last.op, wave="v"))]))
    for other, message in ((d4r.load("bicubic"), "not CNN2"), (mixed, "not that of a CNN2")):
        with pytest.raises(d4r.InputError, match=message):
            cnn2.configure(other, mip_level=1)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (0, 0x334E4E43, "it is not .*a CNN2 file"),
        (4, 3, "version 3"),
        (8, 0, "layers must be a whole number from 1 to 64, not 0"),
        (8, 2**32 - 1, "from 1 to 64"),
        (12, 2**32 - 1, "it has 1904 bytes, and its header implies"),
        (16, 4, "mip level 4"),
        (20, 0, "layer 0: its kernel size is 0"),
        (40, 2, "layer 1: its kernel size is 2"),
        (20, 17, "up to 15"),
        (24, 8, "8 inputs"),
        (28, 8, "8 outputs"),
        (72, 481, "layer 2: its weights end at 913, and the file has 912"),
        (36, 431, "431 weights, and a 3×3 kernel needs 432"),
        (80, 0x7C00, "'layers.0'.* not finite"),
        (1900, 0x7E00, "'layers.2'.* not finite"),
        (1904, 0, "it has 1908 bytes"),
    ],
)
def test_bad_files_are_refused(tmp_path, offset, value, message):
    content = bytearray(V2.read_bytes())
    content[offset : offset + 4] = struct.pack("<I", value)
    (tmp_path / "bad.bin").write_bytes(content)
    with pytest.raises(d4r.InputError, match=f"bad.bin: .*{message}"):
        d4r.load(tmp_path / "bad.bin")


def test_layers_are_found_by_their_index():
    """Here the weights are padded at both ends, and the table lists them out of order."""
    weights = np.arange(98, dtype="<f2")
    content = b"CNN2" + struct.pack("<13I", 1, 2, 98, 1, 12, 4, 49, 48, 1, 12, 4, 1, 48) + weights.tobytes()
    first, second = cnn2.take_apart(cnn2_file.read("padded", content))[0].weights
    assert (first[0, 0, 0, 0], first[1, 0, 0, 0], second[3, 11, 0, 0]) == (49, 61, 48)


@pytest.mark.parametrize("path", [V1, V2])
def test_a_cut_off_file_is_refused(path):
    content = path.read_bytes()
    for length in range(len(content)):
        with pytest.raises(d4r.InputError, match="cut off"):
            cnn2_file.read("cut", content[:length])


@given(damaged(V2.read_bytes()[:80]))
def test_a_damaged_header_loads_or_is_refused(header):
    with suppress(d4r.InputError):
        assert cnn2_file.read("damaged", header + V2.read_bytes()[80:]).output_channels == 3


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@given(damaged(unzip(CHECKPOINT)["cnn2/data.pkl"]))
def test_a_damaged_checkpoint_loads_or_is_refused(tmp_path, content):
    try:
        model = d4r.load(write_zip(tmp_path / "model.pth", unzip(CHECKPOINT) | {"cnn2/data.pkl": content}))
    except d4r.InputError as error:
        assert "plugin failed" not in str(error)
    else:
        assert model.architecture == "CNN2"


@settings(max_examples=25)
@given(st.lists(st.sampled_from(range(1, 16, 2)), min_size=1, max_size=5), st.sampled_from(range(4)))
def test_a_written_file_reads_back(sizes, mip_level):
    weights = random_weights(*sizes)
    content = cnn2_file.write(cnn2.Network(weights, mip_level=mip_level))
    network, _ = cnn2.take_apart(cnn2_file.read("again", content))
    assert (content[4], network.mip_level) == (2 if mip_level else 1, mip_level)
    for found, weight in zip(network.weights, weights, strict=True):
        np.testing.assert_array_equal(found, weight.astype(np.float16))


@pytest.mark.parametrize(
    ("config", "mip_level"),
    [
        (None, 0),
        ({"learning_rate": 0.1, "mip_level": None}, 0),
        ({"kernel_sizes": (3, 1, 3), "kernel_size": 3, "mip_level": 1}, 1),
        (Namespace(num_layers=3, mip_level=3), 3),
    ],
)
def test_configs(tmp_path, config, mip_level):
    assert settings_of(d4r.load(with_config(tmp_path, config)))["mip_level"] == mip_level


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"kernel_sizes": [3, 3, 3]},
            "kernel_sizes as 3, 3, 3, but its 3 layers have the kernel sizes 3, 1, 3",
        ),
        ({"kernel_size": 3}, "kernel_size as 3, but"),
        ({"num_layers": 4}, "num_layers as 4, but"),
        ({"mip_level": 4}, "unknown mip level 4"),
        ({"mip_level": [1, 2]}, "unknown mip level"),
        *(
            ({"mip_level": value}, "`mip_level` .* malformed")
            for value in ("2", 1.5, [], 10**400, np.int64(1))
        ),
    ],
)
def test_bad_configs_are_refused(tmp_path, config, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(with_config(tmp_path, config))


def test_safetensors_have_the_same_names(tmp_path):
    config = {"config.kernel_size": np.array(3), "config.mip_level": np.array(1)}
    model = d4r.load(save_weights(tmp_path, random_weights(*[3] * 11), **config))
    network, _ = cnn2.take_apart(model)
    assert (model.architecture, network.mip_level) == ("CNN2", 1)
    np.testing.assert_array_equal(network.weights, random_weights(*[3] * 11))


@pytest.mark.parametrize(
    ("layers", "others", "message"),
    [
        (random_weights(*[1] * 65), {}, "from 1 to 64, not 65"),
        (random_weights(3, 2), {}, "'layers.1'.* must be odd"),
        ([np.ones((8, 12, 3, 3), np.float32)], {}, r"needs \(4, 12, 3, 3\)"),
        (random_weights(3), {"layers.0.bias": np.ones(4)}, "unknown .* recognises .*CNN2"),
    ],
)
def test_bad_weights_are_refused(tmp_path, layers, others, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(save_weights(tmp_path, layers, **others))


@pytest.mark.parametrize(
    ("source", "options", "expected", "advice"),
    [
        (CHECKPOINT, [], V2, "--profile early"),
        (CHECKPOINT, ["--mip-level", 0], V1, ""),
        (V1, [], V1, ""),
        (V2, [], V2, ""),
        (V2, ["--mip-level", 0], V1, "--profile late"),
    ],
)
def test_export(export, tmp_path, source, options, expected, advice):
    status, messages = export(source, *options)
    assert (status, messages.partition("run it with ")[2].strip()) == (0, advice)
    assert (tmp_path / "out.bin").read_bytes() == expected.read_bytes()


def test_export_says_what_a_package_loses(export, tmp_path):
    model = d4r.load(V1, wave="v", border="clamp", blend=0.5, network_alpha=True, fx="(invert)")
    package.write(model, tmp_path / "model.d4r")
    _, messages = export(tmp_path / "model.d4r")
    assert "with --wave v --border clamp --blend 0.5 --network-alpha\n" in messages
    assert "--fx" in messages
    assert (tmp_path / "out.bin").read_bytes() == V1.read_bytes()


def test_a_refused_export_writes_nothing(export, tmp_path):
    large = save_weights(tmp_path, [np.full((4, 12, 1, 1), -65520, np.float32)])
    for arguments, message in (
        ([large], "layer 0 has a weight of size 65520"),
        (["bicubic"], "not CNN2"),
        ([V1, "--mip-level", 4], "mip level 4"),
    ):
        status, messages = export(*arguments)
        assert (status, message in messages, list(tmp_path.iterdir())) == (2, True, [large])
    (tmp_path / "out.bin").write_bytes(V1.read_bytes())
    assert "exists" in export(V2)[1]
    assert "also an input" in export(tmp_path / "out.bin", "--mip-level", 1, "--overwrite")[1]
    assert (tmp_path / "out.bin").read_bytes() == V1.read_bytes()


@pytest.mark.full
def test_the_example_fits_a_grade(command, tmp_path):
    pytest.importorskip("torch")
    source = read_picture(ROOT / "examples/chelsea.png").colour[::6, ::6]
    target = (255 * (source / 255) ** [0.7, 1, 1.4]).round().astype(np.uint8)
    paths = [tmp_path / name for name in ("source.png", "target.png", "grade.pth")]
    write_picture(paths[0], Bitmap(source))
    write_picture(paths[1], Bitmap(target))
    script = [sys.executable, ROOT / "examples/fit_cnn2.py", *paths, "--steps", "300"]
    lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines()
    for line in lines[-3:-1]:
        assert command(*shlex.split(line)[1:])[0] == 0
    errors = read_picture(tmp_path / "grade.png").colour / 255 - target / 255
    assert -10 * np.log10(np.square(errors).mean()) > 35
