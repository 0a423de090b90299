/* The Vulkan that an engine has already: a device, a queue, images and buffers. Any failure ends the program.
 */
#ifndef GPU_H
#define GPU_H

#include "d4r.h"

enum { GPU_MOST_OBJECTS = 512 };

typedef struct Gpu {
    /* Set this to take a queue that does not draw, if there is one. It cannot copy depth images. */
    bool only_computes;
    VkInstance instance;
    VkPhysicalDevice physical_device;
    VkDevice device;
    VkQueue queue;
    VkCommandPool pool;
    struct {
        VkBuffer buffer;
        VkImage image;
        VkImageView view;
        VkDeviceMemory memory;
    } objects[GPU_MOST_OBJECTS];
    int object_count;
} Gpu;

void require(bool condition, const char *problem);

/* The caller frees the bytes. */
void *read_file(const char *path, size_t *size);

/* Choose a device, a discrete one if there is any. The config lacks only the formats. */
d4r_config gpu_find(Gpu *gpu);
void gpu_open(Gpu *gpu, const d4r_needs *needs);
void gpu_close(Gpu *gpu);

/* With `mapped`, the buffer is in memory that the host can reach. */
VkBuffer gpu_make_buffer(Gpu *gpu, VkDeviceSize size, void **mapped);

/* Tell whether kernels can write images of this format. */
bool gpu_can_store(const Gpu *gpu, VkFormat format);

/* Give `place` an image that has room for `size` at its origin, level and layer. */
void gpu_make_image(Gpu *gpu, VkFormat format, VkExtent2D size, d4r_resource *place);

/* Give `place` a view of the image that was made last. */
void gpu_make_view(Gpu *gpu, VkFormat format, d4r_resource *place);

VkCommandBuffer gpu_begin(const Gpu *gpu);
void gpu_submit(const Gpu *gpu, VkCommandBuffer commands);
void gpu_wait(const Gpu *gpu);

/* Fill a new image, and leave it in the place's `layout`. */
void gpu_upload(VkCommandBuffer commands, VkBuffer from, const d4r_resource *to, VkExtent2D size,
                VkImageAspectFlags aspects);

/* Copy a colour image that is in its `final_layout`, for the host to read. */
void gpu_download(VkCommandBuffer commands, const d4r_resource *from, VkBuffer to, VkExtent2D size);

void gpu_barrier(VkCommandBuffer commands);

#endif
