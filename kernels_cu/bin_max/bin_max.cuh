// Computes the bins of roi_pool. Macro: REAL (the type of the boxes and of positions).
#pragma once

#include "../boxes/boxes.cuh"

using Real = REAL;

struct BinAxis {
  Real start, bin, length;

  DEVICE BinAxis(Real from, Real to, Real scale, int32 bins, int32 pixels) {
    start = round_half_away(mul(from, scale));
    const Real size = add(sub(round_half_away(mul(to, scale)), start), Real(1));
    bin = quo(greater(size, Real(1)), Real(bins));
    length = Real(pixels);
  }

  // Bin i holds the pixels [begin(i), end(i)). Neither falls as i grows.
  DEVICE int32 begin(int32 i) const { return on_map(round_down(mul(bin, Real(i)))); }
  DEVICE int32 end(int32 i) const { return on_map(round_up(mul(bin, Real(i + 1)))); }
  DEVICE int32 on_map(Real offset) const {
    return int32(clamp(add(offset, start), Real(0), length));
  }
};

struct BinGrid {
  BoxList<Real> boxes;
  int32 height, width;  // of the map
  double scale;
  int64 channels;
  int32 bins_y, bins_x;

  DEVICE BinAxis across(const Pack<Real, 4>& box) const {
    return {box[0], box[2], Real(scale), bins_x, width};
  }
  DEVICE BinAxis down(const Pack<Real, 4>& box) const {
    return {box[1], box[3], Real(scale), bins_y, height};
  }
};
