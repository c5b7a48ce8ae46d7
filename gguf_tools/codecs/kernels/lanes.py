"""A value of 16 floats for kernels, which LLVM keeps in the SIMD registers of any CPU.

Encoders put one sub-block in each lane, so a search reads like scalar code and runs on 16 sub-blocks at once.
`+ - * /`, `abs`, `<`, `<=` and `>` work lane by lane, and a number stands for itself in every lane.
Every operation is exactly rounded, so results are the same on every CPU. The functions exist only in compiled code.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

Lanes: TypeAlias = Any
WIDTH = 16
SCRATCH_FLOATS = 1024
_EXPONENT_BITS = 0x7F800000

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_INT, WIDTH)


class Primitive(NamedTuple):
    """A function of compiled code, and the LLVM code that a call of it emits."""

    function: Any
    arguments: str  # a letter for each: l for lanes, a for an array, i for an index, c for a named tuple's class
    result: str  # lanes, mask, bits, float, floats or none
    emit: Callable[..., Any]
    is_operator: bool = False


class Address(NamedTuple):
    """Where an array's values are. One of 16-bit words holds BF16, which is widened as it is read."""

    data: Any
    is_bf16: bool


PRIMITIVES: list[Primitive] = []  # those that the compiler has not been told of yet


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """Emit the code that picks elements from two vectors, which are numbered as one."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    full_name, signature = f"llvm.{name}.v16f32", ir.FunctionType(FLOATS, [FLOATS] * len(values))
    function = builder.module.globals.get(full_name) or ir.Function(builder.module, signature, full_name)
    return builder.call(function, values)


def broadcast(builder: Any, number: Any) -> Any:
    """Emit the code that puts a float in every lane."""
    first = builder.insert_element(ir.Constant(FLOATS, ir.Undefined), number, _INT(0))
    return shuffle(builder, first, first, [0] * WIDTH)


def primitive(arguments: str, result: str = "lanes") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define a function of compiled code by the LLVM code that it emits. Kernels call it without the `builder`."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        PRIMITIVES.append(Primitive(emit, arguments, result, emit))
        return emit

    return define


def _overload(function: Any, arguments: str, result: str, emit: Callable[..., Any]) -> None:
    PRIMITIVES.append(Primitive(function, arguments, result, emit, is_operator=True))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, "i" + _name)):
        _overload(_operator, "ll", "lanes", getattr(ir.IRBuilder, _instruction))
_overload(operator.lt, "ll", "mask", lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_overload(operator.le, "ll", "mask", lambda builder, a, b: builder.fcmp_ordered("<=", a, b))
_overload(operator.gt, "ll", "mask", lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_overload(operator.neg, "l", "lanes", lambda builder, a: builder.fneg(a))
_overload(abs, "l", "lanes", lambda builder, a: _llvm(builder, "fabs", a))


@primitive("", "floats")
def scratch(builder: Any) -> Any:
    """An array of `SCRATCH_FLOATS` floats on the stack, with any values. It lasts until its function returns."""
    with builder.goto_block(builder.function.entry_basic_block):
        builder.position_at_start(builder.block)
        room = builder.alloca(_FLOAT, SCRATCH_FLOATS)
    room.align = 4 * WIDTH
    return room, SCRATCH_FLOATS


@primitive("l")
def splat(_builder: Any, number: Any) -> Any:
    """A number in every lane."""
    return number


@primitive("lll")
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return _llvm(builder, "fma", a, b, c)


@primitive("lll")
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes where the comparison `mask` holds, and `b` in the others."""
    return builder.select(mask, a, b)


@primitive("ll")
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """The smaller value; `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@primitive("ll")
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger value; `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive("l")
def rint(builder: Any, a: Any) -> Any:
    """The nearest whole number, ties to even."""
    return _llvm(builder, "rint", a)


@primitive("l")
def floor(builder: Any, a: Any) -> Any:
    """The largest whole number that is not above `a`."""
    return _llvm(builder, "floor", a)


@primitive("l")
def sqrt(builder: Any, a: Any) -> Any:
    """The square root."""
    return _llvm(builder, "sqrt", a)


@primitive("l")
def power_of_two_below(builder: Any, a: Any) -> Any:
    """The largest power of two that is not above |a|; 0 for zero and subnormals, and infinity for NaN."""
    exponent = builder.and_(builder.bitcast(a, INTS), _integers(_EXPONENT_BITS))
    return builder.bitcast(exponent, FLOATS)


@primitive("l")
def max_of_halves(builder: Any, a: Any) -> Any:
    """Give lanes 0 to 7 their maximum, and lanes 8 to 15 theirs."""
    for distance in (1, 2, 4):
        a = maximum(builder, a, shuffle(builder, a, a, [i ^ distance for i in range(WIDTH)]))
    return a


@primitive("l")
def sum_of_halves(builder: Any, a: Any) -> Any:
    """Give lanes 0 to 7 their sum, and lanes 8 to 15 theirs."""
    for distance in (1, 2, 4):
        a = builder.fadd(a, shuffle(builder, a, a, [i ^ distance for i in range(WIDTH)]))
    return a


@primitive("l")
def swap_halves(builder: Any, a: Any) -> Any:
    """Exchange lanes 0 to 7 with lanes 8 to 15."""
    return shuffle(builder, a, a, [i ^ 8 for i in range(WIDTH)])


@primitive("l", "bits")
def as_bits(builder: Any, mask: Any) -> Any:
    """The result of a comparison, with lane i in bit i."""
    return builder.bitcast(mask, ir.IntType(WIDTH))


@primitive("li", "float")
def lane(builder: Any, a: Any, index: Any) -> Any:
    """The number in one lane."""
    return builder.extract_element(a, index)


def _address(builder: Any, array: Address, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer())


def _integers(number: int) -> Any:
    return ir.Constant(INTS, [number] * WIDTH)


@primitive("ai")
def load(builder: Any, floats: Any, index: Any) -> Any:
    """floats[index : index + 16], from a contiguous array of float32 or BF16. Bounds are not checked."""
    if not floats.is_bf16:
        return builder.load(_address(builder, floats, index, FLOATS), align=4)
    halves = builder.load(_address(builder, floats, index, ir.VectorType(ir.IntType(16), WIDTH)), align=2)
    return builder.bitcast(builder.shl(builder.zext(halves, INTS), _integers(16)), FLOATS)


@primitive("ail", "none")
def store(builder: Any, floats: Any, index: Any, a: Any) -> None:
    """Write floats[index : index + 16], in a contiguous array. Bounds are not checked."""
    builder.store(a, _address(builder, floats, index, FLOATS), align=4)


def _store_bytes(builder: Any, out: Any, index: Any, a: Any, count: int) -> None:
    narrow = builder.trunc(builder.fptosi(a, INTS), ir.VectorType(ir.IntType(8), WIDTH))
    first = shuffle(builder, narrow, narrow, list(range(count)))
    builder.store(first, _address(builder, out, index, first.type), align=1)


@primitive("ail", "none")
def store_bytes(builder: Any, out: Any, index: Any, a: Any) -> None:
    """Store whole numbers from -128 to 255 as one byte each."""
    _store_bytes(builder, out, index, a, WIDTH)


@primitive("ail", "none")
def store_8_bytes(builder: Any, out: Any, index: Any, a: Any) -> None:
    """As `store_bytes`, for lanes 0 to 7 only."""
    _store_bytes(builder, out, index, a, 8)


@primitive("aiiai", "none")
def transpose_16x16(builder: Any, floats: Any, start: Any, stride: Any, tile: Any, target: Any) -> None:
    """Copy floats[start + row * stride + column] to tile[target + column * WIDTH + row], for 16 rows and columns."""
    starts = [builder.add(start, builder.mul(stride, stride.type(row))) for row in range(WIDTH)]
    if floats.is_bf16:
        columns = _bf16_columns(builder, floats, starts)
    else:
        columns = _swap_squares(builder, [load(builder, floats, index) for index in starts])
    for column, values in enumerate(columns):
        store(builder, tile, builder.add(target, target.type(column * WIDTH)), values)


def _swap_squares(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose each square of as many lanes as there are rows, by swapping off-diagonal squares of side 1, 2, 4..."""
    side = 1
    while side < len(rows):
        upper = [WIDTH + i - side if i & side else i for i in range(WIDTH)]
        lower = [WIDTH + i if i & side else i + side for i in range(WIDTH)]
        pairs = [(rows[i & ~side], rows[i | side], lower if i & side else upper) for i in range(len(rows))]
        rows = [shuffle(builder, *pair) for pair in pairs]
        side *= 2
    return rows


def _bf16_columns(builder: Any, floats: Address, starts: list[Any]) -> list[Any]:
    """Two neighbouring values move as one word, which halves the shuffles."""
    words = [builder.load(_address(builder, floats, index, ir.VectorType(_INT, 8)), align=2) for index in starts]
    rows = [shuffle(builder, words[row], words[row + 8], list(range(WIDTH))) for row in range(8)]
    columns = []
    for pairs in _swap_squares(builder, rows):
        columns += [builder.shl(pairs, _integers(16)), builder.and_(pairs, _integers(-(1 << 16)))]
    return [builder.bitcast(column, FLOATS) for column in columns]


@primitive("aiai", "none")
def pair_nibbles(builder: Any, codes: Any, start: Any, out: Any, target: Any) -> None:
    """Copy 32 bytes of nibbles, low one first, so that byte j of each 8 holds nibbles j and j + 8 of those 16."""
    octets = ir.VectorType(ir.IntType(8), 32)
    stored = builder.load(_address(builder, codes, start, octets), align=1)
    first = shuffle(builder, stored, stored, [i // 8 * 8 + i % 8 // 2 for i in range(32)])
    second = shuffle(builder, stored, stored, [i // 8 * 8 + i % 8 // 2 + 4 for i in range(32)])
    # As 16-bit words, each holds one byte twice: its low nibble goes to the first byte, and its high one to the second.
    words = ir.VectorType(ir.IntType(16), WIDTH)
    first, second = builder.bitcast(first, words), builder.bitcast(second, words)

    def each(number: int) -> Any:
        return ir.Constant(words, [number] * WIDTH)

    low = builder.or_(builder.and_(first, each(0x000F)), builder.and_(builder.lshr(first, each(4)), each(0x0F00)))
    high = builder.or_(builder.and_(builder.shl(second, each(4)), each(0x00F0)), builder.and_(second, each(-0x1000)))
    builder.store(builder.or_(low, high), _address(builder, out, target, words), align=1)
