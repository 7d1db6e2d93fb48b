// A sub-warp of eight lanes loads one token's row and finds its largest keys, so each warp instruction serves four
// tokens. A large batch is bound by instruction issue, and this path issues fewer, though its dependency chain is
// longer. `supports_subwarp` in cuda_impl.py says which rules it supports.
#pragma once
#include "moe/route/choice.cuh"
#include "moe/route/networks.cuh"
#include "runtime/cuda/pack.cuh"

constexpr int LIST_SIZE = TOP_K > 4 ? 8 : TOP_K > 2 ? 4 : 2;
// A lane holds runs of this many adjacent experts: one load's worth, or else one group.
constexpr int RUN = DROPS_GROUPS ? PER_LANE : WIDTH;

__device__ inline int expert_at(int lane, unsigned i) { return (i / RUN * LANES + lane) * RUN + i % RUN; }

// A staging buffer for one thread's part of a row. The 16 bytes of padding keep a sub-warp's reads in different banks.
__device__ inline void* staging_of(int thread) {
  __shared__ uint4 staging[THREADS][PER_LANE / 4 + 1];
  return staging[thread];
}

// If each lane read its own group, each would touch a different cache line. So the lanes make coalesced loads, and
// then exchange the values through the staging buffers.
template <class T, int COUNT> __device__ void load_group(const T* row, int lane, Pack<T, COUNT>* packs) {
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(row + i * LANES + lane * COUNT);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) {
    const unsigned expert = i * LANES + lane * COUNT;
    packs[i / COUNT].store(static_cast<T*>(staging_of(threadIdx.x - lane + expert / PER_LANE)) + expert % PER_LANE);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(static_cast<T*>(staging_of(threadIdx.x)) + i);
}

template <int MAX_PACK, class T> __device__ void load_lane_values(const T* row, int lane, float (&values)[PER_LANE]) {
  constexpr int COUNT = MAX_PACK < RUN ? MAX_PACK : RUN;
  Pack<T, COUNT> packs[PER_LANE / COUNT];
  if constexpr (DROPS_GROUPS) load_group(row, lane, packs);
  else
#pragma unroll
    for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(row + expert_at(lane, 0) + expert_at(0, i));
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) values[i] = float(packs[i / COUNT].values[i % COUNT]);
}

// Puts the LIST_SIZE largest of keys[FIRST, FIRST + COUNT) in `best`, descending. `filler` pads a shorter list.
template <int FIRST, int COUNT, class Key>
__device__ void largest_in_lane(const Key (&keys)[PER_LANE], Key (&best)[LIST_SIZE], Key filler) {
  if constexpr (COUNT <= LIST_SIZE) {
    Key sorted[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sorted[i] = keys[FIRST + i];
    sort_descending(sorted);
#pragma unroll
    for (int i = 0; i < LIST_SIZE; ++i) best[i] = i < COUNT ? sorted[i % COUNT] : filler;
  } else {
    constexpr int HALF = (COUNT + LIST_SIZE) / (2 * LIST_SIZE) * LIST_SIZE;
    Key other[LIST_SIZE];
    largest_in_lane<FIRST, HALF>(keys, best, filler);
    largest_in_lane<FIRST + HALF, COUNT - HALF>(keys, other, filler);
    keep_largest(best, other);
  }
}

template <class Key> __device__ void merge_across_subwarp(Key (&best)[LIST_SIZE]) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    Key other[LIST_SIZE];
#pragma unroll
    for (int i = 0; i < LIST_SIZE; ++i) other[i] = __shfl_xor_sync(~0u, best[i], distance);
    keep_largest(best, other);
  }
}
