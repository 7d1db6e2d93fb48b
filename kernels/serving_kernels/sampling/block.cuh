// Sums, maxima and prefix sums over a warp, and over a block of THREADS threads.
#pragma once
#include "runtime/cuda/keys.cuh"

template <class T> struct Prefix { T before, total; };

template <class T> __device__ Prefix<T> warp_prefix(T value) {
  T sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(~0u, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += earlier;
  }
  return {sum - value, __shfl_sync(~0u, sum, 31)};
}

// Every thread must make the same calls. Each call has one barrier.
class Block {
  int turn = 0;

  // Gives lane w the value of warp w. With two buffers, a fast warp cannot overwrite what a slow one has yet to read.
  template <class T> __device__ T across_warps(T value, T otherwise) {
    __shared__ T values[2][32];
    turn ^= 1;
    if (threadIdx.x % 32 == 0) values[turn][threadIdx.x / 32] = value;
    __syncthreads();
    return threadIdx.x % 32 < THREADS / 32 ? values[turn][threadIdx.x % 32] : otherwise;
  }

 public:
  __device__ int sum(int value) { return warp_sum(across_warps(warp_sum(value), 0)); }

  __device__ int max(int value) { return warp_max(across_warps(warp_max(value), NEVER)); }

  template <class T> __device__ Prefix<T> prefix(T value) {
    const Prefix<T> lanes = warp_prefix(value), warps = warp_prefix(across_warps(lanes.total, T(0)));
    return {__shfl_sync(~0u, warps.before, threadIdx.x / 32) + lanes.before, warps.total};
  }
};
