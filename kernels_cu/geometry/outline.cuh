// Holds four corners and their homography, for quads and crops.
#pragma once

#include "../common/common.cuh"

// Divides as accurately as two divisions would, with one reciprocal for both coordinates.
DEVICE Pack<float, 2> divide_pair(float x, float y, float by) {
  const float inverse = __fdividef(1.0f, by);
  const float qx = mul(x, inverse), qy = mul(y, inverse);
  return {fma(fma(-qx, by, x), inverse, qx), fma(fma(-qy, by, y), inverse, qy)};
}
DEVICE Pack<double, 2> divide_pair(double x, double y, double by) {
  return {quo(x, by), quo(y, by)};
}

// Holds the corners in float64, for the work that is done once per box. The unit square's corner c
// goes to weight[c] * (x[c], y[c], 1), where the weight is the cross product of the edges at the
// opposite corner.
struct Outline {
  double x[4], y[4], weight[4];

  DEVICE void weigh() {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int a = (c + 1) % 4, b = (c + 2) % 4, d = (c + 3) % 4;
      weight[c] = sub(mul(x[b] - x[a], y[d] - y[b]), mul(y[b] - y[a], x[d] - x[b]));
    }
  }

  DEVICE bool is_convex() const {
    const double least = lesser(lesser(weight[0], weight[1]), lesser(weight[2], weight[3]));
    const double most = greater(greater(weight[0], weight[1]), greater(weight[2], weight[3]));
    return least > 0 || most < 0;
  }

  // Returns a side's length. Unlike hypot it rounds each step as the CPU does, so a tie gives the
  // same width.
  template <typename T = double>
  DEVICE T length(int a, int b) const {
    const T dx = T(x[b]) - T(x[a]), dy = T(y[b]) - T(y[a]);
    return sqrt(add(mul(dx, dx), mul(dy, dy)));
  }

  // Returns the whole number of steps across that keeps the proportions, found in the boxes' type.
  template <typename T>
  DEVICE double steps_across(T steps_down) const {
    const T across = length<T>(0, 1) + length<T>(3, 2), down = length<T>(0, 3) + length<T>(1, 2);
    return round_half_away(double(quo(mul(across, steps_down), down)));
  }
};
