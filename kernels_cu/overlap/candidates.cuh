// Holds what the kernels of NMS share. A box's *rank* is its position in order of falling score.
//
// Ranks are taken in strips. Within one, a box *clashes* with each better box of its group that it
// overlaps too much. Its clashes are a list of entries: which word of 32 ranks, from 1, and the
// bits of that word. The *near* ones, which are in its own chunk, fill the first slots, and the
// *far* ones follow.
//
// Macros: those of overlap.cuh, and
//   CHUNK    ranks that the sweep settles at once
//   THREADS  of a block
#pragma once

#include "overlap.cuh"

constexpr int NEAR_SLOTS = CHUNK / WARP, SLOT_STEP = 2 * CHUNK;
// A box's state is its number of near entries, plus FAR for each far one, plus DROPPED if it is.
constexpr uint32 FAR = 1 << 8, DROPPED = 1 << 30;

constexpr double SLACK = 0x1p-7;  // as in _core/overlap.py

using Bounds = Pack<float, 4>;  // the least x and y, then the greatest
using Entry = Pack<uint32, 2>;

struct Candidates {
  StridedArray boxes, scores, groups;  // groups.first can be null
  uint64* sorted_keys;                 // (K) the scores' keys, sorted tile by tile
  int32* sorted_boxes;                 // (K) and whose they are
  int32* box_of_rank;                  // (K)
  Real* records;                       // (K, FIELDS) by rank, as are the next four
  float* bounds;                       // (K, 4)
  float* cores;        // (K, 4) the part of its bounds that a clashing box must reach
  uint64* group_keys;  // (K)
  uint32* states;      // (K)
  int32* kept_ranks;   // (K)
  uint32* entries;     // (the strip's slots, CHUNK, 2)
  int64* kept;         // (size)
  int64* found;        // () how many have been kept so far, at most `size`
  Constant threshold;
  int32 count, size, turn, keeps_bad;
  int32 start, stop;  // the strip

  // Returns a box's first slot. A strip's chunk n has (n + 1) * NEAR_SLOTS of them, SLOT_STEP
  // apart.
  DEVICE uint32* slots_of(int32 chunk, int32 box) const {
    return entries + (chunk * (chunk + 1) / 2 * NEAR_SLOTS * SLOT_STEP + 2 * box);
  }
  DEVICE int32 found_before() const { return start ? int32(*found) : 0; }
};

constexpr uint64 TOP_BIT = 1ull << 63, NAN_KEY = 0x000fffffffffffffull;  // which +inf also has

// Returns keys that fall as the numbers in rows `row_of(0)` and on rise. Equal numbers, such as the
// two zeros, have equal keys. `has_nan` is set if one is NaN.
template <int count, typename Row>
DEVICE Pack<uint64, count> keys_of(const StridedArray& rows, Row row_of, bool& has_nan) {
  const auto address_of = [&](int n) { return rows.first + row_of(n) * rows.row_stride; };
  Pack<uint64, count> keys;
  has_nan = false;
  if (rows.type == TYPE_INT64 || rows.type == TYPE_UINT64) {  // which a double would round
    const uint64 flip = rows.type == TYPE_INT64 ? ~TOP_BIT : ~0ull;
#pragma unroll
    for (int n = 0; n < count; ++n) keys[n] = load_unaligned<uint64>(address_of(n)) ^ flip;
    return keys;
  }
  const auto numbers = load_reals<double, count>(address_of, rows.type);
#pragma unroll
  for (int n = 0; n < count; ++n) {
    const uint64 bits = numbers[n] == 0 ? 0 : bit_cast<uint64>(numbers[n]);
    has_nan |= numbers[n] != numbers[n];
    keys[n] = numbers[n] != numbers[n] ? NAN_KEY : bits & TOP_BIT ? bits : ~(bits | TOP_BIT);
  }
  return keys;
}
