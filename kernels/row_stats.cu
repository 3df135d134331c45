// Validation and row statistics of a square matrix, from one read of it.
//
// Layout  d: (n, n), `pitch` items from row to row. sums: (n,) row sums of S. norms: (tiles,) parts
//         of the sum of S squared. extremes: the largest value, minus the smallest, and the
//         largest asymmetry. All three start as zeros. NaN and infinity show in `sums`.
// Bytes   n * n * sizeof(T) read. Bound by memory.
// Launch  grid (tiles, tiles / 2 + 1), tiles = ceil(n / 64); (64, 4) threads. A block compares
//         tile (x, x + y mod tiles) with its mirror image, which covers each pair once.
#include "common.cuh"

template <typename T>
__global__ void __launch_bounds__(256)
    row_stats(const T* __restrict__ d, Index pitch, Index n, bool squared, double scale,
              double* sums, double* norms, double* extremes) {
  __shared__ T mirror[64][65];
  __shared__ double partial[3][4][64];
  const int x = threadIdx.x, y = threadIdx.y, tiles = gridDim.x;
  if (2 * blockIdx.y == tiles && 2 * blockIdx.x >= tiles) return;  // the other half has these pairs
  const Index top = 64LL * blockIdx.x, left = 64LL * ((blockIdx.x + blockIdx.y) % tiles);

  T a[16], b[16];
#pragma unroll
  for (int k = 0; k < 16; k++) {
    const int r = y + 4 * k;
    a[k] = top + r < n && left + x < n ? d[(top + r) * pitch + left + x] : T(0);
    b[k] = left + r < n && top + x < n ? d[(left + r) * pitch + top + x] : T(0);
  }

  // Sums run down the columns, within a thread. By symmetry they are the row sums.
  double sum_a = 0, sum_b = 0, norm = 0;
  T largest = 0, most_negative = 0, asymmetry = 0;
#pragma unroll
  for (int k = 0; k < 16; k++) {
    mirror[y + 4 * k][x] = b[k];
    const double s = square(a[k], squared, scale), t = square(b[k], squared, scale);
    sum_a += s, sum_b += t, norm = fma(s, s, norm);
    largest = max(largest, max(a[k], b[k]));
    most_negative = max(most_negative, -min(a[k], b[k]));
  }
  partial[0][y][x] = sum_a, partial[1][y][x] = sum_b, partial[2][y][x] = norm;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < 16; k++) asymmetry = max(asymmetry, abs(a[k] - mirror[x][y + 4 * k]));
  update_maximum(extremes, largest);
  update_maximum(extremes + 1, most_negative);
  update_maximum(extremes + 2, asymmetry);

  if (y == 3) return;
  double total = partial[y][0][x] + partial[y][1][x] + partial[y][2][x] + partial[y][3][x];
  if (y == 0 && left + x < n) atomicAdd(sums + left + x, total);
  if (y == 1 && top != left && top + x < n) atomicAdd(sums + top + x, total);
  if (y == 2) {
    total = sum_lanes(total);
    if (x % 32 == 0) atomicAdd(norms + blockIdx.x, top == left ? total : 2 * total);
  }
}
