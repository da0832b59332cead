// Defines the sorted list from which the gradient of the value is summed. It reads no macros.
#pragma once

#include "../common/common.cuh"

// Holds a point's bucket, and its number among the Q * T points of its head.
struct __align__(8) Entry {
  int32 bucket, number;
};

constexpr int DIGITS = 256;

// Returns how many of a block's entries have the digit `threadIdx.x`. The nth of a thread has
// `digit_of(n)`, or -1 if there is none. The whole block of DIGITS threads calls it.
template <int owned, typename DigitOf>
DEVICE int32 count_digits(DigitOf digit_of) {
  __shared__ int32 counts[DIGITS];
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int n = 0; n < owned; ++n) {
    // Neighbours often agree, and would queue at one counter.
    const int digit = digit_of(n), common = __shfl_sync(ALL_LANES, digit, 0);
    const uint32 agreeing = __ballot_sync(ALL_LANES, digit == common);
    const bool is_first = threadIdx.x % WARP == 0;
    if (digit >= 0 && (is_first || digit != common)) {
      atomicAdd(counts + digit, is_first ? __popc(agreeing) : 1);
    }
  }
  __syncthreads();
  return counts[threadIdx.x];
}
