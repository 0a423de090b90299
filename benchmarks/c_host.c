/* Times the C host for c_host.py:
 *
 *     c_host MODEL PLACE FRAMES JITTER_X JITTER_Y COLOR MOTION DEPTH OTHER OUTPUT OUTPUT_BYTES
 *
 * The place is own, views or images; or computing, which is own on a queue that does not draw.
 * The ports are given as VkFormats, and the inputs' texels are in files named 0, 1 and so on. The first
 * frame's result goes into the file "result". It prints the target, and then each frame's milliseconds on the
 * GPU and in d4r_record. */
#define _POSIX_C_SOURCE 199309L

#include "d4r.h"
#include "gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const double WARM_UP_MILLISECONDS = 300;
static Gpu gpu;
static d4r_error error;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static void fill(VkCommandBuffer commands, int port, VkFormat format, VkExtent2D size, d4r_resource *to) {
    size_t length = 0;
    void *texels = read_file((char[]){(char)('0' + port), 0}, &length), *mapped = NULL;
    VkBuffer staging = gpu_make_buffer(&gpu, length, &mapped);
    memcpy(mapped, texels, length);
    free(texels);
    if (to->image)
        gpu_upload(commands, staging, to, size,
                   format == VK_FORMAT_D32_SFLOAT ? VK_IMAGE_ASPECT_DEPTH_BIT : VK_IMAGE_ASPECT_COLOR_BIT);
    else
        vkCmdCopyBuffer(commands, staging, to->buffer, 1, &(VkBufferCopy){0, to->offset, length});
}

static void save_first(d4r_context *context, const d4r_frame *frame, VkExtent2D size, size_t length) {
    const d4r_resource *from = &frame->ports[D4R_OUTPUT];
    void *mapped = NULL;
    VkBuffer staging = gpu_make_buffer(&gpu, length, &mapped);
    VkCommandBuffer commands = gpu_begin(&gpu);
    require(!d4r_record(context, commands, frame, &error), error.message);
    if (from->image)
        gpu_download(commands, from, staging, size);
    else
        vkCmdCopyBuffer(commands, from->buffer, staging, 1, &(VkBufferCopy){from->offset, 0, length});
    gpu_barrier(commands);
    gpu_submit(&gpu, commands);
    gpu_wait(&gpu);
    FILE *file = fopen("result", "wb");
    require(file && fwrite(mapped, length, 1, file) == 1 && fclose(file) == 0,
            "the result cannot be written");
}

/* One command buffer is reset and recorded anew for each frame, as a game's is. */
static void time_frames(d4r_context *context, const d4r_frame *frame, long count) {
    VkPhysicalDeviceProperties device;
    vkGetPhysicalDeviceProperties(gpu.physical_device, &device);
    const VkQueryPoolCreateInfo info = {
        VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, NULL, 0, VK_QUERY_TYPE_TIMESTAMP, 2, 0};
    VkQueryPool queries;
    require(!vkCreateQueryPool(gpu.device, &info, NULL, &queries), "the device has no timestamps");
    VkCommandBuffer commands = gpu_begin(&gpu);
    for (const double warm = now() + WARM_UP_MILLISECONDS; count;) {
        vkCmdResetQueryPool(commands, queries, 0, 2);
        vkCmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, queries, 0);
        const double start = now();
        require(!d4r_record(context, commands, frame, &error), error.message);
        const double recording = now() - start;
        vkCmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, queries, 1);
        gpu_submit(&gpu, commands);
        gpu_wait(&gpu);
        uint64_t ticks[2];
        require(
            !vkGetQueryPoolResults(gpu.device, queries, 0, 2, sizeof ticks, ticks, 8, VK_QUERY_RESULT_64_BIT),
            "no time was taken");
        if (start > warm) {
            printf("%f %f\n", (double)(ticks[1] - ticks[0]) * (double)device.limits.timestampPeriod / 1e6,
                   recording);
            count--;
        }
        vkResetCommandPool(gpu.device, gpu.pool, 0);
        vkBeginCommandBuffer(
            commands, &(VkCommandBufferBeginInfo){.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO});
    }
    vkDestroyQueryPool(gpu.device, queries, NULL);
}

int main(int count, char **arguments) {
    require(count == 7 + D4R_PORT_COUNT, "this is for c_host.py to start");
    size_t length = 0;
    void *bytes = read_file(arguments[1], &length);
    d4r_config config = gpu_find(&gpu);
    for (int port = 0; port < D4R_PORT_COUNT; port++)
        config.formats[port] = (VkFormat)atoi(arguments[6 + port]);
    d4r_model *model;
    d4r_needs needs;
    d4r_context *context;
    require(!d4r_load(bytes, length, &model, &error) && !d4r_query(model, &config, &needs, &error),
            error.message);
    gpu.only_computes = strcmp(arguments[2], "computing") == 0;
    gpu_open(&gpu, &needs);
    require(!d4r_create(model, &config, gpu.device, &context, &error), error.message);
    printf("%s\n", needs.target);

    VkCommandBuffer commands = gpu_begin(&gpu);
    require(!d4r_record_setup(context, commands, &error), error.message);
    d4r_frame frame = d4r_default_frame(context);
    for (int axis = 0; axis < 2; axis++) frame.jitter[axis] = (float)atof(arguments[4 + axis]);
    for (int port = 0; port < D4R_PORT_COUNT; port++) {
        d4r_resource *place = &frame.ports[port];
        if (!config.formats[port]) continue;
        if (gpu.only_computes || strcmp(arguments[2], "own") == 0) {
            *place = d4r_own_buffer(context, (d4r_port)port);
        } else {
            place->layout =
                port == D4R_OUTPUT ? VK_IMAGE_LAYOUT_UNDEFINED : VK_IMAGE_LAYOUT_SHADER_READ_ONLY_OPTIMAL;
            place->final_layout = port == D4R_OUTPUT ? VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL : place->layout;
            gpu_make_image(&gpu, config.formats[port], needs.sizes[port], place);
            if (strcmp(arguments[2], "views") == 0) gpu_make_view(&gpu, config.formats[port], place);
        }
        if (port != D4R_OUTPUT) fill(commands, port, config.formats[port], needs.sizes[port], place);
    }
    gpu_submit(&gpu, commands);
    save_first(context, &frame, needs.sizes[D4R_OUTPUT], (size_t)atol(arguments[count - 1]));
    time_frames(context, &frame, atol(arguments[3]));
    d4r_destroy(context);
    d4r_free(model);
    free(bytes);
    gpu_close(&gpu);
    return 0;
}
