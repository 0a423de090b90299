import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import d4r
from d4r import reference
from d4r.engine.rounding_trials import worst_f16_psnr
from d4r.files import write_folder
from d4r.formats import package
from d4r.testing.graphs import Sketch, compact, picture, random_model
from d4r.testing.random_presets import random_preset
from helpers import DATA, edited_package, unzip, write_zip
from recorder import assert_same_graph

VALUES = st.none() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from([[], {}, [[]], True])


def as_folder(folder):
    folder.mkdir()
    for name, content in unzip(DATA / "package_v1.d4r").items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("form", ["zip", "folder"])
def test_format_version_1_opens(tmp_path, form):
    model = d4r.load(DATA / "package_v1.d4r" if form == "zip" else as_folder(tmp_path / "model.d4r"))
    recorded = np.load(DATA / "compact_result.npz")
    assert (model.name, model.architecture, model.licence) == ("compact_zip", "Compact", "MIT")
    assert model.safe_precision == "f16"
    np.testing.assert_allclose(
        reference.evaluate(model.graph, recorded["image"]), recorded["result"], atol=1e-6
    )


@settings(max_examples=40)
@given(st.integers(0, 10_000))
def test_any_graph_survives_packing(tmp_path, seed):
    model = random_model(seed)
    package.write(model, tmp_path / "a.d4r")
    loaded = d4r.load(tmp_path / "a.d4r")
    package.write(loaded, tmp_path / "b.d4r")
    assert (tmp_path / "a.d4r").read_bytes() == (tmp_path / "b.d4r").read_bytes()
    image = picture(model.graph, 5, 4)
    np.testing.assert_array_equal(
        reference.evaluate(loaded.graph, image), reference.evaluate(model.graph, image)
    )


@pytest.mark.parametrize(("letter", "hdr"), [("M", True), ("L", False)])
def test_a_temporal_model_survives_packing_in_f16(tmp_path, letter, hdr):
    model = replace(random_preset(letter, hdr=hdr).model("name"), extras={"enc1.spare": b"\0\1"})
    package.write(model, tmp_path / "a.d4r")
    loaded, files = d4r.load(tmp_path / "a.d4r"), unzip(tmp_path / "a.d4r")
    assert_same_graph(loaded.graph, model.graph)
    assert (loaded.extras, loaded.graph.state) == (model.extras, model.graph.state)
    assert len(files["weights.safetensors"]) < 2.1 * model.graph.parameters
    with pytest.raises(d4r.InputError, match=r"enc1\.spare' fails its SHA-256"):
        d4r.load(write_zip(tmp_path / "b.d4r", files | {"extras/enc1.spare": b"other"}))


def test_any_value_in_a_temporal_manifest_loads_or_is_refused(tmp_path):
    package.write(random_preset("L").model("name"), tmp_path / "a.d4r")
    files = unzip(tmp_path / "a.d4r")
    write_folder(tmp_path / "folder", files)

    @settings(max_examples=25)
    @given(st.data(), VALUES)
    def check(data, value):
        manifest = json.loads(files["model.json"])
        settable = [node["settings"] for node in manifest["graph"] if "settings" in node]
        parent, key = data.draw(st.sampled_from(list(places(settable))))
        parent[key] = value
        (tmp_path / "folder" / "model.json").write_text(json.dumps(manifest))
        with suppress(d4r.InputError):
            assert d4r.load(tmp_path / "folder").graph.is_temporal

    check()


def test_changed_weights_fail_the_hash(tmp_path):
    files = unzip(DATA / "package_v1.d4r")
    files["weights.safetensors"] = files["weights.safetensors"][:-1] + b"\x01"
    with pytest.raises(d4r.InputError, match=r"weights\.safetensors' fails its SHA-256"):
        d4r.load(write_zip(tmp_path / "model.d4r", files))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(version=3), "format version 3.*upgrade d4r"),
        (lambda manifest: manifest.update(files={}), "lists no hash"),
        (lambda manifest: manifest.update(reach=1), "reach that is not its graph's, which is 3"),
        (lambda manifest: manifest["graph"][1].update(op="fourier"), "unknown operation 'fourier'"),
        (
            lambda manifest: manifest["graph"][1].update(inputs=["output"]),
            "no earlier layer is called 'output'",
        ),
        (lambda manifest: manifest["graph"][2]["settings"].update(function="1; }"), "unknown function"),
        (lambda manifest: manifest["graph"][2]["settings"].update(more=1), "wrong settings"),
    ],
)
def test_a_wrong_manifest_is_explained(tmp_path, edit, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(edited_package(tmp_path / "model.d4r", edit))


def test_a_folder_cannot_name_files_outside_itself(tmp_path):
    folder = as_folder(tmp_path / "model.d4r")
    (tmp_path / "other").write_text("not the package's")
    manifest = json.loads((folder / "model.json").read_text())
    manifest["files"]["../other"] = "0"
    (folder / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(d4r.InputError, match="outside its folder"):
        d4r.load(folder)


def places(tree):
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(branch, dict | list):
            yield from places(branch)


@settings(max_examples=400)
@given(st.data(), VALUES)
def test_any_value_in_a_manifest_loads_or_is_refused(tmp_path, data, value):
    def edit(manifest):
        parent, key = data.draw(st.sampled_from(list(places(manifest))))
        parent[key] = value

    with suppress(d4r.InputError):
        assert d4r.load(edited_package(tmp_path / "model.d4r", edit)).scale == 2


@pytest.mark.parametrize(("lift", "lowest", "highest"), [(0, 60, 100), (500, 10, 45), (1e6, 0, 20)])
def test_probes_find_a_network_that_f16_spoils(lift, lowest, highest):
    net = Sketch(1)
    one, offset = np.ones((1, 1, 1, 1), np.float32), np.float32([lift])
    lifted = net.add(d4r.graph.Conv(one, offset), net.input)
    net.add(d4r.graph.Conv(one, -offset), lifted)
    assert lowest <= worst_f16_psnr(net.model().graph) <= highest
    assert worst_f16_psnr(compact().graph) > 60
