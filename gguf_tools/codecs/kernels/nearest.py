"""Emit the code that finds the nearest codeword of a grid, among all of them, for 16 groups of weights at once.

ggml rounds a group and looks at that point's neighbours. Here the error is a sum over the two halves of a group, and
a half has at most 81 different values. So each half's errors are added up once, and for each first half only the
least error of the second halves that may follow it is needed. Those minima share most of their work.

An error carries the digits of its half in its lowest bits, so that a minimum also tells which half had it.
"""

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from .cache import has_avx512
from .lanes import WIDTH, Address, primitive

_TAG_BITS = 0x7F
_INDEX = ir.IntType(64)
# One register's lanes at a time. Twice the code would not fit the CPU's cache of decoded instructions.
_LANES = WIDTH if has_avx512() else WIDTH // 2
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(ir.IntType(32), _LANES)


@primitive("ca", "none")
def find_nearest(builder: Any, book: Any, table: Address) -> None:
    """`table` has the error of each element at each level. Its first two entries become the least sum, and its word.

    The errors must be normal floats, whose lowest bits no CPU flushes away.
    """
    _call_search(builder, book, table, with_word=True)


@primitive("ca", "none")
def find_least(builder: Any, book: Any, table: Address) -> None:
    """As `find_nearest` with no word, in two thirds of the time."""
    _call_search(builder, book, table, with_word=False)


def _call_search(builder: Any, book: Any, table: Address, *, with_word: bool) -> None:
    """The code is thousands of instructions long, so it is a function of its own."""
    name = f"find_{'nearest' if with_word else 'least'}_{book.__name__}"
    if name not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [table.data.type]), name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        _emit_search(ir.IRBuilder(function.append_basic_block()), book.digits, function.args[0], with_word)
    for first in range(0, WIDTH, _LANES):
        builder.call(builder.module.globals[name], [builder.gep(table.data, [_INDEX(first)])])


def _emit_search(builder: Any, digits: NDArray[np.intp], table: Any, with_word: bool) -> None:
    base, half = int(digits.max()) + 1, digits.shape[1] // 2

    def entry(number: int) -> Any:
        return builder.bitcast(builder.gep(table, [_INDEX(number * WIDTH)]), _FLOATS.as_pointer())

    @cache
    def error_of(start: int, part: tuple[int, ...]) -> Any:
        if len(part) == 1:
            return builder.load(entry(start * base + part[0]), align=4)
        middle = len(part) // 2
        return builder.fadd(error_of(start, part[:middle]), error_of(start + middle, part[middle:]))

    def each(number: int) -> Any:
        return ir.Constant(_INTS, [number] * _LANES)

    def tagged(error: Any, part: list[int]) -> Any:
        if not with_word:
            return builder.bitcast(error, _INTS)
        untagged = builder.and_(builder.bitcast(error, _INTS), each(~_TAG_BITS))
        tag = sum(digit * base**place for place, digit in enumerate(part))
        return builder.or_(untagged, each(tag))

    def minimum(one: Any, other: Any) -> Any:
        """Positive floats sort as their bits do. As floats, LLVM would compare and blend them, at twice the cost."""
        return builder.select(builder.icmp_signed("<", one, other), one, other)

    def tag_of(error: Any) -> Any:
        return builder.and_(error, each(_TAG_BITS))

    firsts, first_of = np.unique(digits[:, :half], axis=0, return_inverse=True)
    seconds, second_of = np.unique(digits[:, half:], axis=0, return_inverse=True)
    follows = np.zeros((len(firsts), len(seconds)), bool)
    follows[first_of.reshape(-1), second_of.reshape(-1)] = True
    minima = [tagged(error_of(half, tuple(part)), part) for part in seconds.tolist()]
    pairs, follows = _with_shared_pairs(follows)
    for one, other in pairs:
        minima.append(minimum(minima[one], minima[other]))

    def candidates() -> Iterator[tuple[Any, Any]]:
        for part, following in zip(firsts.tolist(), follows, strict=True):
            second = reduce(minimum, [minima[at] for at in np.flatnonzero(following)])
            yield tagged(builder.fadd(builder.bitcast(second, _FLOATS), error_of(0, tuple(part))), part), second

    def better(one: tuple[Any, Any], other: tuple[Any, Any]) -> tuple[Any, Any]:
        is_less = builder.icmp_signed("<", other[0], one[0])
        return minimum(one[0], other[0]), builder.select(is_less, other[1], one[1])

    least, second = reduce(better, candidates())
    builder.store(builder.bitcast(least, _FLOATS), entry(0), align=4)
    if with_word:
        word = builder.add(builder.mul(tag_of(second), each(base**half)), tag_of(least))
        builder.store(builder.sitofp(word, _FLOATS), entry(1), align=4)
    builder.ret_void()


def _with_shared_pairs(sets: NDArray[np.bool_]) -> tuple[list[tuple[int, int]], NDArray[np.bool_]]:
    """While several rows have the same two columns, replace those by a new column. Gives the pairs, and the rows."""
    pairs: list[tuple[int, int]] = []
    members = sets.astype(np.float32)
    while True:
        together = np.triu(members.T @ members, 1)
        one, other = divmod(int(together.argmax()), len(together))
        if together[one, other] < 3:  # a pair that two rows share saves a minimum, and costs a store
            return pairs, members > 0
        both = members[:, one] * members[:, other]
        members[:, [one, other]] -= both[:, None]
        members = np.column_stack([members, both])
        pairs.append((one, other))
