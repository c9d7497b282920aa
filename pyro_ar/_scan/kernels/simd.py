"""A vector of hidden units as a Numba value, so that kernels decide what stays in registers.

A vector spans four machine registers. LLVM lowers it to whatever the processor has.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

# Numba keys its disk cache by the same feature string, so a cached kernel has the right width.
BYTES = 256 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 128
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FUSE = ("contract",)  # lets LLVM make one instruction of a product and a sum


class Vector(types.Type):
    """The Numba type of ``BYTES`` bytes of floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.bits = dtype, dtype.bitwidth
        self.lanes = 8 * BYTES // self.bits
        super().__init__(f"Vector({dtype})")

    @property
    def suffix(self) -> str:
        return f"v{self.lanes}f{self.bits}"


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, lanes), None))


def _address(context: Any, builder: Any, kind: Any, array: Any, index: list[Any]) -> Any:
    view = context.make_array(kind)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, kind, view, index)
    return builder.bitcast(pointer, context.get_value_type(Vector(kind.dtype)).as_pointer())


def _inside(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> tuple[Any, Any]:
    """Whether a vector at ``start`` lies wholly inside a row, and the mask of lanes that do."""
    lanes = Vector(kind.dtype).lanes
    width = builder.extract_value(context.make_array(kind)(context, builder, array).shape, 1)
    left = builder.sub(width, start)
    lane = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    mask = builder.icmp_signed("<", lane, _splat(builder, builder.trunc(left, _I32), lanes))
    return builder.icmp_signed(">=", left, _I64(lanes)), mask


def _masked(builder: Any, vector: Vector, address: Any, mask: Any) -> Any:
    """Read the lanes in ``mask``, and take zeros for the others."""
    zero = ir.Constant(address.type.pointee, None)
    return _call(
        builder, f"llvm.masked.load.{vector.suffix}.p0", zero.type, address, _I32(1), mask, zero
    )


def _entry(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> Any:
    """The address of a row of a scratch array, whose stride is known when compiling."""
    return builder.gep(_address(context, builder, kind, array, [_I64(0), _I64(0)]), [row])


@intrinsic
def lanes(_: Any, like: Any) -> Any:
    """How many numbers of the array ``like`` make a vector, as a constant."""
    return types.int64(like), lambda *_: _I64(Vector(like.dtype).lanes)


@intrinsic
def get(_: Any, scratch: Any, row: Any) -> Any:
    """Row ``row`` of a scratch array, whose rows are one vector wide."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_entry(context, builder, scratch, *args), align=1)

    return Vector(scratch.dtype)(scratch, types.int64), build


@intrinsic
def put(_: Any, scratch: Any, row: Any, vector: Any) -> Any:
    """Write row ``row`` of a scratch array."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _entry(context, builder, scratch, *args[:2]), align=1)

    return types.void(scratch, types.int64, vector), build


@intrinsic
def load(_: Any, matrix: Any, row: Any, start: Any) -> Any:
    """``matrix[row, start : start + lanes]``, with zeros past the end of the row."""
    vector = Vector(matrix.dtype)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _address(context, builder, matrix, args[0], list(args[1:]))
        whole, mask = _inside(context, builder, matrix, args[0], args[2])
        result = cgutils.alloca_once(builder, context.get_value_type(vector))
        with builder.if_else(whole, likely=True) as (fast, masked):
            with fast:
                builder.store(builder.load(address, align=1), result)
            with masked:
                builder.store(_masked(builder, vector, address, mask), result)
        return builder.load(result)

    return vector(matrix, types.int64, types.int64), build


@intrinsic
def add(_: Any, matrix: Any, row: Any, start: Any, vector: Any) -> Any:
    """Add to ``matrix[row, start : start + lanes]``, stopping at the end of the row."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _address(context, builder, matrix, args[0], list(args[1:3]))
        whole, mask = _inside(context, builder, matrix, args[0], args[2])
        with builder.if_else(whole, likely=True) as (fast, masked):
            with fast:
                result = builder.fadd(builder.load(address, align=1), args[3], flags=_FUSE)
                builder.store(result, address, align=1)
            with masked:
                result = builder.fadd(_masked(builder, vector, address, mask), args[3], flags=_FUSE)
                name = f"llvm.masked.store.{vector.suffix}.p0"
                _call(builder, name, ir.VoidType(), result, address, _I32(1), mask)

    return types.void(matrix, types.int64, types.int64, vector), build


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, start: Any) -> Any:
    """Ask the cache for what ``load`` will soon read. A prefetch never faults."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _address(context, builder, matrix, args[0], list(args[1:]))
        address = builder.bitcast(address, cgutils.voidptr_t)
        for offset in range(0, BYTES + 1, 64):
            line = builder.gep(address, [_I64(offset)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(matrix, types.int64, types.int64), build


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """A vector of zeros with the dtype of the array ``like``."""
    vector = Vector(like.dtype)
    return vector(like), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        zero = args[0].type.element(-0.0)
        name = f"llvm.vector.reduce.fadd.{vector.suffix}"
        return _call(builder, name, zero.type, zero, args[0], fastmath=("reassoc",))

    return vector.dtype(vector), build


def _pick(builder: Any, left: Any, right: Any, lanes: Iterable[int]) -> Any:
    """Some lanes of two vectors side by side."""
    index = list(lanes)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_I32, len(index)), index))


@intrinsic
def dots(_: Any, sums: Any, weights: Any, scratch: Any, row: Any) -> Any:
    """Add ``weights`` times each of four rows of a scratch array to its own quarter of ``sums``."""
    size = sums.lanes // 4

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def quarters(vector: Any) -> list[Any]:
            return [
                _pick(builder, vector, vector, range(k * size, (k + 1) * size)) for k in range(4)
            ]

        parts, first = quarters(args[0]), _entry(context, builder, scratch, *args[2:])
        for r in range(4):
            own = builder.load(builder.gep(first, [_I64(r)]), align=1)
            for pair in zip(quarters(args[1]), quarters(own), strict=True):
                parts[r] = _call(
                    builder, f"llvm.fmuladd.v{size}f{sums.bits}", parts[r].type, *pair, parts[r]
                )
        low, high = (_pick(builder, parts[k], parts[k + 1], range(2 * size)) for k in (0, 2))
        return _pick(builder, low, high, range(4 * size))

    return sums(sums, weights, scratch, types.int64), build


@intrinsic
def totals(_: Any, left: Any, right: Any) -> Any:
    """The sum of each quarter of two vectors: eight numbers."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, size = _pick(builder, args[0], args[1], range(2 * left.lanes)), left.lanes // 4
        while size := size // 2:
            halves = (
                _pick(builder, sums, sums, (k for k in range(16 * size) if k // size % 2 == half))
                for half in (0, 1)
            )
            sums = builder.fadd(*halves)
        scalars = [builder.extract_element(sums, _I32(k)) for k in range(8)]
        return context.make_tuple(builder, signature.return_type, scalars)

    return types.UniTuple(left.dtype, 8)(left, right), build


@intrinsic
def gate(_: Any, condition: Any, vector: Any) -> Any:
    """``vector``, with zeros where ``condition <= 0``. A NaN condition lets it through."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        zero = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered("<=", args[0], zero), zero, args[1])

    return vector(condition, vector), build


@intrinsic
def decay(_: Any, vector: Any) -> Any:
    """exp(-x) to rounding error, as a whole power of 2 times a polynomial in the remainder.

    The argument is clamped where a sigmoid is flat, which also keeps subnormal numbers out.
    """
    degree, limit, mantissa, bias = (5, 42, 23, 127) if vector.bits == 32 else (11, 140, 52, 1023)
    fitted = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[-0.5, 0.5])
    coefficients = fitted.convert(kind=np.polynomial.Polynomial).coef

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        x = args[0]
        integers = ir.VectorType(ir.IntType(vector.bits), vector.lanes)

        def constant(value: float) -> Any:
            return _splat(builder, x.type.element(float(value)), vector.lanes)

        def multiply_add(*operands: Any) -> Any:
            return _call(builder, f"llvm.fmuladd.{vector.suffix}", x.type, *operands)

        for side, bound in ((">", constant(limit)), ("<", constant(-limit))):
            x = builder.select(builder.fcmp_ordered(side, x, bound), bound, x)
        # Adding magic rounds to a whole number, and leaves it, biased, in the lowest bits.
        rate, magic = constant(-math.log2(math.e)), constant(1.5 * 2**mantissa + bias)
        rounded = multiply_add(x, rate, magic)
        remainder = multiply_add(x, rate, builder.fsub(magic, rounded))
        shift = _splat(builder, integers.element(mantissa), vector.lanes)
        power = builder.bitcast(builder.shl(builder.bitcast(rounded, integers), shift), x.type)
        result = constant(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = multiply_add(result, remainder, constant(coefficient))
        return builder.fmul(result, power, flags=_FUSE)

    return vector(vector), build


def _arithmetic(symbol: Callable[..., Any], instruction: str) -> None:
    """Define an operator between two vectors, or a vector and a scalar."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = [
                arg
                if isinstance(kind, Vector)
                else _splat(builder, context.cast(builder, arg, kind, vector.dtype), vector.lanes)
                for arg, kind in zip(args, signature.args, strict=True)
            ]
            return getattr(builder, instruction)(*operands, flags=_FUSE)

        return vector(left, right), build

    @overload(symbol, inline="never")
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba wants the signature used below
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)
        return None


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")
