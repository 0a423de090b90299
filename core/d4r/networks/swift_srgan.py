"""Swift-SRGAN: SRGAN's generator, with each convolution split into a depthwise and a 1×1 one."""

from collections.abc import Mapping

from d4r.graph.ops import Floats
from d4r.model import Model
from d4r.networks.layers import Layers, kernel_of

NAME = "Swift-SRGAN"


def _separable(net: Layers, x: str, layer: str) -> str:
    return net.conv(net.conv(x, f"{layer}.depthwise"), f"{layer}.pointwise")


def _prelu(net: Layers, x: str, block: str) -> str:
    return net.apply("prelu", x, constant=net.weight(f"{block}.act.weight"))


def _normed(net: Layers, x: str, block: str) -> str:
    """Blocks with no activation still store its slopes."""
    net.ignore(f"{block}.act.weight")
    return net.batch_norm(_separable(net, x, f"{block}.cnn"), f"{block}.bn")


def build(weights: Mapping[str, Floats]) -> Model | None:
    if not {"initial.cnn.depthwise.weight", "final_conv.pointwise.weight"} <= weights.keys():
        return None
    net = Layers(weights, len(kernel_of(weights, "initial.cnn.depthwise")))
    x = first = _prelu(net, _separable(net, net.input, "initial.cnn"), "initial")
    for block in net.numbered("residual"):
        inner = _prelu(net, _normed(net, x, f"{block}.block1"), f"{block}.block1")
        x = net.apply("add", _normed(net, inner, f"{block}.block2"), x)
    x = net.apply("add", _normed(net, x, "convblock"), first)
    for block in net.numbered("upsampler"):
        x = _prelu(net, net.shuffle(_separable(net, x, f"{block}.conv"), 2), block)
    return net.model(NAME, net.affine(net.apply("tanh", _separable(net, x, "final_conv")), 0.5, 0.5))
