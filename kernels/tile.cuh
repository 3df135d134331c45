// A tile of 16 x 16 squared distances times 16 vectors, on the tensor cores.
//
// Lane 4g + t of a warp holds
//   of the tile:     rows get_row(g, 0..1), at columns get_column(t, 0..3);
//   of the vectors:  vectors g and 8 + g, at objects get_column(t, 0..3);
//   of the product:  8 sums; sum q is of get_row(g, q / 2 % 2) and vector 8 (q / 4) + 2t + q % 2.
// Defining PORTABLE selects the instructions of sm_75 on any GPU, which is how they are tested.
#include <cuda_fp16.h>

template <typename T>
struct Tile;

// float32. A number is split into a high and a low float16, which hold 22 bits between them, and
// three float16 products stand for one. The order of rows and columns lets a lane load 16 bytes.
template <>
struct Tile<float> {
  // Scales numbers up to 1 to the top of float16's range.
  static constexpr float RANGE = 16384, ROOT_OF_RANGE = 128;
  typedef Bits Sum;      // fixed point, so that the order of atomic additions cannot matter
  typedef uint4 Vector;  // x, y: high halves; z, w: low halves

  unsigned high[4], low[4];

  __device__ static int get_row(int g, int r) { return 4 * (g >> 1) + (g & 1) + 2 * r; }
  __device__ static int get_column(int t, int h) { return 4 * t + h; }
  __device__ static Sum to_sum(float x, float fixed) { return __float2ll_rn(x * fixed); }
  __device__ static double from_sum(Sum sum) { return double((long long)sum); }

  __device__ static void split(float x, float y, unsigned& high, unsigned& low) {
    const __half2 upper = __floats2half2_rn(x, y);
    const float2 back = __half22float2(upper);
    const __half2 lower = __floats2half2_rn(x - back.x, y - back.y);
    high = *(const unsigned*)&upper, low = *(const unsigned*)&lower;
  }

  __device__ static Vector pack(const float (&x)[4]) {
    Vector v;
    split(x[0], x[1], v.x, v.z), split(x[2], x[3], v.y, v.w);
    return v;
  }

  __device__ void set_row(int r, const float (&s)[4]) {
    split(s[0], s[1], high[r], low[r]), split(s[2], s[3], high[r + 2], low[r + 2]);
  }

  __device__ static unsigned transpose_8x8(unsigned x) {
    unsigned y;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y) : "r"(x));
    return y;
  }

  __device__ Tile transposed() const {
    return {{transpose_8x8(high[0]), transpose_8x8(high[2]), transpose_8x8(high[1]),
             transpose_8x8(high[3])},
            {transpose_8x8(low[0]), transpose_8x8(low[2]), transpose_8x8(low[1]),
             transpose_8x8(low[3])}};
  }

  __device__ static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800 && !defined(PORTABLE)
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int k = 0; k < 2; k++)
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
#endif
  }

  // Tensor cores truncate their sums, so each tile starts from zero and is added outside them.
  __device__ void add_product(float* sums, const Vector& v) const {
    float c[4] = {};
    mma(c, low, v.x, v.y), mma(c, high, v.z, v.w), mma(c, high, v.x, v.y);
#pragma unroll
    for (int q = 0; q < 4; q++) sums[q] += c[q];
  }
};

// float64. The four lanes of a row load 32 consecutive bytes, wherever the row starts.
template <>
struct Tile<double> {
  static constexpr double RANGE = 1, ROOT_OF_RANGE = 1;
  typedef double Sum;
  struct __align__(16) Vector {
    double x[4];
  };

  double x[2][4];

  __device__ static int get_row(int g, int r) { return g + 8 * r; }
  __device__ static int get_column(int t, int h) { return t + 4 * h; }
  __device__ static Sum to_sum(double x, double) { return x; }
  __device__ static double from_sum(Sum sum) { return sum; }
  __device__ static Vector pack(const double (&x)[4]) { return {{x[0], x[1], x[2], x[3]}}; }

  __device__ void set_row(int r, const double (&s)[4]) {
#pragma unroll
    for (int h = 0; h < 4; h++) x[r][h] = s[h];
  }

  // Each 8 x 8 quarter takes two shuffles. Lanes with g >= 4 exchange in the opposite order, so
  // that every lane is asked for one of its two numbers at a time.
  __device__ Tile transposed() const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const bool swap = g >= 4;
    const int source = 4 * (t + 4 * swap) + g % 4;
    Tile out;
#pragma unroll
    for (int r = 0; r < 2; r++)
#pragma unroll
      for (int c = 0; c < 2; c++) {
        const double first_half = x[r][2 * c], second_half = x[r][2 * c + 1];
        const double first = __shfl_sync(WHOLE_WARP, swap ? second_half : first_half, source);
        const double second = __shfl_sync(WHOLE_WARP, swap ? first_half : second_half, source ^ 16);
        out.x[c][2 * r] = swap ? second : first, out.x[c][2 * r + 1] = swap ? first : second;
      }
    return out;
  }

  __device__ static void mma(double& c0, double& c1, double a, double b) {
#if __CUDA_ARCH__ >= 800 && !defined(PORTABLE)
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                 : "+d"(c0), "+d"(c1)
                 : "d"(a), "d"(b));
#else
    const int lane = threadIdx.x % 32, t = lane % 4;
#pragma unroll
    for (int k = 0; k < 4; k++) {
      const double entry = __shfl_sync(WHOLE_WARP, a, lane - t + k);
      c0 = fma(entry, __shfl_sync(WHOLE_WARP, b, 8 * t + k), c0);
      c1 = fma(entry, __shfl_sync(WHOLE_WARP, b, 8 * t + 4 + k), c1);
    }
#endif
  }

  __device__ void add_product(double* sums, const Vector& v) const {
#pragma unroll
    for (int h = 0; h < 4; h++)
#pragma unroll
      for (int r = 0; r < 2; r++) mma(sums[2 * r], sums[2 * r + 1], x[r][h], v.x[h]);
  }
};
