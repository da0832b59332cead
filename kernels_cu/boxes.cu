// Normalises the boxes of an engine that has no kernel of its own for each box.
#include "normalise.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) normalise_boxes(const NormaliseParams p) {
  normalise(p, [](int32, const Pack<REAL, NUMBERS>&, int32) {});
}
