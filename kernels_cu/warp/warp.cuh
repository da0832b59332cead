// Holds what the warp kernels share. A box lays a grid of samples over the map, and a bin is the
// mean of its own. An operator's header supplies the geometry:
//
//   Frame                    a box made ready for sampling, with `image` (-1 for an invalid box)
//   Frame::samples_x, _y     per bin
//   Frame::point             where a sample lies, and whether the box has it
//   margin_of                how far beyond the outer pixel centres a sample is still read
//   samples_near             the rows, or the columns, of a box's samples that can meet a rectangle
//   prepare                  a box's frame and a rectangle around its samples
//
// Macros: REAL (the type of positions and sums), ROTATED (else quads), SAMPLES (per bin and axis,
// or 0 if only each frame knows it).
#pragma once

#include "../boxes/boxes.cuh"

using Real = REAL;

struct Warp {
  BoxList<Real> boxes;
  const void* frames;   // (K,) of Frame
  int32 height, width;  // of the map
  double scale;
  int32 bins_y, bins_x;
  int32 ratio, aligned, clockwise, keep_aspect;
};

// Points to the results of roi_perspective_transform that belong to a box.
struct BoxExtras {
  Real* matrix;  // (K, 3, 3), or null
  int64* width;  // (K,)
};

struct Point {
  Real x, y;
  bool exists;
};

struct Rectangle {
  Real left, top, right, bottom;

  DEVICE Rectangle grown(Real by) const { return {left - by, top - by, right + by, bottom + by}; }
  DEVICE Real corner_x(int corner) const { return corner & 1 ? right : left; }
  DEVICE Real corner_y(int corner) const { return corner & 2 ? bottom : top; }
};

// Samples are numbered across all the bins of an axis. Both ends belong to the span.
struct Span {
  int32 first, last;

  DEVICE Span within(Span other) const {
    return {greater(first, other.first), lesser(last, other.last)};
  }
};

// Returns a bound on all the roundings between a box and a sample, for coordinates up to
// `magnitude`.
DEVICE Real rounding_slack(Real magnitude) {
  return (magnitude + 1) * Real(is_same<Real, float> ? 0x1p-19 : 0x1p-40);
}

// Some linear functions go from `from` at step 0 to `to` at step `steps`. This is the first step at
// which they are not all on one side of zero, or steps + 1.
template <typename T, int count>
DEVICE int32 first_straddle(const Pack<T, count>& from, const Pack<T, count>& to, int32 steps) {
  const T side = from[0] > 0 ? 1 : -1;
  T gap = 1, travel = 0;  // The least gap / travel so far, compared without dividing.
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const T own_gap = from[i] * side, own_travel = (from[i] - to[i]) * side;
    if (own_gap <= 0) return 0;
    if (to[i] * side <= 0 && own_gap * travel < gap * own_travel)
      gap = own_gap, travel = own_travel;
  }
  return travel == 0 ? steps + 1 : int32(round_up(lesser(gap / travel, T(1)) * T(steps)));
}

// A line of samples meets a convex shape only if the shape's corners straddle it. Given on which
// side of the first and the last line each corner lies, this trims the lines that cannot. It
// divides only between values of opposite sign, so a homography's horizon does it no harm.
template <typename T, int count>
DEVICE Span straddled(const Pack<T, count>& first, const Pack<T, count>& last, int32 lines) {
  return {first_straddle(first, last, lines - 1),
          lines - 1 - first_straddle(last, first, lines - 1)};
}

#if ROTATED
#include "../geometry/rotated.cuh"
#else
#include "../geometry/quad.cuh"
#endif

DEVICE Frame load_frame(const Warp& warp, int32 box) {
  const auto* words = reinterpret_cast<const uint32*>(static_cast<const Frame*>(warp.frames) + box);
  return bit_cast<Frame>(load_pack<sizeof(Frame) / 4>(words));
}

// Samples are taken in squares of SIDE x SIDE within a bin. Neighbours share pixels, and a batch
// shares one read of the gradient.
constexpr int SIDE = SAMPLES == 1 ? 1 : 2;
constexpr int BATCH = SIDE * SIDE;

// Returns the batch of bin (i, j) that starts at its sample (ty, tx), clamped to the map. A sample
// that is dropped does not exist.
DEVICE Pack<Point, BATCH> batch_of(const Warp& warp, const Frame& frame, int32 i, int32 j, int32 ty,
                                   int32 tx) {
  const Real margin = margin_of(warp), right = Real(warp.width - 1), bottom = Real(warp.height - 1);
  Pack<Point, BATCH> points;
#pragma unroll
  for (int s = 0; s < BATCH; ++s) {
    const Point at = frame.point(warp, i, j, ty + s / SIDE, tx + s % SIDE);
    const bool is_kept = at.exists & (at.x >= -margin) & (at.x <= right + margin) &
                         (at.y >= -margin) & (at.y <= bottom + margin);
    points[s] = {clamp(at.x, Real(0), right), clamp(at.y, Real(0), bottom), is_kept};
  }
  return points;
}
