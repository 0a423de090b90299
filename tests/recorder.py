"""Writes captures, as the recorder of a vendor's library would. It shares no tables with the reader."""

import struct
import tarfile
from dataclasses import replace
from functools import cache

import numpy as np

from d4r import reference
from d4r.formats import raw_weights
from d4r.graph import FrameValues, Sizes, TokenExpand, TokenMerge
from d4r.graph.shapes import GRIDS
from d4r.networks.temporal import L_INPUT, L_OUTPUT, LAYERS
from d4r.testing.random_presets import random_preset

_TENSORS = {
    "near": "features.near",
    "far": "features.far",
    "own": "features.own",
    "feature": "heads",
    "gates": "heads.gates",
    "mix": "heads.mix",
    "shape": "heads.shape",
    "packed": "reconstruction",
    "history": "reconstruction.history",
    "half": "reconstruction.half",
    "output": "downsample",
}


def golden_capture(shared, letter, folder):
    with tarfile.open(shared / "golden" / "swin" / f"capture-{letter.lower()}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / f"capture-{letter.lower()}"


def planes(tokens):
    height, width, _ = tokens.shape
    return raw_weights.encode_fp8(tokens).reshape(height, width, -1, 32).transpose(2, 0, 1, 3).tobytes()


def words(values, *bits):
    codes = [np.rint(values[..., place] * (2**count - 1)).astype("<u4") for place, count in enumerate(bits)]
    return sum(code << sum(bits[:place]) for place, code in enumerate(codes))


def texture(role, values):
    """Its format number, channels and elements."""
    if values.shape[2] == 3:
        values = np.dstack([values, np.zeros_like(values[..., 0])])
    role = role.removeprefix("previous_")
    if role == "half":
        return 80, 4, words(values, 10, 10, 10, 2)
    if role == "feature":
        return 200, 4, np.rint(values * 127).astype("i1")
    if role in ("gates", "mix"):
        return 194, 4, np.rint(values * 255).astype("u1")
    return (32, 1, values.astype("<f4")) if role == "depth" else (16, values.shape[2], values.astype("<f2"))


def raw(op, kind, dither=None):
    layouts = {TokenMerge: raw_weights.merge_layout(), TokenExpand: raw_weights.expand_layout()}
    content = raw_weights.write_weights(op.arrays, layouts.get(type(op)) or raw_weights.layer_layout(kind))
    return content if dither is None else dither.astype("<u2").tobytes() + content[4096:]


class Recorder:
    """Numbers cross 999, where those in dump/ stop sorting as text."""

    def __init__(self, path, *, dump=True):
        self.path, self.dump, self.number = path, dump, 992
        (path / "replay").mkdir(parents=True)

    def launch(self, kernel, values=(), weights=None, arena=(), textures=(), surfaces=(), pointed=None):
        """`values` has (offset, form, *numbers). The others go by offset: `arena` gives the bytes before
        and after the launch, and images are as `texture` returns them. `pointed` is an offset, one more
        allocation, and where in that the argument points."""
        self.number += 1
        folder = self.path / "replay" / f"replay-{self.number:06}-{kernel}"
        folder.mkdir()
        arguments, records, dumps = bytearray(328), {}, {}
        for offset, form, *numbers in values:
            struct.pack_into(f"<{form}", arguments, offset, *numbers)
        groups = [{0: (weights, weights)}] if weights else []
        for number, group in enumerate(filter(None, [*groups, dict(arena)])):
            base, before, after = (0x7F00 + number) << 32, b"\xff" * 256, b"\xff" * 256
            for offset, (old, new) in sorted(group.items()):
                struct.pack_into("<Q", arguments, offset, base + len(before))
                records[offset] = f"pointer {offset} {number} {len(before)}"
                before, after = before + (old or bytes(len(new))), after + new
            first = min(group)
            records[first] = f"alloc {number} {base:#x} {len(before)}\n{records[first]}"
            (folder / f"alloc-{number}.bin").write_bytes(before)
            dumps[f"arg{first:03}-buffer-base{base:#x}+0x100-fmt-1"] = after
        if pointed:
            (offset, content, delta), number = pointed, len(list(folder.iterdir()))
            struct.pack_into("<Q", arguments, offset, (0x7D00 << 32) + delta)
            records[offset] = (
                f"alloc {number} {0x7D00 << 32:#x} {len(content)}\npointer {offset} {number} {delta}"
            )
            (folder / f"alloc-{number}.bin").write_bytes(content)
        for kind, images in (("texture", textures), ("surface", surfaces)):
            for offset, (form, channels, pixels) in dict(images).items():
                struct.pack_into("<Q", arguments, offset, 0x7E00_0000 + offset)
                records[offset] = f"{kind} {offset}"
                shape = f"{pixels.shape[1]}x{pixels.shape[0]}x{channels}"
                dumps[f"arg{offset:03}-{kind}-{shape}-fmt{form}"] = pixels.tobytes()
        lines = [f"kernel {kernel}", "launch 4 3 1 32 1 2 0", f"args {len(arguments)}"]
        lines += [records[offset] for offset in sorted(records)]
        (folder / "manifest.txt").write_text("\n".join(lines) + "\n")
        (folder / "args.bin").write_bytes(arguments)
        for name, content in dumps.items() if self.dump else ():
            (self.path / "dump").mkdir(exist_ok=True)
            (self.path / "dump" / f"launch-{self.number:03}-{kernel}-{name}.bin").write_bytes(content)
        return folder

    def layer(self, kind, weights, shift, inputs, results):
        height, width, _ = results[0].shape
        arena = {24 + 8 * place: (planes(each),) * 2 for place, each in enumerate(inputs)}
        arena |= {40 + 8 * place: (None, planes(each)) for place, each in enumerate(results)}
        kernel = f"rrlite_{kind.replace('tube', 'enc3_tube')}_4x4"
        return self.launch(kernel, [(8, "4i", *shift, width, height)], weights, arena)

    def stages(self, preset, frame, tensors, only=None, spare=b""):
        """`tensors` has the graph's by name, or by role. `spare` follows the second layer's weights."""
        stages = _Stages(self, preset, frame, tensors, spare)
        for name in only or ("input", "layers", "expansion", "reconstruction", "downsample"):
            getattr(stages, name)()


class _Stages:
    def __init__(self, recorder, preset, frame, tensors, spare):
        self.recorder, self.preset, self.frame, self.spare = recorder, preset, frame, spare
        self.tensors = {role: tensors[name] for role, name in _TENSORS.items() if name in tensors} | tensors
        self.light, self.folded = "hdr" if preset.hdr else "ldr", "_folded" * (preset.letter == "M")
        self.render, self.fine = frame.sizes.input, GRIDS["reconstruction"].size(frame.sizes)

    def images(self, **offsets):
        held = {role: offset for role, offset in offsets.items() if role in self.tensors}
        return {offset: texture(role, self.tensors[role]) for role, offset in held.items()}

    def shift(self, op):
        return (op.shift_x ^ self.frame.number % 2 * 2, op.shift_y) if hasattr(op, "shift_x") else (2, 2)

    def input(self):
        preset, frame, tensors = self.preset, self.frame, self.tensors
        scale = np.multiply(frame.motion_scale, self.fine) / self.render
        results = {48: "enc0"} if self.folded else {40: "enc0", 48: "enc0.merged"}
        self.recorder.launch(
            f"rrlite_enc0_4x4_mvlo_{self.light}{self.folded}",
            [
                (8, "4i", *self.shift(preset.first), *GRIDS["padded"].size(frame.sizes)),
                (56, "2i", *self.render),
                (168, "4f", *frame.jitter, *frame.previous_jitter),
                (200, "4f?", *scale, *frame.motion_offset, frame.depth_inverted),
                (248, "2i", *self.fine),
                (268, "2f", *preset.constants[:2]),
                (312, "i?", frame.number % 8, frame.reset),
            ],
            raw(preset.first, L_INPUT.kind, preset.dither),
            {offset: (None, planes(tensors[name])) for offset, name in results.items()},
            self.images(
                color=80, motion=96, exposure=112, previous_exposure=120, previous_near=128, depth=136
            )
            | self.images(previous_half=152, previous_feature=160),
            self.images(near=280, far=288, own=296),
        )

    def layers(self):
        graph = self.preset.model("").graph
        nodes = {node.name: node for node in graph.nodes}
        for layer in LAYERS:
            node = nodes[layer.name]
            weights = raw(node.op, layer.kind) + self.spare * (layer.name == "enc2")
            inputs, results = (
                [self.tensors[name] for name in names] for names in (node.inputs, graph.results[layer.name])
            )
            self.recorder.layer(layer.kind, weights, self.shift(node.op), inputs, results)

    def expansion(self):
        preset, frame = self.preset, self.frame
        height, width, _ = self.tensors["dec1"].shape
        values = [
            (8, "4i", *self.shift(preset.last), 2 * width, 2 * height),
            (160, "2f", *preset.constants[2:4]),
        ]
        if self.folded:
            values += [(72, "4f", *frame.jitter, *frame.previous_jitter), (96, "2i", *self.fine)]
            values += [(112, "2i?", *self.render, frame.reset)]
        inputs = {24: "dec1"} if self.folded else {24: "dec1", 32: "enc0"}
        self.recorder.launch(
            f"rrlite_dec0_4x4{self.folded}",
            values,
            raw(preset.last, L_OUTPUT.kind),
            {offset: (planes(self.tensors[name]),) * 2 for offset, name in inputs.items()},
            self.images(near=56, previous_feature=64) if self.folded else {},
            self.images(feature=128, gates=136, mix=144, shape=152),
        )

    def packed(self):
        return words(self.tensors["packed"], 11, 11, 10).tobytes()

    def reconstruction(self):
        frame = self.frame
        self.recorder.launch(
            f"rrlite_post_3_2_mvlo_{self.light}{self.folded}",
            [
                (120, "f", self.preset.constants.gate_gain),
                (132, "2f4i", *frame.jitter, *self.fine, *self.render),
                (168, "?", frame.reset),
            ],
            arena={104: (None, self.packed())},
            textures=self.images(color=0, exposure=16, previous_exposure=24, gates=32, mix=40, shape=48)
            | self.images(previous_history=56, near=64, far=72, own=80),
            surfaces=self.images(history=96, half=112),
        )

    def downsample(self):
        frame = self.frame
        self.recorder.launch(
            f"rrlite_downsample_kernel_static_{self.light}",
            [(0, "4i", *self.fine, *frame.sizes.output), (72, "2i", *self.render), (88, "2f", *frame.jitter)],
            arena={24: (self.packed(),) * 2},
            textures=self.images(exposure=48, color=56),
            surfaces=self.images(output=32),
        )


@cache
def seeded_preset(letter, hdr=True):
    return random_preset(letter, hdr=hdr)


@cache
def two_frames(letter, hdr=True, computed=True):
    """Each frame's values and tensors. They are all zeros unless `computed` by the reference."""
    graph, random = seeded_preset(letter, hdr).model("").graph, np.random.default_rng(1)
    sizes = Sizes((66, 64), (88, 96))
    first = FrameValues(sizes, jitter=(0.25, -0.125), motion_scale=(0.5, 2.0), motion_offset=(0.25, 0.0))
    second = replace(
        first,
        number=1,
        reset=False,
        jitter=(-0.375, 0.25),
        previous_jitter=first.jitter,
        depth_inverted=False,
    )
    tensors = {
        name: np.zeros((*shape.grid.size(sizes)[::-1], shape.channels), np.float32)
        for name, shape in graph.shapes.items()
    }
    frames = []
    for frame in (first, second):
        tensors = tensors | {name: tensors[source] for name, source in graph.state.items()}
        ranges = {"color": (0, 1 + frame.number * hdr), "motion": (-2, 2), "depth": (0, 1)}
        for name, limits in ranges.items():
            tensors[name] = random.uniform(*limits, tensors[name].shape).astype(np.float16).astype(np.float32)
        for node in graph.steps if computed else ():
            results = reference.run_node(node.op, [tensors[name] for name in node.inputs], frame)
            tensors |= zip(graph.results[node.name], results, strict=True)
        frames.append((frame, tensors))
    return frames


def record(path, letter, *, hdr=True, dump=True, computed=False, only=None, spare=b""):
    """A capture of two frames of the seeded preset."""
    recorder = Recorder(path, dump=dump)
    for frame, tensors in two_frames(letter, hdr, computed):
        recorder.stages(seeded_preset(letter, hdr), frame, tensors, only, spare)
    return path


def first_file(folder, pattern):
    """Of the first launch that has one."""
    return min(folder.glob(pattern), key=lambda path: [part.zfill(9) for part in str(path).split("-")])


def set_argument(launch_folder, offset, form, *numbers):
    arguments = bytearray((launch_folder / "args.bin").read_bytes())
    struct.pack_into(f"<{form}", arguments, offset, *numbers)
    (launch_folder / "args.bin").write_bytes(arguments)


def assert_same_graph(actual, expected):
    """To the bit."""
    assert [(node.name, node.inputs) for node in actual.nodes] == [
        (node.name, node.inputs) for node in expected.nodes
    ]
    for ours, theirs in zip(actual.nodes, expected.nodes, strict=True):
        for name, value in vars(theirs.op).items():
            found = getattr(ours.op, name)
            if isinstance(value, np.ndarray):
                assert (found.shape, found.tobytes()) == (value.shape, value.tobytes()), (ours.name, name)
            else:
                assert found == value, (ours.name, name)
