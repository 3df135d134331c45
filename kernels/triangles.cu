// min_lengths[i, j] = min over k of left[i, k] + right[j, k]
// count        += how many of all those sums are below their limits[i, j]
//
// Layout  left: (m, n), right: (p, n), with `pitch` items from row to row. limits,
//         min_lengths: (m, p). count starts as zero.
// Bytes   128 * n * sizeof(T) read by a block for 4,096 * n sums. Bound by arithmetic.
// Launch  grid (ceil(p / 64), ceil(m / 64)); (16, 16) threads. A thread keeps 4 x 4 pairs in
//         registers, so that 8 reads of shared memory serve 16 sums.
#include "common.cuh"

constexpr int TILE = 64, SIDE = 16, PAIRS = TILE / SIDE, DEPTH = 16;

// Loads the next DEPTH columns of a tile's rows. Entries outside the matrix are infinite.
template <typename T>
__device__ inline void load_columns(T (&values)[PAIRS], const T* __restrict__ matrix, Index pitch,
                                    Index first, Index rows, Index column, Index n, T infinity) {
#pragma unroll
  for (int r = 0; r < PAIRS; r++) {
    const Index row = first + threadIdx.y + SIDE * r;
    values[r] = row < rows && column < n ? matrix[row * pitch + column] : infinity;
  }
}

template <typename T>
__global__ void __launch_bounds__(SIDE* SIDE)
    triangles(const T* __restrict__ left, Index left_pitch, Index m, const T* __restrict__ right,
              Index right_pitch, Index p, Index n, const T* __restrict__ limits,
              Bits* count, T* __restrict__ min_lengths) {
  __shared__ T lefts[TILE][DEPTH + 1], rights[TILE][DEPTH + 1];  // padded: no bank conflicts
  const T infinity = T(__longlong_as_double(0x7ff0000000000000LL));
  const int x = threadIdx.x, y = threadIdx.y;
  const Index top = Index(TILE) * blockIdx.y, first = Index(TILE) * blockIdx.x;

  T limit[PAIRS][PAIRS], minimum[PAIRS][PAIRS], a[PAIRS], b[PAIRS];
  int violation_count = 0;
#pragma unroll
  for (int r = 0; r < PAIRS; r++) {
#pragma unroll
    for (int c = 0; c < PAIRS; c++) {
      const Index i = top + y + SIDE * r, j = first + x + SIDE * c;
      limit[r][c] = i < m && j < p ? limits[i * p + j] : T(0);
      minimum[r][c] = infinity;
    }
  }

  load_columns(a, left, left_pitch, top, m, x, n, infinity);
  load_columns(b, right, right_pitch, first, p, x, n, infinity);
  for (Index start = 0; start < n; start += DEPTH) {
#pragma unroll
    for (int r = 0; r < PAIRS; r++) lefts[y + SIDE * r][x] = a[r], rights[y + SIDE * r][x] = b[r];
    __syncthreads();
    load_columns(a, left, left_pitch, top, m, start + DEPTH + x, n, infinity);
    load_columns(b, right, right_pitch, first, p, start + DEPTH + x, n, infinity);
#pragma unroll 2
    for (int k = 0; k < DEPTH; k++) {
#pragma unroll
      for (int r = 0; r < PAIRS; r++) {
#pragma unroll
        for (int c = 0; c < PAIRS; c++) {
          const T sum = lefts[y + SIDE * r][k] + rights[x + SIDE * c][k];
          minimum[r][c] = min(minimum[r][c], sum);
          violation_count += sum < limit[r][c];
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int r = 0; r < PAIRS; r++) {
#pragma unroll
    for (int c = 0; c < PAIRS; c++) {
      const Index i = top + y + SIDE * r, j = first + x + SIDE * c;
      if (i < m && j < p) min_lengths[i * p + j] = minimum[r][c];
    }
  }
  const Bits total = sum_lanes(Bits(violation_count));
  if (x == 0 && y % 2 == 0 && total) atomicAdd(count, total);
}
