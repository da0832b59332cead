// Defines the types, conversions, vector accesses and arithmetic that every kernel shares.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// These are named as NumPy names them, so that a dtype's name is its C++ type. NVRTC has no
// <cstdint>.
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float32 = float;
using float64 = double;
// Unlike C++'s bool, it is true whatever byte other than 0 it holds. Pillow's True is 255.
enum class boolean : uint8 {};

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr uint32 ALL_LANES = 0xffffffffu;

template <typename A, typename B>
constexpr bool is_same = false;
template <typename A>
constexpr bool is_same<A, A> = true;
template <typename T>
constexpr bool is_16_bit_float = is_same<T, float16> || is_same<T, bfloat16>;
template <typename T>
constexpr bool is_floating = is_16_bit_float<T> || is_same<T, float> || is_same<T, double>;

template <bool condition, typename IfTrue, typename IfFalse>
struct Selection {
  using Type = IfTrue;
};
template <typename IfTrue, typename IfFalse>
struct Selection<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool condition, typename IfTrue, typename IfFalse>
using Select = typename Selection<condition, IfTrue, IfFalse>::Type;

// This is the type of the sums and the geometry for a result of type T.
template <typename T>
using SumOf = Select<is_same<T, double>, double, float>;

template <typename To, typename From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

// Conversions

template <typename To, typename From>
DEVICE To convert(From value) {
  if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (is_same<From, boolean>) {
    return convert<To>(uint8(value != boolean()));
  } else if constexpr (is_same<From, float16>) {
    return convert<To>(__half2float(value));
  } else if constexpr (is_same<From, bfloat16>) {
    return convert<To>(__bfloat162float(value));
  } else if constexpr (is_same<To, float16>) {
    if constexpr (is_same<From, double>) {
      return __double2half(value);
    } else {
      return __float2half_rn(static_cast<float>(value));
    }
  } else if constexpr (is_same<To, bfloat16>) {
    return __float2bfloat16_rn(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// Returns what an invalid box gives: NaN, or 0 for an integer type.
template <typename T>
DEVICE T not_a_number() {
  if constexpr (is_floating<T>) {
    return convert<T>(bit_cast<float>(0x7fc00000u));
  } else {
    return T(0);
  }
}

template <typename T>
DEVICE T infinity() {
  return convert<T>(bit_cast<float>(0x7f800000u));
}

template <typename T>
DEVICE T load_unaligned(const void* address) {
  T value;
  memcpy(static_cast<void*>(&value), address, sizeof(T));
  return value;
}

// Vector accesses

// Holds `count` consecutive elements, a power of two. They move 16 bytes at a time, or all at once
// if they are fewer, and their address must be aligned to that size.
template <typename T, int count>
struct Pack {
  T at[count];
  DEVICE T& operator[](int i) { return at[i]; }
  DEVICE const T& operator[](int i) const { return at[i]; }
};

template <int bytes>
using Word = Select<
    (bytes >= 16), uint4,
    Select<bytes == 8, uint2, Select<bytes == 4, uint32, Select<bytes == 2, uint16, uint8>>>>;

template <typename T, int count>
using WordsOf = Pack<Word<sizeof(T) * count>, (sizeof(T) * count + 15) / 16>;

// Loads from global memory that the kernel does not write, so the load can pass any store.
template <int count, typename T>
DEVICE Pack<T, count> load_pack(const T* address) {
  WordsOf<T, count> words;
#pragma unroll
  for (int i = 0; i < int(sizeof(words) / sizeof(words[0])); ++i) {
    words[i] = __ldg(reinterpret_cast<const Word<sizeof(T) * count>*>(address) + i);
  }
  return bit_cast<Pack<T, count>>(words);
}

template <typename T>
DEVICE T load(const T* address) {
  return load_pack<1>(address)[0];
}

// Loads under a predicate, which unlike a branch lets later loads start beside it.
template <int count, typename T>
DEVICE Pack<T, count> load_or_zero(const T* address, bool is_there) {
  WordsOf<T, count> words = {};
  if (is_there) words = bit_cast<WordsOf<T, count>>(load_pack<count>(address));
  return bit_cast<Pack<T, count>>(words);
}

// Reads from shared memory, or any other that the kernel writes.
template <int count, typename T>
DEVICE Pack<T, count> read_pack(const T* address) {
  WordsOf<T, count> words;
#pragma unroll
  for (int i = 0; i < int(sizeof(words) / sizeof(words[0])); ++i) {
    words[i] = reinterpret_cast<const Word<sizeof(T) * count>*>(address)[i];
  }
  return bit_cast<Pack<T, count>>(words);
}

template <typename T, int count>
DEVICE void store_pack(T* address, const Pack<T, count>& pack) {
  const auto words = bit_cast<WordsOf<T, count>>(pack);
#pragma unroll
  for (int i = 0; i < int(sizeof(words) / sizeof(words[0])); ++i) {
    reinterpret_cast<Word<sizeof(T) * count>*>(address)[i] = words[i];
  }
}

template <typename To, typename From, int count>
DEVICE Pack<To, count> convert_pack(const Pack<From, count>& from) {
  Pack<To, count> to;
#pragma unroll
  for (int i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  return to;
}

template <int count, typename T>
DEVICE Pack<T, count> filled_pack(T value) {
  Pack<T, count> pack;
#pragma unroll
  for (int i = 0; i < count; ++i) pack[i] = value;
  return pack;
}

// Arithmetic

// Each rounds once and is never fused, so that every back end picks the same pixels.
DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float sub(float a, float b) { return __fsub_rn(a, b); }
DEVICE float mul(float a, float b) { return __fmul_rn(a, b); }
DEVICE float quo(float a, float b) { return __fdiv_rn(a, b); }
DEVICE double add(double a, double b) { return __dadd_rn(a, b); }
DEVICE double sub(double a, double b) { return __dsub_rn(a, b); }
DEVICE double mul(double a, double b) { return __dmul_rn(a, b); }
DEVICE double quo(double a, double b) { return __ddiv_rn(a, b); }

DEVICE float round_down(float value) { return floorf(value); }
DEVICE double round_down(double value) { return floor(value); }
DEVICE float round_up(float value) { return ceilf(value); }
DEVICE double round_up(double value) { return ceil(value); }
DEVICE float round_half_away(float value) { return roundf(value); }
DEVICE double round_half_away(double value) { return round(value); }

// For floating types these ignore a NaN, so `clamp` sends one to `low`.
template <typename T>
DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
DEVICE T greater(T a, T b) {
  return b > a ? b : a;
}
DEVICE float lesser(float a, float b) { return fminf(a, b); }
DEVICE float greater(float a, float b) { return fmaxf(a, b); }
DEVICE double lesser(double a, double b) { return fmin(a, b); }
DEVICE double greater(double a, double b) { return fmax(a, b); }

template <typename T>
DEVICE T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// Holds a number of the launch in both precisions, which spares each thread a slow conversion.
struct Constant {
  double wide;
  float narrow;

  template <typename Real>
  DEVICE Real as() const {
    return is_same<Real, double> ? Real(wide) : Real(narrow);
  }
};

// Divides a number that is not negative by a constant of the launch, with one multiplication.
// The 32-bit form needs a constant below 2^31. `divisor` in _cuda/launching.py fills it in.
struct Divisor {
  int64 value;
  uint64 wide_multiplier;
  uint32 narrow_multiplier, shift;

  DEVICE int32 quotient(int32 n) const {
    return int32((__umulhi(uint32(n), narrow_multiplier) + uint32(n)) >> shift);
  }
  DEVICE int64 quotient(int64 n) const {
    return int64((__umul64hi(uint64(n), wide_multiplier) + uint64(n)) >> shift);
  }
  // Returns the remainder and leaves the quotient in `n`.
  template <typename Integer>
  DEVICE Integer divmod(Integer& n) const {
    const Integer whole = n;
    n = quotient(whole);
    return whole - n * Integer(value);
  }
};
