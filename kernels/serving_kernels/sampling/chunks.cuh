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
  // Saturating turns NaN into 0 and +inf into 1. Adding 1 leaves the units in the mantissa, faster than a conversion.
  __device__ int units(float logit, float top) const {
    return __float_as_int(__saturatef(weight(logit, top)) + 1.0f) - __float_as_int(1.0f);
  }
};

// NaN counts as -inf, and +inf as the largest finite number.
__device__ inline float cleaned(float logit) { return min(nan_to_lowest(logit), LARGEST); }

struct Row {
  const ELEMENT* logits;
  const unsigned* words;

  __device__ int key(unsigned token) const {
    const unsigned inside = min(token, VOCAB - 1u);
    const int key = to_key(cleaned(float(logits[inside])));
    return token < VOCAB && (!MASKED || words[inside / 32] >> inside % 32 & 1) ? key : LOWEST;
  }
};

// One lane's share of a chunk. Every lane of the warp must take part, if need be with the empty chunk CHUNKS.
// A banned token is NaN here, which maxima, comparisons and sums all ignore at no cost.
struct Slice {
  static constexpr int PACKS = PER_LANE / WIDTH, NAN_BITS = -1;  // in every type of float
  static constexpr unsigned WHOLE_PACK = (1u << WIDTH) - 1;
  float logits[PER_LANE];
  int first;
  bool is_empty = true;

  __device__ static constexpr int offset(int i) { return i / WIDTH * WIDTH * LANES + i % WIDTH; }

  __device__ Slice(const Row& row, unsigned chunk) : first(chunk * CHUNK + threadIdx.x % LANES * WIDTH) {
    const ELEMENT* from = row.logits + first;
    unsigned allowed[PACKS];
    Pack<ELEMENT, WIDTH> packs[PACKS];
#pragma unroll
    for (int p = 0; p < PACKS; ++p) allowed[p] = allowed_from(row, chunk, first + offset(p * WIDTH));
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      packs[p].raw = all_ones<typename Pack<ELEMENT, WIDTH>::Raw>();
      if (allowed[p]) packs[p].load(from + offset(p * WIDTH)), is_empty = false;
    }
    bool is_mixed = false;
#pragma unroll
    for (int p = 0; p < PACKS; ++p) is_mixed |= allowed[p] && allowed[p] != WHOLE_PACK;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) logits[i] = float(packs[i / WIDTH].values[i % WIDTH]);
    if (!is_mixed) return;  // a grammar allows all or none of most packs
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (!(allowed[i / WIDTH] >> i % WIDTH & 1)) ban(i);
  }

  template <class Raw> __device__ static Raw all_ones() {
    if constexpr (sizeof(Raw) == 16) return {~0u, ~0u, ~0u, ~0u};
    else if constexpr (sizeof(Raw) == 8) return {~0u, ~0u};
    else return Raw(NAN_BITS);
  }

  // A bit for each of the WIDTH tokens from `start` on that the mask allows. None past the vocabulary is allowed.
  __device__ static unsigned allowed_from(const Row& row, unsigned chunk, unsigned start) {
    if (VOCAB % CHUNK ? start >= VOCAB : chunk >= CHUNKS) return 0;
    const unsigned inside = VOCAB % WIDTH ? (1u << min(VOCAB - start, unsigned(WIDTH))) - 1 : WHOLE_PACK;
    return MASKED ? row.words[start / 32] >> start % 32 & inside : inside;
  }

  __device__ void ban(int i) { logits[i] = __int_as_float(NAN_BITS); }

  __device__ float chunk_max() const {
    float top = logits[0];
#pragma unroll
    for (int i = 1; i < PER_LANE; ++i) top = fmaxf(top, logits[i]);
#pragma unroll
    for (int bit = 1; bit < LANES; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, bit));
    return cleaned(top);
  }

  // The weights of the chunk's tokens beside its maximum, `top`, summed.
  __device__ int chunk_sum(const Shaping& shaping, float top) const {
    int sum = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum += shaping.units(logits[i], top);
#pragma unroll
    for (int bit = 1; bit < LANES; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
    return sum;
  }
};
