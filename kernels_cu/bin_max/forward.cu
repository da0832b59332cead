// out[k,c,i,j] = max x[n,c,y,x] over bin (i, j), or 0 if empty: (N, C, H, W) to (K, C, PH, PW).
//
// A thread owns one bin in OWNED channels: one vector if CHANNELS_LAST, else separate planes.
//
// Macros, from plan_forward in _cuda/bin_max.py, beside those two and bin_max.cuh's:
//   ELEMENT, INDEX, OFFSET  the types of the map and `out`, of `argmax`, and of an index into them
//   WRITES_ARGMAX, THREADS  whether `argmax` is wanted, and the threads of a block
#include "bin_max.cuh"
#include "../common/maximum.cuh"

struct BinMaxParams {
  BinGrid grid;
  const ELEMENT* map;
  ELEMENT* out;   // or null
  INDEX* argmax;  // shaped as `out`, if WRITES_ARGMAX: flat over (N, H, W), or -1
  Divisor bins_x, bins_y, packs;
  int64 count;
};

using Best = Maximum<ELEMENT, OFFSET>;
constexpr int WIDTH = CHANNELS_LAST ? OWNED : 1;

DEVICE Pack<Best, OWNED> read_pixel(const BinMaxParams& p, int32 image, OFFSET pixel,
                                    OFFSET channel) {
  const OFFSET channels = OFFSET(p.grid.channels), plane = OFFSET(p.grid.height) * p.grid.width;
  const OFFSET index = image * plane + pixel;
  Pack<Best, OWNED> best;
#pragma unroll
  for (int first = 0; first < OWNED; first += WIDTH) {
    const OFFSET offset =
        CHANNELS_LAST ? index * channels + channel
                      : (image * channels + lesser(channel + first, channels - 1)) * plane + pixel;
    const auto values = load_pack<WIDTH>(p.map + offset);
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) best[first + c] = Best::of(values[c], index);
  }
  return best;
}

DEVICE Pack<Best, OWNED> search_bin(const BinMaxParams& p, int32 box, int32 i, int32 j,
                                    OFFSET channel) {
  const auto [corners, map_index] = p.grid.boxes.upright(box);
  const int32 image = map_index.image;
  const BinAxis across = p.grid.across(corners), down = p.grid.down(corners);
  const int32 left = across.begin(j), right = across.end(j), top = down.begin(i),
              bottom = down.end(i);
  if (image < 0 || left >= right || top >= bottom) {
    return filled_pack<OWNED>(
        Best::of(image < 0 ? not_a_number<ELEMENT>() : convert<ELEMENT>(0), -1));
  }
  auto best = read_pixel(p, image, OFFSET(top) * p.grid.width + left, channel);
  for (int32 y = top; y < bottom; ++y) {
#pragma unroll 2
    for (int32 x = left; x < right; ++x) {
      const auto later = read_pixel(p, image, OFFSET(y) * p.grid.width + x, channel);
#pragma unroll
      for (int c = 0; c < OWNED; ++c) best[c].absorb(later[c]);
    }
  }
  return best;
}

extern "C" __global__ void __launch_bounds__(THREADS) bin_max_forward(const BinMaxParams p) {
  const OFFSET channels = OFFSET(p.grid.channels), bins = OFFSET(p.grid.bins_y) * p.grid.bins_x;
  for (OFFSET item = OFFSET(blockIdx.x) * THREADS + threadIdx.x; item < OFFSET(p.count);
       item += OFFSET(gridDim.x) * THREADS) {
    OFFSET box = item, channel = 0;
    if (CHANNELS_LAST) channel = p.packs.divmod(box) * OWNED;
    const int32 j = int32(p.bins_x.divmod(box)), i = int32(p.bins_y.divmod(box));
    if (!CHANNELS_LAST) channel = p.packs.divmod(box) * OWNED;
    const auto best = search_bin(p, int32(box), i, j, channel);

#pragma unroll
    for (int first = 0; first < OWNED; first += WIDTH) {
      if (channel + first >= channels) break;
      const OFFSET offset =
          CHANNELS_LAST ? item * OWNED
                        : (box * channels + channel + first) * bins + OFFSET(i) * p.grid.bins_x + j;
      Pack<ELEMENT, WIDTH> values;
      Pack<INDEX, WIDTH> argmax;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        values[c] = best[first + c].result();
        argmax[c] = INDEX(best[first + c].argmax);
      }
      if (!WRITES_ARGMAX || p.out) store_pack(p.out + offset, values);
      if (WRITES_ARGMAX) store_pack(p.argmax + offset, argmax);
    }
  }
}
