// grad_x[n,c,y,x] = Σk Σi Σj wy[k,i,y] · wx[k,j,x] · grad[k,c,i,j]
//
// A block owns TILE_HEIGHT x TILE_WIDTH pixels of LANES groups of channels, and writes them once.
// A thread owns STRIP pixels of a row for one group, in registers. The block queues the boxes that
// touch its tile, cuts their bins into chunks of CHUNK x CHUNK, tabulates the weights of a batch of
// chunks, and adds them in box order. `grad` has its channels innermost whatever the maps have.
#include "box_queue.cuh"
#include "separable_tile.cuh"

constexpr int CHUNK = 8;  // a byte holds a bit for each bin of an axis
static_assert(BATCH * 2 * CHUNK <= THREADS);

// A range that holds every bin with weight on `pixels`.
DEVICE Range bins_near(const Axis& axis, int32 bins, Range pixels) {
  if (bins <= CHUNK || fabs(axis.bin) < Real(1e-20)) return {0, bins};
  const Real slack = 1 + (fabs(axis.start) + fabs(axis.bin) * bins + pixels.end) * Real(1e-6);
  const Real from = (Real(pixels.first) - slack - axis.start) / axis.bin;
  const Real to = (Real(pixels.end - 1) + slack - axis.start) / axis.bin;
  return {int32(clamp(lesser(from, to), Real(0), Real(bins))),
          int32(clamp(greater(from, to) + 1, Real(0), Real(bins)))};
}

DEVICE int32 chunks_in(Range bins) { return (bins.size() + CHUNK - 1) / CHUNK; }

// Up to WARP boxes that touch the tile, with their chunks numbered in order.
struct Hits {
  Range bins[WARP][2];  // rows, then columns
  int32 ends[WARP];     // of each box's chunks

  // The first warp calls it.
  DEVICE void describe(const BackwardParams& p, const Tile& tile, const int32* boxes, int count) {
    const int hit = threadIdx.x;
    Range rows{0, 0}, columns{0, 0};
    if (hit < count) {
      const Pooling& pooling = p.pooling;
      const Pack<Real, 4> box = p.boxes.read<4>(boxes[hit]);
      const Level level = pooling.levels[tile.level];
      rows = bins_near(pooling.axis(box, level, false), pooling.bin_rows, tile.rows);
      columns = bins_near(pooling.axis(box, level, true), pooling.bin_columns, tile.columns);
    }
    bins[hit][0] = rows;
    bins[hit][1] = columns;
    ends[hit] = running_sum(chunks_in(rows) * chunks_in(columns));
  }
};

// The weights of BATCH chunks on the tile.
struct Batch {
  // The padding puts the bins that a warp writes together in different banks.
  static constexpr int PITCH = TILE_WIDTH + TILE_HEIGHT + QUAD;

  static constexpr int LINES = (TILE_HEIGHT + CHUNK - 1) / CHUNK * CHUNK;
  static_assert(STRIPS <= LINES);

  alignas(16) Real weights[BATCH][CHUNK][PITCH];  // on the columns, then on the rows
  const GRAD* corners[BATCH];                     // the first bin of each chunk
  uint8 touching[BATCH][2][LINES];  // the bins with weight on each row, and on each strip

  // A thread takes one bin of one axis of one chunk. Whole warps call it.
  DEVICE void tabulate(const BackwardParams& p, const Tile& tile, const Hits& hits,
                       const int32* boxes, int32 first_chunk, int count, uint32 thread) {
    const int slot = thread / (2 * CHUNK), bin = thread % CHUNK;
    const bool is_x = thread / CHUNK % 2;
    uint32 weighted = 0;  // a bit for each pixel
    if (slot < count) {
      const Pooling& pooling = p.pooling;
      int32 chunk = first_chunk + slot;
      const int hit = first_where(0, WARP - 1, [&](int h) { return hits.ends[h] > chunk; });
      chunk -= hit > 0 ? hits.ends[hit - 1] : 0;
      const Range rows = hits.bins[hit][0], columns = hits.bins[hit][1];
      const int32 chunk_row = chunk > 0 ? chunk / chunks_in(columns) : 0;
      const int32 i = rows.first + chunk_row * CHUNK;
      const int32 j = columns.first + (chunk - chunk_row * chunks_in(columns)) * CHUNK;
      if (thread % (2 * CHUNK) == 0) {
        corners[slot] =
            p.grad + ((int64(boxes[hit]) * pooling.bin_rows + i) * pooling.bin_columns + j) *
                         pooling.channels;
      }

      Real* line = weights[slot][bin] + (is_x ? 0 : TILE_WIDTH);
#pragma unroll
      for (int at = 0; at < TILE_WIDTH; at += QUAD) {
        if (is_x) store_pack(line + at, Pack<Real, QUAD>{});
      }
      const int32 index = (is_x ? j : i) + bin;
      if (index < (is_x ? columns.end : rows.end)) {
        const Level level = pooling.levels[tile.level];
        const auto geometry = pooling.axis(p.boxes.read<4>(boxes[hit]), level, is_x)
                                  .at(index, is_x ? level.width : level.height);
        const Range owned = is_x ? tile.columns : tile.rows;
        const Range pixels = geometry.pixels.within(owned);
#pragma unroll 1
        for (int32 pixel = pixels.first; pixel < pixels.end; ++pixel) {
          const Real weight = geometry.weight(pixel).value;
          line[pixel - owned.first] = weight;
          weighted |= uint32(weight != 0) << (pixel - owned.first);
        }
      }
    }
    // Turns each bin's pixels into each row's or strip's bins. A thread keeps one in CHUNK.
    uint32 kept = 0;
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      const uint32 strip = line < STRIPS ? ((1u << STRIP) - 1) << (line % STRIPS * STRIP) : 0;
      const uint32 votes = __ballot_sync(ALL_LANES, weighted & (is_x ? strip : 1u << line));
      if (bin == line % CHUNK) kept = votes >> (thread % WARP - bin);
      if (line % CHUNK == CHUNK - 1 && slot < count) {
        touching[slot][is_x][line / CHUNK * CHUNK + bin] = uint8(kept);
      }
    }
  }

  // Adds one chunk. No zero weight is applied, so that a NaN stays where it has weight.
  DEVICE void add_to(Strip& strip, int slot, int32 group, const Pooling& pooling) const {
    const uint32 columns = touching[slot][1][strip.index];
    for (uint32 rows = columns ? touching[slot][0][strip.row] : 0; rows; rows &= rows - 1) {
      const int i = __ffs(rows) - 1;
      const Real down = weights[slot][i][TILE_WIDTH + strip.row];
      for (uint32 left = columns; left;) {
        const int j = __ffs(left) - 1;
        const uint32 present = left >> j;
        left &= ~0u << (j + LOADS);
        const Offset first = Offset(i * pooling.bin_columns + j) * pooling.channels + group * WIDTH;
        Pack<GRAD, WIDTH> values[LOADS];
#pragma unroll
        for (int n = 0; n < LOADS; ++n) {
          // Reading the first bin again for one that is absent keeps the loads free of branches.
          const Offset step = present >> n & 1 ? n * Offset(pooling.channels) : 0;
          values[n] = load_pack<WIDTH>(corners[slot] + (first + step));
        }
#pragma unroll
        for (int n = 0; n < LOADS; ++n) {
          if (n == 0 || present >> n & 1) strip.add(values[n], down, weights[slot][j + n]);
        }
      }
    }
  }
};

// The thread's number, with the warps rotated by `turn`. That spreads the work of the first warps
// over the schedulers, and leaves the compiler no addresses to hold in registers between turns.
DEVICE uint32 thread_in_turn(uint32 turn) { return (threadIdx.x + turn * WARP) % THREADS; }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    separable_backward(const BackwardParams p) {
  __shared__ BoxQueue<THREADS, QUEUE> queue;
  __shared__ Tile tile;
  __shared__ Hits hits;
  __shared__ Batch batch;
  __shared__ Totals totals;
  const Pooling& pooling = p.pooling;

  for (OFFSET index = blockIdx.x; index < OFFSET(p.count); index += gridDim.x) {
    if (index != OFFSET(blockIdx.x)) __syncthreads();
    if (threadIdx.x == 0) tile = Tile::at(p, index);
    __syncthreads();
    const auto touches = [&](int32 k) { return tile.may_touch(p.boxes, k); };
    Strip strip;

    int unabsorbed = 0;  // chunks
    bool has_totals = false;

    for (int32 cursor = tile.boxes.first; cursor < tile.boxes.end;) {
      const int found = queue.fill(cursor, tile.boxes.end, touches);
      for (int first_hit = 0; first_hit < found; first_hit += WARP) {
        const int32* boxes = queue.boxes + first_hit;
        if (first_hit > 0) __syncthreads();
        if (threadIdx.x < WARP) hits.describe(p, tile, boxes, found - first_hit);
        __syncthreads();
        const int32 chunks = hits.ends[WARP - 1];
        for (int32 first_chunk = 0; first_chunk < chunks; first_chunk += BATCH) {
          const int count = lesser(chunks - first_chunk, BATCH);
          if (first_chunk > 0) __syncthreads();
          const uint32 thread = thread_in_turn(tile.turn + first_chunk);
          if (int(thread / WARP) * WARP < count * 2 * CHUNK) {
            batch.tabulate(p, tile, hits, boxes, first_chunk, count, thread);
          }
          __syncthreads();
          const int32 group = tile.first_group + strip.lane;
#pragma unroll 1
          for (int slot = 0; slot < count && group < pooling.channels / WIDTH; ++slot) {
            batch.add_to(strip, slot, group, pooling);
          }
          if ((unabsorbed += count) >= CHUNKS_PER_TOTAL) {
            totals.absorb(strip, has_totals);
            has_totals = true;
            unabsorbed = 0;
          }
        }
      }
    }

    const Level level = pooling.levels[tile.level];
    const Layout layout{pooling.channels, Offset(level.height) * level.width};
    RESULT* image = layout.find(p.maps[tile.level], tile.place.image);
    if constexpr (CHANNELS_LAST) {
      if (tile.first_group + strip.lane < pooling.channels / WIDTH) {
        totals.write_strip(strip, has_totals, image, layout, tile, level.width);
      }
    } else {
      totals.absorb(strip, has_totals);
      __syncthreads();
      if (level.width % QUAD == 0 &&
          reinterpret_cast<uint64>(image) % 16 % (QUAD * sizeof(RESULT)) == 0) {
        totals.write_planes<QUAD>(image, layout, tile, level.width, thread_in_turn(tile.turn));
      } else {
        totals.write_planes<1>(image, layout, tile, level.width, thread_in_turn(tile.turn));
      }
    }
  }
}
