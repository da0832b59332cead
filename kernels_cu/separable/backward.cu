// grad_x[n,c,y,x] = Σk Σj wx[k,j,x] · Σi wy[k,i,y] · grad[k,c,i,j], from (K, PH, PW, C), whatever
// the maps' memory order, to (N, C, H, W).
//
// A block owns TILE_HEIGHT x TILE_WIDTH pixels of LANES groups of channels, and writes them once
// (boxes/tiles.cuh). A thread owns STRIP pixels of a row for one group, in registers. The block
// cuts the bins of its boxes into chunks of CHUNK x CHUNK, tabulates the weights of BATCH chunks,
// and adds them in order, LOADS columns of bins at a time.
//
// Macros, from plan_backward in _cuda/separable.py, beside those above and separable.cuh's:
//   GRAD, RESULT              the types of `grad` and of the maps' gradient
//   CHUNKS_PER_TOTAL          chunks added in registers between two steps of Kahan's sum
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "tile.cuh"

struct BackwardParams {
  TileLists lists;
  int64 first_block;
  RESULT* maps[MAX_LEVELS];  // each (N, C, H, W)
  const GRAD* grad;          // (K, PH, PW, C)
  BoxList<Real> boxes;
  Pooling pooling;
};

constexpr int CHUNK = 8;  // a byte holds a bit for each bin of an axis
static_assert(BATCH * 2 * CHUNK <= THREADS && (BATCH & (BATCH - 1)) == 0);

// Returns a range that holds every bin with weight on `pixels`.
DEVICE Range bins_near(const Axis& axis, int32 bins, Range pixels) {
  if (bins <= CHUNK || fabs(axis.bin) < Real(1e-20)) return {0, bins};
  const Real slack = 1 + (fabs(axis.start) + fabs(axis.bin) * bins + pixels.end) * Real(1e-6);
  const Real from = (Real(pixels.first) - slack - axis.start) / axis.bin;
  const Real to = (Real(pixels.end - 1) + slack - axis.start) / axis.bin;
  return {int32(clamp(lesser(from, to), Real(0), Real(bins))),
          int32(clamp(greater(from, to) + 1, Real(0), Real(bins)))};
}

// Says which chunks fill the slots of a batch: 2^shift of each of `boxes` boxes.
struct Selected {
  int32 first_box;
  int boxes, shift;
  int32 first_chunk;

  DEVICE int slots() const { return boxes << shift; }
};

// Holds the weights of BATCH chunks on the tile.
struct Batch {
  // The padding puts the bins that a warp writes together in different banks.
  static constexpr int PITCH = TILE_WIDTH + TILE_HEIGHT + QUAD;
  static constexpr int LINES = (TILE_HEIGHT + CHUNK - 1) / CHUNK * CHUNK;
  static_assert(STRIPS <= LINES);

  alignas(16) Real weights[BATCH][CHUNK][PITCH];  // on the columns, then on the rows
  const GRAD* corners[BATCH];                     // the first bin of each chunk
  uint8 touching[BATCH][2][LINES];  // the bins with weight on each row, and on each strip

  // A thread takes one bin of one axis of one chunk, and returns whether its box has chunks beyond
  // this batch. Whole warps call it.
  DEVICE bool tabulate(const BackwardParams& p, const Tile& tile, const Selected& selected,
                       uint32 thread) {
    const Pooling& pooling = p.pooling;
    const int slot = thread / (2 * CHUNK), bin = thread % CHUNK;
    const bool is_x = thread / CHUNK % 2;
    const int32 k =
        tile.box(p.lists, selected.first_box + lesser(slot >> selected.shift, selected.boxes - 1));
    const auto [box, map_index] = p.boxes.upright(k);
    const Level level = pooling.level(tile.level);
    const Axis axis = pooling.axis(box, level, is_x);
    const int32 length = is_x ? level.width : level.height, corner = is_x ? tile.left : tile.top;
    const Range owned{corner, lesser(corner + (is_x ? TILE_WIDTH : TILE_HEIGHT), length)};
    const bool is_here = (slot < selected.slots()) & (map_index.image == tile.image) &
                         (map_index.level == pooling.first_level + tile.level);

    Range bins = bins_near(axis, is_x ? pooling.bin_columns : pooling.bin_rows, owned);
    const uint32 along = is_here ? (bins.size() + CHUNK - 1) / CHUNK : 0;
    const uint32 other = __shfl_xor_sync(ALL_LANES, along, CHUNK), columns = is_x ? along : other;
    const int32 in_portion = selected.first_chunk + (slot & ((1 << selected.shift) - 1));
    const uint32 chunk = in_portion * tile.portions + tile.portion;
    const bool exists = chunk < along * other;
    if (exists && chunk > 0) bins.first += (is_x ? chunk % columns : chunk / columns) * CHUNK;
    const int32 first_column = __shfl_xor_sync(ALL_LANES, bins.first, CHUNK);

    uint32 weighted = 0;  // a bit for each pixel
    if (exists) {
      if (thread % (2 * CHUNK) == 0) {
        corners[slot] = p.grad + ((int64(k) * pooling.bin_rows + bins.first) * pooling.bin_columns +
                                  first_column) *
                                     pooling.channels;
      }
      Real* line = weights[slot][bin] + (is_x ? 0 : TILE_WIDTH);
#pragma unroll
      for (int at = 0; at < greater(TILE_WIDTH, TILE_HEIGHT); at += QUAD) {
        if (at < (is_x ? TILE_WIDTH : TILE_HEIGHT)) store_pack(line + at, Pack<Real, QUAD>{});
      }
      if (bin < bins.size()) {
        axis.spread(bins.first + bin, length, owned, [&](int32 pixel, Real weight) {
          line[pixel - corner] += weight;
          weighted |= uint32(weight != 0) << (pixel - corner);
        });
      }
    }
    // Turns each bin's pixels into each row's or strip's bins. A thread keeps one in CHUNK.
    uint32 kept = 0;
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      const uint32 strip = line < STRIPS ? ((1u << STRIP) - 1) << (line % STRIPS * STRIP) : 0;
      const uint32 votes = __ballot_sync(ALL_LANES, weighted & (is_x ? strip : 1u << line));
      if (bin == line % CHUNK) kept = votes >> (thread % WARP - bin);
      if (line % CHUNK == CHUNK - 1 && slot < selected.slots()) {
        touching[slot][is_x][line / CHUNK * CHUNK + bin] = uint8(kept);
      }
    }
    return chunk + (tile.portions << selected.shift) < along * other;
  }

  // Adds one chunk. No zero weight is applied, so that a NaN stays where it has weight.
  DEVICE void add_to(Strip& strip, int slot, int32 group, const Pooling& pooling) const {
    const uint32 rows = touching[slot][0][strip.row];
    for (uint32 columns = rows ? touching[slot][1][strip.index] : 0; columns;) {
      const int j = __ffs(columns) - 1;
      const uint32 present = columns >> j;
      columns &= ~0u << (j + LOADS);
      const Offset first = Offset(j) * pooling.channels + group * WIDTH;
      Sums down[LOADS] = {};
      uint32 left = rows;
#pragma unroll 1
      do {
        const int i = __ffs(left) - 1;
        const Offset row = first + Offset(i * pooling.bin_columns) * pooling.channels;
        Pack<GRAD, WIDTH> values[LOADS];
#pragma unroll
        for (int n = 0; n < LOADS; ++n) {
          // Reading the first bin again for one that is absent keeps the loads free of branches.
          const Offset step = present >> n & 1 ? n * Offset(pooling.channels) : 0;
          values[n] = load_pack<WIDTH>(corners[slot] + (row + step));
        }
        const Real weight = weights[slot][i][TILE_WIDTH + strip.row];
#pragma unroll
        for (int n = 0; n < LOADS * WIDTH; ++n) {
          down[n / WIDTH][n % WIDTH] += weight * convert<Real>(values[n / WIDTH][n % WIDTH]);
        }
      } while (left &= left - 1);
#pragma unroll
      for (int n = 0; n < LOADS; ++n) {
        if (n == 0 || present >> n & 1) strip.add(down[n], weights[slot][j + n]);
      }
    }
  }
};

// Returns the thread's number, with the warps rotated by `turn`. Only the first warps tabulate, so
// this spreads them over the schedulers. It also stops the compiler from hoisting their addresses.
DEVICE uint32 thread_in_turn(uint32 turn) { return (threadIdx.x + turn * WARP) % THREADS; }

DEVICE void add_boxes(const BackwardParams& p, const Tile& tile, Totals& totals, Strip& strip) {
  __shared__ Batch batch;
  const Pooling& pooling = p.pooling;
  int pending_chunks = 0;
  bool has_totals = false;
  for (int32 first_box = 0, first_chunk = 0; first_box < tile.box_count;) {
    Selected selected{first_box, lesser(tile.box_count - first_box, BATCH), 0, first_chunk};
    if (greater(pooling.bin_rows, pooling.bin_columns) > CHUNK) {
      selected.shift = __clz(selected.boxes - 1) - __clz(BATCH - 1);
    }
    if (first_box | first_chunk) __syncthreads();
    const uint32 thread = thread_in_turn(tile.turn() + first_chunk);
    const bool is_tabulating = int(thread / WARP) * WARP < selected.slots() * 2 * CHUNK;
    const bool has_more =
        __syncthreads_or(is_tabulating && batch.tabulate(p, tile, selected, thread));
    first_box += has_more ? 0 : BATCH;
    first_chunk = has_more ? first_chunk + (1 << selected.shift) : 0;

    const int32 group = tile.slab * LANES + strip.lane;
    const int slots = group < pooling.channels / WIDTH ? selected.slots() : 0;
    pending_chunks += selected.slots();
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot) batch.add_to(strip, slot, group, pooling);
    if (pending_chunks >= CHUNKS_PER_TOTAL) {
      totals.exchange(strip, has_totals, [](Real& total, Real& sum) { kahan_add(total, sum); });
      has_totals = true, pending_chunks = 0;
    }
  }
  if (has_totals) totals.exchange(strip, true, [](Real& total, Real& sum) { sum += total; });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    separable_backward(const BackwardParams p) {
  __shared__ Tile tile;
  __shared__ Totals totals;
  const Pooling& pooling = p.pooling;

  if (threadIdx.x == 0) tile = Tile::of(p.lists, p.first_block);
  __syncthreads();
  if (!tile.exists()) return;
  Strip strip;
  add_boxes(p, tile, totals, strip);
  if (!merge_shares<THREADS>(p.lists, tile, strip.sums)) return;

  const Size map = pooling.maps[tile.level];
  const Layout layout{pooling.channels, Offset(map.height) * map.width};
  RESULT* image = layout.find(p.maps[tile.level], tile.image);
  if constexpr (CHANNELS_LAST) {
    if (tile.slab * LANES + strip.lane < pooling.channels / WIDTH) {
      strip.write(image, layout, tile, map);
    }
  } else {
    totals.exchange(strip, false, [](Real& total, Real sum) { total = sum; });
    __syncthreads();
    if (map.width % QUAD == 0 &&
        reinterpret_cast<uint64>(image) % 16 % (QUAD * sizeof(RESULT)) == 0) {
      totals.write_planes<QUAD>(image, layout, tile, map, thread_in_turn(tile.turn()));
    } else {
      totals.write_planes<1>(image, layout, tile, map, thread_in_turn(tile.turn()));
    }
  }
}
