// Eigenvalues, ascending, and eigenvectors of many small symmetric matrices: Householder reduction,
// then QL with an explicit shift (EISPACK's tred2 and tql2).
//
// Layout  stack, vectors: (count, n, n) row-major, may be one buffer; only the lower triangle is
//         read. values: (count, n). *failure, zero at first, becomes count - i for the first matrix
//         i that is not finite, does not converge, or has an eigenvalue that overflows.
// Bytes   n * n * sizeof(T) read for a matrix, as many written. Bound by shared memory.
// Launch  blocks of one warp, each taking 32 / LANES matrices, for any n <= LANES * 16 / sizeof(T).
//         Shared memory: 512 bytes times (4 + n rounded up to a whole pack).
//
// A thread owns a pack, 16 bytes, of every row of its matrix. A warp's matrices lie side by side in
// one tile, so a thread always uses the same banks, whichever row its matrix has reached. The
// serial chain of QL, which every thread of a matrix repeats, is paid once for a whole pack.
#include "common.cuh"

template <typename T> struct Limits;
template <> struct Limits<float> {
  static constexpr float eps = 0x1p-23f, smallest = 0x1p-126f, largest = 0x1.fffffep127f;
};
template <> struct Limits<double> {
  static constexpr double eps = 0x1p-52, smallest = 0x1p-1022, largest = 0x1.fffffffffffffp1023;
};

// The power of two at or below a positive number.
__device__ inline float round_down_to_power_of_two(float x) {
  return __int_as_float(__float_as_int(x) & 0x7f800000);
}
__device__ inline double round_down_to_power_of_two(double x) {
  return __longlong_as_double(__double_as_longlong(x) & 0x7ff0000000000000LL);
}

template <typename T> struct alignas(16) Pack {
  static constexpr int SIZE = 16 / sizeof(T);
  T values[SIZE];
};

// A diagonal entry of a tridiagonal matrix, and the entry that couples it to the next.
template <typename T> struct alignas(2 * sizeof(T)) Band {
  T d, e;
};

// The LANES threads that share a matrix. Every method is called by the whole warp.
template <typename T, int LANES> struct Team {
  static constexpr int R = Pack<T>::SIZE, TEAMS = 32 / LANES;
  const int n, packs, lane;
  Pack<T>* const tile;  // pack p of row i is tile[32 * i + p]
  Pack<T>*const v, *const w;
  Band<T>* const band;   // entry i is band[TEAMS * i]
  Band<T>* const scratch;  // the same layout, in the memory of v and w

  __device__ Team(Pack<T>* shared, int n, int team)
      : n(n), packs((n + R - 1) / R), lane(threadIdx.x % LANES),
        tile(shared + 128 + team * LANES), v(shared + team * LANES), w(v + 32),
        band(reinterpret_cast<Band<T>*>(shared + 64) + team),
        scratch(reinterpret_cast<Band<T>*>(shared) + team) {}

  __device__ Pack<T>& get_pack(int row) const { return tile[32 * row + lane]; }

  template <typename U, typename Combine> __device__ static U reduce(U x, Combine combine) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2)
      x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, step));
    return x;
  }
  __device__ static T reduce_sum(T x) { return reduce(x, [](T a, T b) { return a + b; }); }
  __device__ static T reduce_max(T x) { return reduce(x, [](T a, T b) { return fmax(a, b); }); }
  __device__ static int reduce_min(int x) {
    return reduce(x, [](int a, int b) { return min(a, b); });
  }

  // Fills the tile, divided by the power of two that brings its largest entry near 1, and returns
  // that power. A matrix that is not finite becomes zeros, and 0 is returned.
  __device__ T load_matrix(const T* __restrict__ matrix) const {
    T largest = Limits<T>::smallest, failure = 0;
#pragma unroll 4
    for (int i = 0; i < packs * R; ++i) {
      Pack<T> x;
#pragma unroll
      for (int q = 0; q < R; ++q) {
        const int j = lane * R + q;
        x.values[q] = max(i, j) < n ? matrix[max(i, j) * n + min(i, j)] : T(0);
        largest = fmax(largest, fabs(x.values[q]));
        failure += x.values[q] * T(0);
      }
      get_pack(i) = x;
    }
    const bool finite = reduce_sum(failure) == 0;
    // Subnormal numbers are flushed to zero, so the inverse must not be one.
    const T scale = round_down_to_power_of_two(fmin(reduce_max(largest), 1 / Limits<T>::smallest)),
            inverse = 1 / scale;
    for (int i = 0; i < n; ++i) {
      Pack<T> x = get_pack(i);
#pragma unroll
      for (int q = 0; q < R; ++q) x.values[q] = finite ? x.values[q] * inverse : T(0);
      get_pack(i) = x;
    }
    return finite ? scale : T(0);
  }

  // How many packs of rows this thread has in the leading k x k block.
  __device__ int count_packs(int k) const { return lane * R < k ? (k + R - 1) / R : 0; }

  // This thread's pack of v' tile, for a v that is zero from entry k on.
  __device__ Pack<T> combine_rows(int k) const {
    Pack<T> y = {};
#pragma unroll 2
    for (int p = 0; p < count_packs(k); ++p) {
      const Pack<T> weights = v[p];
#pragma unroll
      for (int t = 0; t < R; ++t) {
        const Pack<T> row = get_pack(p * R + t);
#pragma unroll
        for (int q = 0; q < R; ++q) y.values[q] += weights.values[t] * row.values[q];
      }
    }
    return y;
  }

  // tile -= v y' (+ w x' if BOTH) in the leading k x k block. x and y are this thread's packs.
  template <bool BOTH>
  __device__ void subtract_outer(int k, const Pack<T>& y, const Pack<T>& x) const {
    for (int p = 0; p < count_packs(k); ++p) {
      const Pack<T> vs = v[p], ws = BOTH ? w[p] : vs;
      Pack<T> rows[R];  // all loads come first: the compiler cannot move one past a store
#pragma unroll
      for (int t = 0; t < R; ++t) rows[t] = get_pack(p * R + t);
#pragma unroll
      for (int t = 0; t < R; ++t) {
#pragma unroll
        for (int q = 0; q < R; ++q) {
          rows[t].values[q] -= vs.values[t] * y.values[q];
          if (BOTH) rows[t].values[q] -= ws.values[t] * x.values[q];
        }
        get_pack(p * R + t) = rows[t];
      }
    }
  }

  // Fills the band. Row k of the tile becomes the x of the reflector I - xx'.
  __device__ void tridiagonalize() const {
    constexpr T eps = Limits<T>::eps, negligible = eps * eps * eps * eps;  // for a square
    if (lane == 0) band[TEAMS * (n - 1)].e = 0;
    for (int k = n - 1; k > 0; --k) {
      __syncwarp();
      const T* row = tile[32 * k].values;
      const T head = row[k - 1], diagonal = row[k];
      Pack<T> x = get_pack(k);
      T tail = 0;
#pragma unroll
      for (int q = 0; q < R; ++q) {
        if (lane * R + q >= k - 1) x.values[q] = 0;
        tail += x.values[q] * x.values[q];
      }
      tail = reduce_sum(tail);
      const bool reflects = tail > negligible;
      const T square = head * head + tail, norm = copysign(sqrt(square), head);
      const T factor = reflects ? 1 / sqrt(head * norm + square) : T(0);
#pragma unroll
      for (int q = 0; q < R; ++q) {
        x.values[q] = factor * (lane * R + q == k - 1 ? head + norm : x.values[q]);
      }
      if (lane == 0) {
        band[TEAMS * k].d = diagonal;
        band[TEAMS * (k - 1)].e = reflects ? -norm : head;
      }
      if (k == 1) break;  // one entry needs no reflector
      v[lane] = x;
      __syncwarp();
      get_pack(k) = x;

      Pack<T> y = combine_rows(k);
      T dot = 0;
#pragma unroll
      for (int q = 0; q < R; ++q) dot += x.values[q] * y.values[q];
      dot = reduce_sum(dot) / 2;
#pragma unroll
      for (int q = 0; q < R; ++q)
        y.values[q] = lane * R + q < k ? y.values[q] - dot * x.values[q] : T(0);
      w[lane] = y;
      __syncwarp();
      subtract_outer<true>(k, y, x);
    }
    if (lane == 0) band[0].d = get_pack(0).values[0];
    __syncwarp();
  }

  // Replaces the reflectors by their product, whose leading block grows as each is used up.
  __device__ void accumulate_reflectors() const {
    for (int k = 0; k < n; ++k) {
      v[lane] = get_pack(k);
      Pack<T> unit;
#pragma unroll
      for (int q = 0; q < R; ++q) unit.values[q] = lane * R + q == k;
      get_pack(k) = unit;
      if (k < 2) continue;
      __syncwarp();
      const Pack<T> y = combine_rows(k);
      subtract_outer<false>(k, y, y);
      __syncwarp();
    }
  }

  // In team_index, by R x R blocks. Afterwards a rotation of two eigenvectors is one of two rows.
  __device__ void transpose_tile() const {
    __syncwarp();
    for (int step = 0; step < LANES; ++step) {
      const int other = lane ^ step;
      const bool is_inside = max(lane, other) < packs;
      Pack<T> block[R];
#pragma unroll
      for (int t = 0; t < R; ++t)
        block[t] = is_inside ? tile[32 * (lane * R + t) + other] : Pack<T>{};
      __syncwarp();
#pragma unroll
      for (int t = 0; t < R; ++t) {
        if (is_inside) get_pack(other * R + t) = get_column(block, t);
      }
    }
    __syncwarp();
  }

  __device__ static Pack<T> get_column(const Pack<T> (&block)[R], int t) {
    Pack<T> x;
#pragma unroll
    for (int q = 0; q < R; ++q) x.values[q] = block[q].values[t];
    return x;
  }

  // One QL step on rows first to last of the band, written to `scratch`: threads that are behind
  // still read the old entries. Wilkinson's shift is explicit, which makes the chain between
  // rotations shortest, and keeps the hypotenuse above a non-negligible e: it cannot underflow.
  // The shift, top.d - offset, is never formed: rounded, it could fall midway between two nearly
  // equal eigenvalues, and no number of steps would separate them.
  template <bool VECTORS> __device__ void run_sweep(int first, int last) const {
    const Band<T> top = band[TEAMS * first];
    const T gap = (band[TEAMS * (first + 1)].d - top.d) / 2, square = top.e * top.e;
    const T offset = square / (gap + copysign(sqrt(gap * gap + square), gap));
    T p = band[TEAMS * last].d - top.d + offset, gamma = p, c = 1, s = 0;
    Band<T> next = band[TEAMS * (last - 1)];
    Pack<T> carried = VECTORS ? get_pack(last) : Pack<T>{};
#pragma unroll 2
    for (int i = last - 1; i >= first; --i) {
      // Loads come a step ahead, since they could not overtake the stores below.
      const Band<T> here = next;
      if (i > first) next = band[TEAMS * (i - 1)];
      Pack<T> row = VECTORS ? get_pack(i) : Pack<T>{};
      const T e2 = here.e * here.e, r2 = p * p + e2, inverse = rsqrt(r2);
      const T coupling = s * r2 * inverse, unscaled = p * (here.d - top.d + offset) - c * e2;
      c = p * inverse;
      s = here.e * inverse;
      p = unscaled * inverse;
      if (lane == 0) scratch[TEAMS * (i + 1)] = Band<T>{gamma + (here.d - c * p), coupling};
      gamma = c * p;
      if (VECTORS) {
#pragma unroll
        for (int q = 0; q < R; ++q) {
          const T x = row.values[q], y = carried.values[q];
          row.values[q] = s * x + c * y;
          carried.values[q] = c * x - s * y;
        }
        get_pack(i + 1) = row;
      }
    }
    if (VECTORS) get_pack(first) = carried;
    if (lane == 0) scratch[TEAMS * first] = Band<T>{gamma - offset + top.d, s * p};
  }

  // Sweeps the topmost block with no negligible e while there is one. False if `sweeps` run out.
  template <bool VECTORS> __device__ bool run_ql(int sweeps) const {
    T norm = 0, couplings[R];  // entries lane, lane + LANES, ...
#pragma unroll
    for (int q = 0; q < R; ++q) {
      const int i = lane + q * LANES;
      const Band<T> entry = i < n ? band[TEAMS * i] : Band<T>{};
      couplings[q] = fabs(entry.e);
      norm = fmax(norm, fmax(fabs(entry.d), couplings[q]));
    }
    const T tiny = reduce_max(norm) * (Limits<T>::eps / 2);
    for (;; --sweeps) {
      int first = n, last = n - 1;
#pragma unroll
      for (int q = R - 1; q >= 0; --q) {
        if (couplings[q] > tiny) first = lane + q * LANES;
      }
      first = reduce_min(first);
      if (sweeps == 0 || __all_sync(WHOLE_WARP, first == n)) return first == n;
#pragma unroll
      for (int q = R - 1; q >= 0; --q) {
        if (lane + q * LANES > first && couplings[q] <= tiny) last = min(last, lane + q * LANES);
      }
      last = reduce_min(last);
      if (first < n) run_sweep<VECTORS>(first, last);
      __syncwarp();
#pragma unroll
      for (int q = 0; q < R; ++q) {
        const int i = lane + q * LANES;
        if (first <= i && i <= last) {
          const Band<T> entry = scratch[TEAMS * i];
          band[TEAMS * i] = entry;
          couplings[q] = fabs(entry.e);
        }
      }
      __syncwarp();
    }
  }

  // Entry r of `scratch` becomes the r-th smallest value, with its row in the field e.
  __device__ void sort_values() const {
    T own_values[R];
    int ranks[R] = {};
#pragma unroll
    for (int q = 0; q < R; ++q) own_values[q] = band[TEAMS * min(lane + q * LANES, n - 1)].d;
    for (int j = 0; j < n; ++j) {
      const T other = band[TEAMS * j].d;
#pragma unroll
      for (int q = 0; q < R; ++q) {
        ranks[q] += j < lane + q * LANES ? other <= own_values[q] : other < own_values[q];
      }
    }
#pragma unroll
    for (int q = 0; q < R; ++q) {
      if (lane + q * LANES < n)
        scratch[TEAMS * ranks[q]] = Band<T>{own_values[q], T(lane + q * LANES)};
    }
    __syncwarp();
  }

  // False if one of this thread's values overflows.
  __device__ bool store_values(T scale, T* __restrict__ out) const {
    bool finite = true;
    for (int i = lane; i < n; i += LANES) {
      const T value = scratch[TEAMS * i].d * scale;
      finite &= fabs(value) <= Limits<T>::largest;
      out[i] = value;
    }
    return finite;
  }

  // Transposes back, so that a team writes whole rows of the output.
  __device__ void store_vectors(T* __restrict__ out) const {
    if (lane >= packs) return;
    int sources[R];
#pragma unroll
    for (int q = 0; q < R; ++q) sources[q] = int(scratch[TEAMS * min(lane * R + q, n - 1)].e);
    for (int p = 0; p < packs; ++p) {
      Pack<T> block[R];
#pragma unroll
      for (int q = 0; q < R; ++q) block[q] = tile[32 * sources[q] + p];
#pragma unroll
      for (int t = 0; t < R; ++t) {
        const Pack<T> x = get_column(block, t);
        const int i = p * R + t;
        if (n % R == 0) {
          reinterpret_cast<Pack<T>*>(out + i * n)[lane] = x;
        } else if (i < n) {
#pragma unroll
          for (int q = 0; q < R; ++q) {
            if (lane * R + q < n) out[i * n + lane * R + q] = x.values[q];
          }
        }
      }
    }
  }
};

template <typename T, int LANES, bool VECTORS>
__global__ void __launch_bounds__(32)
    eigh_batch(const T* stack, Index count, int n, int sweeps, T* __restrict__ values, T* vectors,
               Bits* failure) {
  extern __shared__ __align__(16) unsigned char shared[];
  const int team_index = threadIdx.x / LANES;
  const Index id = Index(blockIdx.x) * (32 / LANES) + team_index;
  const Team<T, LANES> team(reinterpret_cast<Pack<T>*>(shared), n, team_index);

  // Teams beyond the end repeat the last matrix, since the warp's shuffles need all its threads.
  const T scale = team.load_matrix(stack + min(id, count - 1) * n * n);
  team.tridiagonalize();
  if (VECTORS) {
    team.accumulate_reflectors();
    team.transpose_tile();
  }
  const bool converged = team.template run_ql<VECTORS>(sweeps);
  team.sort_values();
  if (id >= count) return;
  const bool finite = team.store_values(scale, values + id * n);
  if (VECTORS) team.store_vectors(vectors + id * n * n);
  if (!(scale > 0 && converged && finite)) atomicMax(failure, Bits(count - id));
}
