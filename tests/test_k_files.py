"""Preset K's folders and captures, as sources of a model."""

import hashlib
import json
import shutil
import struct
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings

import d4r
import golden_k
import golden_k_stages
from d4r.captures import Capture, presets
from d4r.captures.survey import Survey
from d4r.files import write_folder
from d4r.formats import package
from d4r.formats.raw_k_weights import leftovers
from d4r.networks.preset_k import PresetK, preset_k_of
from helpers import d4r_command, damaged
from recorder import assert_same_graph, first_file, set_argument
from recorder_k import NAMES, allocations, lut, record_model
from test_captures import cut, edit_text
from test_presets import load_files, put


@cache
def seeded():
    layers = [golden_k.layer(number) for number in range(len(NAMES))]
    model = PresetK(hdr=True, layers=layers, tables=golden_k_stages.tables()).model("")
    return replace(model, extras=leftovers(allocations(), layers))


@cache
def exported(explicit=False):
    return presets.write(seeded(), explicit_gains=explicit)


def digest(content):
    return hashlib.sha256(content).hexdigest()


def folding(model):
    return {op.is_folded for op in preset_k_of(model).layers}


@pytest.mark.parametrize(("explicit", "numerics"), [(False, "folded-gains"), (True, "explicit-f16-gains")])
def test_the_golden_files_are_exported(shared, explicit, numerics):
    hashes, files = json.loads((shared / "golden/k/hashes.json").read_text()), exported(explicit)
    assert digest(files["weights.bin"]) == hashes[f"weights.bin, {numerics}"]
    assert all(digest(files[name]) == hashes[name] for name in ("lut.bin", "offsets.bin"))
    hipnet = files["hipnet.bin"]
    assert hipnet[:16] == b"D4RKHIP1\x0b" + bytes(7)
    entries = list(struct.iter_unpack("<32s2i2I2Q", hipnet[16:720]))
    assert [digest(hipnet[start : start + size]) for *_, start, size in entries] == list(
        hashes["raw"].values()
    )
    assert (entries[0][5], entries[5][:4]) == (720, (b"dltss_pwin_dec5_layer".ljust(32, b"\0"), 0, 2, 32))
    manifest = {"format": "d4r-k", "version": 2, "layers": NAMES, "variant": "hdr", "numerics": numerics}
    manifest["sha256"] = {name: digest(files[name]) for name in sorted(files.keys() - {"model.json"})}
    assert files["model.json"].decode() == json.dumps(manifest, indent=2) + "\n"


def test_a_capture_gives_its_model_and_every_route_keeps_its_bytes(tmp_path):
    model = d4r.load(record_model(tmp_path / "game", spare=b"spare!"))
    assert_same_graph(model.graph, seeded().graph)
    assert model.extras == seeded().extras | {"enc1.spare": b"spare!"}
    folded, explicit = (presets.write(model, explicit_gains=each) for each in (False, True))
    assert_same_graph(load_files(tmp_path / "explicit", explicit).graph, model.graph)
    package.write(load_files(tmp_path / "folded", folded), tmp_path / "k.d4r")
    packed = d4r.load(tmp_path / "k.d4r")
    assert folding(packed) == {True}
    assert [presets.write(packed, explicit_gains=each) for each in (False, True)] == [folded, explicit]
    with pytest.raises(d4r.InputError, match=r"extras/enc0\.unfolded has 2 bytes"):
        presets.write(replace(packed, extras={"enc0.unfolded": b"no"}))


@pytest.mark.parametrize(
    ("variant", "ldr", "light"),
    [({}, True, "LDR"), ({"light": "ldr", "depth": "reg"}, False, "LDR"), ({"motion": "mvhi"}, False, "HDR")],
)
def test_every_variant_of_a_capture_loads(tmp_path, variant, ldr, light):
    assert d4r.load(record_model(tmp_path, **variant), ldr=ldr).architecture == f"Preset K, {light}"


def test_an_old_folder_with_one_table_and_no_manifest(tmp_path):
    files = exported() | {
        "offsets.bin": b"D4RK0001" + exported()["offsets.bin"][8:],
        "lut.bin": lut()[:32768],
    }
    model = load_files(tmp_path, files, "model.json", "hipnet.bin")
    assert (folding(model), preset_k_of(model).lut) == ({True}, lut()[:32768])
    assert d4r.load(tmp_path, ldr=True).architecture == "Preset K, LDR"
    again = presets.write(model)
    assert again["weights.bin"] == files["weights.bin"] and "hipnet.bin" not in again
    with pytest.raises(d4r.InputError, match="its gains are folded"):
        presets.write(model, explicit_gains=True)


@pytest.mark.parametrize("without", ["model.json", "hipnet.bin"])
def test_either_optional_file_tells_explicit_gains(tmp_path, without):
    assert folding(load_files(tmp_path, exported(True), without)) == {False}


def stated(**change):
    return lambda content: json.dumps(json.loads(content) | change).encode()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        *((name, None, f"'{name}' is missing") for name in ("weights.bin", "offsets.bin", "lut.bin")),
        ("offsets.bin", put(0, "8s", b"D4RK0003"), "the tag 'D4RK0003'"),
        ("offsets.bin", put(0, "8s", b"D4RM0004"), "the tag 'D4RM0004'"),
        ("offsets.bin", lambda content: b"", "the tag ''"),
        ("offsets.bin", lambda content: content[:-4], "has 4764 bytes, and D4RK0002 takes 4768"),
        ("offsets.bin", put(8, "<I", 1 << 31), "states 2147483648 layers"),
        ("offsets.bin", put(16, "<I", 8), "enc0.*offset 0 is 8, which is .* no multiple of 16"),
        ("offsets.bin", put(16 + 4 * 100, "<I", 2**32 - 16), "offset 100 is 4294967280"),
        ("offsets.bin", put(16 + 4 * 4, "<I", 3799552 // 2 - 16), "its query ends beyond weights.bin"),
        ("weights.bin", lambda content: content[:-2], "has 3799550 bytes, and offsets.bin says 3799552"),
        ("weights.bin", put(0, "<H", 0x7E00), "enc0.*embed holds values that are not finite"),
        ("weights.bin", put(1024, "<e", 9), "16 copies of its embed_bias differ"),
        ("lut.bin", lambda content: content[:65536], "lut.bin: .* not 65536"),
        ("hipnet.bin", lambda content: content[:700], "does not start with D4RKHIP1"),
        ("hipnet.bin", put(72, "<Q", 1 << 62), "the weights of layer enc0 lie outside"),
        ("hipnet.bin", put(72, "<Q", 64), "enc0: its weights take 67264 bytes, and only 64"),
        ("hipnet.bin", put(48, "<i", 2), "enc0: it has the shift 2, 4"),
        ("hipnet.bin", put(720, "<e", 99), "other weights for layer enc0"),
        ("model.json", lambda content: content[:99], "not valid JSON"),
        ("model.json", stated(format="d4r"), "does not state the format 'd4r-k'"),
        ("model.json", stated(variant="sdr"), "`variant` .* must be 'hdr' or 'ldr'"),
        ("model.json", stated(numerics="explicit-f16-gains"), "shows that weights.bin has folded-gains"),
        ("model.json", stated(sha256=None), "no `sha256`"),
        ("model.json", stated(sha256={"x" * 999: "0", "lut.bin": "0"}), "'lut.bin' fails its SHA-256"),
        ("model.json", stated(sha256={"a.hsaco": "0"}), "'hip/a.hsaco' fails its SHA-256"),
    ],
)
def test_a_wrong_folder_is_explained(tmp_path, name, edit, message):
    files = exported() | {"hip/a.hsaco": b"code", name: edit and edit(exported()[name])}
    without = [name] if edit is None else [] if name == "model.json" else ["model.json"]
    with pytest.raises(d4r.InputError, match=f"preset K: .*{message}"):
        load_files(tmp_path, files, *without)


@pytest.mark.parametrize(
    ("name", "length"), [("offsets.bin", 4768), ("hipnet.bin", 720), ("model.json", 600)]
)
def test_any_damaged_table_loads_or_is_refused(tmp_path, name, length):
    content = exported()[name]
    write_folder(tmp_path, {each: exported()[each] for each in ("weights.bin", "offsets.bin", "lut.bin")})

    @settings(max_examples=12, derandomize=True)
    @given(damaged(content[:length]))
    def check(table):
        (tmp_path / name).write_bytes(table + content[len(table) :])
        try:
            assert presets.read(tmp_path).architecture == "Preset K, HDR"
        except d4r.InputError as error:
            assert str(error).startswith("preset K: ") and name in str(error)

    check()


def test_what_a_folder_cannot_hold_is_refused():
    preset = preset_k_of(seeded())
    first, *others = preset.layers
    for change, message in (
        ({"shifts": (0,) * 16}, "enc0 has unusual shifts"),
        ({"is_scored": True}, "enc0 does not have the shape"),
        ({"value": first.value * 0 + 32768}, "enc0 overflows f16; pass --explicit-gains"),
    ):
        with pytest.raises(d4r.InputError, match=message):
            presets.write(replace(preset, layers=[replace(first, **change), *others]).model(""))


def overlap(folder):
    edit_text(folder / "manifest.txt", "pointer 64 0 67264", "pointer 64 0 64")
    set_argument(folder, 64, "H", 64)
    set_argument(folder, 66, "H", 0)


def lengthen_tables(folder):
    edit_text(folder / "manifest.txt", " 524288\n", " 524290\n")
    (folder / "alloc-0.bin").write_bytes(lut() + bytes(2))


@pytest.mark.parametrize(
    ("kernel", "spoil", "message"),
    [
        ("dec3", shutil.rmtree, "no dec3 launch in frame 0"),
        ("output", shutil.rmtree, "no output launch in frame 0"),
        ("enc1", lambda folder: cut(folder / "alloc-0.bin"), r"alloc-0\.bin is truncated"),
        ("enc1", overlap, "layer enc0 take 67264 bytes, and those of enc1 begin after 64"),
        ("output", lengthen_tables, "has 524290 bytes, and the 16 filter tables take 524288"),
    ],
)
def test_a_wrong_capture_is_explained(tmp_path, kernel, spoil, message):
    spoil(first_file(record_model(tmp_path), f"replay/*_{kernel}_*"))
    with pytest.raises(d4r.InputError, match=f"preset K: .*{message}") as raised:
        d4r.load(tmp_path)
    survey = Survey(Capture(tmp_path))
    assert any(str(raised.value).endswith(each) for each in survey.problems + survey.gaps)


@pytest.mark.full
def test_pack_export_and_inspect(tmp_path):
    capture, out, packed = record_model(tmp_path / "game"), tmp_path / "out", tmp_path / "k.d4r"
    assert ["preset", "K"] in map(str.split, d4r_command("inspect", capture).stdout.splitlines())
    assert d4r_command("pack", capture, "--ldr", "-o", packed).returncode == 0
    assert d4r_command("export", packed, "--format", "preset", "-o", out, "--explicit-gains").returncode == 0
    assert (out / "weights.bin").read_bytes() == exported(True)["weights.bin"]
    report = json.loads(d4r_command("inspect", out, "--json").stdout)
    stages = {each["name"]: (each["grid"], *each["operations"]) for each in report["stages"]}
    assert (report["architecture"], len(stages)) == ("Preset K, LDR", 13)
    assert stages["dec4"] == ("tokens/16", "wide_layer (4 scored heads, explicit gains, expand)")
    assert stages["reconstruction"] == ("output", "k_output (16 filter tables)")

    load_files(tmp_path / "bare", exported(), "hipnet.bin")
    assert (
        d4r_command("export", tmp_path / "bare", "--format", "preset", "-o", out, "--overwrite").returncode
        == 0
    )
    assert not (out / "hipnet.bin").exists()
