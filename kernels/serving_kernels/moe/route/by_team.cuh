// A team chooses one token's experts, by keys that may tie.
//
// The team merges its lanes' sorted lists to find the k-th largest key. The experts that reach it are the winners,
// and only then do ids come in: each winner goes to one lane, which counts the others that beat it.
#pragma once
#include "moe/route/team.cuh"

// A bit for each of a lane's experts.
#if EXPERTS > 32 * LANES
using Members = unsigned long long;
__device__ inline int count_of(Members members) { return __popcll(members); }
__device__ inline int first_of(Members members) { return __ffsll(members) - 1; }
#else
using Members = unsigned;
__device__ inline int count_of(Members members) { return __popc(members); }
__device__ inline int first_of(Members members) { return __ffs(members) - 1; }
#endif

__device__ inline float key_of(float logit, float bias, const Scorer& scorer) {
  return RANK_LOGITS ? logit : nan_to_lowest(scorer(logit) + bias);
}

// The lanes of the team whose key is larger, or equal with a lower id.
__device__ inline int rank_in_team(int key, int id) {
  const long long own = key * (1LL << 32) + ~unsigned(id);
  int rank = 0;
#pragma unroll
  for (int distance = 1; distance < LANES; ++distance) rank += __shfl_xor_sync(~0u, own, distance) > own;
  return rank;
}

// The sum over the team's lanes below this one, and over all of them.
struct Sums {
  int before = 0, total;

  __device__ Sums(int value, int lane) : total(value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      const int other = __shfl_xor_sync(~0u, total, distance);
      if (lane & distance) before += other;
      total += other;
    }
  }
};

// For a finite `least`. Subtracting and collecting the signs takes one comparing instruction a key, not two.
__device__ inline Members reaching(const float (&keys)[PER_LANE], float least) {
  const float offset = 0.0f - least;  // never -0.0, which would leave a key of -0.0 negative
  unsigned below[2] = {~0u, ~0u};
#pragma unroll
  for (int i = PER_LANE - 1; i >= 0; --i)
    below[i / 32] = __funnelshift_l(__float_as_int(keys[i] + offset), below[i / 32], 1);
  return ~(1ULL * below[1] << 32 | below[0]);
}

// For any `least`. Of the keys that equal it, those with the lowest ids fill the places that are left.
__device__ inline Members winners_with_ties(const float (&keys)[PER_LANE], float least, bool dropped, int lane) {
  Members winners = 0, tied = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const float key = dropped ? from_key(LOWEST) : keys[i];
    if (key > least) winners |= Members(1) << i;
    if (key == least) tied |= Members(1) << i;
  }
  for (int left = TOP_K - Sums(count_of(winners), lane).total; __ballot_sync(~0u, left > 0); --left) {
    const int own = tied ? expert_at(lane, first_of(tied)) : EXPERTS;
    int lowest = own;
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
      lowest = min(lowest, __shfl_xor_sync(~0u, lowest, distance));
    if (left > 0 && own == lowest) winners |= tied & -tied, tied &= tied - 1;
  }
  return winners;
}

// Each of the team's first TOP_K lanes gets one of the winners.
__device__ inline int deal_out(Members winners, int place, int lane) {
  __shared__ int ids[THREADS];
  for (int* next = ids + threadIdx.x - lane + place; winners; winners &= winners - 1)
    *next++ = expert_at(lane, first_of(winners));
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
  float keys[PER_LANE], best[LISTED];
  load_share<WIDTH>(row, lane, keys);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) keys[i] = key_of(nan_to_lowest(keys[i]), biases[i], scorer);
  list_largest<0, PER_LANE>(keys, best, from_key(LOWEST));

  const float group_key = BIASED ? nan_to_lowest(best[0] + best[1]) : best[0];
  const bool dropped = DROPS_GROUPS && rank_in_team(to_key(group_key), lane) >= TOP_GROUPS;
#pragma unroll
  for (int i = 0; i < LISTED; ++i) best[i] = dropped ? from_key(LOWEST) : best[i];
  merge_over_team(best);

  const float least = best[TOP_K - 1];
  Members winners = dropped ? 0 : reaching(keys, least);
  Sums places(count_of(winners), lane);
  if (__ballot_sync(~0u, places.total != TOP_K || fabsf(least) == -from_key(LOWEST))) {
    winners = winners_with_ties(keys, least, dropped, lane);
    places = Sums(count_of(winners), lane);
  }

  const int id = deal_out(winners, places.before, lane);
  const float logit = nan_to_lowest(float(row[id]));
  int key = to_key(key_of(logit, BIASED ? float(bias[id]) : 0.0f, scorer));
  // A dropped group's expert wins only where too few others are above -inf.
  if (DROPS_GROUPS && __shfl_sync(~0u, int(dropped), threadIdx.x - lane + id / PER_LANE)) key = LOWEST;
  const int column = rank_in_team(lane < TOP_K ? key : NEVER, lane < TOP_K ? id : lane);
  const Choice choice = move_to_column({id, logit}, column, lane);
  if (SCORING == SOFTMAX) scorer.peak = scorer.capped(__shfl_sync(~0u, choice.logit, threadIdx.x - lane));
  return choice;
}
