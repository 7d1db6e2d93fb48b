// A team of eight lanes loads one token's row and lists its largest keys, so each instruction of a warp serves four
// tokens. A large batch is bound by instructions, and this way takes fewer, though in a longer chain.
//
// `suits_teams` in cuda_impl.py says which rules it takes.
#pragma once
#include "moe/route/choice.cuh"
#include "moe/route/networks.cuh"
#include "runtime/cuda/pack.cuh"

constexpr int LISTED = TOP_K > 4 ? 8 : TOP_K > 2 ? 4 : 2;
// A lane holds runs of this many neighbouring experts: one load's worth, or else one group.
constexpr int RUN = DROPS_GROUPS ? PER_LANE : WIDTH;

__device__ inline int expert_at(int lane, unsigned i) { return (i / RUN * LANES + lane) * RUN + i % RUN; }

// Room for a thread's share of a row. The spare 16 bytes keep a team's reads in different banks.
__device__ inline void* shelf_of(int thread) {
  __shared__ uint4 shelves[THREADS][PER_LANE / 4 + 1];
  return shelves[thread];
}

// Lanes that each read their own group would touch a cache line apiece. So they read side by side, and trade.
template <class T, int COUNT> __device__ void load_group(const T* row, int lane, Pack<T, COUNT>* packs) {
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(row + i * LANES + lane * COUNT);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) {
    const unsigned expert = i * LANES + lane * COUNT;
    packs[i / COUNT].store(static_cast<T*>(shelf_of(threadIdx.x - lane + expert / PER_LANE)) + expert % PER_LANE);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(static_cast<T*>(shelf_of(threadIdx.x)) + i);
}

template <int MOST, class T> __device__ void load_share(const T* row, int lane, float (&values)[PER_LANE]) {
  constexpr int COUNT = MOST < RUN ? MOST : RUN;
  Pack<T, COUNT> packs[PER_LANE / COUNT];
  if constexpr (DROPS_GROUPS) load_group(row, lane, packs);
  else
#pragma unroll
    for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(row + expert_at(lane, 0) + expert_at(0, i));
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) values[i] = float(packs[i / COUNT].values[i % COUNT]);
}

__device__ inline void load_biases(const BIAS* bias, int lane, float (&biases)[PER_LANE]) {
  load_share<BIAS_WIDTH>(bias, lane, biases);
}

// The LISTED largest of COUNT keys from FIRST on, descending. `filler` takes the places that are left.
template <int FIRST, int COUNT, class Key>
__device__ void list_largest(const Key (&keys)[PER_LANE], Key (&best)[LISTED], Key filler) {
  if constexpr (COUNT <= LISTED) {
    Key sorted[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sorted[i] = keys[FIRST + i];
    sort_descending(sorted);
#pragma unroll
    for (int i = 0; i < LISTED; ++i) best[i] = i < COUNT ? sorted[i % COUNT] : filler;
  } else {
    constexpr int HALF = (COUNT + LISTED) / (2 * LISTED) * LISTED;
    Key other[LISTED];
    list_largest<FIRST, HALF>(keys, best, filler);
    list_largest<FIRST + HALF, COUNT - HALF>(keys, other, filler);
    keep_largest(best, other);
  }
}

template <class Key> __device__ void merge_over_team(Key (&best)[LISTED]) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    Key other[LISTED];
#pragma unroll
    for (int i = 0; i < LISTED; ++i) other[i] = __shfl_xor_sync(~0u, best[i], distance);
    keep_largest(best, other);
  }
}
