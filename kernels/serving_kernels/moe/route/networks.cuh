// Sorting within a lane's registers. The comparisons are fixed at compile time, so no array is indexed at run time.
#pragma once
#include "runtime/cuda/intrinsics.cuh"

template <class T> __device__ void put_in_order(T& first, T& second) {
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
  for (int step = 0; step < network.count; ++step) put_in_order(keys[network.first[step]], keys[network.second[step]]);
}

// Of two descending lists, `best` keeps the N largest, descending. N is a power of two.
template <class T, int N> __device__ void keep_largest(T (&best)[N], const T (&other)[N]) {
  // These fall and then rise, which a bitonic merge sorts.
#pragma unroll
  for (int i = 0; i < N; ++i) best[i] = max(best[i], other[N - 1 - i]);
#pragma unroll
  for (int distance = N / 2; distance; distance /= 2)
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (!(i & distance)) put_in_order(best[i], best[i + distance]);
}
