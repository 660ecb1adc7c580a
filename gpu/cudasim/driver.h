// A simulated libcuda.so.1 for tests. It runs the kernels' own source on the CPU, and refuses
// many mistakes that a GPU would let pass. It is never a device for users.
#pragma once
#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "control.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {
struct Kernel;
}

struct CUstream_st {
  std::mutex running;
  std::deque<std::function<void()>> queue;
};

struct CUevent_st {
  std::shared_ptr<CUstream_st> stream;  // null until it is recorded
  std::shared_ptr<std::atomic<bool>> reached;
};

struct CUfunc_st {
  const sim::Kernel* kernel;
};

struct CUmod_st {
  std::string ptx;
  std::map<std::string, CUfunc_st> functions;
};

// A device's primary context, from its first retain to its last release. A handle is never reused.
struct CUctx_st {
  int retains = 0;
  CUdevice device = 0;
  CUresult fault = CUDA_SUCCESS;  // once set, every call in this context reports it
  uint64_t device_bytes = 0;
  std::set<CUdeviceptr> allocations;
  std::map<const char*, size_t> pinned;
  std::map<CUstream, std::shared_ptr<CUstream_st>> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  std::set<CUmemGenericAllocationHandle> handles;
  std::map<CUmodule, std::unique_ptr<CUmod_st>> modules;
};

namespace sim {

constexpr uint64_t device_memory = 12ULL << 30;
constexpr unsigned char poison = 0xdb;

// Guards every context and the counters. Queued work runs without it.
extern std::mutex lock;
extern cudasim_counters& counters;

// Thrown to fail a call, or the queued work that a call runs.
struct Failure {
  CUresult code;
  std::string reason;  // empty for a failure that is not the caller's mistake
};

inline void require(bool condition, CUresult code, const char* reason) {
  if (!condition) throw Failure{code, reason};
}

enum class Kind {
  starts,   // does nothing if it fails
  finishes  // does its job even if it reports a fault or an injected error, so that leaks can still be detected
};

// Runs the body of a driver call under the lock, and turns a Failure into the call's result.
CUresult call(const char* name, Kind kind, const std::function<void()>& body);
// As call, for one that needs a current context.
CUresult call_in_context(const char* name, Kind kind, const std::function<void(CUctx_st&)>& body);

// Which GPU has that ordinal in this process. CUDA_VISIBLE_DEVICES=1,0 swaps the two.
int physical(CUdevice device);

// Whether CUDASIM_TROUBLE names this problem: old-driver, no-gpu, mismatch, old-gpu,
// no-ptx-compiler, full, exclusive, exclusive-taken, prohibited, or wrong-KERNEL, as in wrong-gather.
bool simulates(const std::string& trouble);

// Defers work until something waits for the stream.
void enqueue(CUctx_st& context, CUstream stream, std::function<void()> work);

}  // namespace sim
