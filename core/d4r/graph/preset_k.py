"""The stages round preset K's layers. docs/preset-k.md gives the maths."""

import math
from dataclasses import dataclass, replace

import numpy as np

from d4r.errors import InputError
from d4r.graph.checks import check_array
from d4r.graph.graph import Graph
from d4r.graph.ops import Floats
from d4r.graph.shapes import GRIDS, Grid, Shape, Sizes
from d4r.graph.temporal import IMAGES, ExposedStage, MotionStage, TemporalStage
from d4r.graph.wide_layer import HEAD_RESULTS

TABLES, TABLE_ENTRIES, ENTRY_WORDS = 16, 2048, 8
STEEPEST_SLOPE = 2.0
"""A filter's slope is limited to this, which bounds the texels that a block of pixels reads."""

K_IMAGES = {
    **{role: IMAGES[role] for role in ("color", "motion", "depth", "output")},
    # The colour's factor, the history's ratio, the network's gain, and the value that they follow from.
    "exposure": Shape.temporal(4, GRIDS["point"], "f32"),
    # Compressed Y, Co and Cg, and a weight that falls as frames accumulate.
    "history": Shape.temporal(4, GRIDS["blocks"], "f16"),
    # The luma of a pixel's sub-pixel (a, b) is channel a + 2b.
    "lumas": Shape.temporal(4, GRIDS["blocks"], "f16"),
    "feature": Shape.temporal(4, GRIDS["tokens"], "f16"),
    "values": Shape.temporal(HEAD_RESULTS, GRIDS["tokens"], "f16"),
}
"""The stages pass on these images, by role. The role `previous_NAME` is the last frame's NAME."""

_TOKEN_GRIDS = (GRIDS["tokens"], GRIDS["few tokens"])


def table_number(sizes: Sizes) -> int:
    """A frame uses this one of sixteen filter tables."""
    ratio = math.sqrt(math.prod(sizes.output) / math.prod(sizes.input))
    return min(max(2 * math.floor((ratio - 0.5) * 14 / 3 + 0.5), 0), TABLES - 2)


def k_image(role: str, tokens: Grid = GRIDS["tokens"]) -> Shape:
    """Return a role's shape, for stages that work on this token grid."""
    shape = K_IMAGES[role.removeprefix("previous_")]
    return Shape.temporal(shape.channels, tokens, shape.storage) if shape.grid == GRIDS["tokens"] else shape


@dataclass(frozen=True, eq=False, kw_only=True)
class KStage(TemporalStage):
    """Its results on the token grid take that grid from its inputs."""

    def _accepts(self, role: str, shape: Shape) -> bool:
        return any(shape == k_image(role, grid) for grid in _TOKEN_GRIDS)

    def results(self, *inputs: Shape) -> dict[str, Shape]:
        results = super().results(*inputs)
        tokens = next((each for each in inputs if each.grid in _TOKEN_GRIDS), K_IMAGES["feature"])
        return {
            name: replace(shape, axes=tokens.axes) if shape.grid == GRIDS["tokens"] else shape
            for name, shape in results.items()
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class KExposure(KStage):
    """The frame's exposure: given, from the application's own value, or measured."""

    kind = "k_exposure"

    @property
    def roles(self) -> tuple[str, ...]:
        return ("color", "previous_exposure")

    def _outputs(self) -> dict[str, Shape]:
        return {"": K_IMAGES["exposure"]}


@dataclass(frozen=True, eq=False, kw_only=True)
class KInput(ExposedStage, MotionStage, KStage):
    """Sixteen features for each token of 4×4 output pixels."""

    kind = "k_input"

    @property
    def roles(self) -> tuple[str, ...]:
        state = ("previous_history", "previous_feature")
        return ("color", *self._by_motion(), *state, *self._if_hdr("exposure"))

    def _outputs(self) -> dict[str, Shape]:
        return {"": Shape.temporal(16, GRIDS["tokens"], "f16")}


@dataclass(frozen=True, eq=False, kw_only=True)
class KOutput(ExposedStage, MotionStage, KStage):
    """Filters the frame as the network's values say, and blends it with the history."""

    kind = "k_output"
    tables: Floats
    """It holds the 16-bit words of lut.bin as whole numbers: [table][entry][word], with 16 tables or one."""

    @property
    def roles(self) -> tuple[str, ...]:
        state = ("previous_history", "previous_lumas")
        return ("color", *self._by_motion(), "values", *state, *self._if_hdr("exposure"))

    @property
    def filters(self) -> Floats:
        """These are the tables' finite values: kaa, kbb, kab, slope, 1 if axis A is x, cgain, cbase and 0."""
        values = self.tables.astype(np.uint16).view(np.float16).astype(np.float32)
        values[~np.isfinite(values)] = 0
        values[..., 3] = values[..., 3].clip(-STEEPEST_SLOPE, STEEPEST_SLOPE)
        values[..., 4], values[..., 7] = self.tables[..., 4] != 0, 0
        return values

    def _outputs(self) -> dict[str, Shape]:
        check_array("tables", tables := self.tables, 3)
        if len(tables) not in (1, TABLES) or tables.shape[1:] != (TABLE_ENTRIES, ENTRY_WORDS):
            raise InputError(
                f"preset K needs 1 or {TABLES} filter tables of {TABLE_ENTRIES}×{ENTRY_WORDS} words, "
                f"and these have the shape {tables.shape}"
            )
        if (tables != np.floor(tables.clip(0, 65535))).any():
            raise InputError("preset K's filter tables must hold whole numbers from 0 to 65535")
        return {"": K_IMAGES["output"]} | {name: K_IMAGES[name] for name in ("history", "lumas", "feature")}


def is_preset_k(graph: Graph) -> bool:
    """Say whether a graph has preset K's stages, whatever else it has."""
    return graph.is_temporal and any(isinstance(node.op, KStage) for node in graph.nodes)
