// A sub-warp selects one token's experts, using keys that may tie.
//
// It merges its lanes' sorted lists to find the k-th largest key, the threshold. The experts that reach the threshold
// are the winners. Only then are ids needed: each winner goes to one lane, which ranks it among the other winners.
#pragma once
#include "moe/route/subwarp.cuh"

// A bit mask with one bit for each of a lane's experts.
#if EXPERTS > 32 * LANES
using ExpertMask = unsigned long long;
__device__ inline int count_bits(ExpertMask mask) { return __popcll(mask); }
__device__ inline int lowest_bit(ExpertMask mask) { return __ffsll(mask) - 1; }
#else
using ExpertMask = unsigned;
__device__ inline int count_bits(ExpertMask mask) { return __popc(mask); }
__device__ inline int lowest_bit(ExpertMask mask) { return __ffs(mask) - 1; }
#endif

__device__ inline float key_of(float logit, float bias, const Scorer& scorer) {
  return RANK_LOGITS ? logit : nan_to_lowest(scorer(logit) + bias);
}

// Counts the lanes of the sub-warp that have a larger key, or an equal key and a lower id.
__device__ inline int rank_in_subwarp(int key, int id) {
  const long long own = key * (1LL << 32) + ~unsigned(id);
  int rank = 0;
#pragma unroll
  for (int distance = 1; distance < LANES; ++distance) rank += __shfl_xor_sync(~0u, own, distance) > own;
  return rank;
}

// An exclusive prefix sum over the sub-warp's lanes (`before`), and the sum over all of them (`total`).
struct PrefixSum {
  int before = 0, total;

  __device__ PrefixSum(int value, int lane) : total(value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      const int other = __shfl_xor_sync(~0u, total, distance);
      if (lane & distance) before += other;
      total += other;
    }
  }
};

// Finds the keys that reach a finite threshold. Subtracting and collecting the sign bits takes one comparing
// instruction per key, where a plain comparison takes two.
__device__ inline ExpertMask at_or_above(const float (&keys)[PER_LANE], float threshold) {
  const float offset = 0.0f - threshold;  // never -0.0, which would leave a key of -0.0 negative
  unsigned below[2] = {~0u, ~0u};
#pragma unroll
  for (int i = PER_LANE - 1; i >= 0; --i)
    below[i / 32] = __funnelshift_l(__float_as_int(keys[i] + offset), below[i / 32], 1);
  return ~(1ULL * below[1] << 32 | below[0]);
}

// The general case, for any threshold: of the keys that equal it, those with the lowest ids fill the remaining slots.
__device__ inline ExpertMask winners_with_ties(const float (&keys)[PER_LANE], float threshold, bool dropped, int lane) {
  ExpertMask winners = 0, tied = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const float key = dropped ? from_key(LOWEST) : keys[i];
    if (key > threshold) winners |= ExpertMask(1) << i;
    if (key == threshold) tied |= ExpertMask(1) << i;
  }
  for (int left = TOP_K - PrefixSum(count_bits(winners), lane).total; __ballot_sync(~0u, left > 0); --left) {
    const int own = tied ? expert_at(lane, lowest_bit(tied)) : EXPERTS;
    int lowest = own;
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
      lowest = min(lowest, __shfl_xor_sync(~0u, lowest, distance));
    if (left > 0 && own == lowest) winners |= tied & -tied, tied &= tied - 1;
  }
  return winners;
}

// Gives one winner to each of the sub-warp's first TOP_K lanes. `offset` is the number of winners in lower lanes.
__device__ inline int distribute_winners(ExpertMask winners, int offset, int lane) {
  __shared__ int ids[THREADS];
  for (int* next = ids + threadIdx.x - lane + offset; winners; winners &= winners - 1)
    *next++ = expert_at(lane, lowest_bit(winners));
  __syncwarp();
  return lane < TOP_K ? ids[threadIdx.x] : 0;
}

__device__ inline Choice move_to_column(Choice choice, int column, int lane) {
  __shared__ Choice columns[THREADS];
  columns[threadIdx.x - lane + column] = choice;
  __syncwarp();
  return columns[threadIdx.x];
}

__device__ Choice choose(const LOGIT* row, const BIAS* bias, const float (&biases)[PER_LANE], Scorer& scorer,
                         int lane) {
  float keys[PER_LANE], best[LIST_SIZE];
  load_lane_values<WIDTH>(row, lane, keys);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) keys[i] = key_of(nan_to_lowest(keys[i]), biases[i], scorer);
  largest_in_lane<0, PER_LANE>(keys, best, from_key(LOWEST));

  const float group_key = BIASED ? nan_to_lowest(best[0] + best[1]) : best[0];
  const bool dropped = DROPS_GROUPS && rank_in_subwarp(to_key(group_key), lane) >= TOP_GROUPS;
#pragma unroll
  for (int i = 0; i < LIST_SIZE; ++i) best[i] = dropped ? from_key(LOWEST) : best[i];
  merge_across_subwarp(best);

  const float threshold = best[TOP_K - 1];
  ExpertMask winners = dropped ? 0 : at_or_above(keys, threshold);
  PrefixSum counts(count_bits(winners), lane);
  if (__ballot_sync(~0u, counts.total != TOP_K || fabsf(threshold) == -from_key(LOWEST))) {
    winners = winners_with_ties(keys, threshold, dropped, lane);
    counts = PrefixSum(count_bits(winners), lane);
  }

  const int id = distribute_winners(winners, counts.before, lane);
  const float logit = nan_to_lowest(float(row[id]));
  int key = to_key(key_of(logit, BIASED ? float(bias[id]) : 0.0f, scorer));
  // A dropped group's expert is selected only if too few others are above -inf.
  if (DROPS_GROUPS && __shfl_sync(~0u, int(dropped), threadIdx.x - lane + id / PER_LANE)) key = LOWEST;
  const int column = rank_in_subwarp(lane < TOP_K ? key : NEVER, lane < TOP_K ? id : lane);
  const Choice choice = move_to_column({id, logit}, column, lane);
  if (SCORING == SOFTMAX) scorer.row_max = scorer.capped(__shfl_sync(~0u, choice.logit, threadIdx.x - lane));
  return choice;
}
