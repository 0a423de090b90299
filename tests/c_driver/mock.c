#include "mock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A driver's functions have Vulkan's parameters, and this one needs few of them. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

Mock mock;

/* The linker leads the program's calls here. */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);

static bool fails(void) {
    return ++mock.made == mock.failing;
}

void *__wrap_malloc(size_t size) {
    return fails() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return fails() ? NULL : __real_calloc(count, size);
}

/* Each object is a block of the heap, so the sanitizers see one that is leaked, or used after its end. */
typedef struct {
    VkDeviceSize size;
    void *bytes;
} Object;

static VkResult make(void *handle, VkDeviceSize size) {
    Object *object = calloc(1, sizeof *object);
    memcpy(handle, &object, sizeof object);
    if (!object) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    object->size = size;
    mock.alive++;
    return VK_SUCCESS;
}

static void Destroy(VkDevice device, Object *object, const VkAllocationCallbacks *allocator) {
    if (!object) return;
    mock.alive--;
    free(object->bytes);
    free(object);
}

#define ENDS(name, Type)                                                                                     \
    static void name(VkDevice device, Type handle, const VkAllocationCallbacks *allocator) {                 \
        Destroy(device, (Object *)handle, allocator);                                                        \
    }
#define KIND(Name, size)                                                                                     \
    static VkResult Create##Name(VkDevice device, const Vk##Name##CreateInfo *info,                          \
                                 const VkAllocationCallbacks *allocator, Vk##Name *handle) {                 \
        return make(handle, size);                                                                           \
    }                                                                                                        \
    ENDS(Destroy##Name, Vk##Name)

/* This is a sum of all the bytes, so that the sanitizers see each of them read. */
static uint32_t sum(const void *bytes, size_t size) {
    uint32_t total = 0;
    for (size_t i = 0; i < size; i++) total += ((const unsigned char *)bytes)[i];
    return total;
}

KIND(Buffer, info->size)
KIND(ShaderModule, sum(info->pCode, info->codeSize))
KIND(DescriptorSetLayout, 0)
KIND(PipelineLayout, 0)
KIND(DescriptorPool, 0)
ENDS(DestroyPipeline, VkPipeline)
ENDS(FreeMemory, VkDeviceMemory)

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *info,
                                       const VkAllocationCallbacks *allocator, VkPipeline *handle) {
    return make(handle, ((Object *)info->stage.module)->size);
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                               const VkAllocationCallbacks *allocator, VkDeviceMemory *handle) {
    mock.allocated_bytes += info->allocationSize;
    return make(handle, info->allocationSize);
}

static VkResult MapMemory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset, VkDeviceSize size,
                          VkMemoryMapFlags flags, void **mapped) {
    Object *object = (Object *)memory;
    *mapped = object->bytes = object->size >> 26 ? NULL : malloc(object->size);
    return *mapped ? VK_SUCCESS : VK_ERROR_MEMORY_MAP_FAILED;
}

static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *needs) {
    *needs = (VkMemoryRequirements){((Object *)buffer)->size, 1, 1};
}

static VkResult BindBufferMemory(VkDevice device, VkBuffer buffer, VkDeviceMemory memory,
                                 VkDeviceSize offset) {
    return fails() ? VK_ERROR_OUT_OF_DEVICE_MEMORY : VK_SUCCESS;
}

static VkResult AllocateDescriptorSets(VkDevice device, const VkDescriptorSetAllocateInfo *info,
                                       VkDescriptorSet *sets) {
    return fails() ? VK_ERROR_OUT_OF_POOL_MEMORY : VK_SUCCESS;
}

static void UpdateDescriptorSets(VkDevice device, uint32_t count, const VkWriteDescriptorSet *writes,
                                 uint32_t copy_count, const VkCopyDescriptorSet *copies) {
    mock.updated++;
}

static void CmdUpdateBuffer(VkCommandBuffer commands, VkBuffer buffer, VkDeviceSize offset, VkDeviceSize size,
                            const void *bytes) {
    mock.recorded += 1 + (sum(bytes, size) & 1);
    if (!mock.prints) return;
    printf("update ");
    for (size_t i = 0; i < size; i++) printf("%02x", ((const unsigned char *)bytes)[i]);
    printf("\n");
}

static void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipeline pipeline) {
    if (mock.prints) printf("dispatch %u ", (unsigned)((Object *)pipeline)->size);
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    if (mock.prints) printf("%u %u %u\n", x, y, z);
}

#define COMMAND(name, ...)                                                                                   \
    static void name(VkCommandBuffer commands, __VA_ARGS__) {                                                \
        mock.recorded++;                                                                                     \
    }

COMMAND(CmdPipelineBarrier, VkPipelineStageFlags a, VkPipelineStageFlags b, VkDependencyFlags c, uint32_t d,
        const VkMemoryBarrier *e, uint32_t f, const VkBufferMemoryBarrier *g, uint32_t h,
        const VkImageMemoryBarrier *i)
COMMAND(CmdBindDescriptorSets, VkPipelineBindPoint a, VkPipelineLayout b, uint32_t c, uint32_t d,
        const VkDescriptorSet *e, uint32_t f, const uint32_t *g)
COMMAND(CmdFillBuffer, VkBuffer a, VkDeviceSize b, VkDeviceSize c, uint32_t d)
COMMAND(CmdCopyBuffer, VkBuffer a, VkBuffer b, uint32_t c, const VkBufferCopy *d)
COMMAND(CmdCopyImageToBuffer, VkImage a, VkImageLayout b, VkBuffer c, uint32_t d, const VkBufferImageCopy *e)
COMMAND(CmdCopyBufferToImage, VkBuffer a, VkImage b, VkImageLayout c, uint32_t d, const VkBufferImageCopy *e)

static void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *properties) {
    *properties = (VkPhysicalDeviceProperties){
        .apiVersion = VK_MAKE_API_VERSION(0, 1, mock.minor_version, 0),
        .vendorID = mock.vendor,
        .deviceType = (VkPhysicalDeviceType)mock.type,
        .deviceName = "the mock",
        .limits = {.maxComputeSharedMemorySize = mock.workgroup_memory,
                   .maxComputeWorkGroupInvocations = 1024,
                   .maxComputeWorkGroupSize = {1024, 1024, 64},
                   .maxPerStageDescriptorStorageBuffers = 32,
                   .maxStorageBufferRange = mock.buffer_range},
    };
}

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice device,
                                              VkPhysicalDeviceMemoryProperties *memory) {
    *memory =
        (VkPhysicalDeviceMemoryProperties){.memoryTypeCount = 1, .memoryTypes = {{.propertyFlags = ~0U}}};
}

#define IF_ASKED(NAME, Name)                                                                                 \
    for (VkPhysicalDevice##Name *asked = head->pNext;                                                        \
         asked && asked->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##NAME; asked = NULL)

static void GetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *head) {
    IF_ASKED (MAINTENANCE_3_PROPERTIES, Maintenance3Properties) asked->maxMemoryAllocationSize = UINT32_MAX;
    IF_ASKED (VULKAN_1_2_PROPERTIES, Vulkan12Properties)
        asked->shaderRoundingModeRTEFloat16 = mock.rounds_to_even;
    IF_ASKED (SHADER_SM_BUILTINS_PROPERTIES_NV, ShaderSMBuiltinsPropertiesNV)
        asked->shaderSMCount = mock.compute_units;
    IF_ASKED (SHADER_CORE_PROPERTIES_2_AMD, ShaderCoreProperties2AMD)
        asked->activeComputeUnitCount = mock.compute_units;
    IF_ASKED (VULKAN_1_3_PROPERTIES, Vulkan13Properties) {
        asked->minSubgroupSize = asked->maxSubgroupSize = mock.subgroup;
        asked->integerDotProduct4x8BitPackedMixedSignednessAccelerated = VK_TRUE;
        asked->requiredSubgroupSizeStages = VK_SHADER_STAGE_COMPUTE_BIT;
    }
}

static void GetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *head) {
    IF_ASKED (VULKAN_1_2_FEATURES, Vulkan12Features)
        asked->shaderFloat16 = asked->vulkanMemoryModel = mock.f16;
    IF_ASKED (VULKAN_1_3_FEATURES, Vulkan13Features)
        asked->subgroupSizeControl = asked->computeFullSubgroups = 1;
    IF_ASKED (COOPERATIVE_MATRIX_FEATURES_KHR, CooperativeMatrixFeaturesKHR) asked->cooperativeMatrix = 1;
    IF_ASKED (PIPELINE_ROBUSTNESS_FEATURES_EXT, PipelineRobustnessFeaturesEXT) asked->pipelineRobustness = 1;
}

static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice device, const char *layer,
                                                   uint32_t *count, VkExtensionProperties *found) {
    const char *units = mock.vendor == 0x1002 ? "VK_AMD_shader_core_properties2" : "VK_NV_shader_sm_builtins";
    const char *names[] = {"VK_EXT_pipeline_robustness", mock.tile ? "VK_KHR_cooperative_matrix" : "",
                           mock.float8 ? "VK_EXT_shader_float8" : "", mock.compute_units ? units : ""};
    *count = sizeof names / sizeof *names;
    for (uint32_t i = 0; found && i < *count; i++) strcpy(found[i].extensionName, names[i]);
    return VK_SUCCESS;
}

static VkResult GetPhysicalDeviceCooperativeMatrixPropertiesKHR(VkPhysicalDevice device, uint32_t *count,
                                                                VkCooperativeMatrixPropertiesKHR *shapes) {
    *count = 2;
    for (int i = 0; i < 2; i++) {
        shapes[i].MSize = shapes[i].NSize = shapes[i].KSize = mock.tile;
        shapes[i].AType = shapes[i].BType = VK_COMPONENT_TYPE_FLOAT16_KHR;
        shapes[i].CType = shapes[i].ResultType =
            i ? VK_COMPONENT_TYPE_FLOAT32_KHR : VK_COMPONENT_TYPE_FLOAT16_KHR;
        shapes[i].scope = VK_SCOPE_SUBGROUP_KHR;
    }
    return VK_SUCCESS;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *wanted) {
#define OFFER(name)                                                                                          \
    if (strcmp(wanted + 2, #name) == 0) return (PFN_vkVoidFunction)(PFN_vk##name){name};
    /* clang-format off */
    OFFER(GetDeviceProcAddr) OFFER(GetPhysicalDeviceProperties) OFFER(GetPhysicalDeviceProperties2)
    OFFER(GetPhysicalDeviceFeatures2) OFFER(GetPhysicalDeviceMemoryProperties)
    OFFER(EnumerateDeviceExtensionProperties) OFFER(GetPhysicalDeviceCooperativeMatrixPropertiesKHR)
    OFFER(CreateBuffer) OFFER(DestroyBuffer) OFFER(CreateShaderModule) OFFER(DestroyShaderModule)
    OFFER(CreateDescriptorSetLayout) OFFER(DestroyDescriptorSetLayout) OFFER(CreatePipelineLayout)
    OFFER(DestroyPipelineLayout) OFFER(CreateDescriptorPool) OFFER(DestroyDescriptorPool)
    OFFER(CreateComputePipelines) OFFER(DestroyPipeline) OFFER(AllocateMemory) OFFER(FreeMemory)
    OFFER(MapMemory) OFFER(GetBufferMemoryRequirements) OFFER(BindBufferMemory) OFFER(AllocateDescriptorSets)
    OFFER(UpdateDescriptorSets) OFFER(CmdUpdateBuffer) OFFER(CmdBindPipeline) OFFER(CmdDispatch)
    OFFER(CmdPipelineBarrier) OFFER(CmdBindDescriptorSets) OFFER(CmdFillBuffer) OFFER(CmdCopyBuffer)
    OFFER(CmdCopyImageToBuffer) OFFER(CmdCopyBufferToImage)
    return NULL;
    /* clang-format on */
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *wanted) {
    return GetDeviceProcAddr(MOCK_HANDLE, wanted);
}

d4r_config mock_config(void) {
    return (d4r_config){
        .get_instance_proc_addr = GetInstanceProcAddr,
        .instance = MOCK_HANDLE,
        .api_version = VK_API_VERSION_1_3,
        .physical_device = MOCK_HANDLE,
    };
}
