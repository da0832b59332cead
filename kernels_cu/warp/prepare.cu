// frames (K,), bounds (K, 4) = each box made ready for sampling, and the pixels that it can touch.
// A thread owns a box, which it first normalises. Macros, from plan_prepare in _cuda/warp.py:
// FRAME_BYTES (the room for each Frame), and those of warp.cuh and boxes/normalise.cuh.
#include "../boxes/normalise.cuh"
#include "warp.cuh"

struct PrepareParams {
  NormaliseParams given;
  Warp warp;
  void* frames;   // (K,) of Frame
  int32* bounds;  // (K, 4): the first column and row that a box can touch, and the last
  BoxExtras extras;
};

// Its blocks are few, so one may take all the registers that it can use.
extern "C" __global__ void __launch_bounds__(THREADS, 1) warp_prepare(const PrepareParams p) {
  static_assert(sizeof(Frame) <= FRAME_BYTES);
  const auto write = [&](int32 box, const Pack<Real, NUMBERS>& numbers, int32 image) {
    Rectangle around;
    static_cast<Frame*>(p.frames)[box] = prepare(p.warp, box, numbers, image, p.extras, around);
    // A sample touches the pixels within 1 of it, or is clamped to the map from within the margin.
    around = around.grown(greater(margin_of(p.warp), Real(1)));
    const auto pixel = [](Real at) { return int32(clamp(at, Real(-0x1p25), Real(0x1p25))); };
    store_pack(p.bounds + 4 * int64(box),
               Pack<int32, 4>{pixel(round_up(around.left)), pixel(round_up(around.top)),
                              pixel(round_down(around.right)), pixel(round_down(around.bottom))});
  };
  normalise(p.given, write);
}
