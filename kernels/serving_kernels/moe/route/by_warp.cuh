// A whole warp selects one token's experts. This path supports every rule, and has the shortest dependency chain.
#pragma once
#include "moe/route/choice.cuh"
#include "moe/route/groups.cuh"
#include "moe/route/select.cuh"
#include "runtime/cuda/pack.cuh"

// Loads a lane's part of a row. Positions past the last expert get -inf, and lose every tie because of their ids.
template <int COUNT, class T> __device__ void load_lane_values(const T* row, int lane, float (&values)[PER_LANE]) {
  Pack<T, COUNT> packs[PER_LANE / COUNT];
#pragma unroll
  for (int i = 0; i < PER_LANE; i += COUNT) packs[i / COUNT].load(row + min(lane * PER_LANE + i, EXPERTS - COUNT));
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    values[i] = lane * PER_LANE + i < EXPERTS ? float(packs[i / COUNT].values[i % COUNT]) : from_key(LOWEST);
}

__device__ Choice choose(const LOGIT* row, const BIAS*, const float (&biases)[PER_LANE], Scorer& scorer, int lane) {
  const int valid = EXPERTS - lane * PER_LANE;
  float logits[PER_LANE];
  load_lane_values<WIDTH>(row, lane, logits);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) logits[i] = nan_to_lowest(logits[i]);
  // Renormalising cancels the softmax sum, in which case the experts that are not selected need no exp.
  if (SCORING == SOFTMAX && !(RANK_LOGITS && RENORMALIZE)) scorer.reduce_row(logits, valid);

  int keys[PER_LANE], sorted[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (RANK_LOGITS) keys[i] = to_key(logits[i]);
    else keys[i] = i < valid ? to_key(nan_to_lowest(scorer(logits[i]) + biases[i])) : LOWEST;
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

  if (SCORING == SOFTMAX && RANK_LOGITS && RENORMALIZE) scorer.row_max = scorer.capped(logit_in(warp_max(sorted[0])));
  const Selected selected = select_top_k<TOP_K, TAGGED>(sorted, lane);
  const int id = TAGGED ? id_in(selected.key) : expert_of<TOP_K>(selected, keys, lane);
  // Scoring the k winners again is cheaper than carrying every score through the selection.
  return {id, RANK_LOGITS ? logit_in(selected.key) : nan_to_lowest(float(row[id]))};
}
