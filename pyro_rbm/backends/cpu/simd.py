"""Vector values for numba, so that a kernel says which loops are vectorised and what stays in registers.

A `Vector` is an LLVM vector, which the compiler maps to whatever registers the processor has. Arithmetic
and comparisons work lane by lane, and a scalar operand is broadcast. Loads and stores take a flat index
into a C-contiguous array and check no bounds.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .launch import inline, inner

LANES = 16


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes)
        )


def _integers(values: Iterable[int], bits: int = 32) -> Any:
    numbers = list(values)
    return ir.VectorType(ir.IntType(bits), len(numbers))(numbers)


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, _integers([0] * lanes))


def _broadcast(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return _splat(builder, context.cast(builder, value, given, vector.dtype), vector.lanes)


def _constant(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    kind = arguments[0].type
    signature = ir.FunctionType(kind, [argument.type for argument in arguments])
    full = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full), arguments)


def _operator(function: Any, emit: Callable[[Any, bool, Any, Any], Any], compares: bool = False) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        def typer(left, right):  # type: ignore[no-untyped-def]
            if isinstance(left, Vector):
                return Vector(types.boolean, left.lanes) if compares else left
            return None

        return typer

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, given = signature.args
        right = _broadcast(context, builder, arguments[1], given, vector)
        return emit(builder, isinstance(vector.dtype, types.Float), arguments[0], right)

    for right in (Vector, types.Number):
        lower_builtin(function, Vector, right)(lower)


_operator(operator.add, lambda b, real, x, y: (b.fadd if real else b.add)(x, y))
_operator(operator.sub, lambda b, real, x, y: (b.fsub if real else b.sub)(x, y))
_operator(operator.mul, lambda b, real, x, y: (b.fmul if real else b.mul)(x, y))
_operator(operator.truediv, lambda b, real, x, y: b.fdiv(x, y))
_operator(operator.and_, lambda b, real, x, y: b.and_(x, y))
_operator(operator.xor, lambda b, real, x, y: b.xor(x, y))
_operator(operator.rshift, lambda b, real, x, y: b.lshr(x, y))
_operator(operator.lt, lambda b, real, x, y: b.fcmp_ordered("<", x, y), compares=True)
_operator(operator.gt, lambda b, real, x, y: b.fcmp_ordered(">", x, y), compares=True)
_operator(operator.eq, lambda b, real, x, y: b.fcmp_ordered("==", x, y), compares=True)


def _intrinsic(result: Callable[..., Any], emit: Callable[..., Any], broadcast: bool = False) -> Any:
    """Make `emit(builder, *values)`, which writes LLVM code, a function that kernels can call.

    `result` gives its numba type from the types of up to three arguments. With `broadcast`, a scalar argument
    becomes a vector of that type.
    """

    def define(*given: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if broadcast:
                values = [_broadcast(context, builder, x, t, result(*given)) for x, t in zip(values, given)]
            return emit(builder, *values)

        return result(*given)(*given), lower

    typers = (  # numba counts the arguments in the signature
        lambda typing, x: define(x),
        lambda typing, x, y: define(x, y),
        lambda typing, x, y, z: define(x, y, z),
    )
    return intrinsic(typers[emit.__code__.co_argcount - 2])


def _first_vector(*given: Any) -> Vector:
    return next(kind for kind in given if isinstance(kind, Vector) and kind.dtype != types.boolean)


def _lanewise(emit: Callable[..., Any]) -> Any:
    return _intrinsic(_first_vector, emit, broadcast=True)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        while half := x.type.count // 2:
            halves = (builder.shuffle_vector(x, x, _integers(range(i, i + half))) for i in (0, half))
            x = combine(builder, *halves)
        return builder.extract_element(x, ir.IntType(32)(0))

    return _intrinsic(lambda vector: vector.dtype, emit)


def _larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _nonzero_bits(builder: Any, x: Any) -> Any:
    """An integer whose bit i says that lane i is not zero."""
    mask = builder.fcmp_unordered("!=", x, _constant(x, 0))
    return builder.zext(builder.bitcast(mask, ir.IntType(x.type.count)), ir.IntType(64))


def _counters(builder: Any, first: Any) -> Any:
    """The 64-bit integers from `first` on."""
    return builder.add(_splat(builder, first, LANES), _integers(range(LANES), 64))


full_like = _lanewise(lambda b, like, value: value)
select = _lanewise(lambda b, mask, yes, no: b.select(mask, yes, no))
fma = _lanewise(lambda b, x, y, z: _call(b, "fmuladd", x, y, z))
absolute = _lanewise(lambda b, x: _call(b, "fabs", x))
sqrt = _lanewise(lambda b, x: _call(b, "sqrt", x))
maximum = _lanewise(_larger)
lane_numbers = _lanewise(lambda b, like: like.type(list(range(like.type.count))))
total = _reduction(lambda b, x, y: b.fadd(x, y))
largest = _reduction(_larger)
nonzero_bits = _intrinsic(lambda x: types.int64, _nonzero_bits)
nonzeros = _intrinsic(lambda x: types.int64, lambda b, x: b.ctpop(_nonzero_bits(b, x)))
lowest_bit = _intrinsic(lambda bits: bits, lambda b, bits: b.cttz(bits, cgutils.true_bit))
counters = _intrinsic(lambda first: Vector(types.uint64, LANES), _counters)


@_lanewise
def low_words(builder: Any, like: Any, words: Any) -> Any:
    """The low 32 bits of each lane of `words`, as numbers of the first vector's type."""
    return builder.uitofp(builder.trunc(words, ir.VectorType(ir.IntType(32), LANES)), like.type)


@_lanewise
def lookup(builder: Any, table: Any, index: Any) -> Any:
    """The lanes of `table` that `index` names. LLVM turns this into one permutation."""
    result = table
    for lane in map(ir.IntType(32), range(LANES)):
        chosen = builder.extract_element(table, builder.extract_element(index, lane))
        result = builder.insert_element(result, chosen, lane)
    return result


# Memory


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int) -> Any:
    data, vector = context.make_array(kind)(context, builder, array).data, Vector(kind.dtype, lanes)
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(vector).as_pointer())


def _loader(lanes: int) -> Any:
    @intrinsic
    def load(typing, array, index):  # type: ignore[no-untyped-def]
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(_address(context, builder, array, values[0], values[1], lanes), align=1)

        return Vector(array.dtype, lanes)(array, types.intp), emit

    return load


load, load_wide = _loader(LANES), _loader(4 * LANES)


@intrinsic
def store(typing, array, index, vector):  # type: ignore[no-untyped-def]
    """Write a vector, converted to the array's type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, kind = values[2], context.get_value_type(Vector(array.dtype, vector.lanes))
        if isinstance(array.dtype, types.Integer):
            x = builder.trunc(builder.fptosi(x, ir.VectorType(ir.IntType(32), vector.lanes)), kind)
        builder.store(x, _address(context, builder, array, values[0], values[1], vector.lanes), align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def _transpose_square(typing, source, at, stride, target, to, step):  # type: ignore[no-untyped-def]
    """Transpose LANES × LANES numbers, in rows `stride` apart from `source[at]`, to rows `step` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def rows(kind: Any, array: Any, first: Any, apart: Any) -> list[Any]:
            places = (builder.add(first, builder.mul(apart, apart.type(i))) for i in range(LANES))
            return [_address(context, builder, kind, array, place, LANES) for place in places]

        half, square = LANES // 2, [builder.load(row, align=1) for row in rows(source, *values[:3])]
        zips = [_integers(start + i // 2 + i % 2 * LANES for i in range(LANES)) for start in (0, half)]
        for _ in range(
            LANES.bit_length() - 1
        ):  # each round of interleaving rotates the bits of (row, column)
            pairs = zip(square[:half], square[half:])
            square = [builder.shuffle_vector(x, y, picks) for x, y in pairs for picks in zips]
        for x, row in zip(square, rows(target, *values[3:])):
            builder.store(x, row, align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@inner
def transpose(source: Any, left: int, target: Any, rows: int, columns: int) -> None:
    """`target[:columns, :rows] = source[:rows, left : left + columns].T`"""
    stride, step = source.shape[1], target.shape[1]
    if min(rows, columns) < LANES:
        for i in range(rows):
            for j in range(columns):
                target.flat[j * step + i] = source.flat[i * stride + left + j]
        return
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            i, j = (
                min(row, rows - LANES),
                min(column, columns - LANES),
            )  # the last squares overlap earlier ones
            _transpose_square(source, i * stride + left + j, stride, target, j * step + i, step)


@inline
def copy(source: Any, target: Any, count: int) -> None:
    """`target[:count] = source[:count]`"""
    whole = count - count % LANES
    for j in range(0, whole, LANES):
        store(target, j, load(source, j))
    for j in range(np.uintp(whole), np.uintp(count)):
        target[j] = source[j]


@inline
def dot(left: Any, right: Any) -> float:
    """Of two rows of whole vectors."""
    even = odd = full_like(load(left, 0), 0)
    for j in range(0, len(left), LANES):
        even, odd = odd, fma(load(left, j), load(right, j), even)
    return total(even + odd)


@inline
def parameter(parameters: Any, k: int) -> Any:
    """A vector of the k-th parameter. `parameters` is a table with a row for each, and the vector's column."""
    return load(parameters[0][k], parameters[1])


# Elementary functions, by Taylor series that are cut off at the rounding error of the vector's type.


def _layout(x: Any) -> tuple[Any, int]:
    """The integer vector type of the same size, and the mantissa's bits."""
    bits, mantissa = (64, 52) if isinstance(x.type.element, ir.DoubleType) else (32, 23)
    return ir.VectorType(ir.IntType(bits), x.type.count), mantissa


def _series(builder: Any, x: Any, term: Callable[[int], float], lengths: Sequence[int]) -> Any:
    length = lengths[isinstance(x.type.element, ir.DoubleType)]
    result = _constant(x, term(length - 1))
    for n in reversed(range(length - 1)):
        result = _call(builder, "fmuladd", result, x, _constant(x, term(n)))
    return result


@_lanewise
def exp2(builder: Any, x: Any) -> Any:
    """2 ** x, for |x| up to 120."""
    integers, mantissa = _layout(x)
    rounder = _constant(x, 1.5 * 2.0**mantissa)  # adding it leaves the nearest integer in the low bits
    shifted = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(shifted, rounder))
    power = _series(builder, rest, lambda n: math.log(2) ** n / math.factorial(n), (7, 13))
    whole = builder.bitcast(shifted, integers)
    exponent = builder.shl(whole, _constant(whole, mantissa))
    return builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), x.type)


@_lanewise
def log(builder: Any, x: Any) -> Any:
    """The logarithm of a positive, normal number."""
    integers, mantissa = _layout(x)
    bits = builder.bitcast(x, integers)
    shift = _constant(bits, mantissa)
    exponent = builder.ashr(builder.sub(bits, builder.bitcast(_constant(x, math.sqrt(0.5)), integers)), shift)
    near_one = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), x.type)
    s = builder.fdiv(builder.fsub(near_one, _constant(x, 1)), builder.fadd(near_one, _constant(x, 1)))
    atanh = builder.fmul(s, _series(builder, builder.fmul(s, s), lambda n: 2 / (2 * n + 1), (5, 11)))
    return _call(builder, "fmuladd", builder.sitofp(exponent, x.type), _constant(x, math.log(2)), atanh)


@_lanewise
def sin_pi(builder: Any, x: Any) -> Any:
    """sin(pi x), for |x| up to one half."""

    def term(n: int) -> float:
        return (-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1)

    return builder.fmul(x, _series(builder, builder.fmul(x, x), term, (7, 11)))
