// Uniform draws, and the n-step transitions that begin at them. See Draw in package device.
#pragma once
#include "element.cuh"
#include "move.cuh"

// As Terminal in package device.
constexpr int terminal = -2;

// Any thread can work out any row of a draw from these.
struct Draw {
  u64 key, count, first, capacity;

  // As Key.Below in package random. count has 31 bits, so the product's upper half takes two multiplications.
  __device__ u64 rank(u64 row) const {
    u64 z = key + (row + 1) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
    z ^= z >> 31;
    return ((z >> 32) * count + (u32(z) * count >> 32)) >> 32;
  }

  __device__ int slot(u64 row) const {
    u64 at = first + rank(row);
    return int(at < capacity ? at : at - capacity);
  }
};

// Gives each column the slots that it has chosen.
struct Chosen {
  Listed list;
  Draw draw;
  u64 lasts;

  __device__ int slot(const Column& column, u64 row) const {
    if (column.choice == FirstSteps) return draw.slot(row);
    return column.choice == LastSteps ? load<int>(lasts + 4 * row) : list.slot(column, row);
  }
};

// As DiscountOf in package device.
__device__ inline float discount_of(double gamma, u64 steps) {
  double power = 1;
  for (; steps; steps >>= 1) {
    if (steps & 1) power *= gamma;
    gamma *= gamma;
  }
  return float(power);
}

// Follows the links of `rows` transitions, and writes their last slots. It also writes their discounts unless that
// address is 0, and their returns, of `width` elements each. A thread takes one element, or a whole row if width is 0.
extern "C" __global__ void walk(u64 rows, u64 key, u64 count, u64 first, u64 capacity, u64 links, u64 most, u64 gamma, u64 lasts,
                                u64 discounts, u64 dtype, u64 width, u64 rewards, u64 stride, u64 returns) {
  Draw draw{key, count, first, capacity};
  u64 per_row = width ? width : 1;
  for (u64 i = thread_number(); i < rows * per_row; i += thread_count()) {
    u64 row = i / per_row, element = i - row * per_row, steps = 0;
    int slot, next = draw.slot(row);
    double sum = 0, factor = 1;
#pragma unroll 1
    do {
      slot = next;
      next = load<int>(links + 4 * u64(slot));
      if (width) sum += factor * real(load_word(DType(dtype), rewards + slot * stride, element));
      factor *= real(gamma);
    } while (++steps < most && next >= 0);
    if (width) store_word(DType(dtype), returns, i, word_of(sum));
    if (element > 0) continue;
    store(lasts + 4 * row, slot);
    if (discounts) store(discounts + 4 * row, next == terminal ? 0.f : discount_of(real(gamma), steps));
  }
}

// As gather, but a column may take the drawn rows or their last steps. It also writes their ids, unless that address is 0.
extern "C" __global__ void GATHER_BOUNDS draw(u64 table, u64 columns, u64 tiles, u64 rows, u64 key, u64 count, u64 first,
                                              u64 capacity, u64 lasts, u64 first_id, u64 ids) {
  Chosen chosen{{table}, {key, count, first, capacity}, lasts};
  move_tiles<false>(table, columns, tiles, chosen);
  for (u64 row = thread_number(); ids && row < rows; row += thread_count()) store(ids + 8 * row, first_id + chosen.draw.rank(row));
}
