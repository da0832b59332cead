// Computes a box's record and the overlap of two, in the steps of _geometry/overlaps.py. None is
// fused, so that the CPU keeps the same boxes.
//
// Macros, from the plans in _cuda/overlap.py:
//   REAL     the type of the geometry
//   WORKING  the type to compute in
//   ROTATED  1 for rotated boxes
#pragma once

#include "../common/any_type.cuh"

using Given = REAL;
using Real = WORKING;

// Describes a caller's array, with any strides.
struct StridedArray {
  const uint8* first;
  int64 row_stride, step;  // in bytes
  int32 type;
  int32 is_native;  // aligned, and of type Given
};

// An upright box's record is x1, y1, x2, y2. A rotated one's is the centre, half the sides, the
// cosine and sine of the clockwise angle, and padding. A box that is not finite starts with NaN.
constexpr int FIELDS = ROTATED ? 8 : 4;
using Record = Pack<Real, FIELDS>;

DEVICE bool is_bad(const Record& box) { return box[0] != box[0]; }

DEVICE Record read_record(const StridedArray& rows, int64 row, int32 turn) {
  constexpr int NUMBERS = ROTATED ? 5 : 4;
  const auto address_of = [&](int n) { return rows.first + row * rows.row_stride + n * rows.step; };
  Pack<Given, NUMBERS> given;
  if (rows.is_native) {
#pragma unroll
    for (int n = 0; n < NUMBERS; ++n) {
      given[n] = load(reinterpret_cast<const Given*>(address_of(n)));
    }
  } else {
    given = load_reals<Given, NUMBERS>(address_of, rows.type);
  }
  bool is_finite = true;
#pragma unroll
  for (int n = 0; n < NUMBERS; ++n) is_finite &= fabs(given[n]) < infinity<Given>();
  Record box = filled_pack<FIELDS>(Real(0));
#pragma unroll
  for (int n = 0; n < 4; ++n) box[n] = given[n];
#if ROTATED
  double sine, cosine;  // rounded from float64, they are the same as the CPU's
  sincos(double(given[4]) * turn, &sine, &cosine);
  box[2] = greater(box[2], Real(0)) / 2, box[3] = greater(box[3], Real(0)) / 2;
  box[4] = Real(cosine), box[5] = Real(sine);
#endif
  if (!is_finite) box[0] = not_a_number<Real>();
  return box;
}

#if ROTATED

DEVICE Real area_of(const Record& box) { return mul(mul(box[2], box[3]), Real(4)); }

DEVICE Real dot(Real a, Real b, Real c, Real d) { return add(mul(a, b), mul(c, d)); }

struct Pose {
  Real x, y, cosine, sine;
};

// Returns the centre and the angle of `b` in the frame of `a`.
DEVICE Pose relative_pose(const Record& a, const Record& b) {
  const Real dx = sub(b[0], a[0]), dy = sub(b[1], a[1]), sine = dot(b[5], a[4], -b[4], a[5]);
  const Real cosine = sine == 0 ? Real(1) : dot(b[4], a[4], b[5], a[5]);
  return {dot(dx, a[4], dy, a[5]), dot(dy, a[4], -dx, a[5]), cosine, sine};
}

constexpr Real TINY = 0x1p-60;

// Returns the area inside the outline of `b` once that is clamped to `a`, in the frame of `a`.
DEVICE Real shared_area(const Record& a, const Record& b) {
  const Real aw = a[2], ah = a[3], bw = b[2], bh = b[3];
  auto [x, y, cosine, sine] = relative_pose(a, b);
  const Real c = fabs(cosine), s = fabs(sine);
  const bool meet = (fabs(x) < add(aw, dot(bw, c, bh, s))) &
                    (fabs(y) < add(ah, dot(bw, s, bh, c))) &
                    (fabs(dot(x, cosine, y, sine)) < add(bw, dot(aw, c, ah, s))) &
                    (fabs(dot(y, cosine, -x, sine)) < add(bh, dot(aw, s, ah, c)));
  if (!meet) return 0;

  Real ux = mul(bw, cosine), uy = mul(bw, sine), vx = -mul(bh, sine), vy = mul(bh, cosine);
  cosine = c < TINY ? TINY : cosine, sine = s < TINY ? TINY : sine;
  Real run = quo(cosine, sine), rise = quo(sine, cosine);
  Real shared = 0, px = sub(x, add(ux, vx)), py = sub(y, add(uy, vy));
#pragma unroll
  for (int edge = 0; edge < 4; ++edge) {
    const Real qx = add(x, sub(ux, vx)), qy = add(y, sub(uy, vy));
    const Real y0 = clamp(py, -ah, ah), y1 = clamp(qy, -ah, ah);
    const Real x0 = clamp(add(px, mul(sub(y0, py), run)), -aw, aw);
    const Real x1 = clamp(add(qx, mul(sub(y1, qy), run)), -aw, aw);
    const Real low = lesser(y0, y1), high = greater(y0, y1);
    const Real enters = clamp(add(py, mul(sub(x0, px), rise)), low, high);
    const Real leaves = clamp(add(qy, mul(sub(x1, qx), rise)), low, high);
    const Real middle = mul(add(enters, leaves), Real(0.5));
    shared = add(shared, dot(x0, sub(middle, y0), x1, sub(y1, middle)));
    const Real back_x = -ux, back_y = -uy, next_run = -rise;
    px = qx, py = qy, ux = vx, uy = vy, vx = back_x, vy = back_y, rise = -run, run = next_run;
  }
  return lesser(shared, lesser(area_of(a), area_of(b)));
}

#else

DEVICE Real area_of(const Record& box) { return mul(sub(box[2], box[0]), sub(box[3], box[1])); }

DEVICE Real shared_area(const Record& a, const Record& b) {
  const Real width = sub(lesser(a[2], b[2]), greater(a[0], b[0]));
  const Real height = sub(lesser(a[3], b[3]), greater(a[1], b[1]));
  return mul(greater(width, Real(0)), greater(height, Real(0)));
}

#endif

DEVICE Real overlap(const Record& a, const Record& b, bool over_first) {
  const Real shared = shared_area(a, b);
  if (!(shared > 0)) return 0;
  const Real whole = over_first ? area_of(a) : sub(add(area_of(a), area_of(b)), shared);
  return greater(quo(shared, whole), Real(0));  // which is 0 for areas that overflow
}
