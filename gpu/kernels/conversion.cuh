// Conversion of inputs, by the rules of tensor.Convert.
#pragma once
#include "op.cuh"

// As conversion in convert.go.
struct Conversion {
  u64 out, in, count;
  DType to, from;
};

__device__ inline bool is_infinite(u64 word) { return word << 1 == 0x7ffULL << 53; }

// Whether y, which is x converted, is x or its rounding.
__device__ inline bool survives(DType from, DType to, u64 x, u64 y) {
  if (is_float(to)) return !is_infinite(y) || (is_float(from) && is_infinite(x));
  if (!is_float(from)) return x == y && (is_signed(from) == is_signed(to) || i64(x) >= 0);
  // The greatest 64-bit integers round up to a float that is out of their range.
  return real(convert(to, Float64, y)) == real(x) && real(x) < power_of_two(64 - is_signed(to));
}

// An integer reaches bfloat16 by way of a double, which could round twice. The low bits that a double would lose are
// folded into one sticky bit, so the first step is exact and the second still sees that something was there.
__device__ inline u64 folded(DType t, u64 x) {
  bool is_large = (is_signed(t) && i64(x) < 0 ? 0 - x : x) >> 53;
  return is_large && (x & 0x7ff) ? (x & ~0x7ffULL) | 0x800 : x;
}

// The table holds `conversions` of them. Unless misfit is 0, its byte is set if a value does not survive.
extern "C" __global__ void conversion(u64 table, u64 conversions, u64 misfit) {
  for (u64 n = 0; n < conversions; n++) {
    Conversion c = load<Conversion>(table + n * sizeof(Conversion));
    for (u64 i = thread_number(); i < c.count; i += thread_count()) {
      u64 x = load_word(c.from, c.in, i);
      if (c.from == Bool) x = x != 0;
      if (c.to == BFloat16 && !is_float(c.from)) x = folded(c.from, x);
      u64 bits = encode(c.to, convert(c.from, c.to, x)) & ~0ULL >> (64 - 8 * size_of(c.to));
      store_bits(c.to, c.out, i, bits);
      if (misfit && !survives(c.from, c.to, x, decode(c.to, bits))) store(misfit, u8(1));
    }
  }
}
