// Supplies the two steps of tile.cu for a maximum, a mean, and the gradient of a mean.
//
// Macros, from plan_tile in _cuda/window/tile.py, beside those of tile.cuh:
//   UNROLL_Y, UNROLL_X  the sources of a lone target whose loads are in flight together. Unless
//                       it is 4, a target has no more.
//   ROWS_AT_ONCE        the bands that a thread loads together, if each has one source row, or 1
#pragma once

#include "tile.cuh"

using Partial = Accumulator;

// Cells that come `in_order` follow all those of `lines` in the source's memory.
template <bool in_order>
DEVICE Lines joined(Lines lines, const Lines& later) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) in_order ? lines[i].absorb(later[i]) : lines[i].merge(later[i]);
  return lines;
}

// Reduces `run` windows at stride 1, whose nth source is `read(n)`. They share all but their ends,
// which are scanned outwards. Nothing is subtracted, so no NaN leaves its window.
template <int run, int kernel, bool in_order, typename Read>
DEVICE Pack<Lines, run> reduce_run(Read read) {
  Pack<Lines, run> reduced;
  reduced[run - 1] = read(run - 1);
#pragma unroll(kernel <= 40 ? 40 : 8)
  for (int n = run; n < kernel; ++n) reduced[run - 1] = joined<in_order>(reduced[run - 1], read(n));
#pragma unroll
  for (int r = run - 2; r >= 0; --r) reduced[r] = joined<in_order>(read(r), reduced[r + 1]);
  Lines tail;
#pragma unroll
  for (int r = 1; r < run; ++r) {
    tail = r == 1 ? read(kernel) : joined<in_order>(tail, read(kernel + r - 1));
    reduced[r] = joined<in_order>(reduced[r], tail);
  }
  return reduced;
}

// Reduces one target's sources, of which there are at most `unroll` if they are `few`. Past the
// end the last one is read again, so that no load waits for a branch.
template <int unroll, bool in_order, bool few, typename Read, typename Weigh>
DEVICE Lines reduce_slice(const Slice& taps, Read read, Weigh weigh) {
  const auto batch = [&](OFFSET done) {
    const auto at = [&](int n) {
      return taps.first + (n ? lesser<OFFSET>(done + n, taps.count - 1) : done) * taps.step;
    };
    Lines terms[unroll];
#pragma unroll
    for (int n = 0; n < unroll; ++n) terms[n] = read(at(n));
    Lines all = weigh(terms[0], at(0));
#pragma unroll
    for (int n = 1; n < unroll; ++n) {
      const Lines more = joined<in_order>(all, weigh(terms[n], at(n)));
      if (FINDS_MAXIMUM || done + n < taps.count) all = more;
    }
    return all;
  };
  if (BACKWARD && taps.count <= 0) return {};
  Lines reduced = batch(0);
#pragma unroll 1
  for (OFFSET done = unroll; !few && done < taps.count; done += unroll) {
    reduced = joined<in_order>(reduced, batch(done));
  }
  return reduced;
}

// Returns the weight along one axis with which a window's gradient reaches its cells.
DEVICE Wide weight_of(const TileAxis& axis, OFFSET window) {
  if (!BACKWARD || !DIVIDES_BY_TAPS) return 1;
  const OFFSET taps = greater<OFFSET>(axis.windows.counted_taps(window), 1);
  return is_same<Wide, float> ? __fdividef(1, float(taps)) : 1 / Wide(taps);
}

template <typename T>
DEVICE Pack<T, WIDTH> weighted(Pack<T, WIDTH> lines, Wide weight) {
  if constexpr (BACKWARD && DIVIDES_BY_TAPS) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) lines[i].value *= weight;
  }
  return lines;
}

// Reduces source column `x` along y, in plane `z`, for every row of a band.
DEVICE Pack<Lines, RUN_Y> reduce_down(const TileParams& p, const Band& band, OFFSET z, OFFSET x,
                                      OFFSET channel) {
  const OFFSET height = OFFSET(p.y.source_size), width = OFFSET(p.x.source_size);
  const OFFSET top = z * height * width + x;
  const SOURCE* column = p.arrays.source + (band.image + top * p.inner() + channel);
  const auto read = [&](OFFSET y, bool is_there = true) {
    const auto values = load_lines(p, column + y * (width * p.inner()), is_there);
    Lines lines;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) lines[i] = Accumulator::of(values[i], top + y * width);
    return lines;
  };
  const auto weigh = [&, deep = DEEP ? weight_of(p.z, z) : 1](const Lines& lines, OFFSET y) {
    return weighted(lines, deep * weight_of(p.y, y));
  };
  if constexpr (KERNEL_Y > 0) {
    // Off the map a maximum reads the nearest cell again, which is in the same window.
    return reduce_run<RUN_Y, KERNEL_Y, true>([&](int n) {
      const OFFSET y = band.y.first + n, nearest = clamp<OFFSET>(y, 0, height - 1);
      return FINDS_MAXIMUM ? read(nearest) : weigh(read(y, y >= 0 && y < height), y);
    });
  } else {
    return {{reduce_slice<UNROLL_Y, true, UNROLL_Y != 4>(band.y, read, weigh)}};
  }
}

DEVICE Pack<Lines, RUN_Y> reduce_band(const TileParams& p, const Band& band, OFFSET x,
                                      OFFSET channel) {
  if (DEEP && BACKWARD && band.z.count <= 0) return {};
  auto reduced = reduce_down(p, band, DEEP ? band.z.first : 0, x, channel);
#pragma unroll 1
  for (OFFSET k = 1; DEEP && k < band.z.count; ++k) {
    const auto next = reduce_down(p, band, band.z.first + k * band.z.step, x, channel);
#pragma unroll
    for (int r = 0; r < RUN_Y; ++r) reduced[r] = joined<true>(reduced[r], next[r]);
  }
  return reduced;
}

// Fills in slot `column` of a thread's rows, from source column `x`.
DEVICE void go_down(const TileParams& p, const Tile& tile, const Band* bands, const Place& own,
                    OFFSET x, const Slots<Partial>& slots, int column) {
  const Wide weight = weight_of(p.x, x);
#pragma unroll 1
  for (int first = own.first_row; first < tile.bands; first += ROWS_AT_ONCE * own.row_step) {
    Pack<Lines, RUN_Y> reduced[ROWS_AT_ONCE];
#pragma unroll
    for (int n = 0; n < ROWS_AT_ONCE; ++n) {
      const int band = n ? lesser(first + n * own.row_step, tile.bands - 1) : first;
      reduced[n] = reduce_band(p, bands[band], x, own.channel);
    }
#pragma unroll
    for (int n = 0; n < ROWS_AT_ONCE * RUN_Y; ++n) {
      const int band = first + n / RUN_Y * own.row_step;
      if (n >= RUN_Y && band >= tile.bands) break;
      store_pack(slots.at(band * RUN_Y + n % RUN_Y, column),
                 weighted(reduced[n / RUN_Y][n % RUN_Y], weight));
    }
  }
}

// Reduces a row of slots along x, for a thread's run. `taps` counts from the tile's first column,
// and for a run it is the part of the row that holds sources, from the run's first column.
DEVICE Pack<Lines, RUN_X> go_across(const TileParams&, const Tile&, const Band*, const Place& own,
                                    int row, const Slots<Partial>& slots, const Slice& taps) {
  if constexpr (KERNEL_X > 0) {
    const auto read = [&](int n) { return read_pack<WIDTH>(slots.at(row, n, own.column)); };
    const int begin = int(taps.first), count = int(taps.count);
    Lines neutral = {};
    if (FINDS_MAXIMUM) neutral = read(clamp(RUN_X - 1, begin, begin + count - 1));
    return reduce_run<RUN_X, KERNEL_X, false>(
        [&](int n) { return uint32(n - begin) < uint32(count) ? read(n) : neutral; });
  } else {
    const auto read = [&](OFFSET x) { return read_pack<WIDTH>(slots.at(row, int(x))); };
    return {{reduce_slice<UNROLL_X, false, UNROLL_X != 4>(
        taps, read, [](const Lines& lines, OFFSET) { return lines; })}};
  }
}
