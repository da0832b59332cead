// out (K, K2) = the overlap of boxes[k] and others[j], or out (K) that of boxes[k] and others[k].
//
// A block owns a tile of `out`, whose boxes it reads once. If paired, a thread owns a pair.
//
// Macros: those of overlap.cuh, and
//   THREADS  of a block, and the most rows or columns of a tile
#include "overlap.cuh"

struct TableParams {
  StridedArray boxes, others;
  Given* out;
  int32 rows, columns, turn, over_first, tile_rows;
  Divisor tile_columns, tiles_across;
  int64 tiles;
};

DEVICE Given overlap_or_nan(const Record& a, const Record& b, bool over_first) {
  return is_bad(a) | is_bad(b) ? not_a_number<Given>() : Given(overlap(a, b, over_first));
}

extern "C" __global__ void __launch_bounds__(THREADS) overlap_table(const TableParams p) {
  alignas(16) __shared__ Record records[2][THREADS];
  const int32 thread = threadIdx.x, width = int32(p.tile_columns.value);
  // Each thread stays in one column, so it reads that box from shared memory once.
  const int32 first_row = p.tile_columns.quotient(thread), column = thread - first_row * width;
  const int32 rows_a_turn = p.tile_columns.quotient(int32(THREADS));
  for (int64 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    int64 down = tile;
    const int32 left = int32(p.tiles_across.divmod(down)) * width, top = int32(down) * p.tile_rows;
    const int32 rows = lesser(p.tile_rows, p.rows - top), columns = lesser(width, p.columns - left);
    __syncthreads();
    for (int32 n = thread; n < rows + columns; n += THREADS) {
      const bool is_column = n >= rows;
      const int32 own = is_column ? n - rows : n;
      const Record box =
          read_record(is_column ? p.others : p.boxes, own + (is_column ? left : top), p.turn);
      store_pack(records[is_column][own].at, box);
    }
    __syncthreads();
    if (column >= columns || first_row >= rows_a_turn) continue;
    const Record b = read_pack<FIELDS>(records[1][column].at);
    Given* out = p.out + int64(top + first_row) * p.columns + left + column;
    for (int32 row = first_row; row < rows; row += rows_a_turn) {
      *out = overlap_or_nan(read_pack<FIELDS>(records[0][row].at), b, p.over_first);
      out += int64(rows_a_turn) * p.columns;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) overlap_paired(const TableParams p) {
  const int64 step = int64(gridDim.x) * THREADS;
  for (int64 row = int64(blockIdx.x) * THREADS + threadIdx.x; row < p.rows; row += step) {
    const Record a = read_record(p.boxes, row, p.turn), b = read_record(p.others, row, p.turn);
    p.out[row] = overlap_or_nan(a, b, p.over_first);
  }
}
