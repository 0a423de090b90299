"""The machine's WebGPU adapters."""

from contextlib import suppress
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from d4r.device.contract import DeviceInfo, DeviceKind, UnavailableError
from d4r.device.selection import DRIVER_ADVICE
from d4r_shaders import Target

_KINDS: dict[str, DeviceKind] = {"DiscreteGPU": "discrete", "CPU": "software"}


@cache
def adapters() -> list[tuple[Any, DeviceInfo]]:
    # Probing OpenGL is slow and noisy. This fails if the program has used wgpu before, which is no harm.
    with suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    found = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] != "OpenGL"]
    if not found:
        raise UnavailableError(f"wgpu found no Vulkan, Metal or Direct3D 12 device; {DRIVER_ADVICE}")
    return [(adapter, _describe(adapter, index)) for index, adapter in enumerate(found)]


def _describe(adapter: Any, index: int) -> DeviceInfo:
    about, limits = adapter.info, adapter.limits
    kind = _KINDS.get(about["adapter_type"], "integrated")
    binding_size = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
    return DeviceInfo(
        index=index,
        name=about["device"],
        kind=kind,
        driver=f"{about['backend_type']} {about['description']}".strip(),
        target=Target(binding_size=binding_size, software=kind == "software"),
    )
