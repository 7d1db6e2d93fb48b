// The k largest of a warp's keys. Lane l holds those of experts l * N to l * N + N - 1, so the lower lane has the
// lower ids.
//
// Each lane sorts its keys once. A pick is then one warp reduction over the lanes' first keys, after which the
// winning lane moves its others up. Sorting ids along with the keys would more than double the work, so only the
// k winners' ids are found, afterwards and all at once.
#pragma once
#include "moe/route/networks.cuh"
#include "runtime/cuda/keys.cuh"

// Lane j ends up with pick j.
struct Pick {
  int key = NEVER;
  unsigned holders = 1;  // a bit for each lane that offered this key; the lowest gave it
};

// `sorted` is used up. If no two keys are equal, DISTINCT saves asking which lane goes first.
template <int K, bool DISTINCT, int N> __device__ Pick pick_largest(int (&sorted)[N], int lane) {
  const unsigned self = 1u << lane, up_to_self = 2 * self - 1;
  Pick pick;
#pragma unroll
  for (int slot = 0; slot < K; ++slot) {
    const int best = warp_max(sorted[0]);
    const unsigned holders = DISTINCT ? 1 : __ballot_sync(~0u, sorted[0] == best);
    const bool gives = DISTINCT ? sorted[0] == best : (holders & up_to_self) == self;
    if (lane == slot) pick = {best, holders};
#pragma unroll
    for (int i = 0; i < N; ++i) sorted[i] = !gives ? sorted[i] : i + 1 < N ? sorted[i + 1] : NEVER;
  }
  return pick;
}

// The expert that a pick came from, given each lane's keys in their first order. Lanes from K on get any expert.
template <int K, int N> __device__ int expert_of(Pick pick, const int (&keys)[N], int lane) {
  const int source = __ffs(pick.holders) - 1;
  if (N == 1) return source;
  unsigned matches = 0;
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (__shfl_sync(~0u, keys[i], source) == pick.key) matches |= 1u << i;

  // Equal keys from one lane are picked one after another, and the n-th of them is that lane's n-th match.
  const int previous_key = __shfl_up_sync(~0u, pick.key, 1), previous_source = __shfl_up_sync(~0u, source, 1);
  const bool repeats = lane > 0 && lane < K && previous_key == pick.key && previous_source == source;
  const unsigned repeating = __ballot_sync(~0u, repeats);
  if (repeating)
    for (unsigned run = 1u << lane; repeating & run; run >>= 1) matches &= matches - 1;
  return lane < K ? source * N + __ffs(matches) - 1 : 0;
}
