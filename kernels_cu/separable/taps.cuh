// Reads the features for the separable engine's output, and for the gradient of its boxes.
//
// A block takes a piece of one box: a patch of at most PATCH x PATCH bins, and a slab of channels.
// It tabulates the patch's taps once, and a thread then gathers one bin of one group of channels.
// Macros: FEATURE (the maps' type), THREADS (in a block), MAX_TAPS (of a bin along one axis in the
// table; with more, a warp sweeps each bin instead).
#pragma once

#include "../common/collective.cuh"
#include "separable.cuh"

constexpr int PATCH = WARP / 2;  // a lane for each bin row, then one for each bin column
constexpr int ROWS = 4;          // that a thread loads before it uses the first
constexpr int SWEPT_ROWS = WIDTH == 1 ? 8 : 2;  // the same for a sweep, which has fewer registers
constexpr int TABULATING_WARPS = THREADS / WARP < 4 ? THREADS / WARP : 4;

// Divides a number by a constant of the block. Their product must be below 2^31.
struct SmallDivisor {
  int value;
  uint32 multiplier;

  DEVICE explicit SmallDivisor(int value) : value(value), multiplier(0x7fffffffu / value + 1) {}
  // Returns the remainder and leaves the quotient in `n`.
  DEVICE int divmod(int& n) const {
    const int whole = n;
    n = __umulhi(2 * whole, multiplier);
    return whole - n * value;
  }
};

struct Pieces {
  Divisor patch_rows, patch_columns;
  int32 patch_height, patch_width, slab_groups;
  int32 count;  // for each box
};

struct Piece {
  Range rows, columns;  // of bins
  Range groups;

  DEVICE Piece(const Pieces& all, const Pooling& pooling, int32 index) {
    const int32 j = all.patch_columns.divmod(index) * all.patch_width;
    const int32 i = all.patch_rows.divmod(index) * all.patch_height,
                group = index * all.slab_groups;
    rows = {i, lesser(i + all.patch_height, pooling.bin_rows)};
    columns = {j, lesser(j + all.patch_width, pooling.bin_columns)};
    groups = {group, group + lesser(all.slab_groups, pooling.channels / WIDTH - group)};
  }

  // Returns where bin (i, j) of the patch is in one box of the output.
  DEVICE Offset offset(const Layout& pooled, int32 bin_columns, int i, int j, int32 group) const {
    return pooled.of_pixel((rows.first + i) * bin_columns + columns.first + j) +
           pooled.of_group(group);
  }

  // Calls visit(i, j, group) for items `first`, `first + step` and so on, in the output's order.
  // `i` and `j` count from the patch's corner.
  template <typename Visit>
  DEVICE void for_each(int first, int step, Visit visit) const {
    const SmallDivisor by_column(columns.size());
    const SmallDivisor by_other(CHANNELS_LAST ? groups.size() : rows.size());
#pragma unroll 1
    for (int item = first; item < rows.size() * columns.size() * groups.size(); item += step) {
      int rest = item;
      if constexpr (CHANNELS_LAST) {
        const int group = by_other.divmod(rest), j = by_column.divmod(rest);
        visit(rest, j, groups.first + group);
      } else {
        const int j = by_column.divmod(rest), i = by_other.divmod(rest);
        visit(i, j, groups.first + rest);
      }
    }
  }
};

// Describes one box on its map.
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
        layout{pooling.channels, Offset(level.height) * level.width},
        image(layout.find(map, image_index)) {}

  DEVICE auto bin(int32 index, bool is_x) const {
    return pooling.axis(box, level, is_x).at(index, is_x ? level.width : level.height);
  }
  DEVICE Offset offset(int32 pixel, bool is_x) const {
    return layout.of_pixel(is_x ? Offset(pixel) : Offset(pixel) * level.width);
  }
};

// Holds a pixel's offset and `terms` numbers: its weight alone, or also two derivatives.
template <int terms>
struct alignas(terms == 1 && sizeof(Real) + sizeof(Offset) == 8 ? 8 : 16) Tap {
  Offset offset;
  Real weight[terms];

  static DEVICE Tap of(const Source& source, const PixelWeight& tap, bool is_x) {
    const Offset offset = source.offset(tap.pixel, is_x);
    if constexpr (terms == 1) {
      return {offset, {tap.weight.value}};
    } else {
      return {offset, {tap.weight.value, tap.weight.by_start, tap.weight.by_end}};
    }
  }
};

// A sink adds up what is read. It has a Pack `sums` and `add(rows, column, values)`, to which the
// rows that do not exist bring zeros for weights and values.
template <typename Sink, typename Tap, int depth>
DEVICE void read_rows(Sink& sink, const Source& source, Offset group, const Pack<Tap, depth>& rows,
                      int row_count, const Tap& column) {
  Pack<Pack<FEATURE, WIDTH>, depth> values{};
#pragma unroll
  for (int r = 0; r < depth; ++r) {
    if (r < row_count)
      values[r] = source.layout.load_group(source.image, group + column.offset + rows[r].offset);
  }
  sink.add(rows, column, values);
}

template <int terms>
struct TapTable {
  static_assert(MAX_TAPS >= THREADS / WARP, "a sweeping warp borrows one line of taps");

  Tap<terms> taps[MAX_TAPS][2 * PATCH];  // bins innermost, so that they fall in different banks
  int32 counts[2 * PATCH];

  // Returns whether the taps fit. The whole block calls it. The tabulating warps call
  // `extend(bin, count)` with all their lanes, and then the function that it returns for each tap.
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
        const auto record = extend(bin, count);
#pragma unroll 1
        for (int t = warp; t < count; t += TABULATING_WARPS) {
          const Tap<terms> tap = Tap<terms>::of(source, bin.tap(t), is_x);
          taps[t][lane] = tap;
          record(t, tap.offset);
        }
      }
    }
    return !__syncthreads_or(count > MAX_TAPS);
  }

  DEVICE bool fill(const Source& source, const Piece& piece) {
    return fill(source, piece, [](const auto&, int32) { return [](int, Offset) {}; });
  }

  // Returns taps `first` onwards of bin row `i`, of which `count` exist.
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
    const Offset first = source.layout.of_group(group);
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

  // A warp reads bin (i, j) of the box, WARP x WARP taps at a time with its lanes across the
  // columns. Returns this lane's share. The sum is compensated, as a bin can be a whole map.
  template <typename Sink>
  DEVICE auto sweep(Sink sink, const Source& source, int32 i, int32 j, int32 group) {
    // In registers these would crowd the common path out of them.
    __shared__ decltype(source.bin(0, false)) bins_of[THREADS / WARP][2];
    const int lane = threadIdx.x % WARP;
    auto* bins = bins_of[threadIdx.x / WARP];
    Tap<terms>* line = taps[threadIdx.x / WARP];
    const auto tap_of = [&](bool is_x, int32 t) {
      return t < bins[is_x].taps() ? Tap<terms>::of(source, bins[is_x].tap(t), is_x) : Tap<terms>{};
    };

    __syncwarp();
    if (lane < 2) bins[lane] = source.bin(lane ? j : i, lane);
    __syncwarp();
    auto total = sink.sums;
#pragma unroll 1
    for (int32 first_row = 0; first_row < bins[0].taps(); first_row += WARP) {
      line[lane] = tap_of(false, first_row + lane);
      __syncwarp();
#pragma unroll 1
      for (int32 first_column = 0; first_column < bins[1].taps(); first_column += WARP) {
        const Tap<terms> column = tap_of(true, first_column + lane);
        const bool has_column = first_column + lane < bins[1].taps();
        const int row_count = has_column ? lesser(bins[0].taps() - first_row, WARP) : 0;
#pragma unroll 1
        for (int t = 0; t < row_count; t += SWEPT_ROWS) {
          Pack<Tap<terms>, SWEPT_ROWS> rows;
#pragma unroll
          for (int r = 0; r < SWEPT_ROWS; ++r) rows[r] = line[t + r];
          read_rows(sink, source, source.layout.of_group(group), rows, row_count - t, column);
        }
#pragma unroll
        for (int n = 0; n < int(sizeof(total) / sizeof(Real)); ++n)
          kahan_add(total[n], sink.sums[n]);
        __syncwarp();
      }
      __syncwarp();
    }
    return total;
  }
};
