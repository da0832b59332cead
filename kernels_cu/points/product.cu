// out[g,i,j] = Σk a[g,i,k] · b[g,k,j] + addend[g,i,j], with a thread for each element of `out`.
//
// CuPy and PyTorch multiply with cuBLAS. This serves a runtime that has no array library.
// Macros, from _cuda/backend.py:
//   FACTOR, RESULT  the type of `a` and `b`, and that of `out` and `addend`
//   THREADS         the threads of a block
#include "../common/common.cuh"

struct ProductParams {
  const FACTOR* a;  // or null for ones
  const FACTOR* b;
  RESULT* out;
  RESULT* addend;  // or null
  int64 a_steps[3], b_steps[3], out_steps[3], addend_steps[3];
  Divisor rows, columns;
  int64 count, depth;
  int32 first_block;
};

extern "C" __global__ void __launch_bounds__(THREADS) product(const ProductParams p) {
  using Real = SumOf<RESULT>;
  int64 g = (int64(p.first_block) + blockIdx.x) * THREADS + threadIdx.x;
  if (g >= p.count) return;
  const int64 j = p.columns.divmod(g), i = p.rows.divmod(g);
  const auto at = [&](const int64* steps, int64 row, int64 column) {
    return g * steps[0] + row * steps[1] + column * steps[2];
  };
  Real sum = 0;
#pragma unroll 1
  for (int64 k = 0; k < p.depth; ++k) {
    sum += (p.a ? convert<Real>(p.a[at(p.a_steps, i, k)]) : 1) *
           convert<Real>(p.b[at(p.b_steps, k, j)]);
  }
  if (p.addend) sum += convert<Real>(p.addend[at(p.addend_steps, i, j)]);
  p.out[at(p.out_steps, i, j)] = convert<RESULT>(sum);
}
