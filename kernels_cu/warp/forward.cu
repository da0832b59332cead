// out[k,c,i,j] = the mean of map[n,c], read bilinearly, over the samples of bin (i, j): from
// (N, C, H, W) to (K, C, h, w).
//
// A block owns BINS consecutive bins, counted across boxes, in CHUNK channels. LANES threads share
// a bin, and each owns PACKS vectors of WIDTH channels. A thread works out a batch of samples once
// and then reads all its taps for one vector together, while their cache lines are at hand.
//
// Macros, from plan_forward in _cuda/warp.py, beside LANES, PACKS, WIDTH and warp.cuh's:
//   SOURCE, TARGET, OFFSET    the types of the map, of `out`, and of an index into them
//   MAP_CHANNELS_LAST, OUT_CHANNELS_LAST  their memory orders
//   RUN                       bins in a row that a thread owns, given few channels and one sample
//   STAGED                    results go through shared memory, so that the writes coalesce
//   BYTE_PIXELS               uint8 pixels of up to four channels are read as aligned 8-byte words
//   WHOLE_CHUNKS              CHUNK divides the channels
//   CLIPPED_SAMPLES           a bin with more along an axis first drops those far off the map
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "../common/collective.cuh"
#include "warp.cuh"

struct ForwardParams {
  Warp warp;
  const SOURCE* map;  // (N, H, W, C) if MAP_CHANNELS_LAST, else (N, C, H, W)
  TARGET* out;        // (K, h, w, C) if OUT_CHANNELS_LAST, else (K, C, h, w)
  uint8* mask;        // (K, h, w), for a quad
  Divisor bins_x, bins_y;
  Divisor blocks_per_chunk;
  int64 channels;
  int64 bins;  // of all the boxes
  int64 blocks;
};

constexpr int BINS = THREADS / LANES * RUN;
constexpr int OWNED = PACKS * WIDTH;
constexpr int CHUNK = LANES * OWNED;
constexpr int POINTS = RUN * BATCH;  // that a thread reads together
static_assert(RUN == 1 || (SAMPLES == 1 && LANES * WIDTH == 1));

using Means = Pack<Real, RUN * OWNED>;  // bin by bin

struct Bin {
  int32 box, i, j;

  DEVICE Bin(const ForwardParams& p, OFFSET index) {
    j = int32(p.bins_x.divmod(index));
    i = int32(p.bins_y.divmod(index));
    box = int32(index);
  }
};

// Holds the square of four pixels around a sample. It stays on any map that is two pixels wide and
// high.
struct Taps {
  OFFSET corner;
  Real weights[4];

  Taps() = default;
  DEVICE Taps(const Warp& warp, const Point& at, OFFSET pixel_stride) {
    const int32 left = lesser(int32(at.x), greater(warp.width - 2, 0));
    const int32 top = lesser(int32(at.y), greater(warp.height - 2, 0));
    corner = (OFFSET(top) * warp.width + left) * pixel_stride;
    const bool counts = BATCH == 1 || at.exists;
    const Real right = at.x - Real(left), lower = counts ? at.y - Real(top) : 0;
    const Real upper = counts ? 1 - lower : 0;
    weights[0] = upper * (1 - right), weights[1] = upper * right;
    weights[2] = lower * (1 - right), weights[3] = lower * right;
  }
};

// Adds a row of a sample's taps in every channel. Its two pixels lie in at most two aligned words.
DEVICE void add_byte_pixels(const void* map, OFFSET offset, const Real* weights, Real* sums) {
  const uint64* words = static_cast<const uint64*>(map) + (offset >> 3);
  const int skipped = int(offset & 7);
  const uint64 low = load(words), high = load_or_zero<1>(words + 1, skipped + 2 * OWNED > 8)[0];
  const uint64 bytes = low >> 8 * skipped | high << 1 << (63 - 8 * skipped);
#pragma unroll
  for (int i = 0; i < lesser(2 * OWNED, 8); ++i) {
    // As the last byte of 2^23 it converts faster than a conversion instruction does.
    const uint32 biased = __byte_perm(uint32(bytes >> i / 4 * 32), 0x4b000000u, 0x7440 + i % 4);
    sums[i % OWNED] += weights[i / OWNED] * (bit_cast<float>(biased) - 0x1p23f);
  }
}

// Adds one batch of samples to each bin's `sums`.
DEVICE void add_batches(const ForwardParams& p, const Pack<Point, POINTS>& points, int32 image,
                        OFFSET first_channel, Means& sums) {
  const OFFSET channels = BYTE_PIXELS ? OWNED : OFFSET(p.channels);
  const OFFSET plane = OFFSET(p.warp.height) * p.warp.width;
  const OFFSET pixel_stride = MAP_CHANNELS_LAST ? channels : 1;
  const OFFSET channel_stride = MAP_CHANNELS_LAST ? 1 : plane;
  Taps taps[POINTS];
  OFFSET kept_corner = 0;
  bool keeps_any = false;
#pragma unroll
  for (int s = 0; s < POINTS; ++s) {
    taps[s] = Taps(p.warp, points[s], pixel_stride);
    kept_corner = points[s].exists ? taps[s].corner : kept_corner;
    keeps_any |= points[s].exists;
  }
  if (!keeps_any || channels == 0) return;
  // A dropped sample rereads a kept one with no weight: that needs no branch, and meets no far NaN.
  // A bin's only sample needs neither, since its result is replaced.
#pragma unroll
  for (int s = 0; s < POINTS; ++s) {
    if (BATCH > 1 && !points[s].exists) taps[s].corner = kept_corner;
  }
  const OFFSET next_column = p.warp.width > 1 ? pixel_stride : 0;
  const OFFSET next_row = p.warp.height > 1 ? pixel_stride * p.warp.width : 0;
  const OFFSET origin = image * channels * plane;

  if constexpr (BYTE_PIXELS) {
#pragma unroll
    for (int row = 0; row < 2 * POINTS; ++row) {
      const Taps& own = taps[row / 2];
      add_byte_pixels(p.map, origin + own.corner + row % 2 * next_row, own.weights + row % 2 * 2,
                      sums.at + row / 2 / BATCH * OWNED);
    }
  } else {
#pragma unroll
    for (int n = 0; n < PACKS * 4 * POINTS; ++n) {
      const int pack = n / (4 * POINTS), s = n / 4 % POINTS, tap = n % 4;
      const SOURCE* pixel = p.map + (origin + first_channel * channel_stride + taps[s].corner +
                                     tap / 2 * next_row + tap % 2 * next_column);
      // Past the last channel, a thread rereads it.
      OFFSET ahead = pack * LANES * WIDTH;
      if (!WHOLE_CHUNKS) ahead = lesser(ahead, channels - WIDTH - first_channel);
      const auto values = load_pack<WIDTH>(pixel + ahead * channel_stride);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        sums[s / BATCH * OWNED + pack * WIDTH + c] +=
            taps[s].weights[tap] * convert<Real>(values[c]);
      }
    }
  }
}

// Calls `visit(ty, tx)` for each batch of a bin that can be on the map.
template <typename Visit>
DEVICE void for_each_batch(const Warp& warp, const Frame& frame, const Bin& bin, Visit visit) {
#if SAMPLES
  visit(0, 0);
#else
  const Rectangle map = {-1, -1, Real(warp.width), Real(warp.height)};
  Span rows = {0, frame.samples_y() - 1}, columns = {0, frame.samples_x() - 1};
  if (columns.last < 0 || frame.image < 0) return;
  if (rows.last >= CLIPPED_SAMPLES) {
    const Span near = samples_near(warp, bin.box, frame, map, /*columns=*/false);
    const int32 earlier = bin.i * frame.samples_y();
    rows = rows.within({near.first - earlier, near.last - earlier});
  }
  for (int32 ty = rows.first; ty <= rows.last; ty += SIDE) {
    if (frame.samples_x() > CLIPPED_SAMPLES) {
      const Span upper = frame.row_near(warp, bin.i, bin.j, ty, map);
      const Span lower = frame.row_near(warp, bin.i, bin.j, ty + 1, map);
      columns = upper.first > upper.last ? lower
                : lower.first > lower.last
                    ? upper
                    : Span{lesser(upper.first, lower.first), greater(upper.last, lower.last)};
    }
    for (int32 tx = columns.first; tx <= columns.last; tx += SIDE) visit(ty, tx);
  }
#endif
}

DEVICE Means pool_bins(const ForwardParams& p, OFFSET index, OFFSET first_channel) {
  const Bin bin(p, index);
  const Frame frame = load_frame(p.warp, bin.box);
  Means sums = {}, totals = {};
  Pack<uint8, RUN> is_on_map;  // if a bin has one sample
  for_each_batch(p.warp, frame, bin, [&](int32 ty, int32 tx) {
    Pack<Point, POINTS> points;
#pragma unroll
    for (int n = 0; n < RUN; ++n) {
      const auto batch = batch_of(p.warp, frame, bin.i, bin.j + n, ty, tx);
#pragma unroll
      for (int s = 0; s < BATCH; ++s) points[n * BATCH + s] = batch[s];
      is_on_map[n] = batch[0].exists;
    }
    add_batches(p, points, frame.image, first_channel, sums);
    if constexpr (SAMPLES == 0) {  // They can be in the millions.
#pragma unroll
      for (int c = 0; c < OWNED; ++c) kahan_add(totals[c], sums[c]);
    }
  });
  if (!ROTATED && first_channel == 0) store_pack(p.mask + index, is_on_map);
  const Real nothing = frame.image < 0 ? not_a_number<Real>() : 0;
  const Real samples = greater(Real(frame.samples_y()) * Real(frame.samples_x()), Real(1));
  const Real share = nothing + (SAMPLES ? Real(1) / BATCH : 1 / samples);
  Means means;
#pragma unroll
  for (int n = 0; n < RUN * OWNED; ++n) {
    if constexpr (SAMPLES == 1) {
      means[n] = is_on_map[n / OWNED] ? sums[n] : nothing;
    } else {
      means[n] = (SAMPLES ? sums : totals)[n] * share;
    }
  }
  return means;
}

// Returns where channel 0 of a bin goes, and how far apart its channels are.
DEVICE Pack<OFFSET, 2> output_of(const ForwardParams& p, OFFSET index) {
  if (OUT_CHANNELS_LAST) return {index * OFFSET(p.channels), 1};
  const OFFSET box = Bin(p, index).box, plane = OFFSET(p.warp.bins_y) * p.warp.bins_x;
  return {index + box * (OFFSET(p.channels) - 1) * plane, plane};
}

// Stores channels-last results, of which a thread has all. A warp's are consecutive, and move RUN
// at a time.
DEVICE void store_pixels(const ForwardParams& p, OFFSET first_bin, const Means& means) {
  __shared__ __align__(16) TARGET stage[BINS * OWNED];
  const auto runs = bit_cast<Pack<Pack<TARGET, RUN>, OWNED>>(convert_pack<TARGET>(means));
#pragma unroll
  for (int n = 0; n < OWNED; ++n) store_pack(stage + (threadIdx.x * OWNED + n) * RUN, runs[n]);
  __syncwarp();
  const uint32 count = uint32(lesser<OFFSET>(OFFSET(p.bins) - first_bin, BINS)) * OWNED;
  TARGET* out = p.out + first_bin * OWNED;
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    const uint32 at = ((threadIdx.x / WARP * OWNED + n) * WARP + threadIdx.x % WARP) * RUN;
    if (at < count) store_pack(out + at, read_pack<RUN>(stage + at));
  }
}

// Stores channels-first results, from threads that lie across the channels.
DEVICE void store_planes(const ForwardParams& p, OFFSET first_bin, OFFSET chunk,
                         const Means& means) {
  constexpr int PITCH = CHUNK | 1;  // An odd pitch spreads a column over all the banks.
  __shared__ Real stage[BINS * PITCH];
#pragma unroll
  for (int c = 0; c < OWNED; ++c) {
    const int channel = (c / WIDTH * LANES + threadIdx.x % LANES) * WIDTH + c % WIDTH;
    stage[threadIdx.x / LANES * PITCH + channel] = means[c];
  }
  __syncthreads();
  const int bin = threadIdx.x % BINS;
  if (first_bin + bin >= OFFSET(p.bins)) return;
  const auto output = output_of(p, first_bin + bin);
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    const int c = n * LANES + threadIdx.x / BINS;
    if (WHOLE_CHUNKS || chunk + c < OFFSET(p.channels)) {
      p.out[output[0] + (chunk + c) * output[1]] = convert<TARGET>(stage[bin * PITCH + c]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    warp_forward(const ForwardParams p) {
  for (OFFSET block = blockIdx.x; block < OFFSET(p.blocks); block += gridDim.x) {
    OFFSET chunk = block;
    const OFFSET first_bin = p.blocks_per_chunk.divmod(chunk) * BINS;
    chunk *= CHUNK;
    const OFFSET index = first_bin + threadIdx.x / LANES * RUN;
    const OFFSET first_channel = chunk + threadIdx.x % LANES * WIDTH;
    Means means = {};
    if (index < OFFSET(p.bins)) means = pool_bins(p, index, first_channel);

    if constexpr (STAGED) {
      if (block != OFFSET(blockIdx.x)) __syncthreads();
      if constexpr (OUT_CHANNELS_LAST) {
        store_pixels(p, first_bin, means);
      } else {
        store_planes(p, first_bin, chunk, means);
      }
    } else if (index < OFFSET(p.bins)) {
      const auto output = output_of(p, index);
#pragma unroll
      for (int pack = 0; pack < PACKS; ++pack) {
        const OFFSET channel = first_channel + pack * LANES * WIDTH;
        Pack<TARGET, WIDTH * RUN> values;
#pragma unroll
        for (int n = 0; n < WIDTH * RUN; ++n) {
          const int own = RUN == 1 ? pack * WIDTH + n : n * OWNED + pack;
          values[n] = convert<TARGET>(means[own]);
        }
        if (WHOLE_CHUNKS || channel < OFFSET(p.channels)) {
          store_pack(p.out + (output[0] + channel * output[1]), values);
        }
      }
    }
  }
}
