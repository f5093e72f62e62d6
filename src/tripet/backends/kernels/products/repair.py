"""Redo in FP32 the outputs of a split product that are not finite.

Splitting turns an infinity into NaN, and can overflow where FP32 does not. The repair is slow, but only a tile that
holds such an output runs it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Operands(NamedTuple):
    """The FP32 arrays of x @ weight.T, of which x is contiguous.

    The weight's strides are in bytes. A stride of 1 would become a constant, which Triton 3.6 loses inside a tuple.
    """

    x: Any
    weight: Any
    depth: Any
    column_bytes: Any
    term_bytes: Any


@triton.jit
def has_non_finite(values):
    return ~(tl.abs(tl.sum(values)) < float("inf"))


@triton.jit
def repair_stored(window, COLUMNS: tl.constexpr, e):
    """Repair a tile of so many columns that an epilogue has stored. By then its sums no longer fill the registers."""
    rows, live, first_column, offsets, width = window
    x, weight, depth, column_bytes, term_bytes = e.operands
    rows = rows.to(tl.int64)
    tl.debug_barrier()
    for first in range(first_column, first_column + COLUMNS, offsets.shape[1]):
        columns = first + offsets
        out, bias = e.out + rows * width + columns, 0.0 if e.bias is None else tl.load(e.bias + columns)
        of_weight = weight + columns.to(tl.int64) * (column_bytes // 4), term_bytes // 4, columns < width
        repair(out, tl.load(out, live, 0.0), bias, x + rows * depth, 1, live, *of_weight, depth)


@triton.jit
def repair(out, values, bias, x, x_stride, live_rows, weight, weight_stride, live_columns, depth):
    """`values` is the tile at the pointers `out`.

    `x` points to its rows' first terms, shaped (n, 1), and `weight` to its columns', shaped (1, m). The strides lead
    from one term to the next.
    """
    is_finite = tl.abs(values) < float("inf")
    total = is_finite.to(tl.float32) * 0
    for _ in range(depth):
        total += tl.load(x, live_rows, 0.0) * tl.load(weight, live_columns, 0.0)
        x, weight = x + x_stride, weight + weight_stride
    tl.store(out, total + bias, live_rows & live_columns & ~is_finite)
