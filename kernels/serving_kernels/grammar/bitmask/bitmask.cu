// apply_bitmask, working on whole 32-byte memory sectors. Real masks are nearly all ones or nearly all zeros, so
// most sectors are skipped, or overwritten without being read.
//
// Macros, besides those of mask.cuh:
//   INDEXED, INDEX   1 if there are indices, and their type
//   BLEND            1 to read, blend and write a mixed sector whole; 0 to store its banned logits one by one
//   STREAM           1 to mark the stores as streaming (evicted from the caches first)
#include "grammar/bitmask/mask.cuh"
#include "runtime/cuda/keys.cuh"

__device__ inline void ban_elements(ELEMENT* pack, unsigned banned) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    if (banned >> i & 1) pack[i] = ELEMENT(from_key(LOWEST));
}

// For a block that lies wholly in the vocabulary.
__device__ inline void ban_sectors(ELEMENT* row, const unsigned* words) {
  unsigned sectors[PACKS], common = WHOLE_SECTOR;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) common &= sectors[p] = sector_bits(words, pack_column(row, p) - offset_in_sector());
  if (!__ballot_sync(~0u, common != WHOLE_SECTOR)) return;
  Logits packs[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
    if (sectors[p] != 0 && sectors[p] != WHOLE_SECTOR) packs[p].load(row + pack_column(row, p));
  __syncwarp();  // or the compiler moves the first stores up, and the later loads wait behind them
  // Fully banned and blended packs are stored by the same instruction, so that a cache line is written once.
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    ban_elements(packs[p].values, ~sectors[p] >> offset_in_sector());
    if (sectors[p] != WHOLE_SECTOR) packs[p].store(row + pack_column(row, p), STREAM);
  }
}

// Does `ban_elements` for all of a warp's packs together. Adjacent lanes take adjacent logits, so that a store touches
// a few sectors instead of sixteen.
__device__ inline void ban_across_warp(ELEMENT* pack, unsigned banned) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    if (__shfl_sync(~0u, banned, (32 * i + lane) / WIDTH) >> lane % WIDTH & 1)
      pack[32 * i + lane - lane * WIDTH] = ELEMENT(from_key(LOWEST));
}

// For any block. It reads no logits, so it waits for memory only once.
__device__ inline void ban_without_reading(ELEMENT* row, const unsigned* words) {
  unsigned banned[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const int first = pack_column(row, p) - offset_in_sector();
    banned[p] = (columns_below(COLUMNS, first) & ~allowed_in_sector(words, first)) >> offset_in_sector() & WHOLE_PACK;
  }
  Logits all_banned;
  ban_elements(all_banned.values, WHOLE_PACK);
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const int mixed_packs = __popc(__ballot_sync(~0u, banned[p] != 0 && banned[p] != WHOLE_PACK));
    if (mixed_packs > 8) ban_across_warp(row + pack_column(row, p), banned[p]);
    else if (banned[p] == WHOLE_PACK) all_banned.store(row + pack_column(row, p), STREAM);
    else if (banned[p]) ban_elements(row + pack_column(row, p), banned[p]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    apply_bitmask(ELEMENT* logits, const unsigned* bitmask, const INDEX* indices, long long logits_stride,
                  long long bitmask_stride, int rows) {
  await_previous_kernel();
  const long long index = INDEXED ? indices[blockIdx.x / BLOCKS_PER_ROW] : blockIdx.x / BLOCKS_PER_ROW;
  if (INDEXED && (index < 0 || index >= rows)) return;
  ELEMENT* row = logits + index * logits_stride;
  const unsigned* words = bitmask + index * bitmask_stride;
  if (BLEND && block_column(row) >= 0 && block_column(row) + BLOCK_COLUMNS <= VOCAB) ban_sectors(row, words);
  else ban_without_reading(row, words);
}
