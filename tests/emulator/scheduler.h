// What a kernel's thread is given by the scheduler.
#pragma once

struct Thread {
  unsigned index, block, block_size, grid_size;
  void (*sync_block)();
  // Waits for the whole warp, and gives each lane's value.
  const unsigned long long* (*exchange)(unsigned long long value);
  void (*report_misaligned)();
};
