// Describes the work of a block that owns one tile of a map in one slab of channels. tile_lists.cu
// has listed each tile's boxes in ascending order, and has moved the heavy tiles to the front of
// the launch. A block calls Tile::of, adds the boxes that Tile::box names, and writes if
// merge_shares says so.
//
// A very heavy tile is shared by several blocks. Whichever ends last adds up all their sums, always
// in the same order, so the timing of the blocks changes no bit.
#pragma once

#include "boxes.cuh"

struct alignas(16) ListedTile {
  int32 left;
  uint32 top : 28;
  uint32 level : 3;  // within the launch
  uint32 is_heavy : 1;
  int32 image, box_count;
};

// This is share `index` of the `count` into which a heavy tile is cut. An unused one has a count of
// 0.
struct alignas(16) Share {
  int64 tile;
  int32 first_partial;
  int16 index, count;
};

struct TileLists {
  ListedTile* tiles;
  Share* shares;
  int32* boxes;     // (tile_count, capacity)
  int32* arrivals;  // (share_count / 2, slabs): how many blocks of a shared tile have ended
  void* partials;   // (share_count / 2, slabs) of one block's sums
  int64 tile_count;
  int32 share_count;
  int32 capacity;  // 0 if there are no lists: a tile is then a whole map, and tries every box
  int32 box_count;
  Divisor slabs;
};

// Describes a block's work. It lies in shared memory, which leaves the registers to the sums.
struct Tile {
  int32 left, top, image, level, slab;
  int32 box_count;  // of this block; negative if it has no work
  int32 first_entry, entry_step;
  // With more shares than boxes, several blocks each take one portion of a box's bins.
  int32 portion, portions;
  const int32* list;
  Share share;

  // After the shares come all the tiles, from the last to the first. That starts with the coarse
  // levels, whose tiles meet the most boxes.
  static DEVICE Tile of(const TileLists& lists, int64 first_block) {
    int64 block = first_block + blockIdx.x;
    Tile tile;
    tile.slab = int32(lists.slabs.divmod(block));
    const bool is_early = block < lists.share_count;
    const int64 in_turn = lists.tile_count - 1 - (block - lists.share_count);
    tile.share = is_early ? lists.shares[block] : Share{in_turn, 0, 0, 1};
    const ListedTile listed = lists.capacity
                                  ? lists.tiles[tile.share.tile]
                                  : ListedTile{0, 0, 0, 0, int32(in_turn), lists.box_count};
    tile.left = listed.left, tile.top = listed.top;
    tile.image = listed.image, tile.level = listed.level;
    tile.list = lists.boxes + tile.share.tile * lists.capacity;
    tile.box_count = tile.share.count == 0 || is_early != listed.is_heavy ? -1 : listed.box_count;
    tile.first_entry = tile.portion = 0, tile.entry_step = tile.portions = 1;
    if (tile.share.count > 1) {
      const uint32 step = lesser<int32>(tile.share.count, listed.box_count);
      tile.first_entry = uint32(tile.share.index) % step, tile.entry_step = step;
      tile.portion = uint32(tile.share.index) / step,
      tile.portions = uint32(tile.share.count) / step;
      tile.box_count = (listed.box_count - tile.first_entry + step - 1) / step;
    }
    return tile;
  }

  DEVICE bool exists() const { return box_count >= 0; }
  DEVICE uint32 turn() const { return uint32(share.tile) + slab; }

  // Returns box `n` of this block. A list that overflowed continues with every box up to the tile's
  // last, so the caller must skip those on another image or level.
  DEVICE int32 box(const TileLists& lists, int32 n) const {
    const int32 entry = first_entry + n * entry_step, listed = lesser(entry, lists.capacity - 1);
    return lists.capacity ? load(list + listed) + (entry - listed) : entry;
  }
};

// Calls `visit(n)` for each set bit n, in order. One loop serves all the words, so that a thread
// waits only for the lane that has the most bits in all.
template <int count, typename Visit>
DEVICE void for_each_bit(Pack<uint32, count> words, Visit visit) {
#pragma unroll 1
  for (;;) {
    uint32 word = 0;
    int first = 0;
#pragma unroll
    for (int i = count - 1; i >= 0; --i) {
      if (words[i]) word = words[i], first = i;
    }
    if (word == 0) return;
#pragma unroll
    for (int i = 0; i < count; ++i) words[i] = i == first ? word & (word - 1) : words[i];
    visit(first * WARP + __ffs(word) - 1);
  }
}

// Returns whether this block must write the tile, which is then all in `sums`. The whole block
// calls it.
template <int threads, typename T, int count>
DEVICE bool merge_shares(const TileLists& lists, const Tile& tile, Pack<T, count>& sums) {
  const int shares = tile.share.count;
  if (shares == 1) return true;
  constexpr int RUN = count * sizeof(T) < 16 ? count : 16 / sizeof(T);
  using Run = Word<RUN * sizeof(T)>;
  const auto runs = bit_cast<Pack<Run, count / RUN>>(sums);
  const int64 first = tile.share.first_partial * lists.slabs.value + tile.slab;
  const int64 stride = lists.slabs.value * (threads * count / RUN);
  Run* partial = static_cast<Run*>(lists.partials) + first * (threads * count / RUN) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < count / RUN; ++i) partial[tile.share.index * stride + i * threads] = runs[i];

  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicAdd(lists.arrivals + first, 1) == shares - 1;
  if (is_last) __threadfence();
  if (!__syncthreads_or(is_last)) return false;

  sums = {};
#pragma unroll 1
  for (int share = 0; share < shares; ++share, partial += stride) {
#pragma unroll
    for (int i = 0; i < count / RUN; ++i) {
      // This load bypasses L1, which does not see other multiprocessors' writes.
      const auto run = bit_cast<Pack<T, RUN>>(__ldcg(partial + i * threads));
#pragma unroll
      for (int n = 0; n < RUN; ++n) sums[i * RUN + n] += run[n];
    }
  }
  return true;
}
