// Selects the k largest of a warp's keys. Lane l holds the keys of experts l * N to l * N + N - 1, so a lower lane has
// lower ids.
//
// Each lane sorts its keys once. Each of the k rounds is then one warp reduction over the lanes' first keys, after
// which the winning lane shifts its other keys up. Sorting ids along with the keys would more than double the work, so
// only the k winners' ids are recovered, afterwards and all at once.
#pragma once
#include "moe/route/networks.cuh"
#include "runtime/cuda/keys.cuh"

// Lane j ends up with the j-th largest key.
struct Selected {
  int key = NEVER;
  unsigned holders = 1;  // a bit for each lane whose first key was this one; it was taken from the lowest
};

// This consumes `sorted`. Set DISTINCT if no two keys are equal, which saves the ballot that breaks ties between lanes.
template <int K, bool DISTINCT, int N> __device__ Selected select_top_k(int (&sorted)[N], int lane) {
  const unsigned self = 1u << lane, up_to_self = 2 * self - 1;
  Selected top;
#pragma unroll
  for (int slot = 0; slot < K; ++slot) {
    const int best = warp_max(sorted[0]);
    const unsigned holders = DISTINCT ? 1 : __ballot_sync(~0u, sorted[0] == best);
    const bool wins = DISTINCT ? sorted[0] == best : (holders & up_to_self) == self;
    if (lane == slot) top = {best, holders};
#pragma unroll
    for (int i = 0; i < N; ++i) sorted[i] = !wins ? sorted[i] : i + 1 < N ? sorted[i + 1] : NEVER;
  }
  return top;
}

// Finds the expert of a selected key, given each lane's unsorted keys. Lanes from K on get an arbitrary expert.
template <int K, int N> __device__ int expert_of(Selected top, const int (&keys)[N], int lane) {
  const int source = __ffs(top.holders) - 1;
  if (N == 1) return source;
  unsigned matches = 0;
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (__shfl_sync(~0u, keys[i], source) == top.key) matches |= 1u << i;

  // Equal keys from one lane are selected in consecutive rounds, and the n-th of them is that lane's n-th match.
  const int previous_key = __shfl_up_sync(~0u, top.key, 1), previous_source = __shfl_up_sync(~0u, source, 1);
  const bool repeats = lane > 0 && lane < K && previous_key == top.key && previous_source == source;
  const unsigned repeating = __ballot_sync(~0u, repeats);
  if (repeating)
    for (unsigned run = 1u << lane; repeating & run; run >>= 1) matches &= matches - 1;
  return lane < K ? source * N + __ffs(matches) - 1 : 0;
}
