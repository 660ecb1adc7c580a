// Devices, contexts, and what every call has in common: counting, injected failures and sticky faults.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "driver.h"

namespace sim {

std::mutex lock;

namespace {

constexpr int devices = 2;
CUcontext primary[devices];
unsigned primary_flags[devices];
thread_local CUcontext current;
thread_local std::vector<CUcontext> pushed_over;
bool initialized;
long failing_call;
CUresult injected_code;

CUresult attempt(const char* name, const std::function<void()>& body) {
  try {
    require(initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit was not called");
    body();
    return CUDA_SUCCESS;
  } catch (const Failure& failure) {
    if (!failure.reason.empty()) std::fprintf(stderr, "cudasim: %s: %s\n", name, failure.reason.c_str());
    return failure.code;
  }
}

// As call, for one that names a device.
CUresult call_on_device(const char* name, Kind kind, CUdevice device, const std::function<void()>& body) {
  return call(name, kind, [&] {
    require(0 <= device && device < devices, CUDA_ERROR_INVALID_DEVICE, "no such device");
    body();
  });
}

CUcomputemode compute_mode() {
  if (simulates("prohibited")) return CU_COMPUTEMODE_PROHIBITED;
  return simulates("exclusive") || simulates("exclusive-taken") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT;
}

// Go does not run exit handlers and a caller may ignore an error, so a leak ends the process here.
void check_leaks(const CUctx_st& context) {
  size_t allocations = context.allocations.size() + context.handles.size();
  if (allocations + context.pinned.size() + context.streams.size() + context.modules.size() == 0) return;
  std::fprintf(stderr, "cudasim: leaked %zu device allocations, %zu pinned allocations, %zu streams and %zu modules\n",
               allocations, context.pinned.size(), context.streams.size(), context.modules.size());
  _exit(70);
}

}  // namespace

bool simulates(const std::string& trouble) {
  static const char* chosen = std::getenv("CUDASIM_TROUBLE");
  return chosen && trouble == chosen;
}

int physical(CUdevice device) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible && std::strcmp(visible, "1,0") == 0 ? 1 - device : device;
}

CUresult call(const char* name, Kind kind, const std::function<void()>& body) {
  std::lock_guard guard(lock);
  if (++counters.calls != failing_call) return attempt(name, body);
  CUresult code = injected_code;
  if (code == CUDA_ERROR_ILLEGAL_ADDRESS && current) current->fault = code;
  if (kind == Kind::finishes) attempt(name, body);
  return code;
}

CUresult call_in_context(const char* name, Kind kind, const std::function<void(CUctx_st&)>& body) {
  return call(name, kind, [&] {
    require(current, CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    CUctx_st& context = *current;
    require(context.retains > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "this thread's context was released");
    if (kind == Kind::finishes || !context.fault) body(context);
    require(!context.fault, context.fault, "");
  });
}

}  // namespace sim

using namespace sim;

void cudasim_fail(long nth, int code) {
  std::lock_guard guard(lock);
  failing_call = counters.calls + nth;
  injected_code = CUresult(code);
}

EXPORT CUresult cuInit(unsigned flags) {
  std::lock_guard guard(lock);
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (simulates("no-gpu")) return CUDA_ERROR_NO_DEVICE;
  if (simulates("mismatch")) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  initialized = true;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDriverGetVersion(int* version) {
  return call(__func__, Kind::starts, [&] { *version = simulates("old-driver") ? 11040 : CUDA_VERSION; });
}

EXPORT CUresult cuDeviceGetCount(int* count) {
  return call(__func__, Kind::starts, [&] { *count = devices; });
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call_on_device(__func__, Kind::starts, ordinal, [&] { *device = ordinal; });
}

EXPORT CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return call_on_device(__func__, Kind::starts, device, [&] { std::snprintf(name, length, "simulated driver (not a GPU)"); });
}

EXPORT CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return call_on_device(__func__, Kind::starts, device, [&] {
    std::memset(uuid->bytes, 0xa0 + physical(device), sizeof uuid->bytes);
  });
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call_on_device(__func__, Kind::starts, device, [&] {
    switch (attribute) {
      // One multiprocessor makes grids small, so that modest tests go round the kernels' outer loops.
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 1; break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = simulates("old-gpu") ? 6 : 7; break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: *value = compute_mode(); break;
      default: throw Failure{CUDA_ERROR_NOT_SUPPORTED, "this attribute is not simulated"};
    }
  });
}

EXPORT CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return call_on_device(__func__, Kind::starts, device, [&] {
    require(flags == CU_CTX_SCHED_YIELD || flags == CU_CTX_SCHED_BLOCKING_SYNC, CUDA_ERROR_NOT_SUPPORTED,
            "only the flags that keep a wait from spinning are simulated");
    primary_flags[device] = flags;
  });
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call_on_device(__func__, Kind::starts, device, [&] {
    *flags = primary_flags[device];
    *active = primary[device] != nullptr;
  });
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call_on_device(__func__, Kind::starts, device, [&] {
    require(!simulates("full"), CUDA_ERROR_OUT_OF_MEMORY, "");
    require(!simulates("exclusive-taken"), CUDA_ERROR_DEVICE_UNAVAILABLE, "");
    require(!simulates("prohibited"), CUDA_ERROR_UNKNOWN, "");
    if (!primary[device]) {
      primary[device] = new CUctx_st;  // never deleted: threads may still hold it as current
      primary[device]->device = device;
      counters.contexts++;
    }
    *context = primary[device];
    primary[device]->retains++;
  });
}

EXPORT CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call_on_device(__func__, Kind::finishes, device, [&] {
    require(primary[device], CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--primary[device]->retains > 0) return;
    check_leaks(*primary[device]);
    primary[device] = nullptr;
    primary_flags[device] = CU_CTX_SCHED_AUTO;
    counters.contexts--;
  });
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  return call(__func__, Kind::finishes, [&] {
    require(!context || context->retains > 0, CUDA_ERROR_INVALID_CONTEXT, "the context was released");
    current = context;
  });
}

EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
  return call(__func__, Kind::starts, [&] {
    require(context && context->retains > 0, CUDA_ERROR_INVALID_CONTEXT, "not a retained context");
    pushed_over.push_back(current);
    current = context;
  });
}

EXPORT CUresult cuCtxPopCurrent(CUcontext* context) {
  return call(__func__, Kind::finishes, [&] {
    require(!pushed_over.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread pushed no context");
    if (context) *context = current;
    current = pushed_over.back();
    pushed_over.pop_back();
  });
}
