// What both of sample's kernels know of a row: its parameters, and its logits in chunks of CHUNK tokens.
//
// Macros:
//   ELEMENT, WIDTH     the logits' type, and how many of them one aligned load takes
//   VOCAB, MASKED      the number of tokens, and 1 if there is a bitmask
//   CHUNK              see _layout.py
//   THREADS, LANES     threads per block, and the lanes of the sub-warp that reads one chunk
//   TEMPERATURE, TOP_K the types of those parameters' tensors
#pragma once
#include "runtime/cuda/keys.cuh"
#include "runtime/cuda/pack.cuh"

constexpr int CHUNKS = (VOCAB + CHUNK - 1) / CHUNK, PER_LANE = CHUNK / LANES, SUBWARPS = THREADS / LANES;
constexpr float LARGEST = 3.4028234664e38f;

template <class Number, class Stored> __device__ Number of_row(const Stored* values, Number number, long long row) {
  return values ? Number(values[row]) : number;
}

struct Shaping {
  float scale;  // from a difference of logits to a power of two
  int top_k;    // 0 if it is off, and 1 for a greedy row

  __device__ Shaping(float temperature, long long k) {
    const bool is_greedy = !(temperature >= 1e-30f);
    scale = 1.44269504f / (is_greedy ? 1.0f : min(temperature, 1e30f));
    top_k = is_greedy ? 1 : k > 0 && k < VOCAB ? int(k) : 0;
  }

  // The logit's probability over that of `top`, which is finite and no smaller.
  __device__ float weight(float logit, float top) const { return quick_exp2((logit - top) * scale); }

  // The same in units of 2^-23. Integers add up to the same sum in any order, so no config changes a draw.
  // Adding 1 leaves those units in the mantissa, and is cheaper than a conversion.
  __device__ int units(float logit, float top) const {
    return __float_as_int(weight(logit, top) + 1.0f) - __float_as_int(1.0f);
  }
};

struct Row {
  const ELEMENT* logits;
  const unsigned* words;

  // The mask's bits for the WIDTH tokens from `first` on. Tokens past the vocabulary are not allowed.
  __device__ unsigned allowed(unsigned first) const {
    if (first >= VOCAB) return 0;
    const unsigned inside = (1u << (VOCAB % WIDTH ? min(VOCAB - first, unsigned(WIDTH)) : WIDTH)) - 1;
    return MASKED ? words[first / 32] >> first % 32 & inside : inside;
  }

  __device__ static float cleaned(ELEMENT logit, bool is_allowed) {
    const float value = float(logit);
    return is_allowed && value == value ? min(value, LARGEST) : from_key(LOWEST);
  }

  __device__ float logit(unsigned token) const {
    const unsigned inside = min(token, VOCAB - 1u);
    return cleaned(logits[inside], token < VOCAB && (!MASKED || words[inside / 32] >> inside % 32 & 1));
  }
};

// One lane's share of a chunk. Every lane of the warp must take part, if need be with the empty chunk CHUNKS.
struct Slice {
  float logits[PER_LANE];
  unsigned first;
  bool is_empty = true;

  __device__ Slice(const Row& row, unsigned chunk) : first(chunk * CHUNK + threadIdx.x % LANES * WIDTH) {
    constexpr int PACKS = PER_LANE / WIDTH;
    unsigned allowed[PACKS];
    Pack<ELEMENT, WIDTH> packs[PACKS];
#pragma unroll
    for (int p = 0; p < PACKS; ++p) allowed[p] = row.allowed(token(p * WIDTH));
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      packs[p].raw = {};
      if (allowed[p]) packs[p].load(row.logits + token(p * WIDTH)), is_empty = false;
    }
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      logits[i] = Row::cleaned(packs[i / WIDTH].values[i % WIDTH], allowed[i / WIDTH] >> i % WIDTH & 1);
  }

  __device__ unsigned token(int i) const { return first + i / WIDTH * WIDTH * LANES + i % WIDTH; }

  __device__ float chunk_max() const {
    float top = logits[0];
#pragma unroll
    for (int i = 1; i < PER_LANE; ++i) top = fmaxf(top, logits[i]);
#pragma unroll
    for (int bit = 1; bit < LANES; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, bit));
    return top;
  }

  // The weights of the chunk's tokens beside its maximum, `top`, summed.
  __device__ int chunk_sum(const Shaping& shaping, float top) const {
    int sum = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum += shaping.units(logits[i], fmaxf(top, -LARGEST));
#pragma unroll
    for (int bit = 1; bit < LANES; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
    return sum;
  }
};
