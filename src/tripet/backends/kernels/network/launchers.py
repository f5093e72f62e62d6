"""Launch the row-wise kernels on a set of rows."""

from typing import Any

import triton
from torch import Tensor

from tripet.backends.kernels.launch import Card, ceil_div, launch
from tripet.backends.kernels.network import rowwise, tiles
from tripet.backends.kernels.network.rows import RowSet, Slot


def by_row(kernel: Any, row_set: RowSet, like: Tensor, *arguments: Any) -> None:
    """`like` has the stride of the rows."""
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


def total_of(row_set: RowSet, slot: Slot) -> Tensor:
    """The slot's whole gradient, which it then lets go of."""
    total = slot.terms.pop()
    while slot.terms:
        total = gather_and_add(row_set, total, None, slot.terms.pop())
    return total
