// What the scheduler and the checks share during one launch.
#pragma once

#include <stdint.h>

#include "scheduler.h"

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr unsigned kStackBytes = 256 << 10;
constexpr unsigned kMaxSharedBytes = 64 << 10;  // sm_75's

struct Region {
  uintptr_t begin, end;
  bool writable;
};

// The twin of `_Request` in runtime.py.
struct Request {
  const Entry* entry;
  const void* parameters;
  const Region* regions;  // the first holds the parameters
  unsigned region_count, shared_bytes;
  uint3 grid, block;
  bool reverse, flush_subnormals;
  uint64_t requested_bytes;  // by every thread, of the arrays in global memory
  uintptr_t fault_offset;    // of the faulting instruction in the kernel's library, or 0
  char fault[512];
};

extern Request* request;
extern int running;      // the thread's rank in its block
extern uintptr_t stack;  // the lowest address of its stack

[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(const void* instruction,
                                                             const char* format, ...);

// The events that order accesses to shared memory.
void note_new_block();
void note_block_barrier();
void note_warp_barrier(int warp, unsigned mask);

}  // namespace emulator
