// A libvulkan.so.1 that wraps the real loader, which is at REAL, and fails when a file in FOLDER says so.
// Each such file is removed when it takes effect, so a fault happens once, even if the process is restarted.
//
//   submit-N   The process's Nth vkQueueSubmit loses the device.
//   wait-N     The process's Nth vkWaitSemaphores loses the device.
//   allocate   The next vkAllocateMemory finds no memory.
//   stall      The next vkQueueSubmit does not return while the file `hold` exists.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

typedef void *Lookup(void *, const char *);
static Lookup *real_device_lookup;
static int (*real_submit)(void *, uint32_t, void *, uint64_t);
static int (*real_wait)(void *, void *, uint64_t);
static int (*real_allocate)(void *, void *, void *, void *);

static int is_due(const char *call, _Atomic int *count) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-%d", FOLDER, call, ++*count);
  return !unlink(path);
}

static int submit(void *queue, uint32_t length, void *submits, uint64_t fence) {
  static _Atomic int count;
  if (!unlink(FOLDER "/stall"))
    while (!access(FOLDER "/hold", F_OK)) usleep(1000);
  return is_due("submit", &count) ? DEVICE_LOST : real_submit(queue, length, submits, fence);
}

static int wait_semaphores(void *device, void *info, uint64_t timeout) {
  static _Atomic int count;
  return is_due("wait", &count) ? DEVICE_LOST : real_wait(device, info, timeout);
}

static int allocate(void *device, void *info, void *allocator, void *memory) {
  return unlink(FOLDER "/allocate") ? real_allocate(device, info, allocator, memory) : OUT_OF_DEVICE_MEMORY;
}

static void *device_lookup(void *device, const char *name) {
  void *real = real_device_lookup(device, name);
  if (!real) return real;
  if (!strcmp(name, "vkQueueSubmit")) return real_submit = real, submit;
  if (strstr(name, "vkWaitSemaphores")) return real_wait = real, wait_semaphores;
  if (!strcmp(name, "vkAllocateMemory")) return real_allocate = real, allocate;
  return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
  void *real = ((Lookup *)dlsym(dlopen(REAL, RTLD_NOW), "vkGetInstanceProcAddr"))(instance, name);
  if (real && !strcmp(name, "vkGetDeviceProcAddr")) return real_device_lookup = real, device_lookup;
  return real;
}
