"""An open Vulkan device with one compute queue."""

from collections.abc import Sequence
from typing import Any

import vulkan as vk

from d4r.device.contract import Buffer, Command, Device, Direction, Program, Recording, Staging
from d4r_shaders import Kernel
from d4r_vulkan.adapters import ROBUSTNESS, Adapter
from d4r_vulkan.memory import VulkanBuffer, VulkanStaging
from d4r_vulkan.native import checked
from d4r_vulkan.program import VulkanProgram
from d4r_vulkan.recording import VulkanRecording


def _wanted(adapter: Adapter) -> tuple[list[str], list[Any]]:
    """Extensions, and a chain of features in which each points to the one before."""
    target = adapter.info.target
    extensions = list(adapter.extensions & {"VK_KHR_portability_subset"})
    features: list[Any] = [None]

    def enable(group: Any, **flags: bool) -> None:
        features.append(group(pNext=features[-1], **flags))

    if target.has_f16:
        enable(vk.VkPhysicalDeviceVulkan12Features, shaderFloat16=True, vulkanMemoryModel=bool(target.matrix))
    if target.matrix:
        extensions.append("VK_KHR_cooperative_matrix")
        enable(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR, cooperativeMatrix=True)
        enable(vk.VkPhysicalDeviceVulkan13Features, subgroupSizeControl=True, computeFullSubgroups=True)
    if adapter.can_skip_bounds_checks:
        extensions.append(ROBUSTNESS)
        enable(vk.VkPhysicalDevicePipelineRobustnessFeaturesEXT, pipelineRobustness=True)
    return extensions, features


class VulkanDevice(Device):
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        extensions, features = _wanted(adapter)
        queue = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=adapter.queue_family, pQueuePriorities=[1.0], queueCount=1
        )
        info = vk.VkDeviceCreateInfo(
            pNext=features[-1], pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
        )
        with checked(f"open {adapter.info.name}"):
            self._handle = vk.vkCreateDevice(adapter.handle, info, None)
        self._queue = vk.vkGetDeviceQueue(self._handle, adapter.queue_family, 0)
        memory = vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle)
        self._memory_types = [memory.memoryTypes[at].propertyFlags for at in range(memory.memoryTypeCount)]

    def allocate(self, size: int) -> Buffer:
        return VulkanBuffer(self._handle, self._memory_types, size)

    def allocate_staging(self, size: int, direction: Direction) -> Staging:
        return VulkanStaging(self._handle, self._memory_types, size, direction)

    def load(self, kernel: Kernel, code: bytes) -> Program:
        return VulkanProgram(self._handle, self._adapter, kernel, code)

    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording:
        return VulkanRecording(self._handle, self._queue, self._adapter, commands, timed)

    def close(self) -> None:
        vk.vkDestroyDevice(self._handle, None)
