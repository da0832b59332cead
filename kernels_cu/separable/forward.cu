// out[k,c,i,j] = Σy Σx wy[k,i,y] · wx[k,j,x] · x[n,c,y,x], from (N, C, H, W) to (K, C, PH, PW).
//
// A block owns a piece of a box (taps.cuh), and a thread one bin of one group of channels.
//
// Macros, from plan_forward in _cuda/separable.py, beside those of taps.cuh and separable.cuh:
//   RESULT           the output's type
//   STAGED           for channels first: sum over y with threads along the map's rows, into shared
//                    memory, and then over x with threads along the output
//   STAGE_SLOTS      the sums over y, of one group each, that shared memory holds
//   RESIDENT_BLOCKS  per multiprocessor, which bounds the registers
#include "taps.cuh"

struct ForwardParams {
  const FEATURE* maps[MAX_LEVELS];  // each (N, C, H, W)
  RESULT* out;                      // (K, C, PH, PW)
  BoxList<Real> boxes;
  Pooling pooling;
  Pieces pieces;
  Divisor box_count;
  int64 first_block;
};

using Table = TapTable<1>;

struct Mean {
  Sums sums;

  template <int depth>
  DEVICE void add(const Pack<Tap<1>, depth>& rows, const Tap<1>& column,
                  const Pack<Pack<FEATURE, WIDTH>, depth>& values) {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      Real down = rows[0].weight[0] * convert<Real>(values[0][c]);
#pragma unroll
      for (int r = 1; r < depth; ++r) down += rows[r].weight[0] * convert<Real>(values[r][c]);
      sums[c] += column.weight[0] * down;
    }
  }
};

// A line holds, for one bin row and group of channels, the sum over y at each tapped column.
struct Stage {
  static_assert(STAGE_SLOTS >= PATCH * MAX_TAPS, "the longest line must fit");

  alignas(16) Real sums[STAGE_SLOTS * WIDTH];
  Offset columns[PATCH * MAX_TAPS];  // the offset of each slot of a line
  int32 first_slots[PATCH];          // of each bin column
  int32 line_slots;

  // Lays out a line. Neighbouring bins share the slots of the columns that both tap.
  template <typename Bin>
  DEVICE auto lay_out(const Bin& bin, int32 count) {
    const int lane = threadIdx.x % WARP;
    const bool is_dense = count > 0 && !bin.has_gaps();
    const int32 advance = __shfl_down_sync(ALL_LANES, bin.pixels.first, 1) - bin.pixels.first;
    const int32 next_count = __shfl_down_sync(ALL_LANES, is_dense ? count : 0, 1);
    const bool shares = is_dense && lane + 1 < WARP && advance >= 0 && advance < count &&
                        advance + next_count >= count;
    const int32 own = lane < PATCH ? 0 : shares ? advance : count;
    const int32 first = running_sum(own) - own;
    if (threadIdx.x >= PATCH && threadIdx.x < WARP) first_slots[lane - PATCH] = first;
    if (threadIdx.x == WARP - 1) line_slots = first + own;
    return [=](int t, Offset offset) {
      if (t < own) columns[first + t] = offset;
    };
  }

  DEVICE Sums sum_down(const Table& table, const Source& source, int i, int32 group, int slot) {
    const Offset first = source.layout.of_group(group);
    const Tap<1> column{columns[slot], {1}};
    const int row_count = table.counts[i];
    Mean mean{};
#pragma unroll 1
    for (int t = 0; t < row_count; t += ROWS) {
      read_rows(mean, source, first, table.row_taps(i, t, row_count - t), row_count - t, column);
    }
    return mean.sums;
  }

  DEVICE Sums sum_across(const Table& table, int line, int j) const {
    const Real* first = sums + (line * line_slots + first_slots[j]) * WIDTH;
    Sums total{};
#pragma unroll 1
    for (int t = 0; t < table.counts[PATCH + j]; ++t) {
      const Sums down = read_pack<WIDTH>(first + t * WIDTH);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) total[c] += table.taps[t][PATCH + j].weight[0] * down[c];
    }
    return total;
  }

  template <typename Write>
  DEVICE void pool(const Table& table, const Source& source, const Piece& piece, Write write) {
    const SmallDivisor by_slot(greater(line_slots, 1));
    const SmallDivisor by_row(piece.rows.size()), by_column(piece.columns.size());
    const int line_count = piece.groups.size() * piece.rows.size();
    int fitting = STAGE_SLOTS;
    by_slot.divmod(fitting);
    for (int first_line = 0; first_line < line_count; first_line += fitting) {
      const int lines = lesser(fitting, line_count - first_line);
      if (first_line > 0) __syncthreads();
      for (int item = threadIdx.x; item < lines * line_slots; item += THREADS) {
        int rest = item;
        const int slot = by_slot.divmod(rest), i = by_row.divmod(rest += first_line);
        store_pack(sums + item * WIDTH,
                   sum_down(table, source, i, piece.groups.first + rest, slot));
      }
      __syncthreads();
      for (int item = threadIdx.x; item < lines * piece.columns.size(); item += THREADS) {
        int line = item;
        const int j = by_column.divmod(line);
        int group = first_line + line;
        const int i = by_row.divmod(group);
        write(i, j, piece.groups.first + group, sum_across(table, line, j));
      }
    }
  }
};

// Returns false, with nothing written, if the piece has too many taps for the table.
template <typename Write>
DEVICE bool pool_from_table(Table& table, const Source& source, const Piece& piece, Write write) {
  if constexpr (STAGED) {
    __shared__ Stage stage;
    const auto lay_out = [&](const auto& bin, int32 count) { return stage.lay_out(bin, count); };
    if (!table.fill(source, piece, lay_out)) return false;
    stage.pool(table, source, piece, write);
  } else {
    if (!table.fill(source, piece)) return false;
    piece.for_each(threadIdx.x, THREADS, [&](int i, int j, int32 group) {
      Mean mean{};
      table.gather(mean, source, i, j, group);
      write(i, j, group, mean.sums);
    });
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    separable_forward(const ForwardParams p) {
  __shared__ Table table;
  const Pooling& pooling = p.pooling;
  const Layout pooled{pooling.channels, Offset(pooling.bin_rows) * pooling.bin_columns};

  // Boxes are innermost, so that the blocks that run together read the same slab of channels.
  int64 item = p.first_block + blockIdx.x;
  const int32 k = int32(p.box_count.divmod(item));
  const Upright<Real> box = p.boxes.upright(k);
  const int level = box.map_index.level - pooling.first_level, image = box.map_index.image;
  if (level < 0 || level >= MAX_LEVELS) return;
  const Source source(pooling, box.corners, pooling.level(level), p.maps[level], image);
  const Piece piece(p.pieces, pooling, int32(item));
  RESULT* out = pooled.find(p.out, k);
  const auto write = [&](int i, int j, int32 group, const Sums& sums) {
    pooled.store_group(out, piece.offset(pooled, pooling.bin_columns, i, j, group), sums);
  };

  if (image < 0) {
    piece.for_each(threadIdx.x, THREADS, [&](int i, int j, int32 group) {
      write(i, j, group, filled_pack<WIDTH>(not_a_number<Real>()));
    });
  } else if (!pool_from_table(table, source, piece, write)) {
    piece.for_each(threadIdx.x / WARP, THREADS / WARP, [&](int i, int j, int32 group) {
      Sums total =
          table.sweep(Mean{}, source, piece.rows.first + i, piece.columns.first + j, group);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) total[c] = warp_sum(total[c]);
      if (threadIdx.x % WARP == 0) write(i, j, group, total);
    });
  }
}
