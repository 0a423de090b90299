"""`d4r inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from d4r.cli import common
from d4r.files import check_folder, write_folder
from d4r.formats import load
from d4r.formats.code_object import read_code_object
from d4r.graph import Conv, Elementwise, Op, Resize
from d4r.model import Model
from d4r.plan.fusion import fuse
from d4r.runtime import prebuild

_KERNEL_COLUMNS = {
    "kernel": "file",
    "bytes": "bytes",
    "vector registers": "vector_registers",
    "scalar registers": "scalar_registers",
    "spills": "spills",
    "LDS bytes": "lds_bytes",
}


def _summary(op: Op) -> str:
    match op:
        case Conv(weight=weight):
            return f"conv {weight.shape[3]}×{weight.shape[2]}"
        case Elementwise(function=name) | Resize(mode=name):
            return name
    return op.kind


def _describe_kernel(name: str, code: bytes) -> dict[str, Any]:
    resources = read_code_object(code)._asdict() if name.endswith(".hsaco") else {}
    return {"file": name, "bytes": len(code), **resources}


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
        "kernels": [_describe_kernel(*each) for each in model.kernels.items()],
    }


def inspect(
    model_name: common.ModelArgument,
    emit: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write its kernels as WGSL, SPIR-V and HIP source.")
    ] = None,
    overwrite: common.OverwriteOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Describe a model, the stages that its layers fuse into, and the kernels that it carries."""
    model = load(model_name)
    report = _describe(model)
    if emit:
        check_folder(emit, overwrite=overwrite)
        files = prebuild.emit(model.graph)
        write_folder(emit, files)
        common.say(f"wrote {len(files)} files into {emit}")
    if as_json:
        common.print_json(report)
        return
    stages, kernels = report.pop("stages"), report.pop("kernels")
    facts = [
        (key.replace("_", " "), "not recorded" if value is None else value) for key, value in report.items()
    ]
    common.print_table(None, facts)
    print()
    rows = [
        [each["name"], ", ".join(each["operations"]) or "convert", each["channels"], f"×{each['scale']}"]
        for each in stages
    ]
    common.print_table(("stage", "operations", "channels", "size"), rows)
    if kernels:
        print()
        rows = [[each.get(key, "") for key in _KERNEL_COLUMNS.values()] for each in kernels]
        common.print_table(list(_KERNEL_COLUMNS), rows)
