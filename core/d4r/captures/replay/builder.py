"""A trial: a recorded launch as a small graph, with the inputs that it had and the results that it left."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from d4r.captures import CapturedLaunch, NotRecordedError
from d4r.captures.replay.recording import LaunchRecording, Recorded
from d4r.errors import InputError
from d4r.graph import FrameValues, Graph, Input, Node, Op, Shape, Sizes
from d4r.graph.ops import Floats
from d4r.graph.shapes import GRIDS, Size
from d4r.tools.agreement import StageAgreement

Gate = Callable[[Floats, Recorded], StageAgreement]
"""A gate compares our result with the recorded one."""


class Check(NamedTuple):
    name: str
    tensor: str
    expected: Recorded
    gate: Gate


@dataclass(frozen=True)
class Trial:
    graph: Graph
    frame: FrameValues
    inputs: dict[str, Floats]
    checks: list[Check]
    inside: Fraction | None
    """This share of the frame's rows lies inside the image. A lone layer's frame is its padded grid."""

    def rows_inside(self, tensor: str) -> int | None:
        """Count a tensor's rows that are not padding, if the capture tells."""
        down = self.graph.shapes[tensor].grid.down
        height = self.frame.sizes[down.of_output][1]
        return None if self.inside is None else math.ceil(self.inside * height * down.ratio)


class TrialBuilder:
    """Checks come first, so that a launch with nothing to compare is passed over before inputs are read."""

    def __init__(self, recording: LaunchRecording) -> None:
        self.recording = recording
        self.launch = recording.launch
        self._gaps: list[str] = []
        self._nodes: list[Node] = []
        self._inputs: dict[str, Floats] = {}
        self._checks: list[Check] = []
        self._inside: Fraction | None = Fraction(1)

    def check(self, name: str, tensor: str, read: Callable[[], Recorded], gate: Gate) -> None:
        try:
            self._checks.append(Check(name, tensor, read(), gate))
        except NotRecordedError as error:
            self._gaps.append(str(error))

    def check_tokens(
        self, name: str, tensor: str, argument: str, size: Size, channels: int, gate: Gate
    ) -> None:
        self.check(name, tensor, partial(self.recording.token_result, argument, size, channels), gate)

    def end_checks(self) -> list[Check]:
        if not self._checks:
            raise NotRecordedError(f"dump/ has no results of launch {self.launch.number}")
        return self._checks

    def add(self, name: str, op: Op, *inputs: str) -> None:
        self._nodes.append(Node(name, op, inputs))

    def add_input(self, name: str, shape: Shape, values: Floats) -> None:
        self._inputs[name] = values
        self.add(name, Input.like(shape))

    def tokens(self, argument: str, grid: str, sizes: Sizes, channels: int) -> str:
        self._inputs[argument] = self.recording.tokens(argument, GRIDS[grid].size(sizes), channels)
        self.add(argument, Input(channels, grid, self.recording.token_storage))
        return argument

    def add_images(self, shapes: Mapping[str, Shape], frame: FrameValues) -> None:
        for role, shape in shapes.items():
            self.add_input(role, shape, self.recording.input(role, shape, frame))

    def locate_layer(self, image_rows: Callable[[CapturedLaunch], tuple[int, int] | None]) -> None:
        """A layer is not told the image's size, so another launch of its frame has to give it.

        `image_rows` returns the image's height without and with its padding, for a launch that knows them.
        """
        self._inside = None
        for launch in self.recording.same_frame:
            try:
                rows = image_rows(launch)
            except InputError:  # Damage there must not keep this launch from being replayed.
                continue
            if rows and rows[1] % self.launch["grid"][1] == 0:
                self._inside = Fraction(*rows)
                return

    def build(self, frame: FrameValues) -> Trial:
        for gap in self._gaps:
            self.recording.note(f"{gap}, so that result is not compared")
        return Trial(Graph(self._nodes), frame, self._inputs, self._checks, self._inside)


def halved(size: Size) -> Size:
    return size[0] // 2, size[1] // 2
