// Boxes as every engine reads them. boxes.cu writes this form, and cuda/boxes.py uploads it.
#pragma once

#include "common.cuh"

// A bad box has image -1, level 0 and zeros for numbers.
struct Place {
  int32 image;
  int32 level;
};

template <typename Real>
struct BoxList {
  const Real* numbers;  // (K, 4, 5 or 8), not yet scaled
  const int32* places;  // (K, 2)
  int32 count;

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
