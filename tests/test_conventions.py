"""A network's range and residual, found by a probe."""

import json
from dataclasses import replace

import numpy as np
import pytest

import d4r
from d4r import reference
from d4r.formats import package
from d4r.graph import Conv, Graph, Resize
from d4r.model import Conventions
from d4r.networks.adapters import with_conventions
from d4r.networks.series import Section
from d4r.testing.graphs import Sketch
from d4r.tools.probes import natural_picture
from helpers import d4r_command

IMAGE = natural_picture(3, 20, 12)


def upscaler():
    """The built-in one suits any range. This one is blind in the dark, so its range matters."""
    net = Sketch(3)
    Section.of(d4r.load("picture")).add_to(net, net.clip(net.input, 0.01, None))
    return net.model()


PICTURE = upscaler()


def ranged(model, takes, gives):
    return replace(with_conventions(model, Conventions(1 / takes, 1 / gives)), conventions=None)


def residual(mode):
    net = Sketch(3)
    whole = Section.of(PICTURE).add_to(net, net.input)
    net.apply("sub", whole, net.add(Resize(2, mode), net.input))
    return net.model()


def changed(change, scale=1):
    net = Sketch(3)
    change(net, net.add(Resize(scale, "bicubic"), net.input))
    return net.model()


def edges(net, source):
    laplacian = np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    return net.apply("abs", net.add(Conv(np.eye(3, dtype="f4")[..., None, None] * laplacian), source))


def high_pass(net, source):
    kernel = np.full((3, 3), -1 / 9, "f4") + np.pad(np.float32([[1]]), 1)
    return net.add(Conv(np.eye(3, dtype="f4")[..., None, None] * kernel), source)


def noise(net, source):
    """This is what a median filter would take away. It is blind in the dark, so its range matters."""
    median = source = net.clip(source, 0.01, None)
    for y, x in ((1, 0), (0, 1)):
        a, b = (net.pad(median, (y * way, x * way, -y * way, -x * way), "edge") for way in (1, -1))
        median = net.apply("max", net.apply("min", a, b), net.apply("min", net.apply("max", a, b), median))
    return net.apply("sub", source, median)


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """Loads a model as if a file in some format held it."""

    def load(model, **options):
        (tmp_path / "net").touch()
        monkeypatch.setattr("d4r.loading._through_plugins", lambda path: model)
        return d4r.load(tmp_path / "net", **options)

    return load


@pytest.mark.parametrize(
    ("model", "found"),
    [
        (PICTURE, (1, 1, "none")),
        (ranged(PICTURE, 255, 255), (255, 255, "none")),
        (ranged(PICTURE, 255, 1), (255, 1, "none")),
        (ranged(PICTURE, 1, 255), (1, 255, "none")),
        (residual("nearest"), (1, 1, "nearest")),
        (residual("bilinear"), (1, 1, "bilinear")),
        (residual("bicubic"), (1, 1, "bicubic")),
        (ranged(residual("nearest"), 255, 255), (255, 255, "nearest")),
    ],
)
def test_a_network_runs_rightly_with_no_option(loaded, model, found):
    model = loaded(model)
    assert model.conventions == (*found, True)
    expected = reference.evaluate(PICTURE.graph, IMAGE)
    np.testing.assert_allclose(reference.evaluate(model.graph, IMAGE), expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(
    "change",
    [
        edges,
        lambda net, x: net.affine(x, -1, 1),
        lambda net, x: net.affine(x, 1, [0.3, 0, 0.2]),
        lambda net, x: net.affine(x, 0, 0),
        lambda net, x: net.apply("log", net.affine(x, -1, 0)),
        lambda net, x: net.reduce(x, "mean", "channels"),
    ],
)
def test_a_network_that_is_not_meant_to_resemble_its_input_is_left_alone(loaded, change, scale):
    model = changed(change, scale)
    assert loaded(model).graph is model.graph


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_denoiser_that_gives_only_the_noise_has_it_taken_away(loaded, white, sign):
    bare = ranged(changed(noise), white, -sign * white)
    model = loaded(bare)
    assert model.conventions == (white, sign * white, "nearest", True)
    expected = IMAGE - reference.evaluate(changed(noise).graph, IMAGE)
    np.testing.assert_allclose(reference.evaluate(model.graph, IMAGE), expected, atol=1e-5)
    assert loaded(bare, value_range=white).conventions == model.conventions
    assert loaded(bare, value_range=1, residual="none").graph is bare.graph


@pytest.mark.parametrize(
    "change",
    [
        high_pass,
        lambda net, x: net.affine(high_pass(net, x), -0.6, 0),
        lambda net, x: net.affine(high_pass(net, high_pass(net, x)), 0.6, 0),
        lambda net, x: net.apply("tanh", net.affine(high_pass(net, x), 2, 0)),
        lambda net, x: net.clip(high_pass(net, x), -0.1, 0.1),
        lambda net, x: net.apply("relu", high_pass(net, x)),
        lambda net, x: net.apply("abs", noise(net, x)),
    ],
)
def test_a_filter_for_detail_is_not_taken_for_a_denoiser(loaded, change):
    model = changed(change)
    assert loaded(model).graph is model.graph


def test_options_override_the_probe(loaded):
    wide, bare = ranged(PICTURE, 255, 255), residual("nearest")
    assert loaded(wide, value_range=1).graph is wide.graph
    assert loaded(bare, residual="none").graph is bare.graph
    assert loaded(bare, residual="bicubic").conventions.residual == "bicubic"
    with pytest.raises(d4r.InputError, match="nearest"):
        loaded(bare, residual="yes")


def test_the_probe_runs_once_for_the_same_weights(loaded, monkeypatch):
    first = loaded(ranged(PICTURE, 255, 255)).conventions
    monkeypatch.setattr("d4r.reference.evaluate", lambda *_: pytest.fail("it probed"))
    assert loaded(ranged(PICTURE, 255, 255)).conventions == first
    with pytest.raises(pytest.fail.Exception, match="it probed"):
        loaded(ranged(PICTURE, 254, 255))


def test_a_package_runs_as_it_was_packed(tmp_path):
    bare = residual("nearest")
    package.write(bare, tmp_path / "bare.d4r")
    assert len(d4r.load(tmp_path / "bare.d4r").graph.nodes) == len(bare.graph.nodes)


def test_inspect_says_what_was_found(tmp_path):
    (tmp_path / "net.param").write_text(
        "7767517\n2 2\nInput in 0 1 x\nBinaryOp scale 1 1 x y 0=2 1=1 2=255.0\n"
    )
    (tmp_path / "net.bin").touch()
    report = json.loads(d4r_command("inspect", tmp_path / "net.param", "--json").stdout)
    keys = ("input_range", "output_range", "residual", "resembles_input")
    assert [report[key] for key in keys] == [1, 255, "none", True]


def test_real_models_are_read_rightly(shared, loaded):
    cugan = d4r.load(shared / "models/realcugan_se_up4x.param")
    assert cugan.conventions == (1, 1, "nearest", True)
    dncnn = d4r.load(shared / "models/dncnn_25.pth")
    bare = replace(dncnn, graph=Graph(dncnn.graph.nodes[:-1]))
    names = ("rlfn_s_x2.pth", "dncnn_25.pth", "4xSPANkendata_fp32.onnx", "espcn_x3.onnx")
    for model in [d4r.load(shared / "models" / name) for name in names]:
        assert model.conventions == (1, 1, "none", True)
        assert loaded(ranged(model, 255, 255)).conventions == (255, 255, "none", True)
    assert loaded(bare).conventions == (1, -1, "nearest", True)
    assert loaded(ranged(bare, 255, 255)).conventions == (255, -255, "nearest", True)
