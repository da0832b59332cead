// columns[n,q,t,m] = mask[n,m,t,q] · Σ over that sample's four taps of weight · value[n,pixel,m].
// The gradients of its offset and mask come from each tap's dot, grad[n,q,t,m] · value[n,pixel,m].
//
// A group owns all slices of UNROLL consecutive samples of one head. Its first lanes locate one
// each, and then all read every one of them. Its macros are those of points.cuh, and:
//   UNROLL, BLOCKS  the samples whose loads are in flight together, and the blocks to fit on an SM
#include "dots.cuh"

// Holds the sample that a lane locates. Past the head's last, that is the last one again.
struct Located {
  int32 count, first;  // the head's samples, and the number of the group's first
  int32 query, point;
  Real weight;
  Pack<Real, 2> location;

  DEVICE Located(const PointsParams& p, const Share& share, const Head& head)
      : count(rows_of(p)), first((share.run * GROUPS + threadIdx.x / LANES) * UNROLL) {
    query = lesser(first + int32(threadIdx.x % UNROLL), count - 1), point = p.points.divmod(query);
    location = head.location(p, query, point), weight = convert<Real>(head.weight(p, query, point));
  }
};

DEVICE Level only_level(const PointsParams& p) { return {p.shapes.sizes[0], p.shapes.sizes[1]}; }

// Returns what the lane that located the group's nth sample has.
template <typename T>
DEVICE T of_sample(T own, int n) {
  return LANES == 1 ? own : __shfl_sync(ALL_LANES, own, n, LANES);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) points_sample(const PointsParams p) {
  const Share share(p);
  const Located own(p, share, Head(p, share));
  const Point place = locate(own.location, only_level(p));
  const int32 step = int32(p.heads.value) * p.channels;
  const VALUE* head = p.value + share.at(p, p.pixels, 0) * p.channels;
  VALUE* out = p.out + share.at(p, own.count, 0) * p.channels;
  Pack<int32, 4> pixels[UNROLL];
  Pack<Real, 4> weights[UNROLL];
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const int32 pixel = place.pixel(only_level(p), tap);
    const Real weight = own.weight * place.y.weight(tap / 2) * place.x.weight(tap % 2);
#pragma unroll
    for (int n = 0; n < UNROLL; ++n)
      pixels[n][tap] = of_sample(pixel, n), weights[n][tap] = of_sample(weight, n);
  }
#pragma unroll 1
  for (int32 channel = share.channel; ONE_SLICE || channel < p.channels; channel += SLICE) {
    Sums sums[UNROLL] = {};
#pragma unroll
    for (int n = 0; n < UNROLL; ++n) {
#pragma unroll
      for (int tap = 0; tap < 4; ++tap)
        add_scaled(sums[n], weights[n][tap], load_row(head + channel, pixels[n][tap], step));
    }
#pragma unroll
    for (int n = 0; n < UNROLL; ++n) {
      if (own.first + n < own.count)
        store_pack(row_of(out + channel, own.first + n, step), convert_pack<VALUE>(sums[n]));
    }
    if (ONE_SLICE) break;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    points_sample_gradients(const PointsParams p) {
  __shared__ __align__(16) Pack<Real, 4> tap_dots[GROUPS][UNROLL];
  const Share share(p);
  const Head planes(p, share);
  const Located own(p, share, planes);
  const Point place = locate(own.location, only_level(p));
  const int32 step = int32(p.heads.value) * p.channels, lane = threadIdx.x % LANES;
  const VALUE* head = p.value + share.at(p, p.pixels, 0) * p.channels;
  const GRAD* grads = p.grad + share.at(p, own.count, 0) * p.channels;
  Pack<int32, 4> own_pixels;
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) own_pixels[tap] = place.pixel(only_level(p), tap);
  Pack<Real, 4> parts[UNROLL] = {};
#pragma unroll
  for (int n = 0; n < UNROLL; ++n) {
    Pack<int32, 4> pixels;
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) pixels[tap] = of_sample(own_pixels[tap], n);
    const GRAD* grad = row_of(grads, lesser(own.first + n, own.count - 1), step);
#pragma unroll 1
    for (int32 channel = share.channel; ONE_SLICE || channel < p.channels; channel += SLICE) {
      const auto terms = convert_pack<Real>(load_pack<WIDTH>(grad + channel));
      add_dots(parts[n], terms, head + channel, pixels, step);
      if (ONE_SLICE) break;
    }
  }
  auto& dots = tap_dots[threadIdx.x / LANES];
#pragma unroll
  for (int n = 0; n < UNROLL; ++n) add_up(parts[n], dots[n], true);
  __syncwarp();
  if (lane >= UNROLL || own.first + lane >= own.count) return;
  const Slopes slopes(read_pack<4>(dots[lane].at), own_pixels, place, own.weight);
  const int64 at = planes.at(p, own.query, own.point);
  if (p.grad_weights) p.grad_weights[at] = convert<WEIGHT>(slopes.weight);
  if (p.grad_locations) {
    LOCATION* offset = p.grad_locations + 2 * at - (p.grid.first + own.query);
    offset[0] = convert<LOCATION>(slopes.y), offset[p.grid.plane] = convert<LOCATION>(slopes.x);
  }
}
