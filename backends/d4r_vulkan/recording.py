"""A command buffer that is recorded once and submitted for every frame."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import vulkan as vk

from d4r.device.contract import Command, Download, Launch, Recording, Upload
from d4r.errors import DeviceError
from d4r_vulkan.adapters import Adapter
from d4r_vulkan.memory import Part, VulkanBuffer, VulkanStaging
from d4r_vulkan.native import Handle, Owner, check, checked
from d4r_vulkan.program import VulkanProgram
from d4r_vulkan.queue import Point, Queue

_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_EXTERNAL = vk.VK_QUEUE_FAMILY_EXTERNAL & 0xFFFFFFFF
_WAIT_NANOSECONDS = 200_000_000
"""Waits are short and repeated, so that Ctrl-C gets through."""
_PIECE_BYTES = 512 << 10
"""A download that runs beside launches pauses after so many bytes. Without pauses it fills the bus, the
card waits for its next commands, and an H100 loses 0.4 ms for each 44 MB."""

# A pipeline stage, and the accesses made in it.
_SHADER = (
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_UNIFORM_READ_BIT | vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
)
_COPY = (vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT)
_EITHER = (_SHADER[0] | _COPY[0], _SHADER[1] | _COPY[1])
_HOST = (vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT)


def _program(launch: Launch) -> VulkanProgram:
    assert isinstance(launch.program, VulkanProgram)
    return launch.program


class VulkanRecording(Owner, Recording):
    def __init__(
        self, device: Handle, queue: Queue, adapter: Adapter, commands: Sequence[Command], timed: bool
    ) -> None:
        super().__init__(device)
        self.queue, self._adapter = queue, adapter
        self._is_running = False
        self.end: Point | None = None
        launches = [command for command in commands if isinstance(command, Launch)]
        self._timestamps = len(launches) + 1 if timed and launches else 0
        if self._timestamps and not adapter.timestamp_bits:
            raise DeviceError(f"{adapter.info.name} has no timestamps")
        with self.making("record commands"):
            pool = self.create("CommandPool", queueFamilyIndex=queue.family)
            info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
            self._buffer = vk.vkAllocateCommandBuffers(device, info)[0]
            self._buffers = vk.ffi.new("VkCommandBuffer[]", [self._buffer])
            self._fences = vk.ffi.new("VkFence[]", [self.create("Fence")])
            if launches:
                counts = Counter(type for launch in launches for type in _program(launch).descriptor_types)
                sizes = [vk.VkDescriptorPoolSize(type=type, descriptorCount=n) for type, n in counts.items()]
                self._descriptors = self.create("DescriptorPool", maxSets=len(launches), pPoolSizes=sizes)
            self._record(commands)

    def _record(self, commands: Sequence[Command]) -> None:
        vk.vkBeginCommandBuffer(self._buffer, vk.VkCommandBufferBeginInfo())
        if self._timestamps:
            self._queries = self.create(
                "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._timestamps
            )
            vk.vkCmdResetQueryPool(self._buffer, self._queries, 0, self._timestamps)
        earlier, launched = _EITHER if self.queue.family == self._adapter.queue_family else _COPY, 0
        for command in commands:
            now = _SHADER if isinstance(command, Launch) else _COPY
            self._barrier(earlier, now)
            earlier = now
            match command:
                case Upload(staging=VulkanStaging() | Part() as staging, buffer=VulkanBuffer() as buffer):
                    with self._taken_over(staging):
                        self._copy(staging.handle, buffer.handle, (staging.offset, 0, staging.size))
                case Download(buffer=VulkanBuffer() as buffer, staging=VulkanStaging() | Part() as staging):
                    with self._taken_over(staging):
                        self._download(buffer, staging)
                    self._barrier(_COPY, _HOST)
                case Launch():
                    if not launched:
                        self._timestamp(0)
                    self._launch(command)
                    launched += 1
                    self._timestamp(launched)
        vk.vkEndCommandBuffer(self._buffer)

    def _barrier(self, earlier: tuple[int, int], later: tuple[int, int]) -> None:
        barrier, none = vk.ffi.new("VkMemoryBarrier*", [vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER]), vk.ffi.NULL
        barrier.srcAccessMask, barrier.dstAccessMask = earlier[1], later[1]
        vk.lib.vkCmdPipelineBarrier(self._buffer, earlier[0], later[0], 0, 1, barrier, 0, none, 0, none)

    def _copy(self, source: Handle, destination: Handle, region: tuple[int, int, int]) -> None:
        """The region is the source's offset, the destination's, and the size."""
        vk.lib.vkCmdCopyBuffer(self._buffer, source, destination, 1, vk.ffi.new("VkBufferCopy*", region))

    def _download(self, buffer: VulkanBuffer, staging: VulkanStaging | Part) -> None:
        piece = staging.size if self.queue.family == self._adapter.queue_family else _PIECE_BYTES
        for start in range(0, staging.size, piece):
            if start:
                self._barrier(_COPY, _HOST)
                self._barrier(_COPY, _COPY)
            self._copy(
                buffer.handle,
                staging.handle,
                (start, staging.offset + start, min(piece, staging.size - start)),
            )

    @contextmanager
    def _taken_over(self, staging: VulkanStaging | Part) -> Iterator[None]:
        """Memory that CUDA uses too is taken over from it for a copy, and then given back."""

        def change_hands(giver: int, taker: int) -> None:
            if staging.is_external:
                barrier = vk.VkBufferMemoryBarrier(
                    srcAccessMask=_COPY[1],
                    dstAccessMask=_COPY[1],
                    srcQueueFamilyIndex=giver,
                    dstQueueFamilyIndex=taker,
                    buffer=staging.handle,
                    size=staging.size,
                )
                vk.vkCmdPipelineBarrier(self._buffer, _COPY[0], _COPY[0], 0, 0, None, 1, [barrier], 0, None)

        change_hands(_EXTERNAL, self.queue.family)
        yield
        change_hands(self.queue.family, _EXTERNAL)

    def _timestamp(self, query: int) -> None:
        if self._timestamps:
            vk.vkCmdWriteTimestamp(
                self._buffer, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, query
            )

    def _launch(self, launch: Launch) -> None:
        """The calls are bare, since a game may need a new recording for each frame's render size."""
        program, count, none = _program(launch), len(launch.bindings), vk.ffi.NULL
        layouts, sets = (
            vk.ffi.new("VkDescriptorSetLayout[]", [program.set_layout]),
            vk.ffi.new("VkDescriptorSet[1]"),
        )
        kind = vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO
        info = vk.ffi.new("VkDescriptorSetAllocateInfo*", [kind, none, self._descriptors, 1, layouts])
        check(vk.lib.vkAllocateDescriptorSets(self.device, info, sets), "record commands")
        ranges, writes = (
            vk.ffi.new(f"{each}[]", count) for each in ("VkDescriptorBufferInfo", "VkWriteDescriptorSet")
        )
        for at, (buffer, offset, size) in enumerate(launch.bindings):
            assert isinstance(buffer, VulkanBuffer)
            ranges[at], write = (buffer.handle, offset, size), writes[at]
            write.sType, write.dstSet, write.dstBinding = (
                vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                sets[0],
                at,
            )
            write.descriptorCount, write.descriptorType = 1, program.descriptor_types[at]
            write.pBufferInfo = ranges + at
        vk.lib.vkUpdateDescriptorSets(self.device, count, writes, 0, none)
        vk.lib.vkCmdBindPipeline(self._buffer, _COMPUTE, program.pipeline)
        vk.lib.vkCmdBindDescriptorSets(self._buffer, _COMPUTE, program.layout, 0, 1, sets, 0, none)
        vk.lib.vkCmdDispatch(self._buffer, *launch.grid)

    def submit(self, after: Point | None = None) -> None:
        check(vk.lib.vkResetFences(self.device, 1, self._fences), "submit work")
        self.end = self.queue.submit(self._buffers, self._fences[0], after)
        self._is_running = True

    def submit_after(self, earlier: Recording) -> None:
        assert isinstance(earlier, VulkanRecording)
        self.submit(None if earlier.queue is self.queue else earlier.end)

    def is_running(self) -> bool:
        return self._is_running and vk.lib.vkGetFenceStatus(self.device, self._fences[0]) == vk.VK_NOT_READY

    def wait(self) -> None:
        while self._is_running:
            status = vk.lib.vkWaitForFences(self.device, 1, self._fences, True, _WAIT_NANOSECONDS)
            if status != vk.VK_TIMEOUT:
                self._is_running = False
                check(status, "finish its work")

    def launch_seconds(self) -> list[float]:
        if not self._timestamps:
            return []
        ticks = vk.ffi.new("uint64_t[]", self._timestamps)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        with checked("read timestamps"):
            vk.vkGetQueryPoolResults(
                self.device, self._queries, 0, len(ticks), 8 * len(ticks), ticks, 8, flags
            )
        wrap = 1 << self._adapter.timestamp_bits
        return [(end - start) % wrap * self._adapter.tick_seconds for start, end in pairwise(ticks)]
