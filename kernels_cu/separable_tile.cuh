// The tile of the features' gradient that a block of separable_backward.cu owns: where it is, its
// sums, and how they are written.
#pragma once

#include "collective.cuh"
#include "separable.cuh"

constexpr int STRIPS = TILE_WIDTH / STRIP;
constexpr int PIXELS = TILE_HEIGHT * TILE_WIDTH;
constexpr int QUAD = 4;  // pixels that move together through shared memory
static_assert(THREADS == LANES * TILE_HEIGHT * STRIPS && STRIP % QUAD == 0 &&
              TILE_HEIGHT % QUAD == 0);
static_assert(TILE_HEIGHT <= 32 && TILE_WIDTH <= 32);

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

// A block keeps this in shared memory, which leaves the registers to the sums.
struct Tile {
  int level;  // within the launch
  uint32 turn;
  Place place;
  int32 first_group;
  Range rows;
  Range columns;
  Reach down;
  Reach across;
  BoxSpan boxes;

  static DEVICE Tile at(const BackwardParams& p, OFFSET index) {
    const uint32 turn = uint32(index);
    const int32 first_group = int32(p.slabs.peel(index)) * LANES;
    int level = 0;
#pragma unroll 1
    while (index < OFFSET(p.tiles[level].first)) ++level;
    index -= OFFSET(p.tiles[level].first);
    const Level map = p.pooling.levels[level];
    const int32 x = int32(p.tiles[level].columns.peel(index)) * TILE_WIDTH;
    const int32 y = int32(p.tiles[level].rows.peel(index)) * TILE_HEIGHT;
    const Range rows{y, lesser(y + TILE_HEIGHT, map.height)};
    const Range columns{x, lesser(x + TILE_WIDTH, map.width)};
    const Place place{int32(index), p.pooling.first_level + level};
    return {level,
            turn,
            place,
            first_group,
            rows,
            columns,
            Reach::of(rows, map.scale),
            Reach::of(columns, map.scale),
            p.boxes.span(place.image)};
  }

  DEVICE bool may_touch(const BoxList<Real>& all, int32 k) const {
    const Place of_box = all.place(k);
    const Pack<Real, 4> box = all.read<4>(k);
    return (of_box.image == place.image) & (of_box.level == place.level) & across(box[0], box[2]) &
           down(box[1], box[3]);
  }
};

// Where a thread's pixels lie in the tile. The threads of a warp share their columns.
struct Strip {
  int lane = threadIdx.x % LANES;
  int row = threadIdx.x / LANES % TILE_HEIGHT;
  int index = threadIdx.x / (LANES * TILE_HEIGHT);
  Sums sums[STRIP] = {};

  // Adds one bin, whose weight is `down` on this row and `across` on the tile's columns.
  DEVICE void add(const Pack<GRAD, WIDTH>& grad, Real down, const Real* across) {
    Sums weighted;
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) weighted[c] = down * convert<Real>(grad[c]);
    const auto weights = read_pack<STRIP>(across + index * STRIP);
#pragma unroll
    for (int x = 0; x < STRIP; ++x) {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        if (weights[x] != 0) sums[x][c] += weights[x] * weighted[c];
      }
    }
  }
};

// The tile in shared memory, a plane for each channel. It holds the totals of a long sum, and
// turns the tile round for channels-first maps.
struct Totals {
  static constexpr int PITCH = PIXELS + QUAD;  // spreads the lanes over the banks

  alignas(16) Real planes[WIDTH * LANES][PITCH];

  DEVICE Real* of(const Strip& strip, int c) {
    return planes[c * LANES + strip.lane] + strip.row * TILE_WIDTH + strip.index * STRIP;
  }

  // Moves the strip's sums here, all but what rounding would lose.
  DEVICE void absorb(Strip& strip, bool has_totals) {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
#pragma unroll
      for (int x = 0; x < STRIP; x += QUAD) {
        Pack<Real, QUAD> quad{};
        if (has_totals) quad = read_pack<QUAD>(of(strip, c) + x);
#pragma unroll
        for (int q = 0; q < QUAD; ++q) settle(quad[q], strip.sums[x + q][c]);
        store_pack(of(strip, c) + x, quad);
      }
    }
  }

  // Channels last: each thread writes its own pixels.
  DEVICE void write_strip(const Strip& strip, bool has_totals, RESULT* image, const Layout& layout,
                          const Tile& tile, int32 width) {
    const int32 y = tile.rows.first + strip.row, first = tile.columns.first + strip.index * STRIP;
    const int count = y < tile.rows.end ? tile.columns.end - first : 0;
    const Offset at =
        layout.of_pixel(Offset(y) * width + first) + layout.of_group(tile.first_group + strip.lane);
#pragma unroll
    for (int x = 0; x < STRIP; ++x) {
      Sums sums = strip.sums[x];
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        if (has_totals) sums[c] += of(strip, c)[x];
      }
      if (x < count) layout.store_group(image, at + layout.of_pixel(x), sums);
    }
  }

  // Channels first: the threads of the block run along the rows of each plane, `run` pixels each.
  template <int run>
  DEVICE void write_planes(RESULT* image, const Layout& layout, const Tile& tile, int32 width,
                           uint32 thread) const {
    constexpr int ACROSS = PIXELS / run < THREADS ? PIXELS / run : THREADS;  // threads on a plane
    const int32 first = tile.first_group * WIDTH,
                channels = lesser(layout.channels - first, WIDTH * LANES);
#pragma unroll 1
    for (int pixel = thread % ACROSS * run; pixel < PIXELS; pixel += ACROSS * run) {
      const int32 y = tile.rows.first + pixel / TILE_WIDTH,
                  x = tile.columns.first + pixel % TILE_WIDTH;
      if (y >= tile.rows.end || x >= tile.columns.end) continue;
      const Offset at = first * layout.pixels + Offset(y) * width + x;
#pragma unroll 4
      for (uint32 c = thread / ACROSS; c < uint32(channels); c += THREADS / ACROSS) {
        const auto sums = read_pack<run>(planes[c % WIDTH * LANES + c / WIDTH] + pixel);
        store_pack(image + (at + c * layout.pixels), convert_pack<RESULT>(sums));
      }
    }
  }
};
