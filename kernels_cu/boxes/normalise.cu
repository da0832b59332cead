// numbers (K, NUMBERS), map_indices (K, 2) = the boxes, and each one's image and level. A thread
// owns a box. Macros: those of normalise.cuh, from plan_upright in _cuda/boxes.py.
#include "normalise.cuh"

struct BoxesParams {
  NormaliseParams given;
};

extern "C" __global__ void __launch_bounds__(THREADS) normalise_boxes(const BoxesParams p) {
  normalise(p.given, [](int32, const Pack<REAL, NUMBERS>&, int32) {});
}
