// Definitions shared by the selection algorithms in by_*.cuh, each of which defines `load_lane_values` and `choose`.
#pragma once
#include "moe/route/score.cuh"

constexpr int PER_LANE = (EXPERTS + LANES - 1) / LANES;
constexpr bool RANK_LOGITS = !BIASED && GROUPS == 1;
constexpr bool DROPS_GROUPS = TOP_GROUPS < GROUPS;

// A 16-bit logit leaves the low bits of its key unused, so they can be tagged with the id. The lower id wins a tie.
constexpr int ID_BITS = TAGGED ? 1023 : 0;
static_assert(!TAGGED || (RANK_LOGITS && sizeof(LOGIT) == 2));

__device__ inline int tagged(int key, int id) { return (key | ID_BITS) ^ id; }

__device__ inline int id_in(int key) { return ~key & ID_BITS; }

__device__ inline float logit_in(int key) { return __int_as_float(flip_negatives(key) & ~ID_BITS); }

// The result of `choose`: a token's lane j gets the expert for output column j.
struct Choice {
  int id;
  float logit;
};
