"""Householder reduction and QL iteration, on one matrix in each lane of a vector.

Every number below is a vector of one cache line. Each lane has its own shifts and its own
unconverged block, and is masked outside it, so a matrix's result does not depend on its neighbours.

``a`` holds lower triangles, row after row. ``z`` holds eigenvectors by rows, an odd ``pitch``
apart so that they fall in different cache sets, and has a whole number of four-row strips.
"""

from math import copysign, sqrt
from typing import Any

import numpy as np
from numba import njit

from gpu_pe.backends.cpu.kernels.lanes import any_lane, load_row, select, splat_row, store_row
from gpu_pe.backends.cpu.kernels.simd import fma, maximum, round_down_to_power_of_two
from gpu_pe.backends.cpu.layout import CACHE_LINE_BYTES, allocate_aligned_zeros
from gpu_pe.backends.jit_cache import compile_cached

MAX_SWEEPS = 30  # for each eigenvalue, as in LAPACK; under 2 are usual
_BUFFERED_SWEEPS = 12  # applied together to a strip of z while it is in the L1 cache

_compile_helper = njit(
    nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def decompose_stack(stack: np.ndarray, values: np.ndarray, vectors: np.ndarray | None) -> None:
    """Fill C-contiguous outputs. A matrix that is not finite or does not converge gets NaN."""
    n, dtype = stack.shape[1], stack.dtype
    has_vectors = vectors is not None
    sizes = n * (n + 1) // 2, has_vectors * (n + 3) * (n | 1), 2 * n * _BUFFERED_SWEEPS, n, n, n
    workspace = allocate_aligned_zeros((sum(sizes), CACHE_LINE_BYTES // dtype.itemsize), dtype)
    a, z, rotations, d, e, w = np.split(workspace, np.cumsum(sizes[:-1]))
    if vectors is None:
        vectors = np.empty((0, n, n), dtype)
    sweep_ranges = np.empty((_BUFFERED_SWEEPS, 2), np.intp)
    stack = stack.view()
    stack.flags.writeable = False  # one compiled form then serves memory maps too
    _decompose_stack(stack, values, vectors, a, z, rotations, d, e, w, sweep_ranges, MAX_SWEEPS * n)


@compile_cached(error_model="numpy")
def _decompose_stack(
    stack: Any, values: Any, vectors: Any, a: Any, z: Any, rotations: Any, d: Any, e: Any, w: Any,
    sweep_ranges: Any, max_sweeps: int,
) -> None:  # fmt: skip
    count, n, lanes = len(stack), len(d), a.shape[1]
    for start in range(0, count, lanes):
        _gather_matrices(stack, start, a)
        scale = _normalize_matrices(a)
        _reduce_to_tridiagonal(a, d, e, w)
        if len(z):
            _accumulate_reflectors(a, z, n)
        scale = scale + _run_ql_iteration(d, e, z, rotations, sweep_ranges, max_sweeps)
        _compute_ranks(d, w)
        for i in range(n):
            store_row(d, i, load_row(d, i) * scale)
        _scatter_results(d, z, w, start, values, vectors)


@_compile_helper
def _gather_matrices(stack: Any, start: int, a: Any) -> None:
    """Lanes beyond the end of the stack repeat its last matrix."""
    for lane in range(a.shape[1]):
        matrix, position = min(start + lane, len(stack) - 1), np.uintp(0)
        for i in range(stack.shape[1]):
            for j in range(i + 1):
                a[position, lane] = stack[matrix, i, j]
                position += np.uintp(1)


@_compile_helper
def _normalize_matrices(a: Any) -> Any:
    """Divide by the power of two that brings the largest entry near 1, and return it.

    A matrix that is not finite becomes zeros, and its scale NaN.
    """
    real = a.dtype.type
    zero = splat_row(real(0))
    largest, nonfinite = splat_row(real(np.finfo(real).tiny)), zero
    for i in range(len(a)):
        largest = maximum(largest, abs(load_row(a, i)))
        nonfinite = fma(load_row(a, i), zero, nonfinite)
    scale, finite = round_down_to_power_of_two(largest), nonfinite <= zero
    inverse = splat_row(real(1)) / scale
    for i in range(len(a)):
        store_row(a, i, select(finite, load_row(a, i) * inverse, zero))
    return scale + nonfinite


@_compile_helper
def _reduce_to_tridiagonal(a: Any, d: Any, e: Any, w: Any) -> None:
    """Reduce to a diagonal d and off-diagonal e. Row k becomes v, for the reflector I - vv'."""
    real, n = a.dtype.type, len(d)
    zero, one, half = splat_row(real(0)), splat_row(real(1)), splat_row(real(0.5))
    negligible = splat_row(real(np.finfo(real).eps ** 4))  # for a square, and far from underflow
    for k in range(n - 1, 0, -1):
        v = k * (k + 1) // 2
        head, tail = load_row(a, v + k - 1), zero
        for j in range(k - 1):
            tail = fma(load_row(a, v + j), load_row(a, v + j), tail)
        square, reflects = fma(head, head, tail), negligible < tail
        norm = copysign(sqrt(square), head)
        store_row(d, k, load_row(a, v + k))
        store_row(e, k - 1, select(reflects, -norm, head))
        store_row(a, v + k - 1, head + norm)
        factor = select(reflects, one / sqrt(fma(head, norm, square)), zero)
        for j in range(k):
            store_row(a, v + j, load_row(a, v + j) * factor)

        _multiply_symmetric(a, v, k, w)
        dot = zero
        for j in range(k):
            dot = fma(load_row(w, j), load_row(a, v + j), dot)
        for j in range(k):
            store_row(w, j, fma(-(half * dot), load_row(a, v + j), load_row(w, j)))
        for i in range(k):
            row, vi, wi = i * (i + 1) // 2, -load_row(a, v + i), -load_row(w, i)
            for j in range(i + 1):
                partial = fma(wi, load_row(a, v + j), load_row(a, row + j))
                store_row(a, row + j, fma(vi, load_row(w, j), partial))
    store_row(d, 0, load_row(a, 0))
    store_row(e, n - 1, zero)


@_compile_helper
def _multiply_symmetric(a: Any, v: int, k: int, w: Any) -> None:
    """w = A v for the leading k x k block, two rows at a time so that their sums overlap."""
    if k % 2:
        store_row(w, 0, load_row(a, 0) * load_row(a, v))
    for i in range(k % 2, k, 2):
        upper = i * (i + 1) // 2
        lower = upper + i + 1
        v0, v1, off_diagonal = load_row(a, v + i), load_row(a, v + i + 1), load_row(a, lower + i)
        sum0 = fma(load_row(a, upper + i), v0, off_diagonal * v1)
        sum1 = fma(load_row(a, lower + i + 1), v1, off_diagonal * v0)
        for j in range(i):
            a0, a1, vj = load_row(a, upper + j), load_row(a, lower + j), load_row(a, v + j)
            sum0, sum1 = fma(a0, vj, sum0), fma(a1, vj, sum1)
            store_row(w, j, fma(a0, v0, fma(a1, v1, load_row(w, j))))
        store_row(w, i, sum0)
        store_row(w, i + 1, sum1)


@_compile_helper
def _accumulate_reflectors(a: Any, z: Any, n: int) -> None:
    """z = the product of the reflectors, four columns at a time."""
    real, pitch = a.dtype.type, n | 1
    zero, one = splat_row(real(0)), splat_row(real(1))
    for i in range(len(z)):
        store_row(z, i, zero)
    for i in range(n):
        store_row(z, i * pitch + i, one)
    # No reflector changes the last column, so it can stand in for columns beyond the edge.
    for first in range(0, n - 1, 4):
        c0, c1, c2, c3 = first, min(first + 1, n - 1), min(first + 2, n - 1), min(first + 3, n - 1)
        for k in range(max(first + 1, 2), n):
            v = k * (k + 1) // 2
            y0 = y1 = y2 = y3 = zero
            for j in range(k):
                vj, row = -load_row(a, v + j), j * pitch
                y0, y1 = fma(vj, load_row(z, row + c0), y0), fma(vj, load_row(z, row + c1), y1)
                y2, y3 = fma(vj, load_row(z, row + c2), y2), fma(vj, load_row(z, row + c3), y3)
            for j in range(k):
                vj, row = load_row(a, v + j), j * pitch
                store_row(z, row + c0, fma(vj, y0, load_row(z, row + c0)))
                store_row(z, row + c1, fma(vj, y1, load_row(z, row + c1)))
                store_row(z, row + c2, fma(vj, y2, load_row(z, row + c2)))
                store_row(z, row + c3, fma(vj, y3, load_row(z, row + c3)))


@_compile_helper
def _run_ql_iteration(
    d: Any, e: Any, z: Any, rotations: Any, sweep_ranges: Any, max_sweeps: int
) -> Any:
    """Diagonalize, and rotate z to match. Returns 0 where that converged, and NaN elsewhere."""
    real, n = d.dtype.type, len(d)
    zero, one, end = splat_row(real(0)), splat_row(real(1)), splat_row(real(n))
    norm = zero
    for i in range(n):
        norm = maximum(norm, maximum(abs(load_row(d, i)), abs(load_row(e, i))))
    tiny = norm * splat_row(real(np.finfo(real).eps / 2))
    low = buffered_count = 0
    first = end
    for _ in range(max_sweeps):
        while low < n - 1 and not any_lane(tiny < abs(load_row(e, low))):
            low += 1
        # Each lane's topmost block [first, last] with no negligible e, and its leading corner.
        first, last, split, d0, d1, e0 = end, zero, end - one, zero, zero, one
        for i in range(n - 2, low - 1, -1):
            index, coupled = splat_row(real(i)), tiny < abs(load_row(e, i))
            split = select(coupled, split, index)
            first, last = select(coupled, index, first), select(coupled, split, last)
            d0, d1 = select(coupled, load_row(d, i), d0), select(coupled, load_row(d, i + 1), d1)
            e0 = select(coupled, load_row(e, i), e0)
        if low == n - 1:
            break
        high = n - 1
        while not any_lane(splat_row(real(high)) <= last):
            high -= 1
        gap = (d1 - d0) * splat_row(real(0.5))
        offset = e0 * e0 / (gap + copysign(sqrt(fma(gap, gap, e0 * e0)), gap))
        _run_ql_sweep(d, e, first, last, d0, offset, low, high, rotations, 2 * n * buffered_count)
        sweep_ranges[buffered_count, 0], sweep_ranges[buffered_count, 1] = low, high
        buffered_count += 1
        if buffered_count == len(sweep_ranges):
            _apply_rotations(z, n, rotations, sweep_ranges, buffered_count)
            buffered_count = 0
    _apply_rotations(z, n, rotations, sweep_ranges, buffered_count)
    return select(first < end, splat_row(real(np.nan)), zero)


@_compile_helper
def _run_ql_sweep(
    d: Any, e: Any, first: Any, last: Any, corner: Any, offset: Any, low: int, high: int,
    rotations: Any, position: int,
) -> None:  # fmt: skip
    """One QL step, its cosines and sines written to ``rotations[position:]``.

    The shift is explicit, as in EISPACK's tql2: the chain from one rotation to the next is then
    shortest, and its hypotenuse is never below a non-negligible e, so it cannot underflow.
    It is Wilkinson's, ``corner - offset``, and is never formed: rounded, it could fall midway
    between two nearly equal eigenvalues, and no number of steps would separate them.
    """
    real = d.dtype.type
    zero, one = splat_row(real(0)), splat_row(real(1))
    d_below, e_below = load_row(d, high), load_row(e, high)
    p = gamma = d_below - corner + offset
    c, s = one, zero
    for i in range(high - 1, low - 1, -1):
        index, di, ei = splat_row(real(i)), load_row(d, i), load_row(e, i)
        active = (first <= index) & (index < last)
        r = sqrt(fma(p, p, ei * ei))
        store_row(e, i + 1, select(active, s * r, e_below))
        inverse, bulge = one / r, c * ei
        c, s = select(active, p * inverse, one), select(active, ei * inverse, zero)
        p = fma(c, di - corner + offset, -(s * bulge))
        store_row(d, i + 1, select(active, gamma + fma(-c, p, di), d_below))
        gamma = c * p
        d_below, e_below = select(active, gamma - offset + corner, di), select(active, s * p, ei)
        store_row(rotations, position + 2 * i, c)
        store_row(rotations, position + 2 * i + 1, s)
    store_row(d, low, d_below)
    store_row(e, low, e_below)


@_compile_helper
def _apply_rotations(
    z: Any, n: int, rotations: Any, sweep_ranges: Any, buffered_count: int
) -> None:
    """Apply the buffered sweeps to the columns of z, four rows at a time."""
    pitch = n | 1
    for r0 in range(0, min(n * pitch, len(z)), 4 * pitch):
        r1, r2, r3 = r0 + pitch, r0 + 2 * pitch, r0 + 3 * pitch
        for sweep in range(buffered_count):
            low, high, position = sweep_ranges[sweep, 0], sweep_ranges[sweep, 1], 2 * n * sweep
            y0, y1 = load_row(z, r0 + high), load_row(z, r1 + high)
            y2, y3 = load_row(z, r2 + high), load_row(z, r3 + high)
            for i in range(high - 1, low - 1, -1):
                c, s = (
                    load_row(rotations, position + 2 * i),
                    load_row(rotations, position + 2 * i + 1),
                )
                x0, x1 = load_row(z, r0 + i), load_row(z, r1 + i)
                x2, x3 = load_row(z, r2 + i), load_row(z, r3 + i)
                store_row(z, r0 + i + 1, fma(c, y0, s * x0))
                store_row(z, r1 + i + 1, fma(c, y1, s * x1))
                store_row(z, r2 + i + 1, fma(c, y2, s * x2))
                store_row(z, r3 + i + 1, fma(c, y3, s * x3))
                y0, y1 = fma(-s, y0, c * x0), fma(-s, y1, c * x1)
                y2, y3 = fma(-s, y2, c * x2), fma(-s, y3, c * x3)
            store_row(z, r0 + low, y0)
            store_row(z, r1 + low, y1)
            store_row(z, r2 + low, y2)
            store_row(z, r3 + low, y3)


@_compile_helper
def _compute_ranks(d: Any, ranks: Any) -> None:
    """The index of each value in ascending order. Equal values keep their order."""
    real = d.dtype.type
    zero, one = splat_row(real(0)), splat_row(real(1))
    for i in range(len(d)):
        value, rank = load_row(d, i), zero
        for j in range(i):
            rank = rank + select(load_row(d, j) <= value, one, zero)
        for j in range(i + 1, len(d)):
            rank = rank + select(load_row(d, j) < value, one, zero)
        store_row(ranks, i, rank)


@_compile_helper
def _scatter_results(d: Any, z: Any, ranks: Any, start: int, values: Any, vectors: Any) -> None:
    n, lanes = len(d), min(d.shape[1], len(values) - start)
    for lane in range(lanes):
        for j in range(n):
            values[start + lane, np.uintp(ranks[j, lane])] = d[j, lane]
    for i in range(n if len(z) else 0):
        row = np.uintp(i * (n | 1))
        for lane in range(lanes):
            matrix = np.uintp(start + lane)
            for j in range(n):
                vectors[matrix, i, np.uintp(np.intp(ranks[j, lane]))] = z[row + np.uintp(j), lane]
