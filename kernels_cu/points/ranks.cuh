// Sorts a block's items stably by counting, in shared memory. It reads the macro THREADS.
#pragma once

#include "../common/collective.cuh"

constexpr int WARPS = THREADS / WARP;

// Returns how many of the warp's items precede this one in its bin, or -1 if it has none, and adds
// the items to `counts`. `peers` are the lanes with an item in that bin. The whole warp calls it.
template <typename Count>
DEVICE int32 rank_in_warp(Count* counts, bool has_bin, int bin, uint32 peers) {
  const int32 rank = has_bin ? counts[bin] + __popc(peers & lanes_before()) : -1;
  __syncwarp();
  if (has_bin && peers >> threadIdx.x % WARP == 1) counts[bin] = rank + 1;
  __syncwarp();
  return rank;
}

// Holds each warp's count of the items in each bin, which `scan` turns into the position of its
// first.
template <int bins>
struct __align__(16) Ranks {
  static_assert(bins % (4 * WARP) == 0 && bins <= 4 * THREADS);
  uint16 of_warp[WARPS][bins];
  int32 totals[WARPS];

  DEVICE uint16* own() { return of_warp[threadIdx.x / WARP]; }

  // The whole warp calls this and `count`.
  DEVICE void clear() {
#pragma unroll
    for (int first = 0; first < bins; first += 4 * WARP) {
      store_pack(own() + first + threadIdx.x % WARP * 4, Pack<uint16, 4>{});
    }
    __syncwarp();
  }

  // Returns an item's rank in its bin, or -1. `alike` are the lanes with the same bin.
  DEVICE int32 count(bool is_listed, int bin, uint32 alike) {
    return rank_in_warp(own(), is_listed, bin, alike & __ballot_sync(ALL_LANES, is_listed));
  }

  // Returns the number of items, and writes each bin's. The whole block calls it after a barrier.
  // A thread owns four bins, in the four quarters of a word.
  DEVICE int scan(uint16* sizes) {
    const auto word = [](uint16* bin) { return reinterpret_cast<uint64*>(bin) + threadIdx.x; };
    constexpr uint64 QUARTERS = 0x0001000100010001;
    const bool has_bins = bins == 4 * THREADS || threadIdx.x < bins / 4;
    uint64 counts[WARPS], all = 0;
    int32 start = 0, total = 0;
    if (has_bins) {
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) all += counts[warp] = *word(of_warp[warp]);
      *word(sizes) = all;
      const int32 size = all * QUARTERS >> 48, through = running_sum(size);
      if (threadIdx.x % WARP == WARP - 1) totals[threadIdx.x / WARP] = through;
      start = through - size;
    }
    if (bins > 4 * WARP) __syncthreads();
#pragma unroll
    for (int warp = 0; bins > 4 * WARP && warp < bins / (4 * WARP); ++warp) {
      if (warp < threadIdx.x / WARP) start += totals[warp];
      total += totals[warp];
    }
    if (has_bins) {
      uint64 places = ((all << 16) + start) * QUARTERS;
#pragma unroll
      for (int warp = 0; warp < WARPS; places += counts[warp++]) *word(of_warp[warp]) = places;
    }
    __syncthreads();
    return bins > 4 * WARP ? total : totals[0];
  }
};
