"""Turns chained parts into a stage."""

from collections.abc import Mapping
from itertools import accumulate

from d4r.compiler.chains import ChainedParts
from d4r.compiler.composing import Composer, Constants
from d4r.compiler.fusion import Part
from d4r.compiler.lowering import Picker, Slots, picked
from d4r.compiler.plan import Stage, Stored
from d4r.compiler.weights import packed_bytes, spread
from d4r.graph import Conv, Elementwise, Graph, Node
from d4r.graph.ops import Floats
from d4r_kernels.convolution import Computed
from d4r_kernels.convolution.chain_choice import chained_candidates
from d4r_kernels.convolution.chained import Epilogue
from d4r_kernels.fields import Field, Sum
from d4r_shaders import Target


def chained_stage(
    graph: Graph, chained: ChainedParts, stored: Mapping[str, Stored], target: Target, pick: Picker
) -> Stage:
    """`stored` already has the chain's results."""
    chain, slabs = chained.chain, chained.slabs
    names = {slab: name for name, slab in slabs.items()}
    slots, constants = Slots([stored[name] for name in chained.results]), Constants()
    inputs, epilogues, layers = {}, [], []
    for part, link in zip(chained.parts, chain.links, strict=True):
        core = part.core
        assert core and isinstance(core.op, Conv) and target.matrix
        outside = Composer(graph, part, stored, slots, constants, guarded=True, target=target)
        for slab in (each for each in link.reads if each in chain.inputs):
            inputs[slab] = Computed(outside.field(names[slab]), graph.shapes[names[slab]].channels)
        biased, bias = _bias(graph, part, core.name, core.op)
        given: dict[str, Field] = {biased: Sum(), **{names[each]: each for each in link.operands}}
        inside = Composer(graph, part, stored, slots, constants, guarded=True, target=target, given=given)
        epilogues.append(Epilogue(None if bias is None else constants.add(bias), inside.field(part.root)))
        *starts, channels = accumulate((each.tiles * target.matrix.n for each in link.sources), initial=0)
        places = [starts[link.sources.index(slabs[name])] + channel for name, channel in part.sources]
        layers.append(core.op.weight if link.reach else spread(core.name, core.op, places, channels))
    last = chained.parts[-1].root
    offered = chained_candidates(
        target, chain, [inputs[each] for each in chain.inputs], epilogues, slots.results
    )
    schedule = picked(pick, offered, last, target)
    data = {"weights": packed_bytes(last, lambda: schedule.pack(layers)), **constants.data}
    nodes = [name for part in chained.parts for name in reversed(part.nodes)]
    flops = sum(part.core.op.pixel_flops for part in chained.parts if part.core)
    return slots.stage(nodes, schedule, graph.shapes[last].grid, data, flops)


def _bias(graph: Graph, part: Part, name: str, op: Conv) -> tuple[str, Floats | None]:
    """Return the tensor that has a layer's sums with their bias, and that bias. Files often add it apart."""
    match graph.only_reader(name):
        case Node(added, Elementwise("add", bias), [_]) if op.bias is None and added in part.nodes:
            return added, bias
    return name, op.bias
