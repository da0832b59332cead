// What a compiled kernel asks of the scheduler.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace emulator {

using Bits = unsigned long long;

enum class Meeting { sync, shuffle, ballot, match };

// Waits for the whole block, and counts the threads whose predicate holds.
int block_barrier(int predicate, const char* file, int line);

// Waits for the lanes in `mask`. A shuffle returns the value of lane `source`.
Bits warp_meeting(Meeting kind, unsigned mask, Bits value, int source);

void check_copy(void* target, const void* source, unsigned long size);
void check_launch_bounds(unsigned threads, unsigned = 0, unsigned = 0);
void check_atomic(const void* address, unsigned long size);

extern unsigned char dynamic_shared[];

// What the scheduler needs of a compiled kernel. Its library's .bss holds nothing but
// the static shared variables.
struct Entry {
  void (*run)(const void* parameters);
  const char *image, *shared, *shared_end;
};

}  // namespace emulator
