#include "gpu.h"

#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) require((call) >= VK_SUCCESS, #call " failed")

enum { MOST_LISTED = 16 };

void require(bool condition, const char *problem) {
    if (condition) return;
    (void)fflush(stdout);
    (void)fprintf(stderr, "error: %s\n", problem);
    _Exit(1);
}

void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    const long length = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    char *bytes = length >= 0 && length < INT32_MAX && fseek(file, 0, SEEK_SET) == 0
                      ? calloc((size_t)length + 1, 1)
                      : NULL;
    *size = (size_t)length;
    if (!bytes || fread(bytes, 1, *size, file) != *size) {
        perror(path);
        _Exit(1);
    }
    (void)fclose(file);
    return bytes;
}

d4r_config gpu_find(Gpu *gpu) {
    const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                           .apiVersion = VK_API_VERSION_1_3};
    const VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                       .pApplicationInfo = &application};
    require(vkCreateInstance(&info, NULL, &gpu->instance) == VK_SUCCESS, "no Vulkan driver works");
    VkPhysicalDevice found[MOST_LISTED];
    uint32_t count = MOST_LISTED;
    require(vkEnumeratePhysicalDevices(gpu->instance, &count, found) >= VK_SUCCESS && count,
            "there is no Vulkan device");
    int best = -1;
    for (uint32_t i = 0; i < count; i++) {
        VkPhysicalDeviceProperties device;
        vkGetPhysicalDeviceProperties(found[i], &device);
        const int rank = (device.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU) +
                         (device.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU);
        if (rank <= best) continue;
        best = rank;
        gpu->physical_device = found[i];
    }
    return (d4r_config){
        .get_instance_proc_addr = vkGetInstanceProcAddr,
        .instance = gpu->instance,
        .api_version = application.apiVersion,
        .physical_device = gpu->physical_device,
    };
}

void gpu_open(Gpu *gpu, const d4r_needs *needs) {
    VkQueueFamilyProperties families[MOST_LISTED];
    uint32_t count = MOST_LISTED, family = 0;
    vkGetPhysicalDeviceQueueFamilyProperties(gpu->physical_device, &count, families);
    while (family < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) family++;
    for (uint32_t i = family; i < count && gpu->only_computes; i++)
        if ((families[i].queueFlags & (VK_QUEUE_COMPUTE_BIT | VK_QUEUE_GRAPHICS_BIT)) == VK_QUEUE_COMPUTE_BIT)
            family = i;
    require(family < count, "the device cannot compute");
    const float priority = 1;
    const VkDeviceQueueCreateInfo queue = {
        VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, NULL, 0, family, 1, &priority};
    const VkDeviceCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .pNext = needs->feature_chain,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &queue,
        .enabledExtensionCount = needs->extension_count,
        .ppEnabledExtensionNames = needs->extensions,
    };
    CHECK(vkCreateDevice(gpu->physical_device, &info, NULL, &gpu->device));
    vkGetDeviceQueue(gpu->device, family, 0, &gpu->queue);
    const VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL, 0, family};
    CHECK(vkCreateCommandPool(gpu->device, &pool, NULL, &gpu->pool));
}

void gpu_close(Gpu *gpu) {
    for (int i = 0; i < gpu->object_count; i++) {
        vkDestroyBuffer(gpu->device, gpu->objects[i].buffer, NULL);
        vkDestroyImageView(gpu->device, gpu->objects[i].view, NULL);
        vkDestroyImage(gpu->device, gpu->objects[i].image, NULL);
        vkFreeMemory(gpu->device, gpu->objects[i].memory, NULL);
    }
    if (gpu->pool) vkDestroyCommandPool(gpu->device, gpu->pool, NULL);
    vkDestroyDevice(gpu->device, NULL);
    vkDestroyInstance(gpu->instance, NULL);
    *gpu = (Gpu){0};
}

/* Allocate an object's memory, and keep both until the end. */
static VkDeviceMemory adopt(Gpu *gpu, VkBuffer buffer, VkImage image, VkMemoryRequirements needs,
                            VkMemoryPropertyFlags kind) {
    VkPhysicalDeviceMemoryProperties offered;
    vkGetPhysicalDeviceMemoryProperties(gpu->physical_device, &offered);
    uint32_t type = 0;
    while (type < offered.memoryTypeCount &&
           !(needs.memoryTypeBits >> type & 1 && (offered.memoryTypes[type].propertyFlags & kind) == kind))
        type++;
    require(type < offered.memoryTypeCount && gpu->object_count < GPU_MOST_OBJECTS,
            "there is no suitable memory");
    const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, NULL, needs.size, type};
    gpu->objects[gpu->object_count].buffer = buffer;
    gpu->objects[gpu->object_count].image = image;
    CHECK(vkAllocateMemory(gpu->device, &info, NULL, &gpu->objects[gpu->object_count].memory));
    return gpu->objects[gpu->object_count++].memory;
}

VkBuffer gpu_make_buffer(Gpu *gpu, VkDeviceSize size, void **mapped) {
    const VkBufferCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = size,
        .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT,
    };
    VkBuffer buffer = VK_NULL_HANDLE;
    VkMemoryRequirements needs;
    CHECK(vkCreateBuffer(gpu->device, &info, NULL, &buffer));
    vkGetBufferMemoryRequirements(gpu->device, buffer, &needs);
    const VkMemoryPropertyFlags shared =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkDeviceMemory memory =
        adopt(gpu, buffer, VK_NULL_HANDLE, needs, mapped ? shared : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    CHECK(vkBindBufferMemory(gpu->device, buffer, memory, 0));
    if (mapped) CHECK(vkMapMemory(gpu->device, memory, 0, VK_WHOLE_SIZE, 0, mapped));
    return buffer;
}

bool gpu_can_store(const Gpu *gpu, VkFormat format) {
    VkFormatProperties offered;
    vkGetPhysicalDeviceFormatProperties(gpu->physical_device, format, &offered);
    return offered.optimalTilingFeatures & VK_FORMAT_FEATURE_STORAGE_IMAGE_BIT;
}

void gpu_make_image(Gpu *gpu, VkFormat format, VkExtent2D size, d4r_resource *place) {
    const VkImageCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
        .imageType = VK_IMAGE_TYPE_2D,
        .format = format,
        .extent = {(size.width + (uint32_t)place->origin.x) << place->mip_level,
                   (size.height + (uint32_t)place->origin.y) << place->mip_level, 1},
        .mipLevels = place->mip_level + 1,
        .arrayLayers = place->layer + 1,
        .samples = VK_SAMPLE_COUNT_1_BIT,
        .usage = VK_IMAGE_USAGE_TRANSFER_SRC_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT |
                 VK_IMAGE_USAGE_SAMPLED_BIT | (gpu_can_store(gpu, format) ? VK_IMAGE_USAGE_STORAGE_BIT : 0U),
    };
    VkMemoryRequirements needs;
    CHECK(vkCreateImage(gpu->device, &info, NULL, &place->image));
    vkGetImageMemoryRequirements(gpu->device, place->image, &needs);
    VkDeviceMemory memory =
        adopt(gpu, VK_NULL_HANDLE, place->image, needs, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    CHECK(vkBindImageMemory(gpu->device, place->image, memory, 0));
}

void gpu_make_view(Gpu *gpu, VkFormat format, d4r_resource *place) {
    const bool is_depth = format >= VK_FORMAT_D16_UNORM && format <= VK_FORMAT_D32_SFLOAT_S8_UINT;
    const VkImageViewCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO,
        .image = place->image,
        .viewType = VK_IMAGE_VIEW_TYPE_2D,
        .format = format,
        .subresourceRange = {is_depth ? VK_IMAGE_ASPECT_DEPTH_BIT : VK_IMAGE_ASPECT_COLOR_BIT,
                             place->mip_level, 1, place->layer, 1},
    };
    CHECK(vkCreateImageView(gpu->device, &info, NULL, &place->view));
    gpu->objects[gpu->object_count - 1].view = place->view;
}

VkCommandBuffer gpu_begin(const Gpu *gpu) {
    const VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, gpu->pool,
                                              VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    const VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VkCommandBuffer commands = VK_NULL_HANDLE;
    CHECK(vkAllocateCommandBuffers(gpu->device, &info, &commands));
    CHECK(vkBeginCommandBuffer(commands, &begin));
    return commands;
}

void gpu_submit(const Gpu *gpu, VkCommandBuffer commands) {
    const VkSubmitInfo info = {
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
    CHECK(vkEndCommandBuffer(commands));
    CHECK(vkQueueSubmit(gpu->queue, 1, &info, VK_NULL_HANDLE));
}

void gpu_wait(const Gpu *gpu) {
    CHECK(vkQueueWaitIdle(gpu->queue));
}

void gpu_barrier(VkCommandBuffer commands) {
    const VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_TRANSFER_WRITE_BIT,
                                     VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT |
                                         VK_ACCESS_HOST_READ_BIT};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT,
                         VK_PIPELINE_STAGE_TRANSFER_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier, 0, NULL,
                         0, NULL);
}

static VkBufferImageCopy region_of(const d4r_resource *place, VkExtent2D size, VkImageAspectFlags aspect) {
    return (VkBufferImageCopy){
        .imageSubresource = {aspect, place->mip_level, place->layer, 1},
        .imageOffset = {place->origin.x, place->origin.y, 0},
        .imageExtent = {size.width, size.height, 1},
    };
}

void gpu_upload(VkCommandBuffer commands, VkBuffer from, const d4r_resource *to, VkExtent2D size,
                VkImageAspectFlags aspects) {
    VkImageMemoryBarrier change = {
        .sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
        .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
        .dstAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
        .newLayout = VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL,
        .image = to->image,
        .subresourceRange = {aspects, to->mip_level, 1, to->layer, 1},
    };
    const VkPipelineStageFlags copies = VK_PIPELINE_STAGE_TRANSFER_BIT;
    const VkBufferImageCopy region = region_of(to, size, aspects & ~(uint32_t)VK_IMAGE_ASPECT_STENCIL_BIT);
    vkCmdPipelineBarrier(commands, copies, copies, 0, 0, NULL, 0, NULL, 1, &change);
    vkCmdCopyBufferToImage(commands, from, to->image, change.newLayout, 1, &region);
    change.oldLayout = change.newLayout;
    change.newLayout = to->layout;
    vkCmdPipelineBarrier(commands, copies, copies, 0, 0, NULL, 0, NULL, 1, &change);
}

void gpu_download(VkCommandBuffer commands, const d4r_resource *from, VkBuffer to, VkExtent2D size) {
    const VkBufferImageCopy region = region_of(from, size, VK_IMAGE_ASPECT_COLOR_BIT);
    vkCmdCopyImageToBuffer(commands, from->image, from->final_layout, to, 1, &region);
    gpu_barrier(commands);
}
