"""`d4r inspect`."""

from typing import Any

from d4r.cli import common
from d4r.formats import load
from d4r.graph import Conv, Elementwise, Op, Resize
from d4r.model import Model
from d4r.plan.fusion import fuse


def _summary(op: Op) -> str:
    match op:
        case Conv(weight=weight):
            return f"conv {weight.shape[3]}×{weight.shape[2]}"
        case Elementwise(function=name) | Resize(mode=name):
            return name
    return op.kind


def _describe(model: Model) -> dict[str, Any]:
    graph = model.graph
    stages = [
        {
            "name": part.root,
            "layers": list(reversed(part.nodes)),
            "operations": [_summary(node.op) for node in reversed(part.nodes.values())],
            "channels": graph.shapes[part.root].channels,
            "scale": graph.shapes[part.root].scale,
        }
        for part in fuse(graph)
    ]
    return {
        "name": model.name,
        "architecture": model.architecture,
        "scale": model.scale,
        "input_channels": model.input_channels,
        "output_channels": model.output_channels,
        "reach": model.reach,
        "parameters": graph.parameters,
        "flops_per_pixel": sum(map(graph.flops, graph.nodes)),
        "safe_precision": model.safe_precision,
        "f16_psnr": model.f16_psnr,
        "licence": model.licence,
        "stages": stages,
    }


def inspect(model_name: common.ModelArgument, as_json: common.JsonOption = False) -> None:
    """Describe a model, and the stages that its layers fuse into."""
    report = _describe(load(model_name))
    if as_json:
        common.print_json(report)
        return
    stages = report.pop("stages")
    facts = [
        (key.replace("_", " "), "not recorded" if value is None else value) for key, value in report.items()
    ]
    common.print_table(None, facts)
    print()
    rows = [
        (each["name"], ", ".join(each["operations"]) or "convert", each["channels"], f"×{each['scale']}")
        for each in stages
    ]
    common.print_table(("stage", "operations", "channels", "size"), rows)
