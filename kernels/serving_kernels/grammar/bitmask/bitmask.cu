// apply_bitmask, in the 32-byte sectors that memory moves. Real masks are nearly all ones or nearly all zeros, so
// most sectors are skipped or overwritten blind.
//
// Macros, besides those of mask.cuh:
//   INDEXED, INDEX   1 if there are indices, and their type
//   BLEND            1 to read, blend and write a mixed sector whole; 0 to store its banned logits one by one
//   STREAM           1 to mark the stores as not needed again soon
#include "grammar/bitmask/mask.cuh"
#include "runtime/keys.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    apply_bitmask(ELEMENT* logits, const unsigned* bitmask, const INDEX* indices, long long logits_stride,
                  long long bitmask_stride, int rows) {
  const ELEMENT minus_infinity = ELEMENT(from_key(LOWEST));
  await_previous_kernel();
  const long long index = INDEXED ? indices[blockIdx.x / BLOCKS_PER_ROW] : blockIdx.x / BLOCKS_PER_ROW;
  if (index < 0 || index >= rows) return;
  ELEMENT* row = logits + index * logits_stride;

  unsigned allowed[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
    allowed[p] = allowed_in_sector(bitmask + index * bitmask_stride, pack_column(row, p) - place_in_sector());

  // First all that needs no read, and the reads of the rest.
  Logits packs[PACKS];
  unsigned to_blend = 0;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (allowed[p] == WHOLE_SECTOR) continue;
    ELEMENT* place = row + pack_column(row, p);
    const unsigned inside = columns_below(COLUMNS, pack_column(row, p) - place_in_sector()) >> place_in_sector();
    const unsigned banned = inside & ~(allowed[p] >> place_in_sector()) & WHOLE_PACK;
    if (banned == WHOLE_PACK) {
      Logits blind;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) blind.values[i] = minus_infinity;
      blind.store(place, STREAM);
    } else if (BLEND && (inside & WHOLE_PACK) == WHOLE_PACK) {
      packs[p].load(place);
      to_blend |= 1u << p;
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i)
        if (banned >> i & 1) place[i] = minus_infinity;
    }
  }

  if (!to_blend) return;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (!(to_blend >> p & 1)) continue;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      if (!(allowed[p] >> (place_in_sector() + i) & 1)) packs[p].values[i] = minus_infinity;
    packs[p].store(row + pack_column(row, p), STREAM);
  }
}
