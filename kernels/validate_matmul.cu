// The product of square_matmul.cu over whole rows, and the validation statistics, in one read.
//
// No block holds an entry and its mirror image, so symmetry is tested as in Freivalds' algorithm:
// for random vectors a and b, the fingerprint a'Xb - b'Xa of the entries' bits X is 0 modulo 2^64.
//
// Layout  d: (n, n), `pitch` items from row to row. packed, sums: as in square_matmul.cu.
//         keys: (n + 256, 2) random words, a and b.
//         statistics, zero at first: n row sums of S, the sum of S squared, the largest value,
//         minus the smallest, and the fingerprint's bits. NaN and infinity show in the row sums.
// Bytes   n * n * sizeof(Stored) read. Bound by memory.
// Launch  ceil(n / 128) * ceil(n / strip) blocks of 256 threads. A warp takes 16 rows.
#include "square_matmul.cu"

__device__ inline unsigned fold_bits(float x) { return __float_as_uint(x); }
__device__ inline unsigned fold_bits(double x) {
  const Bits bits = __double_as_longlong(x);
  return unsigned(bits >> 32) * 0x9E3779B9u + unsigned(bits);
}

template <typename T, bool SQUARED, bool ALIGNED, typename Stored = T>
__global__ void __launch_bounds__(256, 2)
    validate_matmul(const Stored* __restrict__ d, Index pitch, Index rows, int n, int strip,
                    T scale, T shift, const typename Tile<T>::Vector* __restrict__ packed,
                    T fixed, typename Tile<T>::Sum* sums, const uint2* __restrict__ keys,
                    double* statistics) {
  typedef typename Tile<T>::Vector Vector;
  constexpr int H = 16 / sizeof(T);  // tiles loaded at once
  const int lane = threadIdx.x % 32, strips = (n + strip - 1) / strip;
  const int row_tile = blockIdx.x / strips * 8 + threadIdx.x / 32;
  const int begin = blockIdx.x % strips * strip, end = min(n - begin, strip) + begin;
  auto get_row = [&](int r) { return 16 * row_tile + Tile<T>::get_row(lane / 4, r); };

  T products[8] = {}, largest = 0, smallest = 0;
  double row_sums[2] = {}, row_norms[2] = {};
  Bits a_sums[2] = {}, b_sums[2] = {};
  scale *= SQUARED ? Tile<T>::RANGE : Tile<T>::ROOT_OF_RANGE;
  shift *= Tile<T>::RANGE;

  for (int left = begin; left < end; left += 16 * H) {
    const uint2* const lane_keys = keys + left + Tile<T>::get_column(lane % 4, 0);
    T values[H][2][4];
#pragma unroll
    for (int r = 0; r < 2; r++)
#pragma unroll
      for (int h = 0; h < H; h++)
        load_row<T, ALIGNED>(values[h][r], d + min(get_row(r), n - 1) * pitch, left + 16 * h, n,
                             left + 16 * H <= n);
#pragma unroll
    for (int h = 0; h < H; h++) {
#pragma unroll
      for (int c = 0; c < 4; c++) {
        const int j = left + 16 * h + Tile<T>::get_column(lane % 4, c);
        const uint2 key = lane_keys[16 * h + Tile<T>::get_column(0, c)];
#pragma unroll
        for (int r = 0; r < 2; r++) {
          T& x = values[h][r][c];
          x = j < n ? x : T(0);
          largest = max(largest, x), smallest = min(smallest, x);
          a_sums[r] += Bits(fold_bits(x)) * key.x, b_sums[r] += Bits(fold_bits(x)) * key.y;
          x *= scale;
          const double s = SQUARED ? double(x) : double(x) * x;
          row_sums[r] += s, row_norms[r] = fma(s, s, row_norms[r]);
          x = SQUARED ? x - shift : fma(x, x, -shift);
        }
      }
      const Vector* const vectors = packed + 64 * Index(left / 16 + h) + lane;
      Tile<T> tile;
      tile.set_row(0, values[h][0]), tile.set_row(1, values[h][1]);
      tile.add_product(products, vectors[0]), tile.add_product(products + 4, vectors[32]);
    }
  }

#pragma unroll
  for (int q = 0; q < 8; q++)
    atomicAdd(sums + 256LL * row_tile + 32 * q + lane, Tile<T>::to_sum(products[q], fixed));
  double norm = 0;
  Bits fingerprint = 0;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int i = get_row(r);
    const double row_sum = sum_lanes<1, 2>(row_sums[r]);
    if (i >= n) continue;
    if (lane % 4 == 0) atomicAdd(statistics + i, row_sum / Tile<T>::RANGE);
    norm += row_norms[r], fingerprint += keys[i].x * b_sums[r] - keys[i].y * a_sums[r];
  }
  norm = sum_lanes(norm), fingerprint = sum_lanes(fingerprint);
  update_maximum(statistics + n + 1, largest), update_maximum(statistics + n + 2, -smallest);
  if (lane) return;
  atomicAdd(statistics + n, norm / (Tile<T>::RANGE * Tile<T>::RANGE));
  atomicAdd((Bits*)statistics + n + 3, fingerprint);
}
