// A sub-warp selects one token's experts, using keys tagged with their ids. No two tie, so the merged list is final.
#pragma once
#include "moe/route/subwarp.cuh"

__device__ Choice choose(const LOGIT* row, const BIAS*, const float (&)[PER_LANE], Scorer& scorer, int lane) {
  float logits[PER_LANE];
  load_lane_values<WIDTH>(row, lane, logits);
  int keys[PER_LANE], best[LIST_SIZE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) keys[i] = tagged(to_key(nan_to_lowest(logits[i])), expert_at(lane, i));
  largest_in_lane<0, PER_LANE>(keys, best, NEVER);
  merge_across_subwarp(best);

  int key = best[0];
  if (SCORING == SOFTMAX) scorer.row_max = scorer.capped(logit_in(key));
#pragma unroll
  for (int i = 1; i < TOP_K; ++i) key = lane == i ? best[i] : key;
  return {id_in(key), logit_in(key)};
}
