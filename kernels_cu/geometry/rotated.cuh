// Supplies the geometry of roi_align_rotated, for warp/warp.cuh, which describes its macro SAMPLES.
#pragma once

#include "align_axis.cuh"

struct alignas(16) Frame {
  Real centre_x, centre_y, cosine, sine;
  Real start_u, start_v, bin_u, bin_v;
  int32 samples_u, samples_v;
  int32 image;

  DEVICE int32 samples_x() const { return SAMPLES ? SAMPLES : samples_u; }
  DEVICE int32 samples_y() const { return SAMPLES ? SAMPLES : samples_v; }
  DEVICE AlignAxis<Real> across() const { return {start_u, bin_u, samples_x()}; }
  DEVICE AlignAxis<Real> down() const { return {start_v, bin_v, samples_y()}; }

  DEVICE Point on_map(Real u, Real v) const {
    return {fma(v, sine, fma(u, cosine, centre_x)), fma(v, cosine, fma(u, -sine, centre_y)), true};
  }

  DEVICE Point point(const Warp&, int32 i, int32 j, int32 ty, int32 tx) const {
    const auto position = [](const AlignAxis<Real>& axis, int32 bin, int32 t) {
      // An ordinary division, unlike `quo`, is done when compiling if the count is known then.
      return add(axis.edge(bin), axis.inset(t, {Real(axis.samples), 1 / Real(axis.samples)}));
    };
    Point at = on_map(position(across(), j, tx), position(down(), i, ty));
    at.exists = (tx < samples_x()) & (ty < samples_y()) & (image >= 0);
    return at;
  }

  DEVICE Real slack(const Warp& warp) const {
    return rounding_slack(fabs(centre_x) + fabs(centre_y) + 2 * (fabs(start_u) + fabs(start_v)) +
                          Real(warp.width) + Real(warp.height));
  }

  // Returns the samples of row `ty` of bin (i, j) that can lie in `area`. On a long, thin map they
  // are far fewer than those that samples_near leaves.
  DEVICE Span row_near(const Warp& warp, int32 i, int32 j, int32 ty, Rectangle area) const {
    area = area.grown(slack(warp));
    const Point a = point(warp, i, j, ty, 0), b = point(warp, i, j, ty, samples_x() - 1);
    const auto between = [&](Real from, Real to, Real low, Real high) {
      return straddled<Real, 2>({from - low, from - high}, {to - low, to - high}, samples_x());
    };
    return between(a.x, b.x, area.left, area.right)
        .within(between(a.y, b.y, area.top, area.bottom));
  }
};

DEVICE Real margin_of(const Warp&) { return 1; }

DEVICE Span samples_near(const Warp& warp, int32, const Frame& frame, Rectangle area,
                         bool columns) {
  const AlignAxis<Real> axis = columns ? frame.across() : frame.down();
  const int32 bins = columns ? warp.bins_x : warp.bins_y;
  if (axis.samples == 0) return {0, -1};
  area = area.grown(frame.slack(warp));
  // This is the axis's direction on the map.
  const Real dx = columns ? frame.cosine : frame.sine, dy = columns ? -frame.sine : frame.cosine;
  const Real first = axis.position(0, 0), last = axis.position(bins - 1, axis.samples - 1);
  Pack<Real, 2> extent = {infinity<Real>(), -infinity<Real>()};
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const Real along = (area.corner_x(corner) - frame.centre_x) * dx +
                       (area.corner_y(corner) - frame.centre_y) * dy;
    extent = {lesser(extent[0], along), greater(extent[1], along)};
  }
  return straddled<Real, 2>({first - extent[0], first - extent[1]},
                            {last - extent[0], last - extent[1]}, bins * axis.samples);
}

DEVICE Frame prepare(const Warp& warp, int32, const Pack<Real, 5>& numbers, int32 image,
                     const BoxExtras&, Rectangle& around) {
  const Real scale = Real(warp.scale), shift = warp.aligned ? 0.5 : 0;
  const auto axis = [&](Real size, int32 bins) {
    size = warp.aligned ? mul(size, scale) : greater(mul(size, scale), Real(1));
    return AlignAxis<Real>::over(-size / 2, size, bins, warp.ratio);
  };
  const AlignAxis<Real> u = axis(numbers[2], warp.bins_x), v = axis(numbers[3], warp.bins_y);
  Frame frame = {};
  frame.image = image;
  frame.centre_x = sub(mul(numbers[0], scale), shift);
  frame.centre_y = sub(mul(numbers[1], scale), shift);
  sincos(warp.clockwise ? -numbers[4] : numbers[4], &frame.sine, &frame.cosine);
  frame.start_u = u.start, frame.bin_u = u.bin, frame.samples_u = u.samples;
  frame.start_v = v.start, frame.bin_v = v.bin, frame.samples_v = v.samples;

  const Real half_x = fabs(u.start * frame.cosine) + fabs(v.start * frame.sine);
  const Real half_y = fabs(u.start * frame.sine) + fabs(v.start * frame.cosine);
  around = {frame.centre_x - half_x, frame.centre_y - half_y, frame.centre_x + half_x,
            frame.centre_y + half_y};
  around = around.grown(frame.slack(warp));
  return frame;
}
