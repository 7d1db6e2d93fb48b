// The router's scoring functions. All of them work in fp32.
//
// Macros: SCORING is SOFTMAX, SIGMOID or SQRTSOFTPLUS, and CAPPED is 1 if there is a soft cap.
#pragma once
#include "runtime/cuda/keys.cuh"

enum Scoring { SOFTMAX, SIGMOID, SQRTSOFTPLUS };

// Sums `value` over each group of COUNT adjacent lanes.
template <int COUNT> __device__ float lanes_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < COUNT; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// log(1 + u) is 2 atanh(s) with s = u / (2 + u). Here s is at most 1/3, and seven terms are exact in fp32.
__device__ inline float softplus(float z) {
  const float u = __expf(-fabsf(z)), s = u * quick_reciprocal(2.0f + u);
  float series = 0.0f;
#pragma unroll
  for (int power = 13; power > 0; power -= 2) series = series * (s * s) + 2.0f / power;
  return fmaxf(z, 0.0f) + s * series;
}

struct Scorer {
  float softcap;
  float row_max = 0.0f, inverse_sum = 1.0f;  // for softmax: the largest capped logit, and 1 / sum of exps

  // The multiply is rounded separately: if it were fused into the next subtraction, row_max - row_max would not be 0.
  __device__ float capped(float logit) const { return CAPPED ? __fmul_rn(softcap, tanhf(logit / softcap)) : logit; }

  // Sets `row_max` and `inverse_sum`. The whole warp calls this; the first `valid` of a lane's logits are not padding.
  template <int N> __device__ void reduce_row(const float (&logits)[N], int valid) {
    float z[N], largest = from_key(LOWEST), total = 0.0f;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      z[i] = i < valid ? capped(logits[i]) : from_key(LOWEST);
      largest = fmaxf(largest, z[i]);
    }
    row_max = from_key(warp_max(to_key(largest)));
#pragma unroll
    for (int i = 0; i < N; ++i) total += __expf(z[i] - row_max);
    inverse_sum = quick_reciprocal(lanes_sum<32>(total));
  }

  __device__ float operator()(float logit) const {
    const float z = capped(logit);
    if (SCORING == SOFTMAX) return nan_to_zero(__expf(z - row_max) * inverse_sum);
    if (SCORING == SIGMOID) return quick_reciprocal(1.0f + quick_exp2(z * -1.44269504f));
    return quick_sqrt(softplus(z));
  }
};
