"""The graphs that a page runs for a picture's colour and for its alpha."""

import numpy as np

from d4r.compiler.ends import Ends, with_ends
from d4r.errors import InputError
from d4r.graph import Channels, Elementwise, Graph, Input, Node, Op, Pool, Resize
from d4r.model import Model
from d4r.networks.adapters import for_colour, is_grey
from d4r.networks.series import can_sharpen_alpha, for_alpha

_ALPHA = "<alpha>"


def colour_graph(model: Model) -> Graph:
    graph = model.graph
    if graph.is_temporal:
        raise InputError("a temporal model needs motion and depth, which a page has not; use --format c")
    for name in {*graph.inputs[1:]} - graph.optional:
        raise InputError(f"it needs a second picture, `{name}`, and a page takes one; use --format c")
    if not {graph.input_channels, graph.output_channels} <= {1, 3, 4}:
        raise InputError(
            f"it takes {graph.input_channels} channels and gives {graph.output_channels}, "
            "and a page has grey, RGB or RGBA; use --format onnx"
        )
    return for_colour(model).graph if is_grey(graph) else graph


def alpha_graph(network: Graph) -> Graph:
    """Enlarge alpha as `media/alpha.py` does: by the network, within the range of the pixels around it."""
    nodes = [Node(_ALPHA, Input(1))]

    def add(op: Op, *inputs: str) -> str:
        nodes.append(Node(f"<alpha {len(nodes)}>", op, inputs))
        return nodes[-1].name

    def negated(tensor: str) -> str:
        return add(Elementwise("mul", np.full(1, -1, np.float32)), tensor)

    widest = Pool("max", (3, 3))
    ranges = negated(add(widest, negated(_ALPHA))), add(widest, _ALPHA)
    sharpens = can_sharpen_alpha(network)
    graph = for_alpha(network) if sharpens else network
    graph = with_ends(graph, Ends(gives_grey=graph.output_channels == 3, masks=3))
    sources = dict(zip(graph.inputs[-3:], (_ALPHA, *ranges), strict=True)) | {graph.input: _ALPHA}
    for node in graph.nodes:
        spread = Channels((0,) * graph.shapes[node.name].channels)
        nodes.append(Node(node.name, spread, (sources[node.name],)) if node.name in sources else node)

    sharp, smooth, least, most = graph.outputs
    if not sharpens:
        return Graph(nodes, (smooth,))
    if network.is_local:  # Or else the ranges must move as alpha does.
        least, most = (add(Resize(network.scale), each) for each in ranges)
    raised = add(Elementwise("max"), sharp, add(Elementwise("min"), least, smooth))
    add(Elementwise("min"), raised, add(Elementwise("max"), most, smooth))
    return Graph(nodes)
