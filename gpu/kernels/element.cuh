// Elements of a dtype that is chosen at run time.
//
// Arithmetic works on words. An integer's word is the integer extended to 64 bits, and a float's is
// the bits of the equal double. One copy of each op therefore serves every dtype.
#pragma once
#include "thread.cuh"

// Numbered as tensor.DType.
enum DType : u32 {
  Bool = 1, Uint8, Int8, Uint16, Int16, Uint32, Int32, Uint64, Int64, Float16, BFloat16, Float32, Float64
};

__device__ inline bool is_float(DType t) { return t >= Float16; }
__device__ inline bool is_signed(DType t) { return t == Int8 || t == Int16 || t == Int32 || t == Int64; }

__device__ inline u32 size_of(DType t) {
  constexpr u64 sizes = 0x8422'8844'2211'10;  // a hex digit for each dtype, from the right
  return sizes >> 4 * t & 15;
}

__device__ inline double real(u64 word) { return __longlong_as_double(i64(word)); }
__device__ inline u64 word_of(double x) { return u64(__double_as_longlong(x)); }
__device__ inline double power_of_two(int exponent) { return real(u64(1023 + exponent) << 52); }

__device__ inline u64 load_bits(DType t, u64 base, u64 index) {
  switch (size_of(t)) {
    case 1: return load<u8>(base + index);
    case 2: return load<u16>(base + 2 * index);
    case 4: return load<u32>(base + 4 * index);
    default: return load<u64>(base + 8 * index);
  }
}

__device__ inline void store_bits(DType t, u64 base, u64 index, u64 bits) {
  switch (size_of(t)) {
    case 1: return store(base + index, u8(bits));
    case 2: return store(base + 2 * index, u16(bits));
    case 4: return store(base + 4 * index, u32(bits));
    default: return store(base + 8 * index, bits);
  }
}

__device__ inline u64 widen_float16(u64 bits) {
  u64 sign = bits >> 15 << 63, magnitude = (bits & 0x7fff) << 42;
  if ((bits & 0x7c00) == 0x7c00) return sign | 0x7ffULL << 52 | magnitude;
  return sign | word_of(real(magnitude) * power_of_two(1023 - 15));
}

// Rounds once, to nearest even, to a 16-bit float with that many fraction bits and that exponent bias.
__device__ inline u64 narrow(u64 word, int fraction, int bias) {
  u64 sign = word >> 63 << 15, infinity = u64(2 * bias + 1) << fraction;
  double x = fabs(real(word));
  if (x != x) return infinity | 1 << (fraction - 1);
  int exponent = int(word >> 52 & 0x7ff) - 1023;
  if (exponent > bias) return sign | infinity;
  if (exponent < 1 - bias) exponent = 1 - bias;
  // steps is the significand with its leading one. Adding it puts that one into the exponent field, hence the - 1.
  u32 steps = u32(rint(x * power_of_two(fraction - exponent)));
  return sign | ((u32(exponent + bias - 1) << fraction) + steps);
}

__device__ inline u64 decode(DType t, u64 bits) {
  if (t == Float16) return widen_float16(bits);
  if (t == BFloat16) return word_of(__uint_as_float(u32(bits) << 16));
  if (t == Float32) return word_of(__uint_as_float(u32(bits)));
  u32 spare = 64 - 8 * size_of(t);
  return is_signed(t) ? u64(i64(bits << spare) >> spare) : bits;
}

// An integer's upper bits are left for store_bits to drop.
__device__ inline u64 encode(DType t, u64 word) {
  if (t == Float16 || t == BFloat16) return narrow(word, t == Float16 ? 10 : 7, t == Float16 ? 15 : 127);
  return t == Float32 ? __float_as_uint(float(real(word))) : word;
}

__device__ inline u64 load_word(DType t, u64 base, u64 index) { return decode(t, load_bits(t, base, index)); }

__device__ inline void store_word(DType t, u64 base, u64 index, u64 word) {
  store_bits(t, base, index, encode(t, word));
}
