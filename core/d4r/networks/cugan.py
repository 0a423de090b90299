"""Real-CUGAN: two U-Nets with no padding, of which the first enlarges and the second refines."""

from collections.abc import Mapping

from d4r.graph import Canvas, Length
from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.blocks import channel_gate, cropped, leaky, padded
from d4r.networks.layers import Layers, kernel_of

NAME = "Real-CUGAN"

_SLOPE, _SMALLEST = 0.1, 32
_PRO_FACTOR, _PRO_TERM = 0.7, 0.15
"""The pro models see a narrower range."""


def _pair(net: Layers, x: str, block: str) -> str:
    for layer in (0, 2):
        x = leaky(net, net.conv(x, f"{block}.conv.{layer}", padding=0), _SLOPE)
    if not net.has(f"{block}.seblock.conv1.weight"):
        return x
    return net.apply("mul", x, channel_gate(net, x, f"{block}.seblock.conv1", f"{block}.seblock.conv2"))


def _down(net: Layers, x: str, layer: str) -> str:
    return leaky(net, net.conv(x, layer, stride=2, padding=0), _SLOPE)


def _up(net: Layers, x: str, layer: str, skip: str, margin: int) -> str:
    larger = leaky(net, net.conv_transposed(x, layer, stride=2), _SLOPE)
    return net.apply("add", larger, net.pad(skip, -margin))


def _enlarge(net: Layers, x: str, factor: int) -> str:
    top = _pair(net, x, "unet1.conv1")
    x = _up(net, _pair(net, _down(net, top, "unet1.conv1_down"), "unet1.conv2"), "unet1.conv2_up", top, 4)
    x = leaky(net, net.conv(x, "unet1.conv3", padding=0), _SLOPE)
    return net.conv_transposed(x, "unet1.conv_bottom", stride=factor, padding=5 - factor)


def _refine(net: Layers, source: str) -> str:
    top = _pair(net, source, "unet2.conv1")
    middle = _pair(net, _down(net, top, "unet2.conv1_down"), "unet2.conv2")
    x = _pair(net, _down(net, middle, "unet2.conv2_down"), "unet2.conv3")
    x = _pair(net, _up(net, x, "unet2.conv3_up", middle, 4), "unet2.conv4")
    x = leaky(net, net.conv(_up(net, x, "unet2.conv4_up", top, 16), "unet2.conv5", padding=0), _SLOPE)
    return net.apply("add", net.conv(x, "unet2.conv_bottom", padding=0), net.pad(source, -20))


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"unet1.conv2.seblock.conv1.weight", "unet2.conv3_up.weight"} <= weights.keys():
        return None
    inputs, ends_in_shuffle = (
        kernel_of(weights, "unet1.conv1.conv.0").shape[1],
        "conv_final.weight" in weights,
    )
    is_fast = ends_in_shuffle and len(kernel_of(weights, "conv_final")) == inputs
    factor = 3 if kernel_of(weights, "unet1.conv_bottom").shape[2] == 5 else 2
    margin, multiple = (
        (38, 4) if is_fast else (19, 2) if ends_in_shuffle else (14, 4) if factor == 3 else (18, 2)
    )
    net = Layers(weights, inputs // 4 if is_fast else inputs)
    gain, term = (_PRO_FACTOR, _PRO_TERM) if net.has("pro") else (1, 0)
    net.ignore("pro")
    picture = net.affine(
        padded(net, net.input, 4 if is_fast else 1, minimum=40 if is_fast else _SMALLEST), gain, term
    )
    length = Length(multiple=multiple, minimum=net.shapes[picture].grid[0].minimum) + 2 * margin
    x = net.add(Canvas((length, length), (-margin, -margin), "reflect"), picture)
    x = _refine(net, _enlarge(net, net.unshuffle(x, 2) if is_fast else x, factor))
    if ends_in_shuffle:
        x = cropped(net, net.shuffle(net.conv(x, "conv_final", padding=-1), 2))
        x = net.apply("add", x, net.scale(net.affine(net.input, gain, term), net.shapes[x].scale))
    return net.model(NAME, net.affine(cropped(net, x), 1 / gain, -term / gain))
