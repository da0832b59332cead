// Boxes as every engine reads them. normalise.cuh writes this form, and cuda/boxes.py uploads it.
#pragma once

#include "common.cuh"

// A bad box has image -1, level 0 and zeros for numbers.
struct Place {
  int32 image;
  int32 level;
};

struct BoxSpan {
  int32 first;
  int32 end;
};

template <typename Real>
struct BoxList {
  const Real* numbers;  // (K, 4, 5 or 8), not yet scaled
  const int32* places;  // (K, 2)
  int32 count;
  const int32* spans;  // (N, 2): K less an image's first box, and its last box plus 1; or null

  // Boxes among which are all the good ones of `image`. A search need look no further.
  DEVICE BoxSpan span(int32 image) const {
    if (!spans) return {0, count};
    const Pack<int32, 2> ends = load_pack<2>(spans + 2 * int64(image));
    return {count - ends[0], ends[1]};
  }

  DEVICE Place place(int32 box) const {
    return bit_cast<Place>(load_pack<2>(places + 2 * int64(box)));
  }

  template <int per_box>
  DEVICE Pack<Real, per_box> read(int32 box) const {
    const Real* first = numbers + per_box * int64(box);
    if constexpr (per_box % 4 == 0) {
      return load_pack<per_box>(first);
    } else {
      Pack<Real, per_box> all;
#pragma unroll
      for (int i = 0; i < per_box; ++i) all[i] = load(first + i);
      return all;
    }
  }
};
