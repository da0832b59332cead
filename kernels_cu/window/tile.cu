// target[o,z,y,x,c] = the maximum or the weighted sum of source[o,:,:,:,c] over one slice per axis,
// for any windows, forward and backward: overlapping, dilated or adaptive.
//
// The axes are reduced one after another. A block first goes down the source's columns, along z and
// y, into shared memory, and then across those rows along x. tile.cuh says what it owns.
//
// Macros, from plan_tile in _cuda/window/tile.py, beside those of the headers:
//   STAGED           runs go back through shared memory, so that lanes write neighbouring cells.
//                    A thread then has one run at most.
//   RESIDENT_BLOCKS  the blocks that must fit on a multiprocessor
#if MAXIMUM && BACKWARD
#include "route.cuh"
#else
#include "reduce.cuh"
#endif

// Fills in the tables of a block's bands and rows. A thread owns a row.
DEVICE void describe_rows(const TileParams& p, const Tile& tile, Band* bands, Row* rows) {
  const int row = threadIdx.x;
  if (row >= tile.bands * RUN_Y) return;
  OFFSET image = tile.first_band + row / RUN_Y;
  const OFFSET y = p.y.parts.divmod(image) * RUN_Y + row % RUN_Y;
  const OFFSET z = DEEP ? p.z.parts.divmod(image) : 0;
  const OFFSET height = OFFSET(p.y.target_size), width = OFFSET(p.x.target_size);
  const OFFSET cell = (z * height + y) * width;
  Sum share = STATED_DIVISOR ? Sum(p.arrays.stated_share) : 1;
  if (!BACKWARD && DIVIDES_BY_TAPS && y < height) {
    share /= Sum(p.y.windows.counted_taps(y)) * (DEEP ? Sum(p.z.windows.counted_taps(z)) : 1);
  }
  const OFFSET offset = (image * OFFSET(p.z.target_size) * height * width + cell) * p.inner();
  rows[row] = {y < height ? offset : -1, share};
  if (row % RUN_Y) return;
  const OFFSET cells = OFFSET(p.z.source_size) * OFFSET(p.y.source_size) * OFFSET(p.x.source_size);
  const Slice ys = FOLLOWS_INDICES ? p.y.sources_of(y, RUN_Y)
                   : KERNEL_Y > 0  ? Slice{p.y.start_of(y), 1, KERNEL_Y}
                                   : p.y.sources_of(y);
  const Slice zs = DEEP ? p.z.sources_of(z) : Slice{0, 1, 1};
  bands[row / RUN_Y] = {image * cells * p.inner(), y, cell, zs, ys};
}

// Writes the results of one column of the target.
struct Column {
  OFFSET offset;
  bool repeats;
  Sum share = 1;

  DEVICE Column() {}
  DEVICE Column(const TileParams& p, OFFSET x, OFFSET channel)
      : offset(x * p.inner() + channel),
        repeats(CHANNELS_LAST && channel < OFFSET(p.repeated_channels)) {
    if (!BACKWARD && DIVIDES_BY_TAPS) share /= Sum(p.x.windows.counted_taps(x));
  }

  DEVICE void write(const TileParams& p, const Row& row, const Lines& lines) const {
    const auto finish = [&](Wide sum, int) {
      return BACKWARD && !STATED_DIVISOR ? sum : sum * (row.share * share);
    };
    const OFFSET first = row.offset + offset;
#pragma unroll
    for (int i = 0; i < WIDTH; i += Tile::PACK) {
      if (!VECTOR && i > 0 && i == WIDTH - 1 && (repeats || first < OFFSET(p.repeated_offsets)))
        return;
      WindowArrays line = p.arrays;
      line.target = p.target_lines.line(line.target + first, i);
      if (INDICES) line.target_indices = p.target_lines.line(line.target_indices + first, i);
      store_results<Tile::PACK>(line, 0, &lines[i], finish);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    window_tile(const TileParams p) {
  extern __shared__ __align__(16) uint8 shared_bytes[];
  __shared__ Band bands[THREADS / RUN_Y];
  __shared__ Row rows[THREADS];
  const Tile tile(p);
  const int row_count = tile.bands * RUN_Y, runs = (tile.targets + RUN_X - 1) / RUN_X;
  // Runs count columns from the tile's first tap, even if that is in the padding.
  const int skipped = KERNEL_X > 0 ? int(tile.sources.first - p.x.start_of(tile.first_target)) : 0;
  describe_rows(p, tile, bands, rows);
  __syncthreads();
  tile.for_own_columns(p, p.source_lanes, int(tile.sources.count), [&](const Place& own) {
    const Slots<Partial> slots(p, shared_bytes, own.pack, skipped);
    go_down(p, tile, bands, own, tile.sources.first + own.column, slots, skipped + own.column);
  });
  __syncthreads();

  const auto taps_of = [&](const Place& own) {
    if (KERNEL_X > 0) return Slice{skipped - own.column * RUN_X, 1, tile.sources.count};
    Slice taps = p.x.sources_of(tile.first_target + own.column);
    taps.first -= tile.sources.first;
    return taps;
  };
  const auto reduce = [&](const Place& own, int row, const Slice& taps) {
    return go_across(p, tile, bands, own, row, {p, shared_bytes, own.pack, skipped}, taps);
  };
  if constexpr (STAGED) {
    const Place run = tile.place(p, p.run_lanes, runs);
    const bool has_run =
        run.is_real && run.first_row < row_count && rows[run.first_row].offset >= 0;
    Pack<Lines, RUN_X> reduced;
    if (has_run) reduced = reduce(run, run.first_row, taps_of(run));
    __syncthreads();
#pragma unroll
    for (int r = 0; r < RUN_X; ++r) {
      const Slots<Accumulator> slots(p, shared_bytes, run.pack);
      if (has_run) store_pack(slots.at(run.first_row, r, run.column), reduced[r]);
    }
    __syncthreads();
    tile.for_own_columns(p, p.target_lanes, tile.targets, [&](const Place& own) {
      const Slots<Accumulator> slots(p, shared_bytes, own.pack);
      const Column column(p, tile.first_target + own.column, own.channel);
#pragma unroll 2
      for (int row = own.first_row; row < row_count; row += own.row_step) {
        const Row place = rows[row];
        if (place.offset >= 0) column.write(p, place, read_pack<WIDTH>(slots.at(row, own.column)));
      }
    });
  } else {
    tile.for_own_columns(p, p.run_lanes, runs, [&](const Place& own) {
      const int first = own.column * RUN_X;
      const Slice taps = taps_of(own);
      Column columns[RUN_X];
#pragma unroll
      for (int r = 0; r < RUN_X; ++r) {
        columns[r] = {p, tile.first_target + lesser(first + r, tile.targets - 1), own.channel};
      }
#pragma unroll 1
      for (int row = own.first_row; row < row_count; row += own.row_step) {
        const Row place = rows[row];
        if (RUN_Y > 1 && place.offset < 0) continue;
        const auto reduced = reduce(own, row, taps);
#pragma unroll
        for (int r = 0; r < RUN_X; ++r) {
          if (r == 0 || first + r < tile.targets) columns[r].write(p, place, reduced[r]);
        }
      }
    });
  }
}
