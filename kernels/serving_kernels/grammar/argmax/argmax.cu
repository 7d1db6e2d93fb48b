// masked_argmax in two launches: the first finds the best token in each block of a row, and the second the row's best.
// Only packs that hold an allowed logit are read. The macros are those of mask.cuh.
#include "grammar/bitmask/mask.cuh"
#include "runtime/cuda/keys.cuh"

constexpr int MAX_INT = 2147483647;

struct Best {
  int key = NEVER, token = MAX_INT;

  // A thread visits its tokens in ascending order, so on a tie it keeps the one that it has.
  __device__ void consider(int other_key, int other_token) {
    if (other_key > key) key = other_key, token = other_token;
  }

  __device__ Best of_warp() const {
    const int top = warp_max(key);
    return {top, ~warp_max(key == top ? ~token : NEVER)};
  }

  // Only the first warp gets the result.
  __device__ Best of_block() const {
    __shared__ int keys[THREADS / 32], tokens[THREADS / 32];
    const Best own = of_warp();
    if (threadIdx.x % 32 == 0) keys[threadIdx.x / 32] = own.key, tokens[threadIdx.x / 32] = own.token;
    __syncthreads();
    if (threadIdx.x >= 32) return own;
    return (threadIdx.x < THREADS / 32 ? Best{keys[threadIdx.x], tokens[threadIdx.x]} : Best{}).of_warp();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    best_of_blocks(const ELEMENT* logits, const unsigned* bitmask, long long logits_stride, long long bitmask_stride,
                   int* bests) {
  const long long index = blockIdx.x / BLOCKS_PER_ROW;
  const ELEMENT* row = logits + index * logits_stride;
  const unsigned* words = bitmask + index * bitmask_stride;
  await_previous_kernel();

  unsigned allowed[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const unsigned sector = allowed_in_sector(words, pack_column(row, p) - offset_in_sector());
    allowed[p] = sector >> offset_in_sector() & WHOLE_PACK;
  }

  Logits packs[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const int first = pack_column(row, p);
    if (!allowed[p]) continue;
    if ((ALIGNED && COLUMNS % WIDTH == 0) || (first >= 0 && first + WIDTH <= COLUMNS)) packs[p].load(row + first, true);
    else
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) packs[p].values[i] = row[min(max(first + i, 0), COLUMNS - 1)];
  }

  Best best;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (!allowed[p]) continue;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const float logit = float(packs[p].values[i]);
      if (allowed[p] >> i & 1) best.consider(logit == logit ? to_key(logit) : MAX_INT, pack_column(row, p) + i);
    }
  }
  best = best.of_block();
  if (threadIdx.x == 0) bests[2LL * blockIdx.x] = best.key, bests[2LL * blockIdx.x + 1] = best.token;
}

extern "C" __global__ void __launch_bounds__(THREADS) best_of_rows(const int* bests, long long* tokens) {
  await_previous_kernel();
  Best best;
#pragma unroll 4
  for (int block = threadIdx.x; block < BLOCKS_PER_ROW; block += THREADS) {
    Pack<int, 2> other;
    other.load(bests + 2 * (1LL * blockIdx.x * BLOCKS_PER_ROW + block));
    best.consider(other.values[0], other.values[1]);
  }
  best = best.of_block();
  if (threadIdx.x == 0) tokens[blockIdx.x] = best.key == NEVER ? -1 : best.token;
}
