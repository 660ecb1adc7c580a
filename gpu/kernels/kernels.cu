// Every kernel. kernels.ptx is compiled from this file, and the simulated driver includes it.
//
// A kernel takes only 64-bit arguments, reaches memory only through load, store and set_bits, uses no barrier,
// and is right for any number of blocks.
#include "conversion.cuh"
#include "discount.cuh"
#include "draw.cuh"
#include "map.cuh"
#include "match.cuh"
#include "matmul.cuh"
#include "move.cuh"
#include "reduce.cuh"
