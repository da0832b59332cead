// The separable engine: out[k,c,i,j] = Σy Σx wy[k,i,y] · wx[k,j,x] · x[n,c,y,x].
//
// Its kernels take channels in groups of WIDTH, which divides their number. OFFSET addresses one
// image of a map, or one box of the output.
#pragma once

#include "boxes.cuh"
#include "upright.cuh"

// Levels in one launch. Any more take further launches.
constexpr int MAX_LEVELS = 8;

struct Level {
  double scale;
  int32 height;
  int32 width;
};

struct Pooling {
  Level levels[MAX_LEVELS];
  AxisRule rule;
  int32 first_level;
  int32 level_count;  // in this launch
  int32 channels;
  int32 bin_rows;
  int32 bin_columns;

  DEVICE Axis axis(const Pack<Real, 4>& box, const Level& level, bool is_x) const {
    return Axis::over(is_x ? box[0] : box[1], is_x ? box[2] : box[3], Real(level.scale),
                      is_x ? bin_columns : bin_rows, rule);
  }
};

using Sums = Pack<Real, WIDTH>;

// How one image of a map, or one box of the output, lies in memory.
struct Layout {
  int32 channels;
  OFFSET pixels;

  DEVICE int64 size() const { return int64(pixels) * channels; }
  DEVICE OFFSET of_pixel(OFFSET pixel) const { return CHANNELS_LAST ? pixel * channels : pixel; }
  DEVICE OFFSET of_group(int32 group) const { return group * WIDTH * (CHANNELS_LAST ? 1 : pixels); }

  template <typename T>
  DEVICE Pack<T, WIDTH> load_group(const T* first) const {
    if constexpr (CHANNELS_LAST) return load_pack<WIDTH>(first);
    Pack<T, WIDTH> values;
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) values[c] = load(first + c * pixels);
    return values;
  }

  template <typename T>
  DEVICE void store_group(T* first, const Sums& sums) const {
    if constexpr (CHANNELS_LAST) {
      store_pack(first, convert_pack<T>(sums));
    } else {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) first[c * pixels] = convert<T>(sums[c]);
    }
  }
};
