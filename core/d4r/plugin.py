"""All that a plugin may import, besides `d4r` and `d4r.testing`. docs/plugins.md describes the contract."""

from d4r.device.contract import (
    Backend,
    Binding,
    Buffer,
    Command,
    Device,
    DeviceInfo,
    Direction,
    Download,
    Interop,
    Launch,
    Memory,
    Program,
    Recording,
    SharedMemory,
    Staging,
    UnavailableError,
    Upload,
)
from d4r.errors import CompileError, DeviceLostError, OutOfMemoryError
from d4r.hooks import CONTRACT, hookimpl
from d4r.loading.checkpoint import model_from_weights
from d4r.networks.layers import Layers
from d4r_shaders import Kernel, MatrixUnits, Target
from d4r_shaders.hip import emit_hip, entry_point
from d4r_shaders.spirv import emit_spirv
from d4r_shaders.wgsl import emit_wgsl

__all__ = [
    "CONTRACT",
    "Backend",
    "Binding",
    "Buffer",
    "Command",
    "CompileError",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "Direction",
    "Download",
    "Interop",
    "Kernel",
    "Launch",
    "Layers",
    "MatrixUnits",
    "Memory",
    "OutOfMemoryError",
    "Program",
    "Recording",
    "SharedMemory",
    "Staging",
    "Target",
    "UnavailableError",
    "Upload",
    "emit_hip",
    "emit_spirv",
    "emit_wgsl",
    "entry_point",
    "hookimpl",
    "model_from_weights",
]
