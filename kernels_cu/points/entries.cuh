// The list from which the gradient of the value is gathered. It reads no macros.
#pragma once

#include "../common/common.cuh"

// A point's cell is its first pixel that is on the level, or S if it has none. Its number counts
// through the Q * T points of its head.
struct __align__(8) Entry {
  int32 cell, number;
};

// A cell's entries in the sorted list of its head.
struct __align__(8) Range {
  int32 begin, end;
};
