// Sorts each head's entries by bucket, stably, and finds where each starts: (heads, count) entries.
//
// One pass of the radix sort orders them by eight bits. A block owns a tile of a head's list, and a
// warp OWNED consecutive rows of 32 entries in it. `points_count` and `points_scan` first tell
// each tile where its digits go. For the first pass list.cu has done the counting.
//
// Macros, from _cuda/points.py:
//   OWNED    the entries of a thread
//   THREADS  one for each digit
#include "entries.cuh"
#include "ranks.cuh"

struct SortParams {
  const Entry* source;
  Entry* target;
  int32* counts;  // (heads, tiles + 1, DIGITS). The last row has the totals.
  int32* starts;  // (heads, buckets)
  int64 first_block;
  Divisor tiles;
  int32 count, buckets, shift;
};

struct Tile {
  int64 head;
  int32 number, first;  // `first` is this thread's first entry
  Entry entries[OWNED];

  DEVICE explicit Tile(const SortParams& p) : head(p.first_block + blockIdx.x) {
    number = int32(p.tiles.divmod(head));
    first = (number * WARPS + threadIdx.x / WARP) * WARP * OWNED + threadIdx.x % WARP;
#pragma unroll
    for (int n = 0; n < OWNED; ++n) {
      entries[n] = load(p.source + head * p.count + lesser(first + n * WARP, p.count - 1));
    }
  }
  DEVICE int32* counts(const SortParams& p, int64 tile) const {
    return p.counts + (head * (p.tiles.value + 1) + tile) * DIGITS + threadIdx.x;
  }
  DEVICE int digit(const SortParams& p, int n) const {
    return entries[n].bucket >> p.shift & (DIGITS - 1);
  }

  // Counts each warp's digits, and returns how many equal digits precede each entry in its warp.
  DEVICE Pack<int32, OWNED> rank(const SortParams& p, int32 (&of_warps)[WARPS][DIGITS]) const {
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) of_warps[warp][threadIdx.x] = 0;
    __syncthreads();
    Pack<int32, OWNED> ranks = {};
#pragma unroll
    for (int n = 0; n < OWNED; ++n) {
      const bool is_there = first + n * WARP < p.count;
      const uint32 peers = __ballot_sync(ALL_LANES, is_there) & lanes_alike<8>(digit(p, n));
      ranks[n] = rank_in_warp(of_warps[threadIdx.x / WARP], true, digit(p, n), peers);
    }
    __syncthreads();
    return ranks;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) points_count(const SortParams p) {
  const Tile tile(p);
  *tile.counts(p, tile.number) = count_digits<OWNED>(
      [&](int n) { return tile.first + n * WARP < p.count ? tile.digit(p, n) : -1; });
}

// A block owns a head, and replaces each count with the sum of the earlier tiles'.
extern "C" __global__ void __launch_bounds__(THREADS) points_scan(const SortParams p) {
  const int32 tiles = int32(p.tiles.value);
  int32* counts = p.counts + (p.first_block + blockIdx.x) * (tiles + 1) * DIGITS + threadIdx.x;
  int32 total = 0;
  constexpr int AT_ONCE = 64;
  for (int32 first = 0; first < tiles; first += AT_ONCE) {
    int32 some[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n)
      some[n] = first + n < tiles ? counts[int64(first + n) * DIGITS] : 0;
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n) {
      if (first + n < tiles) counts[int64(first + n) * DIGITS] = total;
      total += some[n];
    }
  }
  counts[int64(tiles) * DIGITS] = total;
}

extern "C" __global__ void __launch_bounds__(THREADS) points_sort(const SortParams p) {
  __shared__ int32 places[WARPS][DIGITS], of_warp[WARPS];
  const Tile tile(p);
  int32 place = *tile.counts(p, tile.number);
  const int32 total = *tile.counts(p, p.tiles.value);
  const auto ranks = tile.rank(p, places);
  const int own_warp = threadIdx.x / WARP;
  const int32 through = running_sum(total);
  if (threadIdx.x % WARP == WARP - 1) of_warp[own_warp] = through;
  __syncthreads();
  place += through - total;
  for (int warp = 0; warp < own_warp; ++warp) place += of_warp[warp];
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
    const int32 count = places[warp][threadIdx.x];
    places[warp][threadIdx.x] = place;
    place += count;
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    if (tile.first + n * WARP >= p.count) break;
    p.target[tile.head * p.count + places[own_warp][tile.digit(p, n)] + ranks[n]] = tile.entries[n];
  }
}

// A warp owns a bucket. Each step of its search divides the range by 32.
extern "C" __global__ void __launch_bounds__(THREADS) points_starts(const SortParams p) {
  const int64 own = (p.first_block + blockIdx.x) * WARPS + threadIdx.x / WARP;
  const Entry* list = p.source + own / p.buckets * p.count;
  const int32 bucket = int32(own % p.buckets);
  int32 start = 0;
  for (int bits = (31 - __clz(p.count)) / 5 * 5; bits >= 0; bits -= 5) {
    const int64 last = start + (int64(threadIdx.x % WARP + 1) << bits) - 1;
    const bool is_before = last < p.count && load(list + last).bucket < bucket;
    start += __popc(__ballot_sync(ALL_LANES, is_before)) << bits;
  }
  if (threadIdx.x % WARP == 0) p.starts[own] = start;
}
