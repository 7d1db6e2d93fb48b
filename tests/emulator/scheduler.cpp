// Runs a grid: one block at a time, and each of its threads as a fibre.
// Fibres switch with _setjmp and _longjmp, because swapcontext makes a system call each time.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "scheduler.h"

namespace {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16, STUCK = 1, MISALIGNED = 2;

struct Barrier {
  unsigned arrived, round;
};

struct Fibre {
  jmp_buf start, paused;
  Barrier* waits_at;
  unsigned waits_in_round;
  bool ended;
};

using Body = void (*)(const Thread*, const unsigned long long*);

Fibre fibres[MAX_THREADS];
jmp_buf scheduler;
Thread thread;
Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
// Double-buffered, since a lane may write its next value before another has read this one.
unsigned long long offered[2][MAX_THREADS];
Body body;
const unsigned long long* arguments;
int error;

void switch_to(jmp_buf to, jmp_buf from) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void wait_at(Barrier& barrier, unsigned members) {
  Fibre& self = fibres[thread.index];
  self.waits_at = &barrier, self.waits_in_round = barrier.round;
  if (++barrier.arrived == members) barrier.arrived = 0, ++barrier.round;
  switch_to(scheduler, self.paused);
}

void sync_block() { wait_at(block_barrier, thread.block_size); }

const unsigned long long* exchange(unsigned long long value) {
  Barrier& barrier = warp_barriers[thread.index / 32];
  unsigned long long* values = offered[barrier.round % 2] + thread.index / 32 * 32;
  values[thread.index % 32] = value;
  wait_at(barrier, 32);
  return values;
}

// Never returns, so every block can start the fibre again from the top of its stack.
void run_fibre(int index) {
  if (!_setjmp(fibres[index].start)) _longjmp(scheduler, 1);
  body(&thread, arguments);
  fibres[thread.index].ended = true;
  _longjmp(scheduler, 1);
}

void make_fibre(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, reinterpret_cast<void (*)()>(run_fibre), 1, index);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void run_block() {
  block_barrier = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (unsigned i = 0; i < thread.block_size; ++i) fibres[i].waits_at = nullptr, fibres[i].ended = false;
  for (unsigned left = thread.block_size; left && !error;) {
    bool moved = false;
    for (unsigned turn = 0; turn < thread.block_size; ++turn) {
      // Odd blocks run their threads in reverse, so that the order cannot hide a missing barrier.
      thread.index = thread.block % 2 ? thread.block_size - 1 - turn : turn;
      Fibre& fibre = fibres[thread.index];
      if (fibre.ended || (fibre.waits_at && fibre.waits_at->round == fibre.waits_in_round)) continue;
      switch_to(fibre.waits_at ? fibre.paused : fibre.start, scheduler);
      moved = true, left -= fibre.ended;
    }
    if (!moved) error = STUCK;
  }
}

}  // namespace

extern "C" int run_grid(Body kernel, const unsigned long long* words, unsigned grid, unsigned block) {
  for (static unsigned made = 0; made < block; ++made) make_fibre(made);
  body = kernel, arguments = words, error = 0;
  thread = {0, 0, block, grid, sync_block, exchange, [] { error = MISALIGNED; }};
  for (; thread.block < grid && !error; ++thread.block) run_block();
  return error;
}
