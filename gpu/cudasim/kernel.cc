// Compiles the kernels' own source, with stand-ins for what CUDA provides, and runs it a thread at a time.
#include "kernel.h"

#include <math.h>

#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "memory.h"

#define __device__
#define __global__
#define __launch_bounds__(threads, blocks)

namespace {

struct Dimension {
  unsigned x;
};
thread_local Dimension gridDim, blockDim, blockIdx, threadIdx;

template <class To, class From> To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

double __longlong_as_double(long long x) { return same_bits<double>(x); }
long long __double_as_longlong(double x) { return same_bits<long long>(x); }
float __uint_as_float(unsigned x) { return same_bits<float>(x); }
unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }

template <class T> inline char* checked(CUdeviceptr address) {
  if (address % alignof(T) != 0) sim::bad_access(CUDA_ERROR_MISALIGNED_ADDRESS, address, sizeof(T));
  return sim::reach(address, sizeof(T));
}

template <class T> inline T load(CUdeviceptr address) {
  T value;
  std::memcpy(&value, checked<T>(address), sizeof value);
  return value;
}

template <class T> inline void store(CUdeviceptr address, T value) { std::memcpy(checked<T>(address), &value, sizeof value); }

inline void set_bits(CUdeviceptr address, unsigned bits) { store(address, load<unsigned>(address) | bits); }

}  // namespace

#include "../kernels/kernels.cu"

namespace sim {
namespace {

// Visits 0 to count - 1 from a random start, in steps of a random size.
template <class Visit> void shuffled(unsigned count, std::minstd_rand& random, Visit visit) {
  unsigned at = random() % count, step = random() % count;
  while (std::gcd(step, count) != 1) step = random() % count;
  for (unsigned i = 0; i < count; i++) {
    visit(at);
    at += step;
    if (at >= count) at -= count;
  }
}

template <auto function, size_t... index> void run(const Launch& launch) {
  std::minstd_rand random(launch.seed * 0x9e3779b97f4a7c15 >> 33);
  gridDim.x = launch.blocks;
  blockDim.x = launch.threads;
  shuffled(launch.blocks, random, [&](unsigned block) {
    blockIdx.x = block;
    shuffled(launch.threads, random, [&](unsigned thread) {
      threadIdx.x = thread;
      function(launch.arguments[index]...);
    });
  });
}

template <class... Parameter> auto indices(void (*)(Parameter...)) {
  static_assert((std::is_same_v<Parameter, u64> && ...), "gorgonia.org/cu passes only 64-bit arguments");
  return std::index_sequence_for<Parameter...>{};
}

template <auto function, size_t... index> Kernel describe(const char* name, std::index_sequence<index...>) {
  return {name, sizeof...(index), run<function, index...>};
}

#define KERNEL(name) describe<name>(#name, indices(name))
const Kernel kernels[] = {KERNEL(gather),     KERNEL(scatter), KERNEL(draw),   KERNEL(walk),   KERNEL(match),
                          KERNEL(conversion), KERNEL(map),     KERNEL(reduce), KERNEL(matmul), KERNEL(discount)};

}  // namespace

const Kernel* find_kernel(const std::string& name) {
  for (const Kernel& kernel : kernels) {
    if (kernel.name == name) return &kernel;
  }
  return nullptr;
}

}  // namespace sim
