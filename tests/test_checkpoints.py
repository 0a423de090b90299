import collections
import io
import os
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import d4r
from d4r.formats.unpickle import unpickle
from helpers import DATA, damaged, unzip, write_zip

CHECKPOINTS = sorted(path.name for path in DATA.glob("compact_*.pth"))


def compact_weights(channels=3, width=4, depth=1, scale=2):
    random = np.random.default_rng(0)
    sizes = [channels, *[width] * (depth + 1), channels * scale**2]
    weights = {}
    for layer in range(depth + 2):
        weights[f"body.{2 * layer}.weight"] = random.random(
            (sizes[layer + 1], sizes[layer], 3, 3), np.float32
        )
        weights[f"body.{2 * layer}.bias"] = random.random(sizes[layer + 1], np.float32)
        if layer <= depth:
            weights[f"body.{2 * layer + 1}.weight"] = random.random(width, np.float32)
    return weights


def load_weights(folder, weights):
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return d4r.load(folder / "model.safetensors")


def load_bytes(folder, content):
    (folder / "model.pth").write_bytes(content)
    return d4r.load(folder / "model.pth")


def with_pickle(folder, content):
    files = unzip(DATA / "compact_zip.pth") | {"compact_zip/data.pkl": content}
    return write_zip(folder / "model.pth", files)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_what_pytorch_gave(name):
    recorded = np.load(DATA / "compact_result.npz")
    with d4r.Engine(d4r.load(DATA / name), "cpu") as engine:
        np.testing.assert_allclose(engine.run(recorded["image"]), recorded["result"], atol=1e-6)


@settings(max_examples=25)
@given(st.sampled_from([1, 3, 4]), st.integers(1, 40), st.integers(0, 12), st.integers(1, 8))
def test_compact_settings_come_from_the_weights(tmp_path, channels, width, depth, scale):
    model = load_weights(tmp_path, compact_weights(channels, width, depth, scale))
    assert (model.architecture, model.input_channels, model.scale) == ("Compact", channels, scale)
    assert model.reach == depth + 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra.weight": np.ones(3, np.float32)}, "architecture is unknown"),
        ({"body.1.weight": np.ones((4, 4), np.float32)}, "architecture is unknown"),
        (
            {"body.2.bias": np.full(4, np.nan, np.float32)},
            "'body.2': its bias holds values that are not finite",
        ),
        ({"body.1.weight": np.full(4, 1e300)}, "'body.1'.* not finite"),
        ({"body.1.weight": np.ones(5, np.float32)}, "5 values for 4 channels"),
        ({"body.2.weight": np.ones((4, 5, 3, 3), np.float32)}, "takes 5 channels"),
        ({"body.4.weight": np.ones((7, 4, 3, 3), np.float32)}, "7 outputs are no enlargement of 3 channels"),
    ],
)
def test_wrong_weights_are_named(tmp_path, change, message):
    with pytest.raises(d4r.InputError, match=message):
        load_weights(tmp_path, compact_weights() | change)


def under(prefix, weights):
    return {prefix + key: each for key, each in weights.items()}


@pytest.mark.parametrize(
    ("prefix", "beside"),
    [
        ("_orig_mod.", ""),
        ("params.module._orig_mod.", ""),
        ("state_dict.model.", "state_dict.loss_fn.vgg.weight"),
        ("state_dict.generator_ema.", "state_dict.step_counter"),
        ("state_dict.my_upscaler.", "state_dict.discriminator.weight"),
        ("module.", "n_averaged"),
        ("", "step"),
        ("netG.", "netD.weight"),
        ("ema.ema_model.", "ema.initted"),
    ],
)
def test_wrappers_are_seen_through(tmp_path, prefix, beside):
    weights = under(prefix, compact_weights()) | ({beside: np.ones(1, np.float32)} if beside else {})
    assert load_weights(tmp_path, weights).architecture == "Compact"


def test_averaged_weights_win_and_a_part_is_not_taken_for_the_whole(tmp_path):
    both = under("generator.", compact_weights()) | under("generator_ema.", compact_weights(scale=3))
    assert load_weights(tmp_path, under("state_dict.", both)).scale == 3
    with pytest.raises(d4r.InputError, match="architecture is unknown"):
        load_weights(tmp_path, under("first.", compact_weights()) | under("second.", compact_weights()))


def test_a_trainer_s_records_are_inert():
    records = {"path": Path("runs"), "log": collections.deque([1]), "by": collections.defaultdict(list, a=[])}
    assert unpickle(io.BytesIO(pickle.dumps(records, 2)))[0] == {"path": {}, "log": {}, "by": {"a": []}}
    assert unpickle(io.BytesIO(b"clightning.fabric.utilities.data\nAttributeDict\n)R."))[0] == {}


@pytest.mark.parametrize("suffix", ["pth", "onnx", "safetensors", "param", "d4r"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html><html></html>", "web page"),
        (b"Entry not found", "server's error"),
    ],
)
def test_what_a_failed_download_leaves_is_named(tmp_path, suffix, content, message):
    (path := tmp_path / f"model.{suffix}").write_bytes(content)
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(path)


def test_another_architectures_config_is_ignored(tmp_path):
    config = {"config.num_layers": np.full(2, np.nan, np.float32)}
    assert load_weights(tmp_path, compact_weights() | config).architecture == "Compact"


@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_no_code_is_run(tmp_path, container):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = pickle.dumps(Payload(), 2)
    with pytest.raises(d4r.InputError, match=r"mkdir.*runs no code"):
        if container == "zip":
            d4r.load(with_pickle(tmp_path, content))
        else:
            load_bytes(tmp_path, pickle.dumps(0x1950A86A20F9469CFC6C, 2) + content)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02}r\xff\xff\xff\x7f.",
        b"\x80\x04\x8e\xff\xff\xff\xff\xff\x00\x00\x00.",
        b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.",
        b"\x80\x02})" + b"2\x86" * 60 + b"Ns.",
    ],
    ids=["far memo", "huge bytes", "deep key", "doubling key"],
)
def test_pickles_that_would_exhaust_the_machine_are_refused(content):
    with pytest.raises(d4r.InputError, match="damaged"):
        unpickle(io.BytesIO(content))


def test_a_tensor_must_fit_its_storage(tmp_path):
    files = unzip(DATA / "compact_zip.pth")
    files["compact_zip/data/0"] = files["compact_zip/data/0"][:-4]
    with pytest.raises(d4r.InputError, match="does not fit its storage"):
        d4r.load(write_zip(tmp_path / "model.pth", files))


def test_an_archive_that_claims_too_much_is_not_expanded(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        archive.writestr("archive/data.pkl", b"N.")
        archive.getinfo("archive/data.pkl").file_size = 3 << 30
    with pytest.raises(d4r.InputError, match="limit for a model is 2 GiB"):
        d4r.load(tmp_path / "model.pth")


def whole_files():
    files = [(DATA / name).read_bytes() for name in (*CHECKPOINTS, "package_v1.d4r")]
    return [*files, safetensors.numpy.save(compact_weights())]


@given(st.sampled_from(whole_files()), st.floats(0, 1, exclude_max=True))
def test_a_cut_off_file_is_refused(tmp_path, content, share):
    with pytest.raises(d4r.InputError, match="cannot load the model"):
        load_bytes(tmp_path, content[: int(len(content) * share)])


@settings(max_examples=400)
@given(st.sampled_from(whole_files()).flatmap(damaged))
def test_a_damaged_file_loads_or_is_refused(tmp_path, content):
    with suppress(d4r.InputError):
        assert load_bytes(tmp_path, content).scale == 2


@settings(max_examples=400)
@given(damaged(unzip(DATA / "compact_zip.pth")["compact_zip/data.pkl"]))
def test_a_damaged_pickle_loads_or_is_refused(tmp_path, content):
    with suppress(d4r.InputError):
        assert d4r.load(with_pickle(tmp_path, content)).scale == 2
