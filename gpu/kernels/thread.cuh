// What a thread knows: its place in the grid, and memory by address.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The widest access.
struct alignas(16) Vector {
  u64 low, high;
};

// The simulated driver has its own load, store and set_bits, which check each access.
#ifdef __CUDACC__
template <class T> __device__ inline T* global(u64 address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}
template <class T> __device__ inline T load(u64 address) { return *global<T>(address); }
template <class T> __device__ inline void store(u64 address, T value) { *global<T>(address) = value; }
__device__ inline void set_bits(u64 address, u32 bits) { atomicOr(global<u32>(address), bits); }
#endif

__device__ inline u64 thread_number() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline u64 thread_count() { return u64(gridDim.x) * blockDim.x; }
