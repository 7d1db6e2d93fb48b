// sample's second kernel: one block draws each row's token, from the summaries of its chunks. docs/sampling.md explains
// the methods. The macros are those of chunks.cuh, the other tensors' types, and from _layout.py SHORT_K, CAPACITY,
// SEARCHES and REJECTS.
#include "sampling/search.cuh"

using Mass = unsigned long long;  // a sum of weights, in which the row's best token counts 2^40
constexpr float BEST_MASS = 1LL << 40, MASS_PER_UNIT = 1 << 17;

// SplitMix64. The seed and the position select a stream of random numbers.
struct Random {
  static constexpr unsigned long long STEP = 0x9E3779B97F4A7C15;
  unsigned long long state;

  __device__ static unsigned long long mixed(unsigned long long bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  __device__ Random(long long seed, long long position) : state(mixed(mixed(seed + STEP) + position * STEP)) {}

  __device__ Mass below(Mass total) { return __umul64hi(mixed(state += STEP), total); }
};

template <int COUNT> __device__ Mass sum_of(const Mass (&masses)[COUNT]) {
  Mass sum = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sum += masses[i];
  return sum;
}

// Lays a thread's masses end to end from `start`, and returns the index of the one that covers `target`, or -1.
template <int COUNT> __device__ int covering(const Mass (&masses)[COUNT], Mass start, Mass target) {
  int index = -1;
#pragma unroll
  for (int i = 0; i < COUNT; start += masses[i++])
    if (target - start < masses[i]) index = i;
  return index;
}

// Draws one of the items that a warp holds, COUNT consecutive ones in each lane, and gives every lane its index.
template <int COUNT> __device__ int draw_in_warp(const Mass (&masses)[COUNT], Random& random) {
  const Prefix<Mass> prefix = warp_prefix(sum_of(masses));
  const int index = covering(masses, prefix.before, random.below(prefix.total));
  return warp_max(index < 0 ? 0 : threadIdx.x % 32 * COUNT + index);
}

struct Sampler {
  Search search;
  Shaping shaping;
  float top_p, min_p;
  Random random;
  int sums[OWNED];

  __device__ float weight(int key) const { return shaping.weight(from_key(key), from_key(search.top_key)); }

  // Top-p keeps a token if the better ones weigh less than this. It always keeps the best.
  __device__ double top_p_mass(Mass total) const { return max(double(total) * top_p, 1.0); }

  // For a top-k up to SHORT_K. Only the first warp gets the result.
  __device__ int draw_from_sorted() {
    const int count = search.sort_best(shaping.top_k);
    if (threadIdx.x >= 32) return -1;
    constexpr int COUNT = SHORT_K / 32;
    float weights[COUNT];
    Mass masses[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int place = threadIdx.x * COUNT + i;
      weights[i] = place < count ? weight(key_of(Search::sorted()[place])) : 0.0f;
      masses[i] = Mass(weights[i] * BEST_MASS);
    }
    Prefix<Mass> prefix = warp_prefix(sum_of(masses));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const bool is_kept = double(prefix.before) < top_p_mass(prefix.total) && weights[i] >= min_p;
      prefix.before += masses[i];
      if (!is_kept) masses[i] = 0;
    }
    return token_of(Search::sorted()[draw_in_warp(masses, random)]);
  }

  // Sums each chunk again, over the tokens from the rank `floor` up. A chunk whose best weighs under `least` gets 0.
  __device__ void sum_from(Rank floor, float least) {
    __shared__ int new_sums[CHUNKS];
    const auto is_wanted = [&](int i) { return search.may_reach(i, floor) && weight(search.keys[i]) >= least; };
    search.reread(is_wanted, [&](Slice& slice, int chunk) {
      const float top = slice.chunk_max();
      ban_below(slice, floor);
      const int sum = slice.chunk_sum(shaping, top);
      if (threadIdx.x % LANES == 0 && chunk < CHUNKS) new_sums[chunk] = sum;
    });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWNED; ++i) sums[i] = is_wanted(i) ? new_sums[Search::owned(i)] : 0;
  }

  // Every warp draws the same token, which saves a barrier.
  __device__ Rank draw_in_chunk(int chunk, Rank floor) {
    constexpr int COUNT = CHUNK / 32;
    const int first = chunk * CHUNK + threadIdx.x % 32 * COUNT;
    int keys[COUNT], top = LOWEST;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) top = max(top, keys[i] = search.row.key(first + i));
    top = warp_max(top);
    Mass masses[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      masses[i] = rank_of(keys[i], first + i) >= floor ? shaping.units(from_key(keys[i]), from_key(top)) : 0;
    const int token = chunk * CHUNK + draw_in_warp(masses, random);
    int key = NEVER;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (first + i == token) key = keys[i];
    return rank_of(warp_max(key), token);
  }

  // Draws a chunk and then a token in it. If a filter cuts that token it cuts all worse ones too, so the next round
  // draws among the better ones alone. The best token is never cut, so the rounds end.
  __device__ int draw_by_rejection() {
    __shared__ int drawn_chunk;
    const bool has_top_k = SEARCHES && shaping.top_k;
    Rank floor = has_top_k ? search.cutoff(shaping.top_k) : ANY_TOKEN, drawn = 0;
    double limit = 0;
    for (bool is_first = true;; is_first = false, floor = drawn + 1) {
      if (!is_first || has_top_k) sum_from(floor, is_first ? 0.0f : min_p);
      Mass masses[OWNED];
#pragma unroll
      for (int i = 0; i < OWNED; ++i) masses[i] = Mass(float(sums[i]) * weight(search.keys[i]) * MASS_PER_UNIT);
      const Prefix<Mass> prefix = search.block.prefix(sum_of(masses));
      if (is_first) limit = top_p_mass(prefix.total);
      else if (weight(key_of(drawn)) >= min_p && double(prefix.total) < limit) break;

      const int index = covering(masses, prefix.before, random.below(prefix.total));
      if (index >= 0) drawn_chunk = Search::owned(index);
      __syncthreads();
      drawn = draw_in_chunk(drawn_chunk, floor);
      if (weight(key_of(drawn)) < min_p) continue;
      if (top_p == 1) break;

      // The better tokens weigh no more than the chunks that can hold one, which often settles it without a read.
#pragma unroll
      for (int i = 0; i < OWNED; ++i)
        if (!search.may_reach(i, drawn + 1)) masses[i] = 0;
      if (double(search.block.prefix(sum_of(masses)).total) < limit) break;
    }
    return token_of(drawn);
  }
};

// Without the 1, the compiler spills registers so that more blocks fit on an SM.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    draw_tokens(const ELEMENT* logits, const unsigned* bitmask, long long logits_stride, long long bitmask_stride,
                const int* summaries, long long* tokens, const TEMPERATURE* temperatures, float temperature,
                const TOP_P* top_ps, float top_p, const MIN_P* min_ps, float min_p, const TOP_K* top_ks,
                long long top_k, const SEED* seeds, long long seed, const POSITION* positions, long long position) {
  const long long index = blockIdx.x;
  await_previous_kernel();
  Pack<int, 2> owned[OWNED];
#pragma unroll
  for (int i = 0; i < OWNED; ++i) owned[i].load(summaries + 2 * (index * CHUNKS + min(Search::owned(i), CHUNKS - 1)));
  temperature = of_row(temperatures, temperature, index), top_k = of_row(top_ks, top_k, index);
  top_p = of_row(top_ps, top_p, index), min_p = of_row(min_ps, min_p, index);
  seed = of_row(seeds, seed, index), position = of_row(positions, position, index);

  Sampler sampler{{{logits + index * logits_stride, bitmask + index * bitmask_stride}},
                  {temperature, top_k},
                  top_p < 1 ? top_p : 1.0f,
                  min_p > 0 ? min(min_p, 1.0f) : 0.0f,
                  {seed, position}};
  int top_key = LOWEST;
#pragma unroll
  for (int i = 0; i < OWNED; ++i) {
    const bool exists = Search::owned(i) < CHUNKS;
    top_key = max(top_key, sampler.search.keys[i] = exists ? owned[i].values[0] : LOWEST);
    sampler.sums[i] = exists ? owned[i].values[1] : 0;
  }
  sampler.search.top_key = top_key = sampler.search.block.max(top_key);

  const bool is_short = !REJECTS || (SEARCHES && sampler.shaping.top_k && sampler.shaping.top_k <= SHORT_K);
  const int token = top_key == LOWEST ? -1 : is_short ? sampler.draw_from_sorted() : sampler.draw_by_rejection();
  if (threadIdx.x == 0) tokens[index] = token;
}
