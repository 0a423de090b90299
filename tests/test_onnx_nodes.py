"""ONNX's own cases for each operation that d4r claims. A case must give ONNX's result, or be refused."""

import importlib
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_cases

import d4r
from d4r.formats.graphs.arithmetic import Views
from d4r.formats.graphs.onnx.importer import CONVERTERS, Importer
from d4r.formats.graphs.onnx.tensors import TensorReader
from d4r.formats.graphs.views import View, X, Y, counted
from d4r.reference import evaluate

MODULES = {"BatchNormalization": "batch_normalization", "InstanceNormalization": "instance_normalization"}
MODULES |= {"ReduceL1": "reducel1", "ReduceSumSquare": "reducesumsquare"}
# All of their inputs can come from the picture. Any other operation's further inputs are constants.
SEVERAL_PICTURES = {"Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Sum", "Mean", "Min", "Max", "Concat"}
# The cases of these that d4r refuses, by a word in their names. For other operations it refuses none.
REFUSED = {
    "AveragePool": ("1d", "3d"),
    "BatchNormalization": ("training",),
    "ConvTranspose": ("1d", "3d"),
    "Dropout": ("training",),
    "Gemm": ("transpose", "all_attributes"),
    "MatMul": ("1d", "3d", "4d", "bcast"),
    "Pad": ("negative_pad",),
    "ScatterND": ("_add", "_multiply", "_max", "_min", "_mean"),
    "Tile": ("test_tile",),
    "MaxPool": ("1d", "3d"),
    "Resize": (
        "antialias",
        "tf_crop",
        "not_larger",
        "not_smaller",
        "half_pixel_symmetric",
        "sizes_linear_pytorch",
    ),
}


@cache
def cases_of(op):
    folder = Path(node_cases.__file__).parent
    (name,) = (
        path.stem
        for path in folder.glob("*.py")
        if path.stem.replace("_", "") in (op.lower(), MODULES.get(op))
    )
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{name}")
    return [
        case for case in node_cases._NodeTestCases if [node.op_type for node in case.model.graph.node] == [op]
    ]


def as_array(views, view, values):
    """A view of H×W×C values."""
    counts = [digit.count for digit in view.digits if digit.axis == "c"]
    channel_axes = iter(range(2, 2 + len(counts)))
    order = [next(channel_axes) if digit.axis == "c" else "yx".index(digit.axis) for digit in view.digits]
    order += [axis for axis in (0, 1) if axis not in order]
    return values.reshape(*values.shape[:2], *counts).transpose(order).reshape(views.shape(view))


def run_case(case, inputs, spatial):
    """With the last two axes as rows and columns if it is `spatial`, or else as one pixel's channels."""
    graph, (node,) = type(case.model.graph)(), case.model.graph.node
    inputs = dict(zip((each.name for each in case.model.graph.input), inputs, strict=True))
    names = (
        node.input
        if node.op_type in SEVERAL_PICTURES
        else node.input[:: 2 if node.op_type == "ScatterND" else 99]
    )
    pictures = [inputs.pop(name) for name in names]
    height, width = pictures[0].shape[-2:] if spatial else (1, 1)
    planes = [each.reshape(-1, height, width) for each in pictures]
    views, given, first = Views(sum(map(len, planes)), (height, width)), {}, 0
    for name, array, own in zip(names, pictures, planes, strict=True):
        dimensions = (
            (*map(counted, array.shape[:-2]), (Y,), (X,)) if spatial else tuple(map(counted, array.shape))
        )
        tensor = views.net.pick(views.net.input, range(first, first + len(own)))
        given[name] = View(tensor if spatial else views.net.reduce(tensor, "mean", "y", "x"), dimensions)
        first += len(own)
    graph.initializer.extend(map(numpy_helper.from_array, inputs.values(), inputs))
    graph.output.extend(case.model.graph.output)
    importer = Importer(views, case.model.opset_import[0].version, TensorReader(Path("case.onnx"), 0), given)
    with np.errstate(all="ignore"):
        view = importer.run(graph, [node])
    if any(digit.count and digit.axis != "c" for digit in view.digits):
        raise d4r.InputError("no later layer would take rows or columns that are split")
    image = np.concatenate(planes).transpose(1, 2, 0).astype(np.float32)
    return as_array(views, view, evaluate(views.net.graph(view.tensor), image))


def results_of(case, inputs):
    """In each way that d4r takes it."""
    op, first = case.model.graph.node[0].op_type, inputs[0]
    is_spatial = first.ndim >= 3 and all(
        each.shape[-2:] == first.shape[-2:] for each in inputs if op in SEVERAL_PICTURES
    )
    is_spatial &= op != "ScatterND" or inputs[2].shape[-2:] == first.shape[-2:]
    for spatial in (True, False) if is_spatial else (False,):
        try:
            if (
                first.ndim == 4
                and len(first) > 1
                and re.search("Conv|Pool|Space|(Batch|Instance|Group)Norm", op)
            ):
                yield np.concatenate([run_case(case, [item[None], *inputs[1:]], spatial) for item in first])
            else:
                yield run_case(case, inputs, spatial)
        except d4r.InputError as error:
            print(case.name, error)


# GridSample's cases have grids of fixed sizes, and no picture network does. See test_onnx_inputs.py.
@pytest.mark.parametrize("op", sorted(CONVERTERS.keys() - {"GridSample"}))
def test_node_cases(op):
    refused, passed = [], 0
    for case in cases_of(op):
        inputs, (expected, *_) = case.data_sets[0]
        *inputs, expected = (
            numpy_helper.to_array(each) if isinstance(each, TensorProto) else each
            for each in (*inputs, expected)
        )
        if op == "Mish":  # Too long for one pixel's channels.
            inputs, expected = [inputs[0].reshape(1, 50, -1)], expected.reshape(1, 50, -1)
        is_float = all(
            getattr(each, "dtype", None) in (np.float32, np.float64) for each in (inputs[0], expected)
        )
        if not is_float or not inputs[0].size or not expected.size:
            continue
        results = list(results_of(case, [np.asarray(each) for each in inputs]))
        for result in results:
            assert result.shape == expected.shape, case.name
            np.testing.assert_allclose(result, expected, rtol=1e-3, atol=2e-5, err_msg=case.name)
        passed += bool(results)
        if not results and not any(word in case.name for word in REFUSED.get(op, ())):
            refused.append(case.name)
    assert passed and not refused
