"""Turn the codes of a checkpoint into floats."""

import numpy as np

from ...common.arrays import Bytes, Floats, Indices
from ...common.buffers import reused
from .jit import dense, kernel
from .lanes import WIDTH, fma, load, splat, store


def from_table(codes: Bytes, table: Floats, scales: Floats, width: int) -> Floats:
    """table[code] * scale. A row has a scale for every `width` codes; the last group may be short."""
    out: Floats = reused(codes.shape, np.float32)
    _from_table(dense(codes), dense(table), dense(scales), width, out)
    return out


@kernel
def _from_table(codes: Bytes, table: Floats, scales: Floats, width: int, out: Floats) -> None:
    for row in range(len(codes)):
        for group in range(scales.shape[1]):
            some = codes[row, group * width :]
            values = out[row, group * width :]
            scale = scales[row, group]
            for i in range(min(width, len(some))):
                values[i] = table[some[i]] * scale


def from_nibbles(pairs: Bytes, table: Floats, scales: Floats) -> Floats:
    """table[code] * scale, for two codes in a byte, high nibble first, and one scale for each row."""
    out: Floats = reused((len(pairs), 2 * pairs.shape[1]), np.float32)
    _from_nibbles(dense(pairs), dense(table), dense(scales), out)
    return out


@kernel
def _from_nibbles(pairs: Bytes, table: Floats, scales: Floats, out: Floats) -> None:
    for row in range(len(pairs)):
        some = pairs[row]
        values = out[row]
        scale = scales[row]
        for i in range(len(some)):
            values[2 * i] = table[some[i] >> 4] * scale
            values[2 * i + 1] = table[some[i] & 15] * scale


def from_integers(codes: Bytes, scales: Floats, zeros: Floats, group_of_column: Indices) -> Floats:
    """(code - zero) * scale, where each row has a zero and a scale for every group of columns."""
    out: Floats = reused(codes.shape, np.float32)
    _from_integers(dense(codes), dense(scales), dense(zeros), dense(group_of_column), out)
    return out


@kernel
def _from_integers(codes: Bytes, scales: Floats, zeros: Floats, group_of_column: Indices, out: Floats) -> None:
    for row in range(len(codes)):
        some = codes[row]
        values = out[row]
        row_scales = scales[row]
        row_zeros = zeros[row]
        for i in range(len(some)):
            group = np.uint64(group_of_column[i])
            values[i] = (np.float32(some[i]) - row_zeros[group]) * row_scales[group]


def product(up: Floats, panels: Floats) -> Floats:
    """up @ down, for rows in fours. `panels` is down as [columns / 16, rank, 16].

    BLAS would be a little faster, but its rounding depends on the CPU and on the number of threads.
    """
    out: Floats = reused((len(up), len(panels) * WIDTH), np.float32)
    _product(dense(up), dense(panels), out)
    return out


@kernel
def _product(up: Floats, panels: Floats, out: Floats) -> None:
    count, rank, _ = panels.shape
    length = count * WIDTH
    for row in range(0, len(up), 4):
        up0 = up[row]
        up1 = up[row + 1]
        up2 = up[row + 2]
        up3 = up[row + 3]
        for panel in range(count):
            sum0 = sum1 = sum2 = sum3 = splat(0.0)
            for k in range(rank):
                down = load(panels, (panel * rank + k) * WIDTH)
                sum0, sum1 = fma(down, up0[k], sum0), fma(down, up1[k], sum1)
                sum2, sum3 = fma(down, up2[k], sum2), fma(down, up3[k], sum3)
            at = row * length + panel * WIDTH
            store(out, at, sum0)
            store(out, at + length, sum1)
            store(out, at + 2 * length, sum2)
            store(out, at + 3 * length, sum3)
