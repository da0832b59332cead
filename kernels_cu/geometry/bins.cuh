// Computes the weights that one bin gives to the pixels along one axis. The engines ask a bin for:
//
//   pixels         the range that holds every weight
//   weight(pixel)  one weight, with all samples merged
//   taps, tap(t)   the pixels that have weight, as a list that skips wide gaps (separable engine)
//   segment(step)  the same, SEGMENT pixels at a time, for each step of `steps` (planes engine)
// Macro: REAL (the type of positions, weights and sums).
#pragma once

#include "align_axis.cuh"
#include "../boxes/boxes.cuh"

using Real = REAL;

constexpr int SEGMENT = 4;

// Holds a weight and its derivatives by the box's two coordinates on the axis. A deformable bin has
// its derivative by the offset in `by_start`. The compiler drops what a kernel does not read.
struct Weight {
  Real value, by_start, by_end;

  DEVICE void operator+=(const Weight& other) {
    value += other.value;
    by_start += other.by_start;
    by_end += other.by_end;
  }
};

struct PixelWeight {
  int32 pixel;
  Weight weight;
};

// Holds the weights of `count` consecutive pixels.
struct Segment {
  int32 first, count;
  Weight weights[SEGMENT];
};

// This is a bin that covers a range of pixels, which `Profile` weighs.
template <typename Profile>
struct CoveringBin {
  Profile profile;
  Range pixels;

  DEVICE void restrict_to(Range range) { pixels = pixels.within(range); }
  DEVICE Weight weight(int32 pixel) const { return profile.weight(pixel); }

  DEVICE bool has_gaps() const { return false; }
  DEVICE int32 taps() const { return greater(pixels.size(), 0); }
  DEVICE PixelWeight tap(int32 t) const { return {pixels.first + t, weight(pixels.first + t)}; }

  DEVICE Range steps() const { return pixels; }
  DEVICE Segment segment(int32& step) const {
    Segment segment{step, lesser(pixels.end - step, SEGMENT), {}};
#pragma unroll
    for (int u = 0; u < SEGMENT; ++u) {
      if (u < segment.count) segment.weights[u] = weight(step + u);
    }
    step += SEGMENT;
    return segment;
  }
};

// This is a bin of bilinear samples. `Samples` has `position(t)`, which never falls as t grows, and
// `sample_weight(t, is_free, fraction)`: the sample's weight in the mean, and the derivatives of
// the part that goes to the upper pixel. A free sample could move right without being clamped. With
// `DIFFERENTIATES_RIGHT` a segment holds its upper pixel even at a whole coordinate.
template <typename Samples>
struct SampledBin {
  // Up to this many samples are quicker to try one by one than to bisect.
  static constexpr int FEW = 4;

  Samples samples;
  Range kept, pixels;  // the samples that count, and the pixels that they weigh
  int32 last_pixel;    // of the map

  // Keeps those of `count` samples that lie within `margin` of a map of `length` pixels.
  static DEVICE SampledBin on_map(Samples samples, int32 count, int32 length, Real margin) {
    SampledBin bin{samples, {0, count}, {0, length}, length - 1};
    bin.keep(-margin, add(Real(length - 1), margin));
    return bin;
  }

  DEVICE void keep(Real lowest, Real highest) {
    const auto is_high_enough = [&](int32 t) { return samples.position(t) >= lowest; };
    const auto is_too_high = [&](int32 t) { return samples.position(t) > highest; };
    // NaN is never high enough, which leaves no samples.
    if (!is_high_enough(kept.first)) kept.first = first_where(kept.first, kept.end, is_high_enough);
    if (is_too_high(kept.end - 1)) kept.end = first_where(kept.first, kept.end, is_too_high);
    const Range reached{int32(clamped(kept.first)), int32(clamped(kept.end - 1)) + 2};
    pixels = kept.is_empty() ? Range{0, 0} : pixels.within(reached);
  }

  DEVICE void restrict_to(Range range) {
    if (pixels.first >= range.first && pixels.end <= range.end) return;
    pixels = pixels.within(range);
    if (pixels.is_empty()) {
      kept.end = kept.first;
    } else {
      keep(Real(pixels.first - 1), Real(pixels.end));
    }
  }

  DEVICE Real clamped(int32 t) const {
    return clamp(samples.position(t), Real(0), Real(last_pixel));
  }

  struct Split {
    int32 lower;
    bool is_alone;  // a segment needs no upper pixel
    Pack<Weight, 2> weights;
  };

  DEVICE Split split(int32 t) const {
    const Real position = samples.position(t), at = clamp(position, Real(0), Real(last_pixel));
    const Real lower = round_down(at), fraction = at - lower;
    const bool is_free = position >= 0 && position < Real(last_pixel);
    const Weight whole = samples.sample_weight(t, is_free, fraction);
    return {int32(lower),
            Samples::DIFFERENTIATES_RIGHT ? !is_free : fraction == 0,
            {{{(1 - fraction) * whole.value, -whole.by_start, -whole.by_end},
              {fraction * whole.value, whole.by_start, whole.by_end}}}};
  }

  DEVICE Weight weight(int32 pixel) const {
    int32 t = kept.first;
    if (kept.size() > FEW) {
      t = first_where(t, kept.end, [&](int32 other) { return clamped(other) >= Real(pixel - 1); });
    }
    Weight sum{};
#pragma unroll 1
    for (; t < kept.end; ++t) {
      const Split sample = split(t);
      if (sample.lower > pixel) break;
      if (sample.lower == pixel) sum += sample.weights[0];
      if (sample.lower == pixel - 1) sum += sample.weights[1];
    }
    return sum;
  }

  DEVICE bool has_gaps() const { return pixels.size() > 2 * kept.size(); }
  DEVICE int32 taps() const { return lesser(pixels.size(), 2 * kept.size()); }
  DEVICE PixelWeight tap(int32 t) const {
    if (!has_gaps()) return {pixels.first + t, weight(pixels.first + t)};
    const Split sample = split(kept.first + t / 2);
    if (t % 2 == 0) return {sample.lower, sample.weights[0]};
    return {lesser(sample.lower + 1, last_pixel), sample.weights[1]};
  }

  DEVICE Range steps() const { return kept; }
  DEVICE Segment segment(int32& t) const {
    Split sample = split(t);
    Segment segment{greater(sample.lower, pixels.first), 0, {}};
    do {
      const int32 at = sample.lower - segment.first;
#pragma unroll
      for (int u = 0; u < SEGMENT; ++u) {
        if (at == u && u + 1 < SEGMENT) segment.weights[u] += sample.weights[0];
        if (at == u - 1) segment.weights[u] += sample.weights[1];
      }
      segment.count = at + (sample.is_alone ? 1 : 2);
      if (++t == kept.end) break;
      sample = split(t);
    } while (sample.lower - segment.first < SEGMENT - 1);
    segment.count = lesser(segment.count, pixels.end - segment.first);
    return segment;
  }
};
