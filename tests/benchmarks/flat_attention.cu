// The baseline for deformable attention, in the design of the extension that it replaces: one
// thread per output channel, geometry in every thread, and atomics in backward.
//
// T is the value's type, and BACKWARD chooses the direction. In backward a head must have 32
// channels, so that a warp adds up a point's own gradients.
#include "../../kernels_cu/common/collective.cuh"

struct FlatAttentionParams {
  const T* value;          // (N, S, M, D)
  const float* locations;  // (N, Q, M, L, P, 2)
  const float* weights;    // (N, Q, M, L, P)
  const T* grad;           // as out
  T* out;                  // (N, Q, M, D)
  float* grad_value;       // zeroed
  float* grad_locations;
  float* grad_weights;
  int32 count, pixels, heads, channels, queries, levels, points;
  int32 sizes[8];
};

DEVICE void accumulate(float* total, float term) {
#ifdef __CUDACC_RTC__
  atomicAdd(total, term);
#else
  *total += term;  // the emulator runs one thread at a time
#endif
}

extern "C" __global__ void flat_attention(const FlatAttentionParams p) {
  const int32 index = blockIdx.x * blockDim.x + threadIdx.x, step = p.heads * p.channels;
  if (index >= p.count) return;
  const float grad = BACKWARD ? convert<float>(p.grad[index]) : 0;
  int32 first = index / step / p.queries * p.pixels * step + index % step;
  int32 sample = index / p.channels * p.levels * p.points;
  float sum = 0;
#pragma unroll
  for (int level = 0; level < 4; ++level) {
    if (level == p.levels) break;
    const int32 height = p.sizes[2 * level], width = p.sizes[2 * level + 1];
    for (int point = 0; point < p.points; ++point, ++sample) {
      const float x = sub(mul(p.locations[2 * sample], float(width)), 0.5f);
      const float y = sub(mul(p.locations[2 * sample + 1], float(height)), 0.5f);
      const float weight = p.weights[sample];
      float mean = 0, x_slope = 0, y_slope = 0;
      if (x >= -1 && y >= -1 && x < width && y < height) {
        const int32 left = floorf(x), top = floorf(y);
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) {
          const int32 row = top + tap / 2, column = left + tap % 2;
          if (row < 0 || row >= height || column < 0 || column >= width) continue;
          const float u = tap % 2 ? x - left : 1 - (x - left),
                      v = tap / 2 ? y - top : 1 - (y - top);
          const int32 at = first + (row * width + column) * step;
          const float pixel = convert<float>(load(p.value + at));
          mean += u * v * pixel;
          x_slope += (tap % 2 ? v : -v) * pixel;
          y_slope += (tap / 2 ? u : -u) * pixel;
          if (BACKWARD) accumulate(p.grad_value + at, u * v * weight * grad);
        }
      }
      sum += weight * mean;
      if (!BACKWARD) continue;
      const auto own = warp_sums(Pack<float, 3>{{x_slope * grad, y_slope * grad, mean * grad}});
      if (threadIdx.x % WARP) continue;
      p.grad_locations[2 * sample] = own[0] * weight * width;
      p.grad_locations[2 * sample + 1] = own[1] * weight * height;
      p.grad_weights[sample] = own[2];
    }
    first += height * width * step;
  }
  if (!BACKWARD) p.out[index] = convert<T>(sum);
}
