"""Launch the row-wise kernels on a set of rows."""

from typing import Any

import triton
from torch import Tensor

from tripet.backends.kernels.launch import Card, ceil_div, launch
from tripet.backends.kernels.network import rowwise, tiles
from tripet.backends.kernels.network.attention import TokenRows
from tripet.backends.kernels.network.rows import RowSet
from tripet.backends.kernels.products.matrix import padded


def by_row(kernel: Any, row_set: RowSet, like: Tensor, *arguments: Any) -> None:
    """Launch a row-wise kernel. `like` is any tensor that has the stride of its rows."""
    stride = like.shape[1]
    lanes = triton.next_power_of_2(stride)
    rows, warps = tiles.rowwise_tile(lanes)
    options = {"num_warps": warps} | Card.of(like.device).early_start
    with row_set.active():
        launch(kernel, ceil_div(row_set.capacity, rows), *arguments, row_set.live_rows, stride, rows, lanes, **options)


def gather_and_add(
    row_set: RowSet, source: Tensor, index: Tensor | None, addend: Tensor | None = None, factor: float = 1.0
) -> Tensor:
    out = row_set.empty(source.shape[1])
    by_row(rowwise.gather_and_add, row_set, out, out, source, index, addend, factor)
    return out


def total_of(row_set: RowSet, terms: list[Tensor]) -> Tensor:
    """Sum a gradient's terms, and empty their list."""
    total = terms.pop()
    while terms:
        total = gather_and_add(row_set, total, None, terms.pop())
    return total


def blank_tokens(row_sets: tuple[RowSet, RowSet], width: int) -> TokenRows:
    """Node and edge rows for attention to fill. It does not write their padding."""
    tokens = TokenRows(*(row_set.empty(padded(width)) for row_set in row_sets))
    if padded(width) > width:
        for row_set, rows in zip(row_sets, tokens, strict=True):
            with row_set.active():
                rows.zero_()
    return tokens
