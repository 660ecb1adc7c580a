// Gather and scatter.
//
// A column's batch is cut into units, the widest accesses that its alignment allows, and the units into
// tiles that ignore where rows end. A block moves a tile at a time. So neighbouring threads touch
// neighbouring bytes, and the work is spread evenly whether rows are one byte or a gigabyte.
#pragma once
#include "thread.cuh"

// As unitsPerThread in move.go.
constexpr int units_per_thread = 4;

// A gather waits for memory, so it needs many threads. This keeps its registers few enough for a multiprocessor to run
// five blocks of blockThreads, in launch.go.
#define GATHER_BOUNDS __launch_bounds__(256, 5)

// Where a column's slots come from, as choice in move.go. Only a draw has the last two.
enum Choice : u8 { FromList, FromExtents, FirstSteps, LastSteps };

// As column in move.go.
struct Column {
  u64 first_tile;
  u64 ring, stride, batch;
  u64 slots, picks;  // offsets from the start of the table
  u64 units_per_row, units;
  u32 extents;  // how many there are at `slots`, with FromExtents
  u8 unit_size;
  bool has_picks, bools;  // only in a scatter; the unit of bools is a byte
  Choice choice;
};

// Gives each column the slots in its list.
struct Listed {
  u64 table;

  __device__ int slot(const Column& column, u64 row) const { return load<int>(table + column.slots + 4 * row); }
};

// Consecutive rows of a batch, which lie in consecutive slots unless slot is -1. As listExtents in move.go writes it.
struct Extent {
  u64 first_row;
  int slot;
  u32 count;
};

// Finds the last of some entries whose key, which is their first 8 bytes, is at most `key`.
template <class Entry> __device__ inline Entry search(u64 entries, u64 count, u64 key) {
  u64 low = 0, high = count;
  while (high - low > 1) {
    u64 middle = (low + high) / 2;
    if (load<u64>(entries + middle * sizeof(Entry)) <= key) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return load<Entry>(entries + low * sizeof(Entry));
}

// Gives a row's slot in a column with extents. A thread's next row is often in the same extent, so it keeps that in `last`.
__device__ inline int slot_in_extents(u64 table, const Column& column, u64 row, Extent& last) {
  if (row - last.first_row >= last.count) last = search<Extent>(table + column.slots, column.extents, row);
  return last.slot < 0 ? -1 : last.slot + int(row - last.first_row);
}

template <class Unit, bool to_ring, class Slots>
__device__ inline void move_tile(u64 table, const Column& column, const Slots& slots, u64 first) {
  u64 in_ring[units_per_thread];  // 0 for a slot of -1, or past the column's end
  u64 source[units_per_thread];
  Unit values[units_per_thread];
  Extent extent{};
  // All the loads come before any store, so that they are in flight together.
#pragma unroll
  for (int i = 0; i < units_per_thread; i++) {
    u64 unit = first + i * blockDim.x;
    in_ring[i] = source[i] = 0;
    if (unit >= column.units) continue;
    u64 row = unit / column.units_per_row, offset = (unit - row * column.units_per_row) * sizeof(Unit);
    int slot = column.choice == FromExtents ? slot_in_extents(table, column, row, extent) : slots.slot(column, row);
    if (slot >= 0) in_ring[i] = column.ring + slot * column.stride + offset;
    if (to_ring && column.has_picks) row = load<int>(table + column.picks + 4 * row);
    source[i] = to_ring ? column.batch + row * column.units_per_row * sizeof(Unit) + offset : in_ring[i];
  }
#pragma unroll
  for (int i = 0; i < units_per_thread; i++) {
    values[i] = Unit{};
    if (in_ring[i]) values[i] = load<Unit>(source[i]);
  }
#pragma unroll
  for (int i = 0; i < units_per_thread; i++) {
    u64 unit = first + i * blockDim.x;
    if constexpr (to_ring && sizeof(Unit) == 1) {
      if (column.bools) values[i] = values[i] != 0;
    }
    if (to_ring && in_ring[i]) store(in_ring[i], values[i]);
    if (!to_ring && unit < column.units) store(column.batch + unit * sizeof(Unit), values[i]);
  }
}

template <bool to_ring, class Slots> __device__ inline void move_tiles(u64 table, u64 columns, u64 tiles, const Slots& slots) {
  for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    Column column = search<Column>(table, columns, tile);
    u64 first = (tile - column.first_tile) * blockDim.x * units_per_thread + threadIdx.x;
    if (first >= column.units) continue;
    switch (column.unit_size) {
      case 16: move_tile<Vector, to_ring>(table, column, slots, first); break;
      case 8: move_tile<u64, to_ring>(table, column, slots, first); break;
      case 4: move_tile<u32, to_ring>(table, column, slots, first); break;
      case 2: move_tile<u16, to_ring>(table, column, slots, first); break;
      default: move_tile<u8, to_ring>(table, column, slots, first);
    }
  }
}

// `table` is the address of the launch's descriptors: the columns, then their lists of slots, extents and picks.
extern "C" __global__ void GATHER_BOUNDS gather(u64 table, u64 columns, u64 tiles) {
  move_tiles<false>(table, columns, tiles, Listed{table});
}
extern "C" __global__ void scatter(u64 table, u64 columns, u64 tiles) { move_tiles<true>(table, columns, tiles, Listed{table}); }
