// Sorts each head's entries by cell, stably, and finds each cell's range: (heads, count) entries.
//
// One pass of the radix sort orders them by eight bits. A block owns a tile of a head's list, and a
// warp OWNED consecutive rows of 32 entries in it. Where a list has several tiles, `points_count`
// and `points_scan` first tell each where its digits go.
//
// Macros, from points/engine.py:
//   OWNED    the entries of a thread
//   THREADS  one for each digit
#include "../common/collective.cuh"
#include "entries.cuh"

constexpr int DIGITS = 256, WARPS = THREADS / WARP;
static_assert(THREADS == DIGITS);

struct SortParams {
  const Entry* source;
  Entry* target;
  int32* counts;  // (heads, tiles + 1, DIGITS), or null with one tile. The last row has the totals.
  Range* ranges;  // (heads, cells), zeroed
  int64 first_block;
  Divisor tiles;
  int32 count, cells, shift;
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
    return entries[n].cell >> p.shift & (DIGITS - 1);
  }

  // Each warp's count of each digit, and how many equal digits precede each entry in its warp.
  DEVICE Pack<int32, OWNED> rank(const SortParams& p, int32 (&of_warps)[WARPS][DIGITS]) const {
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) of_warps[warp][threadIdx.x] = 0;
    __syncthreads();
    Pack<int32, OWNED> ranks = {};
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int n = 0; n < OWNED; ++n) {
      const bool is_there = first + n * WARP < p.count;
      uint32 equal = __ballot_sync(ALL_LANES, is_there);
      if (!equal) break;
#pragma unroll
      for (int bit = 1; bit < DIGITS; bit *= 2) {
        const uint32 set = __ballot_sync(ALL_LANES, digit(p, n) & bit);
        equal &= digit(p, n) & bit ? set : ~set;
      }
      int32& count = of_warps[threadIdx.x / WARP][digit(p, n)];
      ranks[n] = count + __popc(equal & ((1u << lane) - 1));
      __syncwarp();
      if (equal >> lane == 1) count = ranks[n] + 1;
      __syncwarp();
    }
    __syncthreads();
    return ranks;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) points_count(const SortParams p) {
  __shared__ int32 counts[DIGITS];
  const Tile tile(p);
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    // Neighbours mostly agree in their high bits, and would queue at one counter.
    const bool is_there = tile.first + n * WARP < p.count;
    const int digit = tile.digit(p, n), common = __shfl_sync(ALL_LANES, digit, 0);
    const uint32 agreeing = __ballot_sync(ALL_LANES, is_there && digit == common);
    const bool is_first = threadIdx.x % WARP == 0;
    if (is_there && (is_first || digit != common))
      atomicAdd(counts + digit, is_first ? __popc(agreeing) : 1);
  }
  __syncthreads();
  *tile.counts(p, tile.number) = counts[threadIdx.x];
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
  int32 place = p.counts ? *tile.counts(p, tile.number) : 0;
  int32 total = p.counts ? *tile.counts(p, p.tiles.value) : 0;
  const auto ranks = tile.rank(p, places);
  const int own_warp = threadIdx.x / WARP;
  if (!p.counts) {
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += places[warp][threadIdx.x];
  }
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

extern "C" __global__ void __launch_bounds__(THREADS) points_ranges(const SortParams p) {
  const Tile tile(p);
  const Entry* list = p.source + tile.head * p.count;
  Range* ranges = p.ranges + tile.head * p.cells;
  int32 earlier[OWNED];
#pragma unroll
  for (int n = 0; n < OWNED; ++n)
    earlier[n] = load(&list[clamp(tile.first + n * WARP - 1, 0, p.count - 1)].cell);
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    const int32 at = tile.first + n * WARP, cell = tile.entries[n].cell;
    if (at < p.count && cell != earlier[n]) {
      ranges[earlier[n]].end = at;
      if (cell < p.cells) ranges[cell].begin = at;
    }
    if (at == p.count - 1 && cell < p.cells) ranges[cell].end = p.count;
  }
}
