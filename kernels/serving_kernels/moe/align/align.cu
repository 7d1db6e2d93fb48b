// align_blocks: the sort of sort.cuh, and then the padding around it. Every element is written exactly once.
#include "moe/align/sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    align(const ID* ids, long long stride, int count, int span_bits, const int* table, int* sorted, int* block_experts,
          int* padded_count, int blocks) {
  __shared__ Sorter sorter;
  const Slots slots{ids, stride, count, span_bits};
  sorter.prepare(slots, table);
  sorter.place(slots, [&](int slot, int id, int dest) {
    if (id < 0) return;
    sorted[dest] = slot;
    if (dest % BLOCK_SIZE == 0) block_experts[dest / BLOCK_SIZE] = id;
  });

  for (int expert = grid_thread() / 32; expert < EXPERTS; expert += grid_threads() / 32) {
    const int start = sorter.starts()[expert], total = sorter.totals()[expert];
    for (int rank = total + threadIdx.x % 32; rank < padded(total); rank += 32) sorted[start + rank] = count;
  }
  const int end = sorter.end;
  for (int dest = end + grid_thread(); dest < blocks * BLOCK_SIZE; dest += grid_threads()) sorted[dest] = count;
  for (int block = end / BLOCK_SIZE + grid_thread(); block < blocks; block += grid_threads()) block_experts[block] = -1;
  if (grid_thread() == 0) *padded_count = end;
}
