// A stand-in libamdhip64.so with the calls that d4r makes. It checks the real code object as the real
// runtime does, and runs its twin: the same source built for the host (see clang.py).
//
// Work on a stream is put off until somebody waits, so a missing wait gives wrong values. It is stricter
// than the real runtime in two ways: a handle works only while its card is current, and memory with work
// pending must not be freed.
//
//   STAND_IN_CARDS   architectures, such as gfx1100,gfx1201
//   STAND_IN_FAIL    NAME:N makes that call's Nth use from now on fail, once
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "waves.h"

enum Status {
  Success = 0, InvalidValue = 1, OutOfMemory = 2, NoDevice = 100, InvalidDevice = 101, InvalidImage = 200,
  NoBinaryForGpu = 209, InvalidHandle = 400, IllegalState = 401, NotFound = 500, NotReady = 600,
  LaunchFailure = 719, CaptureUnsupported = 900, Unknown = 999,
};

using Work = std::vector<std::function<bool()>>;

struct Object { virtual ~Object() = default; };
struct Stream : Object { Work pending, captured; bool is_capturing = false, has_failed = false; };
struct Event : Object { Stream* stream = nullptr; size_t ahead = 0; double milliseconds = 0; };
struct Graph : Object { Work work; };
struct Replay : Object { Work work; };
struct Function : Object { Twin twin; };
struct Module : Object { std::string image; Function function; };
struct Memory { size_t size; int card; bool is_host; };

constexpr size_t CARD_BYTES = size_t(8) << 30;
static const size_t PAGE = getpagesize();
static std::mutex turn;
static thread_local int current;
static std::map<Object*, int> objects;  // To their cards.
static std::map<char*, Memory> memories;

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

#define ENTER std::lock_guard lock(turn); if (should_fail(__func__)) return Unknown
#define REQUIRE(condition, status) if (!(condition)) return status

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

static Status enqueue(Stream* stream, std::function<bool()> work) {
  (stream->is_capturing ? stream->captured : stream->pending).push_back(work);
  return Success;
}

static bool holds(const void* start, size_t size, bool is_host) {
  auto after = memories.upper_bound((char*)start);
  if (after == memories.begin()) return false;
  auto [base, memory] = *--after;
  return memory.is_host == is_host && memory.card == current && (char*)start + size <= base + memory.size;
}

static size_t padded(size_t size) { return (size + 255) / 256 * 256; }
static size_t paged(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

// Memory ends at a page that cannot be touched, so a kernel that strays past it crashes, as on a card.
static Status allocate(void** pointer, size_t size, bool is_host) {
  REQUIRE(size <= CARD_BYTES, OutOfMemory);
  char* pages = (char*)mmap(nullptr, paged(size) + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pages != MAP_FAILED && !mprotect(pages + PAGE, paged(size), PROT_READ | PROT_WRITE), OutOfMemory);
  char* start = pages + PAGE + paged(size) - padded(size);
  memories[start] = {size, current, is_host};
  *pointer = memset(start, 0xff, size);
  return Success;
}

static Status release(void* pointer, bool is_host) {
  REQUIRE(memories.count((char*)pointer) && holds(pointer, 1, is_host), InvalidValue);
  const size_t size = memories[(char*)pointer].size;
  memories.erase((char*)pointer);
  munmap((char*)pointer + padded(size) - paged(size) - PAGE, paged(size) + 2 * PAGE);
  return Success;
}

static std::string architecture() { return cards()[current].substr(0, cards()[current].find(':')); }

extern "C" {

size_t stand_in_open_handles() { return objects.size() + memories.size(); }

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

Status hipStreamCreateWithFlags(Stream** stream, unsigned) { ENTER; return make(stream); }
Status hipStreamDestroy(Stream* stream) {
  ENTER;
  REQUIRE(is_valid(stream) && stream->pending.empty() && !stream->is_capturing, InvalidHandle);
  return destroy(stream);
}

Status hipMemcpyAsync(void* to, const void* from, size_t size, int kind, Stream* stream) {
  ENTER;
  REQUIRE(is_valid(stream), InvalidHandle);
  auto is_allocated = [=] { return holds(to, size, kind == 2) && holds(from, size, kind == 1); };
  REQUIRE((kind == 1 || kind == 2) && is_allocated(), InvalidValue);
  return enqueue(stream, [=] { return is_allocated() && memcpy(to, from, size); });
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
  return enqueue(stream, [=] {
    for (size_t at = 0; at < count; at++)
      if (!holds(launch.arguments[at], 1, false)) return false;
    return is_valid(function) && run(launch);
  });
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
  REQUIRE(is_valid(event) && is_valid(stream), InvalidHandle);
  REQUIRE(!stream->is_capturing, CaptureUnsupported);
  event->stream = stream;
  event->ahead++;
  return enqueue(stream, [=] {
    if (!is_valid(event)) return true;
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    event->milliseconds = std::chrono::duration<double, std::milli>(now).count();
    event->ahead--;
    return true;
  });
}

Status hipEventSynchronize(Event* event) {
  ENTER;
  REQUIRE(is_valid(event), InvalidHandle);
  Stream* stream = event->stream;
  if (!stream) return Success;
  REQUIRE(!stream->is_capturing, CaptureUnsupported);
  for (; event->ahead; stream->pending.erase(stream->pending.begin())) stream->has_failed |= !stream->pending[0]();
  return stream->has_failed ? LaunchFailure : Success;
}

Status hipEventElapsedTime(float* milliseconds, Event* start, Event* stop) {
  ENTER;
  REQUIRE(is_valid(start) && is_valid(stop) && start->stream && stop->stream, InvalidHandle);
  REQUIRE(!start->ahead && !stop->ahead, NotReady);
  *milliseconds = stop->milliseconds - start->milliseconds;
  return Success;
}

}
