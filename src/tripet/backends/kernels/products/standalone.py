"""x @ weight.mT + bias for any FP32 tensors, outside the engine, in one or two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tripet.backends.kernels.dot import dot, split_rows, transposed
from tripet.backends.kernels.launch import Card, ceil_div, launch
from tripet.backends.kernels.products import tiles
from tripet.backends.kernels.products.epilogue import Epilogue
from tripet.backends.kernels.products.multiply import multiply, split_matrix, truncation_loss
from tripet.backends.kernels.products.repair import Operands, has_non_finite, repair
from tripet.numerics.precisions import K_BLOCK, Precision

_TILE = 64
_LEAST_LAYER_WORK = 15 * 10**8
"""In multiply-adds. The general kernel finishes a smaller product before Python could launch a second kernel."""

_LEAST_SLICE = 1024
"""The fewest terms in one program's slice, when a long sum is divided among programs."""


def standalone_product(card: Card, x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision) -> Tensor:
    """Either `weight` is one matrix, or both have one batch axis. They may have any strides, but no empty axis."""
    shape, strides, bias = weight.shape, weight.stride(), None if bias is None else bias.contiguous()
    width, depth = shape[-2], shape[-1]
    out, rows = x.new_empty((*x.shape[:-1], width)), x.numel() // depth
    alignments = weight.data_ptr() % 16, None if bias is None else bias.data_ptr() % 16
    variant = card.device, card.runs_gluon, precision.name, shape, strides, alignments
    is_layer = len(shape) == 2 and depth % K_BLOCK == width % K_BLOCK == 0 and depth <= 4 * rows and rows < 2**31
    if is_layer and rows * depth * width >= _LEAST_LAYER_WORK:
        # Like a layer of the network: splitting the weight once, or copying x, costs little beside the product.
        x = x.contiguous() if x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
        matrix = split_matrix(weight, precision, card, depth, x.new_empty, variant)
        operands = Operands(x, weight, depth, 4 * strides[0], 4 * strides[1])
        multiply(x, matrix, rows, Epilogue(out, matrix.units, bias, operands=operands), variant=variant)
        return out
    x = x if len(shape) == 3 or x.ndim == 2 else x.reshape(rows, depth)
    batches, rows = rows // x.shape[-2], x.shape[-2]
    x_strides, weight_strides = (0, *x.stride())[-3:], (0, *strides)[-3:]
    tile_count, block = batches * ceil_div(rows, _TILE) * ceil_div(width, _TILE), tiles.block_depth(precision, card)
    slices = max(1, min(4 * card.multiprocessors // tile_count, depth // _LEAST_SLICE))
    sums = out if slices == 1 else x.new_empty((slices, *out.shape))
    sizes = slices * tile_count, batches, rows, width, depth, ceil_div(depth, slices * block) * block
    arguments = sums, x, weight, bias, *sizes, x_strides, weight_strides, truncation_loss(precision, card, depth)
    options = {"variant": (variant, rows, x_strides, x.data_ptr() % 16), "num_stages": 2}
    launch(strided_product, min(sizes[0], 8 * card.multiprocessors), *arguments, precision, _TILE, block, **options)
    return out if slices == 1 else torch.sum(sums, 0, out=out)


@triton.jit(do_not_specialize=["tile_count", "batches"])
def strided_product(
    out,
    x,
    weight,
    bias,
    tile_count,
    batches,
    rows,
    width,
    depth,
    slice_depth,
    x_strides,
    weight_strides,
    loss,
    P: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Splits both operands as it goes. `out` has a matrix for each slice of the depth and each batch."""
    row_tiles, column_tiles = tl.cdiv(rows, TILE), tl.cdiv(width, TILE)
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        matrix = tl.cast(tile, tl.int64) // (row_tiles * column_tiles)
        m = tl.cast(tile, tl.int64) // column_tiles % row_tiles * TILE + tl.arange(0, TILE)[:, None]
        n = tl.cast(tile, tl.int64) % column_tiles * TILE + tl.arange(0, TILE)
        left, right = x + matrix % batches * x_strides[0], weight + matrix % batches * weight_strides[0]
        start = matrix // batches * slice_depth
        end, total = tl.minimum(start + slice_depth, depth), tl.zeros((TILE, TILE), tl.float32)
        for first in range(start, end, DEPTH):
            k = (tl.multiple_of(tl.cast(first, tl.int64), DEPTH) + tl.arange(0, DEPTH))[None, :]
            a = tl.load(left + m * x_strides[1] + k * x_strides[2], (m < rows) & (k < depth), 0.0)
            at = right + n[:, None] * weight_strides[1] + k * weight_strides[2]
            a_parts, a_units = split_rows(a, P)
            b_parts, b_units = split_rows(tl.load(at, (n[:, None] < width) & (k < depth), 0.0), P)
            product = dot(a_parts, transposed(b_parts), P)
            if P.part_format == "fp16":
                product *= tl.trans(b_units)
            total = tl.fma(product, a_units, total)
        columns, offset = n[None, :], 0.0
        if bias is not None:
            offset = tl.load(bias + columns, (columns < width) & (start == 0), 0.0)
        total, outputs = tl.fma(total, loss, total) + offset, out + (matrix * rows + m) * width + columns
        tl.store(outputs, total, (m < rows) & (columns < width))
        if has_non_finite(total):
            of_x = left + m * x_strides[1] + start * x_strides[2], x_strides[2], m < rows
            of_weight = right + columns * weight_strides[1] + start * weight_strides[2], weight_strides[2]
            repair(outputs, total, offset, *of_x, *of_weight, columns < width, end - start)
