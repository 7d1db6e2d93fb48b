// Finds a row's best tokens through its chunks' maxima, rereading only the chunks that can hold one.
#pragma once
#include "sampling/block.cuh"
#include "sampling/chunks.cuh"

// A rank orders a row's tokens without ties: a larger logit has a larger rank, and then a lower id has.
using Rank = long long;
constexpr int LAST_ID = 2147483647;
constexpr Rank ANY_TOKEN = (LOWEST + 1LL) * (1LL << 32);  // above the rank of -inf, and below every other

__device__ inline Rank rank_of(int key, int token) { return Rank(key) * (1LL << 32) | unsigned(LAST_ID - token); }
__device__ inline int key_of(Rank rank) { return int(rank >> 32); }
__device__ inline int token_of(Rank rank) { return int(LAST_ID - unsigned(rank)); }

// Bans the tokens that rank below `floor`. It compares floats, which takes a third of the instructions that ranks do.
__device__ inline void ban_below(Slice& slice, Rank floor) {
  // A token up to the floor's id must reach `tied`, and a later one `better`. Nothing is better than the largest float.
  const float tied = from_key(key_of(floor)), better = from_key(key_of(floor) + (tied == LARGEST ? 2 : 1));
  const int last = token_of(floor);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    if (!(slice.logits[i] >= (last >= slice.first ? tied : better))) slice.ban(i);
  if (last < slice.first || last >= slice.first + CHUNK) return;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    if (slice.first + Slice::offset(i) > last && !(slice.logits[i] >= better)) slice.ban(i);
}

// At least k things rank at or above `low` (`found` of them), and fewer at or above `high` (`above` of them).
struct Bracket {
  Rank low, high;
  int found, above;
  float top, reach;

  __device__ Bracket(Rank low, int found, int top_key)
      : low(low), high(rank_of(top_key + 1, LAST_ID)), found(found), above(0), top(from_key(top_key)), reach(4) {}

  __device__ bool is_open() const { return low + 1 < high; }

  // Half of all floats are near 0, so plain bisection starts slowly. First try 4, 8, 16, ... below the top logit.
  template <class Count> __device__ void narrow(int k, Count count_from) {
    const Rank middle = (low >> 1) + (high >> 1) + (low & high & 1), guess = rank_of(to_key(top - reach), LAST_ID);
    const Rank probe = guess > middle && guess < high ? guess : middle;
    const int count = count_from(probe);
    if (count >= k) low = probe, found = count;
    else high = probe, above = count;
    reach *= 2;
  }
};

// Each thread owns OWNED consecutive chunks. Every thread of the block must make the same calls.
constexpr int OWNED = (CHUNKS + THREADS - 1) / THREADS;

struct Search {
  Row row;
  Block block;
  int keys[OWNED], top_key;

  __device__ static int owned(int i) { return threadIdx.x * OWNED + i; }

  // Calls `visit(slice, chunk)` on the owned chunks for which `is_wanted(i)`, spread over the block's sub-warps.
  template <class Wanted, class Visit> __device__ void reread(Wanted is_wanted, Visit visit) {
    unsigned short* listed = chunk_list();
    int count = 0;
#pragma unroll
    for (int i = 0; i < OWNED; ++i) count += is_wanted(i);
    Prefix<int> places = block.prefix(count);
#pragma unroll
    for (int i = 0; i < OWNED; ++i)
      if (is_wanted(i)) listed[places.before++] = owned(i);
    __syncthreads();
#pragma unroll 1
    for (int warp_start = threadIdx.x / 32 * (32 / LANES); warp_start < places.total; warp_start += SUBWARPS) {
      const int place = warp_start + threadIdx.x % 32 / LANES, chunk = place < places.total ? listed[place] : CHUNKS;
      Slice slice(row, chunk);
      visit(slice, chunk);
    }
  }

  __device__ bool may_reach(int i, Rank floor) const { return rank_of(keys[i], owned(i) * CHUNK) >= floor; }

  // A rank that at least k tokens reach, if the row has k chunks with a token: each chunk's best token is one of them.
  __device__ Rank bound_from_maxima(int k) {
    const auto chunks_from = [&](Rank floor) {
      int count = 0;
#pragma unroll
      for (int i = 0; i < OWNED; ++i) count += rank_of(keys[i], owned(i) * CHUNK + CHUNK - 1) >= floor;
      return block.sum(count);
    };
    Bracket bracket(ANY_TOKEN, chunks_from(ANY_TOKEN), top_key);
    while (bracket.found > k + k / 4 + 4 && bracket.is_open()) bracket.narrow(k, chunks_from);
    return bracket.low;
  }

  __device__ int tokens_from(Rank floor) {
    int count = 0;
    reread([&](int i) { return may_reach(i, floor); }, [&](Slice& slice, int) {
      ban_below(slice, floor);
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) count += slice.logits[i] == slice.logits[i];
    });
    return block.sum(count);
  }

  // Counts the tokens whose ranks are in [low, high), and sorts them into `sorted()`, best first, if they fit.
  __device__ int sort_between(Rank low, Rank high) {
    __shared__ Rank candidates[CAPACITY];
    __shared__ int gathered;
    if (threadIdx.x == 0) gathered = 0;
    const float least = from_key(key_of(low));
    reread([&](int i) { return may_reach(i, low); }, [&](const Slice& slice, int) {
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        if (!(slice.logits[i] >= least)) continue;
        const Rank rank = rank_of(to_key(min(slice.logits[i], LARGEST)), slice.first + Slice::offset(i));
        if (rank < low || rank >= high) continue;
        const int place = atomicAdd(&gathered, 1);
        if (place < CAPACITY) candidates[place] = rank;
      }
    });
    __syncthreads();
    const int count = gathered;
    for (int own = threadIdx.x; own < count && count <= CAPACITY; own += THREADS) {
      const Rank rank = candidates[own];
      int place = 0;
#pragma unroll 8
      for (int other = 0; other < count; ++other) place += candidates[other] > rank;
      sorted()[place] = rank;
    }
    __syncthreads();
    return count;
  }

  // Sorts the k best tokens, for a k up to SHORT_K, and returns how many of them the row has.
  __device__ int sort_best(int k) {
    Bracket bracket(bound_from_maxima(k), 0, top_key);
    const Rank ceiling = bracket.high;
    while ((bracket.found = sort_between(bracket.low, ceiling)) > CAPACITY && bracket.is_open())
      while (bracket.found > CAPACITY && bracket.is_open())
        bracket.narrow(k, [&](Rank floor) { return tokens_from(floor); });
    return min(bracket.found, k);
  }

  // A rank that exactly k tokens reach, or all of them if there are fewer.
  __device__ Rank cutoff(int k) {
    const Rank bound = bound_from_maxima(k);
    Bracket bracket(bound, tokens_from(bound), top_key);
    if (bracket.found <= k) return bound;
    while (bracket.found - bracket.above > CAPACITY && bracket.is_open())
      bracket.narrow(k, [&](Rank floor) { return tokens_from(floor); });
    sort_between(bracket.low, bracket.high);
    return sorted()[k - bracket.above - 1];
  }

  __device__ static Rank* sorted() {
    __shared__ Rank ranks[CAPACITY];
    return ranks;
  }

  __device__ static unsigned short* chunk_list() {
    __shared__ unsigned short chunks[CHUNKS];
    return chunks;
  }
};
