// out[r, c] = the sum over j < i of fixed[i, j] * permuted[r, indices[c, j]], in float64, where i is
// the object with indices[c, i] = r.
//
// Layout  fixed, permuted: (n, n). indices, inverses: (count, n). out: (n, count).
// Bytes   count * n * n / 2 * sizeof(T) read from `fixed`, and 4 bytes an index, mostly from L2.
// Launch  n blocks of 256 threads; with STAGED, n * sizeof(T) bytes of dynamic shared memory. A
//         block gathers from one row of `permuted`, and a warp takes one permutation at a time.
#include "common.cuh"

template <typename T, bool STAGED>
__global__ void __launch_bounds__(256)
    permuted_products(const T* __restrict__ fixed, const T* __restrict__ permuted,
                      const int* __restrict__ indices, const int* __restrict__ inverses, Index n,
                      Index count, double* __restrict__ out) {
  extern __shared__ double staged[];
  const Index r = blockIdx.x;
  const int lane = threadIdx.x % 32;
  const T* row = permuted + r * n;
  if (STAGED) {
    for (int j = threadIdx.x; j < n; j += 256) ((T*)staged)[j] = row[j];
    __syncthreads();
    row = (const T*)staged;
  }
  for (Index c = threadIdx.x / 32; c < count; c += 8) {
    const int i = inverses[c * n + r];
    const T* values = fixed + i * n;
    const int* columns = indices + c * n;
    double sum = 0;
#pragma unroll 8
    for (int j = lane; j < i; j += 32) sum += values[j] * row[columns[j]];
    sum = sum_lanes(sum);
    if (lane == 0) out[r * count + c] = sum;
  }
}
