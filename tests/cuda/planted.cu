// Kernels for one block of 64 threads that are right until `bug` picks a mistake.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Params {
  const float* x;  // (64,)
  float* out;      // (64,)
  int bug;
  float scale;
};

// out = x * scale
extern "C" __global__ void __launch_bounds__(64) accesses(const Params p) {
  const int t = threadIdx.x;
  if (p.bug == 1 && t == 17) return;
  const int from = t + (p.bug == 2) - (p.bug == 3), to = t + (p.bug == 4);
  float value = __ldg(p.x + from);
  if (p.bug == 5) const_cast<float*>(p.x)[t] = 0;
  if (p.bug == 6) memcpy(&value, p.x + t + 1, sizeof value);
  p.out[to] = value * p.scale;
}

// out = x * scale
extern "C" __global__ void vectors(const Params p) {
  const int t = threadIdx.x;
  __shared__ __align__(16) float aligned[64];
  __shared__ float unaligned[64];
  float* stage = p.bug == 2 ? unaligned : aligned;
  if (t < 16) {
    reinterpret_cast<float4*>(stage)[t] = reinterpret_cast<const float4*>(p.x + (p.bug == 1))[t];
  }
  __syncthreads();
  p.out[t] = stage[t] * p.scale;
}

// out = x * scale, reversed twice through shared memory
extern "C" __global__ void barriers(const Params p) {
  const int t = threadIdx.x;
  __shared__ float fixed[64];
  extern __shared__ __align__(16) unsigned char bytes[];
  float* dynamic = reinterpret_cast<float*>(bytes);
  if (p.bug == 1 && t == 40) return;
  if (p.bug != 2) fixed[t + (p.bug == 3)] = p.x[t];
  if (p.bug == 4 && t < 32) {
    __syncthreads();
  } else if (p.bug != 5) {
    __syncthreads();
  }
  const float mirrored = fixed[63 - t];
  if (p.bug == 6) fixed[t] = 0;
  if (p.bug != 7) dynamic[t + (p.bug == 8)] = mirrored;
  p.bug == 9 ? __syncwarp() : __syncthreads();
  p.out[t] = dynamic[63 - t] * p.scale;
}

// out = x * scale, swapped twice between neighbouring lanes
extern "C" __global__ void warps(const Params p) {
  const int t = threadIdx.x;
  __shared__ float stage[64];
  if (p.bug == 1 && t == 5) return;
  const unsigned half = p.bug == 2 ? 0xffff : 0xffffu << (t & 16);
  if (p.bug == 3 && t == 5) __syncthreads();
  stage[t] = __shfl_xor_sync(half, p.x[t], p.bug == 4 ? 16 : 1);
  p.bug == 5 ? void(__ballot_sync(~0u, 1)) : __syncwarp();
  p.out[t] = stage[t ^ 1] * p.scale;
}

// out = x * scale
extern "C" __global__ void arithmetic(const Params p) {
  const int t = threadIdx.x;
  int one = 1 / (p.bug - 1 ? t + 1 : t) | 1;
  if (p.bug == 2) one = t * 50000000 * (t + p.bug);
  if (p.bug == 3) one = int(p.x[t] * 1e30f);
  if (p.bug == 4) one = 1 << t;
  if (p.bug == 5) __trap();
  p.out[t] = p.x[t] * p.scale * one;
}

// The last thread to run wins.
extern "C" __global__ void order(const Params p) { p.out[0] = blockIdx.x * 64 + threadIdx.x; }

extern "C" __global__ void rounding(const Params p) {
  p.out[0] = p.x[0] * p.x[0] + p.x[1];
  p.out[1] = __fadd_rn(__fmul_rn(p.x[2], p.x[2]), p.x[1]);
  p.out[2] = p.x[3] * p.scale;
  p.out[3] = __float2int_rd(p.x[4]);
  p.out[4] = __float2int_rd(p.x[5]);
  p.out[5] = __float2int_rd(p.x[1]);
  p.out[6] = __half2float(__float2half_rn(p.x[6]));
  p.out[7] = __bfloat162float(__float2bfloat16_rn(p.x[7]));
}

// out is (11, 64): what each function returns to each thread.
extern "C" __global__ void collectives(const Params p) {
  const int t = threadIdx.x;
  __shared__ int total;
  if (t == 0) total = 0;
  const int results[] = {
      __shfl_sync(~0u, t, 3, 8),
      __shfl_up_sync(~0u, t, 3, 16),
      __shfl_down_sync(~0u, t, 3, 16),
      __shfl_xor_sync(~0u, t, 5),
      __popc(__ballot_sync(~0u, t % 3 == 0)),
      __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t != 40),
      __ffs(__match_any_sync(~0u, t % 5)),
      __syncthreads_count(t < 41),
      __syncthreads_or(t == 63) + 2 * __syncthreads_and(t != 0),
      __clz(t),
  };
  for (int i = 0; i < 10; ++i) p.out[i * 64 + t] = results[i];
  atomicAdd(&total, t);
  __syncthreads();
  p.out[640 + t] = total;
}
