// Computes the same as general.cu, for small windows whose sizes are known when compiling.
//
// A thread owns a patch of neighbouring targets, WIDTH channels deep, in registers. It reads each
// source row under the patch once, reduces it along x, and merges the result into every target row
// that the source row serves. Every loop is unrolled, so the compiler works out `covers`.
//
// Macros, from plan_patch in _cuda/window/patch.py, beside WIDTH and those of window.cuh:
//   SPATIAL_AXES, CHANNELS_LAST           the spatial axes, and the memory order
//   KERNEL_X, STRIDE_X, BEFORE_X  a window's size, stride and leading padding; also _Y and _Z
//   WINDOWS_X, _Y, _Z, WHOLE_X    the windows that a patch spans; none overhangs along x
//   SOURCE_VECTOR, TARGET_VECTOR  a patch's own part of a channels-first row moves as one vector
//   THREADS, RESIDENT_BLOCKS      in a block, and per multiprocessor
#include "window.cuh"

struct PatchAxis {
  Divisor patches;
  int64 source_size, target_size;
  int64 counted_begin, counted_end;  // a mean divides by its taps in this range
};

struct PatchParams {
  WindowArrays arrays;
  PatchAxis z, y, x;
  Divisor packs;  // inner / WIDTH
  int64 count;    // of threads' work
};

// Describes one axis of one thread's patch, which spans `windows` windows and `windows * stride`
// input cells. If `whole`, no patch overhangs the arrays, so only the halo needs bounds checks.
template <bool exists, int kernel, int stride, int before, int windows, bool whole>
struct Stencil {
  static constexpr int CELLS = windows * stride;
  static constexpr int TARGETS = BACKWARD ? CELLS : windows;
  // A patch reads SOURCES in a row: LEAD of halo, then RUN of its own, and then halo again.
  static constexpr int RUN = BACKWARD ? windows : CELLS;
  static constexpr int LEAD = BACKWARD ? (kernel - 1 - before) / stride : before;
  static constexpr int SOURCES =
      BACKWARD ? LEAD + (CELLS - 1 + before) / stride + 1 : CELLS - stride + kernel;

  // Returns which tap of a window links the two. A target is opened by the first source that covers
  // it.
  DEVICE static int tap(int source, int target) {
    return BACKWARD ? target + before - (source - LEAD) * stride : source - target * stride;
  }
  DEVICE static bool covers(int source, int target) {
    return tap(source, target) >= 0 && tap(source, target) < kernel;
  }
  DEVICE static bool opens(int source, int target) {
    return covers(source, target) && (source == 0 || !covers(source - 1, target));
  }

  OFFSET first_window, first_source, first_target;  // of the patch's own
  OFFSET source_size, target_size, counted_begin, counted_end;

  DEVICE Stencil(const PatchAxis& axis, OFFSET& item) {
    const OFFSET patch = exists ? axis.patches.divmod(item) : 0;
    first_window = patch * windows;
    first_source = patch * RUN;
    first_target = patch * TARGETS;
    source_size = exists ? OFFSET(axis.source_size) : 1;
    target_size = exists ? OFFSET(axis.target_size) : 1;
    counted_begin = OFFSET(axis.counted_begin);
    counted_end = OFFSET(axis.counted_end);
  }

  DEVICE bool is_inside(int s) const {
    const OFFSET at = first_source + s - LEAD;
    return (s >= LEAD || at >= 0) & ((whole && s < LEAD + RUN) || at < source_size);
  }
  // Returns where source `s` is, from `first_source`. Off the map a maximum reads the nearest cell
  // again. That cell is in the same window, and repeats change neither a maximum nor which cell is
  // first.
  DEVICE OFFSET source(int s) const {
    if (!FINDS_MAXIMUM || is_inside(s)) return s - LEAD;
    return s < LEAD && (whole || first_source == 0) ? 0 : source_size - 1 - first_source;
  }
  DEVICE bool has_source(int s) const { return FINDS_MAXIMUM || is_inside(s); }
  DEVICE bool has_target(int t) const { return whole || t == 0 || first_target + t < target_size; }

  // Returns one over the counted taps of window `first_window + w`.
  DEVICE Sum inverse_taps(int w) const {
    static_assert(kernel <= 3);
    const int tap = w * stride - before;
    if (kernel == 1 || (whole && tap >= 0 && tap + kernel <= CELLS)) return Sum(1) / kernel;
    const OFFSET start = first_window * stride + tap;
    const OFFSET taps = lesser<OFFSET>(start + kernel, counted_end) - greater(start, counted_begin);
    return kernel == 3 && taps == 3 ? Sum(1) / 3 : taps == 2 ? Sum(0.5) : Sum(1);
  }
};

using Z = Stencil<(SPATIAL_AXES > 2), KERNEL_Z, STRIDE_Z, BEFORE_Z, WINDOWS_Z, (SPATIAL_AXES < 3)>;
using Y = Stencil<(SPATIAL_AXES > 1), KERNEL_Y, STRIDE_Y, BEFORE_Y, WINDOWS_Y, (SPATIAL_AXES < 2)>;
using X = Stencil<true, KERNEL_X, STRIDE_X, BEFORE_X, WINDOWS_X, WHOLE_X>;

// Rows are flat: element [x * WIDTH + channel].
template <typename T>
using SourceRow = Pack<T, X::SOURCES * WIDTH>;
template <typename Accumulator>
using TargetRow = Pack<Accumulator, X::TARGETS * WIDTH>;

template <typename T>
DEVICE SourceRow<T> load_row(const T* row, bool is_there, const X& x, OFFSET inner) {
  SourceRow<T> values;
  Pack<T, SOURCE_VECTOR ? X::RUN : 1> run;
  if constexpr (SOURCE_VECTOR) {
    run = load_or_zero<SOURCE_VECTOR ? X::RUN : 1>(row, is_there);
  }
#pragma unroll
  for (int s = 0; s < X::SOURCES; ++s) {
    if (SOURCE_VECTOR && s >= X::LEAD && s < X::LEAD + X::RUN) {
      values[s] = run[s - X::LEAD];
    } else {
      const auto pack = load_or_zero<WIDTH>(row + x.source(s) * inner, is_there & x.has_source(s));
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) values[s * WIDTH + c] = pack[c];
    }
  }
  return values;
}

template <typename Accumulator>
struct Patch {
  TargetRow<Accumulator> rows[Z::TARGETS][Y::TARGETS];

  // Takes in source row (sz, sy), whose first own cell has the flat index `position`.
  DEVICE void reduce(const SourceRow<SOURCE>& values, int sz, int sy, OFFSET position, const Z& z,
                     const Y& y, const X& x) {
    TargetRow<Accumulator> row;
#pragma unroll
    for (int i = 0; i < X::SOURCES * WIDTH; ++i) {
      const int s = i / WIDTH, c = i % WIDTH;
      Accumulator term = Accumulator::of(values[i], position + x.source(s));
      if constexpr (BACKWARD && DIVIDES_BY_TAPS) {
        term.value *= z.inverse_taps(sz - Z::LEAD) * y.inverse_taps(sy - Y::LEAD) *
                      x.inverse_taps(s - X::LEAD);
      }
#pragma unroll
      for (int t = 0; t < X::TARGETS; ++t) {
        if (X::opens(s, t)) {
          row[t * WIDTH + c] = term;
        } else if (X::covers(s, t)) {
          row[t * WIDTH + c].absorb(term);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < Z::TARGETS * Y::TARGETS; ++r) {
      const int tz = r / Y::TARGETS, ty = r % Y::TARGETS;
      if (Z::opens(sz, tz) && Y::opens(sy, ty)) {
        rows[tz][ty] = row;
      } else if (Z::covers(sz, tz) && Y::covers(sy, ty)) {
#pragma unroll
        for (int i = 0; i < X::TARGETS * WIDTH; ++i) rows[tz][ty][i].absorb(row[i]);
      }
    }
  }

  // Gives each gradient of source row (sz, sy) to the cell that its index names. Indices are only
  // ever compared, so a wrong one loses its gradient and can do no other harm.
  DEVICE void route(const SourceRow<SOURCE>& values, const SourceRow<int64>& indices, int sz,
                    int sy, const Z& z, const Y& y, const X& x) {
    const OFFSET corner =
        (z.first_target * y.target_size + y.first_target) * x.target_size + x.first_target;
#pragma unroll
    for (int i = 0; i < X::SOURCES * WIDTH; ++i) {
      const int s = i / WIDTH, c = i % WIDTH;
      using Unsigned = Select<sizeof(OFFSET) == 4, uint32, uint64>;
      const bool fits = uint64(indices[i]) == Unsigned(indices[i]);
      const Unsigned index = Unsigned(indices[i]) - Unsigned(corner);
      const Sum value = fits ? convert<Sum>(values[i]) : 0;
#pragma unroll
      for (int cell = 0; cell < Z::TARGETS * Y::TARGETS * X::TARGETS; ++cell) {
        const int t = cell % X::TARGETS, r = cell / X::TARGETS;
        const int tz = r / Y::TARGETS, ty = r % Y::TARGETS;
        if (Z::covers(sz, tz) && Y::covers(sy, ty) && X::covers(s, t) &&
            index == Unsigned((tz * y.target_size + ty) * x.target_size + t)) {
          rows[tz][ty][t * WIDTH + c].value += value;
        }
      }
    }
  }
};

template <typename Accumulator>
DEVICE void pool_patch(const PatchParams& p, OFFSET item) {
  const OFFSET inner = CHANNELS_LAST ? OFFSET(p.packs.value) * WIDTH : 1;
  const OFFSET channel = CHANNELS_LAST ? p.packs.divmod(item) * WIDTH : 0;
  const X x(p.x, item);
  const Y y(p.y, item);
  const Z z(p.z, item);
  const OFFSET outer = item;

  Patch<Accumulator> patch = {};
  const OFFSET first_position =
      (z.first_source * y.source_size + y.first_source) * x.source_size + x.first_source;
  const OFFSET first_source =
      (outer * z.source_size * y.source_size * x.source_size + first_position) * inner + channel;
  const SOURCE* sources = p.arrays.source + first_source;
#pragma unroll
  for (int r = 0; r < Z::SOURCES * Y::SOURCES; ++r) {
    const int sz = r / Y::SOURCES, sy = r % Y::SOURCES;
    const bool is_there = z.has_source(sz) & y.has_source(sy);
    const OFFSET row = (z.source(sz) * y.source_size + y.source(sy)) * x.source_size;
    const auto values = load_row(sources + row * inner, is_there, x, inner);
    if constexpr (FOLLOWS_INDICES) {
      const int64* first_index = p.arrays.source_indices + first_source;
      const auto indices = load_row(first_index + row * inner, is_there, x, inner);
      patch.route(values, indices, sz, sy, z, y, x);
    } else {
      patch.reduce(values, sz, sy, first_position + row, z, y, x);
    }
  }

  constexpr int STEP = TARGET_VECTOR ? X::TARGETS : 1;
  const OFFSET first_row =
      (outer * z.target_size + z.first_target) * y.target_size + y.first_target;
  const OFFSET corner = (first_row * x.target_size + x.first_target) * inner + channel;
#pragma unroll
  for (int cell = 0; cell < Z::TARGETS * Y::TARGETS * X::TARGETS; cell += STEP) {
    const int t = cell % X::TARGETS, r = cell / X::TARGETS;
    const int tz = r / Y::TARGETS, ty = r % Y::TARGETS;
    const auto finish = [&](Sum sum, int i) {
      if (STATED_DIVISOR) return sum * Sum(p.arrays.stated_share);
      if (BACKWARD) return sum;
      return sum * x.inverse_taps(t + i / WIDTH) * y.inverse_taps(ty) * z.inverse_taps(tz);
    };
    if (z.has_target(tz) & y.has_target(ty) & x.has_target(t)) {
      const OFFSET offset = corner + ((tz * y.target_size + ty) * x.target_size + t) * inner;
      store_results<STEP * WIDTH>(p.arrays, offset, &patch.rows[tz][ty][t * WIDTH], finish);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    window_patch(const PatchParams p) {
  for (OFFSET item = OFFSET(blockIdx.x) * THREADS + threadIdx.x; item < OFFSET(p.count);
       item += OFFSET(gridDim.x) * THREADS) {
    pool_patch<Reduced<Sum>>(p, item);
  }
}
