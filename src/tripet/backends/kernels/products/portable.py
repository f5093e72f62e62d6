"""x @ weight.T with an epilogue, in ordinary Triton: every precision, on every card from Ampere on."""

import triton
import triton.language as tl

from tripet.backends.kernels.dot import dot, split_rows
from tripet.backends.kernels.primitives import count_of, follow_the_last_kernel
from tripet.backends.kernels.products.epilogue import (
    HALF_RUN,
    Window,
    finish,
    finish_pair,
    norm_factors,
    row_terms,
    shifted,
)
from tripet.backends.kernels.products.matrix import weight_offsets
from tripet.backends.kernels.products.repair import has_non_finite, repair_stored


@triton.jit(do_not_specialize=["live_rows", "norm_width", "overlap_count"])
def portable_product(
    x,
    weight,
    live_rows,
    width,
    depth,
    norm_width,
    norm_epsilon,
    overlap_count,
    epilogue,
    F: tl.constexpr,
    P: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    column_tiles = width // COLUMNS
    first_row, first_column = tl.program_id(0) // column_tiles * ROWS, tl.program_id(0) % column_tiles * COLUMNS
    follow_the_last_kernel()
    row_count = count_of(live_rows) // (2 if F.paired else 1)
    if first_row < row_count:
        rows = first_row + tl.arange(0, ROWS)
        total, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        if x is not None:
            shifts = tl.zeros((ROWS,), tl.float32)
            sums, squares = shifts, shifts
            inner, columns = tl.arange(0, DEPTH), first_column + tl.arange(0, COLUMNS)[None, :]
            x_rows = x + tl.minimum(rows, row_count - 1).to(tl.int64)[:, None] * depth + inner[None, :]
            section = tl.multiple_of(depth // 2, DEPTH) if F.paired else depth
            for k in range(0, section, DEPTH):
                block = tl.load(x_rows + k)
                if F.paired:
                    other = tl.load(x_rows + section + k)
                    block, difference = block + other, block - other
                    second = _add_product(second, difference, weight, columns, section + k + inner, width, depth, P)
                    if F.normalizes:
                        squares += tl.sum(difference * difference, 1)
                if F.normalizes:
                    if F.norm == "layer":
                        block, shifts = shifted(block, shifts, k, inner[None, :], F)
                        sums += tl.sum(block, 1)
                    squares += tl.sum(block * block, 1)
                total = _add_product(total, block, weight, columns, k + inner, width, depth, P)
            if F.normalizes:
                to_save = rows < tl.where(first_column == 0, row_count, 0)
                factors = norm_factors(shifts, sums, squares, rows, to_save, epilogue, norm_width, norm_epsilon, F)
                total, second = total * factors[:, None], second * factors[:, None]
        window = Window(rows[:, None], rows[:, None] < row_count, first_column, tl.arange(0, COLUMNS // 2)[None], width)
        terms = row_terms(window, epilogue, norm_width, overlap_count, F)
        if F.paired:
            finish_pair(_halves(total), _halves(second), window, terms, epilogue, F)
        else:
            finish(_halves(total), window, terms, epilogue, F)
        if epilogue.operands is not None:  # noqa: SIM102
            if has_non_finite(total):
                repair_stored(window, COLUMNS, epilogue)


@triton.jit
def _add_product(total, block, weight, columns, inner, width, depth, P: tl.constexpr):
    parts, units = split_rows(block, P)
    weight_parts, weight_tile = (), weight + weight_offsets(columns, inner[:, None], width, depth, P)
    for part in tl.static_range(tl.constexpr(P.parts)):
        weight_parts = weight_parts + (tl.load(weight_tile + width.to(tl.int64) * depth * part),)
    # An explicit multiply-add: Triton would fold `total += dot` into the Tensor Core's truncating sum.
    return tl.fma(dot(parts, weight_parts, P), units, total)


@triton.jit
def _halves(total):
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    runs = total.reshape(ROWS, COLUMNS // (2 * HALF_RUN), 2, HALF_RUN).permute(0, 1, 3, 2)
    return runs.reshape(ROWS, COLUMNS // 2, 2).split()
