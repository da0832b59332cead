// The planes engine: each output is one bin of one plane.
//
//   out[k,c,i,j] = Σy Σx wy[y] · wx[x] · x[n, (c·GH + i·GH / PH)·GW + j·GW / PW, y, x]
//
// A thread works out a bin's weights as it goes, a window of WINDOW x WINDOW pixels at a time.
// OFFSET addresses every array of the call.
#pragma once

#include "boxes.cuh"
#include "collective.cuh"
#include "upright.cuh"

constexpr bool IS_DEFORMED = is_same<Axis, DeformedAxis>;

// The bins of one axis, shared out evenly among groups of channels or among offsets.
DEVICE int32 share_of_bin(int32 bin, int32 shares, int32 bins) {
  return shares == bins ? bin : shares == 1 ? 0 : int32(uint64(bin) * shares / uint32(bins));
}

DEVICE Range bins_of_share(int32 share, int32 shares, int32 bins) {
  if (shares == bins) return {share, share + 1};
  const uint64 rounded_up = uint64(share) * bins + shares - 1;
  return {int32(rounded_up / uint32(shares)), int32((rounded_up + bins) / uint32(shares))};
}

// The bins in some rows and columns, repeated for each of several boxes or channels.
struct BinBlock {
  Range rows;
  Range columns;

  DEVICE int32 size() const { return rows.size() * columns.size(); }

  // Finds item `index`, with the columns innermost, and returns the repeat that it is in.
  template <typename Unsigned>
  DEVICE int32 locate(Unsigned index, int32& i, int32& j) const {
    i = rows.first, j = columns.first;
    if (size() == 1) return int32(index);
    const uint32 repeat = uint32(index / uint32(size())), bin = uint32(index) - repeat * size();
    i += bin / columns.size(), j += bin % columns.size();
    return repeat;
  }
};

// What reads one channel of the map.
struct Readers {
  int32 channel;  // of the output
  BinBlock bins;
};

template <typename Bin>
struct Cell {
  Bin down;
  Bin across;

  DEVICE bool is_empty() const { return down.pixels.is_empty() || across.pixels.is_empty(); }
};

struct Planes {
  const Real* offsets;  // (K, 2 * classes, part_rows, part_columns), or null
  BoxList<Real> boxes;
  AxisRule rule;
  Constant scale;
  Whole rows;  // of bins
  Whole columns;
  Divisor out_channels;
  Divisor bin_rows;
  Divisor bin_columns;
  Divisor group_rows;
  Divisor group_columns;
  Divisor classes;
  Divisor class_channels;
  Divisor part_rows;
  Divisor part_columns;
  int32 channels;
  int32 height;
  int32 width;

  static DEVICE int32 count(const Divisor& divisor) { return int32(divisor.value); }

  DEVICE OFFSET pixel_stride() const { return CHANNELS_LAST ? channels : 1; }
  DEVICE OFFSET plane_at(int32 image, int32 channel) const {
    const OFFSET pixels = OFFSET(height) * width;
    return image * pixels * channels + channel * (CHANNELS_LAST ? 1 : pixels);
  }

  DEVICE OFFSET output_at(int32 k, int32 c, int32 i, int32 j) const {
    const OFFSET bins = count(bin_rows) * count(bin_columns), bin = i * count(bin_columns) + j;
    return CHANNELS_LAST ? (k * bins + bin) * count(out_channels) + c
                         : (OFFSET(k) * count(out_channels) + c) * bins + bin;
  }

  DEVICE int32 channel_of(int32 c, int32 i, int32 j) const {
    const int32 row = share_of_bin(i, count(group_rows), count(bin_rows));
    const int32 column = share_of_bin(j, count(group_columns), count(bin_columns));
    return (c * count(group_rows) + row) * count(group_columns) + column;
  }

  DEVICE Readers readers_of(int32 channel) const {
    const int32 column = group_columns.peel(channel), row = group_rows.peel(channel);
    return {channel,
            {bins_of_share(row, count(group_rows), count(bin_rows)),
             bins_of_share(column, count(group_columns), count(bin_columns))}};
  }

  DEVICE OFFSET parts() const { return OFFSET(count(part_rows)) * count(part_columns); }

  // Where an x offset is. Its y offset is `parts()` further on.
  DEVICE OFFSET offset_at(int32 k, int32 offset_class, int32 row, int32 column) const {
    return (OFFSET(k) * count(classes) + offset_class) * 2 * parts() +
           OFFSET(row) * count(part_columns) + column;
  }

  template <typename Kind = Axis>
  DEVICE auto cell(int32 k, int32 c, int32 i, int32 j) const {
    const Pack<Real, 4> box = boxes.read<4>(k);
    const Kind y = Kind::over(box[1], box[3], scale, rows, rule);
    const Kind x = Kind::over(box[0], box[2], scale, columns, rule);
    if constexpr (is_same<Kind, DeformedAxis>) {
      Real dx = 0, dy = 0;
      if (offsets) {
        const Real* pair =
            offsets + offset_at(k, class_channels.quotient(c),
                                share_of_bin(i, count(part_rows), count(bin_rows)),
                                share_of_bin(j, count(part_columns), count(bin_columns)));
        dx = load(pair), dy = load(pair + parts());
      }
      return Cell<decltype(y.at(i, height, dy))>{y.at(i, height, dy), x.at(j, width, dx)};
    } else {
      return Cell<decltype(y.at(i, height))>{y.at(i, height), x.at(j, width)};
    }
  }
};

struct Reading {
  Real mean;
  Pack<Real, 4> slopes;  // by x1, y1, x2, y2; or by the x and y offsets
};

// `pixel(offset)` reads the plane, whose neighbouring pixels are `step` apart.
template <typename Bin, typename Index, typename Read>
DEVICE Reading read_cell(const Cell<Bin>& cell, int32 width, Index step, Read pixel) {
  Reading reading{};
  Real pending = 0;
  const Range row_steps = cell.down.steps(), column_steps = cell.across.steps();
#pragma unroll 1
  for (int32 row_step = row_steps.first; row_step < row_steps.end;) {
    const Window rows = cell.down.window(row_step);
#pragma unroll 1
    for (int32 column_step = column_steps.first; column_step < column_steps.end;) {
      const Window columns = cell.across.window(column_step);
      Real values[WINDOW][WINDOW] = {};
#pragma unroll
      for (int u = 0; u < WINDOW; ++u) {
#pragma unroll
        for (int v = 0; v < WINDOW; ++v) {
          if (u < rows.count && v < columns.count) {
            values[u][v] =
                convert<Real>(pixel((Index(rows.first + u) * width + columns.first + v) * step));
          }
        }
      }
#pragma unroll
      for (int u = 0; u < WINDOW; ++u) {
        Weight along{};
#pragma unroll
        for (int v = 0; v < WINDOW; ++v) {
          const Weight& weight = columns.weights[v];
          const Real value = values[u][v];
          along += {weight.value * value, weight.by_start * value, weight.by_end * value};
        }
        const Weight& weight = rows.weights[u];
        pending += weight.value * along.value;
        reading.slopes[0] += weight.value * along.by_start;
        reading.slopes[1] += weight.by_start * along.value;
        reading.slopes[2] += weight.value * along.by_end;
        reading.slopes[3] += weight.by_end * along.value;
      }
      settle(reading.mean, pending);
    }
  }
  return reading;
}

template <typename T>
constexpr int PER_VECTOR = 16 / sizeof(T);

// How many elements `address` lies past a multiple of 16 bytes.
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
  constexpr int DEPTH = 5;
#pragma unroll 1
  for (int first = thread; first < vectors; first += DEPTH * threads) {
    Pack<From, VECTOR> values[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      values[d] =
          read_pack<VECTOR>(source + head + lesser(first + d * threads, vectors - 1) * VECTOR);
    }
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      const int at = first + d * threads;
      if (at < vectors) store_pack(target + head + at * VECTOR, convert_pack<To>(values[d]));
    }
  }
  const int at = thread < head ? thread : thread + vectors * VECTOR;
  if (at < count) target[at] = convert<To>(source[at]);
}
