// m[i, j]   = sum over columns k of min(x[i, k], y[j, k]), or of their product
// out[i, j] = (s - 2 m) / (a s - b m + c), with s = x_sums[i] + y_sums[j]
//
// Layout  x, y: CSR rows split by column chunk; the sparse columns of y also in CSC form. See
//         gpu_pe/backends/overlap.py. overlaps, out: (height, width), the tile at (top, left).
//         Entry (i, j) of the tile is needed only if i < j + diagonal_offset.
// Order   No atomics: each sum has one order, so results are reproducible.
#include "common.cuh"

constexpr int CHUNK_COLUMNS = 96, WARPS = 8, WARP_ROWS = 16, BLOCK_COLUMNS = 64;

// The type of the values: 32-bit fixed point, or double.
template <bool IS_INTEGER> struct Storage { typedef double Type; };
template <> struct Storage<true> { typedef unsigned Type; };

template <bool IS_PRODUCT, typename T>
__device__ inline T combine(T a, T b) {
  return IS_PRODUCT ? a * b : (a < b ? a : b);
}

// Sets overlaps to the sums over the dense chunks.
// Bytes   One shared-memory load per term. Bound by shared-memory bandwidth.
// Launch  grid (ceil(height / 128), ceil(width / 64)); (32, 8) threads. A warp holds the sums of
//         16 rows of x with 64 rows of y in registers, and visits only the nonzeros of x.
template <bool IS_INTEGER, bool IS_PRODUCT, typename T = typename Storage<IS_INTEGER>::Type>
__global__ void __launch_bounds__(32 * WARPS) accumulate_dense(
    const Index* __restrict__ x_starts, const int* __restrict__ x_indices,
    const T* __restrict__ x_values, Index n, const Index* __restrict__ y_starts,
    const int* __restrict__ y_indices, const T* __restrict__ y_values, Index m, Index chunk_count,
    Index top, Index left, Index height, Index width, Index diagonal_offset,
    T* __restrict__ overlaps) {
  __shared__ T block[CHUNK_COLUMNS][BLOCK_COLUMNS];
  const int lane = threadIdx.x, warp = threadIdx.y;
  const Index block_top = Index(WARPS * WARP_ROWS) * blockIdx.x;
  const Index first_row = block_top + WARP_ROWS * warp;
  const Index first_column = Index(BLOCK_COLUMNS) * blockIdx.y;
  if (block_top >= first_column + BLOCK_COLUMNS + diagonal_offset) chunk_count = 0;

  T sums[WARP_ROWS][2] = {};
  for (Index chunk = 0; chunk < chunk_count; chunk++) {
    for (int k = warp; k < CHUNK_COLUMNS; k += WARPS) block[k][lane] = block[k][lane + 32] = 0;
    __syncthreads();
    // Four threads scatter one row of y. Adjacent lanes take adjacent rows, so banks differ.
    const int j = lane + 32 * (warp % 2);
    if (first_column + j < width) {
      const Index* range = y_starts + chunk * m + left + first_column + j;
      for (Index k = range[0] + warp / 2; k < range[1]; k += WARPS / 2)
        block[y_indices[k]][j] = y_values[k];
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++) {
      if (first_row + r >= height) continue;
      const Index* range = x_starts + chunk * n + top + first_row + r;
#pragma unroll 2
      for (Index k = range[0], stop = range[1]; k < stop; k++) {
        const T value = x_values[k], *column = block[x_indices[k]];
        sums[r][0] += combine<IS_PRODUCT>(value, column[lane]);
        sums[r][1] += combine<IS_PRODUCT>(value, column[lane + 32]);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int r = 0; r < WARP_ROWS; r++) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Index i = first_row + r, j = first_column + lane + 32 * half;
      if (i < height && j < width) overlaps[i * width + j] = sums[r][half];
    }
  }
}

// The first index in [start, stop) whose row is at least `row`.
__device__ inline Index find_lower_bound(const int* __restrict__ rows, Index start, Index stop,
                                         Index row) {
  while (start < stop) {
    const Index middle = (start + stop) / 2;
    if (rows[middle] < row) start = middle + 1;
    else stop = middle;
  }
  return start;
}

// Adds the sparse columns to overlaps, and writes the distances. x_starts is the last chunk's.
// Bytes   One scattered read and write of sizeof(T) per term. Bound by memory latency.
// Launch  ceil(height / 8) blocks of (32, 8) threads. A warp owns one row of the tile. Its lanes
//         search 32 columns at once, then add one column at a time, to distinct entries.
template <typename Result, bool IS_INTEGER, bool IS_PRODUCT,
          typename T = typename Storage<IS_INTEGER>::Type>
__global__ void __launch_bounds__(32 * WARPS) accumulate_sparse(
    const Index* __restrict__ x_starts, const int* __restrict__ x_indices,
    const T* __restrict__ x_values, const double* __restrict__ x_sums,
    const Index* __restrict__ column_starts, const int* __restrict__ y_rows,
    const T* __restrict__ y_values, const double* __restrict__ y_sums, double a, double b, double c,
    Index top, Index left, Index height, Index width, Index diagonal_offset, T* overlaps,
    Result* __restrict__ out) {
  const int lane = threadIdx.x;
  const Index i = Index(WARPS) * blockIdx.x + threadIdx.y;
  if (i >= height) return;
  T* row = overlaps + i * width;
  const Index first_row = left + (i < diagonal_offset ? 0 : i + 1 - diagonal_offset);
  const Index row_stop = x_starts[top + i + 1];
  for (Index first = x_starts[top + i]; first < row_stop; first += 32) {
    Index start = 0, stop = 0;
    T value = 0;
    if (first + lane < row_stop) {
      const Index* range = column_starts + x_indices[first + lane];
      start = find_lower_bound(y_rows, range[0], range[1], first_row);
      stop = find_lower_bound(y_rows, start, range[1], left + width);
      value = x_values[first + lane];
    }
    for (unsigned pending = __ballot_sync(WHOLE_WARP, start < stop); pending;
         pending &= pending - 1) {
      const int source = __ffs(pending) - 1;
      const T x_value = __shfl_sync(WHOLE_WARP, value, source);
      const Index column_stop = __shfl_sync(WHOLE_WARP, stop, source);
      for (Index k = __shfl_sync(WHOLE_WARP, start, source) + lane; k < column_stop; k += 32)
        row[y_rows[k] - left] += combine<IS_PRODUCT>(x_value, y_values[k]);
      __syncwarp();
    }
  }
  for (Index j = lane; j < width; j += 32) {
    const double total = x_sums[top + i] + y_sums[left + j], overlap = row[j];
    out[i * width + j] = Result(fmax(total - 2 * overlap, 0.0) / (a * total - b * overlap + c));
  }
}
