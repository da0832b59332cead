// Describes a kernel's parameters, so that they can be compared with their ctypes twin.
#pragma once

namespace emulator {

template <class Parameters>
Parameters parameters_of(void (*)(Parameters));

// 'p' a pointer, 'f' a float, 'b' a bool, 'i' signed, 'u' unsigned, '?' anything else.
template <class T>
constexpr char kKind = '?';
template <class T>
constexpr char kKind<T*> = 'p';
template <>
constexpr char kKind<float> = 'f';
template <>
constexpr char kKind<double> = 'f';
template <>
constexpr char kKind<bool> = 'b';
#define EMULATED_INTEGER(T)             \
  template <>                           \
  constexpr char kKind<signed T> = 'i'; \
  template <>                           \
  constexpr char kKind<unsigned T> = 'u';
EMULATED_INTEGER(char)
EMULATED_INTEGER(short)
EMULATED_INTEGER(int)
EMULATED_INTEGER(long)
EMULATED_INTEGER(long long)

template <class T>
T value_of(const T&);

template <class T>
constexpr bool has_kind(char kind) {
  return __is_enum(T) ? kind == 'i' || kind == 'u' : kKind<T> == kind;
}

template <class T>
constexpr bool kPointsToConst = false;
template <class T>
constexpr bool kPointsToConst<const T*> = true;

}  // namespace emulator

// The linker and layout.ld define these.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], shared_begin[],
    shared_end[];
