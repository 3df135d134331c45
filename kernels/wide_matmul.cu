// out = block S' in float32, for many vectors. A tile is squared and split once for 64 of them,
// so it is bound by the tensor cores, and not by memory as square_matmul is.
//
// Layout  d: (rows, n), `pitch` items from row to row, with S <= 1. out: (count, rows).
//         packed: what `pack` makes of each 16 vectors, for ceil(n / 16) `tiles`, padded with
//         zeros to whole groups of 64 vectors.
// Bytes   rows * n * 4 read for each group, mostly from L2: a band's groups run together.
// Launch  groups * ceil(rows / 128) blocks of 128 threads. A warp takes 32 rows and one group.
#include "square_matmul.cu"

template <bool SQUARED, bool ALIGNED>
__global__ void __launch_bounds__(128, 3)
    wide_matmul(const float* __restrict__ d, Index pitch, Index rows, int n, float scale,
                const Tile<float>::Vector* __restrict__ packed, Index tiles,
                const double* __restrict__ magnitudes, int count, float* __restrict__ out) {
  typedef Tile<float> Fragment;
  constexpr int M = 2, SETS = 4;  // tiles of rows, and sets of 16 vectors
  const int lane = threadIdx.x % 32, groups = (count + 63) / 64, group = blockIdx.x % groups;
  const Index top = Index(blockIdx.x / groups) * 128 + threadIdx.x / 32 * 32;
  if (top >= rows) return;

  const float* row[M][2];
#pragma unroll
  for (int m = 0; m < M; m++)
#pragma unroll
    for (int r = 0; r < 2; r++)
      row[m][r] = d + min(top + 16 * m + Fragment::get_row(lane / 4, r), rows - 1) * pitch;
  packed += 64 * tiles * SETS * group + lane;
  scale *= SQUARED ? Fragment::RANGE : Fragment::ROOT_OF_RANGE;

  float sums[M][2 * SETS][4] = {};
#pragma unroll 1
  for (int left = 0; left < n; left += 16) {
    Fragment tile[M];
#pragma unroll
    for (int m = 0; m < M; m++)
#pragma unroll
      for (int r = 0; r < 2; r++) {
        float s[4];
        load_row<float, ALIGNED>(s, row[m][r], left, n, left + 16 <= n);
#pragma unroll
        for (int c = 0; c < 4; c++) {
          const float x = s[c] * scale;
          s[c] = SQUARED ? x : x * x;
        }
        tile[m].set_row(r, s);
      }
#pragma unroll
    for (int v = 0; v < 2 * SETS; v++) {
      const Fragment::Vector vectors = packed[64 * (v / 2 * tiles + left / 16) + 32 * (v % 2)];
#pragma unroll
      for (int m = 0; m < M; m++) tile[m].add_product(sums[m][v], vectors);
    }
  }
#pragma unroll
  for (int v = 0; v < 2 * SETS; v++)
#pragma unroll
    for (int q = 0; q < 4; q++) {
      const int vector = 64 * group + 8 * v + 2 * (lane % 4) + q % 2;
      if (vector >= count) continue;
      const float size = magnitudes[vector] / (Fragment::RANGE * Fragment::RANGE);
#pragma unroll
      for (int m = 0; m < M; m++) {
        const Index i = top + 16 * m + Fragment::get_row(lane / 4, q / 2);
        if (i < rows) out[vector * rows + i] = sums[m][v][q] * size;
      }
    }
}
