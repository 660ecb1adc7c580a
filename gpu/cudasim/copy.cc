// Copies. An asynchronous one is checked when it is queued, and again when it runs and reads its source.
#include <cstring>

#include "memory.h"

using namespace sim;

namespace {

void check_device(CUctx_st& context, CUdeviceptr address, size_t size) {
  require(find_bytes(&context, address, size), CUDA_ERROR_INVALID_VALUE, "not within an allocation of the current context");
}

void check_pinned(CUctx_st& context, const void* pointer, size_t size) {
  auto start = static_cast<const char*>(pointer);
  auto after = context.pinned.upper_bound(start);
  bool pinned = after != context.pinned.begin() && start + size <= std::prev(after)->first + std::prev(after)->second;
  require(pinned, CUDA_ERROR_INVALID_VALUE, "the host memory is not pinned");
}

void check_still_pinned(const void* pointer, size_t size) {
  std::lock_guard guard(lock);
  check_pinned(*running_context, pointer, size);
}

}  // namespace

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    check_device(context, to, size);
    check_pinned(context, from, size);
    enqueue(context, stream, [=] {
      check_still_pinned(from, size);
      std::memcpy(reach(to, size), from, size);
    });
    counters.uploads++;
    counters.uploaded_bytes += size;
  });
}

EXPORT CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    check_device(context, from, size);
    check_pinned(context, to, size);
    enqueue(context, stream, [=] {
      check_still_pinned(to, size);
      std::memcpy(to, reach(from, size), size);
    });
    std::memset(to, poison, size);  // or a reader that does not wait might find the right bytes from last time
    counters.downloads++;
    counters.downloaded_bytes += size;
  });
}

EXPORT CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    check_device(context, to, size);
    check_device(context, from, size);
    require(to + size <= from || from + size <= to, CUDA_ERROR_INVALID_VALUE, "the ranges overlap");
    enqueue(context, stream, [=] { std::memcpy(reach(to, size), reach(from, size), size); });
  });
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    check_device(context, to, size);
    require(value == 0, CUDA_ERROR_NOT_SUPPORTED, "only zeroing is simulated");
    enqueue(context, stream, [=] {
      char* bytes = reach(to, size);
      allocation_at(to).shared ? void(std::memset(bytes, 0, size)) : zero_bytes(bytes, size);
    });
  });
}

// The synchronous copies use the default stream, which waits for no non-blocking one.
EXPORT CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    check_device(context, from, size);
    std::memcpy(to, find_bytes(&context, from, size), size);
  });
}

EXPORT CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    check_device(context, to, size);
    std::memcpy(find_bytes(&context, to, size), from, size);
  });
}
