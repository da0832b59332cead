// Sorts each tile of boxes by falling score, the lower index first among equals.
//
// SHARERS threads own a box, and count those of its tile that come before it.
//
// Macros: those of candidates.cuh, and
//   TILE     boxes that are sorted together
//   SHARERS  a power of two
#include "../common/collective.cuh"
#include "candidates.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) sort_tiles(const Candidates p) {
  constexpr int BOXES = THREADS / SHARERS;
  static_assert(TILE % BOXES == 0 && TILE % THREADS == 0);
  __shared__ uint64 keys[TILE];
  const int32 thread = threadIdx.x;
  for (int32 first = blockIdx.x * BOXES; first < p.count; first += gridDim.x * BOXES) {
    const int32 start = first / TILE * TILE, length = lesser(TILE, p.count - start);
    const auto row_of = [&](int n) { return start + lesser(n * THREADS + thread, length - 1); };
    bool has_nan;
    const auto loaded = keys_of<TILE / THREADS>(p.scores, row_of, has_nan);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < TILE / THREADS; ++n) keys[n * THREADS + thread] = loaded[n];
    __syncthreads();
    const int32 own = first - start + thread / SHARERS, earlier = lesser(own, length);
    const uint64 key = keys[lesser(own, length - 1)];
    int32 before = 0, n = thread % SHARERS;
#pragma unroll 8
    for (; n < earlier; n += SHARERS) before += keys[n] <= key;
#pragma unroll 8
    for (; n < length; n += SHARERS) before += keys[n] < key;
    before = warp_sum(before, SHARERS);
    if (own < length && thread % SHARERS == 0) {
      p.sorted_keys[start + before] = key;
      p.sorted_boxes[start + before] = start + own;
    }
  }
}
