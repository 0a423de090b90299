"""CNN2's operations. Coordinates and mip blocks are the whole picture's, also in a tile."""

from d4r.formats.onnx_export.converting import Call, convert
from d4r.formats.onnx_export.values import Value
from d4r.graph import Cnn2Inputs, Cnn2Layer, Conv


@convert.register
def _inputs(op: Cnn2Inputs, call: Call) -> Value:
    colour, depth = call.inputs
    for axis in (1, 0) if op.mip_level else ():
        colour = _blurred(colour, 2**op.mip_level, call, axis)
    return colour.join(depth)


def _blurred(source: Value, block: int, call: Call, axis: int) -> Value:
    """Along one axis: average blocks, and interpolate between their centres."""
    length, (origin, whole) = call.size()[axis], (each[axis] for each in call.around.region(call.result.grid))
    # This counts half pixels from the centre of the block before the first.
    place = 2 * (length.count() + origin) + (block + 1)
    first = call.net.value(2 * origin + block + 1, "int64") // (2 * block)
    blocks = ((length // block + 3).count() + first - 1).clip(0, (whole - 1) // block)
    members = ((blocks * block - origin).reshape(-1, 1) + range(block)).clip(0, length - 1)
    means = source.take(2 + axis, members).apply("ReduceMean", [3 + axis], keepdims=0)
    before, after = (means.take(2 + axis, place // (2 * block) - first + each) for each in (0, 1))
    share = ((place % (2 * block)).to("float32") / (2 * block)).reshape(-1, *[1] * (1 - axis))
    return before + (after - before) * share


@convert.register
def _layer(op: Cnn2Layer, call: Call) -> Value:
    v, u = (place / length for place, length in zip(call.places(), call.whole_size(), strict=True))
    wave = (10 * u if op.wave == "u" else 20 * v).apply("Sin")
    features = call.inputs[0].join(call.inputs[1], *map(call.spread, (u, v, wave, call.net.value(1.0))))
    layer = Conv(op.weight[: op.channels], border="edge" if op.border == "clamp" else "constant")
    sums = convert(layer, call._replace(inputs=[features]))
    result = sums.clip(0, 1) if op.activation == "clamp" else sums.apply(op.activation.title())
    if op.blend is None:
        return result
    colour = (1 - op.blend) * call.inputs[2] + op.blend * result.cut(1, 0, 3)
    return colour.join(*[result.cut(1, 3, 4)] * (op.channels - 3))
