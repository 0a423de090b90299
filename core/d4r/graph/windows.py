"""Operations that slide a window over a picture. Pairs are y, x; padding is top, left, bottom, right."""

from abc import abstractmethod
from dataclasses import dataclass

from d4r.errors import InputError
from d4r.graph.axes import Axis
from d4r.graph.checks import check_array, check_choice, check_count, check_numbers
from d4r.graph.geometry import BORDERS
from d4r.graph.ops import MAX_CHANNELS, Floats, PictureOp, check_per_channel
from d4r.graph.shapes import Shape

MAX_KERNEL_SIZE = 64
MAX_PADDING = 1024
MAX_STRIDE = 64
"""This limits dilations too."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Window(PictureOp):
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] | None = None
    """None keeps the size at stride 1, with any odd pixel at the end. Less than 0 crops."""

    @property
    @abstractmethod
    def taps(self) -> tuple[int, ...]: ...

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilation, strict=True))

    @property
    def lead(self) -> tuple[int, ...]:
        """Padding at the top and left."""
        return self.padding[:2] if self.padding else tuple((span - 1) // 2 for span in self.spans)

    @property
    def trail(self) -> tuple[int, ...]:
        return self.padding[2:] if self.padding else tuple(span // 2 for span in self.spans)

    def _check(self) -> None:
        check_numbers("kernel size", self.taps, 2, 1, MAX_KERNEL_SIZE)
        check_numbers("stride", self.stride, 2, 1, MAX_STRIDE)
        check_numbers("dilation", self.dilation, 2, 1, MAX_STRIDE)
        if self.padding is not None:
            check_numbers("padding", self.padding, 4, -MAX_PADDING, MAX_PADDING)


@dataclass(frozen=True, eq=False)
class Conv(Window):
    kind = "conv"
    weight: Floats
    """The shape is [output][input of its group][y][x]."""
    bias: Floats | None = None
    groups: int = 1
    border: str = "constant"
    """The padding's content, which is one of BORDERS. The constant is 0."""

    @property
    def taps(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    @property
    def is_depthwise(self) -> bool:
        """True if each of several channels is filtered alone."""
        return self.weight.shape[:2] == (self.groups, 1) and self.groups > 1

    @property
    def is_pointwise(self) -> bool:
        """True if each pixel's channels are multiplied by one matrix, in place."""
        return (self.groups, self.taps, self.stride, self.lead, self.trail) == (
            1,
            (1, 1),
            (1, 1),
            (0, 0),
            (0, 0),
        )

    @property
    def pixel_flops(self) -> int:
        return 2 * self.weight.size

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_array("weight", self.weight, 4)
        outputs, channels = self.weight.shape[:2]
        check_count("channels", outputs, MAX_CHANNELS)
        check_count("groups", self.groups, MAX_CHANNELS)
        check_choice("border", self.border, BORDERS)
        self._check()
        if channels * self.groups != source.channels:
            raise InputError(
                f"its weight takes {channels * self.groups} channels, but it is given {source.channels}"
            )
        if outputs % self.groups:
            raise InputError(f"its {outputs} outputs do not make {self.groups} equal groups")
        if self.bias is not None:
            check_per_channel("bias", self.bias, outputs)
        shape = Shape(outputs, source.axes).along(
            Axis.sliding, self.spans, self.stride, self.lead, self.trail
        )
        return shape.along(Axis.everywhere) if self.border == "wrap" else shape


@dataclass(frozen=True, eq=False)
class Pool(Window):
    """The `max` or `mean` of the pixels that exist under each window."""

    kind = "pool"
    function: str
    size: tuple[int, ...]
    counts_padding: bool = False
    """True if a mean counts the padding as zeros."""
    rounds_up: bool = False
    """True if a last window may hang over the padding's end, as long as it starts on the picture."""

    @property
    def taps(self) -> tuple[int, ...]:
        return self.size

    @property
    def overhang(self) -> tuple[int, ...]:
        return tuple(
            max(0, min(stride - 1, span - 1 - trail)) if self.rounds_up else 0
            for stride, span, trail in zip(self.stride, self.spans, self.trail, strict=True)
        )

    def infer(self, *inputs: Shape) -> Shape:
        (source,) = inputs
        check_choice("pooling", self.function, ("max", "mean"))
        for name in ("counts_padding", "rounds_up"):
            check_choice(name, getattr(self, name), (False, True))
        self._check()
        if not all(0 <= pad < span for pad, span in zip(self.lead + self.trail, self.spans * 2, strict=True)):
            raise InputError("its padding must be narrower than its window")
        trail = map(int.__add__, self.trail, self.overhang)
        return source.along(Axis.sliding, self.spans, self.stride, self.lead, trail)
