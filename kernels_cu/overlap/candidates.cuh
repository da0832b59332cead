// What the kernels of one suppression share. A box's *rank* is its place by falling score.
//
// Ranks are taken in strips. Within one, a box *clashes* with each better box of its group that it
// overlaps too much. Its clashes are a list of entries: which word of 32 ranks, and the bits of
// that word. The *near* ones, which are in its own chunk, fill the first slots, and the *far* ones
// follow.
//
// Macros: those of overlap.cuh, and
//   CHUNK    ranks that the sweep settles at once
//   THREADS  of a block
#pragma once

#include "overlap.cuh"

constexpr int NEAR_SLOTS = CHUNK / WARP;
// A box's state is its number of near entries, plus FAR for each far one, plus DROPPED if it is.
constexpr uint32 FAR = 1 << 8, DROPPED = 1 << 30;

constexpr double SLACK = 0x1p-7;  // as in _core/overlap.py

using Bounds = Pack<float, 4>;  // the least x and y, then the greatest
using Entry = Pack<uint32, 2>;

struct Candidates {
  Rows boxes, scores, groups;  // groups.first can be null
  uint64* sorted_keys;         // (K) the scores' keys, sorted tile by tile
  int32* sorted_boxes;         // (K) and whose they are
  int32* box_of_rank;          // (K)
  Real* records;               // (K, FIELDS) by rank, as are the next three
  float* bounds;               // (K, 4)
  uint64* group_keys;          // (K)
  uint32* states;              // (K)
  int32* kept_ranks;           // (K)
  uint32* entries;             // (slots, strip's ranks, 2)
  int64* kept;                 // (size)
  int64* found;                // () how many have been kept so far, at most `size`
  Constant threshold;
  int32 count, size, turn, keeps_bad;
  int32 start, stop;  // the strip

  DEVICE uint32* entry(int32 slot, int32 rank) const {
    return entries + 2 * (slot * (stop - start) + (rank - start));
  }
  DEVICE int32 found_before() const { return start ? int32(*found) : 0; }
};

constexpr uint64 TOP_BIT = 1ull << 63, NAN_KEY = 0x000fffffffffffffull;  // which +inf also has

// A key that falls as the number rises. Equal numbers, such as the two zeros, have equal keys.
DEVICE uint64 key_of(const Rows& rows, int32 row, bool& is_nan) {
  const uint8* address = rows.first + row * rows.row_stride;
  is_nan = false;
  if (rows.type == TYPE_UINT64) return ~load_unaligned<uint64>(address);
  if (rows.type == TYPE_INT64) return ~(load_unaligned<uint64>(address) ^ TOP_BIT);
  const double number =
      rows.is_plain ? load(reinterpret_cast<const Real*>(address)) : load_real(address, rows.type);
  const uint64 bits = number == 0 ? 0 : bit_cast<uint64>(number);
  is_nan = number != number;
  return is_nan ? NAN_KEY : bits & TOP_BIT ? bits : ~(bits | TOP_BIT);
}
