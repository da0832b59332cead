// Computes the same sum as gather.cu, in either memory order, for when few planes share offsets.
//
// A block owns one tile of a few neighbouring planes in shared memory, a warp for each plane, and
// writes it once. Each lane takes a bin, and all lanes add one square of pixels in step. Two lanes
// can then meet only if their squares have the same corner, and the later one waits a round. So the
// order of the sums depends on the inputs alone.
//
// Macros, from plan_scatter in _cuda/planes.py, beside those of planes.cuh:
//   GRAD, RESULT              the types of `grad` and `grad_x`
//   COMPENSATED               use Kahan's sum, at twice the shared memory
//   TILE_BITS                 bits that number the pixels of the largest tile
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "planes.cuh"
#include "../boxes/tiles.cuh"

constexpr int WARPS = THREADS / WARP;

struct ScatterParams {
  TileLists lists;  // none of whose tiles is shared
  int64 first_block;
  Planes planes;
  RESULT* grad_x;    // (N, C, H, W)
  const GRAD* grad;  // (K, C_out, PH, PW)
  int32 tile_height, tile_width;
  int32 pitch;  // from one warp's tile to the next: whole vectors, with one to spare
};

// Holds one warp's sums over the tile.
struct Sums {
  Range rows, columns;
  Real* totals;
  Real* pending;

  DEVICE int size() const { return rows.size() * columns.size(); }

  DEVICE void add(int at, Real value) const {
    if constexpr (COMPENSATED) {
      kahan_add(totals[at], pending[at] += value);
    } else {
      totals[at] += value;
    }
  }
};

// Returns whether this lane is the first of those that want `corner`. The whole warp calls it.
DEVICE bool is_first_at(int corner, bool wants) {
  uint32 rivals = __ballot_sync(ALL_LANES, wants) & lanes_before();
#pragma unroll
  for (int bit = 0; bit < TILE_BITS; ++bit) {
    const bool is_set = corner >> bit & 1;
    const uint32 set = __ballot_sync(ALL_LANES, is_set);
    rivals &= is_set ? set : ~set;
  }
  return wants && !rivals;
}

// Adds every lane's square and returns whether this lane's is done. No zero weight is applied, so
// that a NaN stays where it has weight.
DEVICE bool add_segments(const Sums& sums, const Segment& rows, const Segment& columns, Real grad) {
  const bool wants = rows.count > 0 && columns.count > 0;
  const int width = sums.columns.size();
  const int corner =
      wants ? (rows.first - sums.rows.first) * width + columns.first - sums.columns.first : 0;
  const bool has_turn = is_first_at(corner, wants);
#pragma unroll
  for (int u = 0; u < SEGMENT; ++u) {
    const bool has_row = has_turn && u < rows.count && rows.weights[u].value != 0;
    if (!__any_sync(ALL_LANES, has_row)) continue;
    const Real of_row = grad * rows.weights[u].value;
#pragma unroll
    for (int v = 0; v < SEGMENT; ++v) {
      const Real weight = columns.weights[v].value;
      if (has_row && v < columns.count && weight != 0)
        sums.add(corner + u * width + v, of_row * weight);
      __syncwarp();
    }
  }
  return has_turn || !wants;
}

// Adds the bins of the block's boxes. A lane takes another bin as soon as it has finished one.
DEVICE void add_boxes(const ScatterParams& p, const Sums& sums, const Readers& readers,
                      const Tile& tile) {
  const Planes& planes = p.planes;
  const int64 bins = int64(tile.box_count) * readers.bins.size();
  decltype(planes.axes({}, {}, 0, 0)) axes{};
  Real grad = 0;
  int32 row_step = 0, column_step = 0;
  bool is_busy = false;
  int64 taken = 0;
  for (uint32 idle = ALL_LANES; idle != ALL_LANES || taken < bins;
       idle = __ballot_sync(ALL_LANES, !is_busy)) {
    const int64 index = taken + __popc(idle & lanes_before());
    taken += __popc(idle);
    if (!is_busy && index < bins) {
      int32 i, j;
      const int32 k = tile.box(p.lists, readers.bins.locate(index, i, j));
      grad = convert<Real>(load(p.grad + planes.output_at(k, readers.channel, i, j)));
      const auto moves = planes.offsets_of(k, readers.channel, i, j);
      const auto [box, map_index] = planes.boxes.upright(k);
      axes = planes.axes(box, moves, i, j);
      axes.down.restrict_to(sums.rows);
      axes.across.restrict_to(sums.columns);
      row_step = axes.down.steps().first, column_step = axes.across.steps().first;
      is_busy = !axes.is_empty() && map_index.image == tile.image;
    }

    Segment rows{}, columns{};
    int32 next_row = row_step, next_column = column_step;
    if (is_busy) rows = axes.down.segment(next_row), columns = axes.across.segment(next_column);
    if (add_segments(sums, rows, columns, grad) && is_busy) {
      const bool ends_row = next_column >= axes.across.steps().end;
      column_step = ends_row ? axes.across.steps().first : next_column;
      if (ends_row) row_step = next_row;
      is_busy = row_step < axes.down.steps().end;
    }
  }
}

// Writes one plane of the tile. A warp's worth of threads share it, of which this is `thread`.
DEVICE void write_pixels(RESULT* corner, const Real* values, const Sums& sums, const Planes& planes,
                         int thread) {
  const int columns = sums.columns.size(), down = WARP / columns, across = WARP % columns;
  int y = thread / columns, x = thread % columns;
#pragma unroll 4
  for (int at = thread; at < sums.size(); at += WARP) {
    corner[(OFFSET(y) * planes.width + x) * planes.pixel_stride()] = convert<RESULT>(values[at]);
    y += down, x += across;
    if (x >= columns) x -= columns, ++y;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    planes_scatter(const ScatterParams p) {
  extern __shared__ __align__(16) uint8 shared_bytes[];
  const Planes& planes = p.planes;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  constexpr int ARRAYS = COMPENSATED ? 2 : 1;
  const auto sums_of = [&](int owner) {
    return reinterpret_cast<Real*>(shared_bytes) + owner * ARRAYS * p.pitch;
  };

  const Tile tile = Tile::of(p.lists, p.first_block);
  const int32 first_channel = tile.slab * WARPS, x = tile.left, y = tile.top;
  const int count = lesser(planes.channels - first_channel, WARPS);
  const auto corner_of = [&](int owner) {
    return p.grad_x + (planes.plane_at(tile.image, first_channel + lesser(owner, count - 1)) +
                       (OFFSET(y) * planes.width + x) * planes.pixel_stride());
  };
  const int phase = CHANNELS_LAST ? 0 : phase_of(corner_of(warp));
  const Sums sums{{y, lesser(y + p.tile_height, planes.height)},
                  {x, lesser(x + p.tile_width, planes.width)},
                  sums_of(warp) + phase,
                  sums_of(warp) + p.pitch};

  for (int at = lane * PER_VECTOR<Real>; at < ARRAYS * p.pitch; at += WARP * PER_VECTOR<Real>) {
    store_pack(sums_of(warp) + at, Pack<Real, PER_VECTOR<Real>>{});
  }
  __syncwarp();
  const Readers readers = planes.readers_of(first_channel + lesser(warp, count - 1));
  if (warp < count) add_boxes(p, sums, readers, tile);

  if constexpr (CHANNELS_LAST) {
    __syncthreads();
    const int owner = threadIdx.x % WARPS;
    if (owner < count) {
      write_pixels(corner_of(owner), sums_of(owner), sums, planes, threadIdx.x / WARPS);
    }
  } else if (warp < count && sums.columns.size() == planes.width) {
    copy_run<RESULT, WARP>(corner_of(warp), sums.totals, sums.size(), phase, lane);
  } else if (warp < count) {
    write_pixels(corner_of(warp), sums.totals, sums, planes, lane);
  }
}
