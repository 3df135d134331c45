"""The arithmetic of a sparse combination. Numba compiles it into the kernels of both backends."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from gpu_pe.arrays import Array

_MAX_FLOAT32_TERMS = 64  # a longer float32 sum would lose more than the distances' own rounding


def choose_accumulator_dtype(weights: Any, dtype: Any) -> np.dtype:
    """The precision in which to add up the rows of a CSR matrix, for results in ``dtype``."""
    return np.dtype(dtype if np.diff(weights.indptr).max() <= _MAX_FLOAT32_TERMS else np.float64)


@register_jitable
def compute_term(weight: float, value: float, squared: bool, scale: float) -> float:
    """One member's term in a weighted sum of squared distances."""
    x = value * scale
    return weight * (x if squared else x * x)


@register_jitable
def sum_members(
    values: Array, members: Array, weights: Array, column: int, squared: bool, scale: float
) -> float:
    """One combination's weighted sum of squared distances to one object, in float64."""
    total = 0.0
    for k in range(len(members)):
        total += compute_term(weights[k], values[members[k], column], squared, scale)
    return total
