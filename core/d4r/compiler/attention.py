"""Schedules for the operations that read their inputs head by head."""

from collections.abc import Sequence
from dataclasses import replace

from d4r.compiler.lowering import Picker, Slots, picked
from d4r.graph import ChannelProducts, GlobalAttention, Graph, MixChannels, Node, WindowAttention
from d4r_kernels.attention.across_channels import MixHeads, SumProducts
from d4r_kernels.attention.choice import candidates
from d4r_kernels.attention.problem import Global, Heads, InWindows
from d4r_kernels.output import Output
from d4r_kernels.schedule import Schedule
from d4r_kernels.tensors import GROUP, Tensor
from d4r_shaders import Target

_GLOBAL_BLOCK = (16, 8)
"""Queries that all have the same keys are taken so many across and down."""


def attention_schedule(
    graph: Graph,
    node: Node,
    sources: Sequence[tuple[Tensor, int]],
    slots: Slots,
    output: Output,
    target: Target,
    pick: Picker,
) -> tuple[Schedule, dict[str, bytes]]:
    """Return a schedule and its data. Each input lies in one of the `sources`, from that channel on."""
    op = node.op
    assert isinstance(op, WindowAttention | GlobalAttention | ChannelProducts | MixChannels)
    first, second, *rest = (
        Heads(tensor, start // GROUP, graph.shapes[name].channels // op.heads // GROUP)
        for (tensor, start), name in zip(sources, node.inputs, strict=True)
    )
    match op:
        case ChannelProducts():
            return SumProducts(
                target,
                queries=first,
                keys=second,
                heads=op.heads,
                size=op.size,
                is_windowed=op.is_windowed,
                output=output,
            ), {}
        case MixChannels():
            mixing = MixHeads(
                target,
                values=first,
                matrices=second,
                size=op.size,
                is_windowed=op.is_windowed,
                output=output,
                rows=1,
            )
            offered = (replace(mixing, rows=rows) for rows in ((2, 1) if target.software else (8, 4, 2, 1)))
            return picked(pick, (each for each in offered if each.fits), node.name, target), {}
        case GlobalAttention():
            everywhere = Global(
                queries=first,
                keys=second,
                values=rest[0],
                output=output,
                heads=op.heads,
                window=_GLOBAL_BLOCK,
                anchor=slots.anchor(graph.shapes[node.name].grid, with_margin=True),
                key_step=op.key_step,
            )
            return picked(pick, candidates(everywhere, target, None), node.name, target), {}
    windows = InWindows(
        queries=first,
        keys=second,
        values=rest[0],
        output=output,
        heads=op.heads,
        window=(op.window[1], op.window[0]),
        shift=(op.shift[1], op.shift[0]),
        margin=op.margin,
        key_step=op.key_step,
        multiple=op.multiple,
    )
    chosen = picked(pick, candidates(windows, target, op.bias), node.name, target)
    return chosen, {"weights": chosen.pack(op.bias)}
