// target[o,z,y,x,c] = the maximum or the weighted sum of source[o,:,:,:,c] over one slice per axis,
// forward and backward, where windows are too few or too large for tile.cu.
//
// An item is WIDTH channels of one target cell. Its workers are threads that take every n-th
// position of each slice: `lanes` of them in a block, which merge in shared memory, in each of
// `splits` blocks, which window_finish merges. The shapes alone fix both counts, and so the order.
//
// Macros, from plan_any in _cuda/window/general.py, beside WIDTH and those of window.cuh:
//   LONG_SUMS        a worker adds so many terms that it keeps its total in float64
//   UNROLL, THREADS  loads that a thread has in flight, and the threads of a block
#include "window.cuh"
#include "../geometry/window_axis.cuh"

using Wide = Select<LONG_SUMS, double, Sum>;
using Accumulator = Reduced<Wide>;
using Accumulators = Pack<Accumulator, WIDTH>;

struct AnyAxis {
  WindowAxis windows;
  Divisor target_size;
  int64 source_size;
  int64 worker_bits;  // log2 of the workers along this axis
};

struct AnyParams {
  WindowArrays arrays;
  void* partials;  // (items, splits) of Accumulators
  AnyAxis z, y, x;
  Divisor packs;  // inner / WIDTH
  int64 items;
  int32 lane_bits, split_bits;
  int32 run_bits;  // log2 of the items between one lane and the next in a block
};

struct Item {
  OFFSET outer, z, y, x, channel;

  DEVICE Item(const AnyParams& p, OFFSET item) {
    channel = p.packs.divmod(item) * WIDTH;
    x = p.x.target_size.divmod(item);
    y = p.y.target_size.divmod(item);
    z = p.z.target_size.divmod(item);
    outer = item;
  }
};

DEVICE Slice sources_of(const AnyAxis& axis, OFFSET target) {
  return BACKWARD ? axis.windows.windows_of(target) : axis.windows.cells_of(target);
}

// Returns one worker's part of a slice, and takes this axis's bits off `worker`.
DEVICE Slice worker_slice(const Slice& all, const AnyAxis& axis, int& worker) {
  const int bits = int(axis.worker_bits), mine = worker & ((1 << bits) - 1);
  worker >>= bits;
  const OFFSET count = (all.count - mine + (1 << bits) - 1) >> bits;
  if (count <= 0) return {0, 0, 0};
  return {all.first + mine * all.step, count > 1 ? all.step << bits : 0, count};
}

template <typename Accumulator>
DEVICE Pack<Accumulator, WIDTH> reduce_sources(const AnyParams& p, const Item& item, int worker) {
  const Slice all_x = sources_of(p.x, item.x), all_y = sources_of(p.y, item.y),
              all_z = sources_of(p.z, item.z);
  const Slice xs = worker_slice(all_x, p.x, worker), ys = worker_slice(all_y, p.y, worker),
              zs = worker_slice(all_z, p.z, worker);
  const OFFSET inner = OFFSET(p.packs.value) * WIDTH;
  const OFFSET width = OFFSET(p.x.source_size), height = OFFSET(p.y.source_size);
  const OFFSET image = item.outer * OFFSET(p.z.source_size) * height * width * inner + item.channel;
  const int64 own_index =
      (item.z * p.y.target_size.value + item.y) * p.x.target_size.value + item.x;

  Pack<Accumulator, WIDTH> reduced = {};
  if constexpr (FINDS_MAXIMUM) {
    // Every worker starts from the window's first cell, so none is ever empty.
    const OFFSET position = (all_z.first * height + all_y.first) * width + all_x.first;
    const auto values = load_pack<WIDTH>(p.arrays.source + image + position * inner);
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) reduced[c] = Accumulator::of(values[c], position);
  }
  for (OFFSET k = 0; k < zs.count; ++k) {
    for (OFFSET j = 0; j < ys.count; ++j) {
      const OFFSET z = zs.first + k * zs.step, y = ys.first + j * ys.step;
      const OFFSET row = (z * height + y) * width;
      Sum row_taps = 1;
      if (BACKWARD && DIVIDES_BY_TAPS) {
        row_taps = Sum(p.z.windows.counted_taps(z)) * Sum(p.y.windows.counted_taps(y));
      }
      for (OFFSET i = 0; i < xs.count; i += UNROLL) {
        // Past the end the last position is read again, so that no load waits for a branch.
        Pack<Sum, WIDTH> sums = {};
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
          const OFFSET x = xs.first + lesser<OFFSET>(i + u, xs.count - 1) * xs.step;
          const OFFSET offset = image + (row + x) * inner;
          const auto values = load_pack<WIDTH>(p.arrays.source + offset);
          Pack<int64, WIDTH> indices;
          if constexpr (FOLLOWS_INDICES)
            indices = load_pack<WIDTH>(p.arrays.source_indices + offset);
          Sum weight = 1;
          if (BACKWARD && DIVIDES_BY_TAPS) weight /= row_taps * Sum(p.x.windows.counted_taps(x));
#pragma unroll
          for (int c = 0; c < WIDTH; ++c) {
            if constexpr (FINDS_MAXIMUM) {
              reduced[c].absorb(Accumulator::of(values[c], row + x));
            } else {
              const bool counts = (i + u < xs.count) & (!MAXIMUM || indices[c] == own_index);
              sums[c] += counts ? convert<Sum>(values[c]) * weight : 0;
            }
          }
        }
        if constexpr (!FINDS_MAXIMUM) {
#pragma unroll
          for (int c = 0; c < WIDTH; ++c) reduced[c].value += sums[c];
        }
      }
    }
  }
  return reduced;
}

DEVICE void merge(Accumulators& reduced, const Accumulators& others) {
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) reduced[c].merge(others[c]);
}

// Merges an item's lanes into lane 0. Every thread of the block calls it.
DEVICE void merge_lanes(const AnyParams& p, Accumulators& reduced, int item_in_block, int lane) {
  __shared__ Accumulators handed[THREADS / 2];
  const int items_in_block = THREADS >> p.lane_bits;
  for (int half = (1 << p.lane_bits) / 2; half > 0; half /= 2) {
    Accumulators& slot = handed[(lane & (half - 1)) * items_in_block + item_in_block];
    if (lane >= half && lane < 2 * half) slot = reduced;
    __syncthreads();
    if (lane < half) merge(reduced, slot);
    __syncthreads();
  }
}

DEVICE void store_item(const AnyParams& p, OFFSET index, const Accumulators& reduced) {
  const Item item(p, index);
  Wide taps = 1;
  if (!BACKWARD && DIVIDES_BY_TAPS) {
    taps = Wide(p.z.windows.counted_taps(item.z)) * Wide(p.y.windows.counted_taps(item.y)) *
           Wide(p.x.windows.counted_taps(item.x));
  }
  store_results<WIDTH>(p.arrays, index * WIDTH, reduced.at, [&](Wide sum, int) {
    return STATED_DIVISOR ? sum * Wide(p.arrays.stated_share) : sum / taps;
  });
}

// Runs `reduce(item, worker)` for all the work, and merges each item's lanes.
template <typename Reduce>
DEVICE void run_items(const AnyParams& p, int split_bits, Reduce reduce) {
  const int lane = (threadIdx.x >> p.run_bits) & ((1 << p.lane_bits) - 1);
  const int item_in_block = (threadIdx.x >> (p.lane_bits + p.run_bits) << p.run_bits) +
                            (threadIdx.x & ((1 << p.run_bits) - 1));
  const int items_in_block = THREADS >> p.lane_bits;
  for (OFFSET block = blockIdx.x;; block += gridDim.x) {
    const int64 first = int64(block >> split_bits) * items_in_block;
    if (first >= p.items) return;
    const int split = int(block & ((1 << split_bits) - 1));
    const bool is_real = first + item_in_block < p.items;
    const OFFSET index = OFFSET(first) + item_in_block;
    Accumulators reduced = {};
    if (is_real) reduced = reduce(index, (split << p.lane_bits) + lane);
    merge_lanes(p, reduced, item_in_block, lane);
    if (is_real && lane == 0) {
      if (split_bits > 0) {
        static_cast<Accumulators*>(p.partials)[(index << split_bits) + split] = reduced;
      } else {
        store_item(p, index, reduced);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) window_any(const AnyParams p) {
  run_items(p, p.split_bits, [&](OFFSET index, int worker) {
    return reduce_sources<Accumulator>(p, Item(p, index), worker);
  });
}

// Merges the blocks' partial results. It needs no more lanes than there are splits.
extern "C" __global__ void __launch_bounds__(THREADS) window_finish(const AnyParams p) {
  run_items(p, 0, [&](OFFSET index, int lane) {
    const auto* partials = static_cast<const Accumulators*>(p.partials) + (index << p.split_bits);
    Accumulators reduced = partials[lane];
    for (int split = lane + (1 << p.lane_bits); split < 1 << p.split_bits;
         split += 1 << p.lane_bits) {
      merge(reduced, partials[split]);
    }
    return reduced;
  });
}
