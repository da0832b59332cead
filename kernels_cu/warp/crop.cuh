// Holds what crop_prepare.cu tells the sampling kernels of a region. Macro: SUM (the type of
// weights and sums).
#pragma once

#include "../geometry/outline.cuh"

using Sum = SUM;

// A position is kept as a whole pixel near the crop's middle and an offset from it, so float32
// loses no more far from the picture's corner than near it. With (u, v) counted from column
// used / 2 and row rows / 2, the offset is (x . (u, v, 1), y . (u, v, 1)) / (depth . (u, v) + 1).
struct alignas(16) CropFrame {
  Sum x[3], y[3], depth[2];
  Sum step_u, step_v;          // between a pixel's samples
  int32 samples_u, samples_v;  // A pixel takes this many along each axis.
  int32 anchor_x, anchor_y;
  int32 used;   // columns; 0 if the region gives no crop
  int32 image;  // -1 for a bad region
};
