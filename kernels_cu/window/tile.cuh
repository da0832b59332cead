// Describes how tile.cu cuts up its work, and where a block keeps what it has reduced so far.
//
// A line is one channel of one image. A thread carries WIDTH lines, which share all geometry. A
// band is RUN_Y consecutive target rows. A block owns consecutive bands, of any number of images,
// in a range of columns and a chunk of the channels.
//
// Macros, from plan_tile in _cuda/window/tile.py, beside those of window.cuh and window_axis.cuh:
//   WIDTH, VECTOR       a thread's lines, and whether they are neighbours in memory
//   RUN_Y, RUN_X        the neighbouring targets that a thread reduces together
//   KERNEL_Y, KERNEL_X  a window's size where a run's windows overlap at stride 1, or else 0
//   DEEP                whether there is a z axis
//   CHANNELS_LAST       the memory order
//   LONG_SUMS           whether an axis has so many taps that sums are kept in float64
//   THREADS             the threads of a block
#pragma once

#include "window.cuh"
#include "../geometry/window_axis.cuh"

using Wide = Select<LONG_SUMS, double, Sum>;
using Accumulator = Reduced<Wide>;
using Lines = Pack<Accumulator, WIDTH>;

struct TileAxis {
  WindowAxis windows;
  int64 source_size, target_size;
  Divisor parts;  // the planes along z, the bands along y, and the tiles along x

  DEVICE Slice sources_of(OFFSET target) const {
    return BACKWARD ? windows.windows_of(target) : windows.cells_of(target);
  }
  // Returns the unbroken range of sources that `count` consecutive targets may need.
  DEVICE Slice sources_of(OFFSET first, int count) const {
    const OFFSET last = lesser<OFFSET>(first + count, OFFSET(target_size)) - 1;
    return BACKWARD ? windows.windows_over(first, last) : windows.cells_under(first, last);
  }
  // Returns the first source of a target at stride 1, which may lie before the array.
  DEVICE OFFSET start_of(OFFSET target) const {
    const OFFSET before = OFFSET(windows.before);
    return BACKWARD ? target + before - OFFSET(windows.kernel) + 1 : target - before;
  }
};

// Says where a thread's lines start, unless they are a vector. They lie in equal parts of the
// images or the channels. The last part may overlap the one before, and then only that one writes.
struct Spacing {
  int64 step, last;

  template <typename T>
  DEVICE T* line(T* first, int n) const {
    if (n == 0) return first;
    // In unsigned bytes, the address takes the fewest instructions.
    using Unsigned = Select<sizeof(OFFSET) == 4, uint32, uint64>;
    const uint64 distance = Unsigned(n < WIDTH - 1 ? step : last);
    return (T*)((const uint8*)first + distance * uint32((n < WIDTH - 1 ? n : 1) * sizeof(T)));
  }
};

struct TileParams {
  WindowArrays arrays;
  TileAxis z, y, x;
  Divisor chunks, chunk;                          // of packs, which are a thread's part of a pixel
  Divisor source_lanes, run_lanes, target_lanes;  // the threads along a row, in each step
  Divisor target_width;
  Spacing source_lines, target_lines;
  int64 first_block, bands, channels;
  int64 channel_end;  // of a thread's first line
  // The last line repeats another where the first line's offset or channel is below these.
  int64 repeated_offsets, repeated_channels;
  int32 block_bands, columns;
  int32 pitch;  // the bytes of one pack's row in shared memory

  DEVICE OFFSET inner() const { return CHANNELS_LAST ? OFFSET(channels) : 1; }
  DEVICE int packs() const { return CHANNELS_LAST ? int(chunk.value) : 1; }
};

struct Band {
  OFFSET image;  // the offset of the source's first element
  OFFSET top;    // its first row
  OFFSET cell;   // the flat position of its first target
  Slice z, y;    // its sources
};

struct __align__(8) Row {
  OFFSET offset;  // in the target, or -1 past the end of the last band
  Sum share;      // what a mean multiplies by, apart from its share along x
};

// A thread keeps to one column and one pack, so it works out their geometry once for all its rows.
struct Place {
  int column, pack, first_row, row_step;
  OFFSET channel;
  bool is_real;
};

// Describes the part of the arrays that a block owns.
struct Tile {
  static constexpr int PACK = VECTOR ? WIDTH : 1;
  OFFSET first_band, first_target, first_channel;
  Slice sources;  // along x
  int bands, targets;

  DEVICE explicit Tile(const TileParams& p) {
    OFFSET rest = OFFSET(p.first_block) + OFFSET(blockIdx.x);
    first_channel = CHANNELS_LAST ? p.chunks.divmod(rest) * p.packs() * PACK : 0;
    first_target = p.x.parts.divmod(rest) * p.columns;
    first_band = rest * p.block_bands;
    targets = int(lesser<OFFSET>(OFFSET(p.x.target_size) - first_target, p.columns));
    bands = int(lesser<OFFSET>(OFFSET(p.bands) - first_band, p.block_bands));
    sources = p.x.sources_of(first_target, targets);
  }

  // Returns this thread's place among `columns` in its nth turn. Rows longer than a block take
  // turns.
  DEVICE Place place(const TileParams& p, const Divisor& lanes, int columns, int turn = 0) const {
    int first_row = threadIdx.x;
    int column = lanes.divmod(first_row) + turn * THREADS;
    const int pack = CHANNELS_LAST ? p.chunk.divmod(column) : 0;
    const int row_step = lanes.quotient(int32(THREADS));
    const OFFSET channel = first_channel + pack * PACK;
    const bool is_real = first_row < row_step && column < columns &&
                         channel < (CHANNELS_LAST ? OFFSET(p.channel_end) : 1);
    return {column, pack, first_row, row_step, channel, is_real};
  }

  template <typename Visit>
  DEVICE void for_own_columns(const TileParams& p, const Divisor& lanes, int columns,
                              Visit visit) const {
#pragma unroll 1
    for (int turn = 0; turn * THREADS < columns * p.packs(); ++turn) {
      if (const Place own = place(p, lanes, columns, turn); own.is_real) visit(own);
    }
  }
};

// Shared memory has a row of slots for each row and pack, and a slot holds a T for each line. Gaps
// keep threads that are a run or a stride apart in different banks. `Variant.pitch` in tile.py
// counts them.
template <typename T>
struct Slots {
  static constexpr uint32 SIZE = sizeof(T) * WIDTH, GAP = SIZE < 16 ? SIZE : 16, BANKS = 128;
  uint8* start;
  int row_bytes;

  // Column 0 may come `skipped` columns before the memory does.
  DEVICE Slots(const TileParams& p, uint8* memory, int pack, int skipped = 0)
      : start(memory + pack * p.pitch - offset_of(skipped)), row_bytes(p.packs() * p.pitch) {}

  DEVICE static int offset_of(uint32 column) {
    if (RUN_X > 1) return column * SIZE + column / RUN_X * GAP;
    if (BACKWARD || CHANNELS_LAST) return column * SIZE;
    return column * SIZE + (column * SIZE / BANKS + column * SIZE / (BANKS * BANKS / GAP)) * GAP;
  }
  // Column `run * RUN_X + n` is at a constant distance from the run's first.
  DEVICE T* at(int row, int n, int run = 0) const {
    return reinterpret_cast<T*>(start + row * row_bytes + run * offset_of(RUN_X) + offset_of(n));
  }
};

// Reads one element of each of a thread's lines from an array that is shaped as the source.
template <typename T>
DEVICE Pack<T, WIDTH> load_lines(const TileParams& p, const T* first, bool is_there = true) {
  Pack<T, WIDTH> values;
  if constexpr (VECTOR) {
    values = load_or_zero<WIDTH>(first, is_there);
  } else {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      values[i] = load_or_zero<1>(p.source_lines.line(first, i), is_there)[0];
    }
  }
  return values;
}
