// out[k, c, i, j] = the mean, over the samples of bin (i, j), of the map read bilinearly.
//
// A block owns BINS consecutive bins, counted across boxes, in CHUNK channels. LANES threads share
// a bin, and each owns PACKS vectors of WIDTH channels. A thread works out a batch of samples once
// and then reads all its taps for one vector together, while their cache lines are at hand. If
// STAGED, results go through shared memory so that the writes coalesce.
#include "collective.cuh"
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

constexpr int BINS = THREADS / LANES;
constexpr int OWNED = PACKS * WIDTH;
constexpr int CHUNK = LANES * OWNED;

struct Bin {
  int32 box, i, j;

  DEVICE Bin(const ForwardParams& p, OFFSET index) {
    j = int32(p.bins_x.peel(index));
    i = int32(p.bins_y.peel(index));
    box = int32(index);
  }
};

// The square of four pixels around a sample. It never leaves the map, unless that is one pixel
// wide.
struct Taps {
  OFFSET corner;
  Real weights[4];

  Taps() = default;
  DEVICE Taps(const Warp& warp, const Point& at, OFFSET pixel_stride) {
    const int32 left = lesser(int32(at.x), greater(warp.width - 2, 0));
    const int32 top = lesser(int32(at.y), greater(warp.height - 2, 0));
    corner = (OFFSET(top) * warp.width + left) * pixel_stride;
    const Real right = at.x - Real(left), lower = at.exists ? at.y - Real(top) : 0;
    const Real upper = at.exists ? 1 - lower : 0;
    weights[0] = upper * (1 - right), weights[1] = upper * right;
    weights[2] = lower * (1 - right), weights[3] = lower * right;
  }
};

// Adds a row of a sample's taps in every channel. Its two pixels lie in at most two aligned words.
DEVICE void add_byte_pixels(const void* map, OFFSET offset, const Real* weights,
                            Pack<Real, OWNED>& sums) {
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

// Adds one batch of samples to `sums`, and returns whether any of them is on the map.
DEVICE bool add_batch(const ForwardParams& p, const Pack<Point, BATCH>& points, int32 image,
                      OFFSET first_channel, Pack<Real, OWNED>& sums) {
  const OFFSET channels = BYTE_PIXELS ? OWNED : OFFSET(p.channels);
  const OFFSET plane = OFFSET(p.warp.height) * p.warp.width;
  const OFFSET pixel_stride = MAP_CHANNELS_LAST ? channels : 1;
  const OFFSET channel_stride = MAP_CHANNELS_LAST ? 1 : plane;
  Taps taps[BATCH];
  OFFSET kept_corner = 0;
  bool keeps_any = false;
#pragma unroll
  for (int s = 0; s < BATCH; ++s) {
    taps[s] = Taps(p.warp, points[s], pixel_stride);
    kept_corner = points[s].exists ? taps[s].corner : kept_corner;
    keeps_any |= points[s].exists;
  }
  if (!keeps_any || channels == 0) return keeps_any;
  // A dropped sample rereads a kept one with no weight: that needs no branch, and meets no far NaN.
#pragma unroll
  for (int s = 0; s < BATCH; ++s) taps[s].corner = points[s].exists ? taps[s].corner : kept_corner;
  const OFFSET next_column = p.warp.width > 1 ? pixel_stride : 0;
  const OFFSET next_row = p.warp.height > 1 ? pixel_stride * p.warp.width : 0;
  const OFFSET origin = image * channels * plane;

  if constexpr (BYTE_PIXELS) {
#pragma unroll
    for (int row = 0; row < 2 * BATCH; ++row) {
      const Taps& own = taps[row / 2];
      add_byte_pixels(p.map, origin + own.corner + row % 2 * next_row, own.weights + row % 2 * 2,
                      sums);
    }
  } else {
#pragma unroll
    for (int n = 0; n < PACKS * 4 * BATCH; ++n) {
      const int pack = n / (4 * BATCH), s = n / 4 % BATCH, tap = n % 4;
      const SOURCE* pixel = p.map + (origin + first_channel * channel_stride + taps[s].corner +
                                     tap / 2 * next_row + tap % 2 * next_column);
      // Past the last channel, a thread rereads it.
      OFFSET ahead = pack * LANES * WIDTH;
      if (!WHOLE_CHUNKS) ahead = lesser(ahead, channels - WIDTH - first_channel);
      const auto values = load_pack<WIDTH>(pixel + ahead * channel_stride);
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        sums[pack * WIDTH + c] += taps[s].weights[tap] * convert<Real>(values[c]);
      }
    }
  }
  return true;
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

DEVICE Pack<Real, OWNED> pool_bin(const ForwardParams& p, OFFSET index, OFFSET first_channel) {
  const Bin bin(p, index);
  const Frame frame = load_frame(p.warp, bin.box);
  Pack<Real, OWNED> sums = {}, settled = {};
  bool is_on_map = false;
  for_each_batch(p.warp, frame, bin, [&](int32 ty, int32 tx) {
    const auto points = batch_of(p.warp, frame, bin.i, bin.j, ty, tx);
    is_on_map = add_batch(p, points, frame.image, first_channel, sums);
    if constexpr (SAMPLES == 0) {  // They can be in the millions.
#pragma unroll
      for (int c = 0; c < OWNED; ++c) settle(settled[c], sums[c]);
    }
  });
  if (!ROTATED && first_channel == 0) p.mask[index] = is_on_map;
  const Real samples = greater(Real(frame.samples_y()) * Real(frame.samples_x()), Real(1));
  const Real share = frame.image < 0 ? not_a_number<Real>()
                     : SAMPLES       ? Real(1) / BATCH
                                     : 1 / samples;
  Pack<Real, OWNED> means;
#pragma unroll
  for (int c = 0; c < OWNED; ++c) means[c] = (SAMPLES ? sums : settled)[c] * share;
  return means;
}

// Where channel 0 of a bin goes, and how far apart its channels are.
DEVICE Pack<OFFSET, 2> place_of(const ForwardParams& p, OFFSET index) {
  if (OUT_CHANNELS_LAST) return {index * OFFSET(p.channels), 1};
  const OFFSET box = Bin(p, index).box, plane = OFFSET(p.warp.bins_y) * p.warp.bins_x;
  return {index + box * (OFFSET(p.channels) - 1) * plane, plane};
}

DEVICE void store_staged(const ForwardParams& p, OFFSET first_bin, OFFSET chunk,
                         const Pack<Real, OWNED>& means) {
  constexpr int PITCH = CHUNK | 1;  // An odd pitch spreads a column over all the banks.
  __shared__ Real stage[BINS * PITCH];
#pragma unroll
  for (int c = 0; c < OWNED; ++c) {
    const int channel = (c / WIDTH * LANES + threadIdx.x % LANES) * WIDTH + c % WIDTH;
    stage[threadIdx.x / LANES * PITCH + channel] = means[c];
  }
  __syncthreads();
  const uint32 bins = uint32(lesser<OFFSET>(OFFSET(p.bins) - first_bin, BINS));
  if constexpr (OUT_CHANNELS_LAST) {
    // The chunk is all the channels, so the block's results are one run.
    TARGET* out = p.out + (first_bin * CHUNK + threadIdx.x);
#pragma unroll
    for (int n = 0; n < OWNED; ++n) {
      const uint32 at = n * THREADS + threadIdx.x;
      if (at < bins * CHUNK)
        out[n * THREADS] = convert<TARGET>(stage[at + at / CHUNK * (PITCH - CHUNK)]);
    }
  } else if (const uint32 bin = threadIdx.x % BINS; bin < bins) {
    const auto place = place_of(p, first_bin + bin);
#pragma unroll
    for (int n = 0; n < OWNED; ++n) {
      const int c = n * LANES + threadIdx.x / BINS;
      if (WHOLE_CHUNKS || chunk + c < OFFSET(p.channels)) {
        p.out[place[0] + (chunk + c) * place[1]] = convert<TARGET>(stage[bin * PITCH + c]);
      }
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    warp_forward(const ForwardParams p) {
  for (OFFSET block = blockIdx.x; block < OFFSET(p.blocks); block += gridDim.x) {
    OFFSET chunk = block;
    const OFFSET first_bin = p.blocks_per_chunk.peel(chunk) * BINS;
    chunk *= CHUNK;
    const OFFSET index = first_bin + threadIdx.x / LANES;
    const OFFSET first_channel = chunk + threadIdx.x % LANES * WIDTH;
    Pack<Real, OWNED> means = {};
    if (index < OFFSET(p.bins)) means = pool_bin(p, index, first_channel);

    if constexpr (STAGED) {
      store_staged(p, first_bin, chunk, means);
    } else if (index < OFFSET(p.bins)) {
      const auto place = place_of(p, index);
#pragma unroll
      for (int pack = 0; pack < PACKS; ++pack) {
        const OFFSET channel = first_channel + pack * LANES * WIDTH;
        Pack<TARGET, WIDTH> values;
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) values[c] = convert<TARGET>(means[pack * WIDTH + c]);
        if (WHOLE_CHUNKS || channel < OFFSET(p.channels))
          store_pack(p.out + (place[0] + channel * place[1]), values);
      }
    }
  }
}
