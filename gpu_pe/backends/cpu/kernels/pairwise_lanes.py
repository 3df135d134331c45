"""Numba types that vectorize a scalar formula across pairs, one or two registers wide."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gpu_pe.backends.cpu.kernels import lanes, simd
from gpu_pe.backends.cpu.kernels.simd import REGISTER_BYTES, Vector
from gpu_pe.backends.formulas import register_operation
from gpu_pe.metrics import operations

LANE_BYTES = 2 * REGISTER_BYTES  # two independent chains hide the latency of a recurrence


class Pointer(types.Type):
    """A pointer to vectors or scalars, with no bounds check. On the stack it has a ``len``."""

    def __init__(self, item: Any, count: int = 0) -> None:
        self.item, self.count = item, count
        super().__init__(f"Pointer({item}, {count})")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        item_type = manager.lookup(pointer.item).get_value_type()
        super().__init__(manager, pointer, item_type.as_pointer())


def _build_array_pointer(pointer: Pointer, array: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.gep(builder.bitcast(data, context.get_value_type(pointer)), [args[1]])

    return pointer(array, types.intp), generate_code


def _define_vector_pointer(byte_count: int) -> Any:
    @intrinsic
    def get_pointer(typing: Any, array: Any, start: Any) -> Any:
        """A C-contiguous array as consecutive vectors, from index ``start``."""
        vector = Vector(array.dtype, 8 * byte_count // array.dtype.bitwidth)
        return _build_array_pointer(Pointer(vector), array)

    return get_pointer


get_vector_pointer = _define_vector_pointer(LANE_BYTES)
get_register_pointer = _define_vector_pointer(REGISTER_BYTES)


@intrinsic
def get_scalar_pointer(typing: Any, array: Any, start: Any) -> Any:
    return _build_array_pointer(Pointer(array.dtype), array)


@intrinsic(prefer_literal=True)
def allocate_registers(typing: Any, prototype: Any, count: Any) -> Any:
    """A stack array of ``count`` (a literal) values of the type of ``prototype``."""
    pointer = Pointer(types.unliteral(prototype), count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = ir.ArrayType(context.get_value_type(pointer.item), pointer.count)
        return builder.bitcast(cgutils.alloca_once(builder, array), context.get_value_type(pointer))

    return pointer(prototype, count), generate_code


def _define_builtin(function: Any, result: Callable[..., Any], *kinds: Any) -> Callable[..., Any]:
    """Implement ``function`` on arguments of these kinds by ``emit(builder, *values)``."""

    def infer_type(*arguments: Any) -> Any:
        matches = len(arguments) == len(kinds) and all(map(isinstance, arguments, kinds))
        return result(*arguments) if matches else None

    # Numba reads the signature, and rejects ``*args``.
    typers = [
        lambda a: infer_type(a),
        lambda a, b: infer_type(a, b),
        lambda a, b, c: infer_type(a, b, c),
    ]
    type_callable(function)(lambda context: typers[len(kinds) - 1])
    return lower_builtin(function, *kinds)


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.intp)])


@_define_builtin(len, lambda pointer: types.intp, Pointer)
def _emit_len(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.get_constant(types.intp, signature.args[0].count)


@_define_builtin(operator.getitem, lambda pointer, index: pointer.item, Pointer, types.Integer)
def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_emit_address(context, builder, signature, args), align=1)


@_define_builtin(operator.setitem, lambda *_: types.none, Pointer, types.Integer, types.Type)
def _emit_store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].item)
    builder.store(value, _emit_address(context, builder, signature, args), align=1)
    return context.get_dummy_value()


def _make_constant(vector_type: Any, value: float) -> Any:
    return vector_type([value] * vector_type.count)


def _emit_log1p(builder: Any, a: Any) -> Any:
    """For a > -1. With 1 + a = 2^e m, and m within a factor sqrt(2) of 1, log m is a series."""
    one = _make_constant(a.type, 1.0)
    info = np.finfo(np.float32 if isinstance(a.type.element, ir.FloatType) else np.float64)
    integers = ir.VectorType(ir.IntType(info.bits), a.type.count)
    bits = builder.bitcast(builder.fadd(a, one), integers)
    lower_bound_bits = int(np.array(math.sqrt(0.5), info.dtype).view(f"i{info.bits // 8}"))
    shift = _make_constant(bits.type, info.nmant)
    e = builder.ashr(builder.sub(bits, _make_constant(bits.type, lower_bound_bits)), shift)
    m = builder.bitcast(builder.sub(bits, builder.shl(e, shift)), a.type)
    f = builder.select(builder.icmp_signed("==", e, bits.type(None)), a, builder.fsub(m, one))
    z = builder.fdiv(f, builder.fadd(f, _make_constant(a.type, 2.0)))
    square, terms = builder.fmul(z, z), info.nmant // 5  # each term is 5 bits below the last
    series = _make_constant(a.type, 2 / (2 * terms + 1))
    for k in reversed(range(terms)):
        product = builder.fmul(series, square, flags=["contract"])
        series = builder.fadd(product, _make_constant(a.type, 2 / (2 * k + 1)), flags=["contract"])
    power = builder.sitofp(builder.trunc(e, ir.VectorType(ir.IntType(32), a.type.count)), a.type)
    log_power = builder.fmul(power, _make_constant(a.type, math.log(2)))
    return builder.fadd(builder.fmul(z, series), log_power)


@intrinsic
def _compute_log1p(typing: Any, a: Any) -> Any:
    return a(a), lambda context, builder, _, args: _emit_log1p(builder, *args)


@intrinsic
def _select_minimum(typing: Any, a: Any, b: Any) -> Any:
    """For floats and unsigned integers."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_float = isinstance(a.dtype, types.Float)
        compare = builder.fcmp_ordered if is_float else builder.icmp_unsigned
        return builder.select(compare("<", *args), *args)

    return a(a, a), generate_code


@intrinsic
def _compare_equal(typing: Any, a: Any, b: Any) -> Any:
    mask = Vector(types.boolean, a.lanes)
    return mask(a, a), lambda context, builder, _, args: builder.fcmp_ordered("==", *args)


_register_on_vectors = partial(register_operation, Vector)
_register_on_vectors(operator.eq, lambda a, b: _compare_equal(a, b))
_register_on_vectors(operations.cast_like, lambda vector, value: simd.splat_like(vector, value))
_register_on_vectors(operations.fma, lambda a, b, c: simd.fma(a, b, c))
_register_on_vectors(operations.minimum, lambda a, b: _select_minimum(a, b))
_register_on_vectors(operations.maximum, lambda a, b: simd.maximum(a, b))
_register_on_vectors(operations.where, lambda condition, a, b: lanes.select(condition, a, b))
_register_on_vectors(operations.sqrt, lambda a: math.sqrt(a))
_register_on_vectors(operations.log1p, lambda a: _compute_log1p(a))
