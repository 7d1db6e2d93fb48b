// The first of the sort's two passes: table[block, expert] is the number of that expert's slots in the block's run.
#include "moe/align/sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    count_runs(const ID* ids, long long stride, int count, int span_bits, int* table) {
  __shared__ int bins[EXPERTS];
  const Slots slots{ids, stride, count, span_bits};
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) bins[expert] = 0;
  __syncthreads();
  await_previous_kernel();
  slots.count_into(slots.run_start(blockIdx.x), slots.run_start(blockIdx.x + 1), [&](int) { return bins; });
  __syncthreads();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS)
    table[blockIdx.x * EXPERTS + expert] = bins[expert];
}
