// out[:, c] = permutation number first + c of the labels, within strata. The draws are those of
// gpu_pe/backends/cpu/permutations.py, so that a seed means the same on both backends.
//
// Layout  labels, order, starts: (n,). out: (n, count).
// Bytes   n * count * 4 written. Bound by the chain of n swaps, in shared memory with STAGED.
// Launch  count blocks of one warp; with STAGED, 2 n bytes of dynamic shared memory.
#include "common.cuh"

template <bool STAGED>
__global__ void __launch_bounds__(32)
    shuffle_labels(const int* __restrict__ labels, const int* __restrict__ order,
                   const int* __restrict__ starts, Index n, Bits key, Index first, int* out) {
  extern __shared__ unsigned short staged[];
  __shared__ int targets[32], sources[32], label[32];
  const Index lane = threadIdx.x, count = gridDim.x;
  out += blockIdx.x;
  for (Index base = 0; base < n; base += 32) {
    if (const Index i = base + lane; i < n) {  // the warp draws, and then one lane swaps
      targets[lane] = order[i], label[lane] = labels[order[i]];
      const Bits random_bits = hash_counter(key, (first + blockIdx.x) * n + i);
      sources[lane] = order[starts[i] + (random_bits * (i + 1 - starts[i]) >> 32)];
    }
    __syncwarp();
    if (lane == 0) {
#pragma unroll 8
      for (int k = 0; k < min(n - base, 32LL); k++) {
        const int a = targets[k], b = sources[k], new_label = label[k];
        if (STAGED) staged[a] = staged[b], staged[b] = new_label;
        else out[a * count] = out[b * count], out[b * count] = new_label;
      }
    }
    __syncwarp();
  }
  if (STAGED)
    for (Index i = lane; i < n; i += 32) out[i * count] = staged[i];
}
