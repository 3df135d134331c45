// out[m, i, j] = (a[i] + a[j] - S[i, j]) / 2, where a = the row means of S less half their mean,
// for each matrix m of a stack; and the statistics that validate it.
//
// Layout  d, out: (count, n, n) row-major. terms: (count, n) scratch. statistics: (7, count), in
//         the order of StackStatistics in gpu_pe/backends/base.py.
// Bytes   n * n * (sizeof(T) + 8) for a matrix; its further reads hit the cache. Bound by memory.
// Launch  256 threads a block, in teams of `width`, a power of two. A team takes one matrix, and a
//         thread its columns lane, lane + width, ...
#include "common.cuh"

constexpr int THREADS = 256;

// Combines x over a team, and gives every member the result. The whole block must call it.
template <typename Combine> __device__ double reduce_team(double x, int width, Combine combine) {
  for (int step = min(width, 32) / 2; step; step /= 2) {
    x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  }
  if (width <= 32) return x;
  __shared__ double warps[THREADS / 32];
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  const int first = threadIdx.x / width * (width / 32);
  x = warps[first];
  for (int warp = 1; warp < width / 32; ++warp) x = combine(x, warps[first + warp]);
  return x;
}

__device__ double reduce_sum(double x, int width) {
  return reduce_team(x, width, [](double a, double b) { return a + b; });
}

__device__ double reduce_max(double x, int width) {
  return reduce_team(x, width, [](double a, double b) { return fmax(a, b); });
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 3)
    center_batch(const T* __restrict__ stack, Index count, Index n, int width, bool squared,
                 double* terms, double* __restrict__ out, double* __restrict__ statistics) {
  const Index id = (Index(blockIdx.x) * THREADS + threadIdx.x) / width;
  const Index lane = threadIdx.x % width, columns = id < count ? n : 0;
  const T* d = stack + id * n * n;

  T largest = 0, smallest = 0, largest_diagonal = 0, smallest_diagonal = 0, asymmetry = 0;
  double total = 0;
  for (Index j = lane; j < columns; j += width) {
    double row = 0;
#pragma unroll 4
    for (Index i = 0; i < n; ++i) {
      const T x = d[j * n + i];
      largest = fmax(largest, x);
      smallest = fmin(smallest, x);
      asymmetry = fmax(asymmetry, x - d[i * n + j]);
      row += square(x, squared, 1);
    }
    largest_diagonal = fmax(largest_diagonal, d[j * n + j]);
    smallest_diagonal = fmin(smallest_diagonal, d[j * n + j]);
    terms[id * n + j] = row / n;
    total += row;
  }
  const double mean = reduce_sum(total, width) / (n * n);
  __syncthreads();  // for the terms of the team's other threads

  const double unit = mean > 0 ? mean : 1, inverse = 1 / unit;  // keeps fourth powers in range
  double squares = 0;
  for (Index j = lane; j < columns; j += width) {
    const double term = terms[id * n + j] - mean / 2;
#pragma unroll 4
    for (Index i = 0; i < n; ++i) {
      const double s = square(d[i * n + j], squared, 1);
      squares += (s * inverse) * (s * inverse);
      out[(id * n + i) * n + j] = ((terms[id * n + i] - mean / 2 + term) - s) / 2;
    }
  }
  const double results[] = {
      reduce_max(largest, width),          -reduce_max(-smallest, width),
      reduce_max(largest_diagonal, width), -reduce_max(-smallest_diagonal, width),
      reduce_max(asymmetry, width),        mean,
      unit * sqrt(reduce_sum(squares, width))};
  if (id < count && lane == 0) {
#pragma unroll
    for (int k = 0; k < 7; ++k) statistics[k * count + id] = results[k];
  }
}
