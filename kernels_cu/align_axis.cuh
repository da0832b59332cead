// Where RoIAlign samples along one axis, upright or rotated.
#pragma once

#include "common.cuh"

// `value / count`, with no division for a power of two. Its reciprocal is exact, and is that
// number with the exponent negated.
template <typename Real>
DEVICE Real divided(Real value, int32 count) {
  if (count & (count - 1)) return quo(value, Real(count));
  return mul(value, Real(bit_cast<float>(0x7f000000u - bit_cast<uint32>(float(count)))));
}

template <typename Real>
struct AlignAxis {
  Real start;
  Real bin;       // negative in a reversed box
  int32 samples;  // per bin; 0 if there are none

  // `ratio` is the stated number of samples, or 0 to adapt it to the bin.
  static DEVICE AlignAxis over(Real start, Real size, int32 bins, int32 ratio) {
    const Real bin = quo(size, Real(bins));
    return {start, bin, ratio > 0 ? ratio : greater(int32(round_up(bin)), 0)};
  }

  DEVICE Real edge(int32 i) const { return add(start, mul(Real(i), bin)); }

  // From the edge of a bin to its sample `t`. Rounding never makes it turn back as `t` grows.
  DEVICE Real inset(int32 t) const { return divided(mul(add(Real(t), Real(0.5)), bin), samples); }

  DEVICE Real position(int32 i, int32 t) const { return add(edge(i), inset(t)); }
};

// The least t in [low, high) for which `holds`, or `high`. Once true, it must stay so as t grows.
template <typename Test>
DEVICE int32 first_where(int32 low, int32 high, Test holds) {
  while (low < high) {
    const int32 middle = low + (high - low) / 2;
    if (holds(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}
