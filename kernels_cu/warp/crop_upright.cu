// This kernel computes what crop_sample.cu does for antialiased boxes, one axis after the other,
// so its work follows the region's pixels.
//
// A warp owns RUN rows of 32 / team columns of one crop, and walks the picture under them in
// windows of WINDOW columns. First the lanes sum the window's columns for each of those rows, into
// shared memory. Then each `team` of lanes shares the samples of one column of the crop.
//
// Macros, from plan_sample in _cuda/crop.py, beside those of crop_sample.cuh:
//   WINDOW       columns of the picture that a warp holds at a time
//   PIXEL_BYTES  in a pixel of a uint8 picture whose rows are whole aligned words, or else 0
//   TAPS, BATCH  taps of each row that are listed at a time, and that are loaded together
#include "crop_sample.cuh"

using Rows = Pack<Sum, RUN>;
static_assert(TAPS * RUN <= WARP && TAPS % BATCH == 0 && WARP % RUN == 0);

// These are one pixel's samples along an axis, by rising position, which counts from the anchor.
struct Samples {
  Sum origin, step;
  int32 anchor, side;
  int32 first, stop;  // Those outside this range are off the picture.

  DEVICE Samples(const CropSampleParams& p, Sum centre, Sum scale, int32 count, Sum per_sample,
                 int32 anchor, int32 side)
      : step(fabs(scale) * per_sample), anchor(anchor), side(side), first(0), stop(count) {
    origin = centre + (step - fabs(scale)) / 2;
    const Sum low = Sum(-anchor) - edge_margin(p), high = Sum(side - 1 - anchor) + edge_margin(p);
    if (!p.replicate && (origin < low || position(count - 1) > high)) {
      first = int32(clamp(round_up((low - origin) / step), Sum(0), Sum(count)));
      stop = int32(clamp(round_down((high - origin) / step) + 1, Sum(first), Sum(count)));
    }
  }

  DEVICE Sum position(int32 n) const { return fma(Sum(n), step, origin); }
  DEVICE int32 pixel(Sum whole) const { return clamp(anchor + int32(whole), 0, side - 1); }
};

// Bytes are summed in fixed point, which spares each a conversion. TAPS weights of at most 2 cannot
// overflow.
constexpr bool IN_INTEGERS = is_same<SOURCE, uint8> && is_same<Sum, float>;
using Weight = Select<IN_INTEGERS, uint32, Sum>;
constexpr Sum UNIT_WEIGHT = IN_INTEGERS ? (1 << 23) / (WARP / RUN) : 1;

struct Tap {
  OFFSET offset;
  Weight weight;
};

// Close samples share their rows, so each row gets one tap. Any others get two taps each.
DEVICE bool shares_rows(const Samples& down, int32 count) { return count > 1 && down.step < 2; }

// Returns one tap of a row of the crop. Those beyond its last have no weight.
DEVICE Tap tap_of(const CropSampleParams& p, const Samples& down, int32 count, int32 tap) {
  const bool is_shared = shares_rows(down, count);
  int32 n = down.first + (is_shared ? 0 : tap / 2), stop = lesser(n + 1, down.stop);
  const Sum row = round_down(down.position(n)) + Sum(is_shared ? tap : tap % 2);
  if (is_shared) {
    n = greater(n, int32(round_down((row - 1 - down.origin) / down.step)) + 1), stop = down.stop;
  }
  Sum weight = 0;
#pragma unroll
  for (int near = 0; near < 4; ++near) {  // Shared samples are over half a pixel apart.
    const Sum hat = 1 - fabs(down.position(n + near) - row);
    if (n + near < stop) weight += greater(hat, Sum(0));
  }
  return {down.pixel(row) * OFFSET(PIXEL_BYTES ? p.per_row >> 2 : p.per_row),
          Weight(IN_INTEGERS ? fma(weight, UNIT_WEIGHT, Sum(0.5)) : weight)};
}

// A lane reads a unit of a row at a time: a word of four bytes if it can, and otherwise a pixel.
constexpr int UNIT = PIXEL_BYTES ? 4 : CHANNELS;
constexpr int WINDOW_VALUES = PIXEL_BYTES ? (WINDOW * PIXEL_BYTES + 6) / 4 * 4 : WINDOW * CHANNELS;
using Stored = Select<PIXEL_BYTES != 0, uint32, SOURCE>;
using Unit = Pack<Stored, PIXEL_BYTES ? 1 : CHANNELS>;

DEVICE Unit load_unit(const CropSampleParams& p, const Stored* address) {
  Unit unit;
#pragma unroll
  for (int c = 0; c < (PIXEL_BYTES ? 1 : CHANNELS); ++c) {
    unit[c] = load(address + (PIXEL_BYTES ? 0 : p.channels[c].offset));
  }
  return unit;
}

DEVICE Weight value_of(const Unit& unit, int i) {
  return PIXEL_BYTES ? Weight(__byte_perm(convert<uint32>(unit[0]), 0, 0x4440 + i))
                     : convert<Weight>(unit[PIXEL_BYTES ? 0 : i]);
}

// Returns the weighted sums of the units under `top`, for each of their values and each row.
// `taps` has `count` entries, with those of the RUN rows interleaved.
DEVICE Pack<Rows, UNIT> sum_down(const CropSampleParams& p, const Stored* top, const Tap* taps,
                                 int count) {
  Pack<Weight, RUN> sums[UNIT] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += BATCH * RUN) {
    Pack<Tap, RUN> own[BATCH];
    Unit units[BATCH][RUN];
#pragma unroll
    for (int t = 0; t < BATCH; ++t) {
      own[t] = read_pack<RUN>(taps + first + t * RUN);
#pragma unroll
      for (int n = 0; n < RUN; ++n) units[t][n] = load_unit(p, top + own[t][n].offset);
    }
#pragma unroll
    for (int t = 0; t < BATCH; ++t) {
#pragma unroll
      for (int n = 0; n < RUN; ++n) {
        if (is_floating<SOURCE> && own[t][n].weight == 0) continue;  // A NaN then stays out.
#pragma unroll
        for (int i = 0; i < UNIT; ++i) sums[i][n] += value_of(units[t][n], i) * own[t][n].weight;
      }
    }
  }
  Pack<Rows, UNIT> converted;
#pragma unroll
  for (int i = 0; i < UNIT; ++i) converted[i] = convert_pack<Sum>(sums[i]);
  return converted;
}

// Fills `window` with the sums of the picture's columns from `start` to `last`.
DEVICE void sum_window(const CropSampleParams& p, const CropFrame& frame, const Samples& down,
                       int32 start, int32 last, Tap* taps, Sum* window) {
  const int lane = threadIdx.x % WARP;
  const int32 count = frame.samples_v;
  const int32 most = shares_rows(down, count) ? int32(Sum(count - 1) * down.step) + 3 : 2 * count;
  const auto* image =
      reinterpret_cast<const Stored*>(p.picture + frame.image * OFFSET(p.per_image));
  const int32 first_unit = PIXEL_BYTES ? start * PIXEL_BYTES / 4 : start;
  const int32 last_unit = PIXEL_BYTES ? ((last + 1) * PIXEL_BYTES - 1) / 4 : last;
  for (int32 first = 0; first < most; first += TAPS) {
    const Tap tap = tap_of(p, down, count, first + lane / RUN);
    const int weighed = WARP - __clz(__ballot_sync(ALL_LANES, lane < TAPS * RUN && tap.weight > 0));
    taps[lane] = tap;
    __syncwarp();
#pragma unroll 1
    for (int32 x = first_unit + lane; x <= last_unit; x += WARP) {
      auto sums = sum_down(p, image + x * (PIXEL_BYTES ? 1 : OFFSET(p.per_pixel)), taps, weighed);
#pragma unroll
      for (int c = 0; c < UNIT; ++c) {
        Sum* own = window + ((x - first_unit) * UNIT + c) * RUN;
        if (first > 0) {
          const Rows earlier = read_pack<RUN>(own);
#pragma unroll
          for (int n = 0; n < RUN; ++n) sums[c][n] += earlier[n];
        }
        store_pack(own, sums[c]);
      }
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    crop_upright(const CropSampleParams p) {
  __shared__ __align__(16) Sum windows[THREADS / WARP][WINDOW_VALUES * RUN];
  __shared__ __align__(16) Tap taps[THREADS / WARP][WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, team = 1 << p.team_bits;
  const Tile tile(p, lane >> p.team_bits, WARP >> p.team_bits);
  if (!tile.exists) return;
  const CropFrame frame = tile.frame(p);
  const bool writes = (lane & team - 1) == 0 && tile.column < p.columns;
  if (tile.column - (lane >> p.team_bits) >= frame.used) {
    if (writes) tile.write_unused(p, frame);
    return;
  }

  const Sum u = Sum(lesser(tile.column, frame.used - 1) - (frame.used >> 1));
  const Sum v = Sum(tile.top + lane % RUN - (p.rows >> 1));
  const Samples across(p, fma(frame.x[0], u, frame.x[2]), frame.x[0], frame.samples_u, frame.step_u,
                       frame.anchor_x, p.width);
  const Samples down(p, fma(frame.y[1], v, frame.y[2]), frame.y[1], frame.samples_v, frame.step_v,
                     frame.anchor_y, p.height);
  const int leftmost = frame.x[0] < 0 ? WARP - 1 : 0;
  const int32 left = across.pixel(round_down(across.origin));
  const int32 right = across.pixel(round_down(across.position(frame.samples_u - 1)) + 1);
  const int32 end = __shfl_sync(ALL_LANES, right, WARP - 1 - leftmost);

  Pack<Rows, CHANNELS> sums = {};
  int32 sample = across.first + (lane & team - 1);
  // Windows overlap by one column, so that the two pixels of any sample lie in one of them.
  for (int32 start = __shfl_sync(ALL_LANES, left, leftmost);; start += WINDOW - 1) {
    const int32 last = lesser(start + WINDOW - 1, end);
    sum_window(p, frame, down, start, last, taps[warp], windows[warp]);
    Pack<Rows, CHANNELS> part = {};  // Adding a window at a time keeps a long sum from drifting.
    for (; sample < across.stop; sample += team) {
      const Sum position = across.position(sample), whole = round_down(position);
      const int32 a = across.pixel(whole) - start, b = across.pixel(whole + 1) - start;
      if (b >= WINDOW) break;
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        constexpr int APART = PIXEL_BYTES ? PIXEL_BYTES : CHANNELS;
        const int channel = PIXEL_BYTES ? start * PIXEL_BYTES % 4 + int(p.channels[c].offset) : c;
        const Rows from = read_pack<RUN>(windows[warp] + (a * APART + channel) * RUN);
        const Rows to = read_pack<RUN>(windows[warp] + (b * APART + channel) * RUN);
#pragma unroll
        for (int n = 0; n < RUN; ++n) part[c][n] += blend(from[n], to[n], position - whole);
      }
    }
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
      for (int n = 0; n < RUN; ++n) sums[c][n] = fma(part[c][n], 1 / UNIT_WEIGHT, sums[c][n]);
    }
    if (last == end) break;
  }

  for (int step = 1; step < team; step *= 2) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
#pragma unroll
      for (int n = 0; n < RUN; ++n) sums[c][n] += __shfl_xor_sync(ALL_LANES, sums[c][n], step);
    }
  }
  Rows off;
#pragma unroll
  for (int n = 0; n < RUN; ++n) {
    const Sum rows_on = Sum(__shfl_sync(ALL_LANES, down.stop - down.first, n));
    const Sum beside = Sum(frame.samples_u - (across.stop - across.first));
    off[n] = fma(beside, rows_on, (Sum(frame.samples_v) - rows_on) * Sum(frame.samples_u));
  }
  if (!writes) return;
  if (tile.column >= frame.used) return tile.write_unused(p, frame);
  tile.write_means(p, frame, [&](int n, int c) {
    return fma(off[n], p.channels[c].fill.as<Sum>(), sums[c][n]);
  });
}
