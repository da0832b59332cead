// Supplies the geometry of roi_perspective_transform, for warp/warp.cuh.
//
// The homography is kept as a weighted mean of the corners. With (u, v) in the unit square, corner
// c counts by its bilinear share times weight[c], the turn at the opposite corner. All the terms
// are positive, so nothing cancels in float32, and a point on an edge depends on that edge alone.
#pragma once

#include "outline.cuh"

struct alignas(16) Frame {
  Real x[4], y[4];  // corner 0, and the others relative to it
  Real weight[4];
  int32 used;  // columns; 0 unless the quad is strictly convex
  int32 image;

  DEVICE int32 samples_x() const { return 1; }
  DEVICE int32 samples_y() const { return 1; }

  DEVICE Point point(const Warp& warp, int32 row, int32 column, int32, int32) const {
    const Real left = Real(used - 1 - column), right = Real(column);
    const Real top = Real(warp.bins_y - 1 - row), bottom = Real(row);
    const Real share[4] = {mul(left, top), mul(right, top), mul(right, bottom), mul(left, bottom)};
    Real total = mul(share[0], weight[0]), sum_x = 0, sum_y = 0;
#pragma unroll
    for (int c = 1; c < 4; ++c) {
      const Real part = mul(share[c], weight[c]);
      total = add(total, part);
      sum_x = fma(part, x[c], sum_x);
      sum_y = fma(part, y[c], sum_y);
    }
    const auto from_corner = divide_pair(sum_x, sum_y, total);
    return {add(x[0], from_corner[0]), add(y[0], from_corner[1]), column < used};
  }
};

DEVICE Real margin_of(const Warp& warp) {
  return Real(0.5) + Real(0x1p-20) * Real(greater(warp.height, warp.width));
}

struct Quad : Outline {
  Real slack;

  DEVICE Quad(const Warp& warp, const Pack<Real, 8>& numbers) {
    Real magnitude = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      x[c] = mul(numbers[2 * c], Real(warp.scale));
      y[c] = mul(numbers[2 * c + 1], Real(warp.scale));
      magnitude = greater(magnitude, Real(greater(fabs(x[c]), fabs(y[c]))));
    }
    slack = rounding_slack(magnitude);
    weigh();
  }
};

DEVICE Span samples_near(const Warp& warp, int32 box, const Frame& frame, Rectangle area,
                         bool columns) {
  const Quad quad(warp, warp.boxes.read<8>(box));
  area = area.grown(quad.slack);
  // Swapping corners 1 and 3 turns rows into columns.
  const auto of_corner = [=](const auto& values, int c) -> double {
    return c % 2 && columns ? values[c ^ 2] : values[c];
  };
  // Finds on which side of the edge from corner a to corner b each corner of the area lies. Scaled
  // by the two weights, it changes linearly from one edge's line of samples to the opposite edge's.
  const auto sides = [&](int a, int b) {
    const double scale = of_corner(frame.weight, a) * of_corner(frame.weight, b);
    const double x = of_corner(quad.x, a), dx = scale * (of_corner(quad.x, b) - x);
    const double y = of_corner(quad.y, a), dy = scale * (of_corner(quad.y, b) - y);
    Pack<double, 4> all;
#pragma unroll
    for (int c = 0; c < 4; ++c) all[c] = dx * (area.corner_y(c) - y) - dy * (area.corner_x(c) - x);
    return all;
  };
  return straddled(sides(0, 1), sides(3, 2), columns ? frame.used : warp.bins_y);
}

DEVICE int32 used_columns(const Warp& warp, const Quad& quad) {
  if (!quad.is_convex()) return 0;
  if (!warp.keep_aspect) return warp.bins_x;
  return int32(clamp(quad.steps_across(Real(warp.bins_y - 1)) + 1, 2.0, double(warp.bins_x)));
}

DEVICE void write_matrix(Real* matrix, const Quad& quad, const Frame& frame, int32 rows) {
  if (frame.used == 0) {
    for (int i = 0; i < 9; ++i) matrix[i] = frame.image < 0 ? not_a_number<Real>() : 0;
    return;
  }
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const int c = axis == 0 ? 1 : 3;
    const double weight = quad.weight[c] / quad.weight[0];
    const double per_step = 1.0 / ((axis == 0 ? frame.used : rows) - 1);
    matrix[axis] = Real((weight * quad.x[c] - quad.x[0]) * per_step);
    matrix[3 + axis] = Real((weight * quad.y[c] - quad.y[0]) * per_step);
    matrix[6 + axis] = Real((weight - 1) * per_step);
  }
  matrix[2] = Real(quad.x[0]), matrix[5] = Real(quad.y[0]), matrix[8] = 1;
}

DEVICE Frame prepare(const Warp& warp, int32 box, const Pack<Real, 8>& numbers, int32 image,
                     const BoxExtras& extras, Rectangle& around) {
  const Quad quad(warp, numbers);
  Frame frame = {};
  frame.image = image;
  frame.used = used_columns(warp, quad);
  if (extras.matrix) {
    write_matrix(extras.matrix + 9 * int64(box), quad, frame, warp.bins_y);
    extras.width[box] = frame.used;
  }
  around = {infinity<Real>(), infinity<Real>(), -infinity<Real>(), -infinity<Real>()};
  if (frame.used == 0) return frame;

  // The weights of a parallelogram come to exactly 1. The floor keeps their sums normal numbers.
  const double mean_weight = (quad.weight[0] + quad.weight[2]) / 2;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const Real x = Real(quad.x[c]), y = Real(quad.y[c]);
    frame.x[c] = c == 0 ? x : x - frame.x[0];
    frame.y[c] = c == 0 ? y : y - frame.y[0];
    frame.weight[c] = Real(greater(quad.weight[c] / mean_weight, 1e-30));
    around = {lesser(around.left, x), lesser(around.top, y), greater(around.right, x),
              greater(around.bottom, y)};
  }
  around = around.grown(quad.slack);
  return frame;
}
