// Holds what the kernels of deformable attention and convolution share: their parameters, the
// levels, and a point's taps.
//
// A head is the D channels of one of an image's M heads. Each of its Q queries has T points. A
// group of LANES threads works on one query or pixel, with WIDTH channels in each lane. A
// slice is those LANES * WIDTH channels.
//
// Macros, from _cuda/points.py:
//   VALUE, GRAD, LOCATION, WEIGHT  the types of those arrays, and of their gradients
//   COLUMNS                        whether it is a convolution. `locations` and `weights` are then
//                                  its offsets and mask, and each point has a row of `grad`, as
//                                  _core/points.py describes.
//   ONE_SLICE                      whether a slice is exactly the head
//   LANES, WIDTH, THREADS          as above, and the threads of a block
#pragma once

#include "../common/any_type.cuh"
#include "../common/collective.cuh"
#include "entries.cuh"

using Real = SumOf<VALUE>;
using Sums = Pack<Real, WIDTH>;
constexpr int MOST_LEVELS = 32, GROUPS = THREADS / LANES, SLICE = LANES * WIDTH;

struct Shapes {
  const uint8* table;  // (L, 2) on the GPU, or null for `sizes`
  int64 row_stride, column_stride;
  int32 type_code, levels;
  int32 sizes[2 * MOST_LEVELS];  // each level's height and width
  int32 end_point[MOST_LEVELS];
};

// Says where a convolution's taps lie before they are moved. Each pair is y, then x.
struct Grid {
  Divisor width, kernel_width;
  int32 stride[2], padding[2], dilation[2];
  int32 first, plane;  // the output pixel of the first query, and how many an image has
};

struct PointsParams {
  const VALUE* value;         // (N, S, M, D)
  const LOCATION* locations;  // (N, Q, M, T, 2)
  const WEIGHT* weights;      // (N, Q, M, T)
  const GRAD* grad;           // (N, Q, M, D)
  VALUE* out;                 // as `grad`, or in backward as `value`
  LOCATION* grad_locations;   // or null
  WEIGHT* grad_weights;       // or null
  Entry* entries;             // (N, M, Q * T), if the points are sorted
  int32* counts;              // as in sort.cu
  const int32* starts;        // (N, M, buckets): each bucket's first entry
  Real* sums;                 // on their way to the gradient of the value
  Divisor slices, heads, runs, points;
  int32 first_block, pixels, channels, queries;
  int32 buckets, rows, first_channel;  // with sorted points, `sums` is (N, M, slices, rows, ROW)
  Shapes shapes;
  Grid grid;
};

// Returns how many rows of `grad` a head has.
DEVICE int32 rows_of(const PointsParams& p) {
  return COLUMNS ? p.queries * int32(p.points.value) : p.queries;
}

// A block has a run of queries, entries or tiles of one head, so that they share the L1 cache.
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
  // Returns this head's index in an array that has `rows` rows, such as queries, for each image.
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

  // Reads the levels' shapes. Wrong ones leave a last level that every search ends at. The whole
  // block calls it.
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
  DEVICE int number_of(int32 point) const {
    int level = 0;
    while (point >= at[level].end_point) ++level;
    return level;
  }
};

// Locates a point along one axis: between the pixels `low` and `low + 1`. A NaN is off the level,
// and is kept in `fraction`.
struct Axis {
  int32 low;
  Real fraction;

  DEVICE static Real position(Real location, int32 side) {
    return COLUMNS ? location : sub(mul(location, Real(side)), Real(0.5));
  }
  DEVICE Axis(Real location, int32 side) {
    Real position = Axis::position(location, side);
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

  // Returns the pixel of tap (dy, dx) = (tap / 2, tap % 2), or -1 off the level.
  DEVICE int32 pixel(const Level& level, int tap) const {
    const bool is_on = x.has(tap % 2, level.width) && y.has(tap / 2, level.height);
    return is_on ? level.start + (y.low + tap / 2) * level.width + x.low + tap % 2 : -1;
  }
};

using Location = Pack<Select<COLUMNS, Real, LOCATION>, 2>;

// Reads the points of one head.
#if COLUMNS
struct Head {
  int64 first_plane;  // of the mask

  Head() = default;
  DEVICE Head(const PointsParams& p, const Share& share)
      : first_plane(share.at(p, 1, 0) * p.points.value) {}
  // Returns a point's index in the mask.
  DEVICE int64 at(const PointsParams& p, int32 query, int32 point) const {
    return (first_plane + point) * p.grid.plane + (p.grid.first + query);
  }
  DEVICE Location location(const PointsParams& p, int32 query, int32 point) const {
    const Grid& grid = p.grid;
    int32 row = grid.first + query;
    const LOCATION* offset = p.locations + 2 * at(p, query, point) - row;
    const int32 column = grid.width.divmod(row), tap = grid.kernel_width.divmod(point);
    const int32 y = row * grid.stride[0] - grid.padding[0] + point * grid.dilation[0];
    const int32 x = column * grid.stride[1] - grid.padding[1] + tap * grid.dilation[1];
    return {{Real(x) + convert<Real>(load(offset + grid.plane)),
             Real(y) + convert<Real>(load(offset))}};
  }
  DEVICE WEIGHT weight(const PointsParams& p, int32 query, int32 point) const {
    return p.weights ? load(p.weights + at(p, query, point)) : convert<WEIGHT>(1.0f);
  }
};
#else
struct Head {
  const LOCATION* locations;
  const WEIGHT* weights;
  uint64 step;  // from one query to the next

  Head() = default;
  DEVICE Head(const PointsParams& p, const Share& share) : step(p.heads.value * p.points.value) {
    const int64 first = share.at(p, p.queries, 0) * p.points.value;
    locations = p.locations + 2 * first, weights = p.weights + first;
  }
  DEVICE Location location(const PointsParams&, uint32 query, uint32 point) const {
    return load_pack<2>(locations + 2 * (query * step + point));
  }
  DEVICE WEIGHT weight(const PointsParams&, uint32 query, uint32 point) const {
    return load(weights + (query * step + point));
  }
};
#endif

DEVICE Point locate(Location given, const Level& level, bool is_wrong = false) {
  const auto location = convert_pack<Real>(given);
  return {Axis(is_wrong ? not_a_number<Real>() : location[0], level.width),
          Axis(location[1], level.height)};
}

// Loads one of a query's points, or past their end the last one again. Going through a Head would
// cost the kernels that stay on one query more registers and instructions.
struct Sample {
  Pack<LOCATION, 2> location;
  WEIGHT weight;

  DEVICE Sample(const PointsParams& p, int64 query, int32 point) {
    const int64 at = query * p.points.value + lesser(point, int32(p.points.value) - 1);
    location = load_pack<2>(p.locations + 2 * at), weight = load(p.weights + at);
  }
};

// Returns where a group keeps its nth point in shared memory: beside the other groups' of its warp,
// so that they read different banks.
DEVICE int slot(int n) {
  return threadIdx.x / WARP * WARP + n * (WARP / LANES) + threadIdx.x % WARP / LANES;
}

// Returns the address of a row. In unsigned bytes, that takes one instruction.
template <typename T>
DEVICE T* row_of(T* first, int32 row, int32 step) {
  return (T*)((const uint8*)first + uint64(uint32(row)) * (uint32(step) * uint32(sizeof(T))));
}

// Returns a lane's channels of row `row` from `first`, or zeros for the row -1.
template <typename T>
DEVICE Pack<Real, WIDTH> load_row(const T* first, int32 row, int32 step) {
  return convert_pack<Real>(load_or_zero<WIDTH>(row_of(first, row, step), row >= 0));
}

DEVICE void add_scaled(Pack<Real, WIDTH>& sums, Real weight, const Pack<Real, WIDTH>& terms) {
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) sums[c] += weight * terms[c];
}
