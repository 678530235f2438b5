"""Vector values for numba, so that a kernel says which loops are vectorised and what stays in registers.

A `Vector` is an LLVM vector, which the compiler maps to whatever registers the processor has. Arithmetic
and comparisons work lane by lane, and a scalar operand is broadcast. Loads and stores take a flat index
into a C-contiguous array and check no bounds.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .launch import inline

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


def _splat(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    first = builder.insert_element(
        empty, context.cast(builder, value, given, vector.dtype), ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), vector.lanes)(None))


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
        right = _splat(context, builder, arguments[1], given, vector)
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


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, vector: Vector) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(vector).as_pointer())


def _loader(lanes: int) -> Any:
    @intrinsic
    def load(typing, array, index):  # type: ignore[no-untyped-def]
        vector = Vector(array.dtype, lanes)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_address(context, builder, array, *arguments, vector=vector), align=1)  # type: ignore[misc]

        return vector(array, types.intp), emit

    return load


load, load_wide = _loader(LANES), _loader(4 * LANES)


@inline
def parameter(parameters: Any, k: int) -> Any:
    """A vector from row k of a table. `parameters` is (array, the vector's index in row 0, the rows' stride)."""
    return load(parameters[0], parameters[1] + k * parameters[2])


@intrinsic
def store(typing, array, index, vector):  # type: ignore[no-untyped-def]
    """Write a vector, converted to the array's type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored, value = Vector(array.dtype, vector.lanes), arguments[2]
        kind = context.get_value_type(stored)
        if isinstance(array.dtype, types.Integer):
            value = builder.trunc(builder.fptosi(value, ir.VectorType(ir.IntType(32), vector.lanes)), kind)
        builder.store(value, _address(context, builder, array, arguments[0], arguments[1], stored), align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def transpose_square(typing, source, at, stride, target, to, step):  # type: ignore[no-untyped-def]
    """Transpose LANES × LANES numbers, in rows `stride` apart from `source[at]`, to rows `step` apart."""
    vector = Vector(source.dtype, LANES)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def rows(kind: Any, array: Any, first: Any, apart: Any) -> list[Any]:
            places = (builder.add(first, builder.mul(apart, apart.type(i))) for i in range(LANES))
            return [_address(context, builder, kind, array, place, vector) for place in places]

        half, square = LANES // 2, [builder.load(row, align=1) for row in rows(source, *arguments[:3])]
        zips = [
            ir.VectorType(ir.IntType(32), LANES)([start + i // 2 + i % 2 * LANES for i in range(LANES)])
            for start in (0, half)
        ]
        # Each round of interleaving rotates the bits of (row, column).
        for _ in range(LANES.bit_length() - 1):
            square = [
                builder.shuffle_vector(square[i], square[i + half], picks)
                for i in range(half)
                for picks in zips
            ]
        for value, row in zip(square, rows(target, *arguments[3:])):
            builder.store(value, row, align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


def _lanewise(emit: Callable[..., Any]) -> Any:
    """An intrinsic that takes one to three vectors or scalars, and has the type of the first vector."""

    def define(*given: Any) -> Any:
        vector = next(kind for kind in given if isinstance(kind, Vector) and kind.dtype != types.boolean)

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(
                builder, *(_splat(context, builder, *pair, vector=vector) for pair in zip(arguments, given))
            )

        return vector(*given), lower

    typers = (
        lambda typing, x: define(x),
        lambda typing, x, y: define(x, y),
        lambda typing, x, y, z: define(x, y, z),
    )
    return intrinsic(typers[emit.__code__.co_argcount - 2])


full_like = _lanewise(lambda b, like, value: value)
select = _lanewise(lambda b, mask, yes, no: b.select(mask, yes, no))
fma = _lanewise(lambda b, x, y, z: _call(b, "fmuladd", x, y, z))
absolute = _lanewise(lambda b, x: _call(b, "fabs", x))
sqrt = _lanewise(lambda b, x: _call(b, "sqrt", x))
maximum = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
lane_numbers = _lanewise(lambda b, like: like.type(list(range(like.type.count))))


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def reduce(typing, vector):  # type: ignore[no-untyped-def]
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = arguments[0]
            while (half := value.type.count // 2) > 0:
                picks = (ir.VectorType(ir.IntType(32), half)(list(range(i, i + half))) for i in (0, half))
                value = combine(builder, *(builder.shuffle_vector(value, value, pick) for pick in picks))
            return builder.extract_element(value, ir.IntType(32)(0))

        return vector.dtype(vector), emit

    return reduce


total = _reduction(lambda b, x, y: b.fadd(x, y))
largest = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def lookup(typing, table, index):  # type: ignore[no-untyped-def]
    """The lanes of `table` that `index` names. LLVM turns this into one permutation."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0]
        for lane in map(ir.IntType(32), range(table.lanes)):
            chosen = builder.extract_element(arguments[0], builder.extract_element(arguments[1], lane))
            result = builder.insert_element(result, chosen, lane)
        return result

    return table(table, index), emit


@intrinsic
def nonzero_bits(typing, vector):  # type: ignore[no-untyped-def]
    """An integer whose bit i says that lane i is not zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.fcmp_unordered("!=", arguments[0], _constant(arguments[0], 0))
        return builder.zext(builder.bitcast(mask, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector), emit


@intrinsic
def count_bits(typing, bits):  # type: ignore[no-untyped-def]
    return bits(bits), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def lowest_bit(typing, bits):  # type: ignore[no-untyped-def]
    return bits(bits), lambda context, builder, signature, arguments: builder.cttz(
        arguments[0], cgutils.true_bit
    )


@intrinsic
def counters(typing, first):  # type: ignore[no-untyped-def]
    """The 64-bit integers from `first` on."""
    vector = Vector(types.uint64, LANES)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _splat(context, builder, arguments[0], first, vector)
        return builder.add(start, start.type(list(range(LANES))))

    return vector(first), emit


@intrinsic
def low_words(typing, words, array):  # type: ignore[no-untyped-def]
    """The low 32 bits of each lane, as numbers of the array's type."""
    vector = Vector(array.dtype, words.lanes)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low = builder.trunc(arguments[0], ir.VectorType(ir.IntType(32), words.lanes))
        return builder.uitofp(low, context.get_value_type(vector))

    return vector(words, array), emit


# Elementary functions, by Taylor series that are cut off at the rounding error of the vector's type.


def _layout(x: Any) -> tuple[Any, int, int]:
    """The integer vector type of the same size, the mantissa's bits, and the exponent's bias."""
    bits, mantissa, bias = (64, 52, 1023) if isinstance(x.type.element, ir.DoubleType) else (32, 23, 127)
    return ir.VectorType(ir.IntType(bits), x.type.count), mantissa, bias


def _series(builder: Any, x: Any, term: Callable[[int], float], lengths: Sequence[int]) -> Any:
    length = lengths[isinstance(x.type.element, ir.DoubleType)]
    result = _constant(x, term(length - 1))
    for n in reversed(range(length - 1)):
        result = _call(builder, "fmuladd", result, x, _constant(x, term(n)))
    return result


@_lanewise
def exp2(builder: Any, x: Any) -> Any:
    """2 ** x, for |x| up to 120."""
    integers, mantissa, _ = _layout(x)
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
    integers, mantissa, _ = _layout(x)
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
