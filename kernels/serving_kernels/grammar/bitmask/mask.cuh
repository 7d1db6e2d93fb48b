// Maps a row of logits to its mask bits, in packs (vectorised accesses) that are 16-byte aligned even if the row isn't.
//
// Macros:
//   ELEMENT            the logits' type
//   VOCAB, COLUMNS     the number of columns that the mask covers, and the number in a row
//   ALIGNED            1 if every row starts on a 32-byte sector
//   THREADS, PACKS     threads per block, and packs per thread
#pragma once
#include "runtime/cuda/pack.cuh"

constexpr int WIDTH = 16 / sizeof(ELEMENT), SECTOR = 2 * WIDTH;
constexpr unsigned WHOLE_PACK = (1u << WIDTH) - 1, WHOLE_SECTOR = (1u << SECTOR) - 1;
constexpr int BLOCK_COLUMNS = THREADS * PACKS * WIDTH;
constexpr unsigned BLOCKS_PER_ROW = (COLUMNS + (ALIGNED ? 0 : SECTOR - 1) + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;

using Logits = Pack<ELEMENT, WIDTH>;

// A bit for each of a sector's columns, from `first` on, that lies in [0, end).
__device__ inline unsigned columns_below(int end, int first) {
  const unsigned below_end = (1u << min(max(end - first, 0), SECTOR)) - 1;
  return ALIGNED ? below_end : below_end & (~0u << max(-first, 0));
}

// The block's first column. It is negative at the start of a row that starts inside a sector.
__device__ inline int block_column(const ELEMENT* row) {
  const int misalignment = ALIGNED ? 0 : reinterpret_cast<unsigned long long>(row) / sizeof(ELEMENT) % SECTOR;
  return blockIdx.x % BLOCKS_PER_ROW * BLOCK_COLUMNS - misalignment;
}

__device__ inline int pack_column(const ELEMENT* row, int p) {
  return block_column(row) + (p * THREADS + threadIdx.x) * WIDTH;
}

// Two adjacent threads share a sector. This is the offset of the thread's pack within it.
__device__ inline int offset_in_sector() { return threadIdx.x % 2 * WIDTH; }

// A bit for each column that the mask allows, in a sector that starts at `first` and lies in the vocabulary.
__device__ inline unsigned sector_bits(const unsigned* words, unsigned first) {
  return __funnelshift_r(words[first / 32], ALIGNED ? 0 : words[(first + SECTOR - 1) / 32], first) & WHOLE_SECTOR;
}

// The same for any sector.
__device__ inline unsigned allowed_in_sector(const unsigned* words, int first) {
  if (!VOCAB) return 0;
  // Out-of-range loads are clamped rather than skipped, so that a thread's loads are issued together.
  const auto word = [&](int column) { return words[min(max(column, 0), VOCAB - 1) / 32]; };
  const unsigned low = word(first), high = ALIGNED ? 0 : word(first + SECTOR - 1);
  return __funnelshift_r(low, high, first) & columns_below(VOCAB, first);
}
