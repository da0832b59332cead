// entries[n,m,q·T + t] = the bucket of that point, and its number.
//
// A block owns a tile of sort.cu, and counts its digits for the first pass.
// Its macros are those of points.cuh, with one lane to a group, and:
//   OWNED  the loads that a thread has in flight
#include "buckets.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) points_list(const PointsParams p) {
  __shared__ Levels levels;
  __shared__ Buckets buckets;
  const Share share(p);
  const int32 count = p.queries * int32(p.points.value);
  const int32 first = share.run * THREADS * OWNED + threadIdx.x;
  const Head head(p, share);
  Location locations[OWNED];
  int32 points[OWNED];
#pragma unroll
  for (int n = 0; n < OWNED; ++n) {
    int32 query = lesser(first + n * THREADS, count - 1);
    points[n] = p.points.divmod(query);
    locations[n] = head.location(p, query, points[n]);
  }
  levels.read(p);
  buckets.cut(p, levels);
  Entry* entries = p.entries + share.at(p, 1, 0) * count;
  const int32 digits = count_digits<OWNED>([&](int n) {
    const int own = levels.number_of(points[n]);
    const Level level = levels.at[own];
    const Point place = locate(locations[n], level, levels.are_wrong);
    const uint32 x = place.x.low + 1, y = place.y.low + 1;
    const bool is_on = x <= uint32(level.width) && y <= uint32(level.height);
    const LevelBuckets cuts = buckets.at[own];
    const int32 bucket = cuts.number(cuts.y.bucket(y), cuts.x.bucket(x));
    const Entry entry = {is_on ? bucket : buckets.count, first + n * THREADS};
    if (entry.number >= count) return -1;
    entries[entry.number] = entry;
    return entry.bucket % DIGITS;
  });
  p.counts[(share.at(p, 1, 0) * (p.runs.value + 1) + share.run) * DIGITS + threadIdx.x] = digits;
}
