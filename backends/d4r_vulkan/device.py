"""An open Vulkan device with one compute queue."""

from collections.abc import Sequence

import vulkan as vk

from d4r.runtime.device import Buffer, Command, Device, Direction, Program, Recording, Staging
from d4r_shaders import Kernel
from d4r_vulkan.adapters import Adapter
from d4r_vulkan.memory import VulkanBuffer, VulkanStaging
from d4r_vulkan.native import checked
from d4r_vulkan.program import VulkanProgram
from d4r_vulkan.recording import VulkanRecording


class VulkanDevice(Device):
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        target = adapter.info.target
        extensions = list(adapter.extensions & {"VK_KHR_portability_subset"})
        features = matrices = None
        if target.matrix:
            extensions.append("VK_KHR_cooperative_matrix")
            matrices = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True)
            features = vk.VkPhysicalDeviceVulkan13Features(
                pNext=matrices, subgroupSizeControl=True, computeFullSubgroups=True
            )
        if target.has_f16:
            features = vk.VkPhysicalDeviceVulkan12Features(
                pNext=features, shaderFloat16=True, vulkanMemoryModel=target.matrix is not None
            )
        queue = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=adapter.queue_family, pQueuePriorities=[1.0], queueCount=1
        )
        info = vk.VkDeviceCreateInfo(
            pNext=features, pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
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
        return VulkanProgram(self._handle, self._adapter.cache_id, kernel, code)

    def record(self, commands: Sequence[Command], *, timed: bool = False) -> Recording:
        return VulkanRecording(self._handle, self._queue, self._adapter, commands, timed)

    def close(self) -> None:
        vk.vkDestroyDevice(self._handle, None)
