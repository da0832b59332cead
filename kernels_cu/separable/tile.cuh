// Holds the sums of a block of backward.cu, and writes them.
// Macros, described there: RESULT, TILE_HEIGHT, TILE_WIDTH, LANES, STRIP, THREADS.
#pragma once

#include "../common/collective.cuh"
#include "separable.cuh"
#include "../boxes/tiles.cuh"

constexpr int STRIPS = TILE_WIDTH / STRIP;
constexpr int PIXELS = TILE_HEIGHT * TILE_WIDTH;
constexpr int QUAD = 4;  // pixels that move together through shared memory
static_assert(THREADS == LANES * TILE_HEIGHT * STRIPS && STRIP % QUAD == 0 &&
              TILE_HEIGHT % QUAD == 0);
static_assert(TILE_HEIGHT <= 32 && TILE_WIDTH <= 32);

// Says where a thread's pixels lie in the tile. The threads of a warp share their columns.
struct Strip {
  int lane = threadIdx.x % LANES;
  int row = threadIdx.x / LANES % TILE_HEIGHT;
  int index = threadIdx.x / (LANES * TILE_HEIGHT);
  Pack<Real, STRIP * WIDTH> sums = {};  // pixel by pixel

  // Adds one column of bins, already summed over its rows, with weights `across` on the tile.
  DEVICE void add(const Sums& column, const Real* across) {
    const auto weights = read_pack<STRIP>(across + index * STRIP);
#pragma unroll
    for (int x = 0; x < STRIP; ++x) {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        if (weights[x] != 0) sums[x * WIDTH + c] += weights[x] * column[c];
      }
    }
  }

  // Writes to a channels-last map, in which each thread writes its own pixels.
  DEVICE void write(RESULT* image, const Layout& layout, const Tile& tile, Size map) const {
    const int32 y = tile.top + row, first = tile.left + index * STRIP;
    const int count = y < map.height ? map.width - first : 0;
    const Offset at =
        layout.of_pixel(Offset(y) * map.width + first) + layout.of_group(tile.slab * LANES + lane);
#pragma unroll
    for (int x = 0; x < STRIP; ++x) {
      const Sums pixel = bit_cast<Pack<Sums, STRIP>>(sums)[x];
      if (x < count) layout.store_group(image, at + layout.of_pixel(x), pixel);
    }
  }
};

// Keeps the tile in shared memory, with a plane for each channel. It holds the totals of a long
// sum, and transposes the tile for channels-first maps.
struct Totals {
  static constexpr int PITCH = PIXELS + QUAD;  // spreads the lanes over the banks

  alignas(16) Real planes[WIDTH * LANES][PITCH];

  // Calls `update(total, sum)` for each of the strip's sums. Totals are 0 unless `is_set`.
  template <typename Update>
  DEVICE void exchange(Strip& strip, bool is_set, Update update) {
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      Real* own = planes[c * LANES + strip.lane] + strip.row * TILE_WIDTH + strip.index * STRIP;
#pragma unroll
      for (int x = 0; x < STRIP; x += QUAD) {
        Pack<Real, QUAD> quad{};
        if (is_set) quad = read_pack<QUAD>(own + x);
#pragma unroll
        for (int q = 0; q < QUAD; ++q) update(quad[q], strip.sums[(x + q) * WIDTH + c]);
        store_pack(own + x, quad);
      }
    }
  }

  // Writes to a channels-first map. The block's threads run along each plane's rows, `run` pixels
  // each.
  template <int run>
  DEVICE void write_planes(RESULT* image, const Layout& layout, const Tile& tile, Size map,
                           uint32 thread) const {
    constexpr int ACROSS = PIXELS / run < THREADS ? PIXELS / run : THREADS;  // threads on a plane
    const int32 first = tile.slab * (LANES * WIDTH),
                channels = lesser(layout.channels - first, WIDTH * LANES);
#pragma unroll 1
    for (int pixel = thread % ACROSS * run; pixel < PIXELS; pixel += ACROSS * run) {
      const int32 y = tile.top + pixel / TILE_WIDTH, x = tile.left + pixel % TILE_WIDTH;
      if (y >= map.height || x >= map.width) continue;
      const Offset at = first * layout.pixels + Offset(y) * map.width + x;
#pragma unroll 4
      for (uint32 c = thread / ACROSS; c < uint32(channels); c += THREADS / ACROSS) {
        const auto sums = read_pack<run>(planes[c % WIDTH * LANES + c / WIDTH] + pixel);
        store_pack(image + (at + c * layout.pixels), convert_pack<RESULT>(sums));
      }
    }
  }
};
