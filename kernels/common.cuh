// Definitions shared by all kernels. Offsets are 64-bit: n * n overflows an int from n = 46,341.
typedef long long Index;
typedef unsigned long long Bits;

constexpr unsigned WHOLE_WARP = 0xffffffffu;

// A stored value as a squared distance, in float64. See DistanceScaling in backends/scaling.py.
__device__ inline double square(double value, bool squared, double scale) {
  const double x = value * scale;
  return squared ? x : x * x;
}

// SplitMix64's output function (Steele, Lea and Flood 2014): 32 random bits for each counter.
__device__ inline unsigned hash_counter(Bits key, Bits counter) {
  Bits z = key + counter * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z >> 32;
}

// Non-negative doubles are ordered like their bits. Most calls skip the atomic operation.
__device__ inline void update_maximum(double* maximum, double value) {
  if (value > *maximum) atomicMax((Bits*)maximum, (Bits)__double_as_longlong(value));
}

// The sum over the lanes that differ only in the bits FIRST to LAST of their index.
template <int FIRST = 1, int LAST = 16, typename T>
__device__ inline T sum_lanes(T x) {
#pragma unroll
  for (int step = FIRST; step <= LAST; step *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}
