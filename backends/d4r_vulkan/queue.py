"""A queue, with a timeline that counts its submissions so that other queues can wait for them."""

import vulkan as vk

from d4r_vulkan.native import Handle, Owner, check

Point = tuple[Handle, int]
"""A timeline semaphore reaches this value when some submission has ended."""


def timeline(owner: Owner, value: int = 0, export: object = None) -> Handle:
    kind = vk.VkSemaphoreTypeCreateInfo(
        pNext=export, semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE, initialValue=value
    )
    return owner.create("Semaphore", pNext=kind)


class Queue:
    """Its structures are made once and filled in place, since building them takes longer than a submit."""

    def __init__(self, device: Handle, family: int, index: int, semaphore: Handle | None) -> None:
        self.family, self.semaphore, self.count = family, semaphore, 0
        self.awaited: list[Point] = []
        """The next submission waits for these, and so all later ones do."""
        self._handle, new = vk.vkGetDeviceQueue(device, family, index), vk.ffi.new
        self._waits, self._wait_values = new("VkSemaphore[2]"), new("uint64_t[2]")
        self._stages = new("VkPipelineStageFlags[]", [vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT] * 2)
        self._signals, self._signal_values = new("VkSemaphore[1]"), new("uint64_t[1]")
        self._values = new(
            "VkTimelineSemaphoreSubmitInfo*", [vk.VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO]
        )
        self._values.pWaitSemaphoreValues, self._values.pSignalSemaphoreValues = (
            self._wait_values,
            self._signal_values,
        )
        info = self._info = new("VkSubmitInfo*", [vk.VK_STRUCTURE_TYPE_SUBMIT_INFO])
        info.pWaitSemaphores, info.pWaitDstStageMask, info.pSignalSemaphores = (
            self._waits,
            self._stages,
            self._signals,
        )
        info.commandBufferCount = 1

    def submit(self, commands: Handle, fence: Handle, after: Point | None) -> Point:
        info, awaited, self.awaited = self._info, [*self.awaited, after] if after else self.awaited, []
        info.pCommandBuffers = commands
        if self.semaphore:
            for at, (semaphore, value) in enumerate(awaited):
                self._waits[at], self._wait_values[at] = semaphore, value
            self.count += 1
            self._signals[0], self._signal_values[0] = self.semaphore, self.count
            info.pNext, info.waitSemaphoreCount = self._values, len(awaited)
            self._values.waitSemaphoreValueCount = len(awaited)
            info.signalSemaphoreCount = self._values.signalSemaphoreValueCount = 1
        check(vk.lib.vkQueueSubmit(self._handle, 1, info, fence), "submit work")
        return self.semaphore, self.count
