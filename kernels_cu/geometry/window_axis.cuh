// Gives the geometry of any windows along one axis, in closed form: the cells of a window, and the
// windows of a cell. Neither costs more for a larger kernel or padding.
//
// Macros:
//   OFFSET             the type of a position
//   ADAPTIVE, DILATED  whether any axis may be so
#pragma once

#include "../common/common.cuh"

// Multiplies by a fraction exactly, even where the product of the integers passes 64 bits.
struct Ratio {
  uint64 whole;
  uint64 numerator;  // of what is left, so below the denominator
  uint64 denominator;
  uint64 scaled;  // numerator * 2^64 / denominator, rounded down

  struct Product {
    OFFSET quotient, remainder;
  };

  DEVICE Product times(uint64 n) const {
    const uint64 estimate = __umul64hi(n, scaled);  // right, or one short
    const uint64 left = n * numerator - estimate * denominator;
    const bool is_short = left >= denominator;
    return {OFFSET(n * whole + estimate + is_short), OFFSET(is_short ? left - denominator : left)};
  }
};

// Holds the `count` positions first, first + step, and so on.
struct Slice {
  OFFSET first, step, count;

  DEVICE OFFSET end() const { return first + (count - 1) * step + 1; }
  DEVICE bool has(OFFSET i) const { return i >= first && i < end() && (i - first) % step == 0; }
};

// Returns the range from floor(i * ratio) up to ceil((last + 1) * ratio).
DEVICE Slice adaptive_slice(const Ratio& ratio, OFFSET i, OFFSET last) {
  const OFFSET first = ratio.times(i).quotient;
  const Ratio::Product end = ratio.times(last + 1);
  return {first, 1, end.quotient + (end.remainder != 0) - first};
}

struct WindowAxis {
  int64 length;
  int64 kernel;  // 0 is adaptive
  int64 before;
  int64 counted_begin, counted_end;  // a mean divides by its taps in this range
  int64 outputs;
  Divisor stride, dilation;
  Ratio cells_per_window, windows_per_cell;
  // Window i has a tap on padded cell q only if i * stride = q modulo the dilation.
  Divisor common_factor;  // of the stride and the dilation
  Divisor period;         // dilation / common_factor: how far apart such windows are
  Ratio inverse_stride;  // the inverse of stride / common_factor modulo the period, over the period

  // Returns the distance from a window's first tap to its last.
  DEVICE OFFSET reach() const {
    return OFFSET(kernel - 1) * (DILATED ? OFFSET(dilation.value) : 1);
  }

  // Returns the taps of a window that lie in [begin, end).
  DEVICE Slice taps(OFFSET window, OFFSET begin, OFFSET end) const {
    if (ADAPTIVE && kernel == 0) return adaptive_slice(cells_per_window, window, window);
    const OFFSET start = window * OFFSET(stride.value) - OFFSET(before);
    if (!DILATED) {
      const OFFSET first = greater(start, begin);
      return {first, 1, lesser<OFFSET>(start + OFFSET(kernel), end) - first};
    }
    const OFFSET step = OFFSET(dilation.value);
    const OFFSET skipped = dilation.quotient(greater<OFFSET>(begin - start, 0) + step - 1);
    const OFFSET reached = lesser<OFFSET>(dilation.quotient(end - 1 - start) + 1, OFFSET(kernel));
    return {start + skipped * step, step, reached - skipped};
  }

  DEVICE Slice cells_of(OFFSET window) const { return taps(window, 0, OFFSET(length)); }

  DEVICE OFFSET counted_taps(OFFSET window) const {
    return taps(window, OFFSET(counted_begin), OFFSET(counted_end)).count;
  }

  // Returns all cells from the start of one window to the end of a later one.
  DEVICE Slice cells_under(OFFSET window, OFFSET last) const {
    if (ADAPTIVE && kernel == 0) return adaptive_slice(cells_per_window, window, last);
    const OFFSET first = greater<OFFSET>(window * OFFSET(stride.value) - OFFSET(before), 0);
    const OFFSET end = last * OFFSET(stride.value) - OFFSET(before) + reach() + 1;
    return {first, 1, lesser(end, OFFSET(length)) - first};
  }

  // Returns the windows that span any cell from `cell` to `last`, even between their taps.
  DEVICE Slice windows_over(OFFSET cell, OFFSET last) const {
    if (ADAPTIVE && kernel == 0) return adaptive_slice(windows_per_cell, cell, last);
    const OFFSET earliest = greater<OFFSET>(cell + OFFSET(before) - reach(), 0);
    const OFFSET first = stride.quotient(earliest + OFFSET(stride.value) - 1);
    const OFFSET end = lesser<OFFSET>(stride.quotient(last + OFFSET(before)) + 1, OFFSET(outputs));
    return {first, 1, end - first};
  }

  // Returns the windows that have a tap on a cell.
  DEVICE Slice windows_of(OFFSET cell) const {
    const Slice spanning = windows_over(cell, cell);
    if (!DILATED || dilation.value == 1) return spanning;

    OFFSET padded = cell + OFFSET(before), first = spanning.first;
    const OFFSET last = first + spanning.count - 1;
    if (common_factor.divmod(padded) != 0) return {0, 1, 0};
    const OFFSET step = OFFSET(period.value);
    const OFFSET phase = inverse_stride.times(padded).remainder;
    first = phase + period.quotient(first - phase + step - 1) * step;
    return {first, step, first > last ? 0 : period.quotient(last - first) + 1};
  }
};
