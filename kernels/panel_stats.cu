// Statistics of some rows of a square matrix, with their part of a fingerprint of its symmetry:
// hashes[r] = sum over j of sign(j - i) keys[j] (b ^ b >> 32), where i = top + r and b holds the
// bits of d[r, j] as a double.
//
// Layout  d: (rows, n), `pitch` items from row to row. keys: (n,). totals: (4, rows), the sums of S
//         and of its squares, the largest value or 0, and the smallest or 0. NaN shows in the sums.
// Bytes   rows * n * sizeof(T) read; the keys stay in L2. Bound by memory.
// Launch  grid rows, 256 threads; a block walks one row.
#include "common.cuh"

struct Totals {
  double sum, norm, largest, smallest;
  Bits hash;

  __device__ void add(const Totals& other) {
    sum += other.sum, norm += other.norm, hash += other.hash;
    largest = fmax(largest, other.largest), smallest = fmin(smallest, other.smallest);
  }
};

template <typename T>
__global__ void __launch_bounds__(256)
    panel_stats(const T* __restrict__ d, Index pitch, Index n, Index top, bool squared,
                double scale, const Bits* __restrict__ keys, double* __restrict__ totals,
                Bits* __restrict__ hashes) {
  __shared__ Totals parts[256];
  const Index r = blockIdx.x, rows = gridDim.x, i = top + r;
  Totals thread_totals = {};
#pragma unroll 8
  for (Index j = threadIdx.x; j < n; j += 256) {
    const double x = d[r * pitch + j], s = square(x, squared, scale);
    const Bits bits = x == 0 || j == i ? 0 : __double_as_longlong(x);  // the two zeros are equal
    const Bits term = (bits ^ bits >> 32) * keys[j];
    thread_totals.add({s, s * s, x, x, j < i ? -term : term});
  }
  for (int half = 128; half; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) parts[threadIdx.x] = thread_totals;
    __syncthreads();
    if (threadIdx.x < half) thread_totals.add(parts[threadIdx.x + half]);
  }
  if (threadIdx.x) return;
  totals[r] = thread_totals.sum, totals[rows + r] = thread_totals.norm;
  totals[2 * rows + r] = thread_totals.largest, totals[3 * rows + r] = thread_totals.smallest;
  hashes[r] = thread_totals.hash;
}
