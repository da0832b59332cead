// grad_value[n,pixel,m] = Σ over the points of its own cell, and of the three before and above it,
// of that tap's weight · grad[n,q,m], in the order of the sorted list.
//
// The list is cut into chunks of 2^chunk_shift entries, and a cell with that many is long. Long
// cells go first, to `points_chunks`, where a group owns a chunk and sums all four taps, and a
// block adds up its chunks of one cell. So points piled on one pixel are shared among all blocks.
// Then in `points_gather` a group owns a pixel in each of `rounds`, and adds those partial sums to
// its short cells' points.
//
// Its macros are those of points.cuh, and:
//   UNROLL, BLOCKS  the entries whose loads are in flight together, and the blocks to fit on an SM
#include "points.cuh"

// An entry's query, or -1 for none, and its place in its cell.
struct Term {
  int32 query = -1;
  Real left = 0, right = 0, top = 0, bottom = 0;  // the last two hold the point's weight

  DEVICE Real weight(int tap) const { return (tap / 2 ? bottom : top) * (tap % 2 ? right : left); }
};

// One head's part of each array, from this lane's channels on.
struct Head {
  const Entry* entries;
  const Range* ranges;
  const GRAD* grad;
  Real* partials;
  int64 first_sample;
  int32 step;

  DEVICE Head(const PointsParams& p, const Share& share) {
    const int64 head = share.at(p, 1, 0), first = share.at(p, p.queries, 0);
    const int32 channel = lesser(share.channel, p.channels - WIDTH);
    entries = p.entries + head * (p.queries * int32(p.points.value));
    ranges = p.ranges + head * p.pixels;
    grad = p.grad + first * p.channels + channel;
    partials = p.partials + head * p.chunks * 4 * p.channels + channel;
    first_sample = first * p.points.value;
    step = int32(p.heads.value) * p.channels;
  }

  DEVICE Real* partial(const PointsParams& p, int32 chunk, int tap) const {
    return partials + (int64(chunk) * 4 + tap) * p.channels;
  }

  // Before a level's first pixel, a point's cell is its second tap. A tap off the level weighs 0.
  DEVICE Term term(const PointsParams& p, const Level& level, int32 place) const {
    int32 query = load(&entries[place].number);
    const int32 point = p.points.divmod(query);
    const int64 sample = first_sample + query * (p.heads.value * p.points.value) + point;
    const Real weight = convert<Real>(load(p.weights + sample));
    const auto [x, y] = locate(p, sample, level);
    return {query, x.weight(x.low < 0), x.low < 0 || !x.has(1, level.width) ? 0 : x.fraction,
            weight * y.weight(y.low < 0), y.low < 0 ? 0 : weight * y.fraction};
  }
};

template <typename T>
DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(ALL_LANES, value, lane, LANES);
}

// Exactly 0 for a tap off the level, even beside a weight that is not finite.
DEVICE Real weight_of(const Term& term, int tap) {
  return tap % 2 && term.right == 0 ? 0 : term.weight(tap);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) points_chunks(const PointsParams p) {
  __shared__ Levels levels;
  __shared__ int32 long_cells[GROUPS];
  __shared__ __align__(16) Pack<Real, WIDTH> of_thread[4][THREADS];
  const Share share(p, true);
  const Head head(p, share);
  const int32 lane = threadIdx.x % LANES, group = threadIdx.x / LANES;
  const int32 chunk = share.run * GROUPS + group, size = 1 << p.chunk_shift;
  int32 cell = p.pixels, place = 0, end = 0;
  if (chunk < p.chunks) {
    place = chunk * size;
    cell = load(&head.entries[place].cell);
  }
  if (cell < p.pixels) {
    // The first chunk that starts in a cell also takes the cell's entries before it.
    const Range range = load(head.ranges + cell);
    if (range.end - range.begin >= size) end = lesser(place + size, range.end);
    if (place - size < range.begin) place = range.begin;
  }
  const bool is_long = end > 0;
  if (!__syncthreads_or(is_long)) return;
  levels.read(p);
  const Level level = levels.of_pixel(is_long ? cell : 0);

  Pack<Real, WIDTH> sums[4] = {};
  for (; __any_sync(ALL_LANES, place < end); place += LANES) {
    const Term own = place + lane < end ? head.term(p, level, place + lane) : Term();
#pragma unroll
    for (int n = 0; n < LANES; ++n) {
      const auto row = load_row(head.grad, from_lane(own.query, n), head.step);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        if (const Real weight = from_lane(weight_of(own, tap), n); weight != 0)
          add_scaled(sums[tap], weight, row);
      }
    }
  }
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) store_pack(of_thread[tap][threadIdx.x].at, sums[tap]);
  if (lane == 0) long_cells[group] = is_long ? cell : -1;
  __syncthreads();
  if (!is_long || (group && long_cells[group - 1] == cell) || share.channel >= p.channels) return;
  for (int next = group + 1; next < GROUPS && long_cells[next] == cell; ++next) {
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      add_scaled(sums[tap], 1, read_pack<WIDTH>(of_thread[tap][next * LANES + lane].at));
  }
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) store_pack(head.partial(p, chunk, tap), sums[tap]);
}

// The whole warp calls it. A negative pixel has no points.
DEVICE Pack<Real, WIDTH> sum_pixel(const PointsParams& p, const Head& head, const Level& level,
                                   int32 pixel) {
  // The pixel is that tap of the points of each of four cells. At the start of a row the cell
  // before is the end of another, whose taps to the right weigh 0.
  Range cells[4];
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const int32 cell = pixel - tap % 2 - tap / 2 * level.width;
    cells[tap] = load_or_zero<1>(head.ranges + cell, cell >= level.start)[0];
  }
  auto sums = filled_pack<WIDTH>(Real(0));
  int32 count = 0;  // of the short cells' points, from an index into which `cells` now give a place
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const auto [begin, end] = cells[tap];
    cells[tap].begin = begin - count;
    if ((end - begin) >> p.chunk_shift) {
      const int32 first = (begin + (1 << p.chunk_shift) - 1) >> p.chunk_shift,
                  last = (end - 1) >> p.chunk_shift;
#pragma unroll 2
      for (int32 block = first / GROUPS; block <= last / GROUPS; ++block) {
        add_scaled(sums, 1, load_pack<WIDTH>(head.partial(p, greater(block * GROUPS, first), tap)));
      }
    } else {
      count += end - begin;
    }
    cells[tap].end = count;
  }

  for (int32 first = 0; __any_sync(ALL_LANES, first < count); first += LANES) {
    int32 query = -1;
    Real weight = 0;
    if (const int32 index = first + threadIdx.x % LANES; index < count) {
      const bool is_lower = index >= cells[1].end;
      const bool is_right = index >= (is_lower ? cells[2].end : cells[0].end);
      const int32 offset = is_lower ? (is_right ? cells[3].begin : cells[2].begin)
                                    : (is_right ? cells[1].begin : cells[0].begin);
      const Term term = head.term(p, level, index + offset);
      weight = weight_of(term, 2 * is_lower + is_right);
      if (weight != 0) query = term.query;
    }
#pragma unroll
    for (int some = 0; some < LANES; some += UNROLL) {
      if (some && !__any_sync(ALL_LANES, first + some < count)) break;
#pragma unroll
      for (int n = some; n < some + UNROLL; ++n) {
        add_scaled(sums, from_lane(weight, n), load_row(head.grad, from_lane(query, n), head.step));
      }
    }
  }
  return sums;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) points_gather(const PointsParams p) {
  __shared__ Levels levels;
  levels.read(p);
  const Share share(p, true);
  const Head head(p, share);
  VALUE* out = p.out + share.at(p, p.pixels, 0) * p.channels + share.channel;
  // The coarse levels come last and have the most points to a pixel, so they start first.
  int32 pixel = p.pixels - 1 - share.run * p.rounds * GROUPS - int32(threadIdx.x / LANES);
#pragma unroll 1
  for (int round = 0; round < p.rounds; ++round, pixel -= GROUPS) {
    auto sums = sum_pixel(p, head, levels.of_pixel(pixel), pixel);
    if (levels.are_wrong) sums = filled_pack<WIDTH>(not_a_number<Real>());
    if (pixel >= 0 && share.channel < p.channels)
      store_pack(out + int64(pixel) * head.step, convert_pack<VALUE>(sums));
  }
}
