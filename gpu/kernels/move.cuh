// Gather and scatter.
//
// A column's batch is cut into units, the widest accesses that its alignment allows, and the units into
// tiles that ignore where rows end. A block moves a tile at a time. So neighbouring threads touch
// neighbouring bytes, and the work is spread evenly whether rows are one byte or a gigabyte.
#pragma once
#include "thread.cuh"

// As unitsPerThread in move.go.
constexpr int units_per_thread = 4;

// Where a column's slots come from, as choice in move.go. Only a draw has the last two.
enum Choice : u32 { FromList, FirstSteps, LastSteps };

// As column in move.go.
struct Column {
  u64 first_tile;
  u64 ring, stride, batch;
  u64 slots, picks;  // offsets from the start of the table
  u64 units_per_row, units;
  u16 unit_size;
  bool has_picks, bools;  // only in a scatter; the unit of bools is a byte
  Choice choice;
};

// Gives each column the slots in its list.
struct Listed {
  u64 table;

  __device__ int slot(const Column& column, u64 row) const { return load<int>(table + column.slots + 4 * row); }
};

template <class Unit, bool to_ring, class Slots>
__device__ inline void move_tile(u64 table, const Column& column, const Slots& slots, u64 first) {
  u64 in_ring[units_per_thread];  // 0 for a slot of -1, or past the column's end
  u64 source[units_per_thread];
  Unit values[units_per_thread];
  // All the loads come before any store, so that they are in flight together.
#pragma unroll
  for (int i = 0; i < units_per_thread; i++) {
    u64 unit = first + i * blockDim.x;
    in_ring[i] = source[i] = 0;
    if (unit >= column.units) continue;
    u64 row = unit / column.units_per_row, offset = (unit - row * column.units_per_row) * sizeof(Unit);
    int slot = slots.slot(column, row);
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

// Finds the column that a tile belongs to, by binary search on first_tile.
__device__ inline Column column_of(u64 tile, u64 table, u64 columns) {
  u64 low = 0, high = columns;
  while (high - low > 1) {
    u64 middle = (low + high) / 2;
    if (load<u64>(table + middle * sizeof(Column)) <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return load<Column>(table + low * sizeof(Column));
}

template <bool to_ring, class Slots> __device__ inline void move_tiles(u64 table, u64 columns, u64 tiles, const Slots& slots) {
  for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    Column column = column_of(tile, table, columns);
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

// `table` is the address of the launch's descriptors: the columns, then their lists of slots and picks.
extern "C" __global__ void gather(u64 table, u64 columns, u64 tiles) { move_tiles<false>(table, columns, tiles, Listed{table}); }
extern "C" __global__ void scatter(u64 table, u64 columns, u64 tiles) { move_tiles<true>(table, columns, tiles, Listed{table}); }
