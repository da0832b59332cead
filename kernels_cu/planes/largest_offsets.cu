// largest[k] = max |offsets[k, :]|, which bounds how far box k's bins can move. A NaN leaves its
// bin no samples, so it is passed over. A block owns a box, and a thread every THREADS-th offset.
// Macros, from plan_largest in _cuda/planes.py: REAL (the offsets' type), THREADS (in a block).
#include "../common/common.cuh"

struct LargestParams {
  const REAL* offsets;  // (K, per_box)
  REAL* largest;        // (K,)
  int64 per_box;
  int32 box_count;
};

extern "C" __global__ void __launch_bounds__(THREADS) largest_offsets(const LargestParams p) {
  __shared__ REAL of_warp[THREADS / WARP];
  for (int64 box = blockIdx.x; box < p.box_count; box += gridDim.x) {
    REAL largest = 0;
#pragma unroll 8
    for (int64 at = threadIdx.x; at < p.per_box; at += THREADS) {
      largest = greater(largest, fabs(load(p.offsets + box * p.per_box + at)));
    }
    for (int step = 1; step < WARP; step *= 2) {
      largest = greater(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    }
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = largest;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < THREADS / WARP; ++warp) largest = greater(largest, of_warp[warp]);
      p.largest[box] = largest;
    }
    __syncthreads();
  }
}
