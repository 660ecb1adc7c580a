// Compares each frame of a batch with its candidates. Candidate j is frame j of the same row, if that comes earlier,
// and candidate per_row + j is frame j of the previous row. See device.Frames.
//
// A thread takes one unit of one frame, and compares it with the same unit of every candidate. So neighbouring
// threads read neighbouring bytes. Each frame has a bit for each candidate, which any thread sets if they differ.
#pragma once
#include "thread.cuh"

// As frameBatch in match.go. The three lists are given by their offsets from it.
struct FrameBatch {
  u64 width, depth, per_row, stored_rows, ring;
  u64 stacks, stored, previous;
  u64 differs, words;  // the bits, in that many u32 for each frame
};

__device__ inline bool same(Vector a, Vector b) { return a.low == b.low && a.high == b.high; }
template <class Unit> __device__ inline bool same(Unit a, Unit b) { return a == b; }

__device__ inline u64 frame_address(u64 table, const FrameBatch& b, u64 row, u32 frame) {
  if (row < b.stored_rows) return b.ring + load<int>(table + b.stored + 4 * (row * b.per_row + frame)) * b.width;
  u32 stack = frame / u32(b.depth);
  return load<u64>(table + b.stacks + 8 * stack) + ((row - b.stored_rows - stack) * b.depth + frame) * b.width;
}

template <class Unit> __device__ inline void compare_units(u64 table, u64 units) {
  const FrameBatch b = load<FrameBatch>(table);
  const u64 units_per_frame = b.width / sizeof(Unit);
  for (u64 i = thread_number(); i < units; i += thread_count()) {
    u64 index = i / units_per_frame, offset = (i - index * units_per_frame) * sizeof(Unit);
    u64 in_batch = index / b.per_row, row = b.stored_rows + in_batch;
    u32 frame = u32(index - in_batch * b.per_row), per_row = u32(b.per_row);
    int previous = load<int>(table + b.previous + 4 * in_batch);
    u32 candidates = previous < 0 ? frame : 2 * per_row;
    Unit own = load<Unit>(frame_address(table, b, row, frame) + offset);
    for (u32 first = 0; first < candidates; first += 32) {
      u64 word = b.differs + 4 * (index * b.words + first / 32);
      u32 known = load<u32>(word), found = 0;  // skip pairs already known to differ; a stale read only skips fewer
      for (u32 c = first; c < candidates && c < first + 32; c++) {
        u32 bit = 1U << (c - first);
        if ((frame <= c && c < per_row) || (known & bit)) continue;
        u64 other = c < per_row ? frame_address(table, b, row, c) : frame_address(table, b, previous, c - per_row);
        if (!same(own, load<Unit>(other + offset))) found |= bit;
      }
      if (found) set_bits(word, found);
    }
  }
}

// The table holds a FrameBatch and its lists. The batch's frames have `units` units of `unit_size` bytes in all.
extern "C" __global__ void match(u64 table, u64 unit_size, u64 units) {
  switch (unit_size) {
    case 16: return compare_units<Vector>(table, units);
    case 8: return compare_units<u64>(table, units);
    case 4: return compare_units<u32>(table, units);
    case 2: return compare_units<u16>(table, units);
    default: return compare_units<u8>(table, units);
  }
}
