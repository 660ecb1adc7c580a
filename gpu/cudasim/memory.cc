// Device and pinned allocations. Both start out poisoned.
#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <vector>

namespace sim {

Allocation allocations[max_allocations];

namespace {

constexpr uint64_t poison_size = 4 << 20;
constexpr int read_write = PROT_READ | PROT_WRITE;
constexpr int lazy = MAP_PRIVATE | MAP_NORESERVE;

int make_poison_file() {
  std::vector<unsigned char> bytes(poison_size, poison);
  int file = memfd_create("cudasim poison", MFD_CLOEXEC);
  require(write(file, bytes.data(), bytes.size()) == ssize_t(bytes.size()), CUDA_ERROR_OPERATING_SYSTEM, "no memory file");
  return file;
}

char* map_pages(char* at, uint64_t size, int file) {
  void* pages = mmap(at, size, read_write, lazy | (at ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "the host has no memory");
  return static_cast<char*>(pages);
}

// Pages are copied from a file of poison as they are written, so a ring of gigabytes costs only what a test touches.
char* map_poisoned(uint64_t size) {
  static const int file = make_poison_file();
  char* bytes = map_pages(nullptr, size, -1);
  for (uint64_t at = 0; at < size; at += poison_size) map_pages(bytes + at, std::min(poison_size, size - at), file);
  return bytes;
}

}  // namespace

// Allocation numbers are used in rotation, so an access through a freed address keeps failing for a long time.
CUdeviceptr unused_address() {
  static uint64_t next;
  for (uint64_t tries = 0; tries < max_allocations; tries++) {
    uint64_t number = next++ % max_allocations;
    if (!allocations[number].context) return 1ULL << 62 | number << offset_bits;
  }
  throw Failure{CUDA_ERROR_OUT_OF_MEMORY, "too many allocations"};
}

void bad_access(CUresult code, CUdeviceptr address, uint64_t size) {
  char reason[100];
  std::snprintf(reason, sizeof reason, "%s access of %lu bytes at %#llx",
                code == CUDA_ERROR_MISALIGNED_ADDRESS ? "misaligned" : "illegal", size, address);
  throw Failure{code, reason};
}

void zero_bytes(char* bytes, uint64_t size) {
  uint64_t page = getpagesize();
  uint64_t head = std::min(size, -reinterpret_cast<uintptr_t>(bytes) % page), body = (size - head) / page * page;
  std::memset(bytes, 0, head);
  if (body > 0) map_pages(bytes + head, body, -1);
  std::memset(bytes + head + body, 0, size - head - body);
}

}  // namespace sim

using namespace sim;

EXPORT CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    *free = device_memory - context.device_bytes;
    *total = device_memory;
  });
}

EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    require(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
    require(size <= device_memory - context.device_bytes, CUDA_ERROR_OUT_OF_MEMORY, "");
    *address = unused_address() | 256;  // aligned as CUDA promises, and no better
    allocation_at(*address) = {*address, size, &context, map_poisoned(size)};
    context.allocations.insert(*address);
    context.device_bytes += size;
    counters.device_bytes += size;
    counters.allocations++;
  });
}

EXPORT CUresult cuMemFree(CUdeviceptr address) {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    require(!allocation_at(address).shared, CUDA_ERROR_INVALID_VALUE, "not from cuMemAlloc");
    require(context.allocations.erase(address), CUDA_ERROR_INVALID_VALUE, "not an allocation of the current context");
    Allocation& allocation = allocation_at(address);
    context.device_bytes -= allocation.size;
    counters.device_bytes -= allocation.size;
    munmap(allocation.bytes, allocation.size);
    allocation = {};
  });
}

EXPORT CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned flags) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    require(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
    require(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "flags are not simulated");
    require(size <= device_memory, CUDA_ERROR_OUT_OF_MEMORY, "");
    char* bytes = map_poisoned(size);
    *pointer = bytes;
    context.pinned[bytes] = size;
    counters.pinned_bytes += size;
    counters.allocations++;
  });
}

EXPORT CUresult cuMemFreeHost(void* pointer) {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    auto found = context.pinned.find(static_cast<char*>(pointer));
    require(found != context.pinned.end(), CUDA_ERROR_INVALID_VALUE, "not a pinned allocation of the current context");
    counters.pinned_bytes -= found->second;
    munmap(pointer, found->second);
    context.pinned.erase(found);
  });
}
