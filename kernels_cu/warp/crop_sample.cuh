// This header holds what the two kernels that sample a picture share: their parameters, the tile
// that a warp owns, and the writing of its results.
//
// Macros, from plan_sample in _cuda/crop.py, beside that of crop.cuh:
//   SOURCE, TARGET, OFFSET    the types of the picture, of `out`, and of an index into them
//   CHANNELS                  in this launch, at most 4
//   RUN                       rows in a tile
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#pragma once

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
  int32 height, width, rows, columns;
  int32 replicate, fades;  // These follow edge_rule in _geometry/crops.py.
  int32 team_bits;         // In crop_upright.cu, 2^team_bits lanes share a column.
  // These give the bytes of a pair of pixels, and which of those are each pixel's channels.
  int32 pair_bytes;
  uint32 left_bytes, right_bytes;
  CropChannel channels[4];
};

// Returns how far beyond the centres of the edge pixels a sample still lies on the picture.
DEVICE Sum edge_margin(const CropSampleParams& p) {
  return Sum(0.5) + Sum(0x1p-20) * Sum(greater(p.height, p.width));
}

// Interpolates between two values, and leaves out a NaN that has no weight.
DEVICE Sum blend(Sum a, Sum b, Sum share) {
  return is_floating<SOURCE> && share == 0 ? a : fma(b - a, share, a);
}

DEVICE TARGET stored(Sum value) {
  return convert<TARGET>(is_floating<TARGET> ? value : clamp(value + Sum(0.5), Sum(0), Sum(255)));
}

// A warp owns a tile of RUN rows of one crop, and this thread works on one of its columns.
struct Tile {
  OFFSET box;
  int32 top, column;
  bool exists;

  DEVICE Tile(const CropSampleParams& p, int32 own_column, int32 columns) {
    box = (OFFSET(p.first_block) + OFFSET(blockIdx.x)) * (THREADS / WARP) + threadIdx.x / WARP;
    exists = box < OFFSET(p.tiles);
    top = int32(p.tiles_y.divmod(box)) * RUN;
    column = int32(p.tiles_x.divmod(box)) * columns + own_column;
  }

  DEVICE CropFrame frame(const CropSampleParams& p) const {
    const auto* words =
        reinterpret_cast<const uint32*>(static_cast<const CropFrame*>(p.frames) + box);
    return bit_cast<CropFrame>(load_pack<sizeof(CropFrame) / 4>(words));
  }

  // Writes `value_of(row, channel)` down the thread's column.
  template <typename Values>
  DEVICE void write(const CropSampleParams& p, Values value_of) const {
    const OFFSET first = box * OFFSET(p.out_per_crop) + top * OFFSET(p.out_per_row) +
                         column * OFFSET(p.out_per_pixel);
#pragma unroll
    for (int n = 0; n < RUN; ++n) {
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        const OFFSET at = first + n * OFFSET(p.out_per_row) + c * OFFSET(p.out_per_channel);
        if (n == 0 || top + n < p.rows) p.out[at] = stored(value_of(n, c));
      }
    }
  }

  DEVICE void write_unused(const CropSampleParams& p, const CropFrame& frame) const {
    write(p, [&](int, int) { return frame.image < 0 ? not_a_number<Sum>() : 0; });
  }

  // Normalises and writes the means of the samples that add up to `sum_of(row, channel)`.
  template <typename Sums>
  DEVICE void write_means(const CropSampleParams& p, const CropFrame& frame, Sums sum_of) const {
    write(p, [&](int n, int c) {
      const CropChannel& channel = p.channels[c];
      return fma(sum_of(n, c), frame.step_u * frame.step_v, -channel.mean.as<Sum>()) *
             channel.gain.as<Sum>();
    });
  }
};
