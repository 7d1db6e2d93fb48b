// A team chooses one token's experts, by keys that carry their ids. None tie, so the merged list is the answer.
#pragma once
#include "moe/route/team.cuh"

__device__ Choice choose(const LOGIT* row, const BIAS*, const float (&)[PER_LANE], Scorer& scorer, int lane) {
  float logits[PER_LANE];
  load_share<WIDTH>(row, lane, logits);
  int keys[PER_LANE], best[LISTED];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) keys[i] = tagged(to_key(nan_to_lowest(logits[i])), expert_at(lane, i));
  list_largest<0, PER_LANE>(keys, best, NEVER);
  merge_over_team(best);

  int key = best[0];
  if (SCORING == SOFTMAX) scorer.peak = scorer.capped(logit_in(key));
#pragma unroll
  for (int i = 1; i < TOP_K; ++i) key = lane == i ? best[i] : key;
  return {id_in(key), logit_in(key)};
}
