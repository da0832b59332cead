// Reads numbers whose type is known only at run time, at any alignment.
#pragma once

#include "common.cuh"

// The order is that of TYPE_NAMES in _cuda/launching.py.
enum TypeCode : int32 {
  TYPE_BOOL,
  TYPE_INT8,
  TYPE_INT16,
  TYPE_INT32,
  TYPE_INT64,
  TYPE_UINT8,
  TYPE_UINT16,
  TYPE_UINT32,
  TYPE_UINT64,
  TYPE_FLOAT16,
  TYPE_BFLOAT16,
  TYPE_FLOAT32,
  TYPE_FLOAT64,
};

// Loads the numbers at `address_of(0)` and on. One branch serves all, so their loads overlap.
template <typename To, int count, typename Address>
DEVICE Pack<To, count> load_reals(Address address_of, int32 type_code) {
  const auto all_as = [&](auto sample) {
    Pack<To, count> all;
#pragma unroll
    for (int n = 0; n < count; ++n) {
      all[n] = convert<To>(load_unaligned<decltype(sample)>(address_of(n)));
    }
    return all;
  };
  switch (type_code) {
    case TYPE_BOOL:
      return all_as(boolean());
    case TYPE_INT8:
      return all_as(int8());
    case TYPE_INT16:
      return all_as(int16());
    case TYPE_INT32:
      return all_as(int32());
    case TYPE_INT64:
      return all_as(int64());
    case TYPE_UINT8:
      return all_as(uint8());
    case TYPE_UINT16:
      return all_as(uint16());
    case TYPE_UINT32:
      return all_as(uint32());
    case TYPE_UINT64:
      return all_as(uint64());
    case TYPE_FLOAT16:
      return all_as(float16());
    case TYPE_BFLOAT16:
      return all_as(bfloat16());
    case TYPE_FLOAT32:
      return all_as(float32());
    default:
      return all_as(float64());
  }
}

DEVICE double load_real(const uint8* address, int32 type_code) {
  return load_reals<double, 1>([=](int) { return address; }, type_code)[0];
}
