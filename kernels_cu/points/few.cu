// grad_value[n,pixel,m] = Σ over the taps on that pixel of their weight · grad[n,q,m], where a head
// has so few points that each block can try all those of a level.
//
// A block owns a tile of one head's pixels. It lists the tile's taps by pixel in shared memory, and
// its groups add up equal stretches of that list. A tile is written once, zeros too, unless it has
// more points than the list holds. Then it takes them in batches, and adds to sums in global
// memory.
//
// Macros, from _cuda/points.py, beside those of tile.cuh:
//   ROUNDS          the points of a batch that a thread lists
//   UNROLL, BLOCKS  the taps whose loads are in flight together, and the blocks to fit on an SM
#include "ranks.cuh"
#include "tile.cuh"

constexpr int CELL_BITS = 11, QUEUE = ROUNDS * WARP;
static_assert(2 * MOST_PIXELS <= 1 << CELL_BITS);
// The list is filled up to a multiple of UNROLL with taps of this pixel, which is never written.
constexpr int NO_PIXEL = MOST_PIXELS;

struct __align__(2 * sizeof(Real)) Tap {
  Real weight;
  uint32 key;

  DEVICE static uint32 key_of(uint32 query, int pixel) { return query * (2 * MOST_PIXELS) + pixel; }
  DEVICE int32 query() const { return key / (2 * MOST_PIXELS); }
  DEVICE int pixel() const { return key % (2 * MOST_PIXELS); }  // row by row, in the tile
};

struct __align__(16) Batch {
  union {
    struct {
      Ranks<MOST_PIXELS> ranks;
      int32 queues[WARPS][QUEUE];
    } sorting;
    Tap taps[4 * ROUNDS * THREADS];
  };
  Sums carried[THREADS];  // a group's sum for a pixel that an earlier group began
  uint16 sizes[MOST_PIXELS];
};

// Holds a point's four taps, and their positions in the list or -1.
struct Taps {
  Real weight, across, down;
  uint32 key;  // the first tap's, which wraps around if that is before the tile
  int32 places[4];

  DEVICE Tap at(int tap, int width_bits) const {
    return {weight * (tap / 2 ? down : 1 - down) * (tap % 2 ? across : 1 - across),
            key + tap % 2 + (tap / 2 << width_bits)};
  }

  // Ranks them among the warp's earlier taps of the same pixels. The whole warp calls it.
  DEVICE void rank(const PointsParams& p, const Head& head, const Tile& tile, int32 number,
                   Ranks<MOST_PIXELS>& ranks) {
    int32 query = greater(number, 0);
    const int32 point = p.points.divmod(query), bits = tile.width_bits;
    weight = convert<Real>(head.weight(p, query, point));
    const Point place = locate(head.location(p, query, point), tile.level);
    const int32 x = place.x.low - tile.left, y = place.y.low - tile.top;
    across = place.x.fraction, down = place.y.fraction;
    const uint32 corner = (uint32(y) << bits) + x, alike = lanes_alike<CELL_BITS>(corner + y);
    key = Tap::key_of(query, 0) + corner;
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const bool is_listed = (number >= 0) & (uint32(x + tap % 2) < uint32(tile.width)) &
                             (uint32(y + tap / 2) < uint32(tile.height));
      places[tap] = ranks.count(is_listed, at(tap, bits).pixel(), alike);
    }
  }
};

// Lists the taps of the next batch, and returns how many there are.
DEVICE int list_taps(const PointsParams& p, const Head& head, const Tile& tile, int32& next,
                     Batch& batch, bool& is_last) {
  const int lane = threadIdx.x % WARP, bits = tile.width_bits;
  Ranks<MOST_PIXELS>& ranks = batch.sorting.ranks;
  int32* queue = batch.sorting.queues[threadIdx.x / WARP];
  const int queued = collect(p, head, tile, next, queue, QUEUE);
  ranks.clear();
  Taps points[ROUNDS];
  const auto for_points = [&](auto visit) {
#pragma unroll
    for (int n = 0; n < QUEUE; n += WARP) {
      if (n < queued) visit(points[n / WARP], n + lane);
    }
  };
  for_points(
      [&](Taps& taps, int n) { taps.rank(p, head, tile, n < queued ? queue[n] : -1, ranks); });
  is_last = !__syncthreads_or(next < p.queries * tile.points);
  const int total = ranks.scan(batch.sizes), padded = (total + UNROLL - 1) & -UNROLL;
  for_points([&](Taps& taps, int) {
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      if (taps.places[tap] >= 0) taps.places[tap] += ranks.own()[taps.at(tap, bits).pixel()];
    }
  });
  __syncthreads();
  for_points([&](Taps& taps, int) {
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      if (taps.places[tap] >= 0) batch.taps[taps.places[tap]] = taps.at(tap, bits);
    }
  });
  if (total + threadIdx.x < padded) batch.taps[total + threadIdx.x] = {0, Tap::key_of(0, NO_PIXEL)};
  __syncthreads();
  return padded;
}

// Calls `write(pixel, sums)` once for each pixel that has taps, in the group where they begin.
template <typename Write>
DEVICE void add_up(const GRAD* grad, int32 step, Batch& batch, int total, Write write) {
  const int stretch = (total / UNROLL + GROUPS - 1) / GROUPS * UNROLL;
  const int begin = threadIdx.x / LANES * stretch, end = lesser(begin + stretch, total);
  int pixel = begin < end ? batch.taps[begin].pixel() : NO_PIXEL;
  bool is_carried = begin > 0 && begin < end && batch.taps[begin - 1].pixel() == pixel;
  Sums sums = {};
#pragma unroll 1
  for (int first = begin; first < end; first += UNROLL) {
    const auto taps = read_pack<UNROLL>(batch.taps + first);
    Pack<GRAD, WIDTH> rows[UNROLL];
#pragma unroll
    for (int n = 0; n < UNROLL; ++n)
      rows[n] = load_pack<WIDTH>(row_of(grad, taps[n].query(), step));
#pragma unroll
    for (int n = 0; n < UNROLL; ++n) {
      if (taps[n].pixel() != pixel) {
        is_carried ? store_pack(batch.carried[threadIdx.x].at, sums) : write(pixel, sums);
        pixel = taps[n].pixel(), is_carried = false, sums = {};
      }
      add_scaled(sums, taps[n].weight, convert_pack<Real>(rows[n]));
    }
  }
  if (is_carried) store_pack(batch.carried[threadIdx.x].at, sums);
  __syncthreads();
  if (is_carried || pixel == NO_PIXEL) return;
  for (int next = end, thread = threadIdx.x + LANES;
       next < total && batch.taps[next].pixel() == pixel; next += stretch, thread += LANES) {
    add_scaled(sums, 1, read_pack<WIDTH>(batch.carried[thread].at));
  }
  write(pixel, sums);
}

// Finds the rows of a tile's pixels in arrays that are shaped as the value.
struct Pixels {
  int32 bits, width, end, skip, step;

  DEVICE Pixels(const PointsParams& p, const Tile& tile)
      : bits(tile.width_bits),
        width(tile.width),
        end(tile.height << bits),
        skip(tile.level.width - (1 << bits)),
        step(int32(p.heads.value) * p.channels) {}
  DEVICE bool has(int pixel) const { return (pixel & (1 << bits) - 1) < width; }
  template <typename T>
  DEVICE T* in(T* corner, int pixel) const {
    return row_of(corner, pixel + (pixel >> bits) * skip, step);
  }
};

// Adds up a batch's taps in one slice of channels. The first batch also fills the other pixels.
template <typename T>
DEVICE void write_batch(const Pixels& pixels, const GRAD* grad, Batch& batch, int total, T* target,
                        bool is_first, Real nothing) {
  if (is_first && (ONE_SLICE || target)) {
    const auto filling = filled_pack<WIDTH>(convert<T>(nothing));
#pragma unroll 4
    for (int pixel = threadIdx.x / LANES; pixel < pixels.end; pixel += GROUPS) {
      if (!batch.sizes[pixel] & pixels.has(pixel)) store_pack(pixels.in(target, pixel), filling);
    }
  }
  add_up(grad, pixels.step, batch, total, [&](int pixel, Sums sums) {
    if (!ONE_SLICE && !target) return;
    if constexpr (is_same<T, Real>) {
      if (!is_first) add_scaled(sums, 1, read_pack<WIDTH>(pixels.in(target, pixel)));
    }
    store_pack(pixels.in(target, pixel), convert_pack<T>(sums));
  });
  __syncthreads();
}

DEVICE void gather_tile(const PointsParams& p, const Share& share, const Tile& tile, Batch& batch,
                        Real nothing) {
  int32 next = threadIdx.x;
  bool is_first = true, is_last;
  do {
    const int total = list_taps(p, Head(p, share), tile, next, batch, is_last);
    const Pixels pixels(p, tile);
    const int32 corner = tile.level.start + tile.top * tile.level.width + tile.left;
#pragma unroll 1
    for (int32 slice = 0; slice < (ONE_SLICE ? 1 : p.channels); slice += SLICE) {
      const bool is_real = ONE_SLICE || slice + share.channel < p.channels;
      const int32 channel = is_real ? slice + share.channel : 0;
      const GRAD* grad = p.grad + share.at(p, p.queries, 0) * p.channels + channel;
      const int64 first = share.at(p, p.pixels, corner) * p.channels + channel;
      const auto write_to = [&](auto* target) {
        write_batch(pixels, grad, batch, total, is_real ? target + first : nullptr, is_first,
                    nothing);
      };
      // A gradient that has the type of the sums is also where they are kept.
      constexpr bool IS_NARROW = !is_same<VALUE, Real>;
      IS_NARROW && is_first && is_last ? write_to(p.out) : write_to(p.sums);
      if (IS_NARROW && is_last && !is_first && is_real) {
        for (int pixel = threadIdx.x / LANES; pixel < pixels.end; pixel += GROUPS) {
          if (!pixels.has(pixel)) continue;
          const auto sums = read_pack<WIDTH>(pixels.in(p.sums + first, pixel));
          store_pack(pixels.in(p.out + first, pixel), convert_pack<VALUE>(sums));
        }
      }
    }
    is_first = false;
  } while (!is_last);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) points_gather(const PointsParams p) {
  __shared__ Levels levels;
  __shared__ Tile tile;
  __shared__ Batch batch;
  const Share share(p);
  levels.read(p);
  // Blocks stride over the tiles, whose number the host can only estimate.
#pragma unroll 1
  for (int32 number = share.run;; __syncthreads()) {
    tile.find(p, levels, number);
    if (number >= tile.tiles) return;
    gather_tile(p, share, tile, batch, levels.are_wrong ? not_a_number<Real>() : 0);
    if ((number += int32(p.runs.value)) >= tile.tiles) return;
  }
}
