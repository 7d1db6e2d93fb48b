// Sorting networks for one lane's registers. The comparisons are fixed at compile time, so no index is dynamic.
#pragma once
#include "runtime/cuda/intrinsics.cuh"

template <class T> __device__ void compare_swap(T& first, T& second) {
  const T larger = max(first, second);
  second = min(first, second);
  first = larger;
}

// Batcher's merge exchange: the comparisons that sort N values, for any N.
template <int N> struct Network {
  int count = 0, first[N * 6] = {}, second[N * 6] = {};

  __device__ constexpr Network() {
    int top = 1;
    while (2 * top < N) top *= 2;
    for (int p = top; p > 0; p /= 2)
      for (int q = top, r = 0, d = p; d > 0; d = q - p, q /= 2, r = p)
        for (int i = 0; i + d < N; ++i)
          if ((i & p) == r) first[count] = i, second[count++] = i + d;
  }
};

template <class T, int N> __device__ void sort_descending(T (&keys)[N]) {
  constexpr Network<N> network;
#pragma unroll
  for (int step = 0; step < network.count; ++step) compare_swap(keys[network.first[step]], keys[network.second[step]]);
}

// Merges two descending lists, and leaves the N largest values in `best`, descending. N is a power of two.
template <class T, int N> __device__ void keep_largest(T (&best)[N], const T (&other)[N]) {
  // The elementwise maxima form a bitonic sequence (falling, then rising), which the second loop sorts.
#pragma unroll
  for (int i = 0; i < N; ++i) best[i] = max(best[i], other[N - 1 - i]);
#pragma unroll
  for (int distance = N / 2; distance; distance /= 2)
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (!(i & distance)) compare_swap(best[i], best[i + distance]);
}
