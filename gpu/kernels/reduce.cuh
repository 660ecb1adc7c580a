#pragma once
#include "op.cuh"

// Folds in [outer, length, inner] into out [outer, parts, inner], which has `count` elements.
// A part is `run` consecutive elements. That keeps their order, so over two passes Min and Max still give the first of equal values.
// Mean divides by `divisor`.
extern "C" __global__ void reduce(u64 op, u64 in_dtype, u64 out_dtype, u64 count, u64 out, u64 in, u64 length,
                                  u64 inner, u64 parts, u64 run, u64 divisor) {
  DType t = DType(in_dtype);
  for (u64 i = thread_number(); i < count; i += thread_count()) {
    u64 row = i / inner, first = row % parts * run;
    u64 steps = length - first < run ? length - first : run;
    u64 start = (row / parts * length + first) * inner + i % inner;
    u64 total = 0;
#pragma unroll 1
    for (u64 step = 0; step < steps; step++) {
      u64 x = load_word(t, in, start + step * inner);
      if (op == Add || op == Mean) {
        total = sum(t, total, x);
      } else if (step == 0) {
        total = x;
      } else {
        total = op == Min ? least(t, total, x) : greatest(t, total, x);
      }
    }
    if (op == Mean) total = word_of(real(total) / double(divisor));
    store_word(DType(out_dtype), out, i, total);
  }
}
