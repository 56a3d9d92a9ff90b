// The card's memory is one sparse file, which the worker maps too. MindSpore gets addresses in a second range that
// cannot be read, so host code that follows a device pointer crashes, as it would on a card.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "card.h"

namespace card {
namespace {
constexpr size_t kAddressSpace = size_t{2} << 40;
constexpr size_t kPage = 4096;
constexpr int kOutOfMemory = 207001;
constexpr int kNotANumber = 0xff;  // repeated, this byte is a NaN in every floating-point type
enum CopyKind { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };

struct Memory {
  std::mutex lock;
  int file = memfd_create("virtual-card", MFD_CLOEXEC);
  char *addresses, *contents;
  size_t capacity = std::stod(setting("GIB")) * (1 << 30), used = 0;
  std::map<size_t, size_t> reserved, backed;  // from offset to size
  std::map<const char *, size_t> page_locked;  // blocks of the host

  Memory() {
    bool sized = ftruncate(file, kAddressSpace) == 0;
    addresses = (char *)mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    contents = (char *)mmap(nullptr, kAddressSpace, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    if (!sized || addresses == MAP_FAILED || contents == MAP_FAILED) {
      perror("virtual card: cannot map its memory");
      abort();
    }
    madvise(contents, kAddressSpace, MADV_DONTDUMP);
  }

  size_t offset(const void *address) const { return static_cast<const char *>(address) - addresses; }
  bool contains(const void *address) const { return offset(address) < kAddressSpace; }
};

Memory &memory() {
  static Memory &only = immortal<Memory>();
  return only;
}

int take(size_t size) {
  Lock lock(memory().lock);
  if (size > memory().capacity - memory().used) {
    fail("Out of memory: " + json(size) + " bytes do not fit, with " + json(memory().used) + " of " +
         json(memory().capacity) + " in use.");
    return kOutOfMemory;
  }
  memory().used += size;
  return 0;
}

void give_back(size_t size) {
  Lock lock(memory().lock);
  memory().used -= size;
}

// A page is left free between ranges, so that a tensor which runs past its block is noticed.
int reserve(void **address, size_t size) {
  Lock lock(memory().lock);
  size_t start = kPage, room = (size / kPage + 2) * kPage;
  for (auto [taken, length] : memory().reserved) {
    if (start + room <= taken) break;
    start = taken + length;
  }
  if (start + room > kAddressSpace) return fail("The card has no range of " + json(size) + " free addresses.");
  memory().reserved[start] = room;
  *address = memory().addresses + start;
  return 0;
}

int unreserve(void *address) {
  Lock lock(memory().lock);
  return memory().reserved.erase(memory().offset(address)) ? 0 : fail("These addresses were not reserved.");
}

int back(void *address, size_t size) {
  Lock lock(memory().lock);
  if (!memory().contains(address) || !memory().backed.emplace(memory().offset(address), size).second)
    return fail("Memory cannot be mapped at this address.");
  if (!is_timed()) memset(memory().contents + memory().offset(address), kNotANumber, size);
  return 0;
}

int unback(void *address, size_t *size) {
  Lock lock(memory().lock);
  auto block = memory().backed.find(memory().offset(address));
  if (block == memory().backed.end()) return fail("This memory was not allocated.");
  *size = block->second;
  madvise(memory().contents + block->first, *size, MADV_REMOVE);
  memory().backed.erase(block);
  return 0;
}

// Where this library can touch the bytes; null if they are not on the side that the caller said.
void *reach(const void *address, size_t size, bool on_card) {
  if (!on_card) return memory().contains(address) ? nullptr : const_cast<void *>(address);
  int64_t offset = memory_offset(address, size);
  return offset < 0 ? nullptr : memory().contents + offset;
}

bool is_page_locked(const void *address) {
  Lock lock(memory().lock);
  auto *byte = static_cast<const char *>(address);
  auto block = memory().page_locked.upper_bound(byte);
  return block != memory().page_locked.begin() && byte < std::prev(block)->first + std::prev(block)->second;
}

int copy(void *to, size_t room, const void *from, size_t size, CopyKind kind, const void *stream) {
  if (size == 0) return 0;
  void *target = reach(to, size, kind == kHostToDevice || kind == kDeviceToDevice);
  void *source = reach(from, size, kind == kDeviceToHost || kind == kDeviceToDevice);
  if (size > room || !target || !source)
    return fail("aclrtMemcpy of " + json(size) + " bytes leaves its block, or goes in another direction than stated.");
  if (!is_timed() || size <= kPage) memmove(target, source, size);
  else if (kind == kDeviceToHost && !is_page_locked(to)) memset(target, 0, size);  // so that results are finite
  if (is_timed() && kind == kDeviceToDevice) take_kernel_time(stream, 2 * size);
  if (is_timed() && kind != kDeviceToDevice) take_link_time(stream, size);
  return 0;
}
}  // namespace

int memory_file() { return memory().file; }

int64_t memory_offset(const void *address, size_t size) {
  Lock lock(memory().lock);
  size_t start = memory().offset(address);
  auto block = memory().backed.upper_bound(start);
  if (!memory().contains(address) || block == memory().backed.begin()) return -1;
  size_t end = (--block)->first;
  for (; block != memory().backed.end() && block->first == end && end < start + size; ++block) end += block->second;
  return end >= start + size ? start : -1;
}

API int aclrtGetMemInfo(int, size_t *free, size_t *total) {
  Lock lock(memory().lock);
  *total = memory().capacity;
  *free = *total - memory().used;
  return 0;
}

API int aclrtMalloc(void **address, size_t size) {
  if (size == 0) return fail("aclrtMalloc was asked for 0 bytes.");
  if (int error = take(size)) return error;
  if (int error = reserve(address, size)) return error;
  return back(*address, size);
}

API int aclrtMallocAlign32(void **address, size_t size) { return aclrtMalloc(address, size); }

API int aclrtFree(void *address) {
  size_t size;
  if (int error = unback(address, &size)) return error;
  give_back(size);
  return unreserve(address);
}

// MindSpore's pool reserves addresses for the whole card, and maps memory into them as it grows.
API int aclrtReserveMemAddress(void **address, size_t size) { return reserve(address, size); }
API int aclrtReleaseMemAddress(void *address) { return unreserve(address); }
API int aclrtMapMem(void *address, size_t size) { return back(address, size); }

API int aclrtUnmapMem(void *address) {
  size_t size;
  return unback(address, &size);
}

API int aclrtMallocPhysical(size_t **handle, size_t size) {
  if (int error = take(size)) return error;
  *handle = new size_t(size);
  return 0;
}

API int aclrtFreePhysical(size_t *handle) {
  give_back(*handle);
  delete handle;
  return 0;
}

API int aclrtMemset(void *address, size_t room, int byte, size_t size) {
  if (size == 0) return 0;
  void *target = reach(address, size, memory().contains(address));
  if (size > room || !target) return fail("aclrtMemset would write outside its block.");
  memset(target, byte, size);
  return 0;
}

API int aclrtMallocHost(void **block, size_t size) {
  if (!(*block = malloc(size))) return kOutOfMemory;
  Lock lock(memory().lock);
  memory().page_locked[static_cast<char *>(*block)] = size;
  return 0;
}

API int aclrtFreeHost(void *block) {
  Lock lock(memory().lock);
  memory().page_locked.erase(static_cast<char *>(block));
  free(block);
  return 0;
}

API int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, CopyKind kind) {
  thread_local char own_stream;
  int status = copy(to, room, from, size, kind, &own_stream);
  wait_for(&own_stream);
  return status;
}

API int aclrtMemsetAsync(void *address, size_t room, int byte, size_t size) {
  return aclrtMemset(address, room, byte, size);
}

// As in CANN, the caller waits for a copy whose memory on the host is not page-locked.
API int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, CopyKind kind, void *stream) {
  int status = copy(to, room, from, size, kind, stream);
  if (kind != kDeviceToDevice && !is_page_locked(kind == kHostToDevice ? from : to)) wait_for(stream);
  return status;
}
}  // namespace card
