// Post-process another router's output, with one thread per slot.
//
// Macros, besides those of finish.cuh:
//   WEIGHT, ID   the inputs' types
#include "moe/postprocess/finish.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    postprocess(const WEIGHT* weights, const ID* ids, long long weights_stride, long long ids_stride, int tokens,
                POST_PARAMETERS) {
  constexpr int ROWS = THREADS / TOP_K;
  const int column = threadIdx.x % TOP_K;
  PostProcessor post{POST_ARGUMENTS};
  post.begin();
  if (threadIdx.x < ROWS * TOP_K)
    for (unsigned row = blockIdx.x * ROWS + threadIdx.x / TOP_K; row < tokens; row += gridDim.x * ROWS) {
      const ID given = ids[row * ids_stride + column];
      const float weight = float(weights[row * weights_stride + column]);
      const int id = given == int(given) ? int(given) : -1;  // too large an id must not wrap into a real one
      post.finish(row, column, weight, id, post.physical_id(row, id));
    }
  post.end();
}
