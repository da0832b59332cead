// Pools windows that are each one unbroken run of memory: whole planes, or long windows on a
// signal. Both kernels treat the large array as one flat run of aligned vectors, so a plane of 49
// cells moves 16 bytes at a time too.
//
// global_forward (channels first): a few neighbouring lanes own a window. They read the vectors
//   that overlap it, UNROLL at a time, skip the cells outside it, and merge by shuffles.
// global_backward (whole planes): a thread owns UNROLL vectors of the input's gradient.
//
// Macros, from plan_global in _cuda/window/whole.py, beside UNROLL and those of the headers:
//   CHANNELS_LAST, WIDTH, THREADS  the memory order, a vector's elements, and a block's threads
//   WHOLE                          whether each window is a whole plane
#include "window.cuh"
#include "../geometry/window_axis.cuh"

struct GlobalParams {
  WindowArrays arrays;
  WindowAxis windows;
  Divisor cells, outputs;  // of a plane
  Divisor packs;           // inner / WIDTH
  int64 count;             // forward, of windows; backward, of vectors
  int32 lane_bits;
};

template <typename Accumulator>
DEVICE Accumulator from_lane_xor(const Accumulator& reduced, int distance) {
  Pack<uint32, (sizeof(Accumulator) + 3) / 4> words = {};
  memcpy(&words, &reduced, sizeof(Accumulator));
#pragma unroll
  for (int i = 0; i < int(sizeof(words) / 4); ++i) {
    words[i] = __shfl_xor_sync(ALL_LANES, words[i], distance);
  }
  return load_unaligned<Accumulator>(&words);
}

#if !BACKWARD
extern "C" __global__ void __launch_bounds__(THREADS) global_forward(const GlobalParams p) {
  using Accumulator = Reduced<Sum>;
  const int lanes = 1 << p.lane_bits, lane = threadIdx.x & (lanes - 1);
  const int windows_in_block = THREADS >> p.lane_bits;
  for (OFFSET first = OFFSET(blockIdx.x) * windows_in_block; first < OFFSET(p.count);
       first += OFFSET(gridDim.x) * windows_in_block) {
    // Spare lanes repeat the last window, so that whole warps reach the shuffles.
    const OFFSET wanted = first + (threadIdx.x >> p.lane_bits);
    OFFSET plane = lesser<OFFSET>(wanted, OFFSET(p.count) - 1);
    const OFFSET window = WHOLE ? 0 : p.outputs.divmod(plane);
    const Slice taps = WHOLE ? Slice{0, 1, OFFSET(p.cells.value)} : p.windows.cells_of(window);
    const OFFSET offset = plane * OFFSET(p.cells.value) + taps.first;
    const SOURCE* source = p.arrays.source + offset;
    const int cells = int(taps.count), lead = int(offset & (WIDTH - 1));
    const int last_vector = ((lead + cells - 1) & -WIDTH) - lead;

    Accumulator whole = {};
    if (MAXIMUM) whole = Accumulator::of(load(source), taps.first);
    for (int start = lane * WIDTH - lead; start < cells; start += UNROLL * lanes * WIDTH) {
      Accumulator part = MAXIMUM ? whole : Accumulator{};
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const int position = start + u * lanes * WIDTH;
        const auto values = load_pack<WIDTH>(source + lesser(position, last_vector));
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          Accumulator grown = part;
          grown.absorb(Accumulator::of(values[i], taps.first + position + i));
          part = uint32(position + i) < uint32(cells) ? grown : part;
        }
      }
      whole.absorb(part);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      whole.merge(from_lane_xor(whole, distance));
    }
    if (lane == 0 && wanted < OFFSET(p.count)) {
      store_results<1>(p.arrays, wanted, &whole, [&](Sum sum, int) {
        if (STATED_DIVISOR) return sum * Sum(p.arrays.stated_share);
        return sum / Sum(WHOLE ? cells : p.windows.counted_taps(window));
      });
    }
  }
}
#else
// With channels first a vector is no longer than a plane, so it lies in one or two of them.
DEVICE Pack<TARGET, WIDTH> spread(const GlobalParams& p, OFFSET vector, Sum share) {
  Pack<TARGET, WIDTH> result;
  if constexpr (CHANNELS_LAST) {
    const OFFSET pack = p.packs.divmod(vector), position = p.cells.divmod(vector);
    const OFFSET offset = (vector * OFFSET(p.packs.value) + pack) * WIDTH;
    const auto values = load_pack<WIDTH>(p.arrays.source + offset);
    Pack<int64, WIDTH> indices;
    if constexpr (MAXIMUM) indices = load_pack<WIDTH>(p.arrays.source_indices + offset);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const bool counts = !MAXIMUM || indices[i] == position;
      result[i] = convert<TARGET>(counts ? convert<Sum>(values[i]) * share : 0);
    }
  } else {
    OFFSET plane = vector * WIDTH;
    const OFFSET position = p.cells.divmod(plane), left = OFFSET(p.cells.value) - position;
    const OFFSET next = plane + (left < WIDTH);
    const Sum here = convert<Sum>(load(p.arrays.source + plane)) * share;
    const Sum there = convert<Sum>(load(p.arrays.source + next)) * share;
    const int64 index_here = MAXIMUM ? load(p.arrays.source_indices + plane) : 0;
    const int64 index_there = MAXIMUM ? load(p.arrays.source_indices + next) : 0;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const bool counts =
          !MAXIMUM || (i < left ? index_here == position + i : index_there == i - left);
      result[i] = convert<TARGET>(counts ? (i < left ? here : there) : 0);
    }
  }
  return result;
}

extern "C" __global__ void __launch_bounds__(THREADS) global_backward(const GlobalParams p) {
  const Sum share = MAXIMUM          ? 1
                    : STATED_DIVISOR ? Sum(p.arrays.stated_share)
                                     : 1 / Sum(p.cells.value);
  for (int64 first = int64(blockIdx.x) * THREADS * UNROLL + threadIdx.x; first < p.count;
       first += int64(gridDim.x) * THREADS * UNROLL) {
    Pack<TARGET, WIDTH> results[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      results[u] =
          spread(p, lesser<OFFSET>(OFFSET(first) + u * THREADS, OFFSET(p.count) - 1), share);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const OFFSET vector = OFFSET(first) + u * THREADS;
      if (vector < OFFSET(p.count)) store_pack(p.arrays.target + vector * WIDTH, results[u]);
    }
  }
}
#endif
