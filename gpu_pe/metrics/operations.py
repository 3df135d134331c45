"""The few operations, beyond ``+ - * / == <= abs``, in which formulas are written.

A formula is generic over its number type. Numba compiles it for GPU scalars and for CPU vector
registers, and the formulas of a reduction also run on NumPy arrays.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

FORMULAS: list[Callable[..., Any]] = []


def register_formula[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a function as one that compiled kernels may call."""
    FORMULAS.append(function)
    return function


def cast_like(number: Any, value: Any) -> Any:
    """``value`` in the type of ``number``. A bare constant would turn float32 into float64."""
    return number.dtype.type(value)


def as_unsigned(index: int) -> int:
    """An index that is not negative. This removes the wraparound check in GPU kernels."""
    return index


def fma(a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, in one instruction where there is one."""
    return a * b + c


def minimum(a: Any, b: Any) -> Any:
    return np.minimum(a, b)


def maximum(a: Any, b: Any) -> Any:
    return np.maximum(a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


def sqrt(a: Any) -> Any:
    return np.sqrt(a)


def log1p(a: Any) -> Any:
    return np.log1p(a)
