"""ONNX files from PyTorch's two exporters, and files made here, against onnxruntime."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from onnx import numpy_helper, parser

import d4r
from d4r.formats import package
from d4r.graph import Elementwise
from d4r.graph.fitting import size_rules
from d4r.reference import evaluate
from helpers import DATA, damaged

EXPORTS = DATA / "exports"


def through_onnxruntime(path, array):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    (source,) = session.get_inputs()
    return session.run(None, {source.name: array.astype("f2" if "16" in source.type else "f4")})[0]


def assert_agrees(path, model, height, width, tolerance=2e-5):
    image = np.random.default_rng(0).random((height, width, model.input_channels), np.float32)
    expected = through_onnxruntime(path, image.transpose(2, 0, 1)[None])[0].transpose(1, 2, 0)
    np.testing.assert_allclose(evaluate(model.graph, image), expected, atol=tolerance)


@pytest.mark.parametrize("path", sorted(EXPORTS.glob("*.onnx")), ids=lambda path: path.stem)
def test_an_export_gives_what_onnxruntime_gives_at_any_size(tmp_path, path):
    """One with a fixed size is held to its twin, whose size is free."""
    package.write(d4r.load(path), tmp_path / "packed.d4r")
    model, name = d4r.load(tmp_path / "packed.d4r"), path.stem.split("_old")[0].split("_new")[0]
    twin = EXPORTS / f"{name}_old_11.onnx" if "fixed" in path.stem else path
    for size in ((22, 26), (16, 34), (13, 19))[: 2 if name == "gated" else 3]:
        assert_agrees(twin, model, *size, 3e-3 if "f16" in path.stem else 2e-5)
    assert evaluate(model.graph, np.ones((1, 3, model.input_channels), "f4")).shape[:2] == (
        model.scale,
        3 * model.scale,
    )
    if name == "gated":
        assert (
            {"gelu", "silu"}
            <= functions(model)
            <= {"gelu", "silu", "sigmoid", "tanh", "add", "sub", "mul", "div", "sqrt"}
        )


def functions(model):
    return {node.op.function for node in model.graph.nodes if isinstance(node.op, Elementwise)}


def written(folder, body, shape="1,3,h,w", opset=17, **arrays):
    """A file from ONNX's text form. Its input is `x` and its output `y`."""
    proto = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g (float[{shape}] x) => (float[a,b,c,d] y) {{{body}}}'
    )
    for name, values in arrays.items():
        array = np.asarray(values)
        proto.graph.initializer.append(
            numpy_helper.from_array(array.astype("f4") if array.dtype.kind == "f" else array, name)
        )
    onnx.save(proto, folder / "net.onnx")
    return folder / "net.onnx"


NUMBERS = {"half": 0.5, "one": 1.0, "three": 3.0, "root": 2**0.5, "small": 0.044715, "steep": 0.7978846}


@pytest.mark.parametrize(
    ("function", "body"),
    [
        ("silu", "s = Sigmoid(x) y = Mul(s, x)"),
        ("silu", "n = Neg(x) e = Exp(n) d = Add(one, e) y = Div(x, d)"),
        ("gelu", "h = Mul(x, half) d = Div(x, root) e = Erf(d) a = Add(e, one) y = Mul(h, a)"),
        ("gelu", "d = Div(x, root) e = Erf(d) a = Add(one, e) h = Mul(half, a) y = Mul(x, h)"),
        (
            "gelu_tanh",
            "p = Pow(x, three) q = Mul(p, small) r = Add(x, q) s = Mul(steep, r) t = Tanh(s) "
            "a = Add(t, one) m = Mul(x, a) y = Mul(m, half)",
        ),
        ("mish", "s = Softplus(x) t = Tanh(s) y = Mul(x, t)"),
    ],
)
def test_a_spelt_out_activation_becomes_one_node(tmp_path, function, body):
    path = written(tmp_path, body, **NUMBERS)
    model = d4r.load(path)
    assert [node.op.function for node in model.graph.steps] == [function]
    assert_agrees(path, model, 4, 5)


def test_a_near_miss_is_not_taken_for_an_activation(tmp_path):
    path = written(tmp_path, "z = Mul(x, gain) s = Sigmoid(z) y = Mul(s, x)", gain=1.702)
    assert functions(d4r.load(path)) == {"mul", "sigmoid"}


SIZE = "s = Shape<start=2>(x) "
PADDED = (
    ' pads = Concat<axis=0>(zeros, more) p = Pad<mode="reflect">(x, pads) '
    "m = MaxPool<kernel_shape=[8,8], strides=[8,8]>(p) r = Resize(m, , scales) y = Slice(r, starts, s, axes)"
)


@pytest.mark.parametrize(
    "more",
    [
        "a = Mod(s, eight) b = Sub(eight, a) more = Mod(b, eight)",
        "a = Add(s, seven) b = Div(a, eight) c = Mul(b, eight) more = Sub(c, s)",
        "a = Cast<to=1>(s) b = Mul(a, eighth) c = Ceil(b) d = Cast<to=7>(c) e = Mul(d, eight) "
        "more = Sub(e, s)",
    ],
)
def test_padding_to_a_multiple_is_followed_however_it_is_spelt(tmp_path, more):
    arrays = {"zeros": [0] * 6, "eight": 8, "seven": 7, "eighth": 0.125, "starts": [0, 0], "axes": [2, 3]}
    path = written(tmp_path, SIZE + more + PADDED, scales=[1.0, 1, 8, 8], **arrays)
    model = d4r.load(path)
    assert size_rules(model.graph) == (1, 8, 0)
    for size in ((16, 9), (23, 12)):
        assert_agrees(path, model, *size)


def test_a_network_that_loses_a_margin_gets_its_edge_repeated(tmp_path):
    weight = np.random.default_rng(0).normal(size=(12, 3, 5, 5))
    path = written(
        tmp_path, "c = Conv(x, weight) y = DepthToSpace<blocksize=2>(c)", "1,3,32,32", weight=weight
    )
    model, image = d4r.load(path), np.random.default_rng(1).random((28, 28, 3), np.float32)
    expected = through_onnxruntime(
        path, np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge").transpose(2, 0, 1)[None]
    )
    assert (model.scale, model.reach, size_rules(model.graph).padding) == (2, 2, 2)
    np.testing.assert_allclose(evaluate(model.graph, image), expected[0].transpose(1, 2, 0), atol=2e-5)


def assert_agrees_at_sizes(path):
    model = d4r.load(path)
    for size in ((8, 12), (24, 8), (28, 32)):
        assert_agrees(path, model, *size, 1e-4)


@pytest.mark.parametrize("pool", ["GlobalAveragePool(s)", "GlobalMaxPool(s)", "ReduceSum(s, axes)"])
@pytest.mark.parametrize("ends", [[16, 20], [16, -1], [99999, 9999]])
def test_a_slice_stops_at_the_edge(tmp_path, pool, ends):
    body = f"n = Sub(x, one) s = Slice(n, starts, ends, axes) p = {pool} q = Mul(p, small) y = Sub(x, q)"
    assert_agrees_at_sizes(written(tmp_path, body, starts=[2, -9999], ends=ends, axes=[2, 3], **NUMBERS))


def test_a_margin_may_be_cut_from_a_tensor_that_has_lost_one(tmp_path):
    body = "s = Slice(x, starts, ends, axes) y = Slice(s, starts, ends, axes)"
    model = d4r.load(written(tmp_path, body, starts=[4, 4], ends=[-4, -4], axes=[2, 3]))
    image = np.random.default_rng(0).random((3, 5, 3), np.float32)
    np.testing.assert_array_equal(evaluate(model.graph, image), image)


WINDOW = "kernel_shape=[3,3], pads=[1,1,1,1]"


@pytest.mark.parametrize(
    "steps",
    [
        "r = Sigmoid(s)",
        "a = Neg(s) b = Log(a) r = Concat<axis=1>(b)",
        "a = Conv<pads=[1,0,2,1], strides=[2,1]>(s, weight) b = Mul(a, a) c = Add(b, one) r = Log(c)",
        "a = Conv(s, weight) r = Conv<pads=[1,1,1,1]>(a, weight)",
        "r = ConvTranspose<strides=[2,2]>(s, weight)",
        f"r = MaxPool<{WINDOW}, strides=[2,2]>(s)",
        f"r = AveragePool<{WINDOW}, count_include_pad=1>(s)",
        "r = Pad(s, pads, half)",
        "a = Slice(s, starts, inner, axes) r = Slice(a, starts, ends, axes, axes)",
        "a = Softmax<axis=2>(s) r = Mul(a, s)",
        "a = Shape(s) b = Gather(a, second) c = Cast<to=1>(b) r = Mul(s, c)",
    ],
)
def test_what_follows_a_slice_stops_at_the_edge_too(tmp_path, steps):
    body = f"n = Sub(x, one) s = Slice(n, starts, ends, axes) {steps} "
    body += "p = GlobalAveragePool(r) q = GlobalMaxPool(r) y = Sum(x, p, q)"
    arrays = {"starts": [2, 0], "ends": [16, 20], "axes": [2, 3], "inner": [-1, 9], "second": 1}
    weight = np.random.default_rng(0).normal(0, 0.3, (3, 3, 3, 3))
    assert_agrees_at_sizes(
        written(tmp_path, body, weight=weight, pads=[0, 0, 1, -1, 0, 0, 2, 1], **arrays, **NUMBERS)
    )


@pytest.mark.parametrize(
    "steps",
    [
        'size = Shape(x) r = Resize<mode="linear">(s, , , size)',
        "a = Shape<start=2>(s) b = Cast<to=1>(a) c = ReduceMax(b) d = ReduceSum(s, axes) r = Div(d, c)",
        "a = Slice(s, last, ends, axes) r = GlobalAveragePool(a)",
    ],
)
def test_a_slice_whose_size_matters_sets_a_minimum(tmp_path, steps):
    body = f"s = Slice(x, starts, ends, axes) {steps} y = Sub(x, r)"
    arrays = {"starts": [0, 1], "axes": [2, 3], "last": [-2, -2]}
    path = written(tmp_path, body, ends=[6, 8], **arrays)
    model, image = d4r.load(path), np.random.default_rng(0).random((3, 9, 3), np.float32)
    assert size_rules(model.graph).minimum == 8
    assert_agrees_at_sizes(path)
    padded = np.pad(image, ((0, 5), (0, 0), (0, 0)), "edge")
    np.testing.assert_allclose(evaluate(model.graph, image), evaluate(model.graph, padded)[:3], atol=1e-6)
    with pytest.raises(d4r.InputError, match="pictures below 2000 pixels do not reach"):
        d4r.load(written(tmp_path, body, ends=[6, 2000], **arrays))


def test_one_pixel_may_stand_for_the_picture(tmp_path):
    body = "s = Slice(x, starts, ends, axes) y = Sub(x, s)"
    assert_agrees_at_sizes(written(tmp_path, body, starts=[2, 3], ends=[3, 4], axes=[2, 3]))


@pytest.mark.parametrize(
    ("body", "opset", "arrays"),
    [
        ("s = Sub(x, half) y = Celu<alpha=-0.7>(s)", 17, {"half": 0.5}),
        ("s = Sub(x, half) y = Celu<alpha=0.7>(s)", 27, {"half": 0.5}),
        ("s = Resize(x, a) y = Resize(s, b)", 10, {"a": [1, 1, 0.75, 0.25], "b": [1, 1, 4, 12.0]}),
        ("s = Resize(x, a) y = Resize(s, b)", 10, {"a": [1, 1, 0.75, 1.5], "b": [1, 1, 4, 2.0]}),
        ('y = Pad<mode="wrap">(x, pads)', 19, {"pads": [0, 0, -2, 3, 0, 0, 2, -3]}),
        ("y = Relu(b) b = Sub(a, half) a = Mul(x, x)", 17, {"half": 0.5}),
    ],
)
def test_rare_settings_and_orders_agree(tmp_path, body, opset, arrays):
    assert_agrees_at_sizes(written(tmp_path, body, opset=opset, **arrays))


def choice(output, then, otherwise, condition="c"):
    """Each branch ends by giving `t` or `e`, followed by the output's name."""
    return (
        f" {output} = If({condition}) <then_branch = yes () => (t{output}) {{{then}}}, "
        f"else_branch = no () => (e{output}) {{{otherwise}}}> "
    )


def squeezed(source, axis):
    """This is how PyTorch's exporter squeezes an axis whose length it does not know."""
    test = f"s = Shape({source}) n = Gather(s, {axis}) c = Equal(n, i1)"
    return test + choice("q", f"tq = Squeeze({source}, {axis})", f"eq = Identity({source})")


INTEGERS = {f"i{number}": [number] for number in (0, 1, 2, 3, 4, 8, 20)} | {"zeros": [0] * 7}
HEIGHT = "s = Shape(x) h = Gather(s, i2) w = Gather(s, i3) "
BENT = choice("y", "ty = Tanh(x)", "ey = Relu(x)")


@pytest.mark.parametrize(
    "body",
    [
        squeezed("x", "i0") + "r = Tanh(q) y = Unsqueeze(r, i0)",
        squeezed("x", "i1") + "y = Tanh(q)",
        squeezed("x", "i3") + "y = Tanh(q)",
        "p = GlobalAveragePool(x) " + squeezed("p", "i3") + "r = Unsqueeze(q, i3) y = Sub(x, r)",
        "s = Shape(x) n = Size(s) c = Equal(n, i4)" + BENT,
        HEIGHT + "b = Concat<axis=0>(h, i3) n = Gather(b, i1) c = Less(n, i2)" + BENT,
        "c = Less(i1, i2) d = Not(c) a = Mul(x, half)"
        + choice("y", choice("ty", "tty = Floor(a)", "ety = Add(a, one)", "d"), "ey = Floor(x)"),
        "c = Less(i2, i1)" + choice("k", "tk = Neg(one)", "ek = Neg(half)") + "f = Floor(k) y = Mul(x, f)",
        HEIGHT
        + "m = Mod(w, i8) c = Greater(m, i0)"
        + choice("k", "tk = Sub(i8, m)", "ek = Identity(i0)")
        + 'pads = Concat<axis=0>(zeros, k) p = Pad<mode="edge">(x, pads) g = GlobalAveragePool(p) '
        + "y = Sub(x, g)",
    ],
    ids=range(9),
)
def test_an_if_is_followed_where_its_outcome_is_known(tmp_path, body):
    assert_agrees_at_sizes(written(tmp_path, body, "1,c,h,w", **INTEGERS, **NUMBERS))


def test_a_fixed_size_decides_an_if(tmp_path):
    path = written(tmp_path, HEIGHT + "c = Less(h, i20)" + BENT, "1,3,8,8", **INTEGERS)
    assert_agrees(path, d4r.load(path), 8, 8)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (HEIGHT + "c = Less(h, i20)" + BENT, "depends on the picture's size"),
        (HEIGHT + "m = Mod(h, i8) c = Equal(m, i0)" + BENT, "depends on the picture's size"),
        (
            HEIGHT
            + "c = Less(w, i20)"
            + choice("k", "tk = Sub(i20, w)", "ek = Identity(i0)")
            + "pads = Concat<axis=0>(zeros, k) y = Pad(x, pads)",
            "depends on the picture's size",
        ),
        ("c = ReduceMax(x)" + BENT, "computed from the picture's values"),
        ("c = Less(i1, i2)" + choice("y", "ty = Floor(x)", "ey = Relu(x)"), "does not have: Floor"),
        ("c = Less(i1, i2)" + choice("k", "tk = Tanh(x)", "ek = Relu(x)") + "y = Floor(k)", "have: Floor"),
    ],
    ids=range(6),
)
def test_any_other_if_is_refused_with_its_cause(tmp_path, body, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(written(tmp_path, body, **INTEGERS))


def test_a_file_s_own_functions_and_sparse_weights_are_read(tmp_path):
    proto = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "own": 1]> g (float[1,3,h,w] x) => (float[a,b,c,d] y) '
        "{c = Conv(x, weight) y = own.Bend(c)} "
        '<domain: "own", opset_import: ["": 17]> Bend (a) => (b) {t = Tanh(a) b = Add(a, t)}'
    )
    parts = (
        numpy_helper.from_array(np.float32([1, -2, 3]), "weight"),
        numpy_helper.from_array(np.int64([0, 5, 7])),
    )
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3, 3, 1, 1]))
    onnx.save(proto, tmp_path / "net.onnx")
    assert_agrees_at_sizes(tmp_path / "net.onnx")


def test_pictures_may_come_and_go_as_bytes(tmp_path):
    def saved(body):
        ends = "(uint8[1,h,w,3] x) => (uint8[1,h,w,3] y) <float gain = {0.7}, float top = {255}>"
        text = f'<ir_version: 8, opset_import: ["": 17]> g {ends} {{{body}}}'
        onnx.save(parser.parse_model(text), tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    path = saved("f = Cast<to=1>(x) m = Mul(f, gain) r = Round(m) c = Clip(r, , top) y = Cast<to=2>(c)")
    image = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": image[None]})
    result = evaluate(d4r.load(path).graph, image / np.float32(255))
    np.testing.assert_allclose(result * 255, expected[0], atol=0.501)
    with pytest.raises(d4r.InputError, match="Add on bytes"):
        d4r.load(saved("y = Add(x, x)"))


def test_channels_may_come_last(tmp_path):
    body = 't = Transpose<perm=[0,3,1,2]>(x) c = Conv<auto_pad="SAME_UPPER">(t, weight) '
    body += "y = Transpose<perm=[0,2,3,1]>(c)"
    path = written(tmp_path, body, "1,h,w,3", weight=np.random.default_rng(0).normal(size=(3, 3, 2, 3)))
    image = np.random.default_rng(1).random((5, 7, 3), np.float32)
    np.testing.assert_allclose(
        evaluate(d4r.load(path).graph, image), through_onnxruntime(path, image[None])[0], atol=1e-5
    )


def test_the_range_comes_from_the_metadata_or_the_user(tmp_path):
    path, image = (
        written(tmp_path, "y = Add(x, lift)", lift=[[[51.0]], [[0]], [[0]]]),
        np.zeros((2, 2, 3), "f4"),
    )
    assert evaluate(d4r.load(path, value_range=255).graph, image)[0, 0] == pytest.approx([0.2, 0, 0])
    proto = onnx.load(path)
    onnx.helper.set_model_props(
        proto, {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"}
    )
    proto.graph.input[0].type.denotation = proto.graph.output[0].type.denotation = "IMAGE"
    onnx.save(proto, path)
    assert evaluate(d4r.load(path).graph, image)[0, 0] == pytest.approx([0, 0, 0.2])


@pytest.mark.parametrize(
    ("body", "arrays", "message"),
    [
        (
            "a = Floor(x) b = Relu(a) c = LRN<size=3>(b) y = com.example.Magic(c)",
            {},
            "have: Floor, LRN, com.example.Magic",
        ),
        ("a = Add(x, y) y = Relu(a)", {}, "has a cycle"),
        ("y = Add(x, nowhere)", {}, "nothing gives its input 'nowhere'"),
        ("y = MatMul(x, x)", {}, "it has attention"),
        ("y = Add(x, ramp)", {"ramp": np.arange(8.0)}, "varies over the picture"),
        ("f = Flatten(x) y = Gemm(f, dense)", {"dense": np.ones((192, 4))}, "not convolutional"),
        ("y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", {}, "output has the size ×1/2"),
        ("c = ConstantOfShape(huge) y = Add(x, c)", {"huge": [1 << 20, 1 << 20]}, "far larger than the file"),
        (
            "c = Range(zero, huge, one) y = Add(x, c)",
            {"zero": 0, "huge": 1 << 40, "one": 1},
            "far larger than the file",
        ),
        ("y = Conv(x, weight)", {"weight": np.full((3, 3, 1, 1), np.nan)}, "not finite"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(tmp_path, body, arrays, message):
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(written(tmp_path, body, "1,3,8,8", **arrays))


def test_limits_hold_before_anything_is_allocated(tmp_path):
    path = written(tmp_path, "y = Conv(x, weight)", weight=np.ones((3, 3, 1, 1)))
    proto = onnx.load(path)
    proto.graph.initializer[0].dims[0] = 1 << 40
    onnx.save(proto, path)
    with pytest.raises(d4r.InputError, match="larger than the file"):
        d4r.load(path)
    proto.graph.node.extend([proto.graph.node[0]] * 50_000)
    onnx.save(proto, path)
    with pytest.raises(d4r.InputError, match="the limit is 50000"):
        d4r.load(path)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../outside.data", "outside the model's folder"),
        ("ABSOLUTE", "outside the model's folder"),
        ("link.data", "outside the model's folder"),
        ("missing.data", "must lie beside it"),
        ("short.data", "too short"),
    ],
)
def test_external_data_must_lie_whole_in_the_folder(tmp_path, location, message):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(EXPORTS / "gated_new_23.onnx.data", tmp_path / "outside.data")
    (folder / "link.data").symlink_to(tmp_path / "outside.data")
    (folder / "short.data").write_bytes(bytes(8))
    proto = onnx.load(EXPORTS / "gated_new_23.onnx", load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location.replace("ABSOLUTE", str(tmp_path / "outside.data"))
    (folder / "net.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(d4r.InputError, match=message):
        d4r.load(folder / "net.onnx")


@pytest.mark.parametrize("name", ["by_hand_old_11", "gated_new_18_fixed"])
def test_a_damaged_file_never_crashes(tmp_path, name):
    @settings(max_examples=100)
    @given(damaged((EXPORTS / f"{name}.onnx").read_bytes()))
    def check(content):
        (tmp_path / "net.onnx").write_bytes(content)
        try:
            assert d4r.load(tmp_path / "net.onnx").scale in (2, 3)
        except d4r.InputError as error:
            assert "plugin failed" not in str(error)

    check()
