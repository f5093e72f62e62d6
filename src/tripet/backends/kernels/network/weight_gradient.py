"""The gradient of a layer's weights: gradient.T @ x, and the gradient's column sums, over a row set's live rows.

The rows are dealt out in blocks to a few slices, whose sums are then added in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tripet.backends.kernels.dot import dot, split_tile, transposed
from tripet.backends.kernels.launch import Card, launch
from tripet.backends.kernels.network.rows import RowSet
from tripet.backends.kernels.products.epilogue import Form
from tripet.backends.kernels.products.matrix import padded
from tripet.numerics.precisions import K_BLOCK, Precision

_LEAST_BLOCKS = 4
"""The fewest blocks of rows in a slice. With fewer, writing and adding its sums would take longer than finding them."""


class _Tile(NamedTuple):
    outputs: int
    columns: int
    rows: int
    warps: int
    stages: int
    per_multiprocessor: int
    """How many programs run on one at a time."""


_SMALL_TILE = _Tile(64, 64, 64, 4, 2, 2)
_HOPPER_TILE = _Tile(128, 128, 64, 8, 2, 1)
"""Other cards have too little shared memory for it."""


class Inputs(NamedTuple):
    """What a layer's weights multiply: `x` under its norm, or else each row's key, one-hot, and then its geometry."""

    x: Any = None
    norm_statistics: Any = None
    keys: Any = None
    geometry: Any = None


def weight_gradient(
    row_set: RowSet, gradient: Tensor, inputs: Inputs, width: int, form: Form, precision: Precision
) -> tuple[Tensor, Tensor]:
    """The gradients of the weight, shaped (outputs, `width`), and of the bias. With keys, `width` includes geometry."""
    card, outputs, columns = Card.of(gradient.device), gradient.shape[1], padded(width)
    fits = outputs % 128 == columns // (1 + form.paired) % 128 == 0
    tile = _HOPPER_TILE if fits and card.capability == 90 and not precision.is_native else _SMALL_TILE
    # Larger formats and pairs take more shared memory for each row.
    rows = tile.rows if precision.part_format == "fp16" and not form.paired else K_BLOCK // 2
    tiles = outputs * columns // (tile.outputs * tile.columns)
    blocks = row_set.expected_rows // (rows * (1 + form.paired))
    slices = max(1, min(card.multiprocessors * tile.per_multiprocessor // tiles, blocks // _LEAST_BLOCKS))
    with row_set.active():
        sums = torch.empty(slices, outputs * (columns + 1), dtype=torch.float32, device=gradient.device)
        arguments = sums, gradient, inputs, row_set.live_rows, outputs, columns, width, slices
        constants = form.norm, form.paired, precision, rows, tile.outputs, tile.columns
        launch(sum_outer_products, slices * tiles, *arguments, *constants, num_warps=tile.warps, num_stages=tile.stages)
        of_weight, of_bias = (sums[0] if slices == 1 else sums.sum(0)).split([outputs * columns, outputs])
    return of_weight.view(outputs, columns)[:, :width], of_bias


@triton.jit(do_not_specialize=["live_rows", "width", "slices"])
def sum_outer_products(
    sums,
    gradient,
    inputs,
    live_rows,
    outputs,
    columns,
    width,
    slices,
    NORM: tl.constexpr,
    PAIRED: tl.constexpr,
    P: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A paired layer's columns are those for the sum of an edge and its reverse, then those for their difference."""
    column_tiles, tiles = columns // COLUMNS, outputs // OUTPUTS * (columns // COLUMNS)
    tile, own_slice = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    first_column = tile % column_tiles * COLUMNS
    m, n = tile // column_tiles * OUTPUTS + tl.arange(0, OUTPUTS), first_column + tl.arange(0, COLUMNS)
    count, sign, x_columns = tl.load(live_rows), 1.0, n
    if PAIRED:
        count, sign = count // 2, tl.where(first_column < columns // 2, 1.0, -1.0)
        x_columns = tl.multiple_of(first_column % (columns // 2), COLUMNS) + tl.arange(0, COLUMNS)
    total, column_sums = tl.zeros((OUTPUTS, COLUMNS), tl.float32), tl.zeros((OUTPUTS,), tl.float32)
    for first in range(own_slice * ROWS, count, slices * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        live = rows < count
        g = _load(gradient, rows, live, m[None, :], outputs * (2 if PAIRED else 1), sign, PAIRED)
        if inputs.x is None:
            x = (tl.load(inputs.keys + rows, live, -1) == n[None, :]).to(tl.float32)
            if inputs.geometry is not None:
                axes = n[None, :] - (width - 4)
                x += tl.load(inputs.geometry + rows * 4 + axes, live & (axes >= 0) & (axes < 4), 0.0)
        else:
            x = _load(inputs.x, rows, live, x_columns[None, :], columns, sign, PAIRED)
            if NORM == "layer":
                x -= tl.load(inputs.norm_statistics + 2 * rows + 1, live, 0.0) * (sign + 1 if PAIRED else 1.0)
            if NORM is not None:
                x *= tl.load(inputs.norm_statistics + 2 * rows, live, 0.0)
        if first_column == 0:
            column_sums += tl.sum(g, 0)
        g_parts, g_unit = split_tile(g, P)
        x_parts, x_unit = split_tile(x, P)
        total = tl.fma(dot(transposed(g_parts), x_parts, P), g_unit * x_unit, total)
    sums += own_slice.to(tl.int64) * outputs * (columns + 1)
    tl.store(sums + m[:, None] * columns + n[None, :], total)
    if first_column == 0:
        tl.store(sums + outputs * columns + m, column_sums)


@triton.jit
def _load(array, rows, live, columns, stride, sign, PAIRED: tl.constexpr):
    """The rows, or for pairs of rows that are `stride` apart, the first plus `sign` times the second."""
    at = array + rows * stride + columns
    values = tl.load(at, live, 0.0)
    if PAIRED:
        values += sign * tl.load(at + tl.multiple_of(stride // 2, 16), live, 0.0)
    return values
