// out[k,b] = Σc Σi Σj grad[k,c,i,j] · Σy Σx ∂(wy[k,i,y] · wx[k,j,x]) / ∂box[k,b] · x[n,c,y,x]
//
// separable_box_gradient: a block owns some pieces of a box (taps.cuh), and writes their share.
// add_shares: a thread owns one number of `out`, (K, 4 or 5), and adds its shares in order.
//
// Macros, from plan_box_gradient in _cuda/separable.py, beside those of taps.cuh and separable.cuh:
//   GRAD, RESIDENT_BLOCKS  the type of `grad`, and the blocks per multiprocessor
#include "taps.cuh"

struct BoxGradientParams {
  const FEATURE* maps[MAX_LEVELS];  // each (N, C, H, W)
  const GRAD* grad;                 // (K, C, PH, PW)
  Real* shares;                     // (K, share_count, columns); `out` if there is one share
  Real* out;                        // (K, columns)
  BoxList<Real> boxes;
  Pooling pooling;
  Pieces pieces;
  int32 share_count;
  int32 columns;  // 4, or 5 with an image column
};

struct Derivatives {
  Sums grad;
  Pack<Real, 4> sums;  // by x1, y1, x2, y2

  template <int depth>
  DEVICE void add(const Pack<Tap<3>, depth>& rows, const Tap<3>& column,
                  const Pack<Pack<FEATURE, WIDTH>, depth>& values) {
    Pack<Real, 3> down{};
#pragma unroll
    for (int r = 0; r < depth; ++r) {
      Real product = 0;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) product += grad[c] * convert<Real>(values[r][c]);
#pragma unroll
      for (int term = 0; term < 3; ++term) down[term] += rows[r].weight[term] * product;
    }
    sums[0] += down[0] * column.weight[1];
    sums[1] += down[1] * column.weight[0];
    sums[2] += down[0] * column.weight[2];
    sums[3] += down[2] * column.weight[0];
  }
};

template <typename T, typename Other>
DEVICE void add_to(Pack<T, 4>& total, const Pack<Other, 4>& more) {
#pragma unroll
  for (int n = 0; n < 4; ++n) total[n] += more[n];
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    separable_box_gradient(const BoxGradientParams p) {
  __shared__ TapTable<3> table;
  const Pooling& pooling = p.pooling;
  const Layout pooled{pooling.channels, Offset(pooling.bin_rows) * pooling.bin_columns};

  for (uint64 item = blockIdx.x; item < uint64(p.boxes.count) * p.share_count; item += gridDim.x) {
    const int32 k = int32(item % uint32(p.boxes.count)),
                first = int32(item / uint32(p.boxes.count));
    const Upright<Real> box = p.boxes.upright(k);
    const int level = box.map_index.level - pooling.first_level, image = box.map_index.image;
    if (level < 0 || level >= MAX_LEVELS) continue;
    const Source source(pooling, box.corners, pooling.level(level), p.maps[level], image);

    Pack<double, 4> total{};
    for (int32 index = first; index < p.pieces.count && image >= 0; index += p.share_count) {
      const Piece piece(p.pieces, pooling, index);
      const auto derivatives_of = [&](int i, int j, int32 group) {
        const Offset at = piece.offset(pooled, pooling.bin_columns, i, j, group);
        return Derivatives{convert_pack<Real>(pooled.load_group(pooled.find(p.grad, k), at)), {}};
      };

      if (table.fill(source, piece)) {
        Pack<Real, 4> of_piece{};
        piece.for_each(threadIdx.x, THREADS, [&](int i, int j, int32 group) {
          Derivatives derivatives = derivatives_of(i, j, group);
          table.gather(derivatives, source, i, j, group);
          add_to(of_piece, derivatives.sums);
        });
        add_to(total, of_piece);
      } else {
        piece.for_each(threadIdx.x / WARP, THREADS / WARP, [&](int i, int j, int32 group) {
          add_to(total, table.sweep(derivatives_of(i, j, group), source, piece.rows.first + i,
                                    piece.columns.first + j, group));
        });
      }
    }

    const Pack<Real, 4> sums = team_sum<THREADS>(convert_pack<Real>(total), THREADS);
    if (threadIdx.x == 0) {
      Real* share = p.shares + (int64(k) * p.share_count + first) * p.columns;
      share[0] = 0;
#pragma unroll
      for (int n = 0; n < 4; ++n) share[p.columns - 4 + n] = sums[n];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) add_shares(const BoxGradientParams p) {
  // Only a few boxes are ever shared out, so 32 bits do.
  for (int32 at = blockIdx.x * THREADS + threadIdx.x; at < p.boxes.count * p.columns;
       at += gridDim.x * THREADS) {
    const Real* first = p.shares + at / p.columns * p.share_count * p.columns + at % p.columns;
    Real sum = 0;
#pragma unroll 8
    for (int32 share = 0; share < p.share_count; ++share) sum += first[share * p.columns];
    p.out[at] = sum;
  }
}
