"""Exports small networks with seeded weights, as users' files are made. It needs torch, onnxscript and pnnx.

python tests/data/make_exports.py tests/data/exports
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class Network(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.layers, self.function = nn.ModuleDict(layers), forward
        for name, values in (*self.named_parameters(), *self.named_buffers()):
            if values.ndim == 1:
                values.data = torch.rand_like(values) * 0.6 + (0.5 if "var" in name else -0.1)

    def forward(self, x):
        return self.function(x, **self.layers)


def u_net():
    """Pads itself to a multiple, and crops the result."""

    def forward(x, first, down, norm, up, last):
        height, width = x.shape[2:]
        x = functional.pad(x, (0, (4 - width % 4) % 4, 0, (4 - height % 4) % 4), mode="reflect")
        skip = functional.leaky_relu(first(x), 0.2)
        low = functional.max_pool2d(functional.elu(norm(down(skip))), 2)
        low = up(functional.interpolate(low, scale_factor=2, mode="bilinear"))
        return last(torch.cat([low, skip], 1))[:, :, :height, :width]

    return Network(
        forward,
        first=nn.Conv2d(3, 4, 3, padding=1, padding_mode="replicate"),
        down=nn.Conv2d(4, 6, 3, 2, 1),
        norm=nn.BatchNorm2d(6),
        up=nn.ConvTranspose2d(6, 4, 4, 2, 1),
        last=nn.Conv2d(8, 3, 3, padding=2, dilation=2),
    )


def gated():
    """Channels-last dense layers and norm, a split gate, an assignment, attention and both shuffles."""

    def forward(x, first, norm, widen, depthwise, squeeze, last):
        y = first(functional.pixel_unshuffle(x, 2))
        y = functional.gelu(widen(norm(y.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)
        a, b = depthwise(y).chunk(2, 1)
        y = a * functional.silu(b)
        y[:, 1:3] = torch.tanh(y[:, 1:3])
        weights = torch.sigmoid(squeeze(functional.adaptive_avg_pool2d(y, 1).flatten(1)))
        y = y * weights.view(-1, 4, 1, 1)
        return functional.pixel_shuffle(last(y), 4) + functional.interpolate(
            x, scale_factor=2, mode="bicubic"
        )

    return Network(
        forward,
        first=nn.Conv2d(12, 4, 3, padding=1),
        norm=nn.LayerNorm(4),
        widen=nn.Linear(4, 8),
        depthwise=nn.Conv2d(8, 8, 5, padding=2, groups=8),
        squeeze=nn.Linear(4, 4),
        last=nn.Conv2d(4, 48, 1),
    )


def by_hand():
    """Shuffles, norms and sizes that are written out."""

    def forward(x, first, groups, instance, last):
        y = instance(functional.hardswish(groups(first(x))))
        _, _, height, width = y.shape
        y = y.view(1, 2, 3, height, width).transpose(1, 2).reshape(1, 6, height, width)
        small = functional.avg_pool2d(y, 3, 2, 1, ceil_mode=True)
        y = y + functional.interpolate(small, size=(height, width), mode="nearest")
        mean = y.mean(1, keepdim=True)
        y = (y - mean) / torch.sqrt((y - mean).pow(2).mean(1, keepdim=True) + 0.01)
        y = last(functional.mish(y)).view(1, 3, 3, 1, height, width)
        return y.permute(0, 3, 4, 1, 5, 2).reshape(1, 1, 3 * height, 3 * width).clamp(0, 1)

    return Network(
        forward,
        first=nn.Conv2d(1, 6, 3, padding=1),
        groups=nn.GroupNorm(2, 6),
        instance=nn.InstanceNorm2d(6, affine=True),
        last=nn.Conv2d(6, 9, 3, padding=1, groups=3),
    )


def export(network, example, path, *, opset, new, fixed=False, external=False):
    free = {}
    if not fixed and new:
        free = {"dynamic_shapes": [{2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}]}
    elif not fixed:
        free = {"dynamic_axes": {"image": {0: "batch", 2: "height", 3: "width"}}}
    torch.onnx.export(
        network,
        (example,),
        path,
        input_names=["image"],
        opset_version=opset,
        dynamo=new,
        external_data=external,
        verbose=False,
        **free,
    )
    if new:
        _strip(path)


def _strip(path):
    """The new exporter records each node's source lines, with their paths."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    del graph.value_info[:]
    path.write_bytes(model.SerializeToString())


def export_ncnn(network, example, path):
    import pnnx

    with tempfile.TemporaryDirectory() as folder:
        pnnx.export(network, f"{folder}/net.pt", (example,), check_trace=False)
        for suffix in (".param", ".bin"):
            shutil.copy(f"{folder}/net.ncnn{suffix}", path.with_suffix(suffix))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for make, channels in ((u_net, 3), (gated, 3), (by_hand, 1)):
        torch.manual_seed(0)
        network, example, name = make().eval(), torch.rand(1, channels, 22, 26), make.__name__
        export(network, example, folder / f"{name}_old_11.onnx", opset=11, new=False)
        export(network, example, folder / f"{name}_old_17_fixed.onnx", opset=17, new=False, fixed=True)
        export(network, example, folder / f"{name}_new_23.onnx", opset=23, new=True, external=True)
        export(network, example, folder / f"{name}_new_18_fixed.onnx", opset=18, new=True, fixed=True)
        if make is not by_hand:
            export_ncnn(network, torch.rand(1, channels, 24, 28), folder / name)
        export(network.half(), example.half(), folder / f"{name}_old_20_f16.onnx", opset=20, new=False)
