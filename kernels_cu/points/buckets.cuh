// Cuts each level into buckets of cells. The GPU does it, since the host may not know the shapes.
//
// A point's cell is its last tap, so a level has one more row and column of cells than of pixels.
// Its macros are those of points.cuh.
#pragma once

#include "points.cuh"

// A bucket has at most this many cells. _cuda/points.py repeats these.
constexpr int BUCKET_HEIGHT = 8, BUCKET_WIDTH = 16;

// Cuts one axis of a level. Its buckets are about equal, since a sliver would keep few threads
// busy.
struct Cuts {
  uint32 count, size, inverse;

  DEVICE static Cuts of(uint32 pixels, uint32 longest) {
    const uint32 count = pixels / longest + 1, size = pixels / count + 1;
    return {count, size, ~0u / size + 1};
  }
  DEVICE uint32 bucket(uint32 cell) const { return __umulhi(cell, inverse); }
};

struct __align__(16) LevelBuckets {
  Cuts y, x;
  int32 first, first_sum;

  // Neighbouring buckets both reach the pixels between them, so a level's sums have those twice.
  DEVICE int32 sums_across(const Level& level) const { return level.width + x.count - 1; }
  DEVICE int32 number(uint32 row, uint32 column) const { return first + row * x.count + column; }
};

struct Buckets {
  LevelBuckets at[MOST_LEVELS];
  int32 count;  // also the bucket of points that are off their level

  // Cuts every level. The whole block calls it, after `levels.read`.
  DEVICE void cut(const PointsParams& p, const Levels& levels) {
    if (const int number = threadIdx.x; number < WARP) {
      const bool is_real = number < p.shapes.levels && !levels.are_wrong;
      const Level level = is_real ? levels.at[number] : Level{1, 1};
      LevelBuckets own = {Cuts::of(level.height, BUCKET_HEIGHT),
                          Cuts::of(level.width, BUCKET_WIDTH)};
      const int32 buckets = is_real * own.y.count * own.x.count, end = running_sum(buckets);
      const int32 sums = (level.height + own.y.count - 1) * own.sums_across(level);
      own.first = end - buckets, own.first_sum = running_sum(sums) - sums;
      at[number] = own;
      if (number == WARP - 1) count = end;
    }
    __syncthreads();
  }
};
