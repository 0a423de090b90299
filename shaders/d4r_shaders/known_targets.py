"""Targets that kernels can be built for with no device at hand."""

from dataclasses import replace

from d4r_shaders.target import MatrixUnits, Target


def _with_tiles(target: Target, operand_registers: int, *, has_half_tiles: bool = False) -> Target:
    units = MatrixUnits(
        m=16,
        n=16,
        k=16,
        subgroup_size=32,
        operand_registers=operand_registers,
        registers=255,
        has_half_tiles=has_half_tiles,
    )
    return replace(target, matrix=units)


WEBGPU = Target()

_RDNA2 = Target(
    workgroup_memory=64 << 10, workgroup_size=1024, binding_size=1 << 31, bindings=16, has_f16=True
)
_RDNA3 = _with_tiles(_RDNA2, 8)  # RDNA3 keeps each operand twice, once in each half of a wave.
_RDNA4 = _with_tiles(_RDNA2, 4)

AMD = {
    f"gfx{number}": replace(family, architecture=f"gfx{number}")
    for family, numbers in (
        (_RDNA2, range(1030, 1037)),
        (_RDNA3, (*range(1100, 1104), 1150, 1151)),
        (_RDNA4, (1200, 1201)),
    )
    for number in numbers
}
AMD_SUMMARY = (
    "RDNA2 (gfx1030-gfx1036), RDNA3 (gfx1100-gfx1103, gfx1150, gfx1151) and RDNA4 (gfx1200, gfx1201)"
)

_NVIDIA = replace(_RDNA2, workgroup_memory=48 << 10)


def _through_vulkan(target: Target) -> Target:
    assert target.matrix
    return replace(target, matrix=replace(target.matrix, has_known_lanes=False))


VULKAN = {
    "tensor-cores": _with_tiles(_NVIDIA, 4, has_half_tiles=True),
    "rdna4": _through_vulkan(_RDNA4),
    "rdna3": _through_vulkan(_RDNA3),
    "f16": _NVIDIA,
    "plain": replace(_NVIDIA, has_f16=False),
}
"""The targets that common cards report through Vulkan."""
