// The second half of permute: read a token's activations once, and write them to each of its rows.
//
// Macros:
//   ELEMENT, WIDTH   the activations' type, and the number of elements per load
//   TOP_K, THREADS
//   STREAM           1 to mark the stores as streaming (evicted from the caches first)
#include "runtime/cuda/pack.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_rows(const ELEMENT* hidden, long long stride, const int* rows, ELEMENT* out, int width,
              unsigned blocks_per_token) {
  const long long token = blockIdx.x / blocks_per_token;
  const int column = (blockIdx.x % blocks_per_token * THREADS + threadIdx.x) * WIDTH;
  if (column >= width) return;
  await_previous_kernel();

  Pack<ELEMENT, WIDTH> pack;
  pack.load(hidden + token * stride + column);
  // Row indices are loaded in batches, since the compiler cannot prove that a store to `out` does not change `rows`.
  constexpr int BATCH = TOP_K < 16 ? TOP_K : 16;
  for (int first = 0; first < TOP_K; first += BATCH) {
    int targets[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) targets[i] = first + i < TOP_K ? rows[token * TOP_K + first + i] : -1;
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (targets[i] >= 0) pack.store(out + 1LL * targets[i] * width + column, STREAM);
  }
}
