// Holds what the separable kernels share. Macros, beside AXIS (upright.cuh) and REAL (bins.cuh):
//   WIDTH          channels in a group, which divides their number
//   CHANNELS_LAST  the memory order of the maps and the output
//   OFFSET         the type of an index into one image of a map, or one box of the output
#pragma once

#include "../geometry/upright.cuh"

struct Level {
  Real scale;
  int32 height, width;
};

struct Pooling {
  Size maps[MAX_LEVELS];
  Constant scales[MAX_LEVELS];
  AxisRule rule;
  LaunchCount rows, columns;  // of bins
  int32 first_level, channels;
  int32 bin_rows, bin_columns;

  DEVICE Level level(int index) const {
    return {scales[index].as<Real>(), maps[index].height, maps[index].width};
  }

  DEVICE Axis axis(const Pack<Real, 4>& box, const Level& level, bool is_x) const {
    return Axis::over(is_x ? box[0] : box[1], is_x ? box[2] : box[3], level.scale,
                      is_x ? Count<Real>(columns) : Count<Real>(rows), rule);
  }
};

using Sums = Pack<Real, WIDTH>;

// Offsets are added without a sign, which keeps the compiler from widening each of their terms.
using Offset = Select<sizeof(OFFSET) == 4, uint32, uint64>;

// Describes how one image of a map, or one box of the output, lies in memory.
struct Layout {
  int32 channels;
  Offset pixels;

  DEVICE Offset of_pixel(Offset pixel) const { return CHANNELS_LAST ? pixel * channels : pixel; }
  DEVICE Offset of_group(int32 group) const { return group * WIDTH * (CHANNELS_LAST ? 1 : pixels); }

  // Returns image or box `index` of `all`. Adding as integers stops the compiler from folding this
  // sum into each later offset, so that an access costs one wide multiply-add.
  template <typename T>
  DEVICE T* find(T* all, int64 index) const {
    return reinterpret_cast<T*>(reinterpret_cast<uint64>(all) +
                                uint64(index) * (pixels * channels) * sizeof(T));
  }

  template <typename T>
  DEVICE Pack<T, WIDTH> load_group(const T* image, Offset at) const {
    Pack<T, WIDTH> values;
    if constexpr (CHANNELS_LAST) {
      values = load_pack<WIDTH>(image + at);
    } else {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) values[c] = load(image + (at + c * pixels));
    }
    return values;
  }

  template <typename T>
  DEVICE void store_group(T* image, Offset at, const Sums& sums) const {
    if constexpr (CHANNELS_LAST) {
      store_pack(image + at, convert_pack<T>(sums));
    } else {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) image[at + c * pixels] = convert<T>(sums[c]);
    }
  }
};
