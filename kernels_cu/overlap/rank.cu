// Merges the sorted tiles, and tabulates the boxes by rank.
//
// A lane owns a box. A block's warps share the other tiles, in each of which a binary search counts
// the boxes that come before it.
//
// Macros: those of candidates.cuh, and
//   TILE  boxes that were sorted together, a power of two
#include "candidates.cuh"

// Returns a box's bounds, or with a `threshold` its core: to clash, upright boxes must share that
// part of each side. Bounds are finite and never -0, since clashes.cu reads the signs of their
// differences.
DEVICE Bounds bounds_of(const Record& box, uint64 group, Real threshold) {
  constexpr float MOST = 3e38f, CELL = 2048;
#if ROTATED
  const Real c = fabs(box[4]) * Real(1 + SLACK), s = fabs(box[5]) * Real(1 + SLACK);
  const Real across = box[2] * c + box[3] * s, down = box[3] * c + box[2] * s;
  const Pack<Real, 4> edges = {box[0] - across, box[1] - down, box[0] + across, box[1] + down};
  const bool has_area = box[2] > 0 && box[3] > 0;
#else
  const Real share = threshold * Real(1 - SLACK), width = box[2] - box[0], height = box[3] - box[1];
  const Real across = width * share, down = height * share;
  const Pack<Real, 4> edges = {box[0] + across, box[1] + down, box[2] - across, box[3] - down};
  const bool has_area = width > 0 && height > 0;
#endif
  if (!has_area || is_bad(box)) return {MOST, MOST, -MOST, -MOST};
  // Each group moves to one of 256 cells, so most boxes of different groups fail the test of bounds
  // at no cost. Rounding keeps the order within a group, and so makes none of its own fail.
  const uint32 cell = uint32(group ^ group >> 32) * 0x9e3779b1u >> 24;
  Bounds bounds;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const float shift = float(n % 2 ? cell / 16 : cell % 16) * CELL;
    bounds[n] = add(clamp(float(edges[n]), -MOST, MOST), shift);
  }
  return bounds;
}

extern "C" __global__ void __launch_bounds__(THREADS) rank_boxes(const Candidates p) {
  constexpr int WARPS = THREADS / WARP;
  __shared__ int32 counts[WARPS][WARP];
  const int32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int32 tiles = (p.count - 1) / TILE + 1;
  for (int32 first = blockIdx.x * WARP; first < p.count; first += gridDim.x * WARP) {
    const int32 place = lesser(first + lane, p.count - 1), own_tile = first / TILE;
    const uint64 key = load(p.sorted_keys + place);
    Record box;
    uint64 group = 0;
    int32 before = 0, index = 0;
    bool is_dropped = false;
    if (warp == 0) {  // it reads the box while the others search
      index = load(p.sorted_boxes + place);
      const auto row_of = [=](int) { return index; };
      if (p.groups.first) group = keys_of<1>(p.groups, row_of, is_dropped)[0];
      keys_of<1>(p.scores, row_of, is_dropped);
      box = read_record(p.boxes, index, p.turn);
      is_dropped = (is_dropped || is_bad(box)) && !p.keeps_bad;
    } else {
      for (int32 other = warp - 1; other < tiles - 1; other += WARPS - 1) {
        const bool is_earlier = other < own_tile;
        const int32 start = (other + !is_earlier) * TILE, length = lesser(TILE, p.count - start);
        const auto comes_before = [&](int32 n) {
          const uint64 theirs = load(p.sorted_keys + start + lesser(n, length - 1));
          return n < length && (is_earlier ? theirs <= key : theirs < key);
        };
        int32 n = 0;
#pragma unroll
        for (int32 step = TILE / 2; step > 0; step /= 2) n += comes_before(n + step - 1) ? step : 0;
        before += n + comes_before(n);
      }
    }
    __syncthreads();
    counts[warp][lane] = before;
    __syncthreads();
    if (warp > 0 || first + lane >= p.count) continue;
    int32 rank = place % TILE;
#pragma unroll
    for (int32 n = 1; n < WARPS; ++n) rank += counts[n][lane];
    p.box_of_rank[rank] = index;
    p.group_keys[rank] = group;
    p.states[rank] = is_dropped ? DROPPED : 0;
    store_pack(p.records + int64(rank) * FIELDS, box);
    store_pack(p.bounds + int64(rank) * 4, bounds_of(box, group, 0));
    store_pack(p.cores + int64(rank) * 4, bounds_of(box, group, p.threshold.as<Real>()));
  }
}
