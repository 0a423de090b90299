"""What a driver tells of a pipeline that it has compiled."""

from typing import Any

import vulkan as vk

from d4r_vulkan.native import Handle, function

CAPTURE_STATISTICS, CAPTURE_LISTINGS = 0x40, 0x80  # The package lacks these VkPipelineCreateFlagBits values.


def _query(device: Handle, pipeline: Handle, item: str, structure: int, items: Any = None) -> Any:
    """Fill the driver's array of `item`, or a new one. A compute pipeline has one executable."""
    query = function(device, f"vkGetPipelineExecutable{item}sKHR")
    info = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline, executableIndex=0)
    count = vk.ffi.new("uint32_t*")
    query(device, vk.ffi.addressof(info), count, vk.ffi.NULL)
    items = items or vk.ffi.new(f"VkPipelineExecutable{item}KHR[]", [{"sType": structure}] * count[0])
    query(device, vk.ffi.addressof(info), count, items)
    return items


def statistics(device: Handle, pipeline: Handle) -> dict[str, int]:
    """Return its counts. Each driver has its own names for them."""
    items = _query(device, pipeline, "Statistic", vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR)
    counts = (
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR,
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR,
    )
    return {vk.ffi.string(each.name).decode(): each.value.i64 for each in items if each.format in counts}


def listings(device: Handle, pipeline: Handle) -> dict[str, str]:
    """Return its intermediate code and its assembly, by the driver's names."""
    structure = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
    items, texts = _query(device, pipeline, "InternalRepresentation", structure), {}
    for each in items:
        each.pData = texts[vk.ffi.string(each.name).decode()] = vk.ffi.new("char[]", each.dataSize + 1)
    _query(device, pipeline, "InternalRepresentation", structure, items)
    return {name: vk.ffi.string(text).decode(errors="replace") for name, text in texts.items()}


def spills(counts: dict[str, int]) -> int:
    """Measure what went to memory for want of registers. AMD's scalar registers spill into vector ones."""
    names = ((name.lower(), count) for name, count in counts.items())
    return sum(
        count for name, count in names if ("spill" in name or "scratch" in name) and "sgpr" not in name
    )
