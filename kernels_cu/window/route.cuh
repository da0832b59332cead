// Supplies the two steps of tile.cu for the gradient of a maximum: first to its row, and then to
// its column.
//
// Windows of one source column that have their maximum in the same row have it in the same cell.
// So a slot holds one sum and the cell that it is bound for, and a wide window costs no more than
// its side. Indices that no maximum could give can break that rule, and then take a slower way.
// An index outside its own window loses its gradient, and can do no other harm.
//
// Macros, from plan_tile in _cuda/window/tile.py, beside those of tile.cuh:
//   UNROLL_Y  the source rows whose loads are in flight together
//   UNROLL_X  the most slots that a lone target reads, or 4 for any number
#pragma once

#include "tile.cuh"

constexpr OFFSET NOWHERE = -1, SEVERAL = -2;

struct __align__(2 * (sizeof(Wide) > sizeof(OFFSET) ? sizeof(Wide) : sizeof(OFFSET))) Partial {
  Wide sum;
  OFFSET cell;  // from the band's first
};

// Calls `visit(line, cell, gradient)` for each source of column `x` whose index lies in the band,
// and in its window's rows.
template <int unroll, typename Visit>
DEVICE void for_sources(const TileParams& p, const Band band, OFFSET x, OFFSET channel,
                        Visit visit) {
  const OFFSET height = OFFSET(p.y.source_size), width = OFFSET(p.x.source_size);
#pragma unroll 1
  for (OFFSET k = 0; k < (DEEP ? band.z.count : 1); ++k) {
    const OFFSET top = (DEEP ? (band.z.first + k * band.z.step) * height : 0) + band.y.first;
    const OFFSET first = band.image + (top * width + x) * p.inner() + channel;
#pragma unroll 1
    for (OFFSET done = 0; done < band.y.count; done += unroll) {
      Pack<SOURCE, WIDTH> gradients[unroll];
      Pack<int64, WIDTH> indices[unroll];
#pragma unroll
      for (int n = 0; n < unroll; ++n) {
        const OFFSET y = n ? lesser<OFFSET>(done + n, band.y.count - 1) : done;
        gradients[n] = load_lines(p, p.arrays.source + (first + y * width * p.inner()));
        indices[n] = load_lines(p, p.arrays.source_indices + (first + y * width * p.inner()));
      }
#pragma unroll
      for (int n = 0; n < unroll; ++n) {
        // An index counts only in the rows that its window shares with the band.
        const OFFSET y = band.y.first + lesser<OFFSET>(done + n, band.y.count - 1);
        const Slice rows = p.y.windows.cells_of(y);
        const OFFSET begin = greater<OFFSET>(rows.first - band.top, 0) * OFFSET(p.x.target_size);
        const OFFSET end = lesser<OFFSET>(rows.end() - band.top, RUN_Y) * OFFSET(p.x.target_size);
        const uint64 cells =
            n == 0 || done + n < band.y.count ? greater<OFFSET>(end - begin, 0) : 0;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const uint64 from_begin = uint64(indices[n][i]) - uint64(band.cell + begin);
          if (from_begin >= cells) continue;
          const OFFSET cell = begin + OFFSET(from_begin);
          if (!DILATED || rows.has(band.top + p.target_width.quotient(cell))) {
            visit(i, cell, convert<Wide>(gradients[n][i]));
          }
        }
      }
    }
  }
}

DEVICE void go_down(const TileParams& p, const Tile& tile, const Band* bands, const Place& own,
                    OFFSET x, const Slots<Partial>& slots, int column) {
#pragma unroll 1
  for (int band = own.first_row; band < tile.bands; band += own.row_step) {
    uint8* top = reinterpret_cast<uint8*>(slots.at(band * RUN_Y, column));
    const auto slot = [&](int row) {
      return reinterpret_cast<Partial*>(top + row * slots.row_bytes);
    };
#pragma unroll
    for (int n = 0; n < RUN_Y * WIDTH; ++n) slot(n / WIDTH)[n % WIDTH] = {0, NOWHERE};
    for_sources<UNROLL_Y>(p, bands[band], x, own.channel, [&](int line, OFFSET cell, Wide term) {
      Partial& kept = slot(RUN_Y > 1 ? int(p.target_width.quotient(cell)) : 0)[line];
      const Partial old = kept;
      kept = {old.sum + term, (old.cell == NOWHERE) | (old.cell == cell) ? cell : SEVERAL};
    });
  }
}

DEVICE Pack<Lines, RUN_X> go_across(const TileParams& p, const Tile& tile, const Band* bands,
                                    const Place& own, int row, const Slots<Partial>& slots,
                                    const Slice& taps) {
  const OFFSET x = tile.first_target + own.column * RUN_X;
  const OFFSET first = row % RUN_Y * OFFSET(p.x.target_size) + x;
  Pack<Lines, RUN_X> sums = {};
  OFFSET least = 0;
  // Gives a row's nth slot to the run's targets from `begin` to `end`.
  const auto take = [&](const Partial* slot, int begin, int end) {
    const auto partials = read_pack<WIDTH>(slot);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      least = lesser(least, partials[i].cell);
#pragma unroll
      for (int r = 0; r < RUN_X; ++r) {
        if (r >= begin && r < end && partials[i].cell == first + r)
          sums[r][i].value += partials[i].sum;
      }
    }
  };
  if constexpr (KERNEL_X > 0) {
#pragma unroll(KERNEL_X <= 40 ? 48 : 8)
    for (int n = 0; n < KERNEL_X + RUN_X - 1; ++n) {
      if (uint32(n - taps.first) < uint32(taps.count))
        take(slots.at(row, n, own.column), n - KERNEL_X + 1, n + 1);
    }
  } else {
#pragma unroll(UNROLL_X)
    for (int n = 0; n < (UNROLL_X != 4 ? UNROLL_X : int(taps.count)); ++n) {
      if (n < taps.count) take(slots.at(row, int(taps.first + n * taps.step)), 0, 1);
    }
  }
  if (least != SEVERAL) return sums;

  sums = {};
  const Slice columns = p.x.sources_of(x, RUN_X);
#pragma unroll 1
  for (OFFSET n = 0; n < columns.count; ++n) {
    const Slice window = p.x.windows.cells_of(columns.first + n);
    for_sources<1>(p, bands[row / RUN_Y], columns.first + n, own.channel,
                   [&](int line, OFFSET cell, Wide term) {
#pragma unroll
                     for (int r = 0; r < RUN_X; ++r) {
                       if (cell == first + r && window.has(x + r)) sums[r][line].value += term;
                     }
                   });
  }
  return sums;
}
