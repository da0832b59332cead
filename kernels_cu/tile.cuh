// The tiles of a map's gradient, for kernels in which a block owns one tile in some channels.
#pragma once

#include "common.cuh"

struct Tiling {
  Divisor across, down, chunks;
  int64 count;
};

template <int width, int height, int channels>
struct Tile {
  int32 left, top, image;
  OFFSET channel;

  DEVICE Tile(const Tiling& tiling, OFFSET index) {
    left = int32(tiling.across.peel(index)) * width;
    top = int32(tiling.down.peel(index)) * height;
    channel = tiling.chunks.peel(index) * channels;
    image = int32(index);
  }
};
