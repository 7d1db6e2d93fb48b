// A whole warp chooses one token's experts. This takes any rule, and has the shortest chain of dependent steps.
#pragma once
#include "moe/route/choice.cuh"
#include "moe/route/groups.cuh"
#include "moe/route/select.cuh"
#include "runtime/cuda/pack.cuh"

// A lane's share of a row. Past the last expert it is -inf, which loses every tie by its id.
template <int COUNT, class T> __device__ void load_share(const T* row, int lane, float (&values)[PER_LANE]) {
  Pack<T, COUNT> packs[PER_LANE / COUNT];
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(row + min(lane * PER_LANE + i, EXPERTS - COUNT));
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    values[i] = lane * PER_LANE + i < EXPERTS ? float(packs[i / COUNT].values[i % COUNT]) : from_key(LOWEST);
}

__device__ inline void load_biases(const BIAS* bias, int lane, float (&biases)[PER_LANE]) {
  load_share<BIAS_WIDTH>(bias, lane, biases);
}

__device__ Choice choose(const LOGIT* row, const BIAS*, const float (&biases)[PER_LANE], Scorer& scorer, int lane) {
  const int real = EXPERTS - lane * PER_LANE;
  float logits[PER_LANE];
  load_share<WIDTH>(row, lane, logits);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) logits[i] = nan_to_lowest(logits[i]);
  // Renormalising cancels the total, so then the experts that are not picked need no exp.
  if (SCORING == SOFTMAX && !(RANK_LOGITS && RENORMALIZE)) scorer.total_row(logits, real);

  int keys[PER_LANE], sorted[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (RANK_LOGITS) keys[i] = to_key(logits[i]);
    else keys[i] = i < real ? to_key(nan_to_lowest(scorer(logits[i]) + biases[i])) : LOWEST;
    if (TAGGED) keys[i] = tagged(keys[i], lane * PER_LANE + i);
  }
  if constexpr (DROPS_GROUPS && !GROUP_LANES) drop_losing_groups(keys, lane);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) sorted[i] = keys[i];
  sort_descending(sorted);
#if GROUP_LANES
  if (DROPS_GROUPS && is_in_losing_group<GROUP_LANES>(sorted, lane))
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = sorted[i] = LOWEST;
#endif

  if (SCORING == SOFTMAX && RANK_LOGITS && RENORMALIZE) scorer.peak = scorer.capped(logit_in(warp_max(sorted[0])));
  const Pick pick = pick_largest<TOP_K, TAGGED>(sorted, lane);
  const int id = TAGGED ? id_in(pick.key) : expert_of<TOP_K>(pick, keys, lane);
  // Scoring the k winners again is cheaper than carrying every score through the selection.
  return {id, RANK_LOGITS ? logit_in(pick.key) : nan_to_lowest(float(row[id]))};
}
