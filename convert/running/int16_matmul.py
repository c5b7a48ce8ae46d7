"""Multiply float matrices as 16-bit integers, which is about twice as fast with AVX2 alone, or on AMD's CPUs.

Each run of 512 values along the summed axis is scaled to a norm of 32,000, so no sum can overflow 32 bits. The error is
about 0.03% of a typical result, as TF32's is. torch has only 8-bit matmuls, which are as fast and far coarser.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from gguf_tools.codecs.kernels.jit import kernel
from gguf_tools.codecs.kernels.lanes import WIDTH, Lanes, fma, load, rint, splat, sqrt, store, transpose_16x16, where
from gguf_tools.codecs.kernels.marks import helper
from gguf_tools.codecs.kernels.pairs import add_products, as_floats, pair
from gguf_tools.common.arrays import Floats
from gguf_tools.common.buffers import reused

PANEL = WIDTH  # rows that are packed together
_RUN = 512
_NORM = 32000.0
_NEGLIGIBLE_NORM = 1e-18  # its square is near the end of float32's range
_TILE = 256  # rows and columns of a result that one thread makes; a run of their operands fits the L2 cache
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_U64 = np.uint64  # spares numba its check for negative indices


@dataclass(frozen=True)
class Packed:
    """The rows of a matrix in panels of 16, one to a lane. Zeros fill the last panel."""

    pairs: Floats  # [run, panel, pair of columns, lane], flat
    scales: Floats  # [panel, run, lane], flat
    depth: int  # the number of columns


def packed(matrix: torch.Tensor) -> Packed:
    """A float32 matrix as an operand, whose columns are the summed axis."""
    if any(size % WIDTH for size in matrix.shape):
        matrix = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % WIDTH, 0, -matrix.shape[0] % WIDTH))
    matrix = matrix.detach() if 1 in matrix.stride() else matrix.detach().contiguous()
    (rows, depth), values = matrix.shape, _memory_of(matrix)
    result = Packed(reused(rows * depth // 2, np.float32), np.empty(rows * -(-depth // _RUN), np.float32), depth)

    def pack(first: int) -> None:
        room, stop = np.empty(_RUN * WIDTH, np.float32), min(first + _TILE, rows)
        _pack(values, matrix.stride(0), matrix.stride(1), first, stop, depth, room, result.pairs, result.scales)

    _on_all_threads(pack, range(0, rows, _TILE))
    return result


def multiply(left: Packed, right: Packed, out: torch.Tensor, *, first: int = 0, adds: bool = False) -> None:
    """Store left @ right.T in `out`, or add it, from the row `first` of both. The sides of `out` are whole panels."""
    (rows, columns), values = out.shape, _memory_of(out)
    assert left.depth == right.depth and out.stride(1) == 1 and not (rows % WIDTH or columns % WIDTH or first % WIDTH)
    assert (first + rows) * left.depth <= 2 * len(left.pairs) and (first + columns) * left.depth <= 2 * len(right.pairs)

    def tile(corner: tuple[int, int]) -> None:
        top, side = corner
        sizes = min(_TILE, rows - top), min(_TILE, columns - side), left.depth
        operands = left.pairs, left.scales, first + top, right.pairs, right.scales, first + side
        _multiply(*operands, *sizes, values[top * out.stride(0) + side :], out.stride(0), adds, _HAS_AVX512)

    _on_all_threads(tile, [(top, side) for top in range(0, rows, _TILE) for side in range(0, columns, _TILE)])


def _memory_of(matrix: torch.Tensor) -> Floats:
    """All that lies between its first value and its last."""
    assert matrix.dtype == torch.float32
    length = 1 + sum((size - 1) * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    return matrix.as_strided((length,), (1,)).numpy()


def _on_all_threads(work: Callable[..., None], tasks: Sequence[object]) -> None:
    """This thread takes part, since waking it for each result would interrupt the others."""
    left, count = iter(tasks), torch.get_num_threads()

    def take_tasks() -> None:
        for task in left:
            work(task)

    others = [_threads(count).submit(take_tasks) for _ in range(min(count, len(tasks)) - 1)]
    take_tasks()
    for other in others:
        other.result()


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)


@kernel
def _pack(
    values: Floats,
    row_stride: int,
    column_stride: int,
    first: int,
    stop: int,
    depth: int,
    room: Floats,
    pairs: Floats,
    scales: Floats,
) -> None:
    runs = (depth + _RUN - 1) // _RUN
    for run in range(runs):
        start, length = run * _RUN, min(_RUN, depth - run * _RUN)
        of_run = start * (len(scales) // runs)
        for row in range(first, stop, WIDTH):
            at = row * row_stride + start * column_stride
            if column_stride == 1:
                for column in range(0, length, WIDTH):
                    transpose_16x16(values, at + column, row_stride, room, column * WIDTH)
            else:
                for column in range(length):
                    store(room, column * WIDTH, load(values, at + column * column_stride))
            even = odd = splat(0.0)
            for place in range(0, length * WIDTH, 2 * WIDTH):
                x, y = load(room, place), load(room, place + WIDTH)
                even, odd = fma(x, x, even), fma(y, y, odd)
            norm = sqrt(even + odd)
            store(scales, row * runs + run * WIDTH, norm * (1 / _NORM))  # NaN and infinity reach the result by this
            gain, at = where(norm > _NEGLIGIBLE_NORM, _NORM / norm, 0.0), (of_run + row * length) // 2
            for place in range(0, length // 2 * WIDTH, WIDTH):
                x, y = load(room, 2 * place) * gain, load(room, 2 * place + WIDTH) * gain
                store(pairs, at + place, pair(where(gain > 0.0, rint(x), 0.0), where(gain > 0.0, rint(y), 0.0)))


@helper
def _four_sums(left: Floats, left_at: int, right: Floats, right_at: int, length: int) -> tuple[Lanes, ...]:
    """Four rows times a panel. More sums would not fit AVX2's registers."""
    a = b = c = d = splat(0.0)
    for start in range(0, length // 2 * WIDTH, 4 * WIDTH):
        for place in range(4):  # unrolled
            panel, at = load(right, right_at + start + place * WIDTH), left_at + start + place * WIDTH
            a, b = add_products(left[_U64(at)], panel, a), add_products(left[_U64(at + 1)], panel, b)
            c, d = add_products(left[_U64(at + 2)], panel, c), add_products(left[_U64(at + 3)], panel, d)
    return a, b, c, d


@helper
def _eight_sums(left: Floats, left_at: int, right: Floats, right_at: int, length: int) -> tuple[Lanes, ...]:
    """Eight rows times a panel. With AVX-512, four would wait for each other's results."""
    a = b = c = d = e = f = g = h = splat(0.0)
    for start in range(0, length // 2 * WIDTH, WIDTH):
        panel, at = load(right, right_at + start), left_at + start
        a, b = add_products(left[_U64(at)], panel, a), add_products(left[_U64(at + 1)], panel, b)
        c, d = add_products(left[_U64(at + 2)], panel, c), add_products(left[_U64(at + 3)], panel, d)
        e, f = add_products(left[_U64(at + 4)], panel, e), add_products(left[_U64(at + 5)], panel, f)
        g, h = add_products(left[_U64(at + 6)], panel, g), add_products(left[_U64(at + 7)], panel, h)
    return a, b, c, d, e, f, g, h


@kernel
def _multiply(
    left: Floats,
    left_scales: Floats,
    top: int,
    right: Floats,
    right_scales: Floats,
    side: int,
    rows: int,
    columns: int,
    depth: int,
    out: Floats,
    stride: int,
    adds: bool,
    has_avx512: bool,
) -> None:
    runs = (depth + _RUN - 1) // _RUN
    for run in range(runs):
        start, length = run * _RUN, min(_RUN, depth - run * _RUN)
        left_run, right_run = start * (len(left_scales) // runs), start * (len(right_scales) // runs)
        for row in range(0, rows, WIDTH):
            left_at, scales_at = (left_run + (top + row) * length) // 2, (top + row) * runs + run * WIDTH
            for column in range(0, columns, WIDTH):
                right_at = (right_run + (side + column) * length) // 2
                scales = load(right_scales, (side + column) * runs + run * WIDTH)
                for first in range(0, WIDTH, 8):
                    if has_avx512:
                        sums = _eight_sums(left, left_at + first, right, right_at, length)
                    else:
                        upper = _four_sums(left, left_at + first, right, right_at, length)
                        sums = upper + _four_sums(left, left_at + first + 4, right, right_at, length)
                    for lane in range(8):
                        at = (row + first + lane) * stride + column
                        scale = scales * left_scales[_U64(scales_at + first + lane)]
                        store(out, at, fma(as_floats(sums[lane]), scale, load(out, at) if adds or run else splat(0.0)))
