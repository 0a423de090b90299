"""MoSR: gated convolutional blocks, beside a short cut of two convolutions."""

from collections.abc import Mapping

from d4r.errors import InputError
from d4r.graph import Conv
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import dysample
from d4r.networks.layers import Layers, kernel_of

NAME = "MoSR"

_ENSEMBLE, _DYSAMPLE_GROUPS = 8, 4


def _mish(net: Layers, x: str, layer: str) -> str:
    return net.apply("mish", net.conv(x, layer))


def _gated(net: Layers, source: str, block: str) -> str:
    gate, hidden = net.split(net.conv(net.layer_norm(source, f"{block}.norm", 1e-6), f"{block}.fc1"), 2)
    kept = net.channels(hidden) - len(net.weight(f"{block}.conv.weight", 4))
    mixed = net.conv(net.pick(hidden, range(kept, net.channels(hidden))), f"{block}.conv")
    mixed = net.concat(net.pick(hidden, range(kept)), mixed) if kept else mixed
    x = _mish(net, net.apply("mul", net.apply("mish", gate), mixed), f"{block}.fc2")
    return net.apply("add", net.affine(x, 1, -0.5), source)


def _enlarge(net: Layers, x: str) -> str:
    if net.has("upsampler.init_pos"):
        return dysample(net, x, "upsampler", _DYSAMPLE_GROUPS)
    if not net.has("upsampler.in_to_k.weight"):
        return net.shuffle_to_picture(net.conv(x, "upsampler.0"))
    # The mean of several convolutions is one convolution.
    arrays = net.weight("upsampler.in_to_k.weight", 4), net.weight("upsampler.in_to_k.bias", 1)
    if any(len(each) % _ENSEMBLE for each in arrays):
        raise InputError(f"its last layer does not make {_ENSEMBLE} pictures; this variant is not supported")
    weight, bias = (each.reshape(_ENSEMBLE, -1, *each.shape[1:]).mean(0) for each in arrays)
    return net.shuffle_to_picture(net.add(Conv(weight, bias), x))


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"gblocks.1.fc1.weight", "gblocks.1.conv.weight", "shortcut.conv11.weight"} <= weights.keys():
        return None
    net = Layers(weights, kernel_of(weights, "gblocks.0").shape[1])
    x = net.conv(net.input, "gblocks.0")
    *layers, last = net.numbered("gblocks")[1:]
    for layer in layers:
        x = _gated(net, x, layer) if net.has(f"{layer}.fc1.weight") else _mish(net, x, layer)
    short_cut = _mish(net, _mish(net, net.input, "shortcut.block.0"), "shortcut.block.2")
    short_cut = net.apply("add", short_cut, net.affine(net.conv(net.input, "shortcut.conv11"), 1, -0.5))
    return net.model(NAME, _enlarge(net, net.apply("add", net.conv(x, last), short_cut)))
