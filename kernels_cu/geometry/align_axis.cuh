// Computes where RoIAlign samples along one axis, upright or rotated.
#pragma once

#include "../common/common.cuh"

// Holds a whole number to divide by. One correction of the product with the rounded reciprocal
// gives the correctly rounded quotient, in three instructions and with no branch.
template <typename Real>
struct Count {
  Real value, inverse;

  static DEVICE Count of(int32 count) { return {Real(count), quo(Real(1), Real(count))}; }
  DEVICE Real divide(Real dividend) const {
    const Real estimate = mul(dividend, inverse);
    return fma(fma(-estimate, value, dividend), inverse, estimate);
  }
};

template <typename Real>
struct AlignAxis {
  Real start;
  Real bin;       // negative in a reversed box
  int32 samples;  // per bin; 0 if there are none

  // `ratio` is the stated number of samples, or 0 to adapt it to the bin.
  static DEVICE AlignAxis of_bin(Real start, Real bin, int32 ratio) {
    return {start, bin, ratio > 0 ? ratio : greater(int32(round_up(bin)), 0)};
  }
  static DEVICE AlignAxis over(Real start, Real size, int32 bins, int32 ratio) {
    return of_bin(start, quo(size, Real(bins)), ratio);
  }

  DEVICE Real edge(int32 i) const { return add(start, mul(Real(i), bin)); }

  // Returns the distance from a bin's edge to its sample `t`. It never falls as `t` grows, even
  // once rounded.
  DEVICE Real inset(int32 t, Count<Real> per_bin) const {
    return per_bin.divide(mul(add(Real(t), Real(0.5)), bin));
  }
  DEVICE Real inset(int32 t) const { return inset(t, Count<Real>::of(greater(samples, 1))); }

  DEVICE Real position(int32 i, int32 t) const { return add(edge(i), inset(t)); }
};

// Returns the least t in [low, high) for which `holds`, or `high`. Once true, it must stay so as t
// grows.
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
