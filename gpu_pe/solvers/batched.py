"""Eigendecompositions of many small symmetric matrices."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import BackendChoice
from gpu_pe.errors import ConvergenceError, InputError
from gpu_pe.progress import track_progress
from gpu_pe.sources.batches import Stack, format_matrix_name, get_output_backend


class EighResult(NamedTuple):
    """Unpacks, and names its fields, as the result of ``numpy.linalg.eigh`` does."""

    eigenvalues: Array
    eigenvectors: Array


def eigh_batch(stack: Any, UPLO: str = "L", *, backend: BackendChoice = "auto") -> EighResult:
    """Eigenvalues and eigenvectors of real symmetric matrices, as ``numpy.linalg.eigh`` gives them.

    Parameters
    ----------
    stack : (..., n, n) array
        float32 is computed in float32. Results are on the GPU if the stack is.
    UPLO : "L" or "U"
        The triangle that is read. The other may hold anything.

    Returns
    -------
    eigenvalues : (..., n) array
        Ascending.
    eigenvectors : (..., n, n) array
        Orthonormal columns, of arbitrary sign.

    Raises
    ------
    InputError, ConvergenceError
        Naming the first matrix that is not finite, or that did not converge.

    Examples
    --------
    >>> eigh_batch([[[2, 1], [1, 2]], [[0, 0], [0, -5]]]).eigenvalues
    array([[ 1.,  3.],
           [-5.,  0.]])
    """
    return EighResult(*_decompose_stack(stack, UPLO, backend, with_vectors=True))


def eigvalsh_batch(stack: Any, UPLO: str = "L", *, backend: BackendChoice = "auto") -> Array:
    """The eigenvalues of `eigh_batch` alone, (..., n), in less time and memory."""
    return _decompose_stack(stack, UPLO, backend, with_vectors=False)[0]


def _decompose_stack(
    data: Any, triangle: str, choice: BackendChoice, with_vectors: bool
) -> list[Array]:
    if triangle not in ("L", "U", "l", "u"):
        raise InputError(f"UPLO must be 'L' or 'U', not {triangle!r}")
    stack, upper = Stack.from_array(data, choice, "the stack"), triangle.upper() == "U"
    if upper:
        stack = Stack(stack.array.swapaxes(-1, -2), stack.backend)
    n, dtype, backend = stack.n, stack.dtype, stack.backend
    output_backend = get_output_backend(backend, stack.array)
    shapes = [(n,), (n, n)] if with_vectors else [(n,)]
    output_backend.check_memory(
        stack.count * sum(map(math.prod, shapes)) * dtype.itemsize,
        f"the result for {stack.count:,} matrices of {n:,} rows",
        "pass a slice of the stack at a time",
    )
    results = [output_backend.xp.empty((stack.count, *shape), dtype) for shape in shapes]
    in_place = output_backend.name == backend.name
    with track_progress("decomposing", stack.count, "matrices") as advance:
        for part in stack.split_chunks(dtype):
            chunk, targets = stack.take_chunk(part), [result[part] for result in results]
            outputs = targets if in_place else [backend.xp.empty(t.shape, dtype) for t in targets]
            failed = backend.eigh_batch(chunk, outputs[0], outputs[1] if with_vectors else None)
            if failed is not None:
                name = format_matrix_name(part.start + failed, stack.batch_shape)
                raise _build_error(to_host(chunk[failed]), name, upper)
            if not in_place:
                for output, target in zip(outputs, targets, strict=True):
                    target[...] = backend.start_download(output)()
            advance(len(chunk))
    return [result.reshape(*stack.batch_shape, *result.shape[1:]) for result in results]


def _build_error(matrix: np.ndarray, name: str, transposed: bool) -> ValueError:
    """The error for a matrix whose lower triangle could not be decomposed."""
    lower = np.tril(matrix)
    if len(cells := np.argwhere(~np.isfinite(lower))):
        i, j = cells[0]
        entry = "NaN" if np.isnan(lower[i, j]) else lower[i, j]
        position = f"[{j}, {i}]" if transposed else f"[{i}, {j}]"
        return InputError(f"{name} must be finite, but its entry {position} is {entry}")
    largest = float(np.abs(lower).max())
    if largest > float(np.finfo(matrix.dtype).max) / len(matrix):
        return InputError(
            f"the eigenvalues of {name} overflow {matrix.dtype}: its entries reach {largest:g}; "
            "divide it by a constant"
        )
    return build_convergence_error(name)


def build_convergence_error(name: str) -> ConvergenceError:
    return ConvergenceError(f"the eigenvalues of {name} did not converge")
