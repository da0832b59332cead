// lists.boxes[tile] = the boxes that can touch the tile, ascending: (tiles, capacity). The kernel
// also writes each tile's ListedTile, and cuts the heavy tiles into Shares (tiles.cuh).
//
// Rows of tiles are numbered through the levels and their images. A block owns a rectangle of rows
// and columns. It reads every box once and queues those that meet the rectangle, and a team of
// lanes then tests the queue against each tile. Blocks are few, so reading grows with K alone.
//
// A tile's weight estimates its work. One of at least a `unit` is heavy, and gets a share for every
// two units. The unit follows from the sum of all weights, so the shares always fit, and each block
// can tell which slots are its own from the weight of the blocks before it.
//
// Macros, from Tiling in _cuda/tiles.py:
//   REAL            the boxes' type
//   THREADS, QUEUE  a block's threads, and the boxes that it holds: at least as many
#include "../common/collective.cuh"
#include "tiles.cuh"

// Along one axis, a box with the scaled corners a and b gives weight only to pixels in
// [min(a, b) - before, max(a + least_size, b) + after]. Each geometry's `reach()` states these.
struct Reach {
  Constant scales[MAX_LEVELS];
  Constant offset_scale;
  float before, after, least_size;
};

struct LevelTiles {
  int64 first_tile, first_row;
  Size map;
  int32 down, across;
};

struct ListParams {
  TileLists lists;
  BoxList<REAL> boxes;
  const int32* bounds;  // (K, 4): a box's first column and row, and its last; null for upright ones
  const REAL* largest_offsets;  // (K,), or null
  int32 images;
  int32 block_rows, block_columns, blocks_across;
  LevelTiles levels[MAX_LEVELS];
  Divisor tile_height, tile_width;
  Reach reach;
  int32 first_level, level_count;
  int32 bad_image;  // on which an invalid box is listed, or -1
  int32 most_shares;
  // The weight of a box on a tile is `box_weight` and that tile's part of `bins_weight`.
  int32 box_weight, least_unit;
  float bins_weight;
};

constexpr int WARPS = THREADS / WARP;
constexpr int TEAM = 8;  // lanes for each tile

// Holds the tiles that a box can touch.
struct Cover {
  MapIndex map_index;
  Range rows, columns;
  int32 weight;
};

DEVICE Range reached(const ListParams& p, REAL a, REAL b, REAL scale, REAL largest_offset) {
  a *= scale, b *= scale;
  // An offset is multiplied by the box's size, which rounded corners can enlarge by 2 * scale.
  const REAL moved =
      largest_offset * p.reach.offset_scale.as<REAL>() * (fabs(b - a) + 2 * scale + 1);
  const REAL slack = moved + (moved + fabs(a) + fabs(b) + 16) * REAL(2e-6);
  const REAL first = round_up(lesser(a, b) - p.reach.before - slack);
  const REAL last = round_down(greater(a + p.reach.least_size, b) + p.reach.after + slack);
  // A NaN, from an infinite offset, takes the whole map.
  return {int32(clamp(first, REAL(0), REAL(0x1p25))),
          int32(greater(lesser(last, REAL(0x1p25)), REAL(-1))) + 1};
}

DEVICE Range tiles_over(Range pixels, int32 length, const Divisor& tile) {
  pixels = pixels.within({0, length});
  if (pixels.is_empty()) return {0, 0};
  return {tile.quotient(pixels.first), tile.quotient(pixels.end - 1) + 1};
}

DEVICE Cover cover_of(const ListParams& p, int32 k) {
  auto [box, map_index] = p.bounds ? Upright<REAL>{{}, p.boxes.map_index(k)} : p.boxes.upright(k);
  map_index = {greater(map_index.image, p.bad_image), map_index.level - p.first_level};
  const bool is_here = map_index.image >= 0 && map_index.level >= 0 && map_index.level < MAX_LEVELS;
  map_index.level = is_here ? map_index.level : 0;
  Range rows, columns;
  if (p.bounds) {
    const auto bounds = load_pack<4>(p.bounds + 4 * int64(k));
    rows = {bounds[1], bounds[3] + 1}, columns = {bounds[0], bounds[2] + 1};
  } else {
    const REAL scale = p.reach.scales[map_index.level].as<REAL>();
    const REAL largest_offset = p.largest_offsets ? load(p.largest_offsets + k) : 0;
    rows = reached(p, box[1], box[3], scale, largest_offset);
    columns = reached(p, box[0], box[2], scale, largest_offset);
  }
  const Size map = p.levels[map_index.level].map;
  rows = tiles_over(rows, is_here ? map.height : 0, p.tile_height);
  columns = tiles_over(columns, map.width, p.tile_width);
  const float tiles = greater(float(rows.size()) * float(columns.size()), 1.0f);
  const int32 of_bins = int32(lesser(__fdividef(p.bins_weight, tiles), 0x1p24f));
  return {map_index, rows, columns, p.box_weight + of_bins};
}

// Holds a tile's list so far. While the queue is refilled, it is kept in the tile's ListedTile.
struct alignas(16) Progress {
  int64 weight;
  int32 count, last_box;
};

// Holds the boxes that meet the block's tiles, whose first row and column count as 0.
struct Queue {
  struct alignas(16) Area {
    Range rows, columns;
  };

  Area areas[QUEUE];
  int32 boxes[QUEUE], weights[QUEUE];
  int32 added_by[WARPS];

  // Appends the boxes whose area is not empty, in thread order. The whole block calls it.
  DEVICE void add(const Area& area, int32 box, int32 weight, int& queued) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const bool is_wanted = !area.rows.is_empty() & !area.columns.is_empty();
    const uint32 votes = __ballot_sync(ALL_LANES, is_wanted);
    if (lane == 0) added_by[warp] = __popc(votes);
    __syncthreads();
    const int through = running_sum(lane < WARPS ? added_by[lane] : 0);
    const int slot = queued + __shfl_sync(ALL_LANES, through, warp) - __popc(votes >> lane);
    if (is_wanted) areas[slot] = area, boxes[slot] = box, weights[slot] = weight;
    queued += __shfl_sync(ALL_LANES, through, WARP - 1);
    __syncthreads();
  }

  // Adds the boxes that touch each team's tile to its list. A whole warp calls it.
  DEVICE void extend(int32* list, int32 capacity, int32 row, int32 column, int queued,
                     Progress& progress) const {
    const int member = threadIdx.x % TEAM, first_lane = threadIdx.x % WARP - member;
    int64 weight = 0;
    int last = -1;
#pragma unroll 2
    for (int first = 0; first < queued; first += TEAM) {
      const int slot = lesser(first + member, queued - 1);
      const Area area = areas[slot];
      const int32 box = boxes[slot], of_box = weights[slot];
      const bool touches =
          (first + member < queued) & area.rows.holds(row) & area.columns.holds(column);
      const uint32 votes = __ballot_sync(ALL_LANES, touches) >> first_lane & ((1u << TEAM) - 1);
      const int32 entry = progress.count + __popc(votes & ((1u << member) - 1));
      if (touches & (entry < capacity)) list[entry] = box;
      weight += touches ? of_box : 0, last = touches ? box : last;
      progress.count += __popc(votes);
    }
#pragma unroll
    for (int step = 1; step < TEAM; step *= 2) {
      weight += __shfl_xor_sync(ALL_LANES, weight, step);
      last = greater(last, __shfl_xor_sync(ALL_LANES, last, step));
    }
    progress.weight += weight, progress.last_box = greater(progress.last_box, last);
    __syncwarp();
  }
};

// Holds the slots in `lists.shares` and among the partial sums that the block has not yet given
// out.
struct ShareSlots {
  uint32 next_share, next_partial;
  int64 unit;

  // Finds the block's slots, and marks them unused. `weights` are those of the earlier blocks, of
  // those and this one, and of all. A whole warp calls it.
  DEVICE void set(const ListParams& p, const Pack<int64, 3>& weights) {
    const int lane = threadIdx.x % WARP;
    const uint32 count = p.lists.share_count;
    const uint64 size = greater<uint64>(uint64(weights[2]) / count + 1, p.least_unit);
    const uint32 first = uint64(weights[0]) / size;
    const uint32 end = blockIdx.x + 1 == gridDim.x ? count : uint64(weights[1]) / size;
    if (lane == 0) unit = size, next_share = first, next_partial = first / 2;
    for (uint32 slot = first + lane; slot < end; slot += WARP) p.lists.shares[slot] = {};
  }

  // Cuts a heavy tile into shares. One thread calls it.
  DEVICE void share_out(const ListParams& p, int64 tile, int32 box_count, int64 weight) {
    const TileLists& lists = p.lists;
    int32 count = int32(clamp<uint64>(uint64(weight) / (2 * unit), 1, p.most_shares));
    if (count > box_count) count -= count % box_count;
    const uint32 first = atomicAdd(&next_share, count);
    const int32 partial = count > 1 ? atomicAdd(&next_partial, count) : 0;
    for (int32 index = 0; index < count; ++index) {
      lists.shares[first + index] = {tile, partial, int16(index), int16(count)};
    }
    for (int32 slab = 0; slab < lists.slabs.value && count > 1; ++slab) {
      lists.arrivals[partial * lists.slabs.value + slab] = 0;
    }
  }
};

// Adds the queue to the lists of all the block's tiles. The last time it also writes the tiles, for
// which it needs each warp's `weights`. The whole block calls it.
DEVICE void list_queue(const ListParams& p, const Queue& queue, int queued, int64 first_row,
                       int32 first_column, bool is_first, bool is_last,
                       const Pack<int64, 3>* weights) {
  __shared__ ShareSlots slots;
  const TileLists& lists = p.lists;
  const bool shares = is_last && lists.share_count > 0;
  const uint32 count = uint32(p.block_rows) * p.block_columns, lane = threadIdx.x % WARP;
  // The last warp is the likeliest to have no tile.
  if (shares && threadIdx.x >= THREADS - WARP) {
    slots.set(p, warp_sums(lane < WARPS ? weights[lane] : Pack<int64, 3>{}));
  }
#pragma unroll 1
  for (uint32 first = 0; first < count; first += THREADS / TEAM) {
    const uint32 index = first + threadIdx.x / TEAM;
    const int32 row = index / p.block_columns, column = index % p.block_columns;
    uint32 number = p.level_count - 1;
    while (first_row + row < p.levels[number].first_row) --number;
    const LevelTiles& level = p.levels[number];
    const uint64 row_in_level = first_row + row - level.first_row;
    const bool exists = (index < count) & (first_column + column < level.across) &
                        (row_in_level < uint64(p.images) * level.down);
    const int64 tile = level.first_tile + row_in_level * level.across + first_column + column;
    int32* list = lists.boxes + (exists ? tile : 0) * lists.capacity;
    auto* waiting = reinterpret_cast<Progress*>(lists.tiles + (exists ? tile : 0));
    Progress progress = exists && !is_first ? *waiting : Progress{};
    // No box touches a tile that does not exist.
    if (__any_sync(ALL_LANES, exists)) {
      queue.extend(list, lists.capacity, row, column, queued, progress);
    }
    const int32 image = int32(row_in_level / uint32(level.down));
    if (shares && first == 0) __syncthreads();
    if (!exists || threadIdx.x % TEAM > 0) continue;
    if (!is_last) {
      *waiting = progress;
      continue;
    }
    int32 boxes = progress.count;
    if (boxes > lists.capacity)
      boxes = lists.capacity + progress.last_box - list[lists.capacity - 1];
    const bool is_heavy = shares && progress.weight >= slots.unit;
    const int32 left = (first_column + column) * int32(p.tile_width.value);
    const uint32 top =
        uint32(row_in_level - int64(image) * level.down) * uint32(p.tile_height.value);
    lists.tiles[tile] = {left, top, number, is_heavy, image, boxes};
    if (is_heavy) slots.share_out(p, tile, boxes, progress.weight);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) tile_lists(const ListParams p) {
  __shared__ __align__(16) Queue queue;
  __shared__ Pack<int64, 3> weights_of[WARPS];
  const int64 first_row = int64(blockIdx.x / p.blocks_across) * p.block_rows;
  const int32 first_column = blockIdx.x % p.blocks_across * p.block_columns;
  Pack<int64, 3> weights{};  // of the earlier blocks, of those and this one, and of all
  int queued = 0;
  bool is_first = true;

  for (int32 box = threadIdx.x;; box += THREADS) {
    Queue::Area area{};
    int32 weight = 0;
    if (box < p.boxes.count) {
      const Cover cover = cover_of(p, box);
      const LevelTiles& level = p.levels[cover.map_index.level];
      const int64 top = level.first_row + int64(cover.map_index.image) * level.down - first_row;
      const auto row_at = [&](int32 at) { return int32(clamp<int64>(top + at, 0, p.block_rows)); };
      const auto column_at = [&](int32 at) { return clamp(at - first_column, 0, p.block_columns); };
      area = {{row_at(cover.rows.first), row_at(cover.rows.end)},
              {column_at(cover.columns.first), column_at(cover.columns.end)}};
      const int64 above = clamp<int64>(-top - cover.rows.first, 0, cover.rows.size());
      const int64 beside = clamp(first_column - cover.columns.first, 0, cover.columns.size());
      const int64 before = above * cover.columns.size() + beside * area.rows.size();
      weight = cover.weight;
      weights[0] += before * weight;
      weights[1] += (before + int64(area.rows.size()) * area.columns.size()) * weight;
      weights[2] += int64(cover.rows.size()) * cover.columns.size() * weight;
    }
    const bool is_last = box - int32(threadIdx.x) + THREADS >= p.boxes.count;
    if (is_last && p.lists.share_count > 0) {
      if (int32(threadIdx.x / WARP * WARP) < p.boxes.count) weights = warp_sums(weights);
      if (threadIdx.x % WARP == 0) weights_of[threadIdx.x / WARP] = weights;
    }
    queue.add(area, box, weight, queued);
    if (is_last) break;
    if (queued + THREADS > QUEUE) {
      list_queue(p, queue, queued, first_row, first_column, is_first, false, weights_of);
      queued = 0, is_first = false;
    }
  }
  list_queue(p, queue, queued, first_row, first_column, is_first, true, weights_of);
}
