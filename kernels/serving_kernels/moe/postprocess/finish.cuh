// The post-processing of one routed slot. The router and the stand-alone kernel both run it as their last step.
//
// Macros, where 0 turns a step off:
//   TOP_K, MAPPED_EXPERTS, REPLICAS, MAP_STRIDE, COUNTED_EXPERTS, SHARED, FIRST_SHARED, EXPERTS_PER_RANK, MASKED
//                 the fields of Steps (_types.py), in upper case
//   MAP_TYPE, REPLICAS_TYPE, LOAD_TYPE, LIVE_TYPE
//                 int or long long
//   TALLY         1 to count in a shared-memory histogram first, and add that to `load` once per block
//   THREADS       threads per block
#pragma once
#include "runtime/cuda/intrinsics.cuh"

// A launch cannot pass a struct, so a kernel ends its parameter list with these and builds a PostProcessor from them.
#define POST_PARAMETERS                                                                                     \
  float *out_weights, int *out_ids, int *logical_ids, const MAP_TYPE *to_physical,                          \
      const REPLICAS_TYPE *replica_counts, LOAD_TYPE *load, const LIVE_TYPE *live_tokens, float shared_weight
#define POST_ARGUMENTS out_weights, out_ids, logical_ids, to_physical, replica_counts, load, live_tokens, shared_weight

__device__ inline void add_to(int* counter, int count) { atomicAdd(counter, count); }

__device__ inline void add_to(long long* counter, int count) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter), static_cast<unsigned long long>(count));
}

// The block's own histogram. Global atomics on one address serialise, and a few hundred counters share few cache lines.
__device__ inline int* histogram() {
  __shared__ int counts[TALLY ? COUNTED_EXPERTS : 1];
  return counts;
}

struct PostProcessor {
  float* out_weights;
  int *out_ids, *logical_ids;
  const MAP_TYPE* to_physical;
  const REPLICAS_TYPE* replica_counts;
  LOAD_TYPE* load;
  const LIVE_TYPE* live_tokens;
  float shared_weight;
  LIVE_TYPE live_rows = 0;

  // Every thread of the block must call `begin` and `end`. `begin` also waits for the previous kernel.
  __device__ void begin() {
    if (TALLY) {
#pragma nv_diag_suppress 186  // an unsigned comparison with 0, when no expert is counted
#pragma unroll
      for (int first = 0; first < COUNTED_EXPERTS; first += THREADS)
        if (first + threadIdx.x < COUNTED_EXPERTS) histogram()[first + threadIdx.x] = 0;
      __syncthreads();
    }
    await_previous_kernel();
    if (MASKED) live_rows = *live_tokens;
  }

  __device__ void end() const {
    if (!TALLY) return;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < COUNTED_EXPERTS; first += THREADS) {
      const int expert = first + threadIdx.x, count = expert < COUNTED_EXPERTS ? histogram()[expert] : 0;
      if (count) add_to(load + expert, count);
    }
  }

  __device__ int physical_id(unsigned row, int id) const {
    if (!MAPPED_EXPERTS) return id;
    if (id < 0 || id >= MAPPED_EXPERTS) return -1;
    constexpr REPLICAS_TYPE MIN_COUNT = 1, MAX_COUNT = REPLICAS;
    const unsigned replica = REPLICAS ? row % unsigned(min(max(replica_counts[id], MIN_COUNT), MAX_COUNT)) : 0;
    return to_physical[1LL * id * MAP_STRIDE + replica];
  }

  // `id` is `physical_id(row, logical_id)`, which the router looks up while it computes the weight.
  __device__ void finish(int row, int column, float weight, int logical_id, int id) const {
    const bool live = !MASKED || row < live_rows;
    if (live && id >= 0 && id < COUNTED_EXPERTS) TALLY ? add_to(histogram() + id, 1) : add_to(load + id, 1);
#if EXPERTS_PER_RANK
    if (id >= 0) id += SHARED * (id / EXPERTS_PER_RANK);
#endif
    logical_ids[1LL * row * TOP_K + column] = logical_id;
    const long long first = 1LL * row * (TOP_K + SHARED);
    out_weights[first + column] = live ? weight : 0.0f;
    out_ids[first + column] = live ? id : -1;
#if SHARED
    for (int extra = column; extra < SHARED; extra += TOP_K) {
      out_weights[first + TOP_K + extra] = live ? shared_weight : 0.0f;
      out_ids[first + TOP_K + extra] = live ? FIRST_SHARED + extra : -1;
    }
#endif
  }
};
