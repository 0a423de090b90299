"""Buffers in device-local memory, and staging buffers that stay mapped."""

from contextlib import AbstractContextManager, nullcontext

import vulkan as vk

from d4r.device.contract import Buffer, Direction, Staging
from d4r.errors import DeviceError
from d4r_vulkan.native import Handle, Owner

_COPY = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_BOUND = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_HOST = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


class _Allocation(Owner):
    def __init__(self, device: Handle, memory_types: list[int], size: int, usage: int, *wishes: int) -> None:
        """Takes the first memory type with all the properties of a wish, trying the wishes in order."""
        super().__init__(device)
        self.size = size
        with self.making(f"allocate {size / 1e6:.1f} MB"):
            self.handle = self.create("Buffer", size=size, usage=usage)
            needs = vk.vkGetBufferMemoryRequirements(device, self.handle)
            suitable = [
                index
                for wish in wishes
                for index, flags in enumerate(memory_types)
                if needs.memoryTypeBits >> index & 1 and flags & wish == wish
            ]
            if not suitable:
                raise DeviceError("the Vulkan device has no suitable type of memory")
            info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=suitable[0])
            self.memory = self.own(vk.vkAllocateMemory(device, info, None), vk.vkFreeMemory)
            vk.vkBindBufferMemory(device, self.handle, self.memory, 0)


class VulkanBuffer(_Allocation, Buffer):
    def __init__(self, device: Handle, memory_types: list[int], size: int) -> None:
        super().__init__(device, memory_types, size, _COPY | _BOUND, _LOCAL)


class VulkanStaging(_Allocation, Staging):
    def __init__(self, device: Handle, memory_types: list[int], size: int, direction: Direction) -> None:
        # The host reads uncached memory at a crawl.
        wishes = (_HOST | _CACHED, _HOST) if direction == "download" else (_HOST,)
        super().__init__(device, memory_types, size, _COPY, *wishes)
        with self.making("map staging memory"):
            self._bytes = memoryview(vk.vkMapMemory(device, self.memory, 0, size, 0))

    def mapped(self) -> AbstractContextManager[memoryview]:
        return nullcontext(self._bytes)
