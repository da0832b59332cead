// grad_x[n,c,y,x] = Σk Σi Σj wy[k,i,y] · wx[k,j,x] · grad[k,c,i,j]
//
// A block owns TILE_HEIGHT x TILE_WIDTH pixels of LANES groups of channels, and writes them once.
// A thread owns STRIP pixels of a row for one group, in registers. The block queues the boxes that
// touch its tile, cuts their bins into chunks of CHUNK x CHUNK, tabulates the weights of a batch of
// chunks, and adds them in box order. `grad` has its channels innermost whatever the maps have.
#include "box_queue.cuh"
#include "separable.cuh"

constexpr int CHUNK = 8;  // a byte holds a bit for each bin of an axis
constexpr int STRIPS = TILE_WIDTH / STRIP;
constexpr int PIXELS = TILE_HEIGHT * TILE_WIDTH;
constexpr int QUAD = 4;  // pixels that move together through shared memory
static_assert(THREADS == LANES * TILE_HEIGHT * STRIPS && STRIP % QUAD == 0);
static_assert(BATCH * 2 * CHUNK <= THREADS && TILE_HEIGHT <= 32 && TILE_WIDTH <= 32);

struct LevelTiles {
  Divisor rows;
  Divisor columns;
  int64 first;  // among the launch's tiles, which run from the last level to the first
};

struct BackwardParams {
  RESULT* maps[MAX_LEVELS];  // each (N, C, H, W)
  const GRAD* grad;          // (K, PH, PW, C)
  BoxList<Real> boxes;
  Pooling pooling;
  LevelTiles tiles[MAX_LEVELS];
  Divisor slabs;
  int64 count;  // tiles times slabs
};

struct Tile {
  int level;  // within the launch
  int32 image;
  int32 first_group;
  Range rows;
  Range columns;

  DEVICE Tile(const BackwardParams& p, int64 index) {
    first_group = int32(p.slabs.peel(index)) * LANES;
    for (level = 0; index < p.tiles[level].first;) ++level;
    index -= p.tiles[level].first;
    const int32 x = int32(p.tiles[level].columns.peel(index)) * TILE_WIDTH;
    const int32 y = int32(p.tiles[level].rows.peel(index)) * TILE_HEIGHT;
    image = int32(index);
    rows = {y, lesser(y + TILE_HEIGHT, p.pooling.levels[level].height)};
    columns = {x, lesser(x + TILE_WIDTH, p.pooling.levels[level].width)};
  }
};

// Where a thread's pixels lie in the tile. The threads of a warp share their columns.
struct Strip {
  int lane = threadIdx.x % LANES;
  int row = threadIdx.x / LANES % TILE_HEIGHT;
  int index = threadIdx.x / (LANES * TILE_HEIGHT);
  Sums sums[STRIP] = {};
};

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

  alignas(16) Real weights[BATCH][CHUNK][PITCH];  // on the columns, then on the rows
  int64 corners[BATCH];                           // where each chunk starts in `grad`
  uint8 touching[BATCH][STRIPS + TILE_HEIGHT];    // the bins with weight on each strip, then row

  // A thread takes one bin of one axis of one chunk. Whole warps call it.
  DEVICE void tabulate(const BackwardParams& p, const Tile& tile, const Hits& hits,
                       const int32* boxes, int32 first_chunk, int count) {
    const int slot = threadIdx.x / (2 * CHUNK), bin = threadIdx.x % CHUNK;
    const bool is_x = threadIdx.x / CHUNK % 2;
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
      if (threadIdx.x % (2 * CHUNK) == 0) {
        corners[slot] = ((int64(boxes[hit]) * pooling.bin_rows + i) * pooling.bin_columns + j) *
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
#pragma unroll
    for (int at = 0; at < (STRIPS > TILE_HEIGHT ? STRIPS : TILE_HEIGHT); ++at) {
      const uint32 strip = at < STRIPS ? ((1u << STRIP) - 1) << (at % STRIPS * STRIP) : 0;
      const uint32 votes = __ballot_sync(ALL_LANES, weighted & (is_x ? strip : 1u << at));
      if (slot < count && bin == 0 && at < (is_x ? STRIPS : TILE_HEIGHT)) {
        touching[slot][is_x ? at : STRIPS + at] = uint8(votes >> threadIdx.x % WARP);
      }
    }
  }

  // Adds one chunk. No zero weight is applied, so that a NaN stays where it has weight.
  DEVICE void add_to(Strip& strip, int slot, const GRAD* grad, const Pooling& pooling) const {
    const uint32 rows = touching[slot][STRIPS + strip.row];
    uint32 columns = rows ? touching[slot][strip.index] : 0;
    while (columns) {
      const int first = __ffs(columns) - 1;
      const uint32 present = columns >> first;
      columns &= ~0u << (first + LOADS);

      Sums down[LOADS] = {};
      for (uint32 left = rows; left; left &= left - 1) {
        const int i = __ffs(left) - 1;
        const GRAD* row =
            grad + corners[slot] + OFFSET(i * pooling.bin_columns + first) * pooling.channels;
        Pack<GRAD, WIDTH> values[LOADS] = {};
#pragma unroll
        for (int n = 0; n < LOADS; ++n) {
          if (present >> n & 1) values[n] = load_pack<WIDTH>(row + n * OFFSET(pooling.channels));
        }
        const Real weight = weights[slot][i][TILE_WIDTH + strip.row];
#pragma unroll
        for (int n = 0; n < LOADS; ++n) {
#pragma unroll
          for (int c = 0; c < WIDTH; ++c) down[n][c] += weight * convert<Real>(values[n][c]);
        }
      }

#pragma unroll
      for (int n = 0; n < LOADS; ++n) {
        if (!(present >> n & 1)) continue;
        const auto across = read_pack<STRIP>(weights[slot][first + n] + strip.index * STRIP);
#pragma unroll
        for (int x = 0; x < STRIP; ++x) {
#pragma unroll
          for (int c = 0; c < WIDTH; ++c) {
            if (across[x] != 0) strip.sums[x][c] += across[x] * down[n][c];
          }
        }
      }
    }
  }
};

// The tile in shared memory, a plane for each channel. It holds the totals of a long sum, and
// turns the tile round for channels-first maps.
struct Totals {
  static constexpr int PITCH = PIXELS + QUAD;  // spreads the lanes over the banks

  alignas(16) Real planes[WIDTH * LANES][PITCH];

  // Moves the strip's sums here, all but what rounding would lose.
  DEVICE void absorb(Strip& strip, bool has_totals) {
    for_each_quad(strip, [&](Real* address, int x, int c) {
      Pack<Real, QUAD> quad = has_totals ? read_pack<QUAD>(address) : Pack<Real, QUAD>{};
#pragma unroll
      for (int q = 0; q < QUAD; ++q) settle(quad[q], strip.sums[x + q][c]);
      store_pack(address, quad);
    });
  }

  DEVICE void add_to(Strip& strip) {
    for_each_quad(strip, [&](Real* address, int x, int c) {
      const Pack<Real, QUAD> quad = read_pack<QUAD>(address);
#pragma unroll
      for (int q = 0; q < QUAD; ++q) strip.sums[x + q][c] += quad[q];
    });
  }

  // The whole block calls it, and its threads then run along the rows of each channel.
  DEVICE void write(const Strip& strip, RESULT* image, const Layout& layout, const Tile& tile,
                    int32 width) {
    for_each_quad(strip, [&](Real* address, int x, int c) {
      store_pack(address, Pack<Real, QUAD>{strip.sums[x][c], strip.sums[x + 1][c],
                                           strip.sums[x + 2][c], strip.sums[x + 3][c]});
    });
    __syncthreads();
    if (width % QUAD == 0 && reinterpret_cast<uint64>(image) % 16 % (QUAD * sizeof(RESULT)) == 0) {
      write_rows<QUAD>(image, layout, tile, width);
    } else {
      write_rows<1>(image, layout, tile, width);
    }
  }

  template <int run>
  DEVICE void write_rows(RESULT* image, const Layout& layout, const Tile& tile, int32 width) const {
#pragma unroll 4
    for (int at = threadIdx.x * run; at < WIDTH * LANES * PIXELS; at += THREADS * run) {
      const int channel = uint32(at) / PIXELS, pixel = uint32(at) % PIXELS;
      const int32 y = tile.rows.first + pixel / TILE_WIDTH;
      const int32 x = tile.columns.first + pixel % TILE_WIDTH;
      const int32 c = tile.first_group * WIDTH + channel;
      if (c < layout.channels && y < tile.rows.end && x < tile.columns.end) {
        const auto sums = read_pack<run>(planes[channel % WIDTH * LANES + channel / WIDTH] + pixel);
        store_pack(image + (c * layout.pixels + OFFSET(y) * width + x), convert_pack<RESULT>(sums));
      }
    }
  }

  template <typename Visit>
  DEVICE void for_each_quad(const Strip& strip, Visit visit) {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
#pragma unroll
      for (int x = 0; x < STRIP; x += QUAD) {
        visit(planes[c * LANES + strip.lane] + strip.row * TILE_WIDTH + strip.index * STRIP + x, x,
              c);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    separable_backward(const BackwardParams p) {
  __shared__ BoxQueue<THREADS, QUEUE> queue;
  __shared__ Hits hits;
  __shared__ Batch batch;
  __shared__ Totals totals;
  const Pooling& pooling = p.pooling;

  for (int64 index = blockIdx.x; index < p.count; index += gridDim.x) {
    const Tile tile(p, index);
    const Level level = pooling.levels[tile.level];
    const auto touches = [&](int32 k) {
      const Place place = p.boxes.place(k);
      const Pack<Real, 4> box = p.boxes.read<4>(k);
      return (place.image == tile.image) & (place.level == pooling.first_level + tile.level) &
             may_reach(box[0], box[2], Real(level.scale), tile.columns) &
             may_reach(box[1], box[3], Real(level.scale), tile.rows);
    };
    Strip strip;
    const int32 group = tile.first_group + strip.lane;
    const bool has_channels = group < pooling.channels / WIDTH;
    int unabsorbed = 0;  // chunks
    bool has_totals = false;

    for (int32 cursor = 0; cursor < p.boxes.count;) {
      const int found = queue.fill(cursor, p.boxes.count, touches);
      for (int first_hit = 0; first_hit < found; first_hit += WARP) {
        const int32* boxes = queue.boxes + first_hit;
        if (first_hit > 0) __syncthreads();
        if (threadIdx.x < WARP) hits.describe(p, tile, boxes, found - first_hit);
        __syncthreads();
        const int32 chunks = hits.ends[WARP - 1];
        for (int32 first_chunk = 0; first_chunk < chunks; first_chunk += BATCH) {
          const int count = lesser(chunks - first_chunk, BATCH);
          if (first_chunk > 0) __syncthreads();
          if (int(threadIdx.x / WARP) * WARP < count * 2 * CHUNK) {
            batch.tabulate(p, tile, hits, boxes, first_chunk, count);
          }
          __syncthreads();
#pragma unroll 1
          for (int slot = 0; slot < count && has_channels; ++slot) {
            batch.add_to(strip, slot, p.grad + group * WIDTH, pooling);
          }
          if ((unabsorbed += count) >= CHUNKS_PER_TOTAL) {
            totals.absorb(strip, has_totals);
            has_totals = true;
            unabsorbed = 0;
          }
        }
      }
    }

    if (has_totals) totals.add_to(strip);
    const Layout layout{pooling.channels, OFFSET(level.height) * level.width};
    RESULT* image = p.maps[tile.level] + tile.image * layout.size();
    if constexpr (CHANNELS_LAST) {
      const int32 y = tile.rows.first + strip.row, first = tile.columns.first + strip.index * STRIP;
#pragma unroll
      for (int x = 0; x < STRIP; ++x) {
        if (has_channels && y < tile.rows.end && first + x < tile.columns.end) {
          const OFFSET pixel = OFFSET(y) * level.width + first + x;
          layout.store_group(image + (layout.of_pixel(pixel) + layout.of_group(group)),
                             strip.sums[x]);
        }
      }
    } else {
      totals.write(strip, image, layout, tile, level.width);
    }
  }
}
