// frames (K,), matrix (K, 3, 3), width (K,) = each region of `crop` made ready for sampling, as in
// _geometry/crops.py. A thread owns a region, which it first normalises. Macros, from plan_prepare
// in _cuda/crop.py: FRAME_BYTES (the room for each frame), and those of crop.cuh and
// boxes/normalise.cuh. NUMBERS tells boxes (4), quads (8) and matrices (6 or 9) apart.
#include "../boxes/normalise.cuh"
#include "crop.cuh"

struct CropPrepareParams {
  NormaliseParams given;
  void* frames;   // (K,) of CropFrame
  float* matrix;  // (K, 3, 3)
  int64* width;   // (K,)
  double sample_slack, least_determinant;
  int32 rows, columns, keep_aspect, antialias, allowed_samples;
  int32 sides;  // This is the picture's height plus its width.
};

constexpr bool IS_MATRIX = NUMBERS % 3 == 0;
using Numbers = Pack<REAL, NUMBERS>;
using Matrix = Pack<double, 9>;

DEVICE double along_row(const Matrix& m, int row, double u, double v) {
  return m[3 * row] * u + m[3 * row + 1] * v + m[3 * row + 2];
}

// Inverts a region's matrix, finds its outline, and returns whether that is usable.
DEVICE bool invert(const CropPrepareParams& p, const Numbers& numbers, Matrix& m,
                   Outline& outline) {
  const auto given = [&](int row, int column) -> double {
    const int n = row % 3 * 3 + column % 3;
    return n < NUMBERS ? numbers[n % NUMBERS] : n == 8;
  };
  double determinant = 0, terms = 0;
#pragma unroll
  for (int n = 0; n < 9; ++n) {
    const int row = n / 3, column = n % 3;
    const double plus = mul(given(row + 1, column + 1), given(row + 2, column + 2));
    const double minus = mul(given(row + 1, column + 2), given(row + 2, column + 1));
    m[3 * column + row] = sub(plus, minus);
    if (row == 0) {
      determinant += given(0, column) * sub(plus, minus);
      terms += fabs(given(0, column)) * (fabs(plus) + fabs(minus));
    }
  }
  const double scale = 1 / m[8];
#pragma unroll
  for (int n = 0; n < 8; ++n) m[n] = NUMBERS == 6 && n >= 6 ? 0 : m[n] * scale;
  m[8] = 1;
  bool is_sound = fabs(determinant) > p.least_determinant * terms;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const double u = (c == 1 || c == 2 ? p.columns : 0) - 0.5, v = (c > 1 ? p.rows : 0) - 0.5;
    const double near = NUMBERS == 6 ? 1 : 1 / along_row(m, 2, u, v);
    outline.x[c] = along_row(m, 0, u, v) * near, outline.y[c] = along_row(m, 1, u, v) * near;
    is_sound &= (near > 0) & (fabs(outline.x[c]) <= LARGEST_COORDINATE) &
                (fabs(outline.y[c]) <= LARGEST_COORDINATE);
  }
  return is_sound;
}

// Returns the matrix that takes the outer edges of the used columns to the outline.
DEVICE Matrix stretched(const Outline& outline, int32 rows, int32 used) {
  Matrix m;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const int c = axis == 0 ? 1 : 3;
    const double weight = NUMBERS == 4 ? 1 : outline.weight[c] / outline.weight[0];
    const double per_step = 1.0 / (axis == 0 ? used : rows);
    m[axis] = (weight * (outline.x[c] - 0.5) - (outline.x[0] - 0.5)) * per_step;
    m[3 + axis] = (weight * (outline.y[c] - 0.5) - (outline.y[0] - 0.5)) * per_step;
    m[6 + axis] = (weight - 1) * per_step;
  }
  m[2] = outline.x[0] - 0.5, m[5] = outline.y[0] - 0.5, m[8] = 1;
  const double scale = NUMBERS == 4 ? 1 : 1 / along_row(m, 2, 0.5, 0.5);
#pragma unroll
  for (int row = 0; row < 3; ++row) m[3 * row + 2] = along_row(m, row, 0.5, 0.5);
#pragma unroll
  for (int n = 0; n < 8; ++n) m[n] *= scale;
  m[8] = 1;
  return m;
}

DEVICE void centre(const Matrix& m, int32 rows, CropFrame& frame) {
  const double u = frame.used / 2, v = rows / 2;
  const double scale = NUMBERS < 8 ? 1 : 1 / along_row(m, 2, u, v);
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const double middle = along_row(m, axis, u, v) * scale;
    const double anchor = round_down(clamp(middle, -0x1p25, 0x1p25));
    Sum* terms = axis == 0 ? frame.x : frame.y;
    terms[0] = Sum((m[3 * axis] - anchor * m[6]) * scale);
    terms[1] = Sum((m[3 * axis + 1] - anchor * m[7]) * scale);
    terms[2] = Sum(middle - anchor);
    (axis == 0 ? frame.anchor_x : frame.anchor_y) = int32(anchor);
    frame.depth[axis] = Sum(m[6 + axis] * scale);
  }
}

// Returns how many samples each of the `pixels` along `length` takes when antialiasing.
DEVICE int32 sample_count(const CropPrepareParams& p, double length, int32 pixels) {
  const int32 most = greater(p.allowed_samples, (p.sides + pixels - 1) / pixels);
  return int32(clamp(round_up(length / pixels - p.sample_slack), 1.0, double(most)));
}

DEVICE CropFrame frame_of(const CropPrepareParams& p, const Numbers& numbers, Matrix& m) {
  Outline outline;
  CropFrame frame = {};
  if constexpr (IS_MATRIX) {
    if (!invert(p, numbers, m, outline)) return frame;
  } else {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      outline.x[c] = numbers[NUMBERS == 8 ? 2 * c : c == 1 || c == 2 ? 2 : 0];
      outline.y[c] = numbers[NUMBERS == 8 ? 2 * c + 1 : c > 1 ? 3 : 1];
    }
    outline.weigh();
    if (!outline.is_convex()) return frame;
  }
  frame.used = p.columns, frame.samples_u = frame.samples_v = 1;
  if (p.keep_aspect) {
    frame.used = int32(clamp(outline.steps_across(REAL(p.rows)), 1.0, double(p.columns)));
  }
  if (p.antialias) {
    const double across = outline.length(0, 1) + outline.length(3, 2);
    const double down = outline.length(0, 3) + outline.length(1, 2);
    frame.samples_u = sample_count(p, across / 2, frame.used);
    frame.samples_v = sample_count(p, down / 2, p.rows);
  }
  frame.step_u = 1 / Sum(frame.samples_u), frame.step_v = 1 / Sum(frame.samples_v);
  if constexpr (!IS_MATRIX) m = stretched(outline, p.rows, frame.used);
  centre(m, p.rows, frame);
  return frame;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) crop_prepare(const CropPrepareParams p) {
  static_assert(sizeof(CropFrame) <= FRAME_BYTES);
  normalise(p.given, [&](int32 box, const Numbers& numbers, int32 image) {
    Matrix m = {};
    CropFrame frame = frame_of(p, numbers, m);  // A bad region is zeros, and so gives no crop.
    frame.image = image;
    static_cast<CropFrame*>(p.frames)[box] = frame;
    p.width[box] = frame.used;
    const float nothing = image < 0 ? not_a_number<float>() : 0;
#pragma unroll
    for (int n = 0; n < 9; ++n) p.matrix[9 * int64(box) + n] = frame.used ? float(m[n]) : nothing;
  });
}
