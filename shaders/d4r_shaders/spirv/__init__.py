"""Kernel → SPIR-V for Vulkan, written directly so that users need no shader compiler."""

from d4r_shaders.spirv.emitter import emit_spirv

__all__ = ["emit_spirv"]
