"""An open Vulkan device with a queue for launches, and two for copies where it has them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import vulkan as vk

from d4r.device.contract import (
    Buffer,
    Command,
    Device,
    Direction,
    Interop,
    Memory,
    Program,
    Recording,
    Staging,
)
from d4r.errors import DeviceError
from d4r.executable import Shader
from d4r_vulkan.adapters import (
    BUDGET,
    EXPORTS,
    HOST_MEMORY,
    PORTABILITY,
    ROBUSTNESS,
    STATISTICS,
    Adapter,
    free_memory,
)
from d4r_vulkan.cuda import CudaInterop, ordinal_of
from d4r_vulkan.memory import Allocator, VulkanBuffer, VulkanStaging, memory_types, pinned
from d4r_vulkan.native import Owner, checked
from d4r_vulkan.program import VulkanProgram
from d4r_vulkan.queue import Queue, timeline
from d4r_vulkan.recording import VulkanRecording


def _wanted(adapter: Adapter) -> tuple[list[str], list[Any]]:
    """Return the extensions, and a chain of features in which each points to the one before."""
    target = adapter.info.target
    extensions = list(adapter.extensions & {PORTABILITY, HOST_MEMORY, BUDGET})
    extensions += EXPORTS if adapter.cuda_uuid else ()
    features: list[Any] = [None]

    def enable(group: Any, **flags: bool) -> None:
        features.append(group(pNext=features[-1], **flags))

    needs_timelines = bool(adapter.copy_queues or adapter.cuda_uuid)
    if target.has_f16 or needs_timelines:
        enable(
            vk.VkPhysicalDeviceVulkan12Features,
            shaderFloat16=target.has_f16,
            vulkanMemoryModel=bool(target.matrix),
            timelineSemaphore=needs_timelines,
        )
    if target.matrix:
        extensions.append("VK_KHR_cooperative_matrix")
        enable(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR, cooperativeMatrix=True)
        enable(vk.VkPhysicalDeviceVulkan13Features, subgroupSizeControl=True, computeFullSubgroups=True)
    if adapter.can_skip_bounds_checks:
        extensions.append(ROBUSTNESS)
        enable(vk.VkPhysicalDevicePipelineRobustnessFeaturesEXT, pipelineRobustness=True)
    if adapter.is_asked_for_spills:
        extensions.append(STATISTICS)
        enable(vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR, pipelineExecutableInfo=True)
    return extensions, features


class VulkanDevice(Owner, Device):
    loads_in_parallel = True

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        extensions, features = _wanted(adapter)
        places = [(adapter.queue_family, 0), *adapter.copy_queues]
        counts = {family: index + 1 for family, index in sorted(places)}
        queues = [
            vk.VkDeviceQueueCreateInfo(
                queueFamilyIndex=family, pQueuePriorities=[1.0] * count, queueCount=count
            )
            for family, count in counts.items()
        ]
        info = vk.VkDeviceCreateInfo(
            pNext=features[-1], pQueueCreateInfos=queues, ppEnabledExtensionNames=extensions
        )
        with checked(f"open {adapter.info.name}"):
            super().__init__(vk.vkCreateDevice(adapter.handle, info, None))
        self.own(self.device, lambda device, *_: vk.vkDestroyDevice(device, None))
        with self.making("make queues"):
            self._queue, *copying = (
                Queue(self.device, *each, timeline(self) if places[1:] else None) for each in places
            )
        self._copy_queues = dict(zip(("upload", "download"), copying, strict=False))
        self._allocator = Allocator(self.device, memory_types(adapter.handle), list(counts))
        self._interop: Interop | None = None

    def allocate(self, size: int) -> Buffer:
        return VulkanBuffer(self._allocator, size)

    def allocate_staging(self, size: int, direction: Direction) -> Staging:
        return VulkanStaging(self._allocator, size, direction)

    def load(self, kernel: Shader, code: bytes) -> Program:
        return VulkanProgram(self.device, self._adapter, kernel, code)

    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording:
        return VulkanRecording(self.device, self._queue, self._adapter, commands, timed)

    def record_copies(self, commands: Sequence[Command], direction: Direction) -> Recording:
        return VulkanRecording(
            self.device, self._copy_queues.get(direction, self._queue), self._adapter, commands, False
        )

    def pin(self, address: int, size: int) -> Memory | None:
        alignment = self._adapter.pin_alignment
        if alignment and not (address % alignment or size % alignment):
            with suppress(DeviceError):  # A system may limit how much is pinned.
                return pinned(self._allocator, address, size)
        return None

    def interop(self) -> Interop | None:
        uuid = self._adapter.cuda_uuid
        if not self._interop and uuid and (ordinal := ordinal_of(uuid)) is not None:
            self._interop = interop = CudaInterop(self._allocator, self._queue, ordinal)
            self.own(interop, lambda *_: interop.close())
        return self._interop

    def free_memory(self) -> int | None:
        return free_memory(self._adapter)

    def synchronize(self) -> None:
        with checked("finish its work"):
            vk.vkDeviceWaitIdle(self.device)
