"""A vector register as a Numba type, for loops that LLVM does not vectorize well by itself.

Arrays are addressed by element offset from their first item, with no bounds check. Any processor
runs this code: LLVM splits vectors that its registers cannot hold.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model
from numba.np.arrayobj import populate_array

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
REGISTER_COUNT = 32 if "+avx512f" in _FEATURES or "+sse" not in _FEATURES else 16
MAX_LANES = 16

_INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    @classmethod
    def from_dtype(cls, dtype: Any) -> "Vector":
        """One register of float32 for float32, and of float64 for any other number."""
        dtype = dtype if dtype == types.float32 else types.float64
        return cls(dtype, 8 * REGISTER_BYTES // dtype.bitwidth)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _get_address(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, lanes: int
) -> Any:
    first = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    element = context.get_data_type(array_type.dtype)
    return builder.bitcast(first, ir.VectorType(element, lanes).as_pointer())


def _make_indices(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_INT, len(values)), values)


def broadcast_scalar(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, _make_indices([0] * lanes))


def _call_intrinsic(builder: Any, name: str, result: Any, args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _get_type_suffix(dtype: Any, lanes: int) -> str:
    return f"v{lanes}{'f' if isinstance(dtype, types.Float) else 'i'}{dtype.bitwidth}"


@intrinsic
def get_lane_count(typing: Any, array: Any) -> Any:
    """How many of an array's numbers one load takes. A constant to the compiler."""
    lanes = Vector.from_dtype(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, lanes)


@intrinsic
def allocate_on_stack(typing: Any, like: Any, size: Any) -> Any:
    """An uninitialized float array of constant ``size``, which LLVM may keep in registers."""
    array_type = types.Array(Vector.from_dtype(like.dtype).dtype, 1, "C")
    if not isinstance(size, types.IntegerLiteral):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            data = builder.alloca(context.get_data_type(array_type.dtype), size.literal_value)
        data.align = REGISTER_BYTES
        array = context.make_array(array_type)(context, builder)
        itemsize = context.get_constant(types.intp, array_type.dtype.bitwidth // 8)
        populate_array(array, data, [args[1]], [itemsize], itemsize, None)
        return array._getvalue()

    return array_type(like, size), generate_code


def _make_load(array: Any, vector: Vector) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, out = vector.lanes, context.get_value_type(vector)
        address = _get_address(context, builder, array, args[0], args[1], lanes)
        stored = ir.VectorType(context.get_data_type(array.dtype), lanes)
        is_full = builder.icmp_signed(">=", args[2], args[2].type(lanes))
        with builder.if_else(is_full, likely=True) as (then, otherwise):
            with then:
                branches = [(builder.load(address, align=1), builder.block)]
            with otherwise:
                limit = broadcast_scalar(builder, builder.trunc(args[2], _INT), lanes)
                mask = builder.icmp_signed("<", _make_indices(range(lanes)), limit)
                name = f"llvm.masked.load.{_get_type_suffix(array.dtype, lanes)}.p0"
                part = _call_intrinsic(
                    builder, name, stored, [address, _INT(1), mask, stored(None)]
                )
                branches.append((part, builder.block))
        value = builder.phi(stored)
        for branch in branches:
            value.add_incoming(*branch)
        if isinstance(array.dtype, types.Float):
            return builder.fpext(value, out)  # returns a value of that type unchanged
        return (builder.sitofp if array.dtype.signed else builder.uitofp)(value, out)

    return generate_code


@intrinsic
def load(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Floats from ``array[offset:]``. Lanes from ``count`` on are zero, and are not read."""
    vector = Vector.from_dtype(array.dtype)
    return vector(array, types.intp, types.intp), _make_load(array, vector)


@intrinsic
def load_like(typing: Any, array: Any, offset: Any, count: Any, like: Any) -> Any:
    """``load`` into one register of the float dtype of the array ``like``, which may be wider."""
    vector = Vector.from_dtype(like.dtype)
    return vector(array, types.intp, types.intp, like), _make_load(array, vector)


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _get_address(context, builder, array, args[0], args[1], vector.lanes)
        builder.store(args[2], address, align=1)

    return (
        (types.void(array, types.intp, vector), generate_code)
        if array.dtype == vector.dtype
        else None
    )


@intrinsic
def add_to(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _get_address(context, builder, array, args[0], args[1], vector.lanes)
        builder.store(builder.fadd(builder.load(address, align=1), args[2]), address, align=1)

    return (
        (types.void(array, types.intp, vector), generate_code)
        if array.dtype == vector.dtype
        else None
    )


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Prefetch a cache line into the L2 cache. Safe outside the array."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        item = _get_address(context, builder, array, args[0], args[1], 1)
        address = builder.bitcast(item, cgutils.voidptr_t)
        read, second_level, data = _INT(0), _INT(2), _INT(1)
        _call_intrinsic(
            builder, "llvm.prefetch.p0", ir.VoidType(), [address, read, second_level, data]
        )

    return types.void(array, types.intp), generate_code


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    """One float in every lane."""
    vector = Vector.from_dtype(scalar)
    return vector(scalar), lambda _, builder, __, args: broadcast_scalar(
        builder, args[0], vector.lanes
    )


@intrinsic
def splat_like(typing: Any, vector: Any, scalar: Any) -> Any:
    """One number in every lane of a vector of this type."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast_scalar(builder, args[1], vector.lanes)

    return vector(vector, vector.dtype), generate_code


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, rounded once where the processor can."""
    name = f"llvm.fmuladd.{_get_type_suffix(a.dtype, a.lanes)}"
    return a(a, a, a), lambda context, builder, _, args: _call_intrinsic(
        builder, name, args[0].type, args
    )


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger of each pair of lanes; ``a`` where ``b`` is NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compare = builder.fcmp_ordered if isinstance(a.dtype, types.Float) else builder.icmp_signed
        return builder.select(compare(">", args[1], args[0]), args[1], args[0])

    return a(a, a), generate_code


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        while half := total.type.count // 2:
            masks = _make_indices(range(half)), _make_indices(range(half, 2 * half))
            total = builder.fadd(*(builder.shuffle_vector(total, total, mask) for mask in masks))
        return builder.extract_element(total, _INT(0))

    return vector.dtype(vector), generate_code


@intrinsic
def store_transposed(typing: Any, array: Any, offset: Any, pitch: Any, square: Any) -> Any:
    """Write the columns of ``square``, lanes x lanes floats, as rows ``pitch`` apart."""
    lanes = Vector.from_dtype(square.dtype).lanes

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, first, step, source = args
        rows = [
            builder.load(
                _get_address(context, builder, square, source, first.type(r), lanes), align=1
            )
            for r in range(0, lanes * lanes, lanes)
        ]
        # Each step is one instruction: perfect shuffles of the 16-byte groups, then within them.
        group_size = 128 // square.dtype.bitwidth
        groups = np.arange(2 * lanes).reshape(2, -1, group_size)
        across = groups.swapaxes(0, 1).reshape(2, lanes)
        within = groups.reshape(2, -1, 2, group_size // 2).transpose(2, 1, 3, 0).reshape(2, lanes)
        indices = np.arange(lanes).reshape(-1, group_size)
        for masks, subsets in (across, indices.T), (within, indices):
            for subset in subsets.tolist() * (subsets.shape[1].bit_length() - 1):
                shuffled = [
                    builder.shuffle_vector(rows[upper], rows[lower], _make_indices(mask))
                    for upper, lower in zip(subset, subset[len(subset) // 2 :], strict=False)
                    for mask in masks.tolist()
                ]
                for r, row in zip(subset, shuffled, strict=True):
                    rows[r] = row
        for r, row in enumerate(rows):
            offset = builder.add(first, builder.mul(step, first.type(r)))
            builder.store(
                row, _get_address(context, builder, array, target, offset, lanes), align=1
            )

    return types.void(array, types.intp, types.intp, square), generate_code


@intrinsic
def round_down_to_power_of_two(typing: Any, a: Any) -> Any:
    """The power of two at or below ``abs(a)``; zero if ``a`` is subnormal."""
    info = np.finfo(a.dtype.name)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.VectorType(ir.IntType(info.bits), a.lanes)
        exponent = bits([(2**info.nexp - 1) << info.nmant] * a.lanes)
        return builder.bitcast(builder.and_(builder.bitcast(args[0], bits), exponent), args[0].type)

    return a(a), generate_code


def _make_llvm_emitter(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *args: Any) -> Any:
        vector_type = args[0].type
        return _call_intrinsic(
            builder,
            f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}",
            vector_type,
            args,
        )

    return emit


def _make_arithmetic_emitter(name: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        instruction = name if isinstance(a.type.element, ir.IntType) else f"f{name}"
        return getattr(builder, instruction)(a, b)

    return emit


def _register_unary(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    @intrinsic
    def apply(typing: Any, a: Any) -> Any:
        return a(a), lambda context, builder, _, args: emit(builder, *args)

    @overload(function)
    def _(a: Any) -> Any:
        def implementation(a: Any) -> Any:
            return apply(a)

        return implementation if isinstance(a, Vector) else None


def _register_binary(
    function: Callable[..., Any], emit: Callable[..., Any], *, mask: bool = False
) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        result = Vector(types.boolean, a.lanes) if mask else a
        return result(a, a), lambda context, builder, _, args: emit(builder, *args)

    @overload(function)
    def _(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if isinstance(a, Vector) and a == b else None


_register_unary(abs, _make_llvm_emitter("fabs"))
_register_unary(math.sqrt, _make_llvm_emitter("sqrt"))
_register_unary(operator.neg, ir.IRBuilder.fneg)
_register_binary(operator.add, _make_arithmetic_emitter("add"))
_register_binary(operator.sub, _make_arithmetic_emitter("sub"))
_register_binary(operator.mul, _make_arithmetic_emitter("mul"))
_register_binary(math.copysign, _make_llvm_emitter("copysign"))
_register_binary(operator.truediv, ir.IRBuilder.fdiv)
_register_binary(operator.and_, ir.IRBuilder.and_)
_register_binary(operator.or_, ir.IRBuilder.or_)
_register_binary(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), mask=True)
_register_binary(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), mask=True)
_register_binary(operator.ne, lambda builder, a, b: builder.fcmp_unordered("!=", a, b), mask=True)
_register_binary(operator.le, lambda builder, a, b: builder.fcmp_ordered("<=", a, b), mask=True)
