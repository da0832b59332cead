// grad_map[n,c,y,x] = Σ grad[k,c,i,j] where argmax is (n, y, x): (K, C, PH, PW) to (N, C, H, W).
//
// A block owns TILE_HEIGHT x TILE_WIDTH pixels (boxes/tiles.cuh), and each warp OWNED channels of
// them in shared memory. Box by box, a lane takes one bin that overlaps the tile in one channel.
// Lanes that name the same sum add in turn, so the order is that of boxes and then of bins.
//
// Macros, from plan_backward in _cuda/bin_max.py, beside those above and bin_max.cuh's:
//   SOURCE, INDEX, TARGET   the types of `grad`, `argmax` and `grad_map`
//   TOTAL, OFFSET           the types of a sum, and of an index into the arrays
//   CHANNELS_LAST, THREADS  the arrays' memory order, and the threads of a block
#include "../common/collective.cuh"
#include "../geometry/align_axis.cuh"
#include "bin_max.cuh"
#include "../boxes/tiles.cuh"

struct BinMaxBackwardParams {
  TileLists lists;
  int64 first_block;
  BinGrid grid;
  const SOURCE* grad;
  const INDEX* argmax;  // shaped as `grad`: flat over (N, H, W), or -1
  TARGET* grad_map;
  Divisor width;
};

constexpr int WARPS = THREADS / WARP;
constexpr int WARP_SUMS = TILE_WIDTH * TILE_HEIGHT * OWNED;  // of one warp, as (y, x, channel)

struct BinRange {
  int32 first, count;
};

DEVICE BinRange bins_over(const BinAxis& axis, int32 bins, int32 begin, int32 end) {
  const int32 first = first_where(0, bins, [&](int32 i) { return axis.end(i) > begin; });
  return {first, first_where(first, bins, [&](int32 i) { return axis.begin(i) >= end; }) - first};
}

// Adds each lane's value to sum `at`, unless that is -1. The whole warp calls it.
DEVICE void add_in_lane_order(TOTAL* own_sums, int at, TOTAL value) {
  const uint32 same = __match_any_sync(ALL_LANES, at);
  const int turn = at < 0 ? -1 : __popc(same & lanes_before());
  for (int now = 0; __any_sync(ALL_LANES, turn >= now); ++now) {
    if (turn == now) own_sums[at] += value;
    __syncwarp();
  }
}

DEVICE void add_box(const BinMaxBackwardParams& p, const Tile& tile, OFFSET channel, int32 box,
                    BinRange rows, BinRange columns, TOTAL* own_sums) {
  const OFFSET channels = OFFSET(p.grid.channels), bins = OFFSET(p.grid.bins_y) * p.grid.bins_x;
  const OFFSET first_row = OFFSET(tile.image) * p.grid.height + tile.top;
  const uint32 count = rows.count * columns.count, lane = threadIdx.x % WARP;
  constexpr uint32 STEP = WARP / OWNED;
  for (uint32 first = tile.portion * STEP; first < count; first += tile.portions * STEP) {
    const uint32 n = first + lane / OWNED;
    int at = -1;
    TOTAL value = 0;
    if (n < count && channel < channels) {
      const OFFSET bin = OFFSET(rows.first + n / columns.count) * p.grid.bins_x + columns.first +
                         n % columns.count;
      const OFFSET offset = CHANNELS_LAST ? (box * bins + bin) * channels + channel
                                          : (box * channels + channel) * bins + bin;
      OFFSET y = OFFSET(load(p.argmax + offset));
      value = convert<TOTAL>(load(p.grad + offset));
      if (y >= 0) {
        const OFFSET x = p.width.divmod(y) - tile.left;
        y -= first_row;
        if (x >= 0 && x < TILE_WIDTH && y >= 0 && y < TILE_HEIGHT) {
          at = int(y * TILE_WIDTH + x) * OWNED + lane % OWNED;
        }
      }
    }
    add_in_lane_order(own_sums, at, value);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    bin_max_backward(const BinMaxBackwardParams p) {
  __shared__ Tile tile;
  __shared__ int32 boxes[THREADS];
  __shared__ BinRange rows[THREADS], columns[THREADS];
  __shared__ TOTAL all_sums[WARPS][WARP_SUMS];
  const BinGrid& grid = p.grid;
  const int lane = threadIdx.x % WARP;
  TOTAL* own_sums = all_sums[threadIdx.x / WARP];

  if (threadIdx.x == 0) tile = Tile::of(p.lists, p.first_block);
  __syncthreads();
  if (!tile.exists()) return;
  const OFFSET channel = (OFFSET(tile.slab) * WARPS + threadIdx.x / WARP) * OWNED + lane % OWNED;
  for (int at = lane; at < WARP_SUMS; at += WARP) own_sums[at] = 0;

  for (int32 first_box = 0; first_box < tile.box_count; first_box += THREADS) {
    const int found = lesser(tile.box_count - first_box, THREADS);
    if (first_box > 0) __syncthreads();
    if (threadIdx.x < found) {
      const int32 box = boxes[threadIdx.x] = tile.box(p.lists, first_box + threadIdx.x);
      const auto [corners, map_index] = grid.boxes.upright(box);
      const int32 bins_y = map_index.image == tile.image ? grid.bins_y : 0;
      rows[threadIdx.x] = bins_over(grid.down(corners), bins_y, tile.top, tile.top + TILE_HEIGHT);
      columns[threadIdx.x] =
          bins_over(grid.across(corners), grid.bins_x, tile.left, tile.left + TILE_WIDTH);
    }
    __syncthreads();
    for (int slot = 0; slot < found; ++slot) {
      add_box(p, tile, channel, boxes[slot], rows[slot], columns[slot], own_sums);
    }
  }

  Pack<TOTAL, WARP_SUMS / WARP> sums;
#pragma unroll
  for (int n = 0; n < WARP_SUMS / WARP; ++n) sums[n] = own_sums[n * WARP + lane];
  if (!merge_shares<THREADS>(p.lists, tile, sums)) return;
  const OFFSET channels = OFFSET(grid.channels), plane = OFFSET(grid.height) * grid.width;
#pragma unroll
  for (int n = 0; n < WARP_SUMS / WARP; ++n) {
    const int at = (n * WARP + lane) / OWNED;
    const int32 x = tile.left + at % TILE_WIDTH, y = tile.top + at / TILE_WIDTH;
    if (x < grid.width && y < grid.height && channel < channels) {
      const OFFSET pixel = OFFSET(y) * grid.width + x;
      const OFFSET in_image = CHANNELS_LAST ? pixel * channels + channel : channel * plane + pixel;
      p.grad_map[tile.image * channels * plane + in_image] = convert<TARGET>(sums[n]);
    }
  }
}
