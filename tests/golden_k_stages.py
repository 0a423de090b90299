"""The golden data of preset K's stages, as graphs of one stage with their inputs and results."""

from typing import NamedTuple

import numpy as np

from d4r.graph import FrameValues, Graph, Input, KExposure, KInput, KOutput, Node, Sizes
from d4r.graph.frame import Exposing
from d4r.graph.preset_k import k_image
from d4r.graph.shapes import GRIDS
from d4r.graph.temporal import MOTION_AT_OUTPUT_SIZE
from golden_k import noise, rand

SEEDS = {"hdr": 70, "ldr": 72, "mvhi": 74}
WAYS = ("measured", "measured_scaled", "own_scaled")


class Case(NamedTuple):
    graph: Graph
    frame: FrameValues
    inputs: dict
    expected: dict
    """These go by role, in the order of the stage's results."""


def tables():
    u = rand(20, 8 * 32768).reshape(-1, 8).T
    m = np.where(np.arange(32768) % 7 == 0, 32, 1)
    values = [-m * (0.5 + 3 * u[0]), -m * (0.5 + 3 * u[1]), m * (u[2] - 0.5), 2 * u[3] - 1]
    words = np.float16([*values, 0 * m, 0.75 * u[5], 0.25 * u[6], 0 * m]).view(np.uint16)
    words[4] = u[4] >= 0.5
    return words.T.reshape(16, 2048, 8).astype(np.float32)


def lone_stage(op):
    shapes = {role: k_image(role, GRIDS["few tokens"]) for role in op.roles}
    if getattr(op, "motion_at_output_size", False):
        shapes["motion"] = MOTION_AT_OUTPUT_SIZE
    return Graph(
        [*(Node(role, Input.like(each)) for role, each in shapes.items()), Node("stage", op, op.roles)]
    )


def _by_pixel(lumas):
    height, width = (each // 2 for each in lumas.shape)
    return lumas.reshape(height, 2, width, 2).transpose(0, 2, 1, 3).reshape(height, width, 4)


def stage_cases(shared, name, stage):
    """Yield the reset and then the frame with history. The reset is given a state that it must ignore."""
    golden = dict(np.load(shared / f"golden/k/stages-{name}.npz"))
    settings = {"hdr": bool(golden["hdr"]), "motion_at_output_size": bool(golden["motion_at_output_size"])}
    op = KInput(**settings) if stage == "input" else KOutput(**settings, tables=tables())
    graph = lone_stage(op)
    for number in (0, 1):
        own = {key[3:]: each for key, each in golden.items() if key.startswith(f"f{number}_")}
        sizes = Sizes(own["color"].shape[1::-1], tuple(golden["output_size"].tolist()))
        frame = FrameValues(
            sizes,
            number,
            reset=number == 0,
            jitter=tuple(own["jitter"].tolist()),
            motion_scale=tuple(own["motion_scale"] * np.float64(own["motion"].shape[1::-1]) / sizes.output),
            motion_offset=tuple(golden["motion_offset"].tolist()),
            depth_inverted=bool(golden["depth_inverted"]),
            sharpness=float(golden["sharpness"]),
        )
        images = own | {
            "values": noise(SEEDS[name] + number, 8, 16, 16, 40),
            "exposure": np.append(own["exposure"], 1).reshape(1, 1, 4),
            "previous_history": np.dstack([golden["f0_col"][..., :3], golden["f1_previous_weight"]]),
            "previous_lumas": _by_pixel(golden["f0_lum"]),
            "previous_feature": golden["f0_feat"],
        }
        expected = {"output": own["output"], "history": own["col"], "lumas": _by_pixel(own["lum"])}
        expected = {"tokens": own["tokens"]} if stage == "input" else expected | {"feature": own["feat"]}
        inputs = {role: np.atleast_3d(images[role]).astype(np.float32) for role in op.roles}
        yield Case(graph, frame, inputs, {role: each.astype(np.float32) for role, each in expected.items()})


def check_exposures(shared, way, run):
    """`run` takes a case, and returns its results in order."""
    golden, graph = np.load(shared / "golden/k/exposure.npz"), lone_stage(KExposure())
    state = np.full((1, 1, 4), 7, np.float32)
    for number, color in enumerate(golden["color"].astype(np.float32)):
        own = float(golden["value"][number]) if way == "own_scaled" else None
        exposing = Exposing() if way == "measured" else Exposing(None, own, 3, 0.75)
        sizes = Sizes(color.shape[1::-1], tuple(golden["output_size"].tolist()))
        frame = FrameValues(sizes, number, bool(golden["reset"][number]), exposing=exposing)
        (state,) = run(Case(graph, frame, {"color": color, "previous_exposure": state}, {}))
        np.testing.assert_allclose(state[0, 0, :3], [*golden[way][number], 1], rtol=1e-6)
