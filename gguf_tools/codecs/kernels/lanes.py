"""A value of 16 floats for numba kernels, which LLVM keeps in the SIMD registers of any CPU.

Encoders put one sub-block in each lane, so a search reads like scalar code and runs on 16 sub-blocks at once.
`+ - * /`, `abs`, `<`, `<=` and `>` work lane by lane, and a number stands for itself in every lane.
Every operation is exactly rounded, so results are the same on every CPU. The functions exist only in compiled code.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

Lanes: TypeAlias = Any
WIDTH = 16
_EXPONENT_BITS = 0x7F800000

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_INT, WIDTH)


class _LanesType(types.Type):
    def __init__(self, name: str, vector: Any) -> None:
        super().__init__(name)
        self.vector = vector


_LANES = _LanesType("Lanes", _FLOATS)
_MASK = _LanesType("Mask", ir.VectorType(ir.IntType(1), WIDTH))
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [_FLOATS] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v16f32"), values)


def _argument(context: Any, builder: Any, code: str, kind: Any, value: Any) -> Any:
    """Turn an argument into what its letter asks for: an array's address, an index, or lanes."""
    if code == "a":
        return context.make_array(kind)(context, builder, value).data
    if code == "i":
        return context.cast(builder, value, kind, types.intp)
    if isinstance(kind, _LanesType):
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, first, first, [0] * WIDTH)


def _bind(function: Any, arguments: str, result: Any, emit: Callable[..., Any], *, overloads: bool = False) -> None:
    """Make `function` emit LLVM code. `arguments` has a letter for each: l for lanes, a for array, i for index."""

    def typer(*kinds: Any) -> Any:
        if overloads and _LANES not in kinds:
            return None  # an operator on plain numbers stays numba's own
        return result

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(arguments, signature.args, values, strict=True)
        value = emit(builder, *(_argument(context, builder, *item) for item in given))
        return context.get_dummy_value() if result is types.none else value

    # numba reads the number of arguments from the typer's signature.
    names = [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(arguments))]
    typer.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
    type_callable(function)(lambda _context: typer)
    for pattern in _operand_types(len(arguments), overloads):
        lower_builtin(function, *pattern)(lower)


def _operand_types(count: int, is_operator: bool) -> list[tuple[Any, ...]]:
    if not is_operator:
        return [(types.Any,) * count]
    if count == 1:
        return [(_LANES,)]
    return [(_LANES, _LANES), (_LANES, types.Number), (types.Number, _LANES)]


def _primitive(arguments: str, result: Any = _LANES) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define a function of compiled code by the LLVM code that it emits. Kernels call it without the `builder`."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        _bind(emit, arguments, result, emit)
        return emit

    return define


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, "i" + _name)):
        _bind(_operator, "ll", _LANES, getattr(ir.IRBuilder, _instruction), overloads=True)
_bind(operator.lt, "ll", _MASK, lambda builder, a, b: builder.fcmp_ordered("<", a, b), overloads=True)
_bind(operator.le, "ll", _MASK, lambda builder, a, b: builder.fcmp_ordered("<=", a, b), overloads=True)
_bind(operator.gt, "ll", _MASK, lambda builder, a, b: builder.fcmp_ordered(">", a, b), overloads=True)
_bind(operator.neg, "l", _LANES, lambda builder, a: builder.fneg(a), overloads=True)
_bind(abs, "l", _LANES, lambda builder, a: _llvm(builder, "fabs", a), overloads=True)


@_primitive("l")
def splat(_builder: Any, number: Any) -> Any:
    """A number in every lane."""
    return number


@_primitive("lll")
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return _llvm(builder, "fma", a, b, c)


@_primitive("lll")
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where the comparison `mask` holds, and `b` in the others."""
    return builder.select(mask, a, b)


@_primitive("ll")
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """The smaller value; `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_primitive("ll")
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger value; `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_primitive("l")
def rint(builder: Any, a: Any) -> Any:
    """The nearest whole number, ties to even."""
    return _llvm(builder, "rint", a)


@_primitive("l")
def floor(builder: Any, a: Any) -> Any:
    """The largest whole number that is not above `a`."""
    return _llvm(builder, "floor", a)


@_primitive("l")
def power_of_two_below(builder: Any, a: Any) -> Any:
    """The largest power of two that is not above |a|; 0 for zero and subnormals, and infinity for NaN."""
    exponent = builder.and_(builder.bitcast(a, _INTS), ir.Constant(_INTS, [_EXPONENT_BITS] * WIDTH))
    return builder.bitcast(exponent, _FLOATS)


@_primitive("l")
def max_of_halves(builder: Any, a: Any) -> Any:
    """Give lanes 0 to 7 their maximum, and lanes 8 to 15 theirs."""
    for distance in (1, 2, 4):
        a = maximum(builder, a, _shuffle(builder, a, a, [i ^ distance for i in range(WIDTH)]))
    return a


@_primitive("l")
def sum_of_halves(builder: Any, a: Any) -> Any:
    """Give lanes 0 to 7 their sum, and lanes 8 to 15 theirs."""
    for distance in (1, 2, 4):
        a = builder.fadd(a, _shuffle(builder, a, a, [i ^ distance for i in range(WIDTH)]))
    return a


@_primitive("l")
def swap_halves(builder: Any, a: Any) -> Any:
    """Exchange lanes 0 to 7 with lanes 8 to 15."""
    return _shuffle(builder, a, a, [i ^ 8 for i in range(WIDTH)])


@_primitive("l", types.uint16)
def as_bits(builder: Any, mask: Any) -> Any:
    """The result of a comparison, with lane i in bit i."""
    return builder.bitcast(mask, ir.IntType(WIDTH))


@_primitive("li", types.float32)
def lane(builder: Any, a: Any, index: Any) -> Any:
    """The number in one lane."""
    return builder.extract_element(a, index)


def _address(builder: Any, array: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), vector.as_pointer())


@_primitive("ai")
def load(builder: Any, floats: Any, index: Any) -> Any:
    """floats[index : index + 16], from a contiguous array. Bounds are not checked."""
    return builder.load(_address(builder, floats, index, _FLOATS), align=4)


@_primitive("ail", types.none)
def store(builder: Any, floats: Any, index: Any, a: Any) -> None:
    """Write floats[index : index + 16], in a contiguous array. Bounds are not checked."""
    builder.store(a, _address(builder, floats, index, _FLOATS), align=4)


def _store_bytes(builder: Any, out: Any, index: Any, a: Any, count: int) -> None:
    narrow = builder.trunc(builder.fptosi(a, _INTS), ir.VectorType(ir.IntType(8), WIDTH))
    first = _shuffle(builder, narrow, narrow, list(range(count)))
    builder.store(first, _address(builder, out, index, first.type), align=1)


@_primitive("ail", types.none)
def store_bytes(builder: Any, out: Any, index: Any, a: Any) -> None:
    """Store whole numbers from -128 to 255 as one byte each."""
    _store_bytes(builder, out, index, a, WIDTH)


@_primitive("ail", types.none)
def store_8_bytes(builder: Any, out: Any, index: Any, a: Any) -> None:
    """As `store_bytes`, for lanes 0 to 7 only."""
    _store_bytes(builder, out, index, a, 8)


@_primitive("aiiai", types.none)
def transpose_8x8(builder: Any, floats: Any, start: Any, stride: Any, tile: Any, target: Any) -> None:
    """Copy floats[start + row * stride + column] to tile[target + column * WIDTH + row], for 8 rows and columns."""
    eight = ir.VectorType(_FLOAT, 8)
    starts = [builder.add(start, builder.mul(stride, stride.type(row))) for row in range(8)]
    rows = [builder.load(_address(builder, floats, index, eight), align=4) for index in starts]
    # Swap the off-diagonal squares of side 1, then 2, then 4.
    for side in (1, 2, 4):
        upper = [8 + i - side if i & side else i for i in range(8)]
        lower = [8 + i if i & side else i + side for i in range(8)]
        rows = [_shuffle(builder, rows[i & ~side], rows[i | side], lower if i & side else upper) for i in range(8)]
    for column, values in enumerate(rows):
        index = builder.add(target, target.type(column * WIDTH))
        builder.store(values, _address(builder, tile, index, eight), align=4)
