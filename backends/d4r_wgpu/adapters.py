"""Describes the machine's WebGPU adapters."""

from functools import cache
from typing import Any

from d4r.device.contract import DeviceInfo, DeviceKind, UnavailableError
from d4r.device.selection import DRIVER_ADVICE
from d4r.errors import DeviceError
from d4r_shaders import Target
from d4r_wgpu.client import connect

_KINDS: dict[str, DeviceKind] = {"DiscreteGPU": "discrete", "CPU": "software"}


@cache
def adapters() -> tuple[DeviceInfo, ...]:
    try:
        found = connect().send(0, "adapters").result()
    except DeviceError as error:
        raise UnavailableError(str(error)) from None
    if not found:
        raise UnavailableError(f"wgpu found no Vulkan, Metal or Direct3D 12 device; {DRIVER_ADVICE}")
    return tuple(_describe(index, *adapter) for index, adapter in enumerate(found))


def _describe(index: int, about: dict[str, Any], limits: dict[str, int]) -> DeviceInfo:
    kind = _KINDS.get(about["adapter_type"], "integrated")
    binding_size = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
    return DeviceInfo(
        index=index,
        name=about["device"],
        kind=kind,
        driver=f"{about['backend_type']} {about['description']}".strip(),
        target=Target(binding_size=binding_size, software=kind == "software"),
    )
