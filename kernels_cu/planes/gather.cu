// grad_x[n,p,y,x] = Σ wy[y] · wx[x] · grad[k,c,i,j] over the outputs that read plane p
// (forward.cu), from (K, C_out, PH, PW) to (N, C, H, W), which has its channels first.
//
// A block owns TILE_HEIGHT x TILE_WIDTH pixels (boxes/tiles.cuh) of one stack of DEPTH planes, and
// a thread one pixel's sums, in registers. In rounds the block works out the weights of ENTRIES
// bins, a thread for each axis, and stages the gradients of those that meet the tile. Bit masks say
// which bins touch each row and column, and a pixel adds those in both, in order.
//
// Macros, from plan_gather in _cuda/planes.py, beside those above and planes.cuh's:
//   GRAD, RESULT              the types of `grad` and `grad_x`
//   LONG_SUMS                 take a step of Kahan's sum after each round
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "planes.cuh"
#include "../boxes/tiles.cuh"

struct GatherParams {
  TileLists lists;
  int64 first_block;
  Planes planes;
  RESULT* grad_x;    // (N, C, H, W)
  const GRAD* grad;  // (K, C_out, PH, PW)
};

constexpr int WORDS = ENTRIES / WARP;
constexpr int RUN = PER_VECTOR<Real>;
static_assert(THREADS == TILE_WIDTH * TILE_HEIGHT && 2 * ENTRIES <= THREADS && DEPTH % RUN == 0);
static_assert(TILE_HEIGHT <= TILE_WIDTH && TILE_WIDTH <= WARP && DEPTH <= WARP);

struct Round {
  // Odd pitches put the entries that a warp reads together in different banks.
  alignas(16) Real gradients[ENTRIES][(DEPTH / RUN | 1) * RUN];
  Real weights[ENTRIES][(TILE_HEIGHT + TILE_WIDTH) | 1];  // on the rows, then on the columns
  OFFSET sources[ENTRIES];                                // of each entry's first gradient
  uint32 touching[2][WORDS][TILE_WIDTH];  // a bit for each entry, on each row and each column
  uint32 meeting[2][WORDS];               // the same, on any

  // Computes the weights of a round's bins. The first 2 * ENTRIES threads call it.
  DEVICE void tabulate(const GatherParams& p, const Tile& tile, const Readers& readers,
                       int64 first_entry) {
    const int entry = threadIdx.x % ENTRIES, lane = threadIdx.x % WARP;
    const bool is_x = threadIdx.x >= ENTRIES;
    uint32 weighted = 0;  // a bit for each pixel
    if (first_entry + entry < int64(tile.box_count) * readers.bins.size()) {
      int32 i, j;
      const int32 k = tile.box(p.lists, readers.bins.locate(first_entry + entry, i, j));
      const auto moves = p.planes.offsets_of(k, readers.channel, i, j);
      const auto [box, map_index] = p.planes.boxes.upright(k);
      const bool is_here = map_index.image == tile.image;
      const auto bin = p.planes.bin(box, is_x ? j : i, is_x ? moves[0] : moves[1], is_x);
      const int32 corner = is_x ? tile.left : tile.top;
      const Range pixels = bin.pixels.within({corner, corner + (is_x ? TILE_WIDTH : TILE_HEIGHT)});
      if (!is_x) sources[entry] = p.planes.output_at(k, readers.channel, i, j);
#pragma unroll 1
      for (int32 pixel = pixels.first; pixel < (is_here ? pixels.end : 0); ++pixel) {
        const Real weight = bin.weight(pixel).value;
        weights[entry][(is_x ? TILE_HEIGHT : 0) + pixel - corner] = weight;
        weighted |= uint32(weight != 0) << (pixel - corner);
      }
    }
    const uint32 own_line = transposed_bits(weighted);
    if (lane < TILE_WIDTH) touching[is_x][entry / WARP][lane] = own_line;
    const uint32 any = __ballot_sync(ALL_LANES, weighted != 0);
    if (lane == 0) meeting[is_x][entry / WARP] = any;
  }

  // Loads the round's gradients. A warp takes every few entries, with its lanes across the planes.
  DEVICE void stage(const GatherParams& p, int planes) {
    constexpr int WARPS = THREADS / WARP, LOADS = ENTRIES / WARPS;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const GRAD* plane = p.grad + lesser(lane, planes - 1) * p.planes.output_step();
    GRAD values[LOADS];
#pragma unroll
    for (int n = 0; n < LOADS; ++n) {
      const int word = n * WARPS / WARP, bit = n * WARPS % WARP + warp;
      const bool meets = (meeting[0][word] & meeting[1][word]) >> bit & 1;
      values[n] = load_or_zero<1>(plane + (meets ? sources[n * WARPS + warp] : 0), meets)[0];
    }
#pragma unroll
    for (int n = 0; n < LOADS; ++n) {
      if (lane < DEPTH) gradients[n * WARPS + warp][lane] = convert<Real>(values[n]);
    }
  }

  // Adds the round to a pixel. No zero weight is applied, so that a NaN stays where it has weight.
  DEVICE void add_to(Pack<Real, DEPTH>& sums, int x, int y) const {
    Pack<uint32, WORDS> words;
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      words[word] = touching[0][word][y] & touching[1][word][x];
    for_each_bit(words, [&](int entry) {
      const Real weight = weights[entry][y] * weights[entry][TILE_HEIGHT + x];
#pragma unroll
      for (int first = 0; first < DEPTH; first += RUN) {
        const auto values = read_pack<RUN>(gradients[entry] + first);
#pragma unroll
        for (int d = 0; d < RUN; ++d) sums[first + d] += weight * values[d];
      }
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    planes_gather(const GatherParams p) {
  __shared__ Tile tile;
  __shared__ Stack<DEPTH> stack;
  __shared__ __align__(16) Round round;
  const Planes& planes = p.planes;
  const int x = threadIdx.x % TILE_WIDTH, y = threadIdx.x / TILE_WIDTH;

  if (threadIdx.x == 0) {
    const Tile found = Tile::of(p.lists, p.first_block);
    stack = Stack<DEPTH>(planes, found.slab), tile = found;
  }
  __syncthreads();
  if (!tile.exists()) return;
  Pack<Real, DEPTH> sums{}, totals{};
  const int64 start = tile.portion * ENTRIES;
  for (int64 first = start; first < int64(tile.box_count) * stack.readers.bins.size();
       first += tile.portions * ENTRIES) {
    if (first > start) __syncthreads();
    if (threadIdx.x < 2 * ENTRIES) round.tabulate(p, tile, stack.readers, first);
    __syncthreads();
    round.stage(p, stack.planes);
    __syncthreads();
    round.add_to(sums, x, y);
    if constexpr (LONG_SUMS) {
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) kahan_add(totals[d], sums[d]);
    }
  }
  if (LONG_SUMS) sums = totals;
  if (!merge_shares<THREADS>(p.lists, tile, sums)) return;

  if (tile.top + y >= planes.height || tile.left + x >= planes.width) return;
  const OFFSET pixels = OFFSET(planes.height) * planes.width, step = stack.channel_step * pixels;
  RESULT* target =
      p.grad_x + ((OFFSET(tile.image) * planes.channels + stack.first_channel) * pixels +
                  OFFSET(tile.top + y) * planes.width + tile.left + x);
  const int count = stack.planes;
#pragma unroll
  for (int d = 0; d < DEPTH; ++d, target += step) {
    if (d < count) *target = convert<RESULT>(sums[d]);
  }
}
