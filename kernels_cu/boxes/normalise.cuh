// Reads boxes of any form, strides and type, and writes the form of boxes.cuh. A thread owns a box.
// A launch takes up to MAX_PARTS arrays of boxes and MAX_LEVELS levels. Further levels follow in
// later launches, each of which rewrites the boxes that belong to one of its own.
// Macros: REAL (the type written), NUMBERS (4, 5 or 8 in a box, 6 or 9 in a matrix), and
// THREADS (in a block).
#pragma once

#include "../common/any_type.cuh"
#include "boxes.cuh"
#include "../common/collective.cuh"

constexpr int MAX_PARTS = 64;

// Holds one number for each box or image; `first` is null if they were not given.
struct Column {
  const uint8* first;
  int64 stride;  // in bytes
  int32 type;

  DEVICE double at(int64 row) const { return load_real(first + row * stride, type); }
};

constexpr int GROUP = NUMBERS % 3 ? 2 : 3;  // the numbers of a point, or of a matrix's row

// Describes one array of boxes. Number n lies n / GROUP group strides and n % GROUP number strides
// into it.
struct Part {
  const uint8* first;  // after any image column
  int64 row_stride, group_stride, number_stride;
  int32 first_box, type;
};

struct NormaliseParams {
  REAL* numbers;       // (K, NUMBERS)
  int32* map_indices;  // (K, 2)
  int32 images, has_image_column;
  int32 first_part, part_count, end_box;
  Column image_index, boxes_per_image, levels;
  double scales[MAX_LEVELS];
  double level_threshold;
  int32 first_level, level_count;  // of this launch, and over all launches
  Part parts[MAX_PARTS];
};

// Returns the image to which the counts give `box`, or -1. A count that is negative or fractional
// gives no boxes. The whole warp calls it, with boxes that ascend.
DEVICE int32 counted_image(const Column& counts, int32 images, int32 box) {
  const int lane = threadIdx.x % WARP;
  const int32 first_box = __shfl_sync(ALL_LANES, box, 0);
  const int32 last_box = __shfl_sync(ALL_LANES, box, WARP - 1);
  int32 image = -1;
  int64 given = 0;
  for (int64 first = 0; first < images && given <= last_box; first += WARP) {
    const double count = first + lane < images ? counts.at(first + lane) : 0;
    const bool is_whole = count > 0 && count == round_down(count);
    const int64 end = given + running_sum(is_whole ? int64(lesser(count, 0x1p31)) : 0);
    given = __shfl_sync(ALL_LANES, end, WARP - 1);
    if (given <= first_box) continue;
    int ended = 0;
    for (int step = WARP / 2; step > 0; step /= 2) {
      if (__shfl_sync(ALL_LANES, end, ended + step - 1) <= box) ended += step;
    }
    if (image < 0 && box < given) image = int32(first + ended);
  }
  return image;
}

// Returns the coarsest of this launch's levels on which the box is large enough, else 0.
DEVICE int32 level_by_size(const NormaliseParams& p, const Pack<REAL, NUMBERS>& box) {
  const REAL side = sqrt(mul(sub(box[2], box[0]), sub(box[3], box[1])));
  int32 level = 0;
  for (int i = 0; i < lesser(p.level_count - p.first_level, MAX_LEVELS); ++i) {
    if (mul(side, REAL(p.scales[i])) >= REAL(p.level_threshold)) level = p.first_level + i;
  }
  return level;
}

DEVICE bool is_in_range(const Pack<REAL, NUMBERS>& box, REAL scale) {
  bool in_range = true;
#pragma unroll
  for (int n = 0; n < NUMBERS; ++n) {
    const bool is_angle = NUMBERS == 5 && n == 4;
    in_range &=
        is_angle ? fabs(box[n]) < infinity<REAL>() : fabs(mul(box[n], scale)) <= LARGEST_COORDINATE;
  }
  return in_range;
}

// Normalises the boxes. Each box's thread then calls `use(box, numbers, image)` with what it wrote.
// The whole grid calls it.
template <typename Use>
DEVICE void normalise(const NormaliseParams& p, Use use) {
  for (int64 first = p.parts[0].first_box + int64(blockIdx.x) * THREADS; first < p.end_box;
       first += int64(gridDim.x) * THREADS) {
    // Threads past the end repeat the last box, so that every warp stays whole.
    const int32 k = int32(lesser<int64>(first + threadIdx.x, p.end_box - 1));
    int index = 0;
    for (int step = MAX_PARTS / 2; step > 0; step /= 2) {
      if (index + step < p.part_count && p.parts[index + step].first_box <= k) index += step;
    }
    const Part part = p.parts[index];
    const uint8* row = part.first + (k - part.first_box) * part.row_stride;
    Pack<REAL, NUMBERS> box = load_reals<REAL, NUMBERS>(
        [&](int n) { return row + n / GROUP * part.group_stride + n % GROUP * part.number_stride; },
        part.type);

    int32 image = p.first_part + index < p.images ? p.first_part + index : -1;
    if (p.has_image_column) {
      image = index_below(load_real(row - part.number_stride, part.type), p.images);
    } else if (p.image_index.first) {
      image = index_below(p.image_index.at(k), p.images);
    } else if (p.boxes_per_image.first) {
      image = counted_image(p.boxes_per_image, p.images, k);
    }

    const int32 level =
        p.levels.first ? index_below(p.levels.at(k), p.level_count) : level_by_size(p, box);
    const bool is_here = level >= p.first_level && level - p.first_level < MAX_LEVELS;
    if (first + threadIdx.x >= p.end_box || (p.first_level > 0 && !is_here)) continue;
    const bool is_good =
        image >= 0 && is_here && is_in_range(box, REAL(p.scales[level - p.first_level]));
#pragma unroll
    for (int n = 0; n < NUMBERS; ++n) {
      box[n] = is_good ? box[n] : 0;
      p.numbers[int64(k) * NUMBERS + n] = box[n];
    }
    store_pack(p.map_indices + 2 * int64(k),
               Pack<int32, 2>{is_good ? image : -1, is_good ? level : 0});
    use(k, box, is_good ? image : -1);
  }
}
