// entries[n,m,q·T + t] = the cell of that point, and its number.
//
// A thread owns OWNED entries. Its macros are those of points.cuh, with one lane to a group, and:
//   OWNED  the loads that a thread has in flight
#include "points.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) points_cells(const PointsParams p) {
  __shared__ Levels levels;
  levels.read(p);
  const Share share(p);
  const int32 count = p.queries * int32(p.points.value);
  const int32 first = share.run * THREADS * OWNED + threadIdx.x;
  int32 cells[OWNED];
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    int32 query = lesser(first + n * THREADS, count - 1);
    const int32 point = p.points.divmod(query);
    const Level level = levels.of_point(point);
    const int64 sample = share.at(p, p.queries, query) * p.points.value + point;
    cells[n] = locate(p, sample, level, levels.are_wrong).cell(level, p.pixels);
  }
  Entry* entries = p.entries + share.at(p, 1, 0) * count;
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    if (const int32 number = first + n * THREADS; number < count)
      entries[number] = {cells[n], number};
  }
}
