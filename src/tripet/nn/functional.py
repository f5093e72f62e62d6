"""`matmul`, as one torch operator whose gradients are that operator again."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tripet.errors import InputError
from tripet.numerics.emulation import emulated_product
from tripet.numerics.selection import select_arithmetic, select_device
from tripet.numerics.torch_state import exact_arithmetic


@dataclass(frozen=True)
class ProductRun:
    batches: int
    rows: int
    depth: int
    width: int
    precision: str


# Not a context variable: gradients run on autograd's own threads.
_recordings: list[list[ProductRun]] = []


@contextmanager
def record_products() -> Iterator[list[ProductRun]]:
    """Collects what each product runs as while the block is active, gradients included."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def matmul(a: Tensor, b: Tensor, precision: str = "auto", strategy: str | None = None) -> Tensor:
    """`torch.matmul` for FP32 tensors, in the arithmetic named."""
    return affine(a, b, None, precision, strategy)


def affine(a: Tensor, b: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    """a @ b + bias, where `bias` is a vector."""
    for operand in (a, b) if bias is None else (a, b, bias):
        if operand.dtype != torch.float32 or operand.device != a.device:
            raise InputError(f"operands must be float32 and on one device, not {operand.dtype} on {operand.device}")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise InputError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if b.ndim == 1:
        return affine(a, b[:, None], bias, precision, strategy)[..., 0]
    if a.ndim == 1:
        return affine(a[None], b, bias, precision, strategy)[..., 0, :]
    leading: tuple[int, ...]
    if b.ndim == 2:
        leading, left, right = a.shape[:-1], a.reshape(1, math.prod(a.shape[:-1]), a.shape[-1]), b[None]
    else:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left, right = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
        leading = (*batch, a.shape[-2])
    # Not a view of the operator's output, so that an in-place activation can follow without a copy in the gradient.
    out = _product(left, right, bias, precision, strategy)
    return torch.ops.aten._unsafe_view(out, (*leading, b.shape[-1]))


@torch.library.custom_op("tripet::product", mutates_args=())
def _product(a: Tensor, b: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    (batches, rows, depth), width, device = a.shape, b.shape[2], select_device(a.device)
    chosen = select_arithmetic(precision, strategy, device).for_product(depth, width, batches * rows)
    for recording in _recordings:
        recording.append(ProductRun(batches, rows, depth, width, chosen.name))
    is_split = not chosen.is_native and a.numel() and b.numel()
    if is_split and device.type == "cuda":
        from tripet.kernels.launch import Card
        from tripet.kernels.standalone import standalone_product

        with torch.cuda.device(device):
            return standalone_product(a, b, bias, chosen, Card.of(device))
    with exact_arithmetic(device):
        if chosen.name == "fp64":
            out = (a.double() @ b.double()).float()
        else:
            out = emulated_product(a, b, chosen) if is_split else a @ b
    return (out if bias is None else out.add_(bias)).contiguous()


@_product.register_fake
def _output_like(a: Tensor, b: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    return a.new_empty(a.shape[0], a.shape[1], b.shape[2])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, *ctx.arithmetic = inputs
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    return (
        _product(gradient, b.mT, None, *ctx.arithmetic) if ctx.needs_input_grad[0] else None,
        _product(a.mT, gradient, None, *ctx.arithmetic) if ctx.needs_input_grad[1] else None,
        gradient.sum((0, 1)) if ctx.needs_input_grad[2] else None,
        None,
        None,
    )


_product.register_autograd(_gradients, setup_context=_remember)
