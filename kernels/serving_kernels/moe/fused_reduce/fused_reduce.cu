// out[t, :] = scale * (the sum over t's present slots j of weights[t, j] * x[t, j, :]) + shared[t, :]
//
// Products and sums are rounded separately (no fused multiply-add), in slot order, as in the reference.
//
// Macros:
//   ELEMENT, WEIGHT, ID, ROW            the tensors' types
//   WEIGHTED, MASKED, GATHERED, SHARED  1 if there are weights, ids, rows, a shared expert
//   WIDTH                               elements per load
//   THREADS                             threads per block, a multiple of 32
//   SLOTS, PACKS                        a thread has PACKS loads in flight from each of SLOTS present slots
//   STREAM                              1 to mark loads as streaming (evicted from the caches first)
#include "runtime/cuda/pack.cuh"

using Elements = Pack<ELEMENT, WIDTH>;

extern "C" __global__ void __launch_bounds__(THREADS)
    fused_reduce(const ELEMENT* x, ELEMENT* out, const WEIGHT* weights, const ID* ids, const ROW* rows,
                 const ELEMENT* shared, long long x_stride, long long slot_stride, long long out_stride,
                 long long weights_stride, long long ids_stride, long long rows_stride, long long shared_stride,
                 long long x_rows, int top_k, int hidden, unsigned blocks_per_token, float scale) {
  const long long token = blockIdx.x / blocks_per_token;
  const int lane = threadIdx.x % 32;
  const int first = (blockIdx.x % blocks_per_token * PACKS * THREADS + threadIdx.x) * WIDTH;
  const auto column = [&](int p) { return first + p * THREADS * WIDTH; };
  await_previous_kernel();

  Elements shared_packs[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
    if (SHARED && column(p) < hidden) shared_packs[p].load(shared + token * shared_stride + column(p), STREAM);

  float totals[PACKS][WIDTH] = {};
  for (int slot = lane; slot - lane < top_k; slot += 32) {
    // Each lane looks up one slot, and the warp then visits only those that are present.
    const int safe_slot = min(slot, top_k - 1);
    const ID id = MASKED ? ids[token * ids_stride + safe_slot] : 0;
    const long long row = GATHERED ? rows[token * rows_stride + safe_slot] : token;
    const long long offset = row * x_stride + (GATHERED ? 0 : slot * slot_stride);
    unsigned pending = __ballot_sync(~0u, slot < top_k && id >= 0 && row >= 0 && row < x_rows);

    while (pending) {
      Elements packs[SLOTS][PACKS];
      WEIGHT factors[SLOTS];
      int sources[SLOTS];
#pragma unroll
      for (int s = 0; s < SLOTS; ++s, pending &= pending - 1) {
        sources[s] = __ffs(pending) - 1;
        const ELEMENT* from = x + __shfl_sync(~0u, offset, sources[s]);
#pragma unroll
        for (int p = 0; p < PACKS; ++p)
          if (sources[s] >= 0 && column(p) < hidden) packs[s][p].load(from + column(p), STREAM);
        if (WEIGHTED && sources[s] >= 0) factors[s] = weights[token * weights_stride + slot - lane + sources[s]];
      }
#pragma unroll
      for (int s = 0; s < SLOTS; ++s) {
        if (sources[s] < 0) break;
#pragma unroll
        for (int p = 0; p < PACKS; ++p)
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) {
            const float value = float(packs[s][p].values[i]);
            totals[p][i] += WEIGHTED ? __fmul_rn(value, float(factors[s])) : value;
          }
      }
    }
  }

#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (column(p) >= hidden) break;
    Elements result;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const float scaled = __fmul_rn(totals[p][i], scale);
      result.values[i] = ELEMENT(SHARED ? scaled + float(shared_packs[p].values[i]) : scaled);
    }
    result.store(out + token * out_stride + column(p));
  }
}
