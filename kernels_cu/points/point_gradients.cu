// Computes the gradients of the weights and locations, from each tap's dot, grad[n,q,m] ·
// value[n,pixel,m].
//
// A group owns all slices of one query's head. In each round its lanes locate a point each, all add
// their channels to the dots of every one of those points, and each gets its own point's totals.
// Its macros are those of points.cuh, and:
//   UNROLL, BLOCKS  the points whose loads are in flight together, and the blocks to fit on an SM
#include "points.cuh"

// Adds the group's sum of each of `parts` to `dots`. Each step halves the sums that a lane keeps.
DEVICE void add_up(Pack<Real, 4> parts, Pack<Real, 4>& dots) {
  constexpr int KEPT = LANES < 4 ? 4 / LANES : 1;
  int first = 0;
#pragma unroll
  for (int step = 1, kept = 2; step < LANES; step *= 2, kept /= 2) {
    const bool is_upper = threadIdx.x & step;
    if (!kept) parts[0] += __shfl_xor_sync(ALL_LANES, parts[0], step);
#pragma unroll
    for (int n = 0; n < kept; ++n) {
      const Real lower = parts[n], upper = parts[n + kept];
      parts[n] =
          (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, step);
    }
    first += is_upper * kept;
  }
#pragma unroll
  for (int n = 0; n < KEPT; ++n) {
    if (threadIdx.x % LANES < 4) dots[first + n] = parts[n] + (ONE_SLICE ? 0 : dots[first + n]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    point_gradients(const PointsParams p) {
  __shared__ Levels levels;
  __shared__ __align__(16) Pack<int32, 4> tap_pixels[THREADS];
  __shared__ __align__(16) Pack<Real, 4> tap_dots[THREADS];
  levels.read(p);
  const Share share(p);
  const int32 lane = threadIdx.x % LANES, query = share.run * GROUPS + threadIdx.x / LANES;
  const int32 points = int32(p.points.value), step = int32(p.heads.value) * p.channels;
  const int64 own = share.at(p, p.queries, lesser(query, p.queries - 1));
  const VALUE* head = p.value + share.at(p, p.pixels, 0) * p.channels;

  for (int32 first = 0; first < points; first += LANES) {
    const int32 point = lesser(first + lane, points - 1);
    const int64 sample = own * points + point;
    const Level level = levels.at[levels.number_of(point)];
    const Sample given(p, own, point);
    const Point place = locate(given.location, level, levels.are_wrong);
    const Real weight = convert<Real>(given.weight);
    Pack<int32, 4> own_pixels;
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      own_pixels[tap] = first + lane < points ? place.pixel(level, tap) : -1;
    __syncwarp();
    store_pack(tap_pixels[slot(lane)].at, own_pixels);
    if (!ONE_SLICE) store_pack(tap_dots[slot(lane)].at, filled_pack<4>(Real(0)));
    __syncwarp();

#pragma unroll 1
    for (int32 slice = 0; slice < (ONE_SLICE ? 1 : p.channels); slice += SLICE) {
      const int32 channel = slice + lane * WIDTH;
      const bool is_there = ONE_SLICE || channel < p.channels;
      const auto grad =
          convert_pack<Real>(load_or_zero<WIDTH>(p.grad + own * p.channels + channel, is_there));
#pragma unroll 1
      for (int some = 0; some < lesser(points - first, LANES); some += UNROLL) {
        Pack<Real, 4> parts[UNROLL] = {};
#pragma unroll
        for (int n = 0; n < UNROLL; ++n) {
          const auto pixels = read_pack<4>(tap_pixels[slot(some + n)].at);
#pragma unroll
          for (int tap = 0; tap < 4; ++tap) {
            const auto row = load_row(head + channel, is_there ? pixels[tap] : -1, step);
#pragma unroll
            for (int c = 0; c < WIDTH; ++c) parts[n][tap] += grad[c] * row[c];
          }
        }
#pragma unroll
        for (int n = 0; n < UNROLL; ++n) add_up(parts[n], tap_dots[slot(some + n)]);
      }
    }
    __syncwarp();
    auto dots = read_pack<4>(tap_dots[slot(lane)].at);
    if (query >= p.queries || first + lane >= points) continue;
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      dots[tap] = own_pixels[tap] < 0 ? 0 : dots[tap];  // even for a NaN in `grad`
    const Real left = place.x.weight(0), right = place.x.weight(1);
    const Real top = place.y.weight(0), bottom = place.y.weight(1);
    const Real upper = dots[0] * left + dots[1] * right, lower = dots[2] * left + dots[3] * right;
    if (p.grad_weights) p.grad_weights[sample] = convert<WEIGHT>(upper * top + lower * bottom);
    if (p.grad_locations) {
      const Real across = (dots[1] - dots[0]) * top + (dots[3] - dots[2]) * bottom;
      const Real scale = weight + (right + bottom) * 0;  // a NaN location spoils both
      const Pack<Real, 2> slopes = {
          {across * scale * level.width, (lower - upper) * scale * level.height}};
      store_pack(p.grad_locations + 2 * sample, convert_pack<LOCATION>(slopes));
    }
  }
}
