// The first half of permute: find each slot's row and each expert's offset. The macros are those of sort.cuh.
#include "moe/align/sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    find_rows(const ID* ids, long long stride, int count, int span_bits, const int* table, int* offsets, int* rows) {
  __shared__ Sorter sorter;
  const Slots slots{ids, stride, count, span_bits};
  sorter.prepare(slots, table);
  sorter.place(slots, [&](int slot, int, int dest) { rows[slot] = dest; });
  for (int expert = grid_thread(); expert <= EXPERTS; expert += grid_threads())
    offsets[expert] = expert < EXPERTS ? sorter.starts()[expert] : sorter.end;
}
