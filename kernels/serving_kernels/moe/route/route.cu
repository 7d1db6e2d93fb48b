// topk_route: LANES lanes score, select and post-process one token after another.
// Each block takes `share` neighbouring tokens, and the first `longer` blocks take one more.
//
// Macros, besides those of the headers:
//   LANES         32 or 8
//   LOGIT, BIAS   the inputs' types
//   WIDTH         logits a load; it divides both EXPERTS and a lane's share of them
//   BIAS_WIDTH    the same for the bias
//   TAGGED        1 if 16-bit logits are ranked as they are, with no bias or groups
//   RENORMALIZE   1 to divide the weights by their sum
#include "moe/postprocess/finish.cuh"
#if LANES == 32
#include "moe/route/by_warp.cuh"
#elif TAGGED
#include "moe/route/by_tagged_team.cuh"
#else
#include "moe/route/by_team.cuh"
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
    route(const LOGIT* logits, const BIAS* bias, long long stride, int share, int longer, float scale, float softcap,
          POST_PARAMETERS) {
  constexpr int TEAMS = THREADS / LANES;
  const int lane = threadIdx.x % LANES, team_in_warp = threadIdx.x % 32 / LANES;
  // Through a shuffle, so that the compiler knows that the warp stays together and need not check at every step.
  const unsigned first_team = __shfl_sync(~0u, threadIdx.x / LANES, 0);
  const unsigned start = blockIdx.x * share + min(int(blockIdx.x), longer), end = start + share + (blockIdx.x < longer);
  Finisher finisher{POST_ARGUMENTS};
  finisher.begin();
  float biases[PER_LANE] = {};
  if (BIASED) load_biases(bias, lane, biases);

#pragma unroll 1
  for (unsigned first = start + first_team; first < end; first += TEAMS) {
    // A team past the block's last token keeps step with its warp, and writes nothing.
    const bool has_token = LANES == 32 || first + team_in_warp < end;
    const unsigned token = has_token ? first + team_in_warp : first;
    Scorer scorer{softcap};
    const Choice choice = choose(logits + token * stride, bias, biases, scorer, lane);
    const int id = finisher.physical_id(token, choice.id);
    float weight = lane < TOP_K ? scorer(choice.logit) : 0.0f;
    if (RENORMALIZE) weight *= quick_reciprocal(lanes_sum<TOP_K>(weight) + 1e-20f);
    if (lane < TOP_K && has_token) finisher.finish(token, lane, nan_to_zero(weight * scale), choice.id, id);
  }
  finisher.end();
}
