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

DEVICE Batch load_batch(const uint32* slots, int32 count) {
  Batch batch;
#pragma unroll
  for (int n = 0; n < BATCH; ++n) batch[n] = load_or_zero<2>(slots + n * SLOT_STEP, n < count);
  return batch;
}

DEVICE bool meets(const Batch& batch, const uint32* kept_bits) {
  uint32 hits = 0;
#pragma unroll
  for (int n = 0; n < BATCH; ++n) hits |= batch[n][1] & kept_bits[batch[n][0]];
  return hits;
}

// Returns whether any of `count` entries, of which `first` holds the first, names a kept box.
DEVICE bool meets_any(const Batch& first, const uint32* slots, int32 count,
                      const uint32* kept_bits) {
  bool is_met = meets(first, kept_bits);
#pragma unroll 1
  for (int32 n = BATCH; n < count && !is_met; n += BATCH) {
    is_met = meets(load_batch(slots + n * SLOT_STEP, count - n), kept_bits);
  }
  return is_met;
}

extern "C" __global__ void __launch_bounds__(THREADS) sweep_strip(const Candidates p) {
  static_assert(THREADS == CHUNK && STRIP % CHUNK == 0);
  // A pass reads one copy and writes the other, so they are equal once a chunk is settled. Word 0
  // is what an absent entry reads.
  __shared__ uint32 kept_bits[2][1 + STRIP / WARP];
  const int32 thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
  const auto state_of = [&](int32 rank) { return rank < p.stop ? load(p.states + rank) : DROPPED; };
  if (thread < 2) kept_bits[thread][0] = 0;
  __syncthreads();
  int32 found = p.found_before();
  uint32 next_state = state_of(p.start + thread);
  for (int32 chunk = 0; p.start + chunk * CHUNK < p.stop && found < p.size; ++chunk) {
    const int32 rank = p.start + chunk * CHUNK + thread, first_word = 1 + chunk * NEAR_SLOTS;
    bool is_left = next_state < DROPPED;
    const uint32 state = is_left ? next_state : 0;
    const int32 near_count = state % FAR, far_count = state / FAR;
    const uint32 *near_slots = p.slots_of(chunk, thread),
                 *far_slots = near_slots + NEAR_SLOTS * SLOT_STEP;
    const Batch far = load_batch(far_slots, far_count), near = load_batch(near_slots, near_count);
    const int32 box = load_or_zero<1>(p.box_of_rank + rank, is_left)[0];
    next_state = state_of(rank + CHUNK);
    is_left &= !meets_any(far, far_slots, far_count, kept_bits[0]);

    bool is_kept = is_left, has_changed = true;
    uint32 warp_bits;
    for (int copy = 0;; copy ^= 1) {
      warp_bits = __ballot_sync(ALL_LANES, is_kept);
      if (lane == 0) kept_bits[copy][first_word + warp] = warp_bits;
      if (!__syncthreads_or(has_changed)) break;
      const bool was_kept = is_kept;
      if (is_left && near_count)
        is_kept = !meets_any(near, near_slots, near_count, kept_bits[copy]);
      has_changed = is_kept != was_kept;
    }

    const int32 own = lane < NEAR_SLOTS ? __popc(kept_bits[0][first_word + lane]) : 0;
    const int32 sums = running_sum(own);
    const int32 place = found + __shfl_sync(ALL_LANES, sums, warp) - __popc(warp_bits >> lane);
    found = lesser(found + __shfl_sync(ALL_LANES, sums, WARP - 1), p.size);
    if (is_kept && place < p.size) p.kept_ranks[place] = rank, p.kept[place] = box;
  }
  __syncthreads();  // all have read the count that this replaces
  if (thread == 0) *p.found = found;
  if (p.stop < p.count) return;
  for (int32 place = found + thread; place < p.size; place += THREADS) p.kept[place] = -1;
}
