"""The machine's physical devices, and what each can do."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import vulkan as vk

from d4r.device.contract import DeviceInfo, DeviceKind, UnavailableError
from d4r.device.selection import DRIVER_ADVICE
from d4r_shaders import MatrixUnits, Target
from d4r_vulkan.native import Handle

_VULKAN_1_1, _VULKAN_1_2, _VULKAN_1_3 = (vk.VK_MAKE_VERSION(1, minor, 0) for minor in (1, 2, 3))
_KINDS: dict[int, DeviceKind] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_AMD, _INTEL, _NVIDIA = 0x1002, 0x8086, 0x10DE
_PASSING_THREADS = 512
"""A workgroup whose tiles pass through its memory has at most so many threads."""
ROBUSTNESS, HOST_MEMORY = "VK_EXT_pipeline_robustness", "VK_EXT_external_memory_host"
PORTABILITY = "VK_KHR_portability_subset"
BUDGET, STATISTICS = "VK_EXT_memory_budget", "VK_KHR_pipeline_executable_properties"
EXPORTS = frozenset({"VK_KHR_external_memory_fd", "VK_KHR_external_semaphore_fd"})


@dataclass(frozen=True)
class Adapter:
    handle: Handle
    info: DeviceInfo
    extensions: frozenset[str]
    queue_family: int
    copy_queues: tuple[tuple[int, int], ...]
    """Uploads and downloads each have a family and an index, if there are queues that only copy."""
    pin_alignment: int | None
    """The host's memory can be imported in multiples of so many bytes."""
    cuda_uuid: bytes | None
    """CUDA knows the card by this, if memory and timelines can be shared with it."""
    tick_seconds: float
    timestamp_bits: int
    can_skip_bounds_checks: bool
    """NVIDIA's driver checks each access unless told not to, though robust access is never asked for."""
    is_asked_for_spills: bool
    """NVIDIA's driver is not: the schedules were timed on it, and asking would delay its first frame."""
    cache_id: bytes
    """This changes whenever the driver's compiled pipelines stop being valid."""


@cache
def _instance() -> Handle:
    """The whole process has one."""
    portability = "VK_KHR_portability_enumeration"  # MoltenVK stays hidden without it.
    offered = {each.extensionName for each in vk.vkEnumerateInstanceExtensionProperties(None)}
    application = vk.VkApplicationInfo(pApplicationName="d4r", apiVersion=_VULKAN_1_3)
    info = vk.VkInstanceCreateInfo(
        pApplicationInfo=application,
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability in offered else 0,
        ppEnabledExtensionNames=list(offered & {portability}),
    )
    return vk.vkCreateInstance(info, None)


@cache
def adapters() -> list[Adapter]:
    found: list[Adapter] = []
    try:
        for handle in vk.vkEnumeratePhysicalDevices(_instance()):
            if adapter := _describe(handle, len(found)):
                found.append(adapter)
    except vk.VkError as error:
        raise UnavailableError(f"no Vulkan driver works ({type(error).__name__}); {DRIVER_ADVICE}") from error
    if not found:
        raise UnavailableError(f"no device offers Vulkan 1.1; {DRIVER_ADVICE}")
    return found


def _properties(handle: Handle, wanted: Any) -> Any:
    vk.vkGetPhysicalDeviceProperties2(handle, vk.VkPhysicalDeviceProperties2(pNext=wanted))
    return wanted


def _features(handle: Handle, wanted: Any) -> Any:
    vk.vkGetPhysicalDeviceFeatures2(handle, vk.VkPhysicalDeviceFeatures2(pNext=wanted))
    return wanted


def free_memory(adapter: Adapter) -> int | None:
    """Return what is left of this process's budget in the device's largest heap."""
    if BUDGET not in adapter.extensions:
        return None
    budgets = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    found = vk.VkPhysicalDeviceMemoryProperties2(pNext=budgets)
    vk.vkGetPhysicalDeviceMemoryProperties2(adapter.handle, found)
    heaps = found.memoryProperties.memoryHeaps
    heap = max(
        range(len(heaps)),
        key=lambda at: heaps[at].size * (heaps[at].flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
    )
    return int(max(budgets.heapBudget[heap] - budgets.heapUsage[heap], 0))


def _describe(handle: Handle, index: int) -> Adapter | None:
    properties = vk.vkGetPhysicalDeviceProperties(handle)
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)
    # A queue that does not draw is disturbed less by copies, and disturbs the desktop less.
    family = min(
        (at for at, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT),
        key=lambda at: (
            not families[at].timestampValidBits,
            families[at].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT,
        ),
        default=None,
    )
    if properties.apiVersion < _VULKAN_1_1 or family is None:
        return None
    extensions = frozenset(
        each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(handle, None)
    )
    kind, limits = _KINDS.get(properties.deviceType, "integrated"), properties.limits
    allocation = _properties(handle, vk.VkPhysicalDeviceMaintenance3Properties()).maxMemoryAllocationSize
    floats = vk.VkPhysicalDeviceVulkan12Properties()
    if properties.apiVersion >= _VULKAN_1_2:
        _properties(handle, floats)
    # MoltenVK keeps f16 maths from being fused by turning its optimiser off. Apple's f32 is as fast.
    has_f16 = bool(
        PORTABILITY not in extensions
        and properties.apiVersion >= _VULKAN_1_3
        and _features(handle, vk.VkPhysicalDeviceVulkan12Features()).shaderFloat16
        and floats.shaderRoundingModeRTEFloat16
    )
    has_matrices = has_f16 and "VK_KHR_cooperative_matrix" in extensions
    matrix = _matrix_units(handle, properties, extensions) if has_matrices else None
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    if matrix and not matrix.has_narrow_sums:
        threads = min(threads, _PASSING_THREADS)
    target = Target(
        workgroup_memory=limits.maxComputeSharedMemorySize - (matrix.passage_bytes(threads) if matrix else 0),
        workgroup_size=threads,
        binding_size=min(limits.maxStorageBufferRange, allocation),
        bindings=max(8, min(limits.maxPerStageDescriptorStorageBuffers, 16)),
        grid_size=min(limits.maxComputeWorkGroupCount),
        has_f16=has_f16,
        # NVIDIA's compiler keeps them unasked, and MoltenVK would turn its fast maths off.
        asks_for_infinities=bool(
            floats.shaderSignedZeroInfNanPreserveFloat32
            and (floats.shaderSignedZeroInfNanPreserveFloat16 or not has_f16)
            and properties.vendorID != _NVIDIA
            and PORTABILITY not in extensions
        ),
        ties_rounding_modes=bool(
            floats.roundingModeIndependence == vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
            and floats.shaderRoundingModeRTEFloat32
        ),
        matrix=matrix,
        compute_units=_compute_units(handle, extensions),
        software=kind == "software",
    )
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    heaps = [memory.memoryHeaps[at] for at in range(memory.memoryHeapCount)]
    info = DeviceInfo(
        index=index,
        name=properties.deviceName,
        kind=kind,
        driver=_driver(handle, extensions),
        target=target,
        memory=max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
    )
    has_timelines = properties.apiVersion >= _VULKAN_1_2
    working = vk.VK_QUEUE_GRAPHICS_BIT | vk.VK_QUEUE_COMPUTE_BIT
    copying = [
        ((at, 0), (at, min(1, each.queueCount - 1)))
        for at, each in enumerate(families)
        if has_timelines
        and each.queueFlags & (working | vk.VK_QUEUE_TRANSFER_BIT) == vk.VK_QUEUE_TRANSFER_BIT
    ]
    pin_alignment = cuda_uuid = None
    if HOST_MEMORY in extensions:
        host = _properties(handle, vk.VkPhysicalDeviceExternalMemoryHostPropertiesEXT())
        pin_alignment = host.minImportedHostPointerAlignment
    if has_timelines and properties.vendorID == _NVIDIA and extensions >= EXPORTS:
        identity = _properties(handle, vk.VkPhysicalDeviceIDProperties())
        cuda_uuid = bytes(identity.deviceUUID)
    return Adapter(
        handle,
        info,
        extensions,
        queue_family=family,
        copy_queues=copying[0] if copying else (),
        pin_alignment=pin_alignment,
        cuda_uuid=cuda_uuid,
        tick_seconds=limits.timestampPeriod * 1e-9,
        timestamp_bits=families[family].timestampValidBits,
        can_skip_bounds_checks=ROBUSTNESS in extensions
        and bool(_features(handle, vk.VkPhysicalDevicePipelineRobustnessFeaturesEXT()).pipelineRobustness),
        is_asked_for_spills=STATISTICS in extensions
        and kind != "software"
        and properties.vendorID != _NVIDIA,
        cache_id=bytes(properties.pipelineCacheUUID),
    )


def _driver(handle: Handle, extensions: frozenset[str]) -> str:
    if "VK_KHR_driver_properties" not in extensions:
        return "unknown"
    driver = _properties(handle, vk.VkPhysicalDeviceDriverProperties())
    return b" ".join(map(vk.ffi.string, (driver.driverName, driver.driverInfo))).decode(errors="replace")


def _compute_units(handle: Handle, extensions: frozenset[str]) -> int | None:
    if "VK_NV_shader_sm_builtins" in extensions:
        return int(_properties(handle, vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()).shaderSMCount)
    if "VK_AMD_shader_core_properties2" in extensions:
        return int(_properties(handle, vk.VkPhysicalDeviceShaderCoreProperties2AMD()).activeComputeUnitCount)
    return None


def _matrix_shapes(handle: Handle) -> list[tuple[bool, int, int, int]]:
    """List the subgroup matrices that multiply f16 into f32: whether sums can be f16 too, m, n and k."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    # The package's wrapper leaves sType unset, so the function is called bare.
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(_instance(), name.encode()))
    count = vk.ffi.new("uint32_t*")
    if query(handle, count, vk.ffi.NULL) != vk.VK_SUCCESS:
        return []
    blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    listed = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    if query(handle, count, listed) != vk.VK_SUCCESS:
        return []
    f16, f32 = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    with_f16_sums, with_f32_sums = (
        {
            (each.MSize, each.NSize, each.KSize)
            for each in listed
            if (each.AType, each.BType, each.CType, each.ResultType) == (f16, f16, sums, sums)
            and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
        }
        for sums in (f16, f32)
    )
    return [(shape in with_f16_sums, *shape) for shape in with_f32_sums if set(shape) <= {8, 16, 32}]


def _matrix_units(handle: Handle, properties: Any, extensions: frozenset[str]) -> MatrixUnits | None:
    recent = _features(handle, vk.VkPhysicalDeviceVulkan13Features())
    usable = (
        _features(handle, vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()).cooperativeMatrix
        and _features(handle, vk.VkPhysicalDeviceVulkan12Features()).vulkanMemoryModel
        and recent.subgroupSizeControl
        and recent.computeFullSubgroups
    )
    sizes = _properties(handle, vk.VkPhysicalDeviceVulkan13Properties())
    shapes = _matrix_shapes(handle) if usable else []
    if not shapes or not sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return None
    vendor, (has_narrow_sums, m, n, k) = properties.vendorID, max(shapes)
    # AMD's own drivers emulate matrices on cards before RDNA3, which came with this dot product too.
    if vendor == _AMD and not sizes.integerDotProduct4x8BitPackedMixedSignednessAccelerated:
        return None
    # Intel's threads have 128 registers as wide as their narrowest subgroup. A wider one has fewer a lane.
    lanes = (
        sizes.minSubgroupSize
        if vendor == _INTEL
        else max(min(32, sizes.maxSubgroupSize), sizes.minSubgroupSize)
    )
    # Vulkan does not tell what a tile costs. RDNA3 keeps each operand twice, once in each half of a
    # wave; RDNA4 does not, and is told apart by its FP8 extension. That guess may cost speed, and no more.
    copies = 2 if vendor == _AMD and "VK_EXT_shader_float8" not in extensions else 1
    return MatrixUnits(
        m=m,
        n=n,
        k=k,
        subgroup_size=lanes,
        operand_registers=copies * n * k // (2 * lanes),
        registers=128 if vendor == _INTEL else 255,
        has_narrow_sums=has_narrow_sums,
        has_half_tiles=(has_narrow_sums, m, n // 2, k) in shapes,
        has_known_lanes=vendor == _NVIDIA or properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
    )
