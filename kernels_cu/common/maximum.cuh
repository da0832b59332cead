// Every maximum follows one rule: a NaN beats any number, and the first of equals wins.
#pragma once

#include "common.cuh"

template <typename T>
using Comparable = Select<is_16_bit_float<T>, float, Select<is_same<T, boolean>, uint8, T>>;

template <typename T>
DEVICE bool beats(T later, T earlier) {
  if constexpr (is_floating<T>) {
    return !(later <= earlier) & (earlier == earlier);
  } else {
    return later > earlier;
  }
}

// Holds a maximum and where it lies.
template <typename T, typename Index>
struct Maximum {
  Comparable<T> value;
  Index argmax;

  DEVICE static Maximum of(T value, Index at) { return {convert<Comparable<T>>(value), at}; }
  DEVICE T result() const { return convert<T>(value); }

  // Takes in a cell that comes after all those seen so far.
  DEVICE void absorb(const Maximum& later) {
    const bool wins = beats(later.value, value);
    value = wins ? later.value : value;
    argmax = wins ? later.argmax : argmax;
  }

  // Takes in cells from anywhere.
  DEVICE void merge(const Maximum& other) {
    const bool wins =
        beats(other.value, value) | (other.argmax < argmax & !beats(value, other.value));
    value = wins ? other.value : value;
    argmax = wins ? other.argmax : argmax;
  }
};

// Holds a maximum without its argmax. Where -0 and +0 tie, it is either.
template <typename T>
struct Largest {
  T value;

  DEVICE static Largest of(T value, int64) { return {value}; }
  DEVICE T result() const {
    return is_same<T, boolean> ? convert<T>(convert<uint8>(value)) : value;
  }

  DEVICE void absorb(const Largest& later) {
#if __CUDA_ARCH__ >= 800
    // These cards have a maximum that keeps NaN, in one instruction.
    if constexpr (is_16_bit_float<T>) return void(value = __hmax_nan(value, later.value));
#ifdef __CUDACC_RTC__
    if constexpr (is_same<T, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(later.value));
      return;
    }
#endif
#endif
    using Wide = Comparable<T>;
    value = beats(convert<Wide>(later.value), convert<Wide>(value)) ? later.value : value;
  }
  DEVICE void merge(const Largest& other) { absorb(other); }
};
