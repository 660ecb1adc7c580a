#pragma once
#include "element.cuh"

// Sets the `count` elements of out [rows, width] to discounted sums of in's rows. ends holds a u64 for each row of out.
extern "C" __global__ void discount(u64 dtype, u64 count, u64 width, u64 out, u64 in, u64 ends, u64 gamma) {
  for (u64 i = thread_number(); i < count; i += thread_count()) {
    u64 row = i / width, column = i - row * width;
    u64 step = row ? load<u64>(ends + 8 * (row - 1)) : 0, end = load<u64>(ends + 8 * row);
    double sum = 0, factor = 1;
#pragma unroll 1
    for (; step < end; step++) {
      sum += factor * real(load_word(DType(dtype), in, step * width + column));
      factor *= real(gamma);
    }
    store_word(DType(dtype), out, i, word_of(sum));
  }
}
