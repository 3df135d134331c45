"""Scalar code run on one problem in each lane of a register: masks replace branches."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_pe.backends.cpu.kernels.simd import REGISTER_BYTES, Vector, broadcast_scalar
from gpu_pe.backends.cpu.layout import CACHE_LINE_BYTES


def count_lanes(dtype: np.dtype) -> int:
    return REGISTER_BYTES // dtype.itemsize


def _get_row_type(dtype: Any) -> Vector:
    """A cache line. Where that is several registers, their dependency chains overlap."""
    return Vector(dtype, 8 * CACHE_LINE_BYTES // dtype.bitwidth)


@intrinsic
def splat_row(typing: Any, scalar: Any) -> Any:
    """One float in every lane of a row."""
    row = _get_row_type(scalar)
    return row(scalar), lambda _, builder, __, args: broadcast_scalar(builder, args[0], row.lanes)


def _get_row_address(context: Any, builder: Any, array: Any, args: Any) -> Any:
    data = context.make_array(array)(context, builder, args[0]).data
    row = context.get_value_type(_get_row_type(array.dtype))
    return builder.gep(builder.bitcast(data, row.as_pointer()), [args[1]], inbounds=True)


@intrinsic
def load_row(typing: Any, array: Any, row: Any) -> Any:
    """One row of a C-contiguous array of shape (count, lanes)."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_row_address(context, builder, array, args), align=1)

    return _get_row_type(array.dtype)(array, types.intp), generate_code


@intrinsic
def store_row(typing: Any, array: Any, row: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_row_address(context, builder, array, args), align=1)

    return types.void(array, types.intp, _get_row_type(array.dtype)), generate_code


@intrinsic
def select(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    return a(mask, a, a), lambda context, builder, _, args: builder.select(*args)


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.IntType(mask.lanes)
        return builder.icmp_unsigned("!=", builder.bitcast(args[0], bits), bits(0))

    return types.boolean(mask), generate_code
