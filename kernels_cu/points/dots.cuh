// Turns the dots of a point's taps with its gradient into the gradients of its weight and position.
// Its macros are those of points.cuh.
#pragma once

#include "points.cuh"

// Adds a lane's channels to the dots of a point's four taps.
DEVICE void add_dots(Pack<Real, 4>& parts, const Sums& grad, const VALUE* head,
                     const Pack<int32, 4>& pixels, int32 step, bool is_there = true) {
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const auto row = load_row(head, is_there ? pixels[tap] : -1, step);
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) parts[tap] += grad[c] * row[c];
  }
}

// Adds the group's sum of each of `parts` to `dots`. Each step halves the sums that a lane keeps.
DEVICE void add_up(Pack<Real, 4> parts, Pack<Real, 4>& dots, bool are_new) {
  constexpr int KEPT = LANES < 4 ? 4 / LANES : 1;
  int first = 0;
#pragma unroll
  for (int step = 1, kept = 2; step < LANES; step *= 2, kept /= 2) {
    const bool is_upper = threadIdx.x & step;
    if (!kept) parts[0] += __shfl_xor_sync(ALL_LANES, parts[0], step);
#pragma unroll
    for (int n = 0; n < kept; ++n) {
      const Real lower = parts[n], upper = parts[n + kept];
      parts[n] =
          (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, step);
    }
    first += is_upper * kept;
  }
#pragma unroll
  for (int n = 0; n < KEPT; ++n) {
    if (threadIdx.x % LANES < 4) dots[first + n] = parts[n] + (are_new ? 0 : dots[first + n]);
  }
}

// Holds the gradients of a point's weight, and of its position in pixels.
struct Slopes {
  Real weight, x, y;

  DEVICE Slopes(Pack<Real, 4> dots, const Pack<int32, 4>& pixels, const Point& place, Real factor) {
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      dots[tap] = pixels[tap] < 0 ? 0 : dots[tap];  // even for a NaN in `grad`
    const Real left = place.x.weight(0), right = place.x.weight(1);
    const Real top = place.y.weight(0), bottom = place.y.weight(1);
    const Real upper = dots[0] * left + dots[1] * right, lower = dots[2] * left + dots[3] * right;
    const Real scale = factor + (right + bottom) * 0;  // a NaN location spoils both
    weight = upper * top + lower * bottom, y = (lower - upper) * scale;
    x = ((dots[1] - dots[0]) * top + (dots[3] - dots[2]) * bottom) * scale;
  }
};
