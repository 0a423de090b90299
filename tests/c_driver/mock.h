/* A Vulkan driver that does no work. It can pretend to be any card, fail, and print what is recorded. */
#ifndef MOCK_H
#define MOCK_H

#include "d4r.h"

typedef struct Mock {
    /* These describe the card. One with `tile` has matrices of that side, in subgroups of `subgroup`. */
    uint32_t vendor, type, minor_version, workgroup_memory, buffer_range, f16, rounds_to_even;
    uint32_t tile, subgroup, float8, compute_units;
    uint32_t prints;
    /* Vulkan's objects and blocks of the heap count as made. The one whose number is `failing` is refused. */
    uint32_t made, failing, alive, updated, recorded;
    VkDeviceSize allocated_bytes;
} Mock;

extern Mock mock;

/* This stands for any object that the mock does not keep. */
#define MOCK_HANDLE ((void *)&mock)

d4r_config mock_config(void);

#endif
