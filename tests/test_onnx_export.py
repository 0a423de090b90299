"""Exported ONNX files, run by onnxruntime, against the reference."""

import itertools
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest

import d4r
from d4r import reference
from d4r.formats import onnx_export
from d4r.formats.onnx_export.converting import convert
from d4r.graph import OPS, Canvas, Input, Length, Pool, Setting, Warp
from d4r.graph.geometry import BORDERS
from d4r.graph.ops import PictureOp
from d4r.graph.signatures import ARITY
from d4r.networks.effects import with_effects
from d4r.networks.series import in_series
from d4r.testing.cases import CASES
from d4r.testing.effects_suite import CHAINS, chained, random_cnn2
from d4r.testing.graphs import alone, compact, picture, pooling, random_model, stretching
from d4r.testing.transformer_cases import TRANSFORMER_CASES

SIZES = [(1, 1), (2, 9), (16, 8), (37, 19), (67, 3)]
IN_TENSORRT = {
    "Abs", "Add", "And", "AveragePool", "Cast", "Ceil", "Concat", "Conv", "Cos", "DepthToSpace", "Div", "Elu",
    "Equal", "Erf", "Exp", "Expand", "Floor", "Gather", "Gelu", "Greater", "GreaterOrEqual", "GridSample",
    "Identity", "LayerNormalization", "LeakyRelu", "Less", "LessOrEqual", "Log", "MatMul", "Max", "MaxPool",
    "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "PRelu", "Range", "Reciprocal", "ReduceMax",
    "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare", "Relu", "Reshape", "Resize", "Round", "Shape",
    "Sigmoid", "Sign", "Sin", "Slice", "Softmax", "Softplus", "SpaceToDepth", "Sqrt", "Sub", "Sum", "Tan",
    "Tanh", "Transpose", "Unsqueeze", "Where",
}  # fmt: skip
"""These are in the table of onnx-tensorrt, which has no cubic Resize and no dilated pooling."""


def exported(model):
    """Return a function like `reference.evaluate` that runs the model's file."""
    file = onnx_export.write(model)
    onnx.checker.check_model(file, full_check=True)
    for node in onnx.load_from_string(file).graph.node:
        settings = {each.name: each.s for each in node.attribute}
        assert node.op_type in IN_TENSORRT
        assert node.op_type == "Conv" or "dilations" not in settings
        assert (node.op_type, settings.get("mode")) != ("Resize", b"cubic")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)

    def run(image, **others):
        given = {"input": image, **others}.items()
        feed = {
            name: each.transpose(2, 0, 1)[None] if np.ndim(each) else np.float32([each])
            for name, each in given
        }
        return session.run(["output"], feed)[0][0].transpose(1, 2, 0)

    return run


def assert_exports(model, sizes=SIZES, **values):
    graph, run = model.graph, exported(model)
    for width, height in sizes:
        image, others = picture(graph, width, height), dict.fromkeys(graph.value_names, 0.3) | values
        for name, shape in ((name, graph.shapes[name]) for name in graph.inputs[1:]):
            lengths = (height * shape.scale, width * shape.scale, shape.channels)
            others[name] = np.random.default_rng(1).random(lengths, np.float32)
        wanted = reference.evaluate(graph, image, **others)
        np.testing.assert_allclose(run(image, **others), wanted, rtol=1e-5, atol=2e-5, strict=True)


def assert_reads_back(model, folder, sizes=((1, 1), (37, 19))):
    (folder / "net.onnx").write_bytes(onnx_export.write(model))
    again = d4r.load(folder / "net.onnx", value_range=1, residual="none")
    assert (again.scale, again.licence) == (model.scale, model.licence)
    for size in sizes:
        image = picture(model.graph, *size)
        wanted = reference.evaluate(model.graph, image)
        np.testing.assert_allclose(reference.evaluate(again.graph, image), wanted, rtol=1e-5, atol=2e-5)


def test_every_operation_of_a_picture_network_has_a_conversion():
    assert {op for op in OPS.values() if issubclass(op, PictureOp)} <= convert.registry.keys()


@pytest.mark.parametrize("case", CASES)
def test_operation(case):
    assert_exports(CASES[case]())


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(each, marks=pytest.mark.full) for each in range(10, 300))]
)
def test_random_graph(seed):
    assert_exports(random_model(seed))


def test_keys_are_condensed_as_often_as_the_size_asks():
    assert_exports(CASES["keys-everywhere"](), [(63, 5), (64, 5), (3, 255), (260, 18), (1030, 2)])


@pytest.mark.parametrize("alignment", ["centres", "starts", "corners"])
@pytest.mark.parametrize("factors", [2, 3, 0.5, (1.5, 0.7), "any"], ids=str)
def test_every_kind_of_resize(factors, alignment):
    ways = [{"mode": "nearest", "rounding": each} for each in ("down", "up", "half_down", "half_up")]
    ways += [{"mode": "bicubic", "border": each} for each in ("mirror", "edge", "skip")] + [
        {"mode": "bilinear"}
    ]

    def body(net, x):
        size = (Length(Fraction(2, 3)) + 3, Length(multiple=4))
        net.like(
            net.concat(*(resized(net, x, size, way | {"alignment": alignment}) for way in ways)), x, "nearest"
        )

    def resized(net, x, size, way):
        return net.stretch(x, size, **way) if factors == "any" else net.scale(x, factors, **way)

    assert_exports(alone(1, body))


@pytest.mark.parametrize("border", BORDERS)
def test_padding_may_be_far_wider_than_the_picture(border):
    def body(net, x):
        wide = net.add(Canvas((Length(multiple=32) + 7, Length(Fraction(2)) + 3), (-5, 2), border, 0.5), x)
        net.like(net.conv(wide, 2, 5, 5, padding=(9, -1, -2, 6), border=border), x)

    assert_exports(alone(1, body))


@pytest.mark.parametrize("dilation", [(1, 1), (2, 1)])
def test_every_kind_of_mean(dilation):
    def body(net, x):
        for counts, rounds_up in itertools.product((False, True), repeat=2):
            op = Pool(
                "mean", (3, 4), counts, rounds_up, stride=(2, 3), dilation=dilation, padding=(2, 1, 2, 2)
            )
            x = net.like(net.add(op, x), x)

    assert_exports(alone(2, body))


@pytest.mark.parametrize("places", ["offsets", "pixels", "centres", "edges"])
def test_every_kind_of_sampling(places):
    def body(net, x):
        where = net.affine(x, 7, -3.4)
        ways = itertools.product(("nearest", "bilinear", "bicubic"), ("constant", "edge", "mirror"))
        net.concat(*(net.add(Warp(places, 3, *way), x, where) for way in ways))

    assert_exports(alone(2, body), [(1, 1), (2, 9), (13, 8)])


@pytest.mark.parametrize("name", CHAINS)
def test_effects(name):
    assert_exports(chained(CHAINS[name]), [(1, 1), (14, 9), (37, 19)])


@pytest.mark.parametrize("channels", [1, 4])
def test_effects_take_grey_and_only_move_alpha(channels):
    assert_exports(chained("(-> (rotate :angle 33) (sepia) (blend))", compact(channels)))


def test_parameters_that_are_not_finite():
    assert_exports(chained('(-> (zoom :amount "1 / a") (invert) (brightness :factor "log(b)"))'), a=0, b=2)
    assert_exports(chained('(color_adjust :brightness "log(b)")'), b=-1)


def test_the_functions_of_expressions():
    for name, count in ARITY.items():
        model = with_effects(None, [{"op": "brightness", "factor": [*"abc"[:count], f"{name}()"]}], {})
        run, white = exported(model), np.ones((1, 1, 3), np.float32)
        for numbers in [(6, 3, 4), (-7.5, 2, 1), (-2, -3, 0), (0, 0, 1), (0, -1, 0), (2.5, 0.5, 3)]:
            values = dict(zip("abc"[:count], numbers, strict=False))
            wanted = reference.evaluate(model.graph, white, **values)
            np.testing.assert_allclose(run(white, **values), wanted, 2e-5, 1e-6, err_msg=f"{name}{numbers}")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"profile": "late", "mip_level": 2, "border": "clamp", "blend": 0.7},
        {"mip_level": 3, "network_alpha": True, "activation": "sigmoid", "blend": 0.4},
    ],
)
def test_cnn2(options):
    assert_exports(random_cnn2((5, 1, 3), **options))


def test_a_series():
    models = [
        chained("(vignette)", compact()),
        stretching(),
        random_cnn2((3,), mip_level=1),
        CASES["u-net"](),
    ]
    assert_exports(in_series(models), SIZES[:4])


def test_the_file_names_its_inputs_and_their_defaults():
    def body(net, x):
        second = net.add(Input(3, scale=2), name="other")
        level = net.apply(
            "add", net.add(Setting("output", 7), x), net.add(Setting("level", is_plane=False), x)
        )
        net.apply("add", net.resize(net.apply("mul", x, level), 2), second)

    file = onnx.load_from_string(onnx_export.write(alone(3, body)))
    assert {
        each.name: [length.dim_param or length.dim_value for length in each.type.tensor_type.shape.dim]
        for each in (*file.graph.input, *file.graph.output)
    } == {
        "input": [1, 3, "height", "width"],
        "other": [1, 3, "2*height", "2*width"],
        "output_": [1],
        "level": [1],
        "output": [1, 3, "2*height", "2*width"],
    }
    assert {each.key: each.value for each in file.metadata_props}["default output_"] == "7"


def test_a_temporal_model_is_refused():
    with pytest.raises(d4r.InputError, match="temporal"):
        onnx_export.write(d4r.load("temporal"))


GATHERED = ("conv-strides", "conv-groups", "resamplings")
"""These resize to the nearest pixel by a step that follows the size, which only a Gather does exactly."""


@pytest.mark.parametrize(
    "case", [*sorted(CASES.keys() - {*TRANSFORMER_CASES, *GATHERED}), "mlp", "wide-norm"]
)
def test_d4r_reads_a_convolutional_export_back(tmp_path, case):
    assert_reads_back(CASES[case](), tmp_path)


@pytest.mark.parametrize(
    "make", [pooling, stretching, lambda: d4r.load("picture"), lambda: d4r.load("bicubic")]
)
def test_d4r_reads_a_whole_model_back(tmp_path, make):
    assert_reads_back(make(), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *("4xSPANkendata_fp32.onnx", "bsrn_s_x4.onnx", "espcn_x3.onnx", "dat_light_x4.pth", "dncnn_25.pth"),
        *("realcugan_se_up4x.param", "rlfn_s_x2.pth", "waifu2x_upconv_7_photo_x2.param"),
    ],
)
def test_a_real_model(shared, tmp_path, name):
    model = d4r.load(shared / "models" / name)
    image = picture(model.graph, 45, 31) / 4 + 0.3
    np.testing.assert_allclose(exported(model)(image), reference.evaluate(model.graph, image), atol=1e-4)
    if not name.startswith("dat"):
        assert_reads_back(model, tmp_path)
