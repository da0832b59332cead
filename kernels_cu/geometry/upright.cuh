// Defines the operators on upright boxes, one axis at a time. Macro: AXIS (the struct that is
// used).
//
// `over` takes the box's two unscaled coordinates. Bin i lies between `start + i * bin` and the
// next such edge, and `at(i, length)` gives its weights on a map of `length` pixels. They must stay
// within the `reach()` of the operator's Python geometry, or tiles will miss the box in backward.
#pragma once

#include "bins.cuh"

// Holds a Count that the launch supplies, in both precisions.
struct LaunchCount {
  Constant value, inverse;

  DEVICE operator Count<Real>() const { return {value.as<Real>(), inverse.as<Real>()}; }
};

struct AxisRule {
  Constant offset_scale;  // deformable
  LaunchCount divisor;    // deformable: `samples`
  int32 samples;          // per bin; 0 adapts them to its size
  int32 variant;          // SampledAxis: `aligned`; MeanAxis: round the corners after scaling them
};

// This is the axis of roi_align, psroi_align and multiscale_roi_align.
struct SampledAxis : AlignAxis<Real> {
  Real scale;
  Real per_bin;  // the derivative of `bin` by the box's unscaled end

  static DEVICE SampledAxis over(Real a, Real b, Real scale, Count<Real> bins,
                                 const AxisRule& rule) {
    const Real shift = rule.variant ? Real(0.5) : Real(0);
    const Real start = sub(mul(a, scale), shift), size = sub(sub(mul(b, scale), shift), start);
    const bool is_held = !rule.variant && size < 1;
    return {of_bin(start, bins.divide(is_held ? Real(1) : size), rule.samples), scale,
            is_held ? Real(0) : scale * bins.inverse};
  }

  struct Samples;
  DEVICE SampledBin<Samples> at(int32 i, int32 length) const;
  template <typename Add>
  DEVICE void spread(int32 i, int32 length, Range pixels, Add add) const;
};

struct SampledAxis::Samples {
  static constexpr bool DIFFERENTIATES_RIGHT = false;  // psroi_align has no box gradient

  SampledAxis axis;
  int32 i;
  Count<Real> count;

  DEVICE int32 number(int32 t) const { return axis.bin < 0 ? axis.samples - 1 - t : t; }
  DEVICE Real position(int32 t) const { return add(axis.edge(i), axis.inset(number(t), count)); }
  DEVICE Weight sample_weight(int32 t, bool is_free, Real) const {
    const Real share = count.inverse, moving = is_free ? share : Real(0);
    const Real by_end = (Real(i) + (Real(number(t)) + Real(0.5)) * share) * axis.per_bin;
    return {share, (axis.scale - by_end) * moving, by_end * moving};
  }
};

DEVICE SampledBin<SampledAxis::Samples> SampledAxis::at(int32 i, int32 length) const {
  return SampledBin<Samples>::on_map({*this, i, Count<Real>::of(greater(samples, 1))}, samples,
                                     length, 1);
}

// Calls `add(pixel, weight)` for bin i's weights on `pixels`, a sample at a time.
template <typename Add>
DEVICE void SampledAxis::spread(int32 i, int32 length, Range pixels, Add add) const {
  SampledBin<Samples> bin{
      {*this, i, Count<Real>::of(greater(samples, 1))}, {0, samples}, pixels, length - 1};
  const Real lowest = Real(pixels.first - 1), highest = Real(pixels.end);
  if (samples > bin.FEW) bin.keep(lowest, highest);
#pragma unroll 1
  for (int32 t = bin.kept.first; t < bin.kept.end; ++t) {
    const Real position = bin.samples.position(t);
    if (position < lowest || position > highest) continue;
    const auto sample = bin.split(t);
    if (pixels.holds(sample.lower)) add(sample.lower, sample.weights[0].value);
    if (pixels.holds(sample.lower + 1)) add(sample.lower + 1, sample.weights[1].value);
  }
}

// This is the axis of prroi_pool.
struct PreciseAxis {
  Real start, bin, scale;
  Real per_bin;  // the derivative of `bin` by the box's unscaled end

  static DEVICE PreciseAxis over(Real a, Real b, Real scale, Count<Real> bins, const AxisRule&) {
    const Real start = mul(a, scale), size = sub(mul(b, scale), start);
    // The floor keeps the reciprocal finite, and is too small to change a mean.
    const Real bin = size > 0 ? greater(bins.divide(size), Real(1e-30)) : Real(0);
    return {start, bin, scale, scale * bins.inverse};
  }

  struct Profile;
  DEVICE CoveringBin<Profile> at(int32 i, int32 length) const;
  template <typename Add>
  DEVICE void spread(int32 i, int32 length, Range pixels, Add add) const;
};

struct PreciseAxis::Profile {
  PreciseAxis axis;
  Real i;
  Real inverse;  // of the bin

  // Returns the distance from the bin's start to a pixel's centre. The fma keeps that start
  // unrounded.
  DEVICE Real distance(int32 pixel) const { return -fma(i, axis.bin, axis.start - Real(pixel)); }

  // Describes the part of the bin between two neighbouring centres, at distances `from` and `to`.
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

  // The pixel's bilinear hat is linear on each side, so a side's mean is its value mid-overlap.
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
  // A rounded edge can drop a pixel on which a tiny bin has much of its weight.
  first -= profile.distance(first) > 0;
  last += profile.distance(last) < bin;
  return {profile, Range{first, last + 1}.within({0, bin > 0 ? length : 0})};
}

template <typename Add>
DEVICE void PreciseAxis::spread(int32 i, int32 length, Range pixels, Add add) const {
  const CoveringBin<Profile> bin = at(i, length);
  pixels = pixels.within(bin.pixels);
#pragma unroll 1
  for (int32 pixel = pixels.first; pixel < pixels.end; ++pixel) add(pixel, bin.weight(pixel).value);
}

// Returns 1 / count. No pixel is chosen by it, so an error of two units in the last place is
// harmless.
DEVICE Real reciprocal_of(int32 count) {
  const Real divisor = Real(greater(count, 1));
  return is_same<Real, double> ? 1 / divisor : Real(__fdividef(1, float(divisor)));
}

// This is the axis of psroi_pool.
struct MeanAxis {
  Real start, bin;
  bool is_rounded_last;

  static DEVICE MeanAxis over(Real a, Real b, Real scale, Count<Real> bins, const AxisRule& rule) {
    const bool last = rule.variant;
    const Real start = last ? round_half_away(mul(a, scale)) : mul(round_half_away(a), scale);
    const Real end =
        last ? round_half_away(mul(b, scale)) : mul(add(round_half_away(b), Real(1)), scale);
    return {start, bins.divide(greater(sub(end, start), last ? Real(1) : Real(0.1))), last};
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
    return {{reciprocal_of(pixels.size())}, pixels};
  }
};

// This is the axis of deformable_psroi_pool. A bin's offset can take it anywhere.
struct DeformedAxis {
  Real start, bin, step, size, offset_scale;
  int32 samples;

  static DEVICE DeformedAxis over(Real a, Real b, Real scale, Count<Real> bins,
                                  const AxisRule& rule) {
    const Real start = sub(mul(round_half_away(a), scale), Real(0.5));
    const Real end = sub(mul(add(round_half_away(b), Real(1)), scale), Real(0.5));
    const Real size = greater(sub(end, start), Real(0.1));
    const Real bin = bins.divide(size);
    const Real step = Count<Real>(rule.divisor).divide(bin);
    return {start, bin, step, size, rule.offset_scale.as<Real>(), rule.samples};
  }

  struct Samples {
    static constexpr bool DIFFERENTIATES_RIGHT = false;

    Real origin, step, by_offset, share;

    DEVICE Real position(int32 t) const { return add(origin, mul(Real(t), step)); }
    DEVICE Weight sample_weight(int32, bool, Real fraction) const {
      return {share, fraction > 0 ? share * by_offset : Real(0), 0};
    }
  };

  DEVICE SampledBin<Samples> at(int32 i, int32 length, Real offset) const {
    const Real origin = add(add(mul(Real(i), bin), start), mul(mul(offset, offset_scale), size));
    const Samples of_bin{origin, step, offset_scale * size, 0};
    auto sampled = SampledBin<Samples>::on_map(of_bin, samples, length, Real(0.5));
    sampled.samples.share = reciprocal_of(sampled.kept.size());
    return sampled;
  }
};

// This is the axis of deformable_psroi_pool in mmcv's convention: RoIAlign's bins, each from a
// start of its own.
struct MovedSampledAxis : AlignAxis<Real> {
  Real by_offset;  // the derivative of a position

  static DEVICE MovedSampledAxis over(Real a, Real b, Real scale, Count<Real> bins,
                                      const AxisRule& rule) {
    const Real start = sub(mul(a, scale), Real(0.5));
    const Real size = sub(sub(mul(b, scale), Real(0.5)), start);
    return {of_bin(start, bins.divide(size), rule.samples),
            mul(rule.offset_scale.as<Real>(), size)};
  }

  struct Samples {
    static constexpr bool DIFFERENTIATES_RIGHT = true;

    Real origin, bin, by_offset;
    Real turn;  // |t + turn| is t + 0.5, but counts down in a reversed bin so that positions rise
    Count<Real> count;

    DEVICE Real position(int32 t) const {
      return add(origin, count.divide(mul(fabs(Real(t) + turn), bin)));
    }
    DEVICE Weight sample_weight(int32, bool is_free, Real) const {
      return {count.inverse, is_free ? count.inverse * by_offset : Real(0), 0};
    }
  };

  DEVICE SampledBin<Samples> at(int32 i, int32 length, Real offset) const {
    const Real origin = add(add(start, mul(by_offset, offset)), mul(Real(i), bin));
    const Real turn = bin < 0 ? Real(0.5) - Real(samples) : Real(0.5);
    const Samples of_bin{origin, bin, by_offset, turn, Count<Real>::of(greater(samples, 1))};
    return SampledBin<Samples>::on_map(of_bin, samples, length, 1);
  }
};

using Axis = AXIS;
