// Computes the gradients of the weights and locations, from each tap's dot, grad[n,q,m] ·
// value[n,pixel,m].
//
// A group owns all slices of one query's head. In each round its lanes locate a point each, all add
// their channels to the dots of every one of those points, and each gets its own point's totals.
// Its macros are those of points.cuh, and:
//   UNROLL, BLOCKS  the points whose loads are in flight together, and the blocks to fit on an SM
#include "dots.cuh"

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
          add_dots(parts[n], grad, head + channel, pixels, step, is_there);
        }
#pragma unroll
        for (int n = 0; n < UNROLL; ++n) add_up(parts[n], tap_dots[slot(some + n)], ONE_SLICE);
      }
    }
    __syncwarp();
    const auto dots = read_pack<4>(tap_dots[slot(lane)].at);
    if (query >= p.queries || first + lane >= points) continue;
    const Slopes slopes(dots, own_pixels, place, weight);
    if (p.grad_weights) p.grad_weights[sample] = convert<WEIGHT>(slopes.weight);
    if (p.grad_locations) {
      const Pack<Real, 2> scaled = {{slopes.x * level.width, slopes.y * level.height}};
      store_pack(p.grad_locations + 2 * sample, convert_pack<LOCATION>(scaled));
    }
  }
}
