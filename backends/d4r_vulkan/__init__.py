"""The Vulkan backend: SPIR-V, with cooperative matrices where the device has them."""

from collections.abc import Sequence

from d4r.device.cache import CacheEntry
from d4r.device.contract import Backend, Device, DeviceInfo, UnavailableError
from d4r.device.selection import DRIVER_ADVICE
from d4r.executable import Shader
from d4r.hooks import hookimpl
from d4r_shaders import Kernel, Target
from d4r_shaders.spirv import emit_spirv


class VulkanBackend(Backend):
    name = "vulkan"

    def devices(self) -> Sequence[DeviceInfo]:
        try:
            from d4r_vulkan.adapters import adapters
        except OSError as error:  # The binding opens the loader as it is imported.
            raise UnavailableError(f"the Vulkan loader was not found; {DRIVER_ADVICE}") from error
        return [adapter.info for adapter in adapters()]

    def open(self, info: DeviceInfo) -> Device:
        from d4r_vulkan.adapters import adapters
        from d4r_vulkan.device import VulkanDevice

        return VulkanDevice(adapters()[info.index])

    def compile(self, kernel: Kernel, target: Target) -> bytes:
        return emit_spirv(kernel, target)

    def spills_on(self, info: DeviceInfo, shader: Shader) -> int:
        from d4r_vulkan import statistics
        from d4r_vulkan.adapters import adapters
        from d4r_vulkan.device import VulkanDevice
        from d4r_vulkan.program import VulkanProgram

        if not (adapter := adapters()[info.index]).is_asked_for_spills:
            return 0
        entry = CacheEntry("spills", adapter.cache_id, shader.code)
        if (found := entry.read()) is None:
            with (
                VulkanDevice(adapter) as own,
                VulkanProgram(own.device, adapter, shader, shader.code) as program,
            ):
                entry.write(
                    found := b"%d" % statistics.spills(statistics.statistics(own.device, program.pipeline))
                )
        return int(found)


@hookimpl
def d4r_backends() -> Sequence[Backend]:
    return [VulkanBackend()]
