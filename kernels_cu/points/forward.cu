// out[n,q,m,d] = Σ over points t and their four taps of weight · value[n,pixel,m,d].
//
// A group owns one slice of one query's head. In each round its lanes locate a point each, and then
// all read every one of those points. Its macros are those of points.cuh, and:
//   UNROLL, BLOCKS  the points whose loads are in flight together, and the blocks to fit on an SM
#include "points.cuh"

// A longer sum starts anew, and is added to the earlier ones.
constexpr int POINTS_PER_SUM = 256;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) points_forward(const PointsParams p) {
  __shared__ Levels levels;
  __shared__ __align__(16) Pack<int32, 4> tap_pixels[THREADS];
  __shared__ __align__(16) Pack<Real, 4> tap_weights[THREADS];
  const Share share(p);
  const int32 lane = threadIdx.x % LANES, query = share.run * GROUPS + threadIdx.x / LANES;
  const int32 points = int32(p.points.value), step = int32(p.heads.value) * p.channels;
  const int64 own = share.at(p, p.queries, lesser(query, p.queries - 1));
  const int32 channel = lesser(share.channel, p.channels - WIDTH);
  const VALUE* head = p.value + share.at(p, p.pixels, 0) * p.channels + channel;

  auto total = filled_pack<WIDTH>(Real(0)), sums = total;
  // Each point is read a round ahead, so that its taps need not wait for it.
  Sample next(p, own, lane);
  levels.read(p);
  for (int32 first = 0; first < points; first += LANES) {
    const int32 point = lesser(first + lane, points - 1);
    const Level level = levels.at[levels.number_of(point)];
    const Point place = locate(next.location, level, levels.are_wrong);
    const Real weight = convert<Real>(next.weight);
    next = Sample(p, own, first + LANES + lane);
    Pack<int32, 4> pixels;
    Pack<Real, 4> weights;
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      pixels[tap] = first + lane < points ? place.pixel(level, tap) : -1;
      weights[tap] = weight * place.y.weight(tap / 2) * place.x.weight(tap % 2);
    }
    __syncwarp();
    store_pack(tap_pixels[slot(lane)].at, pixels);
    store_pack(tap_weights[slot(lane)].at, weights);
    __syncwarp();
#pragma unroll 1
    for (int some = 0; some < lesser(points - first, LANES); some += UNROLL) {
#pragma unroll
      for (int n = some; n < some + UNROLL; ++n) {
        pixels = read_pack<4>(tap_pixels[slot(n)].at);
        weights = read_pack<4>(tap_weights[slot(n)].at);
#pragma unroll
        for (int tap = 0; tap < 4; ++tap)
          add_scaled(sums, weights[tap], load_row(head, pixels[tap], step));
      }
    }
    if ((first + LANES) % POINTS_PER_SUM == 0) {
      add_scaled(total, 1, sums);
      sums = filled_pack<WIDTH>(Real(0));
    }
  }
  add_scaled(total, 1, sums);
  if (query < p.queries && share.channel < p.channels) {
    store_pack(p.out + own * p.channels + channel, convert_pack<VALUE>(total));
  }
}
