// Runs a launch one block at a time, with a fiber for each thread. A warp runs as far ahead of the
// others as barriers let it, and so does a lane, which is the worst that hardware may do.
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include "state.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

// swapcontext would make a system call at every switch.
extern "C" void switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden switch_stacks
  .globl switch_stacks
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace emulator {

Request* request;
int running;
uintptr_t stack;

namespace {

struct Fiber {
  void* context;  // null until it starts
  char* stack;
  uint3 index;
  Meeting kind;
  unsigned mask;
  int source;
  Bits value, result;
  const void* caller;
};

struct Warp {
  unsigned ready, meeting, live;  // sets of lanes
};

struct Barrier {
  int arrived, votes, result, line;
  const char* file;
  const void* caller;
};

Fiber fibers[kMaxThreads];
Warp warps[kMaxThreads / 32];
Barrier barrier;
int thread_count;
void* scheduler;
sigjmp_buf escape;
thread_local bool launching;

// Threads that never wait share one stack, which stays in the cache.
char* stacks[kMaxThreads];
int stacks_made, stacks_free;
char* free_stacks[kMaxThreads];

char* take_stack() {
  if (stacks_free) return free_stacks[--stacks_free];
  constexpr unsigned kPage = 4096;
  void* memory = mmap(nullptr, kStackBytes + 3 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  char* usable = static_cast<char*>(memory) + kPage;
  if (mprotect(usable, kStackBytes + kPage, PROT_READ | PROT_WRITE)) fail(nullptr, "out of memory");
  char* staggered = usable + stacks_made % 64 * 64;  // spreads the stacks over the cache's sets
  return stacks[stacks_made++] = staggered;
}

void yield() { switch_stacks(&fibers[running].context, scheduler); }

void thread_main() {
  request->entry->run(request->parameters);
  warps[running / 32].live &= ~(1u << running % 32);
  free_stacks[stacks_free++] = fibers[running].stack;
  yield();
}

void select(int thread) {
  running = thread;
  threadIdx = fibers[thread].index;
}

void resume(int thread) {
  select(thread);
  Fiber& fiber = fibers[thread];
  if (!fiber.context) {
    fiber.stack = take_stack();
    void** top = reinterpret_cast<void**>(fiber.stack + kStackBytes);
    top[-2] = reinterpret_cast<void*>(thread_main);
    fiber.context = top - 8;  // below the six saved registers
  }
  stack = reinterpret_cast<uintptr_t>(fiber.stack);
  switch_stacks(&scheduler, fiber.context);
}

void run_warp(int number) {
  Warp& warp = warps[number];
  while (warp.ready) {
    int lane = request->reverse ? 31 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
    warp.ready &= ~(1u << lane);
    resume(number * 32 + lane);
  }
  if (!warp.meeting) return;
  select(number * 32 + __builtin_ctz(warp.meeting));
  const Fiber& stuck = fibers[running];
  if (unsigned gone = stuck.mask & ~warp.live)
    fail(stuck.caller, "the mask %#x names exited or absent lanes %#x", stuck.mask, gone);
  fail(stuck.caller, "divergent warp: not all lanes of the mask %#x reach this call", stuck.mask);
}

void run_block() {
  int warp_count = (thread_count + 31) / 32;
  for (int thread = 0; thread < thread_count; ++thread) fibers[thread].context = nullptr;
  for (int number = 0; number < warp_count; ++number) {
    int lanes = thread_count - number * 32;
    warps[number] = {0, 0, lanes < 32 ? (1u << lanes) - 1 : ~0u};
  }
  barrier = {};
  note_new_block();
  for (;;) {
    for (int step = 0; step < warp_count; ++step) {
      int number = request->reverse ? warp_count - 1 - step : step;
      warps[number].ready = warps[number].live;
      run_warp(number);
    }
    if (!barrier.arrived) return;
    if (barrier.arrived < thread_count)
      fail(barrier.caller, "divergent barrier: %d of %d threads reach it, and the rest have exited",
           barrier.arrived, thread_count);
    barrier = {0, 0, barrier.votes};
    note_block_barrier();
  }
}

uint3 unravel(Bits rank, uint3 size) {
  return {unsigned(rank % size.x), unsigned(rank / size.x % size.y),
          unsigned(rank / size.x / size.y)};
}

void run_grid() {
  gridDim = request->grid, blockDim = request->block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  for (int thread = 0; thread < thread_count; ++thread)
    fibers[thread].index = unravel(thread, blockDim);
  for (stacks_free = 0; stacks_free < stacks_made; ++stacks_free)
    free_stacks[stacks_free] = stacks[stacks_free];
  Bits blocks = Bits(gridDim.x) * gridDim.y * gridDim.z;
  for (Bits step = 0; step < blocks; ++step) {
    blockIdx = unravel(request->reverse ? blocks - 1 - step : step, gridDim);
    run_block();
  }
}

void settle(Fiber* lanes, Meeting kind, unsigned mask) {
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane)
    if (mask >> lane & 1 && lanes[lane].value) votes |= 1u << lane;
  for (int lane = 0; lane < 32; ++lane) {
    if (!(mask >> lane & 1)) continue;
    Fiber& fiber = lanes[lane];
    fiber.result = kind == Meeting::ballot ? votes : 0;
    if (kind == Meeting::shuffle) fiber.result = lanes[fiber.source].value;
    if (kind == Meeting::match)
      for (int other = 0; other < 32; ++other)
        if (mask >> other & 1 && lanes[other].value == fiber.value) fiber.result |= 1u << other;
  }
}

// Accesses are checked before they happen, so this is left with little but a smashed stack.
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
struct sigaction earlier_actions[NSIG];

void on_signal(int number) {
  if (launching) fail(nullptr, "%s", strsignal(number));
  sigaction(number, &earlier_actions[number], nullptr);  // another thread's: it will fault again
}

}  // namespace

void fail(const void* instruction, const char* format, ...) {
  char cause[400];
  va_list values;
  va_start(values, format);
  vsnprintf(cause, sizeof cause, format, values);
  va_end(values);
  snprintf(request->fault, sizeof request->fault, "%s; thread (%u, %u, %u) of block (%u, %u, %u)",
           cause, threadIdx.x, threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
  if (instruction)
    request->fault_offset = static_cast<const char*>(instruction) - 1 - request->entry->image;
  siglongjmp(escape, 1);
}

int block_barrier(int predicate, const char* file, int line) {
  const void* caller = __builtin_return_address(0);
  if (barrier.arrived++ && (barrier.line != line || barrier.file != file))
    fail(caller, "divergent barrier: other threads wait at %s:%d", barrier.file, barrier.line);
  barrier.file = file, barrier.line = line, barrier.caller = caller;
  barrier.votes += predicate != 0;
  yield();
  return barrier.result;
}

Bits warp_meeting(Meeting kind, unsigned mask, Bits value, int source) {
  const void* caller = __builtin_return_address(0);
  int lane = running % 32;
  if (!(mask >> lane & 1)) fail(caller, "the mask %#x leaves out the caller's lane", mask);
  if (kind == Meeting::shuffle && !(mask >> source & 1))
    fail(caller, "a shuffle reads lane %d, which is outside the mask %#x", source, mask);
  Warp& warp = warps[running / 32];
  Fiber *lanes = fibers + running - lane, &self = lanes[lane];
  self.kind = kind, self.mask = mask, self.value = value, self.source = source;
  self.caller = caller;
  warp.meeting |= 1u << lane;
  bool complete = (warp.meeting & mask) == mask;
  for (int other = 0; complete && other < 32; ++other)
    if (mask >> other & 1) complete = lanes[other].mask == mask && lanes[other].kind == kind;
  if (complete) {
    settle(lanes, kind, mask);
    if (kind == Meeting::sync) note_warp_barrier(running / 32, mask);
    warp.meeting &= ~mask, warp.ready |= mask;
  }
  yield();
  return self.result;
}

void check_launch_bounds(unsigned threads, unsigned, unsigned) {
  if (unsigned(thread_count) > threads)
    fail(nullptr, "%d threads exceed __launch_bounds__(%u)", thread_count, threads);
}

extern "C" void emulate_launch(Request* launch) {
  static char signal_stack[1 << 16];
  stack_t ours = {signal_stack, 0, sizeof signal_stack}, earlier_stack;
  sigaltstack(&ours, &earlier_stack);
  struct sigaction action = {};
  action.sa_handler = on_signal, action.sa_flags = SA_ONSTACK | SA_NODEFER;
  for (int number : kSignals) sigaction(number, &action, &earlier_actions[number]);
  const unsigned control = _mm_getcsr();
  constexpr unsigned kFlushInputsAndResults = 0x8040;

  request = launch, launching = true;
  if (!sigsetjmp(escape, 0)) {
    if (launch->flush_subnormals) _mm_setcsr(control | kFlushInputsAndResults);
    run_grid();
  }
  launching = false;

  _mm_setcsr(control);
  for (int number : kSignals) sigaction(number, &earlier_actions[number], nullptr);
  sigaltstack(&earlier_stack, nullptr);
}

}  // namespace emulator
