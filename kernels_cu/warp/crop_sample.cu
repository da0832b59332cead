// out[k,c,i,j] = (the mean of the pixel's bilinear samples of channel c - mean[c]) * gain[c]: from
// a picture (N, H, W, C) with any strides to crops in either order of axes.
//
// A warp owns RUN rows of 32 columns of one crop, and a thread a column of those in every channel.
// So a warp's loads fall near one another and its stores coalesce.
//
// Macros, from plan_sample in _cuda/crop.py, beside those of crop_sample.cuh:
//   BYTE_PIXELS  two pixels in a row are uint8 within 8 bytes, and are read as words
//   ANTIALIAS    a pixel may take more than one sample
#include "../common/collective.cuh"
#include "crop_sample.cuh"

using Pixel = Pack<Sum, CHANNELS>;
constexpr int SHORT_SUM = 64;  // This many samples are added before the sum is compensated.

// Holds the top-left one of a sample's four pixels, which may be off the picture, and the weights
// of the column and the row after it.
struct Sample {
  int32 column, row;
  Sum right, lower;
};

// Locates `count` samples one row apart. `u` and `v` count from the crop's middle.
template <int count>
DEVICE Pack<Sample, count> locate(const CropFrame& frame, Sum u, Sum v, Sum within_row) {
  Sum x[count], y[count];
#pragma unroll
  for (int n = 0; n < count; ++n) {
    x[n] = fma(frame.x[1], v + n + within_row, fma(frame.x[0], u, frame.x[2]));
    y[n] = fma(frame.y[1], v + n + within_row, fma(frame.y[0], u, frame.y[2]));
  }
  if (frame.depth[0] != 0 || frame.depth[1] != 0) {
#pragma unroll
    for (int n = 0; n < count; ++n) {
      const Sum depth = fma(frame.depth[1], v + n + within_row, fma(frame.depth[0], u, Sum(1)));
      const auto at = divide_pair(x[n], y[n], depth);
      x[n] = clamp(at[0], Sum(-0x1p28), Sum(0x1p28));
      y[n] = clamp(at[1], Sum(-0x1p28), Sum(0x1p28));
    }
  }
  Pack<Sample, count> samples;
#pragma unroll
  for (int n = 0; n < count; ++n) {
    const int32 left = int32(round_down(x[n])), top = int32(round_down(y[n]));
    samples[n] = {frame.anchor_x + left, frame.anchor_y + top, x[n] - Sum(left), y[n] - Sum(top)};
  }
  return samples;
}

DEVICE void add_elements(const CropSampleParams& p, OFFSET image, const Sample& sample,
                         Pixel& sums) {
  const Sum margin = edge_margin(p);
  const auto is_within = [=](int32 whole, Sum share, int32 side) {
    return (Sum(whole) + share >= -margin) & (Sum(whole - (side - 1)) + share <= margin);
  };
  const bool is_on = is_within(sample.column, sample.right, p.width) &
                     is_within(sample.row, sample.lower, p.height);
  const bool is_clamped = (p.replicate != 0) | ((p.fades == 0) & is_on);
  Pixel taps[4];
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const int32 y = sample.row + tap / 2, x = sample.column + tap % 2;
    const int32 row = clamp(y, 0, p.height - 1), column = clamp(x, 0, p.width - 1);
    const OFFSET pixel = image + row * OFFSET(p.per_row) + column * OFFSET(p.per_pixel);
    const bool is_read = is_clamped | ((p.fades != 0) & (row == y) & (column == x));
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
      const Sum value = convert<Sum>(load(p.picture + (pixel + OFFSET(p.channels[c].offset))));
      taps[tap][c] = is_read ? value : p.channels[c].fill.as<Sum>();
    }
  }
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    sums[c] += blend(blend(taps[0][c], taps[1][c], sample.right),
                     blend(taps[2][c], taps[3][c], sample.right), sample.lower);
  }
}

// Aligned words reach a little past a pair, so its rows must not be the picture's first or last.
DEVICE bool can_read_words(const CropSampleParams& p, const Sample& sample) {
  return (uint32(sample.column) < uint32(p.width - 1)) &
         (uint32(sample.row - 1) < uint32(greater(p.height - 3, 0)));
}

// Returns 2^23 plus byte n. That is faster than an instruction that converts a byte.
DEVICE float above_2p23(uint32 bytes, int n) {
  return bit_cast<float>(__byte_perm(bytes, 0x4b000000u, 0x7440 + n));
}

DEVICE void add_words(const CropSampleParams& p, OFFSET image, const Sample& sample, Pixel& sums) {
  const int32 misaligned = int32(reinterpret_cast<uint64>(p.picture) & 3);
  const auto* first_word =
      reinterpret_cast<const uint32*>(reinterpret_cast<uint64>(p.picture) - misaligned);
  const OFFSET corner = image + (OFFSET(p.pair_start) + misaligned) +
                        sample.row * OFFSET(p.per_row) + sample.column * OFFSET(p.per_pixel);
  Pixel rows[2];
#pragma unroll
  for (int down = 0; down < 2; ++down) {
    const OFFSET at = corner + down * OFFSET(p.per_row);
    const uint32* words = first_word + (at >> 2);
    const uint32 skipped = uint32(at) * 8 % 32, a = load(words), b = load(words + 1);
    const uint32 c = load_or_zero<1>(words + 2, skipped > 64u - 8 * p.pair_bytes)[0];
    const uint32 low = __funnelshift_r(a, b, skipped), high = __funnelshift_r(b, c, skipped);
    const uint32 left = __byte_perm(low, high, p.left_bytes),
                 right = __byte_perm(low, high, p.right_bytes);
#pragma unroll
    for (int n = 0; n < CHANNELS; ++n) {
      const float from = above_2p23(left, n);
      rows[down][n] = fma(Sum(above_2p23(right, n) - from), sample.right, Sum(from - 0x1p23f));
    }
  }
#pragma unroll
  for (int n = 0; n < CHANNELS; ++n) sums[n] += blend(rows[0][n], rows[1][n], sample.lower);
}

// Adds one sample to each of a thread's pixels.
DEVICE void add_samples(const CropSampleParams& p, const CropFrame& frame, Sum u, Sum v,
                        Sum within_row, Pack<Pixel, RUN>& sums) {
  const OFFSET image = frame.image * OFFSET(p.per_image);
  const auto samples = locate<RUN>(frame, u, v, within_row);
  bool in_words = true;
#pragma unroll
  for (int n = 0; n < RUN; ++n) {
    if (!BYTE_PIXELS) add_elements(p, image, samples[n], sums[n]);
    in_words &= can_read_words(p, samples[n]);
  }
  if (!BYTE_PIXELS) return;
  if (in_words) {
#pragma unroll
    for (int n = 0; n < RUN; ++n) add_words(p, image, samples[n], sums[n]);
    return;
  }
  // This is rare, so it takes few registers: one pixel at a time, whose sums then go to the back.
#pragma unroll 1
  for (int turn = 0; turn < RUN; ++turn, v += 1) {
    Pixel own = sums[0];
    add_elements(p, image, locate<1>(frame, u, v, within_row)[0], own);
#pragma unroll
    for (int n = 0; n < RUN; ++n) sums[n] = n + 1 < RUN ? sums[(n + 1) % RUN] : own;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    crop_sample(const CropSampleParams p) {
  const Tile tile(p, threadIdx.x % WARP, WARP);
  if (!tile.exists || tile.column >= p.columns) return;
  const CropFrame frame = tile.frame(p);
  if (tile.column >= frame.used) return tile.write_unused(p, frame);

  Pack<Pixel, RUN> sums = {};
  const Sum u = Sum(tile.column - (frame.used >> 1)), v = Sum(tile.top - (p.rows >> 1));
  if constexpr (ANTIALIAS) {
    const auto offset = [](int32 n, Sum step) { return fma(Sum(n) + Sum(0.5), step, Sum(-0.5)); };
    Pack<Pixel, RUN> pending = {};
    for (int32 s = 0, t = 0; t < frame.samples_v;) {
      add_samples(p, frame, u + offset(s, frame.step_u), v, offset(t, frame.step_v), pending);
      if (++s == frame.samples_u) s = 0, ++t;
      if (s % SHORT_SUM > 0) continue;
#pragma unroll
      for (int n = 0; n < RUN; ++n) {
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) kahan_add(sums[n][c], pending[n][c]);
      }
    }
  } else {
    add_samples(p, frame, u, v, 0, sums);
  }
  tile.write_means(p, frame, [&](int n, int c) { return sums[n][c]; });
}
