"""A weight matrix as the product kernels read it: padded, split, and for Hopper, shuffled."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from tripet.backends.kernels.dot import fp16_unit, stored_parts
from tripet.backends.kernels.launch import Card, ceil_div, launch
from tripet.backends.kernels.primitives import INTERPRETED
from tripet.backends.kernels.products import tiles
from tripet.numerics.precisions import K_BLOCK, Precision

Empty = Callable[..., Tensor]
"""A function that allocates a tensor, given a shape and a `dtype`."""

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_ROWS, _COLUMNS = (64, 64) if INTERPRETED else (16, 256)


def padded(width: int) -> int:
    """Round a width up to whole K blocks. Rows are padded with zeros, so that no kernel masks its columns."""
    return ceil_div(width, K_BLOCK) * K_BLOCK


def pad_columns(x: Tensor) -> Tensor:
    return pad(x, (0, padded(x.shape[-1]) - x.shape[-1])) if x.shape[-1] % K_BLOCK else x


class Matrix(NamedTuple):
    """`parts` holds (parts, width, depth) values; see `weight_offsets`. Each output has a power of two in `units`."""

    parts: Tensor
    units: Tensor
    precision: Precision
    card: Card

    @staticmethod
    def of(
        weight: Tensor, precision: Precision, card: Card, enlargement: float, empty: Empty, variant: Hashable = None
    ) -> "Matrix":
        """Split weight * (1 + enlargement), for a weight of shape (outputs, inputs). See `launch` for `variant`."""
        outputs, inputs = weight.shape
        width, depth, dtype = padded(outputs), padded(inputs), _DTYPES.get(precision.part_format, torch.float32)
        parts, units = empty((precision.parts, width, depth), dtype=dtype), empty((width,), dtype=torch.float32)
        arguments = parts, units, weight, outputs, inputs, *weight.stride(), depth, enlargement
        constants = precision, tiles.uses_hopper_kernel(precision, card), _ROWS, _COLUMNS
        launch(_split, width // _ROWS, *arguments, *constants, variant=variant and (variant, "split"), num_warps=8)
        return Matrix(parts, units, precision, card)

    @property
    def width(self) -> int:
        return self.parts.shape[1]


@triton.jit(do_not_specialize=["outputs", "inputs", "output_stride", "input_stride"])
def _split(
    parts,
    units,
    weight,
    outputs,
    inputs,
    output_stride,
    input_stride,
    depth,
    enlargement,
    P: tl.constexpr,
    SHUFFLED: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    from_rows, from_columns = rows, columns
    if SHUFFLED:
        # wgmma deals values out to four threads in turn, a few at a time. In memory each thread's lie together.
        from_rows, from_columns = _undealt(rows, 2, 4), _undealt(columns, 4 // P.part_bytes, 8)
    source = weight + from_rows.to(tl.int64) * output_stride + from_columns.to(tl.int64) * input_stride
    unit, inverse = tl.full((ROWS, 1), 1.0, tl.float32), tl.full((ROWS, 1), 1.0, tl.float32)
    if P.part_format == "fp16":
        largest = tl.zeros((ROWS, DEPTH), tl.float32)
        for k in range(0, depth, DEPTH):
            values = tl.load(
                source + input_stride.to(tl.int64) * k, (from_rows < outputs) & (k + from_columns < inputs), 0.0
            )
            largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
        unit, inverse = fp16_unit(tl.max(largest, 1)[:, None])
    tl.store(units + from_rows, unit)
    width = tl.num_programs(0) * ROWS
    part_size = width.to(tl.int64) * depth
    for k in range(0, depth, DEPTH):
        values = tl.load(
            source + input_stride.to(tl.int64) * k, (from_rows < outputs) & (k + from_columns < inputs), 0.0
        )
        values = values.to(tl.float64) * inverse
        split = stored_parts(values + values * enlargement, P)
        for part in tl.static_range(tl.constexpr(P.parts)):
            at = parts + part_size * part + weight_offsets(rows, k + columns, width, depth, P)
            tl.store(at, split[part], k + columns < depth)


@triton.jit
def weight_offsets(outputs, inputs, width, depth, P: tl.constexpr):
    """Tensor Cores read along the inputs. Plain FP32 reads along the outputs, or shared memory's banks collide."""
    if P.is_native:
        return inputs.to(tl.int64) * width + outputs
    else:
        return outputs.to(tl.int64) * depth + inputs


@triton.jit
def _undealt(index, AT_A_TIME: tl.constexpr, PER_THREAD: tl.constexpr):
    place = index % (4 * PER_THREAD)
    thread, turn = place // AT_A_TIME % 4, place // (4 * AT_A_TIME)
    return index - place + thread * PER_THREAD + turn * AT_A_TIME + place % AT_A_TIME
