"""A SIMD vector of 16 float32 lanes for Numba, built from LLVM intrinsics.

Numba has no bf16 type, and auto-vectorizes short loops over channels poorly. An array of uint16
holds the bits of bf16 values. Vectors support `+`, `-` and `*`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its annotations would have callers pass the typing context

LANE_COUNT = 16
ALIGNMENT_BYTES = 2  # of a bf16 element, which is all that an arbitrary offset guarantees


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_INT32 = ir.IntType(32)
_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_BF16_VECTOR = ir.VectorType(_BFloatType(), LANE_COUNT)
_INT32_VECTOR = ir.VectorType(_INT32, LANE_COUNT)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), LANE_COUNT)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT32_VECTOR)


@intrinsic
def load_vector(_typing_context: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load `array[offset:offset + count]`, truncated or zero-padded to `LANE_COUNT` lanes."""
    storage_type, type_suffix = _get_storage_type(array)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        stack_slot = cgutils.alloca_once(builder, storage_type)

        def emit_full_load(pointer: Any) -> None:
            builder.store(builder.load(pointer, align=ALIGNMENT_BYTES), stack_slot)

        def emit_masked_load(pointer: Any, mask: Any) -> None:
            name = f"llvm.masked.load.{type_suffix}.p0"
            zeros = storage_type(None)
            operands = (pointer, _INT32(ALIGNMENT_BYTES), mask, zeros)
            builder.store(_emit_call(builder, name, storage_type, *operands), stack_slot)

        _emit_access(context, builder, array, arguments, emit_full_load, emit_masked_load)
        loaded = builder.load(stack_slot)
        if storage_type is _FLOAT32_VECTOR:
            return loaded
        # A bf16 value is the upper half of a float32.
        float_bits = builder.shl(builder.zext(loaded, _INT32_VECTOR), _INT32_VECTOR(16))
        return builder.bitcast(float_bits, _FLOAT32_VECTOR)

    return VECTOR(array, types.int64, types.int64), generate_code


@intrinsic
def store_vector(_typing_context: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Store the first `count` lanes of `vector` at `array[offset]`. bf16 needs AVX-512 BF16."""
    storage_type, type_suffix = _get_storage_type(array)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        value = arguments[3]
        if storage_type is not _FLOAT32_VECTOR:
            value = builder.bitcast(builder.fptrunc(value, _BF16_VECTOR), storage_type)

        def emit_full_store(pointer: Any) -> None:
            builder.store(value, pointer, ALIGNMENT_BYTES)

        def emit_masked_store(pointer: Any, mask: Any) -> None:
            name = f"llvm.masked.store.{type_suffix}.p0"
            _emit_call(builder, name, ir.VoidType(), value, pointer, _INT32(ALIGNMENT_BYTES), mask)

        _emit_access(context, builder, array, arguments, emit_full_store, emit_masked_store)

    return types.none(array, types.int64, types.int64, VECTOR), generate_code


@intrinsic
def broadcast_scalar(_typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, _FLOAT32_VECTOR, arguments[0])

    return VECTOR(types.float32), generate_code


@intrinsic
def reduce_sum(_typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, in an unspecified order."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        identity = ir.FloatType()(-0.0)
        name = f"llvm.vector.reduce.fadd.v{LANE_COUNT}f32"
        result = _emit_call(builder, name, identity.type, identity, arguments[0])
        result.fastmath.add("reassoc")
        return result

    return types.float32(VECTOR), generate_code


@intrinsic
def select_if_less(_typing_context: Any, vector: Any, limit: Any, less: Any, otherwise: Any) -> Any:
    """Return `less` in the lanes where `vector < limit`, and `otherwise` in the rest and at NaN."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values, limit_value, less_values, other_values = arguments
        limits = _emit_broadcast(builder, _FLOAT32_VECTOR, limit_value)
        return builder.select(builder.fcmp_ordered("<", values, limits), less_values, other_values)

    return VECTOR(VECTOR, types.float32, VECTOR, VECTOR), generate_code


def _get_storage_type(array_type: Any) -> tuple[Any, str]:
    """Return the LLVM vector type of an array's elements, and its suffix in intrinsics' names."""
    if array_type.dtype == types.float32:
        return _FLOAT32_VECTOR, f"v{LANE_COUNT}f32"
    return _INT16_VECTOR, f"v{LANE_COUNT}i16"


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def _emit_broadcast(builder: Any, vector_type: Any, value: Any) -> Any:
    first_lane = builder.insert_element(vector_type(None), value, _INT32(0))
    return builder.shuffle_vector(first_lane, vector_type(None), _INT32_VECTOR(None))


def _emit_access(
    context: Any,
    builder: Any,
    array_type: Any,
    arguments: Any,
    emit_full: Callable[[Any], None],
    emit_masked: Callable[[Any, Any], None],
) -> None:
    """Branch on the element count, since a masked load runs at half the speed of a full one."""
    array, offset, count = arguments[:3]
    data_pointer = context.make_array(array_type)(context, builder, array).data
    pointer = builder.gep(data_pointer, [offset])
    storage_type, _ = _get_storage_type(array_type)
    is_full = builder.icmp_signed(">=", count, count.type(LANE_COUNT))
    with builder.if_else(is_full, likely=True) as (full_branch, masked_branch):
        with full_branch:
            emit_full(builder.bitcast(pointer, storage_type.as_pointer()))
        with masked_branch:
            counts = _emit_broadcast(builder, _INT32_VECTOR, builder.trunc(count, _INT32))
            lane_indices = _INT32_VECTOR(list(range(LANE_COUNT)))
            emit_masked(pointer, builder.icmp_signed("<", lane_indices, counts))


def _register_operator(python_operator: Any, instruction: str) -> None:
    """Implement `python_operator` for two vectors by an LLVM `instruction` that may be fused."""

    @intrinsic
    def apply_instruction(_typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return VECTOR(VECTOR, VECTOR), generate_code

    # Numba requires both signatures to be identical, annotations included.
    @overload(python_operator)
    def select_implementation(left: Any, right: Any) -> Any:
        def apply_operator(left: Any, right: Any) -> Any:
            return apply_instruction(left, right)

        return apply_operator if left == right == VECTOR else None


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
