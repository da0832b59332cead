// out[k,c,i,j] = Σy Σx wy[y] · wx[x] · x[n, (c·GH + i·GH / PH)·GW + j·GW / PW, y, x], from
// (N, C_out·GH·GW, H, W) to (K, C_out, PH, PW).
//
// pool_staged: a block copies one stack of DEPTH planes of one image into shared memory, or with a
//              DEPTH of 1 a few neighbouring planes, and pools them for some of the boxes. A thread
//              owns one bin of one stack at a time. The map has its channels first.
// pool_direct: for planes too large or too sparsely read to copy. A team of threads owns an output
//              and shares out its rows; a team is one thread unless there are few, large bins.
//
// Macros, from plan_staged and plan_direct in _cuda/planes.py, beside DEPTH and planes.cuh's:
//   FEATURE, RESULT           the types of the map and the output
//   STAGING_LOADS             loads that a thread has in flight while it copies a stack
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "planes.cuh"
#include "../boxes/tiles.cuh"

struct PlanesForwardParams {
  TileLists lists;  // if staged: a tile is an image, and a slab one turn at some planes
  int64 first_block;
  Planes planes;
  const FEATURE* x;  // (N, C, H, W)
  RESULT* out;       // (K, C_out, PH, PW)
  int64 count;       // of the outputs, unless staged
  int32 turns;       // blocks that stage the same planes, and take turns at their bins
  int32 shift;       // log2 of the stacks in a block if staged, else of the threads in a team
};

// Returns where the first of `count` stacks starts in `staged`. A stack's planes are innermost.
DEVICE const FEATURE* stage(const Planes& planes, const FEATURE* image, const Stack<DEPTH>& stack,
                            int count, FEATURE* staged) {
  const int pixels = planes.height * planes.width;
  const FEATURE* first = image + OFFSET(stack.first_channel) * pixels;
  if constexpr (DEPTH == 1) {
    const int phase = phase_of(first);
    copy_run<FEATURE, THREADS>(staged + phase, first, count * pixels, phase, threadIdx.x);
    return staged + phase;
  } else {
    constexpr int AHEAD = STAGING_LOADS / DEPTH;
    const FEATURE* sources[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      sources[d] = first + OFFSET(lesser(d, stack.planes - 1)) * stack.channel_step * pixels;
    }
#pragma unroll 1
    for (int pixel = threadIdx.x; pixel < pixels; pixel += AHEAD * THREADS) {
      Pack<FEATURE, DEPTH> values[AHEAD];
#pragma unroll
      for (int n = 0; n < AHEAD * DEPTH; ++n) {
        const uint32 at = lesser(pixel + n / DEPTH * THREADS, pixels - 1);
        values[n / DEPTH][n % DEPTH] = load(sources[n % DEPTH] + at);
      }
#pragma unroll
      for (int n = 0; n < AHEAD; ++n) {
        const int at = pixel + n * THREADS;
        if (at < pixels) store_pack(staged + at * DEPTH, values[n]);
      }
    }
    return staged;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    pool_staged(const PlanesForwardParams p) {
  extern __shared__ __align__(16) uint8 shared_bytes[];
  const Planes& planes = p.planes;
  const int shift = DEPTH == 1 ? p.shift : 0, own = threadIdx.x & ((1 << shift) - 1);
  const int pixels = planes.height * planes.width, at_once = THREADS >> shift;

  const Tile tile = Tile::of(p.lists, p.first_block);
  // The last planes go first, since a transposition leaves those in L2.
  const int32 slab = int32(p.lists.slabs.value) - 1 - tile.slab;
  const int32 turn = p.turns == 1 ? 0 : slab % p.turns;
  const int32 first_stack = (p.turns == 1 ? slab : slab / p.turns) << shift;
  const int count = DEPTH == 1 ? lesser(planes.channels - first_stack, 1 << shift) : 1;
  const Stack<DEPTH> stack(planes, first_stack + lesser(own, count - 1));
  const Readers& readers = stack.readers;

  const FEATURE* staged =
      stage(planes, p.x + OFFSET(tile.image) * planes.channels * pixels,
            Stack<DEPTH>(planes, first_stack), count, reinterpret_cast<FEATURE*>(shared_bytes)) +
      own * pixels;
  __syncthreads();
  const OFFSET bins = own < count ? OFFSET(tile.box_count) * readers.bins.size() : 0;
#pragma unroll 1
  for (OFFSET index = turn * at_once + (threadIdx.x >> shift); index < bins;
       index += p.turns * at_once) {
    int32 i, j;
    const int32 k = tile.box(p.lists, readers.bins.locate(index, i, j));
    const auto moves = planes.offsets_of(k, readers.channel, i, j);
    const auto [box, map_index] = planes.boxes.upright(k);
    // The first image's blocks also fill in the invalid boxes.
    if (greater(map_index.image, 0) != tile.image) continue;
    const auto pixel = [&](int at) { return read_pack<DEPTH>(staged + at); };
    const auto means = read_staged<DEPTH>(planes.axes(box, moves, i, j), planes.width, pixel);
    RESULT* out = p.out + planes.output_at(k, readers.channel, i, j);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      if (d < stack.planes) {
        out[d * planes.output_step()] =
            convert<RESULT>(map_index.image < 0 ? not_a_number<Real>() : means[d]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) pool_direct(const PlanesForwardParams p) {
  const Planes& planes = p.planes;
  const int team = 1 << p.shift, member = threadIdx.x & (team - 1), teams = THREADS >> p.shift;

  for (int64 first = int64(blockIdx.x) * teams; first < p.count;
       first += int64(gridDim.x) * teams) {
    const OFFSET output = OFFSET(first) + (threadIdx.x >> p.shift);
    Pack<Real, 1> mean{};
    if (output < p.count) {
      OFFSET k = output;
      int32 c = CHANNELS_LAST ? int32(planes.out_channels.divmod(k)) : 0;
      const int32 j = int32(planes.bin_columns.divmod(k)), i = int32(planes.bin_rows.divmod(k));
      if (!CHANNELS_LAST) c = int32(planes.out_channels.divmod(k));
      const auto moves = planes.offsets_of(int32(k), c, i, j);
      const auto [box, map_index] = planes.boxes.upright(int32(k));
      auto axes = planes.axes(box, moves, i, j);
      if (team > 1) {
        const Range rows = axes.down.pixels;
        const int32 band = (greater(rows.size(), 0) + team - 1) >> p.shift;
        axes.down.restrict_to({rows.first + member * band, rows.first + (member + 1) * band});
      }
      mean[0] = not_a_number<Real>();
      if (map_index.image >= 0) {
        const FEATURE* plane = p.x + planes.plane_at(map_index.image, planes.channel_of(c, i, j));
        const auto pixel = [&](OFFSET at) { return load_pack<1>(plane + at); };
        mean = read_bin<1>(axes, planes.width, planes.pixel_stride(), pixel).means;
      }
    }
    if (team > 1) mean = team_sum<THREADS>(mean, team);
    if (output < p.count && member == 0) p.out[output] = convert<RESULT>(mean[0]);
  }
}
