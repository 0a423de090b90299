"""Buffers in device-local memory, staging buffers that stay mapped, and buffers on others' memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import vulkan as vk

from d4r.device.contract import Buffer, Direction, Memory, Staging
from d4r.errors import DeviceError
from d4r_vulkan.native import Handle, Owner, check, function

_COPY = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_BOUND = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_HOST = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


class Allocator(NamedTuple):
    device: Handle
    memory_types: list[int]
    """Each type has these property flags."""
    families: list[int]
    """The queues of all these families may use any buffer."""


def memory_types(adapter: Handle) -> list[int]:
    """Return each type's flags. A small window on the card's memory is not offered, since frames fill it."""
    found = vk.vkGetPhysicalDeviceMemoryProperties(adapter)
    return [
        0 if each.propertyFlags & (_HOST | _LOCAL) == _HOST | _LOCAL and is_window else each.propertyFlags
        for each in (found.memoryTypes[at] for at in range(found.memoryTypeCount))
        for is_window in [found.memoryHeapCount > 2 and found.memoryHeaps[each.heapIndex].size <= 256 << 20]
    ]


class Allocation(Owner):
    """A buffer with memory of its own."""

    offset, is_external = 0, False

    def __init__(
        self,
        allocator: Allocator,
        size: int,
        usage: int,
        *wishes: int,
        external: int = 0,
        chain: Callable[[Handle], object] = lambda buffer: None,
        types: int = -1,
    ) -> None:
        """Take the first of the `types` that has all the properties of a wish, trying the wishes in order."""
        device, offered, families = allocator
        super().__init__(device)
        self.size = size
        with self.making(f"allocate {size / 1e6:.1f} MB"):
            sharing = (
                {"sharingMode": vk.VK_SHARING_MODE_CONCURRENT, "pQueueFamilyIndices": families}
                if families[1:]
                else {}
            )
            kinds = vk.VkExternalMemoryBufferCreateInfo(handleTypes=external) if external else None
            self.handle = self.create("Buffer", pNext=kinds, size=size, usage=usage, **sharing)
            needs = vk.vkGetBufferMemoryRequirements(device, self.handle)
            suitable = [
                index
                for wish in wishes
                for index, flags in enumerate(offered)
                if (needs.memoryTypeBits & types) >> index & 1 and flags & wish == wish
            ]
            if not suitable:
                raise DeviceError("the Vulkan device has no suitable type of memory")
            self.allocated_size, chained = needs.size, chain(self.handle)
            info = vk.VkMemoryAllocateInfo(
                pNext=chained, allocationSize=needs.size, memoryTypeIndex=suitable[0]
            )
            self.memory = self.own(vk.vkAllocateMemory(device, info, None), vk.vkFreeMemory)
            vk.vkBindBufferMemory(device, self.handle, self.memory, 0)


class VulkanBuffer(Allocation, Buffer):
    def __init__(self, allocator: Allocator, size: int) -> None:
        super().__init__(allocator, size, _COPY | _BOUND, _LOCAL)


class VulkanStaging(Allocation, Staging):
    def __init__(self, allocator: Allocator, size: int, direction: Direction) -> None:
        # The host reads uncached memory at a crawl. What it writes to the card's own has crossed the bus.
        wishes = (_HOST | _CACHED, _HOST) if direction == "download" else (_HOST | _LOCAL, _HOST)
        super().__init__(allocator, size, _COPY, *wishes)
        with self.making("map staging memory"):
            self._bytes = memoryview(vk.vkMapMemory(self.device, self.memory, 0, size, 0))

    def mapped(self) -> AbstractContextManager[memoryview]:
        return nullcontext(self._bytes)

    def first(self, size: int) -> Staging:
        return Part(self, 0, size)


class Part(Staging):
    """Some bytes of staging memory, or of a buffer on others' memory."""

    def __init__(self, whole: Allocation, offset: int, size: int) -> None:
        self.handle, self.offset, self.size, self.is_external = whole.handle, offset, size, whole.is_external

    def mapped(self) -> AbstractContextManager[memoryview]:
        raise TypeError("only the memory's owner can reach these bytes")

    def close(self) -> None:
        pass


class Importable(Allocation, Memory):
    def __init__(
        self,
        allocator: Allocator,
        size: int,
        kind: int,
        chain: Callable[[Handle], object],
        wish: int,
        types: int = -1,
    ) -> None:
        super().__init__(allocator, size, _COPY, wish, external=kind, chain=chain, types=types)

    def part(self, offset: int, size: int) -> Staging:
        return Part(self, offset, size)


def pinned(allocator: Allocator, address: int, size: int) -> Memory:
    kind, pointer = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT, vk.ffi.cast("void*", address)
    found, query = (
        vk.VkMemoryHostPointerPropertiesEXT(),
        function(allocator.device, "vkGetMemoryHostPointerPropertiesEXT"),
    )
    check(query(allocator.device, kind, pointer, vk.ffi.addressof(found)), "import the host's memory")
    imported = vk.VkImportMemoryHostPointerInfoEXT(handleType=kind, pHostPointer=pointer)
    return Importable(allocator, size, kind, lambda buffer: imported, _HOST, found.memoryTypeBits)
