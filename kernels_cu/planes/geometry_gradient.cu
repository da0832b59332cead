// out[g] = Σ grad[k,c,i,j] · ∂output[k,c,i,j] / ∂g, for each offset g or else each box coordinate.
//
// A team of threads owns one pair of offsets, or one box, which counts as one class with one part.
// It shares out the outputs that depend on them, and adds up their terms in a fixed order.
//
// Macros, from plan_geometry in _cuda/planes.py, beside those of planes.cuh:
//   FEATURE, GRAD             the types of the map and of `grad`
//   THREADS, RESIDENT_BLOCKS  in a block, and per multiprocessor
#include "planes.cuh"

struct PlanesGeometryParams {
  Planes planes;
  const FEATURE* x;  // (N, C, H, W)
  const GRAD* grad;  // (K, C_out, PH, PW)
  Real* out;         // as the offsets, or (K, columns)
  int64 count;       // of the teams' items
  int32 shift;       // log2 of the threads in a team
  int32 columns;     // 4, or 5 with an image column
};

constexpr int DERIVATIVES = IS_DEFORMED ? 2 : 4;

struct Part {
  int32 k, offset_class, row, column;

  DEVICE Part(const Planes& planes, int64 index) {
    OFFSET rest = OFFSET(index);
    column = int32(planes.part_columns.divmod(rest));
    row = int32(planes.part_rows.divmod(rest));
    // Boxes vary faster than classes, so that the blocks that run together read the same few
    // planes.
    offset_class = IS_DEFORMED ? int32(rest / planes.boxes.count) : 0;
    k = int32(rest - OFFSET(offset_class) * planes.boxes.count);
  }
};

// Returns the sums over terms `first`, `first + step` and so on.
DEVICE Pack<Real, DERIVATIVES> add_terms(const PlanesGeometryParams& p, const Part& part, int first,
                                         int step) {
  const Planes& planes = p.planes;
  const auto moves = planes.offsets_at(part.k, part.offset_class, part.row, part.column);
  const auto [box, map_index] = planes.boxes.upright(part.k);
  const int32 class_channels = Planes::count(planes.class_channels);
  const BinBlock bins{
      bins_of_group(part.row, Planes::count(planes.part_rows), Planes::count(planes.bin_rows)),
      bins_of_group(part.column, Planes::count(planes.part_columns),
                    Planes::count(planes.bin_columns))};
  const int64 terms = map_index.image < 0 ? 0 : int64(class_channels) * bins.size();
  Pack<Real, DERIVATIVES> totals{}, pending{};
#pragma unroll 1
  for (int64 term = first; term < terms; term += step) {
    int32 i, j;
    const int32 c = part.offset_class * class_channels + bins.locate(term, i, j);
    const Real grad = convert<Real>(load(p.grad + planes.output_at(part.k, c, i, j)));
    const auto axes = planes.axes(box, moves, i, j);
    if (axes.is_empty()) continue;
    const FEATURE* plane = p.x + planes.plane_at(map_index.image, planes.channel_of(c, i, j));
    const auto reading = read_bin<1>(axes, planes.width, planes.pixel_stride(),
                                     [&](OFFSET at) { return load_pack<1>(plane + at); });
#pragma unroll
    for (int n = 0; n < DERIVATIVES; ++n)
      kahan_add(totals[n], pending[n] += grad * reading.derivatives[n]);
  }
  return totals;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    planes_geometry(const PlanesGeometryParams p) {
  const int team = 1 << p.shift, member = threadIdx.x & (team - 1), teams = THREADS >> p.shift;

  for (int64 first = int64(blockIdx.x) * teams; first < p.count;
       first += int64(gridDim.x) * teams) {
    const int64 index = first + (threadIdx.x >> p.shift);
    const Part part(p.planes, index);
    Pack<Real, DERIVATIVES> sums{};
    if (index < p.count) sums = add_terms(p, part, member, team);
    if (team > 1) sums = team_sum<THREADS>(sums, team);
    if (index >= p.count || member > 0) continue;
    if constexpr (IS_DEFORMED) {
      Real* pair = p.out + p.planes.offset_at(part.k, part.offset_class, part.row, part.column);
      pair[0] = sums[0];
      pair[p.planes.parts()] = sums[1];
    } else {
      Real* row = p.out + index * p.columns;
      row[0] = 0;
#pragma unroll
      for (int n = 0; n < DERIVATIVES; ++n) row[p.columns - DERIVATIVES + n] = sums[n];
    }
  }
}
