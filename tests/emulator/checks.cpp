// Judges every memory access of a kernel, and reports its undefined behaviour.
//
// Kernels are compiled with g++'s sanitizer instrumentation, but linked to these hooks instead of
// the sanitizers' libraries. That bounds an array to the byte at both ends, which guard pages
// cannot, lets inputs be read in place, and finds a race whatever order the threads ran in.
#include <string.h>

#include "state.h"

namespace emulator {

alignas(16) unsigned char dynamic_shared[kMaxSharedBytes];

namespace {

constexpr uint16_t kPoison = 0x7ffd;  // as POISON in memory.py

// Time advances at each barrier.
struct Access {
  uint64_t time : 54, thread : 10;
};

struct History {
  Access write, read, earlier_read, atomic;
};

History histories[kMaxSharedBytes];  // of each byte: the static ones, then the dynamic ones
uint64_t now = 1, last_block_barrier;
uint64_t last_warp_barrier[kMaxThreads][32];  // that a thread shared with each lane of its warp

bool races(Access earlier) {
  if (earlier.time < last_block_barrier || earlier.thread == running) return false;
  return earlier.thread / 32 != running / 32 ||
         earlier.time >= last_warp_barrier[running][earlier.thread % 32];
}

enum Use { kRead, kWrite, kAtomic };
constexpr const char* kUseNames[] = {"read", "write", "atomic"};

void check_shared(uintptr_t offset, uintptr_t size, Use use, const void* caller) {
  const Access self = {now, uint64_t(running)};
  auto require_order = [&](Access earlier, Use earlier_use) {
    if (races(earlier))
      fail(caller, "race in shared memory: no barrier lies between this %s and thread %d's %s",
           kUseNames[use], int(earlier.thread), kUseNames[earlier_use]);
  };
  for (History* byte = histories + offset; size--; ++byte) {
    require_order(byte->write, kWrite);
    if (use != kAtomic) require_order(byte->atomic, kAtomic);
    if (use == kRead) {
      // Of all the earlier readers, keep one that nothing orders before this one.
      if (!races(byte->earlier_read) || byte->read.thread / 32 != running / 32)
        if (races(byte->read)) byte->earlier_read = byte->read;
      byte->read = self;
    } else {
      require_order(byte->read, kRead);
      require_order(byte->earlier_read, kRead);
      (use == kWrite ? byte->write : byte->atomic) = self;
    }
  }
}

[[noreturn]] void fail_out_of_bounds(uintptr_t at, uintptr_t size, Use use, const void* caller) {
  uintptr_t dynamic = uintptr_t(dynamic_shared), shared = uintptr_t(request->entry->shared);
  Region nearest = {0, 0};
  auto distance = [&](Region r) {
    return at < r.begin ? r.begin - at : at < r.end ? 0 : at - r.end;
  };
  auto consider = [&](Region r) { nearest = distance(r) < distance(nearest) ? r : nearest; };
  for (unsigned i = 0; i < request->region_count; ++i) consider(request->regions[i]);
  consider({dynamic, dynamic + request->shared_bytes});
  consider({shared, uintptr_t(request->entry->shared_end)});
  const char* what = nearest.begin == dynamic  ? "dynamic shared memory"
                     : nearest.begin == shared ? "static shared memory"
                     : nearest.begin           ? "the nearest array"
                                               : "a null pointer";
  fail(caller, "%s out of bounds: %lu bytes at offset %ld of %s, which has %lu", kUseNames[use],
       size, long(at - nearest.begin), what, nearest.end - nearest.begin);
}

inline void check(const void* address, uintptr_t size, Use use, const void* caller) {
  const uintptr_t at = uintptr_t(address);
  if (at - stack < kStackBytes) return;
  auto within = [&](uintptr_t begin, uintptr_t end) {
    return at >= begin && at < end && size <= end - at;
  };
  bool read_only = false;
  for (unsigned i = 0; i < request->region_count; ++i) {
    const Region& region = request->regions[i];
    if (!within(region.begin, region.end)) continue;
    if (use == kRead || region.writable) {
      if (i > 0) request->requested_bytes += size;
      return;
    }
    read_only = true;
  }
  const Entry& entry = *request->entry;
  uintptr_t dynamic = uintptr_t(dynamic_shared), shared = uintptr_t(entry.shared);
  if (within(shared, uintptr_t(entry.shared_end)))
    return check_shared(at - shared, size, use, caller);
  if (within(dynamic, dynamic + request->shared_bytes))
    return check_shared(entry.shared_end - entry.shared + at - dynamic, size, use, caller);
  if (use == kRead && within(uintptr_t(entry.image), shared - 4096)) return;  // constant tables
  if (read_only) fail(caller, "%s to a read-only input", kUseNames[use]);
  fail_out_of_bounds(at, size, use, caller);
}

void poison(const void* memory, uintptr_t size) {
  for (uintptr_t i = 0; i < (size + 1) / 2; ++i) ((uint16_t*)memory)[i] = kPoison;
}

}  // namespace

void note_new_block() {
  poison(request->entry->shared, request->entry->shared_end - request->entry->shared);
  poison(dynamic_shared, request->shared_bytes);
  note_block_barrier();
}

void note_block_barrier() { last_block_barrier = ++now; }

void note_warp_barrier(int warp, unsigned mask) {
  ++now;
  for (unsigned lanes = mask; lanes; lanes &= lanes - 1) {
    uint64_t* shared_with = last_warp_barrier[warp * 32 + __builtin_ctz(lanes)];
    for (int other = 0; other < 32; ++other)
      if (mask >> other & 1) shared_with[other] = now;
  }
}

#define CALLER __builtin_return_address(0)

void check_copy(void* target, const void* source, unsigned long size) {
  if (size && source) check(source, size, kRead, CALLER);
  if (size) check(target, size, kWrite, CALLER);
}

void check_atomic(const void* address, unsigned long size) {
  check(address, size, kAtomic, CALLER);
}

extern "C" {

#define ACCESS_HOOKS(size)                                             \
  void __tsan_read##size(void* at) { check(at, size, kRead, CALLER); } \
  void __tsan_write##size(void* at) { check(at, size, kWrite, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __tsan_read_range(void* at, uintptr_t size) { check(at, size, kRead, CALLER); }
void __tsan_write_range(void* at, uintptr_t size) { check(at, size, kWrite, CALLER); }
void __tsan_init() {}

#define UNDEFINED(hook, cause) \
  void __ubsan_handle_##hook##_abort() { fail(CALLER, cause); }
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(out_of_bounds, "index out of bounds of a fixed-size array")
UNDEFINED(float_cast_overflow, "cast of NaN or a huge value to an integer")
UNDEFINED(divrem_overflow, "integer division by zero, or its overflow")
UNDEFINED(shift_out_of_bounds, "shift by a negative count or by the whole width")
UNDEFINED(add_overflow, "signed overflow in an addition")
UNDEFINED(sub_overflow, "signed overflow in a subtraction")
UNDEFINED(mul_overflow, "signed overflow in a multiplication")
UNDEFINED(negate_overflow, "signed overflow in a negation")

}  // extern "C"

}  // namespace emulator
