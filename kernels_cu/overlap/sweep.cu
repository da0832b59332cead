// Keeps each box of a strip that clashes with no kept box, and appends it to `kept`.
//
// One block takes a chunk at a time, and a thread owns one rank. Far clashes are with boxes that
// are settled. For the near ones, each pass is right for one more link of every chain of clashes,
// and a pass that changes nothing is right.
//
// Macros: those of candidates.cuh, with THREADS equal to CHUNK, and
//   STRIP  the most ranks of a strip
#include "../common/collective.cuh"
#include "candidates.cuh"

constexpr int BATCH = 4;  // entries that are loaded together
using Batch = Pack<Entry, BATCH>;

DEVICE Batch load_batch(const Candidates& p, int32 rank, int32 slot, int32 end) {
  Batch batch;
#pragma unroll
  for (int n = 0; n < BATCH; ++n)
    batch[n] = load_or_zero<2>(p.entry(slot + n, rank), slot + n < end);
  return batch;
}

// `batch` holds the first entries of the slots from `slot` to `end`.
DEVICE bool meets_kept(const Candidates& p, const uint32* kept_bits, int32 rank, Batch batch,
                       int32 slot, int32 end) {
  while (true) {
    uint32 hits = 0;
#pragma unroll
    for (int n = 0; n < BATCH; ++n) {
      if (batch[n][1]) hits |= batch[n][1] & kept_bits[batch[n][0]];
    }
    slot += BATCH;
    if (hits || slot >= end) return hits;
    batch = load_batch(p, rank, slot, end);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sweep_strip(const Candidates p) {
  static_assert(THREADS == CHUNK && STRIP % CHUNK == 0);
  __shared__ uint32 kept_bits[STRIP / WARP];
  const int32 thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
  const auto state_of = [&](int32 rank) { return rank < p.stop ? load(p.states + rank) : DROPPED; };
  int32 found = p.found_before();
  uint32 next_state = state_of(p.start + thread);
  for (int32 first = p.start; first < p.stop && found < p.size; first += CHUNK) {
    const int32 rank = first + thread;
    const uint32 state = next_state;
    bool is_left = state < DROPPED;
    const int32 near_end = is_left ? state % FAR : 0;
    const int32 far_end = NEAR_SLOTS + (is_left ? state / FAR : 0);
    const Batch far = load_batch(p, rank, NEAR_SLOTS, far_end);
    const Batch near = load_batch(p, rank, 0, near_end);
    const int32 box = load_or_zero<1>(p.box_of_rank + rank, is_left)[0];
    next_state = state_of(rank + CHUNK);
    is_left = is_left && !meets_kept(p, kept_bits, rank, far, NEAR_SLOTS, far_end);

    uint32* chunk_bits = kept_bits + (first - p.start) / WARP;
    bool is_kept = is_left, has_changed;
    uint32 warp_bits;
    do {
      warp_bits = __ballot_sync(ALL_LANES, is_kept);
      if (lane == 0) chunk_bits[warp] = warp_bits;
      __syncthreads();
      const bool was_kept = is_kept;
      if (is_left && near_end) is_kept = !meets_kept(p, kept_bits, rank, near, 0, near_end);
      has_changed = __syncthreads_or(is_kept != was_kept);
    } while (has_changed);

    const int32 sums = running_sum(lane < NEAR_SLOTS ? __popc(chunk_bits[lane]) : 0);
    const int32 place = found + __shfl_sync(ALL_LANES, sums, warp) - __popc(warp_bits >> lane);
    found = lesser(found + __shfl_sync(ALL_LANES, sums, WARP - 1), p.size);
    if (is_kept && place < p.size) p.kept_ranks[place] = rank, p.kept[place] = box;
  }
  __syncthreads();  // all have read the count that this replaces
  if (thread == 0) *p.found = found;
  if (p.stop < p.count) return;
  for (int32 place = found + thread; place < p.size; place += THREADS) p.kept[place] = -1;
}
