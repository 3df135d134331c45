"""Triangle inequality violations, and the shortest two-edge path between each pair."""

import numpy as np

from gpu_pe.backends.base import Backend
from gpu_pe.threads import split_range

_MAX_NUMPY_ORDER = 400  # up to this many objects, NumPy finishes before Numba would have loaded
_CHUNK_BYTES = 1 << 19


def count_triangle_violations(
    backend: Backend, left: np.ndarray, right: np.ndarray, limits: np.ndarray
) -> tuple[int, np.ndarray]:
    (m, n), p, dtype = left.shape, len(right), left.dtype
    count, path_lengths = 0, np.full((m, p), np.inf, dtype)
    if n > _MAX_NUMPY_ORDER or backend.should_use_jit(5e-10 * m * n * p):
        from gpu_pe.backends.cpu.kernels import triangles as kernel

        return kernel.count_violations(left, right, limits, path_lengths), path_lengths
    # a + b is the product of (a, 1) and (1, b), which BLAS forms faster than NumPy adds short rows.
    chunks = split_range(n, _CHUNK_BYTES // path_lengths.nbytes)
    buffers = [np.ones((chunks[0].stop, *shape), dtype) for shape in ((m, 2), (2, p), (m, p))]
    for chunk in chunks:
        first_edges, second_edges, sums = (array[: chunk.stop - chunk.start] for array in buffers)
        first_edges[:, :, 0], second_edges[:, 1] = left.T[chunk], right.T[chunk]
        np.matmul(first_edges, second_edges, out=sums)
        np.minimum(path_lengths, sums.min(0), out=path_lengths)
        count += int(np.count_nonzero(sums < limits))
    return count, path_lengths
