// Turns each box into its frame and its bounds, once for every bin and tile. A thread owns a box.
#include "warp.cuh"

struct PrepareParams {
  Warp warp;
  void* frames;   // (K,) of Frame
  int32* bounds;  // (K, 4)
  BoxExtras extras;
};

extern "C" __global__ void __launch_bounds__(THREADS) warp_prepare(const PrepareParams p) {
  static_assert(sizeof(Frame) <= FRAME_BYTES);
  for (int64 box = int64(blockIdx.x) * THREADS + threadIdx.x; box < p.warp.boxes.count;
       box += int64(gridDim.x) * THREADS) {
    Rectangle around;
    static_cast<Frame*>(p.frames)[box] = prepare(p.warp, int32(box), p.extras, around);
    // A sample touches the pixels within 1 of it, or is clamped to the map from within the margin.
    around = around.grown(greater(margin_of(p.warp), Real(1)));
    const auto pixel = [](Real at) { return int32(clamp(at, Real(-0x1p25), Real(0x1p25))); };
    store_pack(p.bounds + 4 * box,
               Pack<int32, 4>{pixel(round_up(around.left)), pixel(round_up(around.top)),
                              pixel(round_down(around.right)), pixel(round_down(around.bottom))});
  }
}
