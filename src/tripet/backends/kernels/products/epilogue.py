"""What happens to a product's tile before it is stored. Both product kernels end here.

A tile arrives in pieces, and a piece as two halves: the first and the second 32 of every 64 columns. For a gated
layer the weights are laid out so that these are the values and their gates. With y the product plus its bias:

    kind                 out
    none                 y + residuals
    silu, gated          the activation of y + residuals, and in `saved` the argument of its sigmoid
    silu_gradient, ...   y times the activation's derivative; a gated layer's has the values', then the gates'
    norm_gradient        y taken back through the norm of `norm_input`, + residual

A norm's gradient needs each row's **overlap**: the normalised row times its gradient, summed. A tile holds only part
of a row. But the same sum is that of (y - bias) dy in the layer that the norm feeds, so the kernel that finds dy
leaves it behind, in a few parts.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl

from tripet.backends.kernels.dot import K_BLOCK
from tripet.backends.kernels.primitives import inverse_rms, sigmoid, silu_slope
from tripet.ops.weights import Activation

HALF_RUN = tl.constexpr(32)


@dataclass(frozen=True)
class Form:
    """What a product does besides multiplying."""

    activation: Activation = "none"
    norm: Literal["rms", "layer"] | None = None
    """The norm that is applied to the rows of x. The weights remove a layer norm's mean."""
    paired: bool = False
    """Rows 2p and 2p + 1 of x are a and b, and the weights are [S, D]. They give S (a + b) ± D (a - b)."""
    unpadded: int = 0
    """If x has padding under a layer norm, the columns before the padding in each of its sections."""
    gradient: bool = False
    """Whether the product belongs to a backward pass, and goes on back through the activation or the norm."""

    @property
    def kind(self) -> str:
        """The epilogue's row in the table above."""
        if not self.gradient:
            return self.activation
        return "norm_gradient" if self.norm else f"{self.activation}_gradient"

    @property
    def normalizes(self) -> bool:
        return self.norm is not None and not self.gradient


class Epilogue(NamedTuple):
    """The arrays that an epilogue touches. Each one that is None compiles its work away."""

    out: Any
    column_units: Any
    bias: Any = None
    """A gated layer's bias has the values' half first, and then the gates'."""
    first_residual: Any = None
    second_residual: Any = None
    saved: Any = None
    """The argument of the activation's sigmoid. The product writes it, and its gradient reads."""
    norm_statistics: Any = None
    """The factor and the mean of each row of x, or of each pair. The product writes them, and its gradient reads."""
    neighbor_elements: Any = None
    """With it, `bias` has a row per element, and `geometry` @ `geometry_weights` is added."""
    geometry: Any = None
    geometry_weights: Any = None
    saved_bias: Any = None
    """The bias of the layer whose activation a gradient goes back through."""
    gated_output: Any = None
    overlaps: Any = None
    """An activation's gradient writes a part for each piece, and a norm's gradient sums a row's parts."""
    norm_input: Any = None
    operands: Any = None
    """With these, outputs that are not finite are redone in FP32; see `tripet.backends.kernels.products.repair`."""


class Window(NamedTuple):
    """The rows and columns of the output that a piece covers."""

    rows: Any
    """The row indices, shaped (m, 1) to broadcast over the tile."""
    live: Any
    first_column: Any
    offsets: Any
    """Column indices 0 to n/2, shaped (1, n/2) to broadcast over one half of the piece."""
    width: Any
    """The padded width of the whole product."""


@triton.jit
def shifted(block, shifts, first, inner, F: tl.constexpr):
    """A block of x, less each row's shift, and those shifts: the means of the rows' first blocks.

    A layer norm ignores a shift, and so do weights that remove the mean. Without it, a mean that is large beside the
    spread would cancel in the variance and in the product. The block's columns are `first` + `inner`, shaped (1, n).
    """
    DEPTH: tl.constexpr = block.shape[1]
    if first == 0:
        shifts = tl.sum(block, 1) * (1.0 / (F.unpadded if F.unpadded > 0 and F.unpadded < DEPTH else DEPTH))
    block -= shifts[:, None]
    if F.unpadded > 0:
        block = tl.where((first + inner) % ((K_BLOCK - 1 + F.unpadded) // K_BLOCK * K_BLOCK) < F.unpadded, block, 0.0)
    return block, shifts


@triton.jit
def norm_factors(shifts, sums, squares, rows, to_save, e, norm_width, norm_epsilon, F: tl.constexpr):
    """What normalises each row of x, from the sums and the squares of its `shifted` values.

    A pair's shifts and sums are those of a + b, and its squares those of a - b as well.
    """
    if F.paired:
        shifts, squares = shifts * 0.5, squares * 0.5
    if F.norm == "layer":
        means = tl.div_rn(sums, norm_width * 1.0)
        squares = tl.maximum(squares - sums * means, 0.0, tl.PropagateNan.ALL)
    factors = inverse_rms(squares, norm_width, norm_epsilon)
    if e.norm_statistics is not None:
        tl.store(e.norm_statistics + 2 * rows, factors, to_save)
        if F.norm == "layer":
            tl.store(e.norm_statistics + 2 * rows + 1, shifts + means, to_save)
    return factors


@triton.jit
def row_terms(window, e, norm_width, overlap_count, F: tl.constexpr):
    """The values common to all pieces of these rows. For a norm's gradient, dx = factor g - along (x - mean)."""
    if F.kind == "norm_gradient":
        rows, live, offsets = window.rows.to(tl.int64), window.live, window.offsets
        factors = tl.load(e.norm_statistics + 2 * rows, live, 0.0)
        means = tl.load(e.norm_statistics + 2 * rows + 1, live, 0.0) if F.norm == "layer" else 0.0
        at = e.overlaps + rows * overlap_count + offsets
        parts = tl.load(at, live & (offsets < overlap_count), 0.0)
        for first in range(offsets.shape[1], overlap_count, offsets.shape[1]):
            parts += tl.load(at + first, live & (first + offsets < overlap_count), 0.0)
        return factors, tl.div_rn(tl.sum(parts, 1)[:, None] * factors, norm_width * 1.0) * factors, means
    else:
        return 0.0, 0.0, 0.0


@triton.jit
def finish_pair(of_sums, of_differences, window, terms, e, F: tl.constexpr):
    """Finish a paired product. The window's rows count pairs of an edge and its reverse."""
    rows, live, first_column, offsets, width = window
    own = of_sums[0] + of_differences[0], of_sums[1] + of_differences[1]
    other = of_sums[0] - of_differences[0], of_sums[1] - of_differences[1]
    finish(own, Window(2 * rows, live, first_column, offsets, width), terms, e, F)
    finish(other, Window(2 * rows + 1, live, first_column, offsets, width), terms, e, F)


@triton.jit
def finish(halves, window, terms, e, F: tl.constexpr):
    left, right = halves
    rows, live, first_column, offsets, width = window
    rows, columns = rows.to(tl.int64), first_column + offsets // HALF_RUN * (2 * HALF_RUN) + offsets % HALF_RUN
    if F.kind == "gated":
        outputs, at = tl.multiple_of(width // 2, HALF_RUN), tl.multiple_of(first_column // 2, HALF_RUN) + offsets
        gate = right * tl.load(e.column_units + columns + HALF_RUN) + tl.load(e.bias + outputs + at)
        value = left * tl.load(e.column_units + columns) + tl.load(e.bias + at)
        at += rows * outputs
        if e.saved is not None:
            tl.store(e.saved + at, gate, live)
        tl.store(e.out + at, value * sigmoid(gate), live)
    else:
        # Both halves are read before either is written: the compiler would not move a load past a store.
        left, left_extra, left_overlap = _half_outputs(left, rows, live, columns, width, terms, e, F)
        right, right_extra, right_overlap = _half_outputs(right, rows, live, columns + HALF_RUN, width, terms, e, F)
        _store_half(left, left_extra, rows, live, columns, width, e, F)
        _store_half(right, right_extra, rows, live, columns + HALF_RUN, width, e, F)
        if e.saved_bias is not None:
            PIECE: tl.constexpr = 2 * offsets.shape[1]
            at = e.overlaps + rows * (width // PIECE) + first_column // PIECE
            tl.store(at, (left_overlap + right_overlap)[:, None], live)


@triton.jit
def _half_outputs(y, rows, live, columns, width, terms, e, F: tl.constexpr):
    y = _affine(y, rows, live, columns, width, e)
    at = rows * width + columns
    extra, overlap = y, 0.0
    if F.kind == "silu_gradient":
        before = tl.load(e.saved + at, live)
        y *= silu_slope(before)
        if e.saved_bias is not None:
            overlap = tl.sum((before - tl.load(e.saved_bias + columns)) * y, 1)
    elif F.kind == "gated_gradient":
        gate, by_output = tl.load(e.saved + at, live), y * tl.load(e.gated_output + at, live)
        share = sigmoid(gate)
        y, extra = y * share, by_output - by_output * share
        if e.saved_bias is not None:
            biases = e.saved_bias + columns
            overlap = tl.sum(by_output - tl.load(biases) * y + (gate - tl.load(biases + width)) * extra, 1)
    elif F.kind == "norm_gradient":
        factors, along, means = terms
        y = y * factors - (tl.load(e.norm_input + at, live) - means) * along
    if e.second_residual is not None:
        y += tl.load(e.second_residual + at, live)
    if e.first_residual is not None:
        y += tl.load(e.first_residual + at, live)
    if F.kind == "silu":
        y, extra = y * sigmoid(y), y
    return y, extra, overlap


@triton.jit
def _store_half(y, extra, rows, live, columns, width, e, F: tl.constexpr):
    at = rows * width + columns
    if F.kind == "silu" and e.saved is not None:
        tl.store(e.saved + at, extra, live)
    elif F.kind == "gated_gradient":
        at += rows * width
        tl.store(e.out + at + width, extra, live)
    tl.store(e.out + at, y, live)


@triton.jit
def _affine(y, rows, live, columns, width, e):
    y *= tl.load(e.column_units + columns)
    if e.neighbor_elements is not None:
        for axis in tl.static_range(4):
            y += tl.load(e.geometry + rows * 4 + axis, live, 0.0) * tl.load(e.geometry_weights + axis * width + columns)
        y += tl.load(e.bias + tl.load(e.neighbor_elements + rows, live, 0) * width + columns)
    elif e.bias is not None:
        y += tl.load(e.bias + columns)
    return y
