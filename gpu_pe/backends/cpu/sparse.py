"""Products of sparse weights with the squared distances."""

from typing import Any

import numpy as np

from gpu_pe.backends.base import Backend
from gpu_pe.backends.cpu.layout import MAX_SQUARED_COPY_ENTRIES
from gpu_pe.backends.scaling import DistanceScaling


def multiply_sparse(
    backend: Backend,
    values: np.ndarray,
    weights: Any,
    scaling: DistanceScaling,
    offsets: np.ndarray,
    factor: float,
    dtype: Any,
) -> np.ndarray:
    if _should_use_kernel(backend, values, weights):
        from gpu_pe.backends.cpu.kernels import sparse as kernel

        return kernel.multiply_sparse(values, weights, scaling, offsets, factor, dtype)
    return ((weights @ scaling.compute_squares(values) - offsets[:, None]) * factor).astype(dtype)


def multiply_sparse_at_members(
    backend: Backend, values: np.ndarray, weights: Any, scaling: DistanceScaling
) -> np.ndarray:
    if _should_use_kernel(backend, values, weights):
        from gpu_pe.backends.cpu.kernels import sparse as kernel

        return kernel.multiply_sparse_at_members(values, weights, scaling)
    return (weights @ scaling.compute_squares(values))[weights.tocoo().coords]


def _should_use_kernel(backend: Backend, values: np.ndarray, weights: Any) -> bool:
    temporary_size = max(weights.shape) * values.shape[1]
    numpy_seconds = 1e-9 * (values.size + weights.nnz * values.shape[1])
    return temporary_size > MAX_SQUARED_COPY_ENTRIES or backend.should_use_jit(numpy_seconds)
