// out[i, c] = the sum of S[i, j] over the objects j that have i's label in column c.
//
// A pair of objects costs one comparison and one addition, for any number of groups. Sums are
// float64 or, with FIXED_POINT, 64-bit integers, for GPUs that are slow at float64.
//
// Layout  d: (rows, n) from row `top` of the matrix on, `pitch` items from row to row, with S <= 1.
//         labels: (n, count). out: (rows, count). With `is_triangle`, only j > top + i counts.
// Bytes   rows * n * sizeof(T) read for each set of columns, mostly from L2. Bound by arithmetic.
// Launch  ceil(rows / (8 ROWS)) * ceil(count / (32 COLUMNS)) blocks of 256 threads, the longest
//         rows first. A warp takes ROWS rows, and a lane COLUMNS columns of labels.
#include "common.cuh"

// A conditional float64 addition compiles to four instructions, and this to two: the comparison
// gives the bits of 1.0f or 0.0f, which as the high word of a double mean 1/128 or 0.
template <bool FIXED_POINT>
struct Accumulator {
  typedef double Sum;
  __device__ static Sum encode(double s, double) { return 128 * s; }
  __device__ static double decode(Sum sum, double) { return sum; }
  __device__ static void add_if(bool equal, Sum s, Sum& sum) {
    sum = fma(s, __hiloint2double(__float_as_int(equal ? 1.0f : 0.0f), 0), sum);
  }
};

template <>
struct Accumulator<true> {
  typedef Index Sum;
  __device__ static Sum encode(double s, double scale) { return Sum(fma(s, scale, 0.5)); }
  __device__ static double decode(Sum sum, double scale) { return sum * (1 / scale); }
  __device__ static void add_if(bool equal, Sum s, Sum& sum) { sum += equal ? s : 0; }
};

template <typename T, bool FIXED_POINT, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(256, COLUMNS == 1 ? 4 : 2)
    within_sums(const T* __restrict__ d, Index pitch, int rows, int n, bool squared, double scale,
                const int* __restrict__ labels, int count, int top, bool is_triangle,
                double fixed_point_scale, double* __restrict__ out) {
  typedef Accumulator<FIXED_POINT> Adder;
  typedef typename Adder::Sum Sum;
  constexpr int BAND = 8 * ROWS, SET = 32 * COLUMNS, STRIP = COLUMNS == 1 ? 96 : 32;
  struct alignas(4 * COLUMNS) LabelPack {
    float values[COLUMNS];
  };
  __shared__ __align__(16) Sum tile[STRIP][BAND + 2];
  __shared__ __align__(16) float strip_labels[STRIP][SET];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, set_count = (count + SET - 1) / SET;
  const int band = blockIdx.x / set_count * BAND, first = band + ROWS * warp;
  const int set = blockIdx.x % set_count * SET;

  float row_labels[ROWS][COLUMNS];
  Sum sums[ROWS][COLUMNS] = {};
#pragma unroll
  for (int r = 0; r < ROWS; r++)
#pragma unroll
    for (int q = 0; q < COLUMNS; q++)
      row_labels[r][q] = labels[Index(min(top + first + r, n - 1)) * count +
                                min(set + COLUMNS * lane + q, count - 1)];

  for (int left = is_triangle ? top + band : 0; left < n; left += STRIP) {
    __syncthreads();
#pragma unroll
    for (int offset = 0; offset < STRIP; offset += 32)
#pragma unroll 4
      for (int r = 0; r < ROWS; r++) {
        const int i = first + r, j = left + offset + lane;
        const bool is_included = i < rows && j < n && !(is_triangle && j <= top + i);
        const double s = square(is_included ? d[i * pitch + j] : T(0), squared, scale);
        tile[offset + lane][ROWS * warp + r] = Adder::encode(s, fixed_point_scale);
      }
    const int c = threadIdx.x % SET;
#pragma unroll 4
    for (int j = threadIdx.x / SET; j < STRIP; j += 256 / SET)
      strip_labels[j][c] = labels[Index(min(left + j, n - 1)) * count + min(set + c, count - 1)];
    __syncthreads();

#pragma unroll(8 / COLUMNS)
    for (int j = 0; j < STRIP; j++) {
      const LabelPack pack = *(const LabelPack*)&strip_labels[j][COLUMNS * lane];
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        const Sum s = tile[j][ROWS * warp + r];
#pragma unroll
        for (int q = 0; q < COLUMNS; q++)
          Adder::add_if(row_labels[r][q] == pack.values[q], s, sums[r][q]);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++)
#pragma unroll
    for (int q = 0; q < COLUMNS; q++)
      if (const int c = set + COLUMNS * lane + q; first + r < rows && c < count)
        out[Index(first + r) * count + c] = Adder::decode(sums[r][q], fixed_point_scale);
}
