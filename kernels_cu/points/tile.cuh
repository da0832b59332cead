// Cuts each level into tiles of pixels, and finds the points that have a tap in a tile.
//
// The GPU cuts them, since the host may not know the shapes. A level with more points to a pixel
// has smaller tiles.
//
// Macros, from _cuda/points.py, beside those of points.cuh:
//   TILE_POINTS                the most that a tile is expected to hold
//   LEAST_PIXELS, MOST_PIXELS  bounds on a tile's area, which like its sides are powers of two
//   AHEAD                      the locations whose loads are in flight together
#pragma once

#include "points.cuh"

// A tile has (height + 1) · (width + 1) cells. However thin its level is, this keeps them within
// the CELL_BITS of few.cu.
constexpr int LONGEST_SIDE_BITS = 6;

// Returns the bits of the least power of two that is at least `n`.
DEVICE int bits_for(int32 n) { return 32 - __clz(n - 1); }

// Describes the pixels that a block owns. It lies in shared memory.
struct __align__(16) Tile {
  Level level;
  int32 top, left, height, width, width_bits;
  int32 first_point, points;  // the level's, of one query
  uint32 inverse;             // 2^30 over `points`
  int32 tiles;                // of all levels

  // Finds tile `number`, or sets only `tiles` if there is none. The whole block calls it, after
  // `levels.read`.
  DEVICE void find(const PointsParams& p, const Levels& levels, int32 number) {
    if (const int lane = threadIdx.x; lane < WARP) {
      const bool is_real = lane < (levels.are_wrong ? 1 : p.shapes.levels);
      const Level own = levels.at[is_real ? lane : 0];
      const int32 first = lane ? levels.at[lane - 1].end_point : 0;
      const int32 count = is_real && !levels.are_wrong ? own.end_point - first : 0;
      const float fitting =
          __fdividef(float(own.height * own.width) * TILE_POINTS, float(count * p.queries + 1));
      // A tile is nearly square, unless its level is thin.
      const int bits = 31 - __clz(int32(clamp<float>(fitting, LEAST_PIXELS, MOST_PIXELS)));
      const int wanted = greater((bits + 1) / 2, bits - bits_for(own.height));
      const int x_bits = lesser(wanted, lesser(bits_for(own.width), LONGEST_SIDE_BITS));
      const int y_bits = lesser(bits - x_bits, LONGEST_SIDE_BITS);
      const uint32 across = (own.width - 1 >> x_bits) + 1;
      const int32 own_tiles = is_real ? across * ((own.height - 1 >> y_bits) + 1) : 0;
      const int32 end = running_sum(own_tiles), all = __shfl_sync(ALL_LANES, end, WARP - 1);
      if (lane == 0) tiles = all;
      // The coarse levels come last and have the fullest tiles, so they start first.
      if (const uint32 index = all - 1 - number - (end - own_tiles); index < own_tiles) {
        level = own, first_point = first, points = count, width_bits = x_bits;
        inverse = (1u << 30) / greater(count, 1) + 1;
        top = index / across << y_bits, left = index % across << x_bits;
        height = lesser(1 << y_bits, own.height - top),
        width = lesser(1 << x_bits, own.width - left);
      }
    }
    __syncthreads();
  }

  DEVICE bool is_reached_from(Location location) const {
    const Real x = Axis::position(convert<Real>(location[0]), level.width);
    const Real y = Axis::position(convert<Real>(location[1]), level.height);
    return (x >= Real(left - 1)) & (x < Real(left + width)) & (y >= Real(top - 1)) &
           (y < Real(top + height));
  }
};

// Fills a warp's queue with the numbers of points that reach a tile, and returns how many those
// are. `next` is this lane's next among the level's points, of which there are fewer than 2^15.
DEVICE int collect(const PointsParams& p, const Head& head, const Tile tile, int32& next,
                   int32* queue, int room) {
  const int32 count = p.queries * tile.points, lane = threadIdx.x % WARP;
  int queued = 0;
  while (next - lane < count) {
    Location locations[AHEAD];
    int32 numbers[AHEAD];
#pragma unroll
    for (int n = 0; n < AHEAD; ++n) {
      const int32 index = lesser(next + n * THREADS, count - 1),
                  query = __umulhi(4 * index, tile.inverse);
      const int32 point = tile.first_point + index - query * tile.points;
      locations[n] = head.location(p, query, point),
      numbers[n] = query * int32(p.points.value) + point;
    }
#pragma unroll
    for (int n = 0; n < AHEAD; ++n, next += THREADS) {
      const bool is_hit = tile.is_reached_from(locations[n]) & (next < count);
      const uint32 hits = __ballot_sync(ALL_LANES, is_hit);
      if (queued + __popc(hits) > room) return queued;
      if (is_hit) queue[queued + __popc(hits & lanes_before())] = numbers[n];
      queued += __popc(hits);
    }
  }
  return queued;
}
