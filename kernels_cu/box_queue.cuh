// How a block finds, in ascending order, the boxes that concern it:
//
//   __shared__ BoxQueue<THREADS, 128> queue;
//   for (int32 cursor = 0; cursor < count;) {
//     const int found = queue.fill(cursor, count, [&](int32 box) { return touches(box); });
//     for (int i = 0; i < found; ++i) use(queue.boxes[i]);
//   }
#pragma once

#include "collective.cuh"

template <int threads, int capacity>
struct BoxQueue {
  static constexpr int WARPS = threads / WARP;
  // Boxes that a thread tests between barriers. Their loads are in flight together.
  static constexpr int DEPTH = WARPS <= 8 ? 4 : WARP / WARPS;

  int32 boxes[capacity];
  int32 counts[DEPTH * WARPS];

  // Queues the next wanted boxes of [cursor, end), advances `cursor` and returns their number.
  // The whole of a one-dimensional block calls it. It has a barrier before its first write to
  // `boxes` and after its last. `wanted` is quickest when it has no branch before a load.
  template <typename Test>
  DEVICE int fill(int32& cursor, int32 end, Test wanted) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int found = 0;
    while (cursor < end && found < capacity) {
      const int tested = lesser(end - cursor, DEPTH * threads);
      bool is_wanted[DEPTH];
      uint32 votes[DEPTH];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        const int at = d * threads + threadIdx.x;
        is_wanted[d] = wanted(cursor + lesser(at, tested - 1)) & (at < tested);
      }
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        votes[d] = __ballot_sync(ALL_LANES, is_wanted[d]);
        if (lane == 0) counts[d * WARPS + warp] = __popc(votes[d]);
      }
      __syncthreads();
      const int through = running_sum(lane < DEPTH * WARPS ? counts[lane] : 0);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        const int after_warp = found + __shfl_sync(ALL_LANES, through, d * WARPS + warp);
        const int slot = after_warp - __popc(votes[d] >> lane);
        if (is_wanted[d] && slot < capacity) boxes[slot] = cursor + d * threads + threadIdx.x;
      }
      found += __shfl_sync(ALL_LANES, through, WARP - 1);
      __syncthreads();
      cursor = found > capacity ? boxes[capacity - 1] + 1 : cursor + tested;
    }
    return lesser(found, capacity);
  }
};
