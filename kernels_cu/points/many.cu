// grad_value[n,pixel,m] = Σ over the taps on that pixel of their weight · grad[n,q,m], where a head
// has many points. They come sorted by bucket, and a bucket's are cut into pieces.
//
// In `points_pieces` a block owns a piece, which it sorts by cell. A group owns 2 × 2 cells and
// sums their 3 × 3 pixels in registers, so it reads each point's gradient once. Points piled on one
// pixel make many pieces, and so keep all blocks busy. In `points_merge` a group owns a pixel, and
// adds the sums of all pieces that reach it, in order.
//
// Macros, from _cuda/points.py, beside those of points.cuh:
//   ROUNDS          the points of a piece that a thread sorts
//   ROW             the channels in a row of `sums`: a slice, or all if they are fewer
//   STRIDES         whether there may be more buckets than blocks. That loop costs registers.
//   MERGED          the pixels that a group merges
//   UNROLL, BLOCKS  the points whose loads are in flight together, and the blocks to fit on an SM
#include "buckets.cuh"
#include "ranks.cuh"

constexpr int PIECE = ROUNDS * THREADS, CELLS = BUCKET_HEIGHT * BUCKET_WIDTH, CELL_BITS = 7;
constexpr int QUADS_ACROSS = BUCKET_WIDTH / 2, PIXELS = (BUCKET_HEIGHT + 1) * (BUCKET_WIDTH + 1);
static_assert(CELLS == 4 * GROUPS && CELLS == 1 << CELL_BITS);

// Says where one head's pieces keep their sums, from this lane's channels on. A bucket's first
// piece has its pixels in a picture of the level. Piece k of a bucket that starts at entry e has
// the slot e / PIECE + k, which no other has.
struct Partials {
  Real* first;

  DEVICE Partials(const PointsParams& p, const Share& share, int32 slice)
      : first(p.sums + (share.at(p, 1, 0) * p.slices.value + slice) * p.rows * ROW +
              threadIdx.x % LANES * WIDTH) {}
  // `y` and `x` count from the first pixel that a bucket reaches, which may be off the level.
  DEVICE Real* of_first_piece(const Level& level, const LevelBuckets& cuts, int32 row, int32 column,
                              int y, int x) const {
    const int32 top = row * int32(cuts.y.size + 1) - 1, left = column * int32(cuts.x.size + 1) - 1;
    return first + int64(cuts.first_sum + (top + y) * cuts.sums_across(level) + left + x) * ROW;
  }
  DEVICE Real* of_slot(const PointsParams& p, int32 slot, int y, int x) const {
    return row_of(first, p.rows - (slot + 1) * PIXELS + y * (BUCKET_WIDTH + 1) + x, ROW);
  }
};

// Returns whether one piece has all of a pixel's taps. It then writes the gradient itself.
DEVICE bool is_whole(int32 pieces, uint32 y, uint32 x, uint32 height, uint32 width) {
  return pieces <= 1 && y - 1 < height - 1 && x - 1 < width - 1;
}

// Writes a pixel's gradient. A convolution's later tiles add to that of the earlier ones.
DEVICE void write_gradient(const PointsParams& p, VALUE* out, Sums sums) {
  if (COLUMNS && p.grid.first) add_scaled(sums, 1, convert_pack<Real>(read_pack<WIDTH>(out)));
  store_pack(out, convert_pack<VALUE>(sums));
}

struct __align__(16) Term {
  Real upper, lower;  // the weights of its two rows
  Real across;
  int32 row;  // of `grad`
};

struct Shared {
  Ranks<CELLS> ranks;
  __align__(8) uint16 sizes[CELLS];
  uint16 order[PIECE];  // of the terms, by cell
  union {
    Term terms[PIECE];
    Sums handed[6][THREADS];
  };
};

// Describes a block's piece of a bucket. The pieces take the entries in turn, 32 at a time, so that
// each has points from all over the bucket. One thread describes it in shared memory, to spare
// registers.
struct __align__(16) Piece {
  Level level;
  Head head;
  const Entry* entries;
  int32 count;  // of the bucket's
  int32 number, pieces;
  int32 top, left, height, width;  // of its cells
  int32 pitch;                     // the rows of `sums` from one row of pixels to the next
  int32 channel;                   // its first
  const GRAD* grad;                // of its head
  Real* sums;                      // of the first pixel that it reaches
  VALUE* out;                      // of its level's first pixel
  int32 next_bucket;

  // The first blocks have a slot each, in which a later piece may start. The others have the first
  // pieces, and stride over the buckets if the host could only estimate their number.
  DEVICE static int32 slots(const PointsParams& p) {
    return (p.queries * int32(p.points.value) - 1) / PIECE + 1;
  }

  DEVICE void begin(const PointsParams& p, const Share& share) {
    const Entry* list = p.entries + share.at(p, 1, 0) * (p.queries * int32(p.points.value));
    next_bucket =
        share.run < slots(p) ? load(&list[share.run * PIECE].bucket) : share.run - slots(p);
  }

  // Returns whether the block has another piece.
  DEVICE bool find(const PointsParams& p, const Share& share, const Levels& levels,
                   const Buckets& buckets) {
    const int32 bucket = next_bucket;
    const bool is_later = share.run < slots(p);
    if (bucket >= buckets.count) return false;
    next_bucket = is_later ? buckets.count : bucket + int32(p.runs.value) - slots(p);
    const int32* starts = p.starts + share.at(p, 1, 0) * p.buckets;
    const uint32 start = load(starts + bucket), size = load(starts + bucket + 1) - start;
    entries = p.entries + share.at(p, 1, 0) * (p.queries * int32(p.points.value)) + start;
    count = size, pieces = (size + PIECE - 1) / PIECE,
    number = is_later ? share.run - start / PIECE : 0;
    int own = 0;
    while (own + 1 < p.shapes.levels && bucket >= buckets.at[own + 1].first) ++own;
    const LevelBuckets cuts = buckets.at[own];
    const int32 row = (bucket - cuts.first) / cuts.x.count, column = bucket - cuts.number(row, 0);
    head = Head(p, share), level = levels.at[own], height = cuts.y.size, width = cuts.x.size;
    top = row * height, left = column * width;
    const Partials partials(p, share, share.channel / SLICE);
    sums = is_later ? partials.of_slot(p, share.run, 0, 0)
                    : partials.of_first_piece(level, cuts, row, column, 0, 0);
    channel = p.first_channel + share.channel,
    grad = p.grad + share.at(p, rows_of(p), 0) * p.channels;
    pitch = is_later ? BUCKET_WIDTH + 1 : cuts.sums_across(level);
    out = p.out + share.at(p, p.pixels, level.start) * p.channels;
    return !is_later || (number > 0 && number < pieces);
  }

  DEVICE uint32 index(int round) const {
    return ((round * WARPS + threadIdx.x / WARP) * pieces + number) * WARP + threadIdx.x % WARP;
  }
};

// Sorts the points of a piece by cell. A group's four cells are consecutive.
DEVICE void sort_piece(const PointsParams& p, const Piece& piece, Shared& shared) {
  int32 rows[ROUNDS], places[ROUNDS];
  Location locations[ROUNDS];
  WEIGHT weights[ROUNDS];
  const auto is_real = [&](int round) { return piece.index(round) < uint32(piece.count); };
#pragma unroll
  for (int n = 0; n < ROUNDS; ++n) {
    rows[n] = load_or_zero<1>(&piece.entries[piece.index(n)].number, is_real(n))[0];
  }
#pragma unroll
  for (int n = 0; n < ROUNDS; ++n) {
    int32 query = rows[n];
    const int32 point = p.points.divmod(query);
    locations[n] = piece.head.location(p, query, point),
    weights[n] = piece.head.weight(p, query, point);
    if (!COLUMNS) rows[n] = query;
  }
  shared.ranks.clear();
#pragma unroll
  for (int n = 0; n < ROUNDS; ++n) {
    if (!__any_sync(ALL_LANES, is_real(n))) break;
    const Point place = locate(locations[n], piece.level);
    const uint32 x = uint32(place.x.low + 1 - piece.left) % BUCKET_WIDTH;
    const uint32 y = uint32(place.y.low + 1 - piece.top) % BUCKET_HEIGHT;
    const int cell = (y / 2 * QUADS_ACROSS + x / 2) * 4 + y % 2 * 2 + x % 2;
    const Real weight = convert<Real>(weights[n]);
    shared.terms[n * THREADS + threadIdx.x] = {
        weight * place.y.weight(0), weight * place.y.weight(1), place.x.fraction, rows[n]};
    places[n] = shared.ranks.count(is_real(n), cell, lanes_alike<CELL_BITS>(cell)) * CELLS + cell;
  }
  __syncthreads();
  shared.ranks.scan(shared.sizes);
#pragma unroll
  for (int n = 0; n < ROUNDS; ++n) {
    if (!is_real(n)) break;
    shared.order[shared.ranks.own()[uint32(places[n]) % CELLS] + uint32(places[n]) / CELLS] =
        n * THREADS + threadIdx.x;
  }
  __syncthreads();
}

// Adds a group's points into its 3 × 3 pixels.
DEVICE void sum_cells(const GRAD* grad, int32 step, const Shared& shared, Sums (&sums)[3][3]) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int cell = threadIdx.x / LANES * 4 + corner;
    const int begin = shared.ranks.of_warp[0][cell], end = begin + shared.sizes[cell];
#pragma unroll 1
    for (int first = begin; first < end; first += UNROLL) {
      Term terms[UNROLL];
      Pack<GRAD, WIDTH> rows[UNROLL];
#pragma unroll
      for (int n = 0; n < UNROLL; ++n) {
        terms[n] = shared.terms[shared.order[n ? lesser(first + n, end - 1) : first]];
        rows[n] = load_pack<WIDTH>(row_of(grad, terms[n].row, step));
      }
#pragma unroll
      for (int n = 0; n < UNROLL; ++n) {
        const auto [upper, lower, across, row] = terms[n];
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) {
          const Real weight = (tap / 2 ? lower : upper) * (tap % 2 ? across : 1 - across);
          Sums& kept = sums[corner / 2 + tap / 2][corner % 2 + tap % 2];
          Sums more = kept;
          add_scaled(more, weight, convert_pack<Real>(rows[n]));
          kept = n == 0 || first + n < end ? more : kept;
        }
      }
    }
  }
}

// Adds each group's last column of pixels to the next group's first, and then likewise the rows.
DEVICE void join_groups(Shared& shared, Sums (&sums)[3][3]) {
  const int group = threadIdx.x / LANES;
  const auto slot = [&](int n, int back) {
    return shared.handed[n][threadIdx.x - back * LANES].at;
  };
  __syncthreads();
#pragma unroll
  for (int y = 0; y < 3; ++y) store_pack(slot(y, 0), sums[y][2]);
  __syncthreads();
#pragma unroll
  for (int y = 0; y < 3; ++y) {
    if (group % QUADS_ACROSS) add_scaled(sums[y][0], 1, read_pack<WIDTH>(slot(y, 1)));
  }
#pragma unroll
  for (int x = 0; x < 3; ++x) store_pack(slot(3 + x, 0), sums[2][x]);
  __syncthreads();
#pragma unroll
  for (int x = 0; x < 3; ++x) {
    if (group >= QUADS_ACROSS)
      add_scaled(sums[0][x], 1, read_pack<WIDTH>(slot(3 + x, QUADS_ACROSS)));
  }
}

// Writes the pixels that a group has joined: its first 2 × 2, and at the bucket's ends the rest.
DEVICE void write_pixels(const PointsParams& p, const Piece& piece, int32 channel, int32 step,
                         const Sums (&sums)[3][3]) {
  const int group = threadIdx.x / LANES;
#pragma unroll
  for (int n = 0; n < 9; ++n) {
    const uint32 y = group / QUADS_ACROSS * 2 + n / 3, x = group % QUADS_ACROSS * 2 + n % 3;
    const uint32 row = piece.top + y - 1, column = piece.left + x - 1;
    const bool is_own = (n / 3 < 2 || y == BUCKET_HEIGHT) && (n % 3 < 2 || x == BUCKET_WIDTH);
    const bool is_reached = y <= piece.height && row < uint32(piece.level.height) &&
                            x <= piece.width && column < uint32(piece.level.width);
    if (!is_own || !is_reached) continue;
    if (is_whole(piece.pieces, y, x, piece.height, piece.width)) {
      VALUE* out = row_of(piece.out + channel, row * piece.level.width + column, step);
      write_gradient(p, out, sums[n / 3][n % 3]);
    } else {
      store_pack(row_of(piece.sums + channel % SLICE, y * piece.pitch + x, ROW),
                 sums[n / 3][n % 3]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) points_pieces(const PointsParams p) {
  __shared__ Levels levels;
  __shared__ Buckets buckets;
  __shared__ Piece piece;
  __shared__ Shared shared;
  const Share share(p, true);
  if (threadIdx.x == 0) piece.begin(p, share);
  levels.read(p);
  buckets.cut(p, levels);
  while (__syncthreads_or(threadIdx.x == 0 && piece.find(p, share, levels, buckets))) {
    sort_piece(p, piece, shared);
    const int32 channel = piece.channel + threadIdx.x % LANES * WIDTH,
                step = int32(p.heads.value) * p.channels;
    Sums sums[3][3] = {};
    sum_cells(piece.grad + lesser(channel, p.channels - WIDTH), step, shared, sums);
    join_groups(shared, sums);
    if (channel < p.channels) write_pixels(p, piece, channel, step, sums);
    if (!STRIDES) return;
    __syncthreads();
  }
}

// Writes a pixel's gradient to `out`, unless a piece has done so.
DEVICE void merge_pixel(const PointsParams& p, const Partials& partials, const int32* starts,
                        const Level level, const LevelBuckets cuts, uint32 pixel, VALUE* out) {
  const uint32 y = pixel / level.width, x = pixel - y * level.width;
  Sums total = {};
#pragma unroll 1
  for (uint32 row = cuts.y.bucket(y); row <= cuts.y.bucket(y + 1); ++row) {
#pragma unroll 1
    for (uint32 column = cuts.x.bucket(x); column <= cuts.x.bucket(x + 1); ++column) {
      const int down = y + 1 - row * cuts.y.size, across = x + 1 - column * cuts.x.size;
      const uint32 start = load(starts + cuts.number(row, column));
      const int32 pieces =
          (load(starts + cuts.number(row, column) + 1) - start + PIECE - 1) / PIECE;
      if (is_whole(pieces, down, across, cuts.y.size, cuts.x.size)) return;
      add_scaled(total, 1,
                 load_pack<WIDTH>(partials.of_first_piece(level, cuts, row, column, down, across)));
#pragma unroll 1
      for (int32 first = 1; first < pieces; first += 8) {
        Sums sums = {};
#pragma unroll
        for (int n = first; n < first + 8; ++n) {
          const Real* later = partials.of_slot(p, start / PIECE + n, down, across);
          add_scaled(sums, 1, load_or_zero<WIDTH>(later, n < pieces));
        }
        add_scaled(total, 1, sums);
      }
    }
  }
  write_gradient(p, out, total);
}

// Left to itself, the compiler would spill a convolution's to fit more blocks.
extern "C" __global__ void __launch_bounds__(THREADS, COLUMNS ? 6 : 0)
    points_merge(const PointsParams p) {
  __shared__ Levels levels;
  __shared__ Buckets buckets;
  levels.read(p);
  buckets.cut(p, levels);
  const Share share(p);
  const Partials partials(p, share, share.channel / SLICE);
  const int32* starts = p.starts + share.at(p, 1, 0) * p.buckets;
  const int32 channel = p.first_channel + share.channel;
  // The coarse levels come last and have the most pieces, so they start first.
  int32 pixel = p.pixels - 1 - (share.run * MERGED * GROUPS + int32(threadIdx.x / LANES));
#pragma unroll 1
  for (int round = 0; round < MERGED && pixel >= 0 && channel < p.channels;
       ++round, pixel -= GROUPS) {
    int own = 0;
    while (own + 1 < p.shapes.levels && pixel >= levels.at[own + 1].start) ++own;
    VALUE* out = p.out + share.at(p, p.pixels, pixel) * p.channels + channel;
    if (levels.are_wrong) {
      store_pack(out, filled_pack<WIDTH>(not_a_number<VALUE>()));
    } else {
      merge_pixel(p, partials, starts, levels.at[own], buckets.at[own],
                  pixel - levels.at[own].start, out);
    }
  }
}
