"""Inner products of a matrix's lower triangle with permutations of another matrix."""

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.backends.jit_cache import compile_cached
from gpu_pe.threads import parallel_map, split_range

# A row of the permuted matrix stays in L1 for this many permutations, whose indices stay in L2.
PERMUTATIONS_PER_TASK = 16


def sum_permuted_products(
    fixed: np.ndarray, permuted: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    def sum_part(part: slice) -> np.ndarray:
        return _sum_products(fixed, permuted, indices[part].view(np.uint32))

    return np.concatenate(parallel_map(sum_part, split_range(len(indices), PERMUTATIONS_PER_TASK)))


@compile_cached
def _sum_products(fixed: Array, permuted: Array, indices: Array) -> Array:
    count, n = indices.shape
    sums, inverses = np.zeros(count), np.empty((n, count), np.uint32)
    for c in range(count):
        for i in range(n):
            inverses[indices[c, i], c] = i
    for row in range(n):
        for c in range(count):
            i = inverses[row, c]
            sums[c] += _sum_row(fixed[i, :i], permuted[row], indices[c])
    return sums


@compile_cached(fastmath={"reassoc", "contract"}, _nrt=False)
def _sum_row(values: Array, row: Array, indices: Array) -> float:
    total = 0.0
    for j in range(len(values)):
        total += values[j] * row[indices[j]]
    return total
