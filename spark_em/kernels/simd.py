"""A float64 vector type for Numba, so that a kernel controls which values stay in registers.

LLVM's vectorizer does not block a loop for registers, and BLAS cannot center rows on a component's
mean as it reads them. With these operations a kernel does both. They emit portable LLVM vector
instructions; only the widths depend on the processor.

A *register* holds LANES values, and a *strip* holds STRIP_REGISTERS registers, or STRIP values.
`+ - * /` work between vectors and with scalars. Arrays must be contiguous along their last axis.
Only `load_masked` and `store_masked` check for the end of a row; the other loads and stores are for
padded scratch arrays.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_HAS_AVX512 = "+avx512f" in _CPU_FEATURES

LANES = 8 if _HAS_AVX512 else 4
#: Four strips of accumulators fill half of the register file: 32 registers with AVX-512, else 16.
STRIP_REGISTERS = 4 if _HAS_AVX512 else 2
STRIP = LANES * STRIP_REGISTERS

#: The layout of an IEEE 754 float64.
MANTISSA_BITS = 52
EXPONENT_BIAS = 1023
_VALUE_BYTES = 8

_DOUBLE = ir.DoubleType()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)

#: Emits the instructions of a Numba intrinsic.
type Lowering = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]
#: Emits an elementwise operation, given a builder and then its operands.
type _Emitter = Callable[..., ir.Value]


class Vector(Protocol):
    """A register or a strip. Such a value exists only inside a kernel."""

    def __add__(self, other: Vector | float, /) -> Vector: ...
    def __sub__(self, other: Vector | float, /) -> Vector: ...
    def __mul__(self, other: Vector | float, /) -> Vector: ...
    def __truediv__(self, other: Vector | float, /) -> Vector: ...
    def __radd__(self, other: float, /) -> Vector: ...
    def __rsub__(self, other: float, /) -> Vector: ...
    def __rmul__(self, other: float, /) -> Vector: ...
    def __rtruediv__(self, other: float, /) -> Vector: ...


class _VectorType(types.Type):
    """The Numba type of a vector of `width` float64 lanes."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: _VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_DOUBLE, vector.width))


def _shuffle_lanes(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]
) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _broadcast_value(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _INT32(0))
    return _shuffle_lanes(builder, single, single, [0] * width)


def _call_function(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *args: ir.Value
) -> ir.Value:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _sum_lane_groups(builder: ir.IRBuilder, vector: ir.Value, group_count: int) -> ir.Value:
    """Emit the sum of each of `group_count` equal runs of lanes."""
    while vector.type.count > group_count:
        group_size = vector.type.count // group_count
        half_size = group_size // 2
        low_lanes = [lane for lane in range(vector.type.count) if lane % group_size < half_size]
        high_lanes = [lane + half_size for lane in low_lanes]
        low_half = _shuffle_lanes(builder, vector, vector, low_lanes)
        high_half = _shuffle_lanes(builder, vector, vector, high_lanes)
        vector = builder.fadd(low_half, high_half)
    return vector


# Elementwise operations.


def _infer_result_type(*operand_types: types.Type) -> _VectorType | None:
    vector_types = [operand for operand in operand_types if isinstance(operand, _VectorType)]
    if vector_types and all(
        isinstance(operand, _VectorType) or operand == types.float64 for operand in operand_types
    ):
        return vector_types[0]
    return None


def _overload_function(function: Callable[..., object], arity: int, emit: _Emitter) -> None:
    """Define `function` for vectors. `emit` receives the operands broadcast to one width."""

    def lower_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        width = signature.return_type.width
        operands = [_broadcast_value(builder, arg, width) for arg in args]
        return emit(builder, *operands)

    # Numba takes the arity from the typer's parameters.
    typers_by_arity = {
        1: lambda a: _infer_result_type(a),
        2: lambda a, b: _infer_result_type(a, b),
        3: lambda a, b, c: _infer_result_type(a, b, c),
    }
    type_callable(function)(lambda context: typers_by_arity[arity])
    other_operand_types = [types.Any] * (arity - 1)
    lower_builtin(function, _VectorType, *other_operand_types)(lower_call)
    if arity == 2:
        lower_builtin(function, types.Float, _VectorType)(lower_call)


def _define_operation(name: str, arity: int, emit: _Emitter) -> Callable[..., Vector]:
    def reject_python_call(*operands: Vector | float) -> Vector:
        raise TypeError(f"{name} can be called only inside a kernel")

    reject_python_call.__name__ = name
    reject_python_call.__qualname__ = name
    _overload_function(reject_python_call, arity, emit)
    return reject_python_call


def _emit_arithmetic(instruction: str, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    # Fused multiply-add is the only fast-math flag, so NaN and the order of operations are kept.
    return getattr(builder, instruction)(a, b, flags=("contract",))


def _overload_arithmetic() -> None:
    instructions = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
    for name, instruction in instructions.items():
        emit = functools.partial(_emit_arithmetic, instruction)
        _overload_function(getattr(operator, name), 2, emit)
        _overload_function(getattr(operator, f"i{name}"), 2, emit)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_select(builder: ir.IRBuilder, a: ir.Value, limit: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, limit), b, b.type(None))


def _emit_sqrt(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _call_function(builder, f"llvm.sqrt.v{vector.type.count}f64", vector.type, vector)


def _to_bits(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.bitcast(vector, ir.VectorType(_INT64, vector.type.count))


def _emit_shift(instruction: str, builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    bits = _to_bits(builder, vector)
    distance = bits.type([MANTISSA_BITS] * vector.type.count)
    return builder.bitcast(getattr(builder, instruction)(bits, distance), vector.type)


def _emit_or(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.bitcast(builder.or_(_to_bits(builder, a), _to_bits(builder, b)), a.type)


_overload_arithmetic()
#: maximum(a, b): the larger value, or b where a is NaN.
maximum = _define_operation("maximum", 2, _emit_maximum)
#: select_above(a, limit, b): b where a > limit, and zero elsewhere.
select_above = _define_operation("select_above", 3, _emit_select)
sqrt = _define_operation("sqrt", 1, _emit_sqrt)
#: Move the lowest bits of each value into its exponent field.
shift_to_exponent = _define_operation("shift_to_exponent", 1, functools.partial(_emit_shift, "shl"))
#: Move the exponent field of each value into its lowest bits.
extract_exponent = _define_operation("extract_exponent", 1, functools.partial(_emit_shift, "lshr"))
bitwise_or = _define_operation("bitwise_or", 2, _emit_or)


# Reductions and broadcasts.


@intrinsic
def sum_lanes(typing_context: Context, vector: _VectorType) -> tuple[Signature, Lowering]:
    """Return the sum of the lanes of `vector`."""

    def lower_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.extract_element(_sum_lane_groups(builder, args[0], 1), _INT32(0))

    return types.float64(vector), lower_call


@intrinsic
def is_any_above(
    typing_context: Context, vector: _VectorType, limit: types.Float
) -> tuple[Signature, Lowering]:
    """Return whether any lane of `vector` exceeds `limit`."""

    def lower_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        width = args[0].type.count
        is_above = builder.fcmp_ordered(">", args[0], _broadcast_value(builder, args[1], width))
        lane_bits = builder.bitcast(is_above, ir.IntType(width))
        return builder.icmp_unsigned("!=", lane_bits, lane_bits.type(0))

    return types.boolean(vector, types.float64), lower_call


def _define_fill(width: int) -> Callable[[float], Vector]:
    @intrinsic
    def fill_vector(typing_context: Context, value: types.Float) -> tuple[Signature, Lowering]:
        return (
            _VectorType(width)(types.float64),
            lambda context, builder, signature, args: _broadcast_value(builder, args[0], width),
        )

    return fill_vector


#: fill_strip(value), fill_register(value): a vector with `value` in every lane.
fill_strip = _define_fill(STRIP)
fill_register = _define_fill(LANES)


# Loads and stores.


class _Address:
    """The address of `array[index]`, where `args` begins with the array and the index tuple."""

    def __init__(
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> None:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        indices = [
            context.cast(builder, value, value_type, types.intp)
            for value, value_type in zip(
                cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True
            )
        ]
        self.builder = builder
        self._strides = [*cgutils.unpack_tuple(builder, array.strides)[:-1], _INT64(_VALUE_BYTES)]
        row_length = cgutils.unpack_tuple(builder, array.shape)[-1]
        self._remaining_count = builder.sub(row_length, indices[-1])
        self._bytes = builder.bitcast(array.data, cgutils.voidptr_t)
        for index, stride in zip(indices, self._strides, strict=True):
            self._bytes = builder.gep(self._bytes, [builder.mul(index, stride)])

    def to_pointer(self, width: int, row_offset: int = 0) -> ir.Value:
        """Emit a pointer to a vector at this address, or `row_offset` rows after it."""
        pointer = self._bytes
        if row_offset:
            byte_offset = self.builder.mul(self._strides[-2], _INT64(row_offset))
            pointer = self.builder.gep(pointer, [byte_offset])
        return self.builder.bitcast(pointer, ir.VectorType(_DOUBLE, width).as_pointer())

    def load_vector(self, width: int, row_offset: int = 0) -> ir.Value:
        pointer = self.to_pointer(width, row_offset)
        return self.builder.load(pointer, align=_VALUE_BYTES, typ=ir.VectorType(_DOUBLE, width))

    def store_vector(self, vector: ir.Value) -> None:
        self.builder.store(vector, self.to_pointer(vector.type.count), align=_VALUE_BYTES)

    def is_in_bounds(self, width: int) -> ir.Value:
        """Emit whether the row has at least `width` values from this address on."""
        return self.builder.icmp_signed(">=", self._remaining_count, _INT64(width))

    def build_mask(self, width: int) -> ir.Value:
        """Emit the mask of the lanes that lie before the end of the row."""
        lanes = ir.VectorType(_INT64, width)(list(range(width)))
        limit = _broadcast_value(self.builder, self._remaining_count, width)
        return self.builder.icmp_signed("<", lanes, limit)


def _define_load(width: int, emit: Callable[[_Address], ir.Value]) -> Callable[..., Vector]:
    @intrinsic
    def load_vector(
        typing_context: Context, array: types.Array, index: types.BaseTuple
    ) -> tuple[Signature, Lowering]:
        return _VectorType(width)(array, index), lambda *call_site: emit(_Address(*call_site))

    return load_vector


def _define_store(emit: Callable[[_Address, ir.Value], None]) -> Callable[..., None]:
    @intrinsic
    def store_vector(
        typing_context: Context, array: types.Array, index: types.BaseTuple, vector: _VectorType
    ) -> tuple[Signature, Lowering]:
        def lower_call(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> None:
            emit(_Address(context, builder, signature, args), args[2])

        return types.void(array, index, vector), lower_call

    return store_vector


def _emit_masked_load(address: _Address) -> ir.Value:
    builder = address.builder
    strip_type = ir.VectorType(_DOUBLE, STRIP)
    result = cgutils.alloca_once(builder, strip_type)
    with builder.if_else(address.is_in_bounds(STRIP), likely=True) as (in_bounds, at_row_end):
        with in_bounds:
            builder.store(address.load_vector(STRIP), result)
        with at_row_end:
            strip = _call_function(
                builder,
                f"llvm.masked.load.v{STRIP}f64.p0",
                strip_type,
                address.to_pointer(STRIP),
                _INT32(_VALUE_BYTES),
                address.build_mask(STRIP),
                strip_type(None),
            )
            builder.store(strip, result)
    return builder.load(result)


def _emit_masked_store(address: _Address, vector: ir.Value) -> None:
    builder = address.builder
    width = vector.type.count
    with builder.if_else(address.is_in_bounds(width), likely=True) as (in_bounds, at_row_end):
        with in_bounds:
            address.store_vector(vector)
        with at_row_end:
            _call_function(
                builder,
                f"llvm.masked.store.v{width}f64.p0",
                ir.VoidType(),
                vector,
                address.to_pointer(width),
                _INT32(_VALUE_BYTES),
                address.build_mask(width),
            )


def _emit_stacked_load(row_offsets: Sequence[int], address: _Address) -> ir.Value:
    vectors = [address.load_vector(LANES, row_offset) for row_offset in row_offsets]
    while len(vectors) > 1:
        lanes = list(range(2 * vectors[0].type.count))
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_shuffle_lanes(address.builder, low, high, lanes) for low, high in pairs]
    return vectors[0]


def _emit_register_sums(address: _Address, strip: ir.Value) -> None:
    previous = address.load_vector(STRIP_REGISTERS)
    sums = _sum_lane_groups(address.builder, strip, STRIP_REGISTERS)
    address.store_vector(address.builder.fadd(previous, sums))


#: load_masked(array, (i, t)): the strip that starts at array[i, t], with zeros past the row's end.
load_masked = _define_load(STRIP, _emit_masked_load)
load_strip = _define_load(STRIP, lambda address: address.load_vector(STRIP))
load_register = _define_load(LANES, lambda address: address.load_vector(LANES))
#: A strip of one register from each of the STRIP_REGISTERS rows that start at row i.
load_stacked = _define_load(STRIP, functools.partial(_emit_stacked_load, range(STRIP_REGISTERS)))
#: A strip of STRIP_REGISTERS copies of one register.
load_repeated = _define_load(STRIP, functools.partial(_emit_stacked_load, [0] * STRIP_REGISTERS))
#: store_masked(array, (i, t), vector): lanes past the row's end are not written.
store_masked = _define_store(_emit_masked_store)
store_vector = _define_store(_Address.store_vector)
#: Add the sum of each register of a strip to STRIP_REGISTERS consecutive values.
add_register_sums = _define_store(_emit_register_sums)
