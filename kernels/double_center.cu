// out[i, j] = (row_terms[i] + column_terms[j] - S[i, j]) * factor
//
// Layout  d: (rows, n), `pitch` items from row to row. out: (rows, n), contiguous.
// Bytes   rows * n * (sizeof(T) + sizeof(Out)). Bound by memory.
// Launch  grid (ceil(rows / 8), up to ceil(n / 512)), 256 threads. A thread takes 8 rows of two
//         columns: 16 loads in flight, none of which needs alignment, for 2 column terms.
#include "common.cuh"

template <typename T, typename Out>
__global__ void __launch_bounds__(256)
    double_center(const T* __restrict__ d, Index pitch, Index rows, Index n, bool squared,
                  double scale, const double* __restrict__ row_terms,
                  const double* __restrict__ column_terms, double factor, Out* __restrict__ out) {
  constexpr int ROWS = 8, COLUMNS = 2;
  const Index top = Index(blockIdx.x) * ROWS;
  for (Index left = blockIdx.y * 512LL + threadIdx.x; left < n; left += gridDim.y * 512LL) {
    T x[ROWS][COLUMNS];
#pragma unroll
    for (int r = 0; r < ROWS; r++)
#pragma unroll
      for (int c = 0; c < COLUMNS; c++)
        x[r][c] = __ldcs(d + min(top + r, rows - 1) * pitch + min(left + 256 * c, n - 1));
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const Index j = left + 256 * c;
      if (j >= n) break;
      const double term = column_terms[j];
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        if (top + r >= rows) break;
        // In float64, since the terms nearly cancel. They are added first, which keeps symmetry.
        const double centered = (row_terms[top + r] + term) - square(x[r][c], squared, scale);
        __stcs(out + (top + r) * n + j, Out(centered * factor));
      }
    }
  }
}
