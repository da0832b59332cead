// grad_map[place] = the sum of the gradients of the bins whose maximum lay there.
//
// A block owns a tile, and each warp OWNED of its channels in shared memory. Box by box, the lanes
// take the bins that overlap the tile. Lanes that name the same cell add one after another, so the
// order is that of boxes and then of bins.
#include "align_axis.cuh"
#include "bin_max.cuh"
#include "box_queue.cuh"
#include "tile.cuh"

struct BinMaxBackwardParams {
  BinGrid grid;
  const SOURCE* grad;
  const int64* places;  // shaped as `grad`: flat over (N, H, W), or -1
  TARGET* grad_map;
  Tiling tiling;
  Divisor width;
};

constexpr int WARPS = THREADS / WARP;
constexpr int CELLS = TILE_WIDTH * TILE_HEIGHT * OWNED;  // of one warp, as (y, x, channel)
using MapTile = Tile<TILE_WIDTH, TILE_HEIGHT, WARPS * OWNED>;

struct BinRange {
  int32 first, count;
};

DEVICE BinRange bins_over(const BinAxis& axis, int32 bins, int32 begin, int32 end) {
  const int32 first = first_where(0, bins, [&](int32 i) { return axis.end(i) > begin; });
  return {first, first_where(first, bins, [&](int32 i) { return axis.begin(i) >= end; }) - first};
}

// Adds each lane's value to its cell, unless that is -1. The whole warp calls it.
DEVICE void add_in_lane_order(TOTAL* cells, int cell, TOTAL value) {
  const uint32 same = __match_any_sync(ALL_LANES, cell);
  const int turn = cell < 0 ? -1 : __popc(same & ((1u << threadIdx.x % WARP) - 1));
  for (int now = 0; __any_sync(ALL_LANES, turn >= now); ++now) {
    if (turn == now) cells[cell] += value;
    __syncwarp();
  }
}

DEVICE void add_box(const BinMaxBackwardParams& p, const MapTile& tile, OFFSET channel, int32 box,
                    BinRange rows, BinRange columns, TOTAL* cells) {
  const OFFSET channels = OFFSET(p.grid.channels), bins = OFFSET(p.grid.bins_y) * p.grid.bins_x;
  const OFFSET first_row = OFFSET(tile.image) * p.grid.height + tile.top;
  const uint32 count = rows.count * columns.count, lane = threadIdx.x % WARP;
  for (uint32 first = 0; first < count; first += WARP / OWNED) {
    const uint32 n = first + lane / OWNED;
    int cell = -1;
    TOTAL value = 0;
    if (n < count && channel < channels) {
      const OFFSET bin = OFFSET(rows.first + n / columns.count) * p.grid.bins_x + columns.first +
                         n % columns.count;
      const OFFSET offset = CHANNELS_LAST ? (box * bins + bin) * channels + channel
                                          : (box * channels + channel) * bins + bin;
      OFFSET y = OFFSET(load(p.places + offset));
      value = convert<TOTAL>(load(p.grad + offset));
      if (y >= 0) {
        const OFFSET x = p.width.peel(y) - tile.left;
        y -= first_row;
        if (x >= 0 && x < TILE_WIDTH && y >= 0 && y < TILE_HEIGHT) {
          cell = int(y * TILE_WIDTH + x) * OWNED + lane % OWNED;
        }
      }
    }
    add_in_lane_order(cells, cell, value);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    bin_max_backward(const BinMaxBackwardParams p) {
  __shared__ BoxQueue<THREADS, THREADS> queue;
  __shared__ BinRange rows[THREADS], columns[THREADS];
  __shared__ TOTAL all_cells[WARPS][CELLS];
  const BinGrid& grid = p.grid;
  const int lane = threadIdx.x % WARP;
  TOTAL* cells = all_cells[threadIdx.x / WARP];

  for (OFFSET index = blockIdx.x; index < OFFSET(p.tiling.count); index += gridDim.x) {
    const MapTile tile(p.tiling, index);
    const int32 right = tile.left + TILE_WIDTH, bottom = tile.top + TILE_HEIGHT;
    const OFFSET channel = tile.channel + threadIdx.x / WARP * OWNED + lane % OWNED;
    const auto reaches_tile = [&](int32 box) {
      const auto corners = grid.boxes.read<4>(box);
      const BinAxis across = grid.across(corners), down = grid.down(corners);
      return (grid.boxes.place(box).image == tile.image) & (across.begin(0) < right) &
             (down.begin(0) < bottom) & (across.end(grid.bins_x - 1) > tile.left) &
             (down.end(grid.bins_y - 1) > tile.top);
    };
    for (int cell = lane; cell < CELLS; cell += WARP) cells[cell] = 0;

    const BoxSpan span = grid.boxes.span(tile.image);
    for (int32 cursor = span.first; cursor < span.end;) {
      const int found = queue.fill(cursor, span.end, reaches_tile);
      if (threadIdx.x < found) {
        const auto corners = grid.boxes.read<4>(queue.boxes[threadIdx.x]);
        rows[threadIdx.x] = bins_over(grid.down(corners), grid.bins_y, tile.top, bottom);
        columns[threadIdx.x] = bins_over(grid.across(corners), grid.bins_x, tile.left, right);
      }
      __syncthreads();
      for (int slot = 0; slot < found; ++slot) {
        add_box(p, tile, channel, queue.boxes[slot], rows[slot], columns[slot], cells);
      }
    }

    const OFFSET channels = OFFSET(grid.channels), plane = OFFSET(grid.height) * grid.width;
    for (int cell = lane; cell < CELLS; cell += WARP) {
      const int32 x = tile.left + cell / OWNED % TILE_WIDTH,
                  y = tile.top + cell / OWNED / TILE_WIDTH;
      if (x < grid.width && y < grid.height && channel < channels) {
        const OFFSET pixel = OFFSET(y) * grid.width + x;
        const OFFSET in_image =
            CHANNELS_LAST ? pixel * channels + channel : channel * plane + pixel;
        p.grad_map[tile.image * channels * plane + in_image] = convert<TARGET>(cells[cell]);
      }
    }
  }
}
