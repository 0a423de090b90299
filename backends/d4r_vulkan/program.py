"""Compute pipelines, with the driver's compiled form kept on disk."""

import vulkan as vk

from d4r.device.cache import CacheEntry
from d4r.device.contract import Program
from d4r.errors import CompileError
from d4r.executable import Shader
from d4r_vulkan.adapters import Adapter
from d4r_vulkan.native import Handle, Owner
from d4r_vulkan.statistics import CAPTURE_STATISTICS

_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_REQUIRE_FULL_SUBGROUPS = 0x2  # The package lacks this VkPipelineShaderStageCreateFlagBits value.
_STORAGE, _UNIFORM = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
_UNCHECKED = vk.VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DISABLED_EXT
_NO_BOUNDS_CHECKS = vk.VkPipelineRobustnessCreateInfoEXT(storageBuffers=_UNCHECKED, uniformBuffers=_UNCHECKED)


class VulkanProgram(Owner, Program):
    def __init__(self, device: Handle, adapter: Adapter, kernel: Shader, code: bytes, flags: int = 0) -> None:
        super().__init__(device)
        self.descriptor_types = [_UNIFORM if each.uniform else _STORAGE for each in kernel.buffers]
        with self.making(f"compile {kernel.name}", CompileError), Owner(device) as scaffold:
            bindings = [
                vk.VkDescriptorSetLayoutBinding(
                    binding=binding, descriptorType=type, descriptorCount=1, stageFlags=_COMPUTE
                )
                for binding, type in enumerate(self.descriptor_types)
            ]
            self.set_layout = self.create("DescriptorSetLayout", pBindings=bindings)
            self.layout = self.create("PipelineLayout", pSetLayouts=[self.set_layout])
            module = scaffold.create("ShaderModule", codeSize=len(code), pCode=code)

            subgroups = {}
            if kernel.matrix:
                size = kernel.matrix.subgroup_size
                subgroups = {
                    "pNext": vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
                        requiredSubgroupSize=size
                    ),
                    "flags": _REQUIRE_FULL_SUBGROUPS,
                }
            # A struct nested by value does not keep its strings alive, so `stage` must outlive the call.
            stage = vk.VkPipelineShaderStageCreateInfo(
                stage=_COMPUTE, module=module, pName="main", **subgroups
            )
            checks = _NO_BOUNDS_CHECKS if adapter.can_skip_bounds_checks else None
            # With the same flags each time, the pipeline that was asked for spills is found in the cache.
            flags |= CAPTURE_STATISTICS * adapter.is_asked_for_spills
            info = vk.VkComputePipelineCreateInfo(pNext=checks, flags=flags, stage=stage, layout=self.layout)

            entry = CacheEntry("vulkan", adapter.cache_id, code)
            compiled = entry.read()
            first = (
                {"initialDataSize": len(compiled), "pInitialData": vk.ffi.from_buffer(compiled)}
                if compiled
                else {}
            )
            cache = scaffold.create("PipelineCache", **first)
            pipelines = vk.vkCreateComputePipelines(device, cache, 1, [info], None)
            self.pipeline = self.own(pipelines[0], vk.vkDestroyPipeline)
            if compiled is None:
                entry.write(_cache_data(device, cache))


def _cache_data(device: Handle, cache: Handle) -> bytes:
    """Return nothing if the driver gives none. The package has no wrapper for this call."""
    size = vk.ffi.new("size_t*")
    if vk.lib.vkGetPipelineCacheData(device, cache, size, vk.ffi.NULL) != vk.VK_SUCCESS:
        return b""
    data = vk.ffi.new("char[]", size[0])
    if vk.lib.vkGetPipelineCacheData(device, cache, size, data) != vk.VK_SUCCESS:
        return b""
    return bytes(vk.ffi.buffer(data, size[0]))
