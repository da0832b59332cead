// Adds long sums, and sums over the threads of a warp or block, always in the same order.
#pragma once

#include "common.cuh"

// Takes one step of Kahan's sum: moves `pending` into `total`, and leaves the rounding error
// pending.
template <typename T>
DEVICE void kahan_add(T& total, T& pending) {
  const T sum = total + pending, left = pending - (sum - total);
  pending = left == left ? left : T(0);  // an infinite total stays infinite
  total = sum;
}

// Returns the sum of `value` over this lane and those before it. The whole warp calls it.
template <typename T>
DEVICE T running_sum(T value) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, value, step);
    if (int(threadIdx.x % WARP) >= step) value += earlier;
  }
  return value;
}

// Returns the sum over each `lanes` consecutive lanes, a power of two. The whole warp calls it.
template <typename T>
DEVICE T warp_sum(T value, int lanes = WARP) {
  for (int step = 1; step < lanes; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

template <typename T, int count>
DEVICE Pack<T, count> warp_sums(Pack<T, count> values) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] += __shfl_xor_sync(ALL_LANES, values[i], step);
  }
  return values;
}

DEVICE uint32 lanes_before() { return (1u << threadIdx.x % WARP) - 1; }

// Returns the lanes whose `value` has the same lowest `bits` as this one's. The whole warp calls
// it.
template <int bits>
DEVICE uint32 lanes_alike(uint32 value) {
  uint32 alike = ALL_LANES;
#pragma unroll
  for (int bit = 0; bit < bits; ++bit) {
    const int32 own = int32(value << (31 - bit)) >> 31;
    alike &= ~(__ballot_sync(ALL_LANES, own < 0) ^ own);
  }
  return alike;
}

// Moves bit b of lane l to bit l of lane b, as 32 ballots would. The whole warp calls it.
DEVICE uint32 transposed_bits(uint32 bits) {
  uint32 low = 0x0000ffff;
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2, low ^= low << step) {
    const uint32 other = __shfl_xor_sync(ALL_LANES, bits, step);
    bits = threadIdx.x & step ? (bits & ~low) | (other >> step & low)
                              : (bits & low) | (other << step & ~low);
  }
  return bits;
}

// Returns the sums over each `team` consecutive threads, a power of two. The whole block calls it.
template <int threads, typename T, int count>
DEVICE Pack<T, count> team_sum(Pack<T, count> values, int team) {
  __shared__ T of_warp[threads / WARP][count];
  const int warp = threadIdx.x / WARP, warps = team / WARP;
#pragma unroll
  for (int i = 0; i < count; ++i) values[i] = warp_sum(values[i], lesser(team, WARP));
  if (warps <= 1) return values;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if (threadIdx.x % WARP == 0) of_warp[warp][i] = values[i];
  }
  __syncthreads();
  values = filled_pack<count>(T(0));
  for (int other = 0; other < warps; ++other) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] += of_warp[(warp & -warps) + other][i];
  }
  return values;
}
