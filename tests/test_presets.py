import hashlib
import json
import struct
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings

import d4r
from d4r.captures import presets
from d4r.captures.presets.packed_layer import pack_layer
from d4r.files import write_folder
from d4r.formats import package, raw_weights
from d4r.networks.temporal import KINDS, preset_of
from d4r.testing.random_presets import random_layer, random_preset
from helpers import d4r_command, damaged
from recorder import assert_same_graph, golden_capture, record


@cache
def exported(letter):
    return presets.write(random_preset(letter).model(""))


def load_files(folder, files, *without):
    write_folder(folder, {name: content for name, content in files.items() if name not in without})
    return d4r.load(folder)


def summary(content):
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


@pytest.mark.parametrize("letter", "ML")
def test_golden_captures_export_the_golden_files_by_every_route(shared, tmp_path, letter):
    capture = golden_capture(shared, letter, tmp_path)
    hashes = json.loads((shared / "golden" / "swin" / "model-hashes.json").read_text())[letter]
    for case, options in (("frame0", {}), ("frame1", {"frame": 1}), ("frame0_ldr", {"ldr": True})):
        model = d4r.load(capture, **options)
        files = presets.write(model)
        assert {name: summary(each) for name, each in files.items() if name != "model.json"} == hashes[case]
        if case == "frame1":
            package.write(model, tmp_path / "model.d4r")
            assert presets.write(d4r.load(tmp_path / "model.d4r")) == files
            assert presets.write(load_files(tmp_path / case, files)) == files


@pytest.mark.parametrize("kind", KINDS)
def test_golden_layers_pack(shared, kind):
    golden = shared / "golden" / "swin"
    layer = raw_weights.read_layer(np.load(golden / f"{kind}.npz")["raw"].tobytes(), kind, 0, 0)
    packed, expected = pack_layer(layer, kind), json.loads((golden / "packed.json").read_text())[kind]
    assert packed.words == expected["offsets"]
    for string, name in ((packed.matrices, "b8"), (packed.vectors, "b16")):
        assert summary(string) == {"bytes": expected[f"{name}_bytes"], "sha256": expected[f"{name}_sha256"]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_raw_layout_uses_each_byte_once(kind):
    layout = raw_weights.layer_layout(kind)
    used = [
        positions.ravel() + byte
        for name, positions in layout.positions.items()
        for byte in range(1 if raw_weights.is_fp8(name) else 2)
    ]
    assert np.array_equal(np.sort(np.concatenate(used)), np.arange(4096 * (kind == "enc0l"), layout.size))


@pytest.mark.parametrize(
    ("letter", "tag", "sizes"),
    [("M", "D4RM0004", (1554816, 270144, 2996)), ("L", "D4RL0002", (1588736, 288576, 3592))],
)
def test_a_model_survives_its_folder(tmp_path, letter, tag, sizes):
    files, graph = exported(letter), random_preset(letter).model("").graph
    assert tuple(len(files[name]) for name in ("weights8.bin", "weights16.bin", "offsets.bin")) == sizes
    names = ("hipnet.bin", "offsets.bin", "weights16.bin", "weights8.bin")
    hashes = {name: summary(files[name])["sha256"] for name in names}
    assert files["model.json"].decode() == json.dumps(
        {"format": tag, "preset": letter, "files": hashes}, indent=1
    )
    for without in ([], ["hipnet.bin", "model.json"]):
        loaded = load_files(tmp_path / str(len(without)), files, *without).graph
        for ours, theirs in zip(loaded.nodes, graph.nodes, strict=True):
            assert ours.op.settings == theirs.op.settings
            assert all(np.array_equal(ours.op.arrays[name], each) for name, each in theirs.op.arrays.items())


def test_a_folder_from_an_odd_frame_keeps_all_shifts(tmp_path):
    model = d4r.load(record(tmp_path / "game", "L", dump=False), frame=1)
    preset = preset_of(load_files(tmp_path / "out", presets.write(model)))
    assert [op.shift_x for op in (preset.first, *preset.layers, preset.last)] == [
        0,
        0,
        0,
        *[0, 2] * 3,
        2,
        2,
        2,
    ]


@pytest.mark.parametrize("tag", ["D4RM0003", "D4RM0005", "D4RM0006", "D4RM0007", "D4RL0001"])
def test_related_tags_load(tmp_path, tag):
    files = exported(tag[3])
    files = files | {"offsets.bin": tag.encode() + files["offsets.bin"][8:], "ldr": b""}
    assert load_files(tmp_path, files, "model.json", "hipnet.bin").architecture == f"Preset {tag[3]}, LDR"


def put(offset, form, *values):
    def edit(content):
        result = bytearray(content)
        struct.pack_into(form, result, offset, *values)
        return bytes(result)

    return edit


@pytest.mark.parametrize(
    ("letter", "name", "edit", "message"),
    [
        ("M", "offsets.bin", put(0, "8s", b"D4RM0002"), "the tag 'D4RM0002'; d4r reads D4RM0003"),
        ("M", "offsets.bin", lambda content: content + b"\0", "has 2997 bytes, and D4RM0004 takes 2996"),
        ("M", "weights8.bin", lambda content: content[:-64], r"weights8\.bin has 1554752 bytes"),
        ("M", "offsets.bin", put(16, "<I", 8), "position 8 is outside weights8.bin, or no multiple of 64"),
        ("M", "offsets.bin", put(40, "<I", 1 << 31), "outside weights16.bin"),
        ("M", "offsets.bin", put(28, "<I", 1554816 - 64), "dec0.*no room for its 64×80 product"),
        ("M", "offsets.bin", put(24, "<I", 270144 - 64), "dither table"),
        ("M", "offsets.bin", put(44 + 4 * 68, "<I", 60000), "enc1, where offsets.bin.*offset 68 is 60000"),
        ("M", "offsets.bin", put(44, "<I", 2**32 - 1), "puts its attention_gain outside"),
        ("M", "offsets.bin", put(44 + 4 * 71, "<I", 1 << 30), "offset 71 is 1073741824"),
        ("L", "offsets.bin", put(36, "<f", np.nan), "gate_gain must lie between 0 and 100"),
        ("L", "weights8.bin", put(0, "B", 0x7F), "enc0.*projection holds values that are not finite"),
        ("M", "weights16.bin", put(128, "<e", 9), "16 copies of its bias differ"),
        (
            "M",
            "hipnet.bin",
            lambda content: content[:-64],
            r"hipnet\.bin: the weights of layer dec1 lie outside",
        ),
        ("M", "hipnet.bin", put(48, "<i", 3), "layer enc1 has the shift 3, 2"),
        ("M", "hipnet.bin", put(16, "3s", b"abc"), "not that of rrlite_enc1_4x4"),
        ("M", "hipnet.bin", put(656, "<e", 99), "holds other weights for layer enc1"),
    ],
)
def test_a_wrong_folder_is_explained(tmp_path, letter, name, edit, message):
    files = exported(letter)
    with pytest.raises(d4r.InputError, match=message):
        load_files(tmp_path, files | {name: edit(files[name])}, "model.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"files": {"shader.spv": "0" * 64}}, r"'shader\.spv' fails its SHA-256"),
        ({"files": {"hip/a.hsaco": "0"}}, r"'hip/a\.hsaco' is missing"),
        ({"files": []}, "has no `files`"),
        ({"preset": "L"}, "states another format or preset"),
    ],
)
def test_the_manifest_is_checked(tmp_path, change, message):
    manifest = json.dumps(json.loads(exported("M")["model.json"]) | change).encode()
    with pytest.raises(d4r.InputError, match=message):
        load_files(tmp_path, exported("M") | {"model.json": manifest, "shader.spv": b"code"})


@pytest.mark.parametrize(("letter", "name", "length"), [("M", "offsets.bin", 2996), ("L", "hipnet.bin", 656)])
def test_any_damaged_table_loads_or_is_refused(tmp_path, letter, name, length):
    content = exported(letter)[name]
    load_files(tmp_path, exported(letter), "model.json", "hipnet.bin")

    @settings(max_examples=15)
    @given(damaged(content[:length]))
    def check(table):
        (tmp_path / name).write_bytes(table + content[len(table) :])
        with suppress(d4r.InputError):
            assert d4r.load(tmp_path).architecture == f"Preset {letter}, HDR"

    check()


@pytest.mark.parametrize(
    ("letter", "change", "message"),
    [
        ("M", {"constants": random_preset("L").constants}, "no place for M's constants"),
        ("L", {"first": random_layer("enc0l", 2, 0)}, "enc0 has unusual shifts"),
        ("L", {"last": replace(random_layer("dec0l"), storage="fp8")}, "dec0 does not have the shape"),
    ],
)
def test_what_a_folder_cannot_hold_is_refused(letter, change, message):
    with pytest.raises(d4r.InputError, match=message):
        presets.write(replace(random_preset(letter), **change).model(""))


def test_only_presets_export():
    with pytest.raises(d4r.InputError, match="not a temporal upscaler"):
        presets.write(d4r.load("bicubic"))


def test_pack_export_and_inspect(tmp_path):
    capture, out = record(tmp_path / "game", "L", dump=False, spare=b"spare"), tmp_path / "out"
    assert d4r_command("pack", capture, "--frame", 1, "--ldr", "-o", tmp_path / "l.d4r").returncode == 0
    packed = d4r.load(tmp_path / "l.d4r")
    assert (packed.f16_psnr, packed.reach) == (None, 0)
    assert_same_graph(packed.graph, d4r.load(capture, frame=1, ldr=True).graph)

    files = presets.write(packed)
    assert (files["ldr"], files["hipnet.bin"].count(b"spare")) == (b"1\n", 1)
    write_folder(out, files)
    assert d4r_command("export", capture, "--format", "preset", "-o", out, "--overwrite").returncode == 0
    assert {each.name: each.read_bytes() for each in out.iterdir()} == presets.write(d4r.load(capture))

    report = json.loads(d4r_command("inspect", out, "--json").stdout)
    assert report["architecture"] == "Preset L, HDR"
    grids = {each["name"]: each["grid"] for each in report["stages"]}
    assert (len(grids), grids["tube3"], grids["downsample"]) == (17, "padded/8", "output")
