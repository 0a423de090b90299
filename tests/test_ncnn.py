"""ncnn files, made here and by its own converter, against ncnn itself."""

import struct

import ncnn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import d4r
from d4r.formats.graphs.ncnn import convert
from d4r.formats.graphs.ncnn.binary import KINDS, parse_binary
from d4r.formats.graphs.ncnn.call import CONVERTERS
from d4r.formats.graphs.ncnn.param import parse
from d4r.reference import evaluate
from helpers import DATA, d4r_command, damaged

EXPORTS = DATA / "exports"
RANDOM = np.random.default_rng(0)


def plain(count):
    return RANDOM.uniform(0.2, 0.9, count).astype("<f4").tobytes()


def tagged(count, kind="f32"):
    values = RANDOM.normal(0, 0.3, count)
    if kind == "table":
        return b"\1\0\0\0" + plain(256) + RANDOM.bytes(count) + bytes(-count % 4)
    tag, stored = {"f32": (0, "<f4"), "f16": (0x01306B47, "<f2")}[kind]
    return (
        tag.to_bytes(4, "little") + values.astype(stored).tobytes() + bytes(count % 2 * 2 * (kind == "f16"))
    )


def param(lines, channels=4):
    """A line is `KIND settings`, on the blob before, or `KIND inputs>outputs settings`. The input is `x`."""
    text, last = [f"Input in 0 1 x 2={channels}"], "x"
    for at, line in enumerate(lines.split(";")):
        kind, *words = line.split()
        inputs, outputs = words.pop(0).split(">") if words and ">" in words[0] else (last, f"t{at}")
        inputs, outputs = [name for name in inputs.replace("_", last).split(",") if name], outputs.split(",")
        text.append(
            " ".join([kind, f"layer{at}", str(len(inputs)), str(len(outputs)), *inputs, *outputs, *words])
        )
        last = outputs[-1]
    return f"7767517\n{len(text)} {sum(int(line.split()[3]) for line in text)}\n" + "\n".join(text) + "\n"


def binary(text):
    """The .param.bin of a text, with ncnn's own numbers for the types."""

    def words(*values):
        return b"".join(struct.pack(*(("<f", float(v)) if "." in str(v) else ("<i", int(v)))) for v in values)

    lines, blobs = text.splitlines(), {}
    content = words(lines[0], *lines[1].split())
    for kind, _, inputs, outputs, *rest in map(str.split, lines[2:]):
        count = int(inputs) + int(outputs)
        numbers = [blobs.setdefault(name, len(blobs)) for name in rest[:count]]
        content += words(ncnn.layer_to_index(kind), inputs, outputs, *numbers)
        for key, value in (each.split("=") for each in rest[count:]):
            if value.startswith('"'):
                value = value.strip('"').encode()
                content += words(-23400 - int(key), len(value)) + value + bytes(-len(value) % 4)
            else:
                content += words(key, *value.split(","))
        content += words(-233)
    return content


def through_ncnn(text, weights, image, folder):
    (folder / "peer.bin").write_bytes(weights + bytes(4))
    listed = parse(text.encode())
    with ncnn.Net() as net:
        for name in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
            setattr(net.opt, f"use_{name}", False)
        net.opt.num_threads = 1
        assert net.load_param_mem(text) == 0 == net.load_model(str(folder / "peer.bin"))
        planes = np.ascontiguousarray(image.transpose(2, 0, 1))
        with net.create_extractor() as extractor:
            extractor.input(listed[0].outputs[0], ncnn.Mat(planes).clone())
            status, result = extractor.extract(listed[-1].outputs[0])
            assert status == 0
            return np.array(result).transpose(1, 2, 0)


CONV = "Convolution 0=3 1=3 5=1 6=108"
POOLED = "Split x>a,b; Pooling b>p 0=1 4=1"
NETWORKS = {
    **{f"{CONV} 4=1 9={kind} -23310=2,0.1,0.4": tagged(108) + plain(3) for kind in range(7)},
    "Convolution 0=3 1=1 11=3 2=1 12=2 3=2 13=1 4=0 14=2 15=1 16=0 6=36": tagged(36, "f16"),
    "Convolution 0=5 1=3 4=1 18=0.5 6=180": tagged(180, "table"),
    "Convolution 0=3 1=3 3=2 4=-233 6=108; Convolution 0=1 1=3 11=1 3=2 4=-234 6=9": tagged(108)
    + tagged(9, "f16"),
    "ConvolutionDepthWise 0=4 1=5 4=2 5=1 6=100 7=4": tagged(100) + plain(4),
    "ConvolutionDepthWise 0=6 1=3 6=108 7=2": tagged(108),
    "Deconvolution 0=3 1=4 3=2 4=3 5=1 6=192 9=1": tagged(192) + plain(3),
    "Deconvolution 0=2 1=3 2=2 3=3 13=2 4=1 18=1 19=0 6=72": tagged(72),
    "DeconvolutionDepthWise 0=6 1=2 3=2 6=48 7=2": tagged(48),
    **{
        f"Pooling 0={kind} 1=3 2=2 3=1 5={way} 6={counts}": b""
        for kind, counts in ((0, 0), (1, 0), (1, 1))
        for way in (0, 1)
    },
    **{f"Pooling 0={kind} 1=3 2=2 5={way}": b"" for kind in (0, 1) for way in (2, 3)},
    "Pooling 0=0 7=1 8=1": b"",
    **{f"Interp 0={kind} 1={scale} 2=2.0": b"" for kind in (1, 2, 3) for scale in ("2.0", "0.75", "1.5")},
    "Interp 0=2 1=3.0 2=3.0 6=1": b"",
    "Split x>a,b; Pooling b>p 1=3 2=3 5=1; Interp p,a>y 0=2 5=1": b"",
    'Split x>a,b; Interp b,a>y 0=1 9="*(1w,2),+(1h,1h)"': b"",
    **{f"{kind} 0=2 1={mode}": b"" for kind in ("PixelShuffle", "Reorg") for mode in (0, 1)},
    "Split x>a,b; TanH a>c; Concat b,c>y; ShuffleChannel 0=2; ShuffleChannel 0=4 1=1": b"",
    "Slice x>a,b,c -23300=3,1,-233,-233; BinaryOp c,a>d 0=1; Concat d,b>y": b"",
    "Slice x>a,b -23302=1,-1; Concat b,a>y": b"",
    "Split x>a,b; Crop b>c -23309=1,0 -23310=1,2 -23311=1,0; TanH; CopyTo a,_>y -23309=1,1 -23311=1,0": b"",
    "Crop 0=1 1=2 2=1 3=-233 4=-233 5=2 6=3 7=1": b"",
    "Crop -23309=2,1,2 -23310=2,3,-3 -23311=2,0,-1": b"",
    'Crop 19="1,2" 20="-(0h,1),0w" 21="1,2"': b"",
    "Split x>a,b; Pooling b>p 1=5 5=1; Split p>q,r; Crop a,q>c 0=2 1=2; "
    "Eltwise c,r>y 0=1 -23301=2,0.5,-2.0": b"",
    **{f"Padding 0=1 1=2 2=3 3=0 4={kind} 5=0.25": b"" for kind in range(3)},
    **{f"AbsVal; BinaryOp 0={kind} 1=1 2=0.7": b"" for kind in range(10)},
    **{f"Sigmoid; UnaryOp 0={kind}": b"" for kind in (0, 1, 4, 5, 6, 7, 8, 9, 10, 15, 16)},
    **dict.fromkeys(
        ("ReLU", "ReLU 0=0.1", "ELU", "SELU", "CELU 0=2.0", "GELU", "GELU 0=1", "Erf", "Mish", "Swish"), b""
    ),
    **dict.fromkeys(
        ("Softplus", "Clip 0=-0.5", "HardSigmoid", "HardSwish", "Dropout 0=0.5", "Noop", "Softmax"), b""
    ),
    "Exp 0=2.0 1=0.5 2=0.1; Log 0=3.0 1=2.0 2=1.0; Power 0=1.5 1=2.0 2=0.5": b"",
    "PReLU 0=4; PReLU 0=1; Bias 0=4; Scale 0=4 1=1": plain(17),
    "BatchNorm 0=4 1=0.01": plain(16),
    "InstanceNorm 0=4; GroupNorm 0=2 1=4": plain(16),
    "Permute 0=3; LayerNorm 0=4; Permute 0=4": plain(8),
    "MemoryData >m 0=4; BinaryOp m,x>y 0=1": plain(4),
    "MemoryData >m 0=1 1=1 2=4; BinaryOp x,m>y 0=3": plain(4),
    f"{POOLED}; InnerProduct 0=4 1=1 2=16 9=4; Scale a,_>y 0=-233": tagged(16) + plain(4),
    f"{POOLED}; ExpandDims -23303=2,1,2; Squeeze -23303=1,2; Flatten; "
    "Reshape 0=1 1=1 2=-1; BinaryOp a,_>y 0=2": b"",
    **{f"Reduction 0={kind} 1=0 2=0.5 -23303=1,0 4=1 5=1": b"" for kind in (0, 1, 2, 3, 4, 5, 8)},
    "Reduction 0=3 1=0 -23303=2,1,2 4=1 5=1": b"",
    'Split x>a,b; Permute a>p 0=3; Reshape 6="0w,-1"; Gemm 0=0.5 1=2.0 5=1 6=1 8=3 9=4 10=4; '
    'Reshape _,b>r 6="0w,1w,1h"; Permute 0=4': tagged(12) + tagged(3),
}


@pytest.mark.parametrize("lines", NETWORKS)
def test_layers_give_what_ncnn_gives(tmp_path, lines):
    text, weights = param(lines), NETWORKS[lines]
    views, output = convert(parse(text.encode()), weights)
    for height, width in ((12, 16), (15, 11)) if views.net.multiple == 1 else ((12, 16),):
        image = np.random.default_rng(1).normal(0, 1, (height, width, 4)).astype(np.float32)
        expected = through_ncnn(text, weights, image, tmp_path)
        np.testing.assert_allclose(evaluate(views.net.graph(output), image), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("lines", NETWORKS)
def test_the_binary_form_means_what_the_text_does(tmp_path, lines):
    text, image = param(lines), np.random.default_rng(1).normal(0, 1, (12, 16, 4)).astype(np.float32)
    (tmp_path / "peer.param.bin").write_bytes(binary(text))
    with ncnn.Net() as net:
        assert net.load_param_bin(str(tmp_path / "peer.param.bin")) == 0
    forms = [convert(each, NETWORKS[lines]) for each in (parse_binary(binary(text)), parse(text.encode()))]
    results = [evaluate(views.net.graph(output), image) for views, output in forms]
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)


def test_types_have_ncnn_s_numbers():
    assert all(ncnn.layer_to_index(kind) == KINDS.index(kind) for kind in CONVERTERS)


@pytest.mark.parametrize("name", ["net.v2.param.bin", "net.v2.bin"])
def test_a_binary_model_loads_from_either_file(tmp_path, name):
    (tmp_path / "net.v2.param.bin").write_bytes(binary(param("Interp 0=1 1=2.0 2=2.0")))
    (tmp_path / "net.v2.bin").touch()
    model = d4r.load(tmp_path / name)
    assert (model.name, model.scale) == ("net.v2", 2)


def test_a_bad_binary_file_is_refused_with_its_cause(tmp_path):
    content = binary(param('Crop -23309=1,0 19="1,2"'))
    for length in range(4, len(content)):
        with pytest.raises(d4r.InputError, match="ends within a layer"):
            parse_binary(content[:length])
    with pytest.raises(d4r.InputError, match="does not have: LSTM, type -1"):
        load(tmp_path, binary(param("LSTM; Custom")), b"")


def test_every_layer_is_tried():
    assert {line.split()[0] for lines in NETWORKS for line in lines.split(";")} == set(CONVERTERS)


@pytest.mark.parametrize("name", ["u_net", "gated"])
@pytest.mark.parametrize("suffix", [".param", ".bin"])
def test_a_converted_model_loads_from_either_file(tmp_path, name, suffix):
    path, image = EXPORTS / name, np.random.default_rng(0).random((20, 36, 3), np.float32)
    expected = through_ncnn(
        path.with_suffix(".param").read_text(), path.with_suffix(".bin").read_bytes(), image, tmp_path
    )
    with d4r.Engine(d4r.load(path.with_suffix(suffix)), "cpu") as engine:
        np.testing.assert_allclose(engine.run(image), expected, atol=1e-4)
        assert engine.run(image[:7, :9]).shape == (7 * engine.model.scale, 9 * engine.model.scale, 3)


def load(folder, text, weights):
    (folder / "net.param").write_bytes(text if isinstance(text, bytes) else text.encode())
    (folder / "net.bin").write_bytes(weights)
    return d4r.load(folder / "net.param")


PLAIN = param(f"{CONV} 4=1; CELU 0=-0.7")


@pytest.mark.parametrize(
    ("text", "trailer"),
    [
        (PLAIN.replace("\n", " ", 1), b""),
        (PLAIN + "# made by a converter\n", b""),
        (PLAIN + "TanH beyond 1 1 t1 t2\n", b""),
        (PLAIN + "\0\0", bytes(5000)),
        (PLAIN, b"signed"),
        (PLAIN.replace("2=4", "0=1 1=1 2=3"), b""),
        (PLAIN.replace("3 3\nInput in 0 1 x 2=4", "2 3"), b""),
        (PLAIN.replace("3 3\n", "4 4\n") + "Input unused 0 1 z\n", b""),
    ],
    ids=range(8),
)
def test_the_form_is_as_free_as_in_ncnn(tmp_path, text, trailer):
    weights, image = tagged(108) + plain(3), RANDOM.random((6, 7, 4), np.float32)
    with ncnn.Net() as net:
        (tmp_path / "peer.param").write_text(text)
        assert net.load_param(str(tmp_path / "peer.param")) == 0
    result = evaluate(load(tmp_path, text, weights + trailer).graph, image)
    np.testing.assert_allclose(result, through_ncnn(PLAIN, weights, image, tmp_path), rtol=1e-3, atol=1e-4)


def test_a_crop_stops_at_the_edge(tmp_path):
    text = param("Split x>a,b; Crop b>c 3=9 4=9 5=-233; Sigmoid; Pooling 0=1 4=1; BinaryOp a,_>y 0=1")
    for size in ((5, 12), (16, 7)):
        image = RANDOM.random((*size, 4), np.float32)
        result = evaluate(load(tmp_path, text, b"").graph, image)
        np.testing.assert_allclose(result, through_ncnn(text, b"", image, tmp_path), atol=1e-5)


def test_the_weights_tell_the_channels(tmp_path):
    assert (
        load(tmp_path, param("Convolution 0=4 1=1 6=4; PixelShuffle 0=2", 0), tagged(4)).input_channels == 1
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_from_an_editor_is_read(tmp_path, encoding):
    text = param("Interp 0=1 1=2.0 2=2.0").replace(" ", " \t").replace("\n", " \r\n\r\n")
    assert load(tmp_path, text.encode(encoding), b"").scale == 2


@pytest.mark.parametrize(
    ("text", "weights", "message"),
    [
        (param("LSTM; ReLU; GridSample"), b"", "does not have: GridSample, LSTM"),
        (param(CONV), tagged(100), "line 4.*does not hold its 108 weights"),
        (param("Convolution 0=3 1=3 6=2000000000"), tagged(1), "does not hold its 2000000000 weights"),
        (param("ReLU"), plain(300), "1200 bytes of the .bin are left over"),
        (param(f"{CONV} 8=1"), b"", "int8"),
        (param("BinaryOp x,later>y"), b"", "no earlier layer gives its input 'later'"),
        (param("ReLU").replace("2 2", "3 2"), b"", "announces 3 layers, and lists 2"),
        (param("ReLU 0; ReLU"), b"", "line 4 of its .param is not a layer"),
        (param("PixelShuffle 0=2.5"), b"", "must be a whole number"),
        (param("ReLU"), b"<html><body>Sign in</body></html>", "net.bin is a web page"),
        (param("Crop 3=900 4=9; Interp 0=1 3=1 4=1"), b"", "ends at a fixed row or column"),
        (param("Pooling 1=2 2=2"), b"", "output has the size ×1/2"),
        ("7767517\n50001 1\n" + "ReLU r 1 1 a b\n" * 50_001, b"", "the limit is 50000"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, weights, message):
    with pytest.raises(d4r.InputError, match=message):
        load(tmp_path, text, weights)


def test_missing_weights_are_named(tmp_path):
    (tmp_path / "lone.param").write_text(param("ReLU"))
    done = d4r_command("inspect", tmp_path / "lone.param")
    assert done.returncode == 2 and "beside it, as lone.bin" in done.stderr


def loads_or_is_refused(folder, text, weights):
    try:
        model = load(folder, text, weights)
    except d4r.InputError as error:
        assert "plugin failed" not in str(error)
    else:
        result = evaluate(model.graph, np.ones((3, 5, model.input_channels), np.float32))
        assert result.shape[:2] == (3 * model.scale, 5 * model.scale)


@settings(max_examples=150)
@given(damaged((EXPORTS / "gated.param").read_bytes()))
def test_damaged_text_never_crashes(tmp_path, text):
    loads_or_is_refused(tmp_path, text, (EXPORTS / "gated.bin").read_bytes())


@settings(max_examples=400)
@given(
    st.sampled_from(list(NETWORKS)),
    st.integers(0, 21),
    st.sampled_from([-234, -233, -1, 0, 1, 2, 7, 99, 2**31]),
)
def test_any_setting_loads_or_is_refused(tmp_path, lines, key, value):
    loads_or_is_refused(tmp_path, param(f"{lines} {key}={value}"), NETWORKS[lines])
