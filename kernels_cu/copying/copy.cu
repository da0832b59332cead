// target[i] = TARGET(source[i]), from any strides to a dense array of the same shape.
//
// copy:      a thread owns WIDTH consecutive elements of the target.
// transpose: a block owns a TILE x TILE square, which it reads along the source's contiguous axis
//            (rows) and writes along the target's (columns).
//
// Macros, from plan_copy in _cuda/copying.py, beside WIDTH and TILE:
//   SOURCE, TARGET, OFFSET  the types of the two arrays, and of an index into them
//   AXES, THREADS           the axes left after merging, and the threads of a block
//   ALIGNED, SWAP_BYTES     the source's elements are aligned, or in the other byte order
//   BROADCAST               the source's innermost stride is 0
#include "../common/common.cuh"

constexpr int MAX_AXES = 6;

struct CopyParams {
  const uint8* source;
  TARGET* target;
  int64 count;  // the product of the sizes
  int64 columns, rows;
  int64 source_strides[MAX_AXES];  // in bytes
  int64 target_strides[MAX_AXES];  // in elements
  Divisor sizes[MAX_AXES];         // innermost first; in transpose the first two count tiles
};

template <int count>
DEVICE Pack<TARGET, count> fetch(const uint8* address) {
  Pack<SOURCE, count> values;
  if constexpr (ALIGNED) {
    values = load_pack<count>(reinterpret_cast<const SOURCE*>(address));
  } else {
    values = load_unaligned<Pack<SOURCE, count>>(address);
  }
  if constexpr (SWAP_BYTES) {
    constexpr int size = sizeof(SOURCE);
    const auto bytes = bit_cast<Pack<uint8, size * count>>(values);
    Pack<uint8, size * count> swapped;
#pragma unroll
    for (int i = 0; i < size * count; ++i) swapped[i] = bytes[i ^ (size - 1)];
    values = bit_cast<Pack<SOURCE, count>>(swapped);
  }
  return convert_pack<TARGET>(values);
}

extern "C" __global__ void __launch_bounds__(THREADS) copy(const CopyParams p) {
  for (OFFSET item = OFFSET(blockIdx.x) * THREADS + threadIdx.x; item < OFFSET(p.count);
       item += OFFSET(gridDim.x) * THREADS) {
    const uint8* source = p.source;
    OFFSET rest = item;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      source += (axis + 1 < AXES ? p.sizes[axis].divmod(rest) : rest) * p.source_strides[axis];
    }
    store_pack(p.target + item * WIDTH,
               BROADCAST ? filled_pack<WIDTH>(fetch<1>(source)[0]) : fetch<WIDTH>(source));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) transpose(const CopyParams p) {
  // An odd number of words (or of doubles) in a row spreads a column over all the banks.
  constexpr int PITCH = TILE + (sizeof(TARGET) < 4 ? 4 / sizeof(TARGET) : 1);
  constexpr int LINES = THREADS / TILE;
  __shared__ TARGET square[TILE][PITCH];
  const int along = threadIdx.x % TILE, line = threadIdx.x / TILE;

  for (OFFSET tile = blockIdx.x; tile < OFFSET(p.count); tile += gridDim.x) {
    OFFSET rest = tile;
    const OFFSET column = p.sizes[0].divmod(rest) * TILE, row = p.sizes[1].divmod(rest) * TILE;
    const uint8* source = p.source + column * p.source_strides[0] + row * p.source_strides[1];
    TARGET* target = p.target + column + row * p.target_strides[1];
#pragma unroll
    for (int axis = 2; axis < AXES; ++axis) {
      const OFFSET at = axis + 1 < AXES ? p.sizes[axis].divmod(rest) : rest;
      source += at * p.source_strides[axis];
      target += at * p.target_strides[axis];
    }
    const int columns = int(lesser<int64>(p.columns - column, TILE));
    const int rows = int(lesser<int64>(p.rows - row, TILE));

    // Reading the edge again in a partial tile keeps the loads free of branches.
    source += lesser(along, rows - 1) * sizeof(SOURCE);
#pragma unroll
    for (int i = 0; i < TILE; i += LINES) {
      const OFFSET offset = lesser(line + i, columns - 1) * OFFSET(p.source_strides[0]);
      square[line + i][along] = fetch<1>(source + offset)[0];
    }
    __syncthreads();
    if (along < columns) {
      const OFFSET stride = OFFSET(p.target_strides[1]);
#pragma unroll 4
      for (int at = line; at < rows; at += LINES) target[at * stride + along] = square[along][at];
    }
    __syncthreads();
  }
}
