// A stable counting sort of slots by expert, in which no block waits for another.
//
// A block owns a run of slots, and each of its warps 2^span_bits of them. A slot's place is its expert's start, plus
// that expert's slots before the warp's, plus those before it in the warp's. To know the first two, every block
// counts all the ids itself. That costs less than a second launch until there are many, and then count.cu counts
// each block's run first, and every block adds up that table.
//
// Macros:
//   ID, WIDTH    the ids' type, and how many one load takes
//   TOP_K        the ids in a row, or 0 if the rows are contiguous
//   EXPERTS, BLOCK_SIZE, WARPS
//   TWO_PASS     1 if there is a table
#pragma once
#include "runtime/cuda/pack.cuh"

constexpr int THREADS = 32 * WARPS;

// The index of this thread among all of the grid's, and their number.
__device__ inline int grid_thread() { return blockIdx.x * THREADS + threadIdx.x; }
__device__ inline int grid_threads() { return gridDim.x * THREADS; }

__device__ constexpr int padded(int count) { return (count + BLOCK_SIZE - 1u) / BLOCK_SIZE * BLOCK_SIZE; }

struct Slots {
  const ID* ids;
  long long stride;
  int count, span_bits;

  __device__ int run_start(int block) const { return min((1LL * block * WARPS) << span_bits, 1LL * count); }

  __device__ const ID* address(unsigned slot) const {
#if TOP_K
    return ids + slot / TOP_K * stride + slot % TOP_K;
#else
    return ids + slot;
#endif
  }

  __device__ static bool is_expert(ID id) { return id >= 0 && id < EXPERTS; }

  // The block adds 1 to bins_of(slot)[id] for the slots in [first, end).
  template <class Bins> __device__ void add_up(int first, int end, Bins bins_of) const {
    constexpr int LOADS = 4, STEP = THREADS * WIDTH;
    for (int slot = first + threadIdx.x * WIDTH; slot < end; slot += LOADS * STEP) {
      Pack<ID, WIDTH> packs[LOADS];
#pragma unroll
      for (int p = 0; p < LOADS; ++p) packs[p].load(address(slot + p * STEP < end ? slot + p * STEP : slot));
#pragma unroll
      for (int p = 0; p < LOADS; ++p) {
        if (slot + p * STEP >= end) break;
        int* bins = bins_of(slot + p * STEP);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i)
          if (is_expert(packs[p].values[i])) atomicAdd(bins + packs[p].values[i], 1);
      }
    }
  }
};

// Lives in shared memory, and all of the block's threads call each step.
struct Sorter {
  static constexpr int BEFORE = 0, AFTER = WARPS + 1;
  // By expert: the slots before the block's, each warp's, and those after. Later the warps' rows hold how many
  // come before the warp's, and the outer two hold `starts` and `totals`.
  int counts[WARPS + 2][EXPERTS];
  int warp_sums[WARPS], end;

  __device__ int* starts() { return counts[BEFORE]; }
  __device__ int* totals() { return counts[AFTER]; }

  // Waits for the previous kernel. Afterwards `starts`, `totals` and `end` are set.
  __device__ void prepare(const Slots& slots, const int* table) {
    for (int i = threadIdx.x; i < (WARPS + 2) * EXPERTS; i += THREADS) counts[i / EXPERTS][i % EXPERTS] = 0;
    __syncthreads();
    await_previous_kernel();
    const int first = slots.run_start(blockIdx.x);
    if (TWO_PASS) add_other_runs(table);
    slots.add_up(TWO_PASS ? first : 0, TWO_PASS ? slots.run_start(blockIdx.x + 1) : slots.count, [&](int slot) {
      return counts[min(max(((slot - first) >> slots.span_bits) + 1, BEFORE), AFTER)];
    });
    __syncthreads();
    find_starts();
    __syncthreads();
  }

  __device__ void add_other_runs(const int* table) {
    constexpr int PARTS = THREADS > EXPERTS ? THREADS / EXPERTS : 1, LOADS = 16;
    for (int i = threadIdx.x; i < PARTS * EXPERTS; i += THREADS) {
      const int expert = i % EXPERTS;
      int before = 0, after = 0;
      for (int first = i / EXPERTS; first < gridDim.x; first += LOADS * PARTS) {
        // The last batch is padded, or its loads would leave one at a time.
        int runs[LOADS];
#pragma unroll
        for (int p = 0; p < LOADS; ++p)
          runs[p] = first + p * PARTS < gridDim.x ? table[(first + p * PARTS) * EXPERTS + expert] : 0;
#pragma unroll
        for (int p = 0; p < LOADS; ++p) {
          before += first + p * PARTS < blockIdx.x ? runs[p] : 0;
          after += first + p * PARTS > blockIdx.x ? runs[p] : 0;
        }
      }
      atomicAdd(&counts[BEFORE][expert], before);
      atomicAdd(&counts[AFTER][expert], after);
    }
  }

  __device__ void find_starts() {
    constexpr int EACH = (EXPERTS + THREADS - 1) / THREADS;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first = threadIdx.x * EACH, last = min(first + EACH, EXPERTS);
    int own = 0;
    for (int expert = first; expert < last; ++expert) {
      int seen = counts[BEFORE][expert];
#pragma unroll
      for (int row = 1; row <= WARPS; ++row) {
        const int count = counts[row][expert];
        counts[row][expert] = seen;
        seen += count;
      }
      own += padded(totals()[expert] += seen);
    }

    int through_own = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, through_own, distance);
      if (lane >= distance) through_own += earlier;
    }
    if (lane == 31) warp_sums[warp] = through_own;
    __syncthreads();
    int start = through_own - own + warp_sum(lane < warp ? warp_sums[lane] : 0);
    for (int expert = first; expert < last; ++expert) {
      starts()[expert] = start;
      start += padded(totals()[expert]);
    }
    if (threadIdx.x == THREADS - 1) end = start;
  }

  // Calls put(slot, id, place) for each of the block's slots. Both id and place are -1 for one that is dropped.
  template <class Put> __device__ void place(const Slots& slots, Put put) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first = slots.run_start(blockIdx.x) + (warp << slots.span_bits);
    const int last = min(first + (1 << slots.span_bits), slots.count);
    int* seen = counts[warp + 1];
    for (int slot = first + lane; slot - lane < last; slot += 32) {
      const ID given = slot < last ? *slots.address(slot) : -1;
      const int id = Slots::is_expert(given) ? given : -1;
      // The lanes with this id, a bit at a time: the match instruction takes a turn for each distinct value.
      unsigned alike = __ballot_sync(~0u, id >= 0);
#pragma unroll
      for (int bit = 1; bit < EXPERTS; bit *= 2) {
        const unsigned have_bit = __ballot_sync(~0u, id & bit);
        alike &= id & bit ? have_bit : ~have_bit;
      }
      const int rank = id < 0 ? 0 : seen[id] + __popc(alike & ((1u << lane) - 1));
      if (slot < last) put(slot, id, id < 0 ? -1 : starts()[id] + rank);
      __syncwarp();
      if (id >= 0 && alike >> lane == 1) seen[id] = rank + 1;
      __syncwarp();
    }
  }
};
