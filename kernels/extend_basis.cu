// One block Lanczos step on 16 vectors W, in five launches with no transfer to the host. A launch
// applies the inner products that the launch before it accumulated, and accumulates the next ones:
//
//   stage 0      reads W from `block`
//   stage 1      W -= C Q, for the basis Q and C = W Q'; adds noise in proportion to C
//   stages 2-4   W = inverse(L) (W - C Q), where L L' = W W' (shifted Cholesky QR)
//
// If W has lost rank, stage 2 amplifies rounding errors to order 1; stages 3 and 4 remove them.
//
// Layout  basis: (row_count + 16, n); W is its last 16 rows. block: (16, n). noise: (16, n) with
//         `noise_pitch`. products: (4, row_count + 16, 16), zero at first: [Q; W] W' after each
//         stage. projection: (16, row_count + 16) with `projection_pitch`: C of stage 0, then the
//         Gram matrix of stage 1.
// Bytes   2 * (row_count + 16) * n * sizeof(T) for a stage, mostly from L2. Bound by latency.
// Launch  ceil(n / 128) blocks of 256 threads. A thread updates 8 vectors at one column.
#include "common.cuh"

constexpr int WIDTH = 16, COLUMNS = 128, THREADS = 256, CHUNK_ROWS = 128, LAST_STAGE = 4;

// The sums of 16 values over a warp, in 16 shuffles. Lanes 2 v and 2 v + 1 return that of x[v].
template <int HALF = WIDTH / 2, typename T>
__device__ inline T sum_transposed(T (&x)[WIDTH]) {
  if constexpr (HALF == 0) {
    return sum_lanes<1, 1>(x[0]);
  } else {
    const bool keeps_upper = threadIdx.x & 2 * HALF;
#pragma unroll
    for (int v = 0; v < HALF; v++) {
      const T kept = keeps_upper ? x[HALF + v] : x[v], sent = keeps_upper ? x[v] : x[HALF + v];
      x[v] = kept + __shfl_xor_sync(WHOLE_WARP, sent, 2 * HALF);
    }
    return sum_transposed<HALF / 2>(x);
  }
}

// out[v] += the inner product of `row` and w[v] over this block's columns, 4 in each lane.
template <typename T>
__device__ inline void add_inner_products(const T (&row)[4], const T (&w)[WIDTH][4], double* out) {
  T products[WIDTH] = {};
#pragma unroll
  for (int v = 0; v < WIDTH; v++)
#pragma unroll
    for (int c = 0; c < 4; c++) products[v] = fma(row[c], w[v][c], products[v]);
  const T total = sum_transposed(products);
  if (threadIdx.x % 2 == 0) atomicAdd(out + threadIdx.x % 32 / 2, double(total));
}

// inverse = inverse(L), where L L' is `gram` with its off-diagonal times `shrinkage`. The
// elimination that factors it turns the identity into that inverse, up to the scale of its rows.
__device__ inline void invert_cholesky_factor(const double* gram, double shrinkage,
                                              double (&inverse)[WIDTH][WIDTH + 1]) {
  __shared__ double factor[WIDTH][WIDTH + 1];
  const int i = threadIdx.x / WIDTH, j = threadIdx.x % WIDTH;
  double entry = gram[threadIdx.x] * (i == j ? 1 : shrinkage), inverse_entry = i == j;
  for (int k = 0; k < WIDTH; k++) {
    if (i == k) factor[k][j] = entry, inverse[k][j] = inverse_entry;
    __syncthreads();
    if (i > k) {
      const double ratio = factor[k][i] / factor[k][k];
      entry -= ratio * factor[k][j], inverse_entry -= ratio * inverse[k][j];
    }
  }
  inverse[i][j] = inverse_entry * rsqrt(factor[i][i]);
}

template <typename T>
__global__ void __launch_bounds__(THREADS, sizeof(T) == 4 ? 2 : 1)
    extend_basis(int stage, T* basis, int row_count, Index n, const T* __restrict__ block,
                 const T* __restrict__ noise, Index noise_pitch, double relative_noise,
                 double min_noise, double shrinkage, double* products,
                 double* __restrict__ projection, Index projection_pitch) {
  __shared__ __align__(16) T coefficients[CHUNK_ROWS][WIDTH];
  __shared__ T vectors[WIDTH][COLUMNS];
  __shared__ double inverse[WIDTH][WIDTH + 1], warp_norms[THREADS / 32];
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int offset = thread % COLUMNS, first_vector = thread / COLUMNS * 8;
  const Index left = Index(blockIdx.x) * COLUMNS, column = min(left + offset, n - 1);
  const bool is_inside = left + offset < n;
  T* const new_rows = basis + row_count * n;
  double* const next = products + stage * (row_count + WIDTH) * WIDTH;

  T w[8];
#pragma unroll
  for (int v = 0; v < 8; v++) w[v] = (stage ? new_rows : block)[(first_vector + v) * n + column];

  if (stage > 0) {
    const double* const previous = next - (row_count + WIDTH) * WIDTH;
    double norm_squared = 0;
    for (int first = 0; first < row_count; first += CHUNK_ROWS) {
      const int chunk_rows = min(CHUNK_ROWS, row_count - first);
      __syncthreads();
      for (int k = thread; k < chunk_rows * WIDTH; k += THREADS) {
        const int row = first + k / WIDTH;
        const double coefficient = previous[first * WIDTH + k];
        coefficients[k / WIDTH][k % WIDTH] = T(coefficient);
        if (row > 0) norm_squared += coefficient * coefficient;
        if (stage == 1 && blockIdx.x == 0)
          projection[k % WIDTH * projection_pitch + row] = coefficient;
      }
      __syncthreads();
      T sums[8] = {};
#pragma unroll 16
      for (int r = 0; r < chunk_rows; r++) {
        const T q = basis[(first + r) * n + column];
#pragma unroll
        for (int v = 0; v < 8; v++) sums[v] = fma(q, coefficients[r][first_vector + v], sums[v]);
      }
#pragma unroll
      for (int v = 0; v < 8; v++) w[v] -= sums[v];
    }

    if (stage == 1) {
      norm_squared = sum_lanes(norm_squared);
      if (lane == 0) warp_norms[warp] = norm_squared;
      __syncthreads();
      norm_squared = 0;
      for (const double part : warp_norms) norm_squared += part;
      const T level = T(relative_noise * sqrt(norm_squared) + min_noise);
#pragma unroll
      for (int v = 0; v < 8; v++) w[v] += level * noise[(first_vector + v) * noise_pitch + column];
    } else {
      const double* const gram = previous + row_count * WIDTH;
      if (stage == 2 && blockIdx.x == 0)
        projection[thread / WIDTH * projection_pitch + row_count + thread % WIDTH] = gram[thread];
#pragma unroll
      for (int v = 0; v < 8; v++) vectors[first_vector + v][offset] = w[v];
      invert_cholesky_factor(gram, shrinkage, inverse);
      __syncthreads();
      double sums[8] = {};
      for (int k = 0; k < first_vector + 8; k++) {
        const double entry = vectors[k][offset];
#pragma unroll
        for (int v = 0; v < 8; v++) sums[v] = fma(inverse[first_vector + v][k], entry, sums[v]);
      }
#pragma unroll
      for (int v = 0; v < 8; v++) w[v] = T(sums[v]);
      __syncthreads();
    }
  }

#pragma unroll
  for (int v = 0; v < 8; v++) {
    vectors[first_vector + v][offset] = is_inside ? w[v] : T(0);
    if (is_inside) new_rows[(first_vector + v) * n + column] = w[v];
  }
  if (stage == LAST_STAGE) return;
  __syncthreads();

  T held[WIDTH][4], row[4], next_row[4];
#pragma unroll
  for (int c = 0; c < 4; c++) {
    next_row[c] = basis[min(warp, row_count - 1) * n + min(left + 32 * c + lane, n - 1)];
#pragma unroll
    for (int v = 0; v < WIDTH; v++) held[v][c] = vectors[v][32 * c + lane];
  }
#pragma unroll 1
  for (int r = warp; r < row_count; r += THREADS / 32) {
#pragma unroll
    for (int c = 0; c < 4; c++) {
      row[c] = next_row[c];
      next_row[c] =
          basis[min(r + THREADS / 32, row_count - 1) * n + min(left + 32 * c + lane, n - 1)];
    }
    add_inner_products(row, held, next + r * WIDTH);
  }
  if (stage == 0) return;
  // The Gram matrix needs float64: its condition number is the square of the block's.
  double gram_entries[2] = {};
#pragma unroll 8
  for (int c = 0; c < COLUMNS; c++) {
    const int skewed = (c + thread % WIDTH) % COLUMNS;  // spreads a warp over the banks
    gram_entries[c % 2] +=
        double(vectors[thread / WIDTH][skewed]) * vectors[thread % WIDTH][skewed];
  }
  atomicAdd(next + row_count * WIDTH + thread, gram_entries[0] + gram_entries[1]);
}
