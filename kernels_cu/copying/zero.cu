// target[i] = 0. A thread owns 16 aligned bytes; the first block also owns the ragged ends.
// It reads no macros, and is planned by plan_zero in _cuda/copying.py.
#include "../common/common.cuh"

struct ZeroParams {
  uint8* target;  // (bytes,)
  int64 bytes;
};

extern "C" __global__ void zero(const ZeroParams p) {
  const int64 head = lesser(int64(-reinterpret_cast<uint64>(p.target) & 15), p.bytes);
  const int64 tail = head + ((p.bytes - head) & ~15LL);
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  for (int64 i = head + 16 * thread; i < tail; i += 16 * int64(gridDim.x) * blockDim.x) {
    store_pack(reinterpret_cast<uint32*>(p.target + i), filled_pack<4>(0u));
  }
  if (thread < head) p.target[thread] = 0;
  if (tail + thread < p.bytes) p.target[tail + thread] = 0;
}
