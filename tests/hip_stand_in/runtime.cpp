// A stand-in libamdhip64.so with the calls that d4r makes. It checks the real code object as the real
// runtime does, and runs its twin: the same source built for the host (see clang.py).
//
// Work on a stream is put off until the host waits for it, or for work that events order after it. So a
// missing wait gives wrong values. A copy that writes memory which another stream uses, with nothing to order
// the two, also fails the later stream. Launches count as reading the whole of each allocation that they bind.
//
// It is stricter than the real runtime in three ways: a handle works only while its card is current, memory
// with work pending must not be freed, and the host's end of a copy must be pinned.
//
//   STAND_IN_CARDS   architectures, such as gfx1100,gfx1201
//   STAND_IN_FAIL    NAME:N makes that call's Nth use from now on fail, once
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "waves.h"

enum Status {
  Success = 0, InvalidValue = 1, OutOfMemory = 2, NoDevice = 100, InvalidDevice = 101, InvalidImage = 200,
  NoBinaryForGpu = 209, InvalidHandle = 400, IllegalState = 401, NotFound = 500, NotReady = 600,
  AlreadyRegistered = 712, NotRegistered = 713, LaunchFailure = 719, CaptureUnsupported = 900, Unknown = 999,
};

struct Access { const char* start; size_t size; bool writes; };
struct Step { std::function<bool()> run; std::vector<Access> accesses; };
using Work = std::vector<Step>;

// A clock says how many steps of each queue are known to come first.
struct Queue;
using Clock = std::map<Queue*, size_t>;
struct Queue { std::deque<Step> pending; size_t done = 0; Clock clock; bool has_failed = false; };

// Events and clocks may outlive a stream, so its queue is never freed.
static std::deque<Queue> queues;

struct Object { virtual ~Object() = default; };
struct Stream : Object { Queue* queue = &queues.emplace_back(); Work captured; bool is_capturing = false; };
struct Event : Object { Queue* queue = nullptr; Clock clock; std::shared_ptr<double> milliseconds; };
struct Graph : Object { Work work; };
struct Replay : Object { Work work; };
struct Function : Object { Twin twin; };
struct Module : Object { std::string image; Function function; };
struct Memory { size_t size; int card; bool is_host, is_registered; };
struct Use : Access { Queue* queue; size_t position; };

constexpr size_t CARD_BYTES = size_t(8) << 30;
static const size_t PAGE = getpagesize();
static std::mutex turn;
static thread_local int current;
static thread_local Status last_error;
static std::map<Object*, int> objects;  // To their cards.
static std::map<char*, Memory> memories;
static std::map<int, Stream> default_streams;
static std::vector<Use> uses;  // The host has not yet waited for these.
static size_t host_waits;

static std::vector<std::string> cards() {
  std::vector<std::string> found;
  std::istringstream list(getenv("STAND_IN_CARDS") ?: "");
  for (std::string each; getline(list, each, ',');) found.push_back(each);
  return found;
}

static bool should_fail(const std::string& call) {
  const std::string wish = getenv("STAND_IN_FAIL") ?: "";
  if (wish.rfind(call + ":", 0) != 0) return false;
  const int left = stoi(wish.substr(call.size() + 1)) - 1;
  setenv("STAND_IN_FAIL", (call + ":" + std::to_string(left)).c_str(), true);
  return left == 0;
}

#define ENTER std::lock_guard lock(turn); if (should_fail(__func__)) return last_error = Unknown
#define REQUIRE(condition, status) if (!(condition)) return last_error = status
#define RESOLVE(stream) REQUIRE(!stream || is_valid(stream), InvalidHandle); stream = stream ?: &default_streams[current]

template <class T> static Status make(T** handle) {
  objects[*handle = new T] = current;
  return Success;
}

template <class T> static bool is_valid(T* handle) {
  return objects.count(handle) && objects[handle] == current && dynamic_cast<T*>((Object*)handle);
}

template <class T> static Status destroy(T* handle) {
  REQUIRE(is_valid(handle), InvalidHandle);
  objects.erase(handle);
  delete handle;
  return Success;
}

static bool overlap(const char* a, size_t a_size, const char* b, size_t b_size) {
  return a < b + b_size && b < a + a_size;
}

static Status enqueue(Stream* stream, Step step) {
  if (stream->is_capturing) return stream->captured.push_back(step), Success;
  Queue* queue = stream->queue;
  const size_t position = ++queue->clock[queue];
  for (const Access& access : step.accesses) {
    for (const Use& use : uses)
      if ((use.writes || access.writes) && queue->clock[use.queue] < use.position &&
          overlap(use.start, use.size, access.start, access.size)) {
        fprintf(stderr, "stand-in HIP: two streams use the same memory, and nothing orders them\n");
        step.run = [] { return false; };
      }
    uses.push_back({access, queue, position});
  }
  queue->pending.push_back(step);
  return Success;
}

static bool run_until(Queue* queue, size_t position) {
  for (; queue->done < position; queue->done++, queue->pending.pop_front())
    queue->has_failed |= !queue->pending.front().run();
  return !queue->has_failed;
}

static Status wait_on_host(Queue* queue, Clock& clock) {
  host_waits++;
  const bool has_succeeded = run_until(queue, clock[queue]);
  std::erase_if(uses, [&](const Use& use) { return use.position <= clock[use.queue]; });
  REQUIRE(has_succeeded, LaunchFailure);
  return Success;
}

// Returns the allocation that has the whole range, or an empty one.
static Access holder(const void* start, size_t size, bool is_host) {
  auto after = memories.upper_bound((char*)start);
  if (after == memories.begin()) return {};
  auto [base, memory] = *--after;
  if (memory.is_host != is_host || memory.card != current || (char*)start + size > base + memory.size) return {};
  return {base, memory.size};
}

static bool holds(const void* start, size_t size, bool is_host) { return holder(start, size, is_host).start; }

static size_t free_bytes() {
  size_t left = CARD_BYTES;
  for (auto& [_, memory] : memories) left -= memory.card == current && !memory.is_host ? memory.size : 0;
  return left;
}

static void forget(char* start) {
  const size_t size = memories[start].size;
  std::erase_if(uses, [&](const Use& use) { return overlap(use.start, use.size, start, size); });
  memories.erase(start);
}

static size_t padded(size_t size) { return (size + 255) / 256 * 256; }
static size_t paged(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

// Memory ends at a page that cannot be touched, so a kernel that strays past it crashes, as on a card.
static Status allocate(void** pointer, size_t size, bool is_host) {
  REQUIRE(size <= (is_host ? CARD_BYTES : free_bytes()), OutOfMemory);
  char* pages = (char*)mmap(nullptr, paged(size) + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pages != MAP_FAILED && !mprotect(pages + PAGE, paged(size), PROT_READ | PROT_WRITE), OutOfMemory);
  char* start = pages + PAGE + paged(size) - padded(size);
  memories[start] = {size, current, is_host};
  *pointer = memset(start, 0xff, size);
  return Success;
}

static Status release(void* pointer, bool is_host) {
  REQUIRE(memories.count((char*)pointer) && holds(pointer, 1, is_host), InvalidValue);
  REQUIRE(!memories[(char*)pointer].is_registered, InvalidValue);
  const size_t size = memories[(char*)pointer].size;
  forget((char*)pointer);
  munmap((char*)pointer + padded(size) - paged(size) - PAGE, paged(size) + 2 * PAGE);
  return Success;
}

static std::string architecture() { return cards()[current].substr(0, cards()[current].find(':')); }

extern "C" {

size_t stand_in_open_handles() { return objects.size() + memories.size(); }
size_t stand_in_host_waits() { return host_waits; }

Status hipGetLastError() { return std::exchange(last_error, Success); }
Status hipGetDevice(int* card) { ENTER; *card = current; return Success; }

Status hipGetDeviceCount(int* count) { ENTER; return (*count = cards().size()) ? Success : NoDevice; }
Status hipRuntimeGetVersion(int* version) { ENTER; *version = 60342134; return Success; }

Status hipSetDevice(int card) {
  ENTER;
  REQUIRE(size_t(card) < cards().size(), InvalidDevice);
  current = card;
  return Success;
}

// The offsets are those of hipDeviceProp_tR0600.
Status hipGetDevicePropertiesR0600(char* properties, int card) {
  ENTER;
  REQUIRE(size_t(card) < cards().size(), InvalidDevice);
  memset(properties, 0, 1160 + 256);
  strcpy(properties, "Stand-in");
  *(size_t*)(properties + 288) = CARD_BYTES;
  *(int*)(properties + 388) = 2;  // multiProcessorCount
  strcpy(properties + 1160, cards()[card].c_str());
  return Success;
}

Status hipMalloc(void** pointer, size_t size) { ENTER; return allocate(pointer, size, false); }
Status hipHostMalloc(void** pointer, size_t size, unsigned) { ENTER; return allocate(pointer, size, true); }
Status hipFree(void* pointer) { ENTER; return release(pointer, false); }
Status hipHostFree(void* pointer) { ENTER; return release(pointer, true); }

Status hipMemGetInfo(size_t* free, size_t* total) { ENTER; *free = free_bytes(), *total = CARD_BYTES; return Success; }

Status hipHostRegister(char* start, size_t size, unsigned) {
  ENTER;
  REQUIRE(size && size_t(start) % PAGE == 0 && !msync(start, size, MS_ASYNC), InvalidValue);
  for (auto& [base, memory] : memories) REQUIRE(!overlap(base, memory.size, start, size), AlreadyRegistered);
  memories[start] = {size, current, true, true};
  return Success;
}

Status hipHostUnregister(char* start) {
  ENTER;
  REQUIRE(memories.count(start) && memories[start].is_registered && holds(start, 1, true), NotRegistered);
  forget(start);
  return Success;
}

Status hipStreamCreateWithFlags(Stream** stream, unsigned) { ENTER; return make(stream); }
Status hipStreamDestroy(Stream* stream) {
  ENTER;
  REQUIRE(is_valid(stream) && stream->queue->pending.empty() && !stream->is_capturing, InvalidHandle);
  return destroy(stream);
}

Status hipStreamSynchronize(Stream* stream) {
  ENTER;
  const bool is_default = !stream;
  RESOLVE(stream);
  REQUIRE(!stream->is_capturing, CaptureUnsupported);
  const Status status = wait_on_host(stream->queue, stream->queue->clock);
  if (is_default) stream->queue->has_failed = false;  // Later tests use this stream too.
  return status;
}

Status hipStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  ENTER;
  RESOLVE(stream);
  REQUIRE(is_valid(event), InvalidHandle);
  REQUIRE(!stream->is_capturing, CaptureUnsupported);
  if (!event->queue) return Success;
  Clock& clock = stream->queue->clock;
  for (auto [queue, position] : event->clock) clock[queue] = std::max(clock[queue], position);
  return enqueue(stream, {[queue = event->queue, position = event->clock[event->queue]] {
    return run_until(queue, position);
  }});
}

// The kinds are 1 for host to device, 2 for device to host, and 3 for device to device.
Status hipMemcpyAsync(char* to, const char* from, size_t size, int kind, Stream* stream) {
  ENTER;
  RESOLVE(stream);
  auto is_allocated = [=] { return holds(to, size, kind == 2) && holds(from, size, kind == 1); };
  REQUIRE(1 <= kind && kind <= 3 && is_allocated(), InvalidValue);
  auto copy = [=] { return is_allocated() && memcpy(to, from, size); };
  return enqueue(stream, {copy, {{to, size, true}, {from, size, false}}});
}

Status hipModuleLoadData(Module** module, const char* image) {
  ENTER;
  REQUIRE(!memcmp(image, ELFMAG, SELFMAG), InvalidImage);
  auto header = (const Elf64_Ehdr*)image;
  auto sections = (const Elf64_Shdr*)(image + header->e_shoff);
  size_t size = 0;
  for (int at = 0; at < header->e_shnum; at++)
    if (sections[at].sh_type != SHT_NOBITS) size = std::max(size, sections[at].sh_offset + sections[at].sh_size);
  const std::string whole(image, size);
  REQUIRE(header->e_machine == EM_AMDGPU && header->e_type == ET_DYN, InvalidImage);
  REQUIRE(whole.find("amdgcn-amd-amdhsa--" + architecture()) != whole.npos, NoBinaryForGpu);
  make(module);
  (*module)->image = whole;
  return Success;
}

Status hipModuleUnload(Module* module) {
  ENTER;
  objects.erase(&module->function);
  return destroy(module);
}

Status hipModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER;
  REQUIRE(is_valid(module), InvalidHandle);
  REQUIRE(module->image.find(std::string(name) + ".kd") != std::string::npos, NotFound);
  const std::string path = std::string(getenv("ROCM_PATH")) + "/twins/" + architecture() + "-" + name + ".so";
  void* twin = dlopen(path.c_str(), RTLD_NOW);
  if (!twin) return fprintf(stderr, "stand-in HIP: %s\n", dlerror()), Unknown;
  module->function.twin = {(decltype(Twin::function))dlsym(twin, name), (char**)dlsym(twin, "twin_lds")};
  objects[*function = &module->function] = current;
  return Success;
}

// `extra` is {BUFFER_POINTER, arguments, BUFFER_SIZE, &size, END}.
Status hipModuleLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                             unsigned block_y, unsigned block_z, unsigned, Stream* stream, void**, void** extra) {
  ENTER;
  REQUIRE(is_valid(function) && is_valid(stream), InvalidHandle);
  REQUIRE(x && y && z && threads && threads <= MAX_THREADS && block_y == 1 && block_z == 1, InvalidValue);
  Launch launch = {function->twin, {x, y, z}, threads};
  const size_t count = *(size_t*)extra[3] / sizeof(void*);
  REQUIRE(count <= MAX_ARGUMENTS, InvalidValue);
  memcpy(launch.arguments, extra[1], count * sizeof(void*));
  Step step = {[=] {
    for (size_t at = 0; at < count; at++)
      if (!holds(launch.arguments[at], 1, false)) return false;
    return is_valid(function) && run(launch);
  }};
  for (size_t at = 0; at < count; at++) step.accesses.push_back(holder(launch.arguments[at], 1, false));
  return enqueue(stream, step);
}

Status hipStreamIsCapturing(Stream* stream, int* status) {
  ENTER;
  RESOLVE(stream);
  *status = stream->is_capturing;
  return Success;
}

Status hipStreamBeginCapture(Stream* stream, int) {
  ENTER;
  REQUIRE(is_valid(stream), InvalidHandle);
  REQUIRE(!stream->is_capturing, IllegalState);
  stream->is_capturing = true;
  return Success;
}

Status hipStreamEndCapture(Stream* stream, Graph** graph) {
  std::lock_guard lock(turn);
  REQUIRE(is_valid(stream), InvalidHandle);
  REQUIRE(stream->is_capturing, IllegalState);
  stream->is_capturing = false;
  const Work work = std::move(stream->captured);
  REQUIRE(!should_fail(__func__), Unknown);
  make(graph);
  (*graph)->work = work;
  return Success;
}

Status hipGraphInstantiateWithFlags(Replay** replay, Graph* graph, unsigned long long) {
  ENTER;
  REQUIRE(is_valid(graph), InvalidValue);
  make(replay);
  (*replay)->work = graph->work;
  return Success;
}

Status hipGraphLaunch(Replay* replay, Stream* stream) {
  ENTER;
  REQUIRE(is_valid(replay) && is_valid(stream), InvalidValue);
  for (auto& work : replay->work) enqueue(stream, work);
  return Success;
}

Status hipGraphDestroy(Graph* graph) { ENTER; return destroy(graph); }
Status hipGraphExecDestroy(Replay* replay) { ENTER; return destroy(replay); }
Status hipEventCreate(Event** event) { ENTER; return make(event); }
Status hipEventDestroy(Event* event) { ENTER; return destroy(event); }

Status hipEventRecord(Event* event, Stream* stream) {
  ENTER;
  RESOLVE(stream);
  REQUIRE(is_valid(event), InvalidHandle);
  REQUIRE(!stream->is_capturing, CaptureUnsupported);
  event->milliseconds = std::make_shared<double>();
  enqueue(stream, {[milliseconds = event->milliseconds] {
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    *milliseconds = std::chrono::duration<double, std::milli>(now).count();
    return true;
  }});
  event->queue = stream->queue;
  event->clock = stream->queue->clock;
  return Success;
}

Status hipEventSynchronize(Event* event) {
  ENTER;
  REQUIRE(is_valid(event), InvalidHandle);
  return event->queue ? wait_on_host(event->queue, event->clock) : Success;
}

Status hipEventElapsedTime(float* milliseconds, Event* start, Event* stop) {
  ENTER;
  REQUIRE(is_valid(start) && is_valid(stop) && start->queue && stop->queue, InvalidHandle);
  REQUIRE(*start->milliseconds && *stop->milliseconds, NotReady);
  *milliseconds = *stop->milliseconds - *start->milliseconds;
  return Success;
}

}
