// Merges the sorted tiles, and tabulates the boxes by rank.
//
// A lane owns a box. A block's warps share the other tiles, in each of which a binary search counts
// the boxes that come before it.
//
// Macros: those of candidates.cuh, and
//   TILE  boxes that were sorted together, a power of two
#include "candidates.cuh"

// Finite, and never -0, since clashes.cu reads the sign of their differences.
DEVICE Bounds bounds_of(const Record& box) {
  constexpr float MOST = 3e38f;
#if ROTATED
  const Real c = fabs(box[4]) * Real(1 + SLACK), s = fabs(box[5]) * Real(1 + SLACK);
  const Real across = box[2] * c + box[3] * s, down = box[3] * c + box[2] * s;
  const Pack<Real, 4> edges = {box[0] - across, box[1] - down, box[0] + across, box[1] + down};
  const bool has_area = box[2] > 0 && box[3] > 0;
#else
  const Record& edges = box;
  const bool has_area = box[2] > box[0] && box[3] > box[1];
#endif
  if (!has_area || is_bad(box)) return {MOST, MOST, -MOST, -MOST};
  Bounds bounds;
#pragma unroll
  for (int n = 0; n < 4; ++n) bounds[n] = add(clamp(float(edges[n]), -MOST, MOST), 0.f);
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
      if (p.groups.first) group = key_of(p.groups, index, is_dropped);
      key_of(p.scores, index, is_dropped);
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
    store_pack(p.bounds + int64(rank) * 4, bounds_of(box));
  }
}
