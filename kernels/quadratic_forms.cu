// sums[g, c] = the sum of Q[i, j] over the pairs i < j that have label g in column c, where Q is S
// rounded stochastically to integers from 0 to 2,048. It is exact: float16 holds those integers,
// and float32 their sums over a strip. The last group follows from the row sums and the others.
//
// Layout  quantized: (bands of 64 rows, tile_count, 4, 32) uint4, the mma fragments of 16 x 16
//         tiles. indicators: (vector sets, ceil(n / 16), 32) words; a vector set is one group under
//         64 permutations. labels: (n, count). sums: (groups, count), zero at first.
// Bytes   rows * (n - top) * (sizeof(T) + 2), and 2 more for each entry and 256 vectors, from L2.
//         Bound by the tensor cores.
#include "common.cuh"
#include "tile.cuh"

typedef Tile<float> Fragment;
constexpr int ROW_TILES = 4, VECTOR_TILES = 8, PREFETCH = 4, STRIP_TILES = 256;

// Launch  grid (ceil(tile_count / 16), bands), 128 threads. A warp takes 16 rows and 256 columns.
//         `d` starts at row `top`; the tiles start at column 16 * first_tile.
template <typename T>
__global__ void __launch_bounds__(128)
    quantize_triangle(const T* __restrict__ d, Index pitch, int rows, int n, int top, bool squared,
                      double scale, double levels, int first_tile, int tile_count,
                      uint4* __restrict__ quantized, Bits* row_sums) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, band = blockIdx.y;
  int sums[2] = {};
#pragma unroll 2
  for (int tile = 16 * blockIdx.x; tile < min(16 * int(blockIdx.x) + 16, tile_count); tile++) {
    Fragment fragment;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int row = 64 * band + 16 * warp + Fragment::get_row(lane / 4, r), i = top + row;
      float entries[4];
#pragma unroll
      for (int h = 0; h < 4; h++) {
        const int j = 16 * (first_tile + tile) + Fragment::get_column(lane % 4, h);
        int level = 0;
        if (row < rows && i < j && j < n) {
          const double dither = hash_counter(0, Index(i) * n + j) * 0x1p-32;
          level = int(floor(fma(square(d[row * pitch + j], squared, scale), levels, dither)));
        }
        entries[h] = level, sums[r] += level;
      }
      fragment.set_row(r, entries);
    }
    quantized[((Index(band) * tile_count + tile) * ROW_TILES + warp) * 32 + lane] =
        make_uint4(fragment.high[0], fragment.high[1], fragment.high[2], fragment.high[3]);
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const Index sum = sum_lanes<1, 2>(sums[r]);
    const int row = 64 * band + 16 * warp + Fragment::get_row(lane / 4, r);
    if (lane % 4 == 0 && sum) atomicAdd(row_sums + row, Bits(sum));
  }
}

// Bit 16 (h % 2) + 2 v + h / 2 of a lane's word is its entry h of vector tile v.
//
// Launch  grid (tiles / 4, ceil(count / 64)), 128 threads: a warp for each tile.
__global__ void __launch_bounds__(128)
    pack_indicators(const int* __restrict__ labels, int n, int count, int last_group,
                    unsigned* __restrict__ indicators) {
  const int lane = threadIdx.x % 32, tile = 4 * blockIdx.x + threadIdx.x / 32;
  int own_labels[VECTOR_TILES][4];
#pragma unroll
  for (int v = 0; v < VECTOR_TILES; v++)
#pragma unroll
    for (int h = 0; h < 4; h++) {
      const int j = 16 * tile + Fragment::get_column(lane % 4, h);
      const int c = 64 * blockIdx.y + 8 * v + lane / 4;
      own_labels[v][h] = j < n && c < count ? labels[Index(j) * count + c] : -1;
    }
  for (int group = 0; group < last_group; group++) {
    unsigned word = 0;
#pragma unroll
    for (int v = 0; v < VECTOR_TILES; v++)
#pragma unroll
      for (int h = 0; h < 4; h++)
        word |= unsigned(own_labels[v][h] == group) << (16 * (h % 2) + 2 * v + h / 2);
    indicators[((Index(blockIdx.y) * last_group + group) * 4 * gridDim.x + tile) * 32 + lane] =
        word;
  }
}

// Bits `bit` and 16 + `bit` as two float16 numbers, each 0 or 2.
__device__ inline unsigned expand_bits(unsigned word, int bit) {
  return (bit == 15 ? word >> 1 : word << (14 - bit)) & 0x40004000u;
}

// Launch  grid (ceil(vector sets / 4), bands, ceil(tile_count / 256)), 128 threads. A warp takes 64
//         rows, one vector set and 4,096 columns. first_tile and tile_count are multiples of 4.
__global__ void __launch_bounds__(128, 2)
    sum_quantized_groups(const uint4* __restrict__ quantized, const Bits* __restrict__ row_sums,
                         const unsigned* __restrict__ indicators, const int* __restrict__ labels,
                         int rows, int count, int top, int last_group, int first_tile,
                         int tile_count, Bits* sums) {
  const int lane = threadIdx.x % 32, band = blockIdx.y, set = 4 * blockIdx.x + threadIdx.x / 32;
  const int group = set % last_group, first_column = set / last_group * 64;
  const int diagonal_tile = (top + 64 * band) / 64 * 4 - first_tile;
  const int begin = diagonal_tile + STRIP_TILES * blockIdx.z;
  const int end = min(begin + STRIP_TILES, tile_count);
  if (begin >= end || first_column >= count) return;
  quantized += (Index(band) * tile_count + begin) * ROW_TILES * 32 + lane;
  indicators += (Index(set) * (first_tile + tile_count) + first_tile + begin) * 32 + lane;

  float products[ROW_TILES][VECTOR_TILES][4] = {};
  uint4 tiles[PREFETCH][ROW_TILES];
  unsigned words[PREFETCH];
#pragma unroll
  for (int p = 0; p < PREFETCH; p++) {
    words[p] = indicators[32 * p];
#pragma unroll
    for (int m = 0; m < ROW_TILES; m++) tiles[p][m] = quantized[32 * (ROW_TILES * p + m)];
  }
  for (int tile = begin; tile < end; tile += PREFETCH) {
    // The last iteration loads its own tiles again, which keeps the loop free of branches.
    if (tile + PREFETCH < end) quantized += 32 * ROW_TILES * PREFETCH, indicators += 32 * PREFETCH;
#pragma unroll
    for (int p = 0; p < PREFETCH; p++) {
#pragma unroll
      for (int v = 0; v < VECTOR_TILES; v++) {
        const unsigned b0 = expand_bits(words[p], 2 * v), b1 = expand_bits(words[p], 2 * v + 1);
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++) {
          const unsigned a[4] = {tiles[p][m].x, tiles[p][m].y, tiles[p][m].z, tiles[p][m].w};
          Fragment::mma(products[m][v], a, b0, b1);
        }
      }
      words[p] = indicators[32 * p];
#pragma unroll
      for (int m = 0; m < ROW_TILES; m++) tiles[p][m] = quantized[32 * (ROW_TILES * p + m)];
    }
  }

  const bool adds_row_sums = group == 0 && blockIdx.z == 0;
#pragma unroll
  for (int v = 0; v < VECTOR_TILES; v++)
#pragma unroll
    for (int q = 0; q < 2; q++) {
      const int c = first_column + 8 * v + 2 * (lane % 4) + q;
      int group_sum = 0;
      Index last_sum = 0;
#pragma unroll
      for (int m = 0; m < ROW_TILES; m++)
#pragma unroll
        for (int r = 0; r < 2; r++) {
          const int row = 64 * band + 16 * m + Fragment::get_row(lane / 4, r);
          const int label = labels[Index(top + min(row, rows - 1)) * count + min(c, count - 1)];
          const int product = int(products[m][v][2 * r + q] / 2);
          if (label == group) group_sum += product;
          if (label == last_group) last_sum += (adds_row_sums ? Index(row_sums[row]) : 0) - product;
        }
      group_sum = sum_lanes<4, 16>(group_sum), last_sum = sum_lanes<4, 16>(last_sum);
      if (lane < 4 && c < count) {
        atomicAdd(sums + group * count + c, Bits(Index(group_sum)));
        atomicAdd(sums + last_group * count + c, Bits(last_sum));
      }
    }
}
