// What the kernels of deformable attention share: their parameters, the levels, and a point's
// place.
//
// A head is the D channels of one of an image's M heads. Each of its Q queries has T points. A
// group of LANES threads works on one query, pixel or chunk, with WIDTH channels in each lane. A
// slice is those LANES * WIDTH channels.
//
// Macros, from points/engine.py:
//   VALUE, GRAD, LOCATION, WEIGHT  the types of those arrays, and of their gradients
//   LANES, WIDTH, THREADS          as above, and the threads of a block
#pragma once

#include "../common/any_type.cuh"
#include "../common/collective.cuh"
#include "entries.cuh"

using Real = SumOf<VALUE>;
constexpr int MOST_LEVELS = 32, GROUPS = THREADS / LANES, SLICE = LANES * WIDTH;

struct Shapes {
  const uint8* table;  // (L, 2) on the GPU, or null for `sizes`
  int64 row_stride, column_stride;
  int32 type_code, levels;
  int32 sizes[2 * MOST_LEVELS];  // each level's height and width
  int32 end_point[MOST_LEVELS];
};

struct PointsParams {
  const VALUE* value;         // (N, S, M, D)
  const LOCATION* locations;  // (N, Q, M, T, 2)
  const WEIGHT* weights;      // (N, Q, M, T)
  const GRAD* grad;           // (N, Q, M, D)
  VALUE* out;                 // as `grad`, or in backward as `value`
  LOCATION* grad_locations;   // or null
  WEIGHT* grad_weights;       // or null
  Entry* entries;             // (N, M, Q * T), or null
  Range* ranges;              // (N, M, S)
  Real* partials;             // (N, M, chunks, 4, D)
  Divisor slices, heads, runs, points;
  int32 first_block, pixels, channels, queries, chunks, chunk_shift, rounds;
  Shapes shapes;
};

// A block has a run of GROUPS queries, pixels or chunks of one head, so that they share the L1
// cache.
struct Share {
  int32 image, head, run, channel;

  // Kernels that read a head's points in any order go head by head, so that those stay in L2.
  DEVICE explicit Share(const PointsParams& p, bool by_head = false) {
    int32 rest = p.first_block + blockIdx.x;
    channel = p.slices.divmod(rest) * SLICE + threadIdx.x % LANES * WIDTH;
    if (by_head) run = p.runs.divmod(rest);
    head = p.heads.divmod(rest);
    if (!by_head) run = p.runs.divmod(rest);
    image = rest;
  }
  // The number of this head in all of `rows` rows an image, such as the queries.
  DEVICE int64 at(const PointsParams& p, int32 rows, int32 row) const {
    return (uint64(uint32(image)) * uint32(rows) + uint32(row)) * uint32(p.heads.value) +
           uint32(head);
  }
};

struct Level {
  int32 height, width, start, end_point;
};

struct Levels {
  Level at[MOST_LEVELS];
  int32 are_wrong;

  // The whole block calls it. Wrong shapes leave a last level that every search ends at.
  DEVICE void read(const PointsParams& p) {
    if (const int level = threadIdx.x; level < WARP) {
      const Shapes& s = p.shapes;
      int32 height = s.sizes[2 * level], width = s.sizes[2 * level + 1];
      if (s.table && level < s.levels) {
        const auto sides = load_reals<double, 2>(
            [&](int n) { return s.table + level * s.row_stride + n * s.column_stride; },
            s.type_code);
        const auto whole = [](double n) {
          return n >= 1 && n <= 1 << 24 && n == int32(n) ? int32(n) : 0;
        };
        height = whole(sides[0]), width = whole(sides[1]);
      }
      const int64 area = level < s.levels ? int64(height) * width : 0, end = running_sum(area);
      const bool is_wrong =
          level < s.levels && (!area || (level == s.levels - 1 && end != p.pixels));
      const bool any = __any_sync(ALL_LANES, is_wrong);
      at[level] = any ? Level{1, p.pixels, 0, int32(p.points.value)}
                      : Level{height, width, int32(end - area), s.end_point[level]};
      if (level == 0) are_wrong = any;
    }
    __syncthreads();
  }
  DEVICE Level of_point(int32 point) const {
    int level = 0;
    while (point >= at[level].end_point) ++level;
    return at[level];
  }
  DEVICE Level of_pixel(int32 pixel) const {
    int level = 0;
    while (pixel >= at[level].start + at[level].height * at[level].width) ++level;
    return at[level];
  }
};

// A point along one axis: between the pixels `low` and `low + 1`. A NaN is off the level, and is
// kept in `fraction`.
struct Axis {
  int32 low;
  Real fraction;

  DEVICE Axis(Real location, int32 side) {
    Real position = sub(mul(location, Real(side)), Real(0.5));
    if (position < -2 || position > Real(side)) position = -2;
    const Real whole = round_down(position);
    low = int32(greater(whole, Real(-2)));
    fraction = position - whole;
  }
  DEVICE Real weight(int tap) const { return tap ? fraction : 1 - fraction; }
  DEVICE bool has(int tap, int32 side) const { return uint32(low + tap) < uint32(side); }
};

struct Point {
  Axis x, y;

  // The pixel of tap (dy, dx) = (tap / 2, tap % 2), or -1 off the level.
  DEVICE int32 pixel(const Level& level, int tap) const {
    const bool is_on = x.has(tap % 2, level.width) && y.has(tap / 2, level.height);
    return is_on ? level.start + (y.low + tap / 2) * level.width + x.low + tap % 2 : -1;
  }
  DEVICE int32 cell(const Level& level, int32 none) const {
    const bool is_on =
        uint32(x.low + 1) <= uint32(level.width) && uint32(y.low + 1) <= uint32(level.height);
    return is_on ? level.start + greater(y.low, 0) * level.width + greater(x.low, 0) : none;
  }
};

DEVICE Point locate(const PointsParams& p, int64 sample, const Level& level,
                    bool is_wrong = false) {
  const auto location = convert_pack<Real>(load_pack<2>(p.locations + 2 * sample));
  return {Axis(is_wrong ? not_a_number<Real>() : location[0], level.width),
          Axis(location[1], level.height)};
}

// Where a group keeps its nth point in shared memory: beside the other groups' of its warp, so that
// they read different banks.
DEVICE int slot(int n) {
  return threadIdx.x / WARP * WARP + n * (WARP / LANES) + threadIdx.x % WARP / LANES;
}

// A lane's channels of row `row` from `first`, or zeros for the row -1.
template <typename T>
DEVICE Pack<Real, WIDTH> load_row(const T* first, int32 row, int32 step) {
  // In unsigned bytes, the address takes one instruction.
  const auto* bytes =
      reinterpret_cast<const uint8*>(first) + uint64(uint32(row)) * uint32(step * sizeof(T));
  return convert_pack<Real>(load_or_zero<WIDTH>(reinterpret_cast<const T*>(bytes), row >= 0));
}

DEVICE void add_scaled(Pack<Real, WIDTH>& sums, Real weight, const Pack<Real, WIDTH>& terms) {
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) sums[c] += weight * terms[c];
}
