// Holds what the planes kernels share. Each output is one bin of one plane, whose weights a thread
// works out as it goes, for a square of SEGMENT x SEGMENT pixels at a time.
// Macros, beside AXIS (upright.cuh) and REAL (bins.cuh): CHANNELS_LAST (the memory order of the
// call), OFFSET (the type of an index into any of its arrays).
#pragma once

#include "../common/collective.cuh"
#include "../geometry/upright.cuh"

constexpr bool IS_DEFORMED = is_same<Axis, DeformedAxis> || is_same<Axis, MovedSampledAxis>;

// The bins of one axis fall evenly into groups, each with its own channels or its own offsets.
DEVICE int32 group_of_bin(int32 bin, int32 groups, int32 bins) {
  return groups == bins ? bin : groups == 1 ? 0 : int32(uint64(bin) * groups / uint32(bins));
}

DEVICE Range bins_of_group(int32 group, int32 groups, int32 bins) {
  if (groups == bins) return {group, group + 1};
  const uint64 rounded_up = uint64(group) * bins + groups - 1;
  return {int32(rounded_up / uint32(groups)), int32((rounded_up + bins) / uint32(groups))};
}

// Holds the bins in some rows and columns, repeated for each of several boxes or channels.
struct BinBlock {
  Range rows, columns;

  DEVICE int32 size() const { return rows.size() * columns.size(); }

  // Finds item `index`, with the columns innermost, and returns the repeat that it is in.
  template <typename Index>
  DEVICE int32 locate(Index index, int32& i, int32& j) const {
    using Unsigned = Select<sizeof(Index) == 4, uint32, uint64>;
    i = rows.first, j = columns.first;
    if (size() == 1) return int32(index);
    const uint32 repeat = uint32(Unsigned(index) / uint32(size())),
                 bin = uint32(index) - repeat * size();
    i += bin / columns.size(), j += bin % columns.size();
    return repeat;
  }
};

// Holds the outputs that read one channel of the map.
struct Readers {
  int32 channel;  // of the output
  BinBlock bins;
};

template <typename Bin>
struct BinAxes {
  Bin down, across;

  DEVICE bool is_empty() const { return down.pixels.is_empty() || across.pixels.is_empty(); }
};

struct Planes {
  BoxList<Real> boxes;
  const Real* offsets;  // (K, 2 * classes, part_rows, part_columns), or null
  int32 height, width;
  AxisRule rule;
  Constant scale;
  LaunchCount rows, columns;  // of bins
  Divisor out_channels;
  Divisor bin_rows, bin_columns;
  Divisor group_rows, group_columns;
  Divisor classes, class_channels;
  Divisor part_rows, part_columns;
  int32 channels;

  static DEVICE int32 count(const Divisor& divisor) { return int32(divisor.value); }

  DEVICE OFFSET pixel_stride() const { return CHANNELS_LAST ? channels : 1; }
  DEVICE OFFSET plane_at(int32 image, int32 channel) const {
    const OFFSET pixels = OFFSET(height) * width;
    return image * pixels * channels + channel * (CHANNELS_LAST ? 1 : pixels);
  }

  // Returns the distance from one channel of the output to the next.
  DEVICE OFFSET output_step() const {
    return CHANNELS_LAST ? 1 : OFFSET(count(bin_rows)) * count(bin_columns);
  }
  DEVICE OFFSET output_at(int32 k, int32 c, int32 i, int32 j) const {
    const OFFSET bins = count(bin_rows) * count(bin_columns), bin = i * count(bin_columns) + j;
    return CHANNELS_LAST ? (k * bins + bin) * count(out_channels) + c
                         : (OFFSET(k) * count(out_channels) + c) * bins + bin;
  }

  DEVICE int32 channel_of(int32 c, int32 i, int32 j) const {
    const int32 row = group_of_bin(i, count(group_rows), count(bin_rows));
    const int32 column = group_of_bin(j, count(group_columns), count(bin_columns));
    return (c * count(group_rows) + row) * count(group_columns) + column;
  }

  DEVICE Readers readers_of(int32 channel) const {
    const int32 column = group_columns.divmod(channel), row = group_rows.divmod(channel);
    return {channel,
            {bins_of_group(row, count(group_rows), count(bin_rows)),
             bins_of_group(column, count(group_columns), count(bin_columns))}};
  }

  DEVICE OFFSET parts() const { return OFFSET(count(part_rows)) * count(part_columns); }

  // Returns where an x offset is. Its y offset is `parts()` further on.
  DEVICE OFFSET offset_at(int32 k, int32 offset_class, int32 row, int32 column) const {
    return (OFFSET(k) * count(classes) + offset_class) * 2 * parts() +
           OFFSET(row) * count(part_columns) + column;
  }

  // Returns the x and y offsets of one part.
  DEVICE Pack<Real, 2> offsets_at(int32 k, int32 offset_class, int32 row, int32 column) const {
    if (!IS_DEFORMED || !offsets) return {};
    const Real* pair = offsets + offset_at(k, offset_class, row, column);
    return {load(pair), load(pair + parts())};
  }

  // Returns the x and y offsets of output (k, c, i, j).
  DEVICE Pack<Real, 2> offsets_of(int32 k, int32 c, int32 i, int32 j) const {
    if (!IS_DEFORMED) return {};
    return offsets_at(k, class_channels.quotient(c),
                      group_of_bin(i, count(part_rows), count(bin_rows)),
                      group_of_bin(j, count(part_columns), count(bin_columns)));
  }

  // Returns bin `index` of a box along one axis.
  template <typename Kind = Axis>
  DEVICE auto bin(const Pack<Real, 4>& box, int32 index, Real offset, bool is_x) const {
    const Kind axis = Kind::over(is_x ? box[0] : box[1], is_x ? box[2] : box[3], scale.as<Real>(),
                                 is_x ? Count<Real>(columns) : Count<Real>(rows), rule);
    if constexpr (IS_DEFORMED) {
      return axis.at(index, is_x ? width : height, offset);
    } else {
      return axis.at(index, is_x ? width : height);
    }
  }

  // Callers read the offsets before the box, so that all those loads are in flight together.
  DEVICE auto axes(const Pack<Real, 4>& box, const Pack<Real, 2>& moves, int32 i, int32 j) const {
    auto down = bin(box, i, moves[1], false), across = bin(box, j, moves[0], true);
    return BinAxes<decltype(down)>{down, across};
  }
};

// Holds up to `depth` planes whose bins have the same weights, since they are of one group and of
// one class of offsets. Stacks are numbered as channels are, so with a depth of 1 they are the
// same.
template <int depth>
struct Stack {
  Readers readers;  // of the first plane
  int32 planes;
  int32 first_channel, channel_step;  // of the map

  Stack() = default;
  DEVICE Stack(const Planes& all, int32 index) : readers(all.readers_of(index)) {
    channel_step = Planes::count(all.group_rows) * Planes::count(all.group_columns);
    planes = 1, first_channel = index;
    if constexpr (depth > 1) {
      const uint32 channels = Planes::count(all.class_channels), rank = readers.channel;
      const uint32 in_class = (channels + depth - 1) / depth, skipped = rank % in_class * depth;
      readers.channel = rank / in_class * channels + skipped;
      planes = lesser<int32>(channels - skipped, depth);
      first_channel += (readers.channel - rank) * channel_step;
    }
  }
};

template <int depth>
struct Reading {
  Pack<Real, depth> means;
  Pack<Real, 4> derivatives;  // of the first plane: by x1, y1, x2, y2; or by the x and y offsets
};

// Reads one bin. `pixel(offset)` reads `depth` planes, whose neighbouring pixels are `step` apart.
template <int depth, typename Bin, typename Index, typename Read>
DEVICE Reading<depth> read_bin(const BinAxes<Bin>& axes, int32 width, Index step, Read pixel) {
  constexpr int ROWS = depth == 1 ? SEGMENT : 1;  // that are loaded before the first is used
  Reading<depth> reading{};
  Pack<Real, depth> pending{};
  const Range row_steps = axes.down.steps(), column_steps = axes.across.steps();
#pragma unroll 1
  for (int32 row_step = row_steps.first; row_step < row_steps.end;) {
    const Segment rows = axes.down.segment(row_step);
#pragma unroll 1
    for (int32 column_step = column_steps.first; column_step < column_steps.end;) {
      const Segment columns = axes.across.segment(column_step);
#pragma unroll
      for (int first = 0; first < SEGMENT; first += ROWS) {
        if (first > 0 && first >= rows.count) break;
        Pack<Real, depth> values[ROWS][SEGMENT] = {};
#pragma unroll
        for (int n = 0; n < ROWS * SEGMENT; ++n) {
          const int u = first + n / SEGMENT, v = n % SEGMENT;
          if (u < rows.count && v < columns.count) {
            values[n / SEGMENT][v] = convert_pack<Real>(
                pixel((Index(rows.first + u) * width + columns.first + v) * step));
          }
        }
#pragma unroll
        for (int n = 0; n < ROWS * depth; ++n) {
          Weight along{};
#pragma unroll
          for (int v = 0; v < SEGMENT; ++v) {
            const Weight& weight = columns.weights[v];
            const Real value = values[n / depth][v][n % depth];
            along += {weight.value * value, weight.by_start * value, weight.by_end * value};
          }
          const Weight& weight = rows.weights[first + n / depth];
          pending[n % depth] += weight.value * along.value;
          if (n % depth > 0) continue;
          reading.derivatives[0] += weight.value * along.by_start;
          reading.derivatives[1] += weight.by_start * along.value;
          reading.derivatives[2] += weight.value * along.by_end;
          reading.derivatives[3] += weight.by_end * along.value;
        }
      }
#pragma unroll
      for (int d = 0; d < depth; ++d) kahan_add(reading.means[d], pending[d]);
    }
  }
  return reading;
}

// Reads one bin from planes in shared memory. Equal weights need no segments, and then a thread
// waits only for the lane with the most pixels.
template <int depth, typename Bin, typename Read>
DEVICE Pack<Real, depth> read_staged(const BinAxes<Bin>& axes, int32 width, Read pixel) {
  if constexpr (is_same<Axis, MeanAxis>) {
    const Range rows = axes.down.pixels, columns = axes.across.pixels;
    Pack<Real, depth> sums{};
#pragma unroll 1
    for (int32 y = rows.first; y < rows.end; ++y) {
      Pack<Real, depth> of_row{};
      const int end = (y * width + columns.end) * depth;
#pragma unroll 1
      for (int at = (y * width + columns.first) * depth; at < end; at += depth) {
        const auto values = convert_pack<Real>(pixel(at));
#pragma unroll
        for (int d = 0; d < depth; ++d) of_row[d] += values[d];
      }
#pragma unroll
      for (int d = 0; d < depth; ++d) sums[d] += of_row[d];
    }
#pragma unroll
    for (int d = 0; d < depth; ++d)
      sums[d] *= axes.down.weight(0).value * axes.across.weight(0).value;
    return sums;
  } else {
    return read_bin<depth>(axes, width, depth, pixel).means;
  }
}

template <typename T>
constexpr int PER_VECTOR = 16 / sizeof(T);

// Returns how many elements `address` lies past a multiple of 16 bytes.
template <typename T>
DEVICE int phase_of(const T* address) {
  return int(reinterpret_cast<uint64>(address) % 16 / sizeof(T));
}

// Copies and converts a run between shared and global memory, 16 bytes of T at a time but for its
// ends. Both sides must start `phase` elements past a whole vector.
template <typename T, int threads, typename To, typename From>
DEVICE void copy_run(To* target, const From* source, int count, int phase, int thread) {
  constexpr int VECTOR = PER_VECTOR<T>;
  const int head = lesser((VECTOR - phase) % VECTOR, count), vectors = (count - head) / VECTOR;
  // A thread's loads come before its stores, which the compiler could not otherwise let them pass.
  constexpr int AHEAD = 5;
#pragma unroll 1
  for (int first = thread; first < vectors; first += AHEAD * threads) {
    Pack<From, VECTOR> values[AHEAD];
#pragma unroll
    for (int d = 0; d < AHEAD; ++d) {
      values[d] =
          read_pack<VECTOR>(source + head + lesser(first + d * threads, vectors - 1) * VECTOR);
    }
#pragma unroll
    for (int d = 0; d < AHEAD; ++d) {
      const int at = first + d * threads;
      if (at < vectors) store_pack(target + head + at * VECTOR, convert_pack<To>(values[d]));
    }
  }
  const int at = thread < head ? thread : thread + vectors * VECTOR;
  if (at < count) target[at] = convert<To>(source[at]);
}
