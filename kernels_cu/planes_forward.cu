// The output of the planes engine (planes.cuh).
//
// pool_staged: a block copies a few neighbouring planes of one image into shared memory and pools
//              them for a range of boxes. A thread owns one plane's bin of one box at a time.
// pool_direct: for planes too large or too sparsely read to copy. A team of threads owns an output
//              and shares out its rows; a team is one thread unless there are few, large bins.
#include "box_queue.cuh"
#include "planes.cuh"

struct PlanesForwardParams {
  const FEATURE* x;  // (N, C, H, W)
  RESULT* out;       // (K, C_out, PH, PW)
  Planes planes;
  Divisor plane_sets;  // in an image
  Divisor box_ranges;
  int64 count;  // of the blocks' items if staged, else of the outputs
  int32 range_boxes;
  int32 shift;  // log2 of the planes in a set if staged, else of the threads in a team
};

// Returns where the first of the `count` planes starts in `staged`.
DEVICE const FEATURE* stage_planes(const PlanesForwardParams& p, const FEATURE* first, int count,
                                   FEATURE* staged) {
  const int pixels = p.planes.height * p.planes.width;
  if constexpr (CHANNELS_LAST) {
    const int plane = threadIdx.x & ((1 << p.shift) - 1), step = THREADS >> p.shift;
#pragma unroll 8
    for (int pixel = threadIdx.x >> p.shift; pixel < (plane < count ? pixels : 0); pixel += step) {
      staged[plane * pixels + pixel] = load(first + (pixel * p.planes.pixel_stride() + plane));
    }
    return staged;
  } else {
    const int phase = phase_of(first);
    copy_run<FEATURE, THREADS>(staged + phase, first, count * pixels, phase, threadIdx.x);
    return staged + phase;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    pool_staged(const PlanesForwardParams p) {
  extern __shared__ __align__(16) uint8 shared_bytes[];
  __shared__ BoxQueue<THREADS, QUEUE> queue;
  const Planes& planes = p.planes;
  const int plane = threadIdx.x & ((1 << p.shift) - 1);

  for (OFFSET item = blockIdx.x; item < OFFSET(p.count); item += gridDim.x) {
    OFFSET rest = item;
    const int32 first_channel = int32(p.plane_sets.peel(rest)) << p.shift;
    const int32 first_box = int32(p.box_ranges.peel(rest)) * p.range_boxes, image = int32(rest);
    const int32 end_box = first_box + lesser(p.range_boxes, planes.boxes.count - first_box);
    const int count = lesser(planes.channels - first_channel, 1 << p.shift);
    const Readers readers = planes.readers_of(first_channel + lesser(plane, count - 1));
    // The first image's blocks also fill in the bad boxes.
    const auto is_ours = [&](int32 k) { return greater(planes.boxes.place(k).image, 0) == image; };

    if (item != OFFSET(blockIdx.x)) __syncthreads();
    const FEATURE* staged = stage_planes(p, p.x + planes.plane_at(image, first_channel), count,
                                         reinterpret_cast<FEATURE*>(shared_bytes)) +
                            plane * planes.height * planes.width;
    for (int32 cursor = first_box; cursor < end_box;) {
      const int found = queue.fill(cursor, end_box, is_ours);
      const uint32 bins = plane < count ? found * readers.bins.size() : 0;
#pragma unroll 1
      for (uint32 index = threadIdx.x >> p.shift; index < bins; index += THREADS >> p.shift) {
        int32 i, j;
        const int32 k = queue.boxes[readers.bins.locate(index, i, j)];
        const bool is_good = planes.boxes.place(k).image >= 0;
        const Real mean =
            read_cell(planes.cell(k, readers.channel, i, j), planes.width, 1, [&](int at) {
              return staged[at];
            }).mean;
        p.out[planes.output_at(k, readers.channel, i, j)] =
            convert<RESULT>(is_good ? mean : not_a_number<Real>());
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) pool_direct(const PlanesForwardParams p) {
  const Planes& planes = p.planes;
  const int team = 1 << p.shift, member = threadIdx.x & (team - 1), teams = THREADS >> p.shift;

  for (int64 first = int64(blockIdx.x) * teams; first < p.count;
       first += int64(gridDim.x) * teams) {
    const OFFSET output = OFFSET(first) + (threadIdx.x >> p.shift);
    Pack<Real, 1> mean{};
    if (output < p.count) {
      OFFSET k = output;
      int32 c = CHANNELS_LAST ? int32(planes.out_channels.peel(k)) : 0;
      const int32 j = int32(planes.bin_columns.peel(k)), i = int32(planes.bin_rows.peel(k));
      if (!CHANNELS_LAST) c = int32(planes.out_channels.peel(k));
      const int32 image = planes.boxes.place(int32(k)).image;
      auto cell = planes.cell(int32(k), c, i, j);
      if (team > 1) {
        const Range rows = cell.down.pixels;
        const int32 band = (greater(rows.size(), 0) + team - 1) >> p.shift;
        cell.down.restrict_to({rows.first + member * band, rows.first + (member + 1) * band});
      }
      mean[0] = not_a_number<Real>();
      if (image >= 0) {
        const FEATURE* plane = p.x + planes.plane_at(image, planes.channel_of(c, i, j));
        mean[0] = read_cell(cell, planes.width, planes.pixel_stride(), [&](OFFSET at) {
                    return load(plane + at);
                  }).mean;
      }
    }
    if (team > 1) mean = team_sum<THREADS>(mean, team);
    if (output < p.count && member == 0) p.out[output] = convert<RESULT>(mean[0]);
  }
}
