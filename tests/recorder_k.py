"""Writes captures of preset K. Like the recorder of M and L, it shares no tables with the reader."""

from functools import cache

import numpy as np

import golden_k
import golden_k_stages
from d4r.graph.preset_k import table_number
from recorder import Recorder

NAMES = ("enc0", "enc1", "enc2", "enc3", "enc4", "dec5", "dec4", "dec3", "dec2", "dec1", "dec0")


@cache
def allocations():
    return [golden_k.raw_allocation(number).tobytes() for number in range(len(NAMES))]


@cache
def lut():
    return golden_k_stages.tables().astype("<u2").tobytes()


def halves(values):
    return values.astype("<f2").tobytes()


def stage_kernel(stage, light="hdr", motion="mvlo", depth="inv"):
    return f"hiluma_engine_{stage}_depth{depth}_{motion}_{light}{'_max' * (stage == 'output')}_v2_rel"


def record_model(path, *, spare=b"", **variant):
    """The launches that a model needs. All layers share an allocation, and `spare` follows enc1's weights."""
    recorder = Recorder(path, dump=False)
    parts = [raw + spare * (name == "enc1") for name, raw in zip(NAMES, allocations(), strict=True)]
    for at, name in enumerate(NAMES):
        recorder.launch(f"dltss_pwin_{name}_layer", pointed=(64, b"".join(parts), sum(map(len, parts[:at]))))
    recorder.launch(stage_kernel("output", **variant), pointed=(280, lut(), 14 * 32768))
    return path


def record_layer(recorder, name, shift, inputs, results, suffix=""):
    """An encoder's results are its output and then its merged tokens."""
    height, width, _ = results[0].shape
    arena = {8 + 8 * at: (halves(each),) * 2 for at, each in enumerate(inputs)}
    arena |= {24 + 8 * at: (None, halves(each)) for at, each in enumerate(results[::-1])}
    values, raw = [(0, "2i", width, height), (56, "2i", *shift)], allocations()[NAMES.index(name)]
    return recorder.launch(f"dltss_pwin_{name}_layer{suffix}", values, arena=arena, pointed=(64, raw, 0))


def _image(role, values):
    if role.endswith("lumas"):
        height, width, _ = values.shape
        values = values.reshape(height, width, 2, 2).transpose(0, 2, 1, 3).reshape(2 * height, 2 * width, 1)
    number, element = (32, "<f4") if role == "depth" else (16, "<f2")
    return number, values.shape[2], values.astype(element)


def record_stage(recorder, case):
    """`case` is as in golden_k_stages. The colour lies at (3, 2) of a larger texture."""
    frame, op = case.frame, case.graph.steps[0].op
    (render, output), tensors = np.array(frame.sizes), case.inputs | case.expected
    tensors["color"] = np.pad(tensors["color"], ((2, 1), (3, 1), (0, 0)), constant_values=9)
    moving = output if op.motion_at_output_size else render
    motion = (*(frame.motion_scale * output / moving), *frame.motion_offset)
    color, guides = (3, 2, *render - 1), (0, 0, *render - 1, 0, 0, *moving - 1)
    exposure, ratio, gain, _ = tensors.get("exposure", np.ones((1, 1, 4)))[0, 0]
    # The ratio is that of two f16 textures, and the arguments scale the first of them.
    codes = np.arange(0x3C00, 0x4000, dtype=np.uint16).view(np.float16).astype(np.float32)
    earlier = codes[np.abs(np.float16(codes * ratio) / codes - ratio).argmin()]
    now = np.float32(np.float16(earlier * ratio))
    if op.hdr:
        tensors |= {name: np.full((1, 1, 1), each) for name, each in {"now": now, "earlier": earlier}.items()}

    def images(**offsets):
        return {offset: _image(role, tensors[role]) for role, offset in offsets.items() if role in tensors}

    names = ("hdr" if op.hdr else "ldr", "mvhi" if op.motion_at_output_size else "mvlo")
    names += ("inv" if frame.depth_inverted else "reg",)
    values = [(32, "?", frame.reset), (40, "2f", *render / output)]
    if "tokens" in case.expected:
        values += [(8, "6f", *motion, *frame.jitter), (64, "i", tensors["tokens"].shape[1])]
        values += [(72, "12i", *color, *guides), (136, "4f", *1 / output, 1, gain)]
        values += [(156, "2f", exposure / now, 1e-4)]
        textures = images(color=168, previous_history=176, motion=184, depth=192, previous_feature=224)
        textures |= images(now=200, earlier=208) | images(now=216)
        arena = {240: (None, halves(tensors["tokens"]))}
        return recorder.launch(stage_kernel("input", *names), values, arena=arena, textures=textures)
    values += [(0, "6f", *motion, *np.subtract(frame.jitter, 0.5)), (208, "4i", *color)]
    values += [(80, "2i", *tensors["values"].shape[1::-1]), (96, "12i", *guides, 0, 0, *output)]
    values += [(160, "f", 1), (168, "4f", exposure / now, frame.sharpness, 0.02, 0.02)]
    values += [(184, "5e", 0.04, 1.042, 8, *-16 * output / render)]
    return recorder.launch(
        stage_kernel("output", *names),
        values,
        arena={272: (halves(tensors["values"]),) * 2},
        textures=images(color=200, previous_history=224, previous_lumas=232, motion=240, depth=248)
        | images(now=256, earlier=264),
        surfaces=images(history=288, lumas=296, feature=304, output=312),
        pointed=(280, lut(), 32768 * table_number(frame.sizes)),
    )
