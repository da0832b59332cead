// grad_boxes (K, 5) = grad[k] * the derivatives of the overlap of boxes[k] and others[k] in the
// first, and grad_others those in the second, in the steps of _geometry/overlaps.py.
//
// A thread owns one box of a pair.
//
// Macros: those of overlap.cuh, and
//   THREADS  of a block
#include "overlap.cuh"

struct OverlapGradientParams {
  StridedArray boxes, others, grad;
  Given* grad_boxes;   // (K, 5), if wanted
  Given* grad_others;  // (K, 5), if wanted
  int64 start, stop;   // of the wanted boxes, where `others` are numbered from `rows`
  int32 rows, turn, over_first;
};

// Holds the part of an edge from t = low to high, which counts `weight` times.
struct Piece {
  Real low, high, weight;

  // Keeps the t for which |offset + slope * t| <= half. On the border the weight is halved.
  DEVICE void clip_to_strip(Real offset, Real slope, Real inverse, Real half) {
    if (fabs(slope) < TINY) {
      weight *= fabs(offset) < half ? 1 : fabs(offset) == half ? 0.5 : 0;
    } else {
      const Real middle = mul(offset, -inverse), reach = mul(half, fabs(inverse));
      low = greater(low, sub(middle, reach)), high = lesser(high, add(middle, reach));
    }
  }
  DEVICE Real length() const { return high > low ? mul(high - low, weight) : 0; }
  DEVICE Real moment() const { return mul(length(), (low + high) / 2); }
};

// Returns the derivatives of `overlap` in the centre, sides and clockwise angle of `a`.
DEVICE Pack<Real, 5> derivatives(const Record& a, const Record& b, Real overlap, bool over_first,
                                 bool is_first) {
  const Pose pose = relative_pose(a, b);
  const Real aw = a[2], ah = a[3], cosine = pose.cosine, sine = pose.sine;
  const Real secant = quo(Real(1), cosine), cosecant = quo(Real(1), sine);
  // This is the centre of `a` in the frame of `b`.
  const Real u = -dot(pose.x, cosine, pose.y, sine), v = dot(pose.x, sine, -pose.y, cosine);
  const auto edge_inside = [&](bool is_side, Real distance) {
    const Real c = mul(distance, cosine), s = mul(distance, sine), half = is_side ? ah : aw;
    Piece piece = {-half, half, 1};
    if (is_side) {
      piece.clip_to_strip(add(u, c), sine, cosecant, b[2]);
      piece.clip_to_strip(sub(v, s), cosine, secant, b[3]);
    } else {
      piece.clip_to_strip(add(u, s), cosine, secant, b[2]);
      piece.clip_to_strip(add(v, c), -sine, -cosecant, b[3]);
    }
    return piece;
  };
  const Piece right = edge_inside(true, aw), left = edge_inside(true, -aw);
  const Piece bottom = edge_inside(false, ah), top = edge_inside(false, -ah);

  // The overlap changes by (gain * d shared - loss * d area) / whole.
  const Real gain = over_first ? 1 : overlap + 1, loss = over_first && !is_first ? 0 : overlap;
  const Real area = area_of(a), other_area = area_of(b);
  const Real scale = quo(gain, !over_first ? area + other_area : is_first ? area : other_area);
  const Real along = (right.length() - left.length()) * gain;
  const Real across = (bottom.length() - top.length()) * gain;
  return {{(along * a[4] - across * a[5]) * scale, (along * a[5] + across * a[4]) * scale,
           dot((right.length() + left.length()) / 2, gain, -2 * ah, loss) * scale,
           dot((bottom.length() + top.length()) / 2, gain, -2 * aw, loss) * scale,
           ((left.moment() - right.moment()) + (bottom.moment() - top.moment())) * gain * scale}};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    overlap_gradient(const OverlapGradientParams p) {
  const int64 step = int64(gridDim.x) * THREADS;
  for (int64 n = p.start + int64(blockIdx.x) * THREADS + threadIdx.x; n < p.stop; n += step) {
    const bool is_first = n < p.rows;
    const int64 row = is_first ? n : n - p.rows;
    const Real grad = load_real(p.grad.first + row * p.grad.row_stride, p.grad.type);
    const Record a = read_record(p.boxes, row, p.turn), b = read_record(p.others, row, p.turn);
    const Real value = overlap(a, b, p.over_first);
    Pack<Real, 5> slopes = filled_pack<5>(is_bad(a) | is_bad(b) ? not_a_number<Real>() : 0);
    Record own, other;  // Choosing whole records would put them in local memory.
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
      own[field] = is_first ? a[field] : b[field], other[field] = is_first ? b[field] : a[field];
    }
    if (value > 0) slopes = derivatives(own, other, value, p.over_first, is_first);
    slopes[4] *= p.turn;
    Given* out = (is_first ? p.grad_boxes : p.grad_others) + 5 * row;
#pragma unroll
    for (int number = 0; number < 5; ++number) out[number] = Given(slopes[number] * grad);
  }
}
