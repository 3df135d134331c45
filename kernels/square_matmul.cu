// out = block (S - shift)' for up to 16 vectors, squaring the stored values on the way.
// The arithmetic is in T, which may be double for values stored as float.
// Three launches: pack the vectors, multiply, and unpack the sums.
//
// Layout  d: (rows, n), `pitch` items from row to row, with |S - shift| <= 1. block: (count, n).
//         out: (count, rows). packed: (tiles, 2, 32) Vectors and sums: (tiles, 8, 32), as lanes
//         hold them (tile.cuh), zero-padded to whole blocks of 256 objects.
// Bytes   rows * n * sizeof(Stored) read; half of that with SYMMETRIC. Bound by memory.
#include "common.cuh"
#include "tile.cuh"

// A power of two above a vector's largest entry: dividing by it is exact.
__device__ inline double get_magnitude(double largest) {
  return largest > 0 ? ldexp(1.0, max(ilogb(largest), -1000) + 1) : 1.0;
}

// Also clears `sum_count` sums.
//
// Launch  grid (16, slices), 1024 threads. A block scans one vector, and packs a slice of it.
template <typename T>
__global__ void __launch_bounds__(1024)
    pack(const T* __restrict__ block, int count, Index n, Index tiles,
         typename Tile<T>::Vector* __restrict__ packed, double* __restrict__ magnitudes,
         typename Tile<T>::Sum* __restrict__ sums, Index sum_count) {
  __shared__ T warp_maxima[32];
  const int vector = blockIdx.x, t = threadIdx.x % 4;
  const Index length = vector < count ? n : 0;
  const T* entries = block + vector * length;
  const Index thread = (16 * blockIdx.y + vector) * 1024 + threadIdx.x;
  for (Index k = thread; k < sum_count; k += 16 * 1024 * gridDim.y) sums[k] = 0;
  T largest = 0;
#pragma unroll 8
  for (Index j = threadIdx.x; j < length; j += 1024) largest = max(largest, abs(entries[j]));
  for (int step = 16; step; step /= 2)
    largest = max(largest, __shfl_xor_sync(WHOLE_WARP, largest, step));
  if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = largest;
  __syncthreads();
  for (int warp = 0; warp < 32; warp++) largest = max(largest, warp_maxima[warp]);
  const double size = get_magnitude(largest), factor = Tile<T>::RANGE / size;
  if (threadIdx.x == 0 && blockIdx.y == 0) magnitudes[vector] = size;

  for (Index tile = 256 * blockIdx.y + threadIdx.x / 4; tile < tiles; tile += 256 * gridDim.y) {
    T x[4];
#pragma unroll
    for (int h = 0; h < 4; h++) {
      const Index j = 16 * tile + Tile<T>::get_column(t, h);
      x[h] = j < length ? T(entries[j] * factor) : T(0);
    }
    packed[64 * tile + 4 * vector + t] = Tile<T>::pack(x);
  }
}

// Launch  grid ceil(rows / 16), 256 threads.
template <typename T>
__global__ void unpack(const typename Tile<T>::Sum* sums, const double* __restrict__ magnitudes,
                       int count, Index rows, double fixed, T* __restrict__ out) {
  const int q = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int vector = 8 * (q / 4) + 2 * t + q % 2;
  const Index index = 256LL * blockIdx.x + threadIdx.x;
  const Index row = 16LL * blockIdx.x + Tile<T>::get_row(g, q / 2 % 2);
  const double sum = Tile<T>::from_sum(sums[index]) / (fixed * Tile<T>::RANGE * Tile<T>::RANGE);
  if (vector < count && row < rows) out[vector * rows + row] = T(sum * magnitudes[vector]);
}

// The four values of one row that a lane holds. Past the row's end any of its values will do,
// since the vectors are zero there.
template <typename T, bool ALIGNED, typename Stored>
__device__ inline void load_row(T (&x)[4], const Stored* row, int left, int n, bool is_inside) {
  const int t = threadIdx.x % 4;
  if constexpr (ALIGNED) {
    const float4 four = __ldcs((const float4*)(row + min(left + 4 * t, n - 4)));
    x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
  } else if (is_inside) {
#pragma unroll
    for (int h = 0; h < 4; h++) x[h] = __ldg(row + left + Tile<T>::get_column(t, h));
  } else {
#pragma unroll
    for (int h = 0; h < 4; h++) x[h] = __ldg(row + min(left + Tile<T>::get_column(t, h), n - 1));
  }
}

// With SYMMETRIC only the upper triangle is read: a tile serves its rows and, transposed in
// registers, its columns. ALIGNED (float32 only) says that rows are whole multiples of 16 bytes.
//
// Launch  ceil(rows / (128 M)) * strips blocks of 256 threads, strips = ceil(n / strip). A block
//         takes 128 M rows and `strip` columns, a multiple of 256. A warp takes M tiles of rows,
//         and loads H tiles of columns at once: as many as fit in 128 registers.
template <typename T, bool SQUARED, bool SYMMETRIC, bool ALIGNED, typename Stored = T>
__global__ void __launch_bounds__(256, 2)
    square_matmul(const Stored* __restrict__ d, Index pitch, Index rows, int n, int strip, T scale,
                  T shift, const typename Tile<T>::Vector* __restrict__ packed, T fixed,
                  typename Tile<T>::Sum* sums) {
  typedef typename Tile<T>::Vector Vector;
  constexpr int M = sizeof(T) == 4 ? 2 : 1, H = 2 * M, WARPS = 8, HEIGHT = 16 * M * WARPS;
  // The column sums of M tiles from each warp, double-buffered so that one barrier is enough.
  __shared__ T warp_sums[SYMMETRIC ? 2 : 1][WARPS][SYMMETRIC ? 256 * M : 1];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, strips = (n + strip - 1) / strip;
  const Index top = Index(blockIdx.x / strips) * HEIGHT, first_tile = top / 16 + warp * M;
  const int start = blockIdx.x % strips * strip, end = min(n - start, strip) + start;
  const int begin = SYMMETRIC ? max(start, int(top)) : start;
  if (begin >= end) return;
  const int off_diagonal = int(top) + HEIGHT;  // a block on the diagonal is read whole

  const Stored* row[M][2];
  Vector row_vectors[M][2];
  T row_sums[M][8] = {};
#pragma unroll
  for (int m = 0; m < M; m++)
#pragma unroll
    for (int r = 0; r < 2; r++) {
      row[m][r] = d + min(16 * (first_tile + m) + Tile<T>::get_row(lane / 4, r), rows - 1) * pitch;
      if (SYMMETRIC) row_vectors[m][r] = packed[64 * (first_tile + m) + 32 * r + lane];
    }
  scale *= SQUARED ? Tile<T>::RANGE : Tile<T>::ROOT_OF_RANGE;
  shift *= Tile<T>::RANGE;

  for (int left = begin; left < end; left += 16 * H) {
    T values[H][M][2][4];
#pragma unroll
    for (int m = 0; m < M; m++)
#pragma unroll
      for (int r = 0; r < 2; r++)
#pragma unroll
        for (int h = 0; h < H; h++)
          load_row<T, ALIGNED>(values[h][m][r], row[m][r], left + 16 * h, n, left + 16 * H <= n);

#pragma unroll
    for (int h = 0; h < H; h++) {
      const Index column = unsigned(left) / 16 + h;
      const Vector column_vectors[2] = {packed[64 * column + lane],
                                        packed[64 * column + 32 + lane]};
      T column_sums[8] = {};
#pragma unroll
      for (int m = 0; m < M; m++) {
        Tile<T> tile;
#pragma unroll
        for (int r = 0; r < 2; r++) {
          T s[4];
#pragma unroll
          for (int c = 0; c < 4; c++) {
            const T x = values[h][m][r][c] * scale;
            s[c] = SQUARED ? x - shift : fma(x, x, -shift);
          }
          tile.set_row(r, s);
        }
        tile.add_product(row_sums[m], column_vectors[0]);
        tile.add_product(row_sums[m] + 4, column_vectors[1]);
        if constexpr (SYMMETRIC) {
          const Tile<T> transpose = tile.transposed();
          transpose.add_product(column_sums, row_vectors[m][0]);
          transpose.add_product(column_sums + 4, row_vectors[m][1]);
        }
      }
      if constexpr (SYMMETRIC) {
        if (left < off_diagonal) continue;
        T(&buffer)[WARPS][256 * M] = warp_sums[h / M];
#pragma unroll
        for (int q = 0; q < 8; q++) buffer[warp][256 * (h % M) + 32 * q + lane] = column_sums[q];
        if (h % M < M - 1) continue;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < M; i++) {
          T total = 0;
#pragma unroll
          for (int w = 0; w < WARPS; w++) total += buffer[w][256 * i + threadIdx.x];
          atomicAdd(sums + 256 * (column + 1 - M + i) + threadIdx.x, Tile<T>::to_sum(total, fixed));
        }
      }
    }
  }
#pragma unroll
  for (int m = 0; m < M; m++)
#pragma unroll
    for (int q = 0; q < 8; q++)
      atomicAdd(sums + 256 * (first_tile + m) + 32 * q + lane,
                Tile<T>::to_sum(row_sums[m][q], fixed));
}
