"""Emit the code that finds the nearest codeword of a grid, among all of them, for 16 groups of weights at once.

ggml rounds a group and looks at that point's neighbours. Here the error is a sum over the two halves of a group, and
a half has at most 81 different values. So each half's errors are added up once, and for each first half only the
least error of the second halves that may follow it is needed. Those minima share most of their work.

An error carries the digits of its half in its lowest bits, so that a minimum also tells which half had it.
"""

from collections.abc import Iterator
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from .lanes import FLOATS, INTS, WIDTH, Address, fma, load, minimum, primitive, store, where

_TAG_BITS = 0x7F
_INDEX = ir.IntType(64)


@primitive("ca", "none")
def find_nearest(builder: Any, book: Any, table: Address) -> None:
    """`table` has the error of each element at each level. Its first two entries become the least sum, and its word.

    The errors must be normal floats, whose lowest bits no CPU flushes away. The code is thousands of instructions
    long, so it is a function of its own.
    """
    name = f"find_nearest_{book.__name__}"
    if name not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [table.data.type]), name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        _emit_search(ir.IRBuilder(function.append_basic_block()), book.digits, Address(function.args[0], is_bf16=False))
    builder.call(builder.module.globals[name], [table.data])


def _emit_search(builder: Any, digits: NDArray[np.intp], table: Address) -> None:
    base, half = int(digits.max()) + 1, digits.shape[1] // 2

    @cache
    def error_of(start: int, part: tuple[int, ...]) -> Any:
        if len(part) == 1:
            return load(builder, table, _INDEX((start * base + part[0]) * WIDTH))
        middle = len(part) // 2
        return builder.fadd(error_of(start, part[:middle]), error_of(start + middle, part[middle:]))

    def tagged(error: Any, part: list[int]) -> Any:
        untagged = builder.and_(builder.bitcast(error, INTS), ir.Constant(INTS, [~_TAG_BITS] * WIDTH))
        tag = sum(digit * base**place for place, digit in enumerate(part))
        return builder.bitcast(builder.or_(untagged, ir.Constant(INTS, [tag] * WIDTH)), FLOATS)

    def tag_of(error: Any) -> Any:
        return builder.sitofp(
            builder.and_(builder.bitcast(error, INTS), ir.Constant(INTS, [_TAG_BITS] * WIDTH)), FLOATS
        )

    firsts, first_of = np.unique(digits[:, :half], axis=0, return_inverse=True)
    seconds, second_of = np.unique(digits[:, half:], axis=0, return_inverse=True)
    follows = np.zeros((len(firsts), len(seconds)), bool)
    follows[first_of.reshape(-1), second_of.reshape(-1)] = True
    minima = [tagged(error_of(half, tuple(part)), part) for part in seconds.tolist()]
    pairs, follows = _with_shared_pairs(follows)
    for one, other in pairs:
        minima.append(minimum(builder, minima[one], minima[other]))

    def candidates() -> Iterator[tuple[Any, Any]]:
        for part, following in zip(firsts.tolist(), follows, strict=True):
            second = reduce(partial(minimum, builder), [minima[at] for at in np.flatnonzero(following)])
            yield tagged(builder.fadd(second, error_of(0, tuple(part))), part), second

    def better(one: tuple[Any, Any], other: tuple[Any, Any]) -> tuple[Any, Any]:
        is_less = builder.fcmp_ordered("<", other[0], one[0])
        return minimum(builder, one[0], other[0]), where(builder, is_less, other[1], one[1])

    least, second = reduce(better, candidates())
    store(builder, table, _INDEX(0), least)
    word = fma(builder, tag_of(second), ir.Constant(FLOATS, [float(base**half)] * WIDTH), tag_of(least))
    store(builder, table, _INDEX(WIDTH), word)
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
