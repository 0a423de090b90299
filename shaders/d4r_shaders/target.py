"""What a device can do, as far as kernels and their schedules need to know."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class MatrixUnits:
    """Hardware that multiplies an m×k by a k×n tile of f16 and adds the result to m×n f32 sums."""

    m: int
    n: int
    k: int
    subgroup_size: int
    operand_registers: int
    """The number of 32-bit registers that each lane spends on one k×n tile."""
    registers: int
    """The number of 32-bit registers that a lane can use before it spills."""
    has_narrow_sums: bool = True
    """If this is False, no tile of sums can be f16, and such tiles pass through workgroup memory as f32."""
    has_half_tiles: bool = False
    """True if tiles may also be half as wide, with n / 2 columns."""
    has_known_lanes: bool = True
    """True if `operand_registers` is certain, so that kernels may take an operand tile apart."""

    @property
    def has_few_registers(self) -> bool:
        return self.registers <= 128

    @property
    def halved(self) -> "MatrixUnits":
        return replace(
            self, n=self.n // 2, operand_registers=self.operand_registers // 2, has_half_tiles=False
        )

    def passage_bytes(self, workgroup_size: int) -> int:
        """Return the workgroup memory that such tiles take. A target's own count leaves it out."""
        return 0 if self.has_narrow_sums else workgroup_size // self.subgroup_size * self.m * self.n * 4


@dataclass(frozen=True, kw_only=True)
class Target:
    """A kind of device to build kernels for. The defaults are WebGPU's, which every GPU meets."""

    workgroup_memory: int = 16384
    """The bytes of memory that a workgroup can share."""
    workgroup_size: int = 256
    binding_size: int = 128 << 20
    """The most bytes in one binding."""
    bindings: int = 8
    """The most buffers in one kernel."""
    grid_size: int = 65535
    """The most workgroups along one axis of a launch."""
    has_f16: bool = False
    """True if f16 conversions and arithmetic exist and round to nearest even. Matrix units need them."""
    has_loose_f16: bool = False
    """True if f16 arithmetic exists, but a conversion to f16 may truncate, and steps may be merged."""
    sums_in_f16: bool = False
    """True if convolutions may keep short sums in f16. No device says so: it depends on the network too."""
    asks_for_infinities: bool = False
    """If this is set, SPIR-V tells the compiler that values may be infinite, or it might assume not."""
    ties_rounding_modes: bool = False
    """True if SPIR-V that gives f16 a rounding mode must give f32 the same."""
    matrix: MatrixUnits | None = None
    has_few_registers: bool = False
    """True if a thread has only about 128, and the backend cannot tell which kernels spill."""
    compute_units: int | None = None
    """The number of multiprocessors, if known. It shapes launches, never a kernel's code."""
    architecture: str | None = None
    """The instruction set, such as gfx1100, for backends that compile to machine code."""
    software: bool = False
    """A driver that runs on the CPU. These take minutes to compile what a GPU likes unrolled."""

    @property
    def computes_f16(self) -> bool:
        return self.has_f16 or self.has_loose_f16

    @property
    def gains_by_f16_sums(self) -> bool:
        return self.computes_f16 and not self.matrix and not self.software
