// Drop all but the best groups of experts, by giving their members the key of -inf.
//
// Macros: EXPERTS, GROUPS, TOP_GROUPS, BIASED, THREADS and GROUP_LANES. GROUP_LANES is the number of lanes that hold
// one group if that is a whole power of two, and otherwise 0.
#pragma once
#include "runtime/cuda/keys.cuh"

constexpr int WARPS = THREADS / 32, GROUP_SIZE = EXPERTS / GROUPS;

struct TopTwo {
  int best, second;

  __device__ void merge(TopTwo other) {
    second = max(min(best, other.best), max(second, other.second));
    best = max(best, other.best);
  }

  __device__ int group_key() const {
    return BIASED && GROUP_SIZE > 1 ? to_key(nan_to_lowest(from_key(best) + from_key(second))) : best;
  }
};

__device__ inline bool beats(int rival, int rival_key, int group, int key) { return rival_key + (rival < group) > key; }

// For groups that fill exactly SPAN lanes. A group's lanes split up the work of counting the groups that beat it.
template <int SPAN, int N> __device__ bool is_in_losing_group(const int (&sorted)[N], int lane) {
  TopTwo top{sorted[0], N > 1 ? sorted[1 % N] : NEVER};
#pragma unroll
  for (int distance = 1; distance < SPAN; distance *= 2)
    top.merge({__shfl_xor_sync(~0u, top.best, distance), __shfl_xor_sync(~0u, top.second, distance)});
  const int key = top.group_key(), group = lane / SPAN;
  const unsigned own_lanes = (~0u >> (32 - SPAN)) << (group * SPAN);

  int beaten_by = 0;
#pragma unroll
  for (int first = 0; first < GROUPS; first += SPAN) {
    const int rival = first + lane % SPAN, rival_key = __shfl_sync(~0u, key, rival * SPAN);
    beaten_by += __popc(__ballot_sync(~0u, rival < GROUPS && beats(rival, rival_key, group, key)) & own_lanes);
  }
  return beaten_by >= TOP_GROUPS;
}

// For groups of any other size. This version goes through shared memory.
template <int N> __device__ void drop_losing_groups(int (&keys)[N], int lane) {
  __shared__ int all_members[WARPS][32 * N], all_group_keys[WARPS][GROUPS];
  int *members = all_members[threadIdx.x / 32], *group_keys = all_group_keys[threadIdx.x / 32];
#pragma unroll
  for (int i = 0; i < N; ++i) members[lane * N + i] = keys[i];
  __syncwarp();
  for (int group = lane; group < GROUPS; group += 32) {
    TopTwo top{NEVER, NEVER};
    for (int i = 0; i < GROUP_SIZE; ++i) top.merge({members[group * GROUP_SIZE + i], NEVER});
    group_keys[group] = top.group_key();
  }
  __syncwarp();
  for (int group = lane; group < GROUPS; group += 32) {
    int beaten_by = 0;
    for (int rival = 0; rival < GROUPS; ++rival) beaten_by += beats(rival, group_keys[rival], group, group_keys[group]);
    if (beaten_by >= TOP_GROUPS)
      for (int i = 0; i < GROUP_SIZE; ++i) members[group * GROUP_SIZE + i] = LOWEST;
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < N; ++i) keys[i] = members[lane * N + i];
}
