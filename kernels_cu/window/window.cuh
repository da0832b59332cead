// Holds what the window kernels share. They see an array as (outer, z, y, x, inner): `inner` is C
// when channels are last, and 1 when they are first and so part of `outer`.
//
// Macros, from WindowProblem.plan in _cuda/window/job.py:
//   BACKWARD                the source is the output's gradient and the target the input's. Else
//                           they are the input and the output: the same windows, read the other way
//   SOURCE, TARGET, OFFSET  their types, and that of an index into them
//   MAXIMUM, INDICES        a maximum and not a mean; forward also writes its argmax
//   STATED_DIVISOR          a mean divides by the caller's number, not by its window's taps
#pragma once

#include "../common/maximum.cuh"

using Sum = SumOf<TARGET>;

constexpr bool FINDS_MAXIMUM = MAXIMUM && !BACKWARD;
constexpr bool FOLLOWS_INDICES = MAXIMUM && BACKWARD;
constexpr bool DIVIDES_BY_TAPS = !MAXIMUM && !STATED_DIVISOR;

struct WindowArrays {
  const SOURCE* source;
  TARGET* target;
  const int64* source_indices;  // shaped as the source: the backward of a maximum reads them
  int64* target_indices;        // shaped as the target: written if INDICES
  double stated_share;          // 1 / the divisor, if STATED_DIVISOR
};

template <typename T>
struct Total {
  T value;

  DEVICE static Total of(SOURCE value, int64) { return {convert<T>(value)}; }
  DEVICE void absorb(const Total& other) { value += other.value; }
  DEVICE void merge(const Total& other) { value += other.value; }
};

// This is what some cells of a window reduce to. A sum of them is kept in T.
template <typename T>
using Reduced =
    Select<!FINDS_MAXIMUM, Total<T>, Select<INDICES, Maximum<SOURCE, OFFSET>, Largest<SOURCE>>>;

// Writes `count` consecutive results. `finish` turns a sum into its result.
template <int count, typename Accumulator, typename Finish>
DEVICE void store_results(const WindowArrays& arrays, OFFSET offset, const Accumulator* reduced,
                          Finish finish) {
  Pack<TARGET, count> values;
  Pack<int64, count> indices;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if constexpr (FINDS_MAXIMUM) {
      values[i] = reduced[i].result();
      if constexpr (INDICES) indices[i] = reduced[i].argmax;
    } else {
      values[i] = convert<TARGET>(finish(reduced[i].value, i));
    }
  }
  store_pack(arrays.target + offset, values);
  if constexpr (INDICES) store_pack(arrays.target_indices + offset, indices);
}
