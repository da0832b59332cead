// Lists the clashes within a strip, and drops its boxes that clash with one kept in an earlier
// strip.
//
// A block owns THREADS ranks of the strip and as many better boxes, and a thread one of the ranks.
// It tests bounds first, and computes an overlap only where they meet.
//
// Macros: those of candidates.cuh.
#include "candidates.cuh"

// Bit n is set if others[n] meets `own`. Subtractions run at twice the rate of comparisons.
DEVICE uint32 meeting(const Bounds& own, const Bounds* others) {
  uint32 apart = 0;
#pragma unroll
  for (int n = WARP - 1; n >= 0; --n) {
    const Bounds other = read_pack<4>(others[n].at);
    const auto gap = [](float high, float low) { return bit_cast<uint32>(high - low); };
    const uint32 signs = gap(other[2], own[0]) | gap(other[3], own[1]) | gap(own[2], other[0]) |
                         gap(own[3], other[1]);
    apart = __funnelshift_r(signs, apart, 31);
  }
  return ~apart;
}

extern "C" __global__ void __launch_bounds__(THREADS) find_clashes(const Candidates p) {
  static_assert(CHUNK % THREADS == 0);
  alignas(16) __shared__ Bounds bounds[THREADS];
  alignas(16) __shared__ Record records[THREADS];
  __shared__ uint64 groups[THREADS];
  const int32 thread = threadIdx.x, found = p.found_before();
  if (found == p.size) return;
  const Real threshold = p.threshold.as<Real>();
  // The strip's triangle of tiles is folded into a rectangle. The kept boxes' tiles follow.
  const int32 tiles = (p.stop - p.start - 1) / THREADS + 1, folded = tiles / 2 + 1;
  const int32 blocks = tiles * (folded + (found + THREADS - 1) / THREADS);
  for (int32 block = blockIdx.x; block < blocks; block += gridDim.x) {
    int32 down = block % tiles, across = block / tiles;
    const bool is_within = across < folded;
    if (is_within) {
      if (2 * across == tiles && down < across) continue;  // the fold has these twice
      const int32 other = down >= across ? down - across : down - across + tiles;
      across = lesser(down, other), down = greater(down, other);
    }
    const int32 first = is_within ? p.start + across * THREADS : (across - folded) * THREADS;
    const int32 rank = p.start + down * THREADS + thread, own = lesser(rank, p.stop - 1);
    int32 better = lesser(first + thread, (is_within ? p.stop : found) - 1);
    if (!is_within) better = load(p.kept_ranks + better);

    const Record box = load_pack<FIELDS>(p.records + int64(own) * FIELDS);
    const Bounds core = load_pack<4>(p.cores + int64(own) * 4);
    const uint64 group = load(p.group_keys + own);
    const Bounds better_bounds = load_pack<4>(p.bounds + int64(better) * 4);
    const Record better_box = load_pack<FIELDS>(p.records + int64(better) * FIELDS);
    const uint64 better_group = load(p.group_keys + better);
    __syncthreads();
    store_pack(bounds[thread].at, better_bounds);
    store_pack(records[thread].at, better_box);
    groups[thread] = better_group;
    __syncthreads();

    const int32 columns = rank < p.stop ? lesser((is_within ? rank : found) - first, THREADS) : 0;
    for (int32 left = 0; left < columns; left += WARP) {
      uint32 near = meeting(core, bounds + left), clashes = 0;
      if (columns - left < WARP) near &= (1u << (columns - left)) - 1;
      for (; near; near &= near - 1) {
        const int32 bit = __ffs(near) - 1;
        if (groups[left + bit] != group) continue;
        const Record other = read_pack<FIELDS>(records[left + bit].at);
        if (!is_bad(other) && !is_bad(box) && overlap(other, box, false) > threshold) {
          clashes |= 1u << bit;
        }
      }
      if (!clashes) continue;
      if (!is_within) {
        atomicOr(p.states + rank, DROPPED);
        break;
      }
      const bool is_near = across / (CHUNK / THREADS) == down / (CHUNK / THREADS);
      const uint32 state = atomicAdd(p.states + rank, is_near ? 1 : FAR);
      const int32 slot = is_near ? state % FAR : NEAR_SLOTS + state % DROPPED / FAR;
      uint32* slots = p.slots_of((rank - p.start) / CHUNK, (rank - p.start) % CHUNK);
      store_pack(slots + slot * SLOT_STEP,
                 Entry{uint32(across * THREADS + left) / WARP + 1, clashes});
    }
  }
}
