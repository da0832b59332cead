// grad_map[n,c,y,x] = Σ over samples of their weight on (y, x) · grad[k,c,i,j] of their bin, from
// (K, C, h, w) to (N, C, H, W).
//
// A block owns TILE_HEIGHT x TILE_WIDTH pixels in CHUNK channels (boxes/tiles.cuh). LANES threads
// share a pixel, each with OWNED sums in registers. For QUEUED_BOXES boxes at a time, the block
// finds the batches of samples that can reach the tile. In rounds, every thread recomputes one
// batch and puts it in shared memory with its bin's gradient. Bit masks say which batches touch
// each row and column, and a pixel adds those in both, in order.
//
// Macros, from plan_backward in _cuda/warp.py, beside those above and warp.cuh's:
//   SOURCE, TARGET, OFFSET    the types of `grad`, of `grad_map`, and of an index into them
//   CHANNELS_LAST, WIDTH      their memory order, and the channels in one access to them
//   WHOLE_CHUNKS, LONG_SUMS   CHUNK divides the channels; take a step of Kahan's sum each round
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "../common/collective.cuh"
#include "../boxes/tiles.cuh"
#include "warp.cuh"

struct BackwardParams {
  TileLists lists;
  int64 first_block;
  Warp warp;
  const SOURCE* grad;  // (K, h, w, C) if CHANNELS_LAST, else (K, C, h, w)
  TARGET* grad_map;    // (N, H, W, C) if CHANNELS_LAST, else (N, C, H, W)
  int64 channels;
};

constexpr int CHUNK = LANES * OWNED;
// An access to shared memory moves this many channels. Global memory takes WIDTH, which divides it.
constexpr int RUN = OWNED * sizeof(SOURCE) < 16 ? OWNED : 16 / sizeof(SOURCE);
// The number of runs is odd, so that neighbouring entries start in different banks.
constexpr int PITCH = (CHUNK / RUN | 1) * RUN;
constexpr int LINES = TILE_WIDTH + TILE_HEIGHT;
static_assert(THREADS == TILE_WIDTH * TILE_HEIGHT * LANES && LINES <= WARP);

DEVICE OFFSET first_channel(const Tile& tile) { return OFFSET(tile.slab) * CHUNK; }

// Holds the batches of the queued boxes that can touch the tile, as one sequence.
struct Candidates {
  int64 ends[QUEUED_BOXES];
  int32 boxes[QUEUED_BOXES];
  int32 first_row[QUEUED_BOXES], first_column[QUEUED_BOXES], columns[QUEUED_BOXES];
};

// Holds one round's batches of samples, one from each thread.
struct alignas(16) Round {
  SOURCE gradients[THREADS * PITCH];
  Real positions[THREADS * 2 * BATCH];     // x, y of each sample
  Real shares[THREADS];                    // one over the samples in the bin
  uint32 touching[THREADS / WARP][LINES];  // a bit for each entry: columns, then rows
};

DEVICE int32 batches_in_bin(int32 samples) { return (samples + SIDE - 1) / SIDE; }

DEVICE Span batches_of(Span span, int32 samples) {
  if (span.first > span.last) return {0, -1};
  const auto batch = [=](uint32 sample) {
    return int32(sample / samples * batches_in_bin(samples) + sample % samples / SIDE);
  };
  return {batch(span.first), batch(span.last)};
}

// Finds the boxes' batches that can touch the tile. The first warp calls it. Two lanes share a box:
// one trims its rows and one its columns.
DEVICE void list_candidates(const BackwardParams& p, const Tile& tile, int32 first_box, int found,
                            Candidates& list) {
  const Warp& warp = p.warp;
  const Rectangle pixels = {Real(tile.left), Real(tile.top), Real(tile.left + TILE_WIDTH - 1),
                            Real(tile.top + TILE_HEIGHT - 1)};
  const Rectangle area = pixels.grown(greater(margin_of(warp), Real(1)));
  const bool has_columns = threadIdx.x % 2;
  int64 earlier = 0;
  for (int first = 0; first < found; first += WARP / 2) {
    const int slot = first + threadIdx.x / 2;
    int32 lines = 0;
    if (slot < found) {
      const int32 box = tile.box(p.lists, first_box + slot);
      const Frame frame = load_frame(warp, box);
      const Span near = samples_near(warp, box, frame, area, has_columns);
      const Span batches = batches_of(near, has_columns ? frame.samples_x() : frame.samples_y());
      (has_columns ? list.first_column : list.first_row)[slot] = batches.first;
      lines = frame.image == tile.image ? batches.last - batches.first + 1 : 0;
      if (has_columns) list.boxes[slot] = box;
    }
    const int64 count = int64(lines) * __shfl_xor_sync(ALL_LANES, lines, 1);
    const int64 end = earlier + running_sum<int64>(has_columns ? count : 0);
    if (slot < found && has_columns) list.ends[slot] = end, list.columns[slot] = lines;
    earlier = __shfl_sync(ALL_LANES, end, WARP - 1);
  }
}

struct Entry {
  uint32 lines = 0;      // the columns and rows of the tile that it touches
  OFFSET gradient = -1;  // where its bin's is, in the tile's first channel
};

// Writes this thread's positions and share, if candidate `index` touches the tile.
DEVICE Entry stage_candidate(const BackwardParams& p, const Tile& tile, int found,
                             const Candidates& list, int64 index, Round& round) {
  int slot = 0;
  for (int step = QUEUED_BOXES / 2; step > 0; step /= 2) {
    if (slot + step < found && list.ends[slot + step - 1] <= index) slot += step;
  }
  const uint64 own = index - (slot ? list.ends[slot - 1] : 0), columns = list.columns[slot];
  const uint32 row = list.first_row[slot] + uint32(own / columns);
  const uint32 column = list.first_column[slot] + uint32(own % columns);
  const Frame frame = load_frame(p.warp, list.boxes[slot]);
  const uint32 down = batches_in_bin(frame.samples_y()), across = batches_in_bin(frame.samples_x());
  const int32 i = row / down, j = column / across;
  const auto points = batch_of(p.warp, frame, i, j, row % down * SIDE, column % across * SIDE);

  Entry entry;
  Pack<Real, 2 * BATCH> positions;
#pragma unroll
  for (int s = 0; s < BATCH; ++s) {
    // These are the second of the two columns, and of the two rows, that the sample weighs.
    const uint32 x = int32(points[s].x) + 1 - tile.left, y = int32(points[s].y) + 1 - tile.top;
    if (points[s].exists && x <= TILE_WIDTH && y <= TILE_HEIGHT) {
      entry.lines |= ((3u << x >> 1) & ((1u << TILE_WIDTH) - 1)) | (3u << y >> 1 << TILE_WIDTH);
    }
    positions[2 * s] = points[s].exists ? points[s].x : -2;  // too far for any pixel to weigh it
    positions[2 * s + 1] = points[s].y;
  }
  if (entry.lines == 0) return entry;
  store_pack(round.positions + threadIdx.x * 2 * BATCH, positions);
  if (SAMPLES == 0) {
    round.shares[threadIdx.x] = 1 / (Real(frame.samples_y()) * Real(frame.samples_x()));
  }
  const OFFSET bins = OFFSET(p.warp.bins_y) * p.warp.bins_x, bin = OFFSET(i) * p.warp.bins_x + j;
  const OFFSET channels = OFFSET(p.channels);
  entry.gradient = CHANNELS_LAST ? (list.boxes[slot] * bins + bin) * channels + first_channel(tile)
                                 : (list.boxes[slot] * channels + first_channel(tile)) * bins + bin;
  return entry;
}

// Copies the gradients of a warp's entries. Neighbouring lanes read neighbouring addresses:
// channels if they are last, else bins.
DEVICE void stage_gradients(const BackwardParams& p, const Tile& tile, OFFSET gradient,
                            Round& round) {
  const int channels =
      WHOLE_CHUNKS ? CHUNK : int(lesser<OFFSET>(OFFSET(p.channels) - first_channel(tile), CHUNK));
  if constexpr (CHANNELS_LAST) {
    constexpr int VECTORS = CHUNK / WIDTH;
    const int lane = threadIdx.x % WARP;
#pragma unroll 8
    for (int n = 0; n < VECTORS; ++n) {
      const int owner = (n * WARP + lane) / VECTORS, channel = (n * WARP + lane) % VECTORS * WIDTH;
      const OFFSET offset = __shfl_sync(ALL_LANES, gradient, owner);
      store_pack(
          round.gradients + (threadIdx.x - lane + owner) * PITCH + channel,
          load_or_zero<WIDTH>(p.grad + (offset + channel), (offset >= 0) & (channel < channels)));
    }
  } else if (gradient >= 0) {
    const OFFSET bins = OFFSET(p.warp.bins_y) * p.warp.bins_x;
#pragma unroll
    for (int first = 0; first < CHUNK; first += RUN) {
      Pack<SOURCE, RUN> values;
#pragma unroll
      for (int c = 0; c < RUN; ++c) {
        values[c] = load(p.grad + gradient + lesser(first + c, channels - 1) * bins);
      }
      store_pack(round.gradients + threadIdx.x * PITCH + first, values);
    }
  }
}

// Puts each lane's entry into the round, with its gradients and its bits. The whole warp calls it.
DEVICE void publish(const BackwardParams& p, const Tile& tile, const Entry& entry, Round& round) {
  const int lane = threadIdx.x % WARP;
  uint32 own_line = 0;
  if (__any_sync(ALL_LANES, entry.lines != 0)) {
    stage_gradients(p, tile, entry.gradient, round);
    own_line = transposed_bits(entry.lines);
  }
  if (lane < LINES) round.touching[threadIdx.x / WARP][lane] = own_line;
}

DEVICE float tent(float distance) { return __saturatef(1 - fabsf(distance)); }
DEVICE double tent(double distance) { return greater(1 - fabs(distance), 0.0); }

// Adds the round's entries that touch pixel (x, y) of the tile.
DEVICE void gather(const Round& round, const Tile& tile, int x, int y, Pack<Real, OWNED>& sums) {
  const Real map_x = Real(tile.left + x), map_y = Real(tile.top + y);
  const SOURCE* own_channels = round.gradients + threadIdx.x % LANES * RUN;
  Pack<uint32, THREADS / WARP> touching;
#pragma unroll
  for (int warp = 0; warp < THREADS / WARP; ++warp) {
    touching[warp] = round.touching[warp][x] & round.touching[warp][TILE_WIDTH + y];
  }
  for_each_bit(touching, [&](int entry) {
    const auto at = read_pack<2 * BATCH>(round.positions + entry * 2 * BATCH);
    Real weight = 0;
#pragma unroll
    for (int s = 0; s < BATCH; ++s) weight += tent(at[2 * s] - map_x) * tent(at[2 * s + 1] - map_y);
    weight *= SAMPLES ? Real(1) / BATCH : round.shares[entry];
#pragma unroll
    for (int first = 0; first < OWNED; first += RUN) {
      const auto values = read_pack<RUN>(own_channels + entry * PITCH + first * LANES);
#pragma unroll
      for (int c = 0; c < RUN; ++c) {
        if (weight > 0) sums[first + c] += weight * convert<Real>(values[c]);
      }
    }
  });
}

DEVICE void store_pixel(const BackwardParams& p, const Tile& tile, int x, int y,
                        const Pack<Real, OWNED>& totals) {
  if (tile.left + x >= p.warp.width || tile.top + y >= p.warp.height) return;
  const OFFSET channels = OFFSET(p.channels), plane = OFFSET(p.warp.height) * p.warp.width;
  const OFFSET pixel = OFFSET(tile.top + y) * p.warp.width + tile.left + x;
  TARGET* target =
      p.grad_map + (tile.image * channels * plane + pixel * (CHANNELS_LAST ? channels : 1));
#pragma unroll
  for (int first = 0; first < OWNED; first += WIDTH) {
    const OFFSET channel =
        first_channel(tile) + (first / RUN * LANES + threadIdx.x % LANES) * RUN + first % RUN;
    Pack<TARGET, WIDTH> values;
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) values[c] = convert<TARGET>(totals[first + c]);
    if (WHOLE_CHUNKS || channel < channels)
      store_pack(target + channel * (CHANNELS_LAST ? 1 : plane), values);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    warp_backward(const BackwardParams p) {
  __shared__ Tile tile;
  __shared__ Candidates list;
  __shared__ __align__(16) Round round;
  const int x = threadIdx.x / LANES % TILE_WIDTH, y = threadIdx.x / LANES / TILE_WIDTH;

  if (threadIdx.x == 0) tile = Tile::of(p.lists, p.first_block);
  __syncthreads();
  if (!tile.exists()) return;
  Pack<Real, OWNED> sums = {}, totals = {};
  for (int32 first_box = 0; first_box < tile.box_count; first_box += QUEUED_BOXES) {
    const int found = lesser(tile.box_count - first_box, QUEUED_BOXES);
    if (first_box > 0) __syncthreads();
    if (threadIdx.x < WARP) list_candidates(p, tile, first_box, found, list);
    __syncthreads();
    const int64 candidates = list.ends[found - 1], start = tile.portion * THREADS;
    for (int64 first = start; first < candidates; first += tile.portions * THREADS) {
      Entry entry;
      if (first > start) __syncthreads();
      if (const int64 own = first + threadIdx.x; own < candidates) {
        entry = stage_candidate(p, tile, found, list, own, round);
      }
      publish(p, tile, entry, round);
      __syncthreads();
      gather(round, tile, x, y, sums);
      if constexpr (LONG_SUMS) {
#pragma unroll
        for (int c = 0; c < OWNED; ++c) kahan_add(totals[c], sums[c]);
      }
    }
  }
  if (LONG_SUMS) sums = totals;
  if (merge_shares<THREADS>(p.lists, tile, sums)) store_pixel(p, tile, x, y, sums);
}
