// out[t, :] = scale * (x[t, 0, :] + ... + x[t, k - 1, :]), added in slot order in fp32.
//
// Compiled for each combination of these macros:
//   ELEMENT   float, __half or __nv_bfloat16
//   TOP_K     the number of slots, or 0 to read it at run time
//   WIDTH     elements per pack (one vectorised load): 16 bytes' worth, or fewer if a row is not aligned to that
//   THREADS   threads per block
//   PACKS     packs that each thread loads from each slot
//   STREAM    1 to mark loads as streaming, so that their data is evicted from the caches first
#include "runtime/cuda/pack.cuh"

using Elements = Pack<ELEMENT, WIDTH>;

struct Sum {
  float totals[WIDTH] = {};

  __device__ void add(const Elements& pack) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) totals[i] += float(pack.values[i]);
  }

  __device__ void store(ELEMENT* to, float scale) const {
    Elements pack;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pack.values[i] = ELEMENT(totals[i] * scale);
    pack.store(to);
  }
};

// A minimum of 1 block per SM lets the compiler spend registers on loads in flight, rather than on occupancy.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sum_reduce(const ELEMENT* x, ELEMENT* out, long long token_stride, long long slot_stride,
               long long out_stride, int top_k, int hidden, unsigned blocks_per_token, float scale) {
  constexpr int STEP = THREADS * WIDTH;
  // The grid is 1-D, because a second axis is limited to 65535.
  const unsigned token = blockIdx.x / blocks_per_token;
  const int first = blockIdx.x % blocks_per_token * (PACKS * STEP) + threadIdx.x * WIDTH;
  if (first >= hidden) return;
  x += token * token_stride;
  out += token * out_stride;

  // A pack past the row's end reads the thread's first pack again, which keeps the loads free of branches.
  int columns[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p) columns[p] = first + p * STEP < hidden ? first + p * STEP : first;
  await_previous_kernel();

  Sum sums[PACKS];
#if TOP_K
  // Every load is issued before the first add, so the thread waits for memory once.
  Elements packs[TOP_K][PACKS];
#pragma unroll
  for (int slot = 0; slot < TOP_K; ++slot)
#pragma unroll
    for (int p = 0; p < PACKS; ++p) packs[slot][p].load(x + slot * slot_stride + columns[p], STREAM);
#pragma unroll
  for (int slot = 0; slot < TOP_K; ++slot)
#pragma unroll
    for (int p = 0; p < PACKS; ++p) sums[p].add(packs[slot][p]);
#else
#pragma unroll 4
  for (int slot = 0; slot < top_k; ++slot)
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      Elements pack;
      pack.load(x + slot * slot_stride + columns[p], STREAM);
      sums[p].add(pack);
    }
#endif

#pragma unroll
  for (int p = 0; p < PACKS; ++p)
    if (first + p * STEP < hidden) sums[p].store(out + columns[p], scale);
}
