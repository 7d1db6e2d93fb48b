// topk_route: each group of LANES lanes (a warp or a sub-warp) scores, selects and post-processes one token at a time.
// Each block takes `per_block` consecutive tokens, and the first `remainder` blocks take one more.
//
// Macros, besides those of the headers:
//   LANES         32 or 8
//   LOGIT, BIAS   the inputs' types
//   WIDTH         logits per load; it divides both EXPERTS and the number of experts per lane
//   BIAS_WIDTH    the same for the bias
//   TAGGED        1 if 16-bit logits are ranked directly, with no bias or groups
//   RENORMALIZE   1 to divide the weights by their sum
#include "moe/postprocess/finish.cuh"
#if LANES == 32
#include "moe/route/by_warp.cuh"
#elif TAGGED
#include "moe/route/by_tagged_subwarp.cuh"
#else
#include "moe/route/by_subwarp.cuh"
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
    route(const LOGIT* logits, const BIAS* bias, long long stride, int per_block, int remainder, float scale,
          float softcap, POST_PARAMETERS) {
  constexpr int SUBWARPS = THREADS / LANES;
  const int lane = threadIdx.x % LANES, subwarp_in_warp = threadIdx.x % 32 / LANES;
  // The shuffle tells the compiler that the loop is warp-uniform, so it need not check for divergence at every step.
  const unsigned first_subwarp = __shfl_sync(~0u, threadIdx.x / LANES, 0);
  const unsigned start = blockIdx.x * per_block + min(int(blockIdx.x), remainder);
  const unsigned end = start + per_block + (blockIdx.x < remainder);
  PostProcessor post{POST_ARGUMENTS};
  post.begin();
  float biases[PER_LANE] = {};
  if (BIASED) load_lane_values<BIAS_WIDTH>(bias, lane, biases);

#pragma unroll 1
  for (unsigned first = start + first_subwarp; first < end; first += SUBWARPS) {
    // A sub-warp past the block's last token stays converged with its warp, but writes nothing.
    const bool has_token = LANES == 32 || first + subwarp_in_warp < end;
    const unsigned token = has_token ? first + subwarp_in_warp : first;
    Scorer scorer{softcap};
    const Choice choice = choose(logits + token * stride, bias, biases, scorer, lane);
    const int id = post.physical_id(token, choice.id);
    float weight = lane < TOP_K ? scorer(choice.logit) : 0.0f;
    if (RENORMALIZE) weight *= quick_reciprocal(lanes_sum<TOP_K>(weight) + 1e-20f);
    if (lane < TOP_K && has_token) post.finish(token, lane, nan_to_zero(weight * scale), choice.id, id);
  }
  post.end();
}
