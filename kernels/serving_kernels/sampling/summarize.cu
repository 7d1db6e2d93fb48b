// sample's first kernel, and its one pass over all the logits. For each chunk it writes the key of the largest allowed
// logit and, unless the row has a top-k, the sum of the weights. The macros are those of chunks.cuh.
#include "sampling/chunks.cuh"

constexpr unsigned BLOCKS_PER_ROW = (CHUNKS + SUBWARPS - 1) / SUBWARPS;

extern "C" __global__ void __launch_bounds__(THREADS)
    summarize_chunks(const ELEMENT* logits, const unsigned* bitmask, long long logits_stride, long long bitmask_stride,
                     int* summaries, const TEMPERATURE* temperatures, float temperature, const TOP_K* top_ks,
                     long long top_k) {
  const long long index = blockIdx.x / BLOCKS_PER_ROW;
  const unsigned chunk = blockIdx.x % BLOCKS_PER_ROW * SUBWARPS + threadIdx.x / LANES;
  await_previous_kernel();
  temperature = of_row(temperatures, temperature, index), top_k = of_row(top_ks, top_k, index);
  const Slice slice({logits + index * logits_stride, bitmask + index * bitmask_stride}, chunk);

  Pack<int, 2> summary;
  summary.values[0] = LOWEST, summary.values[1] = 0;
  if (!MASKED || __ballot_sync(~0u, !slice.is_empty)) {
    const Shaping shaping(temperature, top_k);
    const float top = slice.chunk_max();
    summary.values[0] = to_key(top);
    if (!shaping.top_k) summary.values[1] = slice.chunk_sum(shaping, top);
  }
  if (threadIdx.x % LANES == 0 && chunk < CHUNKS) summary.store(summaries + 2 * (index * CHUNKS + chunk));
}
