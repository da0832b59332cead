// CUDA's keywords, vectors and half-precision types. NVIDIA's headers would take g++ far longer
// than the kernels do.
#pragma once

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __constant__ const
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : __builtin_trap())

using size_t = unsigned long;
using ptrdiff_t = long;

// Constant for each fiber, though the scheduler writes them.
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

#define EMULATED_VECTORS(name, T)                                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(char, signed char)
EMULATED_VECTORS(uchar, unsigned char)
EMULATED_VECTORS(short, short)
EMULATED_VECTORS(ushort, unsigned short)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)
EMULATED_VECTORS(longlong, long long)
EMULATED_VECTORS(ulonglong, unsigned long long)
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(double, double)

struct int3 {
  int x, y, z;
};
struct float3 {
  float x, y, z;
};
inline int3 make_int3(int x, int y, int z) { return {x, y, z}; }
inline float3 make_float3(float x, float y, float z) { return {x, y, z}; }

inline int __float_as_int(float v) { return __builtin_bit_cast(int, v); }
inline unsigned __float_as_uint(float v) { return __builtin_bit_cast(unsigned, v); }
inline float __int_as_float(int v) { return __builtin_bit_cast(float, v); }
inline float __uint_as_float(unsigned v) { return __builtin_bit_cast(float, v); }
inline long long __double_as_longlong(double v) { return __builtin_bit_cast(long long, v); }
inline double __longlong_as_double(long long v) { return __builtin_bit_cast(double, v); }

namespace emulator {

constexpr unsigned short kNarrowNan = 0x7fff;

// Rounding to odd first makes a second rounding give what a single one would.
inline float to_odd_float(double v) {
  float nearest = float(v);
  if (double(nearest) == v || v != v) return nearest;
  bool grew = __builtin_fabs(nearest) > __builtin_fabs(v);
  return __uint_as_float((__float_as_uint(nearest) - grew) | 1);
}

struct HalfFormat {
  static float widen(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
  static unsigned short narrow(float v) {
    return v != v ? kNarrowNan : __builtin_bit_cast(unsigned short, _Float16(v));
  }
};

struct BrainFormat {
  static float widen(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }
  static unsigned short narrow(float v) {
    unsigned bits = __float_as_uint(v);
    return v != v ? kNarrowNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class Format>
struct Narrow {
  unsigned short bits;
  Narrow() = default;
  Narrow(float v) : bits(Format::narrow(v)) {}
  template <class T, class = decltype(double(T()))>
  Narrow(T v) : Narrow(to_odd_float(double(v))) {}
  operator float() const { return Format::widen(bits); }
};

// g++ would align a shared array to 16 bytes. A GPU promises only its element's alignment.
template <class Array>
struct alignas(alignof(Array) < 16 ? 16 : alignof(Array)) LeastAligned {
  char skew[alignof(Array) % 16];
  Array value;
};

template <class T>
struct alignas(4) Pair {
  T x, y;
};

}  // namespace emulator

using __half = emulator::Narrow<emulator::HalfFormat>;
using __nv_bfloat16 = emulator::Narrow<emulator::BrainFormat>;
using __half2 = emulator::Pair<__half>;
using __nv_bfloat162 = emulator::Pair<__nv_bfloat16>;
using half = __half;
using half2 = __half2;

#define EMULATED_CONVERSIONS(name, pair, T, T2)                                            \
  inline float __##name##2float(T v) { return v; }                                         \
  inline T __float2##name(float v) { return v; }                                           \
  inline T __float2##name##_rn(float v) { return v; }                                      \
  inline T __double2##name(double v) { return v; }                                         \
  inline float2 __##pair##2float2(T2 v) { return {v.x, v.y}; }                             \
  inline T2 __floats2##pair##_rn(float x, float y) { return {x, y}; }                      \
  inline T2 __float22##pair##_rn(float2 v) { return {v.x, v.y}; }                          \
  inline T2 __halves2##pair(T x, T y) { return {x, y}; }                                   \
  inline float __low2float(T2 v) { return v.x; }                                           \
  inline float __high2float(T2 v) { return v.y; }                                          \
  inline unsigned short __##name##_as_ushort(T v) { return v.bits; }                       \
  inline T __ushort_as_##name(unsigned short bits) { return __builtin_bit_cast(T, bits); } \
  inline bool __hisnan(T v) { return float(v) != float(v); }                               \
  inline T __hmax_nan(T a, T b) {                                                          \
    if (__hisnan(a) || __hisnan(b)) return __ushort_as_##name(emulator::kNarrowNan);       \
    return a > b || (a == b && a.bits < b.bits) ? a : b;                                   \
  }                                                                                        \
  inline T2 __hmax2_nan(T2 a, T2 b) { return {__hmax_nan(a.x, b.x), __hmax_nan(a.y, b.y)}; }
EMULATED_CONVERSIONS(half, half2, __half, __half2)
EMULATED_CONVERSIONS(bfloat16, bfloat162, __nv_bfloat16, __nv_bfloat162)
