// Every engine reads its boxes through this: as normalise.cuh wrote them, or in the caller's array.
#pragma once

#include "../common/common.cuh"

// One launch takes this many levels. Any more take further launches.
constexpr int MAX_LEVELS = 8;
constexpr int LARGEST_COORDINATE = 1 << 24;  // once scaled

// Says which map a box is on. An invalid box has image -1, level 0 and zeros for numbers.
struct MapIndex {
  int32 image, level;
};

struct Size {
  int32 height, width;
};

struct Range {
  int32 first, end;

  DEVICE int32 size() const { return end - first; }
  DEVICE bool is_empty() const { return end <= first; }
  DEVICE bool holds(int32 at) const { return (at >= first) & (at < end); }
  DEVICE Range within(Range other) const {
    return {greater(first, other.first), lesser(end, other.end)};
  }
};

// Returns `value` if it is a whole number in [0, end), else -1.
template <typename Real>
DEVICE int32 index_below(Real value, int32 end) {
  const int32 index = int32(clamp(value, Real(-1), Real(0x1p31 - 0x1p7)));
  return Real(index) == value && index < end ? index : -1;
}

template <typename Real>
struct Upright {
  Pack<Real, 4> corners;  // x1, y1, x2, y2, not yet scaled
  MapIndex map_index;
};

template <typename Real>
struct BoxList {
  const Real* numbers;       // (K, 4, 5 or 8), not yet scaled
  const int32* map_indices;  // (K, 2), or null if `numbers` is the caller's own array
  int32 count;
  // These describe the caller's array, which has upright boxes for one level.
  int32 row_stride, has_image_column, images;
  Constant scale;

  DEVICE Upright<Real> upright(int32 box) const {
    if (map_indices) return {read<4>(box), map_index(box)};
    const Real* row = numbers + int64(box) * row_stride;
    const int32 image = index_below(has_image_column ? load(row - 1) : 0, images);
    Pack<Real, 4> corners;
    bool is_good = image >= 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      corners[n] = load(row + n);
      is_good &= fabs(mul(corners[n], scale.as<Real>())) <= LARGEST_COORDINATE;
    }
    return {is_good ? corners : Pack<Real, 4>{}, {is_good ? image : -1, 0}};
  }

  // This and `read` are for normalised boxes only.
  DEVICE MapIndex map_index(int32 box) const {
    return bit_cast<MapIndex>(load_pack<2>(map_indices + 2 * int64(box)));
  }

  template <int per_box>
  DEVICE Pack<Real, per_box> read(int32 box) const {
    return load_pack<per_box>(numbers + per_box * int64(box));
  }
};
