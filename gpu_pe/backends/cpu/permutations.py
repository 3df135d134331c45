"""Seeded permutations of labels, the same on every backend, and the sums under them.

A Fisher-Yates shuffle draws from SplitMix64 (Steele, Lea and Flood 2014), whose k-th number can be
computed directly. So a permutation depends on its own index alone, and not on batches or threads.
"""

import numpy as np

from gpu_pe.backends.base import Backend, draw_index
from gpu_pe.backends.cpu.layout import MAX_SQUARED_COPY_ENTRIES
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.threads import single_threaded_blas


def shuffle_labels(
    backend: Backend,
    labels: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    key: int,
    first: int,
    count: int,
) -> np.ndarray:
    n = len(labels)
    if n * n > MAX_SQUARED_COPY_ENTRIES or backend.should_use_jit(n * (2e-6 + 1e-8 * count)):
        from gpu_pe.backends.cpu.kernels import permutations as kernel

        return kernel.shuffle_labels(labels, order, starts, key, first, count)
    steps, columns = np.arange(n, dtype=np.uint64)[:, None], np.arange(count)
    counters = (first + columns).astype(np.uint64) * np.uint64(n) + steps
    bound = steps + np.uint64(1) - starts[:, None].astype(np.uint64)
    swap_indices = draw_index(np.uint64(key), counters, bound).view(np.int64) + starts[:, None]
    out = np.repeat(labels, count)
    for i, swap_offsets in zip(order.tolist(), order[swap_indices] * count + columns, strict=True):
        # Until now, object i had its own label.
        out[i * count : (i + 1) * count] = out[swap_offsets]
        out[swap_offsets] = labels[i]
    return out.reshape(n, count)


def compute_within_sums(
    backend: Backend, values: np.ndarray, labels: np.ndarray, scaling: DistanceScaling, top: int
) -> np.ndarray:
    if _should_use_kernel(backend, values, labels):
        from gpu_pe.backends.cpu.kernels import permutations as kernel

        return kernel.compute_within_sums(values, labels, scaling, top)
    return _sum_with_blas(scaling.compute_squares(values), labels, top)


def _should_use_kernel(backend: Backend, values: np.ndarray, labels: np.ndarray) -> bool:
    (n, count), group_count = labels.shape, int(labels[:, 0].max()) + 1
    seconds = group_count * count * (4e-11 * values.size + 3e-9 * n)
    return n * n > MAX_SQUARED_COPY_ENTRIES or backend.should_use_jit(seconds)


def _sum_with_blas(squares: np.ndarray, labels: np.ndarray, top: int) -> np.ndarray:
    """``compute_within_sums`` in NumPy, with a product for each group."""
    out, is_member = np.zeros((len(squares), labels.shape[1])), np.empty(labels.shape)
    sums = np.empty_like(out)
    with single_threaded_blas:  # waking BLAS's threads can take longer than these products
        for group in range(int(labels.max()) + 1):
            np.matmul(squares, np.equal(labels, group, out=is_member), out=sums)
            sums *= is_member[top : top + len(squares)]
            out += sums
    return out


def compute_within_totals(
    backend: Backend,
    values: np.ndarray,
    labels: np.ndarray,
    group_weights: np.ndarray,
    scaling: DistanceScaling,
    top: int,
) -> np.ndarray:
    if _should_use_kernel(backend, values, labels):
        from gpu_pe.backends.cpu.kernels import permutations as kernel

        return kernel.compute_within_totals(values, labels, group_weights, scaling, top)
    sums = _sum_with_blas(np.triu(scaling.compute_squares(values), top + 1), labels, top)
    return np.einsum("ic,ic->c", sums, group_weights.take(labels[top : top + len(values)]))


def sum_permuted_products(
    backend: Backend, fixed: np.ndarray, permuted: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    if backend.should_use_jit(len(indices) * (1e-5 + 4e-9 * fixed.size)):
        from gpu_pe.backends.cpu.kernels import mantel as kernel

        return kernel.sum_permuted_products(fixed, permuted, indices)
    lower = np.tril(fixed, -1)
    return np.array([(lower * permuted[p].take(p, 1)).sum(dtype=np.float64) for p in indices])
