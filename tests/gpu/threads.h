// A block's threads as fibers on one CPU thread.
//
// Each warp runs as far ahead of the others as barriers allow, and the order of the warps changes
// from block to block, so that a missing barrier gives wrong numbers.
#pragma once

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

// The sanitizer would take a switch of stacks for an overflow.
#define SWITCHES_STACKS __attribute__((noinline, no_sanitize("address")))

[[noreturn]] inline void fail(const char* reason) {
  std::fprintf(stderr, "%s\n", reason);
  std::_Exit(1);
}

struct Extent {
  unsigned x, y;
};
inline Extent threadIdx, blockIdx, blockDim, gridDim;

namespace threads {

constexpr unsigned LANES = 32, MAX_THREADS = 1024, STACK_BYTES = 64 << 10;

enum class State { Running, AtWarpOp, AtBarrier, Finished };

// What a lane gives to an op of its whole warp, and gets back.
struct Lane {
  unsigned words[6];
  float sums[4];
  const void* row;
};
using WarpOp = void (*)(Lane*);

struct Fiber {
  void* place[5];
  State state;
  WarpOp op;
  bool has_stack;
};

inline Fiber fibers[MAX_THREADS];
inline Lane lanes[MAX_THREADS];
inline void* scheduler[5];
inline std::function<void()> kernel;

SWITCHES_STACKS inline void jump(void** place) { __builtin_longjmp(place, 1); }

SWITCHES_STACKS inline void pause(State state) {
  Fiber& own = fibers[threadIdx.x];
  own.state = state;
  if (!__builtin_setjmp(own.place)) jump(scheduler);
}

SWITCHES_STACKS inline void live() {
  for (;;) {
    kernel();
    pause(State::Finished);
  }
}

SWITCHES_STACKS inline void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, live, 0);
  fiber.has_stack = true;
  setcontext(&context);
}

SWITCHES_STACKS inline void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  Fiber& fiber = fibers[threadIdx.x];
  fiber.has_stack ? jump(fiber.place) : start(fiber);
}

inline Lane& own_lane() { return lanes[threadIdx.x]; }

inline void join_warp_op(WarpOp op) {
  fibers[threadIdx.x].op = op;
  pause(State::AtWarpOp);
}

// Until each of its lanes is at a barrier or has finished.
inline void run_warp(unsigned first) {
  for (;;) {
    unsigned waiting = 0;
    for (unsigned thread = first; thread < first + LANES; ++thread) {
      if (fibers[thread].state == State::Finished) continue;
      resume(thread);
      waiting += fibers[thread].state == State::AtWarpOp;
    }
    if (waiting == 0) return;
    for (unsigned thread = first; thread < first + LANES; ++thread) {
      if (waiting < LANES || fibers[thread].op != fibers[first].op) fail("a warp diverged at a shuffle or a matrix op");
    }
    fibers[first].op(lanes + first);
  }
}

inline void run_block(bool is_reversed) {
  const unsigned warps = blockDim.x / LANES;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = State::Running;
  for (;;) {
    for (unsigned warp = 0; warp < warps; ++warp) run_warp((is_reversed ? warps - 1 - warp : warp) * LANES);
    unsigned finished = 0;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) finished += fibers[thread].state == State::Finished;
    if (finished == blockDim.x) return;
    if (finished > 0) fail("some threads of a block never reach its barrier");
  }
}

}  // namespace threads
