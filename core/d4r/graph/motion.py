"""A temporal graph's variant for frames whose motion has the output's size. Both have the same state."""

from dataclasses import replace

from d4r.graph.graph import Graph, Node
from d4r.graph.ops import Input
from d4r.graph.temporal import MotionStage


def with_motion_at_output_size(graph: Graph) -> Graph:
    """No stage of the result reads the depth, so that is no longer one of its inputs."""

    def changed(node: Node) -> Node:
        if node.name == "motion" and isinstance(node.op, Input):
            return replace(node, op=replace(node.op, grid="output"))
        if not isinstance(node.op, MotionStage):
            return node
        sources = {"motion": "motion"} | dict(zip(node.op.roles, node.inputs, strict=True))
        op = replace(node.op, motion_at_output_size=True)
        return Node(node.name, op, tuple(sources[role] for role in op.roles))

    return Graph(map(changed, graph.nodes), graph.outputs)
