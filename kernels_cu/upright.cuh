// The operators on upright boxes, one axis at a time. AXIS names the one that a kernel is for.
//
// `over` takes the box's two unscaled coordinates. Bin i lies between `start + i * bin` and the
// next such edge, and `at(i, length)` gives its weights on a map of `length` pixels.
#pragma once

#include "bins.cuh"

struct AxisRule {
  double offset_scale;  // deformable
  int32 samples;        // per bin; 0 adapts them to its size
  int32 variant;        // RoIAlign: aligned; bin means: round after scaling
};

// roi_align, psroi_align and multiscale_roi_align.
struct SampledAxis : AlignAxis<Real> {
  Real scale;
  Real per_bin;  // how far the end of one bin moves with the end of the box

  static DEVICE SampledAxis over(Real a, Real b, Real scale, int32 bins, const AxisRule& rule) {
    const Real shift = rule.variant ? Real(0.5) : Real(0);
    const Real start = sub(mul(a, scale), shift), size = sub(sub(mul(b, scale), shift), start);
    const bool is_held = !rule.variant && size < 1;
    return {AlignAxis<Real>::over(start, is_held ? Real(1) : size, bins, rule.samples), scale,
            is_held ? Real(0) : scale / Real(bins)};
  }

  struct Samples;
  DEVICE SampledBin<Samples> at(int32 i, int32 length) const;
};

struct SampledAxis::Samples {
  SampledAxis axis;
  int32 i;
  Real share;

  DEVICE int32 number(int32 t) const { return axis.bin < 0 ? axis.samples - 1 - t : t; }
  DEVICE Real position(int32 t) const { return axis.position(i, number(t)); }
  DEVICE Weight slope(int32 t, bool is_free, Real) const {
    const Real by_end = (Real(i) + (Real(number(t)) + Real(0.5)) * share) * axis.per_bin;
    const Real moving = is_free ? share : Real(0);
    return {share, (axis.scale - by_end) * moving, by_end * moving};
  }
};

DEVICE SampledBin<SampledAxis::Samples> SampledAxis::at(int32 i, int32 length) const {
  const Samples of_bin{*this, i, 1 / Real(greater(samples, 1))};
  return SampledBin<Samples>::on_map(of_bin, samples, length, 1);
}

// prroi_pool.
struct PreciseAxis {
  Real start;
  Real bin;
  Real scale;
  Real per_bin;  // how far the end of one bin moves with the end of the box

  static DEVICE PreciseAxis over(Real a, Real b, Real scale, int32 bins, const AxisRule&) {
    const Real start = mul(a, scale), size = sub(mul(b, scale), start);
    // The floor keeps the reciprocal finite, and is too small to change a mean.
    const Real bin = size > 0 ? greater(quo(size, Real(bins)), Real(1e-30)) : Real(0);
    return {start, bin, scale, scale / Real(bins)};
  }

  struct Profile;
  DEVICE CoveringBin<Profile> at(int32 i, int32 length) const;
};

struct PreciseAxis::Profile {
  PreciseAxis axis;
  Real i;
  Real inverse;  // of the bin

  // From the bin's start to a pixel's centre, with no rounded edge in between.
  DEVICE Real distance(int32 pixel) const { return -fma(i, axis.bin, axis.start - Real(pixel)); }

  // The part of the bin between two neighbouring centres, at distances `from` and `to`.
  struct Overlap {
    Real share;   // of the bin
    Real middle;  // from the bin's start
    Real half_length;
  };

  DEVICE Overlap overlap(Real from, Real to) const {
    const Real low = clamp(from, Real(0), axis.bin), high = clamp(to, Real(0), axis.bin);
    const Real length = from >= 0 && to <= axis.bin ? Real(1) : lesser(high - low, Real(1));
    return {length * inverse, low + length / 2, length / 2};
  }

  // Each half of the hat is linear, so its mean is its height in the middle of the overlap.
  DEVICE Weight weight(int32 pixel) const {
    const Real before = distance(pixel - 1), centre = distance(pixel), after = distance(pixel + 1);
    const Overlap rising = overlap(before, centre), falling = overlap(centre, after);
    const Real value = rising.share * (greater(-before, Real(0)) + rising.half_length) +
                       falling.share * (greater(after - axis.bin, Real(0)) + falling.half_length);
    const Real by_shift = rising.share - falling.share;
    const Real by_bin = (rising.share * rising.middle - falling.share * falling.middle) * inverse;
    const Real by_end = (i * by_shift + by_bin) * axis.per_bin;
    return {value, by_shift * axis.scale - by_end, by_end};
  }
};

DEVICE CoveringBin<PreciseAxis::Profile> PreciseAxis::at(int32 i, int32 length) const {
  const Profile profile{*this, Real(i), 1 / bin};
  int32 first = int32(round_down(fma(Real(i), bin, start)));
  int32 last = int32(round_up(fma(Real(i + 1), bin, start)));
  // Those edges are rounded, which can hide a sliver that is much of a tiny bin.
  first -= profile.distance(first) > 0;
  last += profile.distance(last) < bin;
  return {profile, Range{first, last + 1}.within({0, bin > 0 ? length : 0})};
}

// psroi_pool.
struct MeanAxis {
  Real start;
  Real bin;
  bool is_rounded_last;

  static DEVICE MeanAxis over(Real a, Real b, Real scale, int32 bins, const AxisRule& rule) {
    const bool last = rule.variant;
    const Real start = last ? round_half_away(mul(a, scale)) : mul(round_half_away(a), scale);
    const Real end =
        last ? round_half_away(mul(b, scale)) : mul(add(round_half_away(b), Real(1)), scale);
    return {start, quo(greater(sub(end, start), last ? Real(1) : Real(0.1)), Real(bins)), last};
  }

  struct Profile {
    Real share;
    DEVICE Weight weight(int32) const { return {share, 0, 0}; }
  };

  DEVICE CoveringBin<Profile> at(int32 i, int32 length) const {
    const Real before = is_rounded_last ? Real(0) : start,
               after = is_rounded_last ? start : Real(0);
    const Real low = add(round_down(add(mul(bin, Real(i)), before)), after);
    const Real high = add(round_up(add(mul(bin, Real(i + 1)), before)), after);
    const Real most = Real(length - is_rounded_last);
    const Range pixels{int32(clamp(low, Real(0), most)), int32(clamp(high, Real(0), most))};
    return {{1 / Real(greater(pixels.size(), 1))}, pixels};
  }
};

// deformable_psroi_pool. A bin's offset can take it anywhere.
struct DeformedAxis {
  Real start;
  Real bin;
  Real size;
  Real offset_scale;
  int32 samples;

  static DEVICE DeformedAxis over(Real a, Real b, Real scale, int32 bins, const AxisRule& rule) {
    const Real start = sub(mul(round_half_away(a), scale), Real(0.5));
    const Real end = sub(mul(add(round_half_away(b), Real(1)), scale), Real(0.5));
    const Real size = greater(sub(end, start), Real(0.1));
    return {start, quo(size, Real(bins)), size, Real(rule.offset_scale), rule.samples};
  }

  struct Samples {
    Real origin;
    Real step;
    Real by_offset;
    Real share;

    DEVICE Real position(int32 t) const { return add(origin, mul(Real(t), step)); }
    DEVICE Weight slope(int32, bool, Real fraction) const {
      return {share, fraction > 0 ? share * by_offset : Real(0), 0};
    }
  };

  DEVICE SampledBin<Samples> at(int32 i, int32 length, Real offset) const {
    const Real origin = add(add(mul(Real(i), bin), start), mul(mul(offset, offset_scale), size));
    const Samples of_bin{origin, divided(bin, samples), offset_scale * size, 0};
    auto sampled = SampledBin<Samples>::on_map(of_bin, samples, length, Real(0.5));
    sampled.samples.share = divided(Real(1), greater(sampled.kept.size(), 1));
    return sampled;
  }
};

using Axis = AXIS;

// False only if no bin of an undeformed axis gives weight to `pixels`. It takes no division, so
// that a tile can afford to ask it of every box.
DEVICE bool may_reach(Real a, Real b, Real scale, Range pixels) {
  constexpr bool is_mean = is_same<Axis, MeanAxis>;
  const Real low = lesser(a, b) * scale, high = greater(a, b) * scale;
  // A sample reaches one pixel; a shift adds half of one before it and a held size one after it.
  // A bin mean can also be rounded outwards in the image's own pixels.
  const Real margin = (is_mean ? 3 + 2 * scale : Real(1.5)) + (high - low + fabs(low)) * Real(1e-6);
  return (high + margin + Real(0.5) >= Real(pixels.first)) & (low - margin <= Real(pixels.end - 1));
}
