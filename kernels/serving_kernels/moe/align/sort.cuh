// A stable counting sort of slots by expert, in which no block waits for another.
//
// Each block owns a run of consecutive slots, and each of its warps owns 2^span_bits of them. A slot's sorted position
// is its expert's start, plus that expert's slots before the warp's range, plus those earlier in the range. To get the
// first two terms, every block counts all the ids itself, which is cheaper than a second launch unless there are many.
// With many, count.cu first writes a table with a histogram of each block's run, and every block sums that table.
//
// Macros:
//   ID, WIDTH    the ids' type, and the number of ids per load
//   TOP_K        the number of ids per row, or 0 if the rows are contiguous
//   EXPERTS, BLOCK_SIZE, WARPS
//   TWO_PASS     1 if count.cu has written the table
#pragma once
#include "runtime/cuda/pack.cuh"

constexpr int THREADS = 32 * WARPS;

// This thread's index in the whole grid, and the number of threads in the grid.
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
  template <class Bins> __device__ void count_into(int first, int end, Bins bins_of) const {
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

// A Sorter lives in shared memory, and all of the block's threads must call each of its steps.
struct Sorter {
  static constexpr int BEFORE = 0, AFTER = WARPS + 1;
  // One histogram per row: of the slots before the block's run, of each warp's slots, and of those after the run.
  // `find_starts` turns the warps' rows into exclusive prefix sums, and the outer two into `starts` and `totals`.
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
    slots.count_into(TWO_PASS ? first : 0, TWO_PASS ? slots.run_start(blockIdx.x + 1) : slots.count, [&](int slot) {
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
        // The last batch is padded to full length, or its loads would be issued one at a time.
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
    constexpr int PER_THREAD = (EXPERTS + THREADS - 1) / THREADS;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first = threadIdx.x * PER_THREAD, last = min(first + PER_THREAD, EXPERTS);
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

    int inclusive = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, inclusive, distance);
      if (lane >= distance) inclusive += earlier;
    }
    if (lane == 31) warp_sums[warp] = inclusive;
    __syncthreads();
    int start = inclusive - own + warp_sum(lane < warp ? warp_sums[lane] : 0);
    for (int expert = first; expert < last; ++expert) {
      starts()[expert] = start;
      start += padded(totals()[expert]);
    }
    if (threadIdx.x == THREADS - 1) end = start;
  }

  // Calls put(slot, id, position) for each of the block's slots. Both id and position are -1 for a dropped slot.
  template <class Put> __device__ void place(const Slots& slots, Put put) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first = slots.run_start(blockIdx.x) + (warp << slots.span_bits);
    const int last = min(first + (1 << slots.span_bits), slots.count);
    int* seen = counts[warp + 1];
    for (int slot = first + lane; slot - lane < last; slot += 32) {
      const ID given = slot < last ? *slots.address(slot) : -1;
      const int id = Slots::is_expert(given) ? given : -1;
      // Find the lanes with the same id, one bit at a time: the match instruction serialises over distinct values.
      unsigned same_id = __ballot_sync(~0u, id >= 0);
#pragma unroll
      for (int bit = 1; bit < EXPERTS; bit *= 2) {
        const unsigned have_bit = __ballot_sync(~0u, id & bit);
        same_id &= id & bit ? have_bit : ~have_bit;
      }
      const int rank = id < 0 ? 0 : seen[id] + __popc(same_id & ((1u << lane) - 1));
      if (slot < last) put(slot, id, id < 0 ? -1 : starts()[id] + rank);
      __syncwarp();
      if (id >= 0 && same_id >> lane == 1) seen[id] = rank + 1;
      __syncwarp();
    }
  }
};
