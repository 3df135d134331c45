"""Registers the formulas of ``gpu_pe.metrics`` with Numba, for the CPU and for CUDA."""

import functools
import inspect
import math
import pickle
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.serialize import dumps
from numba.extending import overload

from gpu_pe.metrics import operations
from gpu_pe.metrics.function import Function

_INLINE = {"forceinline": True}  # otherwise the register arrays stay in memory


def register_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a plain function callable from kernels. Constant arguments are compiled into it."""
    overload(function, _INLINE, strict=False, prefer_literal=True)(lambda *_: function)
    return function


def register_operation(
    kind: Any, operation: Callable[..., Any], implementation: Callable[..., Any]
) -> None:
    """Implement ``operation`` in kernels for a first argument of the Numba type ``kind``."""

    def select_implementation(*arguments: Any) -> Any:
        return implementation if isinstance(arguments[0], kind) else None

    overload(operation, _INLINE, strict=False)(select_implementation)


for _formula in operations.FORMULAS:
    register_inline(_formula)
_register_scalar_operation = functools.partial(register_operation, types.Number | types.Boolean)
_register_scalar_operation(operations.cast_like, lambda number, value: type(number)(value))
_register_scalar_operation(operations.as_unsigned, lambda index: types.uint32(index))
_register_scalar_operation(operations.fma, operations.fma)
_register_scalar_operation(operations.minimum, lambda a, b: min(a, b))
_register_scalar_operation(operations.maximum, lambda a, b: max(a, b))
_register_scalar_operation(operations.where, lambda condition, a, b: a if condition else b)
_register_scalar_operation(operations.sqrt, lambda a: math.sqrt(a))
_register_scalar_operation(operations.log1p, lambda a: math.log1p(a))


@register_inline
def count_required_steps(lengths: Any, group: int, diagonal_offset: int, i: int) -> int:
    """The maximum length in ``group`` among the columns that row ``i`` requires."""
    return lengths[group, max(0, i + 1 - diagonal_offset - group * lengths.shape[1])]


def cache_by_function(build: Callable[[Function], Any]) -> Callable[[Function], Any]:
    """Reuse ``build(metric)`` until the function or a variable that it reads has changed."""
    cache: dict[Any, Any] = {}

    def get_kernel(metric: Function) -> Any:
        variables = inspect.getclosurevars(metric.function)
        try:
            key = metric.function.__code__, dumps((variables.nonlocals, variables.globals))
        except (TypeError, pickle.PicklingError):  # changes to the variables would be undetectable
            return build(metric)
        if key not in cache:
            if len(cache) >= 32:
                cache.clear()
            cache[key] = build(metric)
        return cache[key]

    return get_kernel
