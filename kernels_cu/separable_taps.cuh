// How the separable engine reads the features, for the output and for the boxes' gradient.
//
// A block takes a piece of one box: a patch of at most PATCH x PATCH bins, and a slab of channels.
// It tabulates the patch's taps once, and a thread then gathers one bin of one group of channels.
// If a bin has more than MAX_TAPS along an axis, a warp sweeps each bin instead.
#pragma once

#include "collective.cuh"
#include "separable.cuh"

constexpr int PATCH = WARP / 2;  // a lane for each bin row, then one for each bin column
constexpr int ROWS = 4;          // that a thread loads before it uses the first
constexpr int TABULATING_WARPS = THREADS / WARP < 4 ? THREADS / WARP : 4;

// Divides a number by a constant of the block. Their product must be below 2^31.
struct SmallDivisor {
  int value;
  uint32 multiplier;

  DEVICE explicit SmallDivisor(int value) : value(value), multiplier(0x7fffffffu / value + 1) {}
  // Returns the remainder and leaves the quotient in `n`.
  DEVICE int peel(int& n) const {
    const int whole = n;
    n = __umulhi(2 * whole, multiplier);
    return whole - n * value;
  }
};

struct Pieces {
  Divisor patch_rows;
  Divisor patch_columns;
  int32 patch_height;
  int32 patch_width;
  int32 slab_groups;
  int32 count;  // for each box
};

struct Piece {
  Range rows;  // of bins
  Range columns;
  Range groups;

  DEVICE Piece(const Pieces& all, const Pooling& pooling, int32 index) {
    const int32 j = all.patch_columns.peel(index) * all.patch_width;
    const int32 i = all.patch_rows.peel(index) * all.patch_height, group = index * all.slab_groups;
    rows = {i, lesser(i + all.patch_height, pooling.bin_rows)};
    columns = {j, lesser(j + all.patch_width, pooling.bin_columns)};
    groups = {group, group + lesser(all.slab_groups, pooling.channels / WIDTH - group)};
  }

  // Calls visit(i, j, group) for items `first`, `first + step` and so on, in the output's order.
  // `i` and `j` count from the patch's corner.
  template <typename Visit>
  DEVICE void for_each(int first, int step, Visit visit) const {
    const SmallDivisor by_column(columns.size());
    const SmallDivisor by_other(CHANNELS_LAST ? groups.size() : rows.size());
    for (int item = first; item < rows.size() * columns.size() * groups.size(); item += step) {
      int rest = item;
      if constexpr (CHANNELS_LAST) {
        const int group = by_other.peel(rest), j = by_column.peel(rest);
        visit(rest, j, groups.first + group);
      } else {
        const int j = by_column.peel(rest), i = by_other.peel(rest);
        visit(i, j, groups.first + rest);
      }
    }
  }
};

// One box on its map.
struct Source {
  const Pooling& pooling;
  Pack<Real, 4> box;
  Level level;
  Layout layout;
  const FEATURE* image;

  DEVICE Source(const Pooling& pooling, const Pack<Real, 4>& box, Level level, const FEATURE* map,
                int32 image_index)
      : pooling(pooling),
        box(box),
        level(level),
        layout{pooling.channels, OFFSET(level.height) * level.width},
        image(map + image_index * layout.size()) {}

  DEVICE auto bin(int32 index, bool is_x) const {
    return pooling.axis(box, level, is_x).at(index, is_x ? level.width : level.height);
  }
  DEVICE OFFSET offset(int32 pixel, bool is_x) const {
    return layout.of_pixel(is_x ? OFFSET(pixel) : OFFSET(pixel) * level.width);
  }
};

// `terms` is 1 for the weight alone, or 3 with its derivatives.
template <int terms>
struct alignas(terms == 1 && sizeof(Real) + sizeof(OFFSET) == 8 ? 8 : 16) Tap {
  OFFSET offset;
  Real weight[terms];

  static DEVICE Tap of(const Source& source, const PixelWeight& tap, bool is_x) {
    const OFFSET offset = source.offset(tap.pixel, is_x);
    if constexpr (terms == 1) {
      return {offset, {tap.weight.value}};
    } else {
      return {offset, {tap.weight.value, tap.weight.by_start, tap.weight.by_end}};
    }
  }
};

// A sink adds up what is read. It has a Pack `sums`, and
// `add(rows, column, values)`, where the rows that do not exist have zeros for weights and values.
template <typename Sink, typename Tap>
DEVICE void read_rows(Sink& sink, const Source& source, const FEATURE* group,
                      const Pack<Tap, ROWS>& rows, int row_count, const Tap& column) {
  Pack<Pack<FEATURE, WIDTH>, ROWS> values{};
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (r < row_count)
      values[r] = source.layout.load_group(group + (rows[r].offset + column.offset));
  }
  sink.add(rows, column, values);
}

template <int terms>
struct TapTable {
  static_assert(MAX_TAPS >= THREADS / WARP, "a sweeping warp borrows one line of taps");

  Tap<terms> taps[MAX_TAPS][2 * PATCH];  // bins innermost, so that they fall in different banks
  int32 counts[2 * PATCH];

  // Returns whether the taps fit. The whole block calls it. The tabulating warps call
  // `extend(bin, count)` with all their lanes, and what it returns with each tap.
  template <typename Extension>
  DEVICE bool fill(const Source& source, const Piece& piece, Extension extend) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int32 count = 0;
    __syncthreads();
    if (warp < TABULATING_WARPS) {
      const bool is_x = lane >= PATCH;
      const Range bins = is_x ? piece.columns : piece.rows;
      const auto bin = source.bin(lesser(bins.first + lane % PATCH, bins.end - 1), is_x);
      count = lane % PATCH < bins.size() ? bin.taps() : 0;
      if (warp == 0) counts[lane] = count;
      if (!__any_sync(ALL_LANES, count > MAX_TAPS)) {
        const auto note = extend(bin, count);
#pragma unroll 1
        for (int t = warp; t < count; t += TABULATING_WARPS) {
          const Tap<terms> tap = Tap<terms>::of(source, bin.tap(t), is_x);
          taps[t][lane] = tap;
          note(t, tap.offset);
        }
      }
    }
    return !__syncthreads_or(count > MAX_TAPS);
  }

  DEVICE bool fill(const Source& source, const Piece& piece) {
    return fill(source, piece, [](const auto&, int32) { return [](int, OFFSET) {}; });
  }

  // Taps `first` onwards of bin row `i`, of which `count` exist.
  DEVICE Pack<Tap<terms>, ROWS> row_taps(int i, int first, int count) const {
    Pack<Tap<terms>, ROWS> rows{};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if (r < count) rows[r] = taps[first + r][i];
    }
    return rows;
  }

  // One thread reads bin (i, j) of the patch.
  template <typename Sink>
  DEVICE void gather(Sink& sink, const Source& source, int i, int j, int32 group) const {
    const FEATURE* first = source.image + source.layout.of_group(group);
    const int row_count = counts[i], column_count = counts[PATCH + j];
#pragma unroll 1
    for (int t = 0; t < row_count; t += ROWS) {
      const auto rows = row_taps(i, t, row_count - t);
#pragma unroll 1
      for (int s = 0; s < column_count; ++s) {
        read_rows(sink, source, first, rows, row_count - t, taps[s][PATCH + j]);
      }
    }
  }

  // A warp reads bin (i, j) of the box, WARP rows at a time and with its lanes across the columns.
  // Returns this lane's share. It is added up in double precision, as a bin can be a whole map.
  template <typename Sink>
  DEVICE auto sweep(const Sink& empty, const Source& source, int32 i, int32 j, int32 group) {
    const int lane = threadIdx.x % WARP;
    Tap<terms>* line = taps[threadIdx.x / WARP];
    const FEATURE* first = source.image + source.layout.of_group(group);
    const auto down = source.bin(i, false), across = source.bin(j, true);
    auto total = convert_pack<double>(empty.sums);
#pragma unroll 1
    for (int32 first_row = 0; first_row < down.taps(); first_row += WARP) {
      const int row_count = lesser(down.taps() - first_row, WARP);
      __syncwarp();
      line[lane] = lane < row_count ? Tap<terms>::of(source, down.tap(first_row + lane), false)
                                    : Tap<terms>{};
      __syncwarp();
#pragma unroll 1
      for (int32 s = lane; s < across.taps(); s += WARP) {
        const Tap<terms> column = Tap<terms>::of(source, across.tap(s), true);
        Sink sink = empty;
#pragma unroll 1
        for (int t = 0; t < row_count; t += ROWS) {
          Pack<Tap<terms>, ROWS> rows;
#pragma unroll
          for (int r = 0; r < ROWS; ++r) rows[r] = line[t + r];
          read_rows(sink, source, first, rows, row_count - t, column);
        }
#pragma unroll
        for (int n = 0; n < int(sizeof(total) / sizeof(double)); ++n) total[n] += sink.sums[n];
      }
    }
    return total;
  }
};
