// out[k,c,i,j] = (the mean of the pixel's bilinear samples of channel c - mean[c]) * gain[c]: from
// a picture (N, H, W, C) with any strides to crops in either order of axes.
//
// A warp owns RUN rows of 32 columns of one crop, and a thread a column of those in every channel.
// So a warp's loads fall near one another and its stores coalesce.
//
// Macros, from plan_sample in _cuda/crop.py, beside crop.cuh's:
//   SOURCE, TARGET, OFFSET    the types of the picture, of `out`, and of an index into them
//   CHANNELS                  in this launch, at most 4
//   BYTE_PIXELS               two pixels in a row are uint8 within 8 bytes, and are read as words
//   RUN                       rows that a thread owns
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "crop.cuh"

struct CropChannel {
  int64 offset;  // in a pixel of the picture
  Constant fill, mean, gain;
};

struct CropSampleParams {
  const void* frames;  // (K,) of CropFrame
  const SOURCE* picture;
  TARGET* out;  // at this launch's first channel
  int64 per_image, per_row, per_pixel;
  int64 pair_start;  // from a pixel to its pair's first byte, which can be a whole plane on
  int64 out_per_crop, out_per_channel, out_per_row, out_per_pixel;
  int64 tiles, first_block;  // of all the crops, and of this launch
  Divisor tiles_x, tiles_y;
  int32 height, width, rows, columns, replicate;
  // These give the bytes of a pair of pixels, and which of those are each pixel's channels.
  int32 pair_bytes;
  uint32 left_bytes, right_bytes;
  CropChannel channels[4];
};

using Pixel = Pack<Sum, CHANNELS>;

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

// Interpolates between two values, and leaves out a NaN that has no weight.
DEVICE Sum blend(Sum a, Sum b, Sum share) {
  return is_floating<SOURCE> && share == 0 ? a : fma(b - a, share, a);
}

DEVICE void add_elements(const CropSampleParams& p, OFFSET image, const Sample& sample,
                         Pixel& sums) {
  Pixel taps[4];
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const int32 y = sample.row + tap / 2, x = sample.column + tap % 2;
    const int32 row = clamp(y, 0, p.height - 1), column = clamp(x, 0, p.width - 1);
    const OFFSET pixel = image + row * OFFSET(p.per_row) + column * OFFSET(p.per_pixel);
    const bool is_read = (p.replicate != 0) | ((row == y) & (column == x));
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

DEVICE TARGET stored(Sum value) {
  return convert<TARGET>(is_floating<TARGET> ? value : clamp(value + Sum(0.5), Sum(0), Sum(255)));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    crop_sample(const CropSampleParams p) {
  OFFSET box = (OFFSET(p.first_block) + OFFSET(blockIdx.x)) * (THREADS / WARP) + threadIdx.x / WARP;
  if (box >= OFFSET(p.tiles)) return;
  const int32 top = int32(p.tiles_y.divmod(box)) * RUN;
  const int32 column = int32(p.tiles_x.divmod(box)) * WARP + threadIdx.x % WARP;
  if (column >= p.columns) return;
  const auto* words =
      reinterpret_cast<const uint32*>(static_cast<const CropFrame*>(p.frames) + box);
  const auto frame = bit_cast<CropFrame>(load_pack<sizeof(CropFrame) / 4>(words));
  const OFFSET first =
      box * OFFSET(p.out_per_crop) + top * OFFSET(p.out_per_row) + column * OFFSET(p.out_per_pixel);
  const auto write = [&](auto value_of) {
#pragma unroll
    for (int n = 0; n < RUN; ++n) {
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        const OFFSET at = first + n * OFFSET(p.out_per_row) + c * OFFSET(p.out_per_channel);
        if (n == 0 || top + n < p.rows) p.out[at] = stored(value_of(n, c));
      }
    }
  };
  if (column >= frame.used) {
    return write([&](int, int) { return frame.image < 0 ? not_a_number<Sum>() : 0; });
  }

  Pack<Pixel, RUN> sums = {};
  const Sum u = Sum(column - (frame.used >> 1)), v = Sum(top - (p.rows >> 1));
  const auto offset = [](Sum n, Sum step) { return fma(n + Sum(0.5), step, Sum(-0.5)); };
  Sum s = 0, t = 0;
  do {
    add_samples(p, frame, u + offset(s, frame.step_u), v, offset(t, frame.step_v), sums);
    s += 1;
    if (offset(s, frame.step_u) > Sum(0.5)) s = 0, t += 1;
  } while (offset(t, frame.step_v) < Sum(0.5));

  write([&](int n, int c) {
    const CropChannel& channel = p.channels[c];
    return fma(sums[n][c], frame.step_u * frame.step_v, -channel.mean.as<Sum>()) *
           channel.gain.as<Sum>();
  });
}
