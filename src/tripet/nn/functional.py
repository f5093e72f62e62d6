"""`matmul` and `linear` in a chosen arithmetic, each call by the cheapest route that keeps torch's semantics.

A product that is not worth splitting is torch's own. One on ordinary tensors goes straight to the kernels. Only under
a transform, a compiler or a tensor subclass does it take the operator, whose dispatch costs more than a small product.
"""

import math
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tripet.errors import InputError
from tripet.nn.compute import arithmetic_on, compute, recordings
from tripet.nn.operator import batched_product
from tripet.numerics.torch_state import is_fp32_exact

_ORDINARY = ("CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect")
_OTHER_KEYS = ~reduce(or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, key)).raw_repr() for key in _ORDINARY))
"""The bits of the dispatch keys that mark a transform, a tracer, a subclass, or a tensor without plain storage."""


def matmul(a: Tensor, b: Tensor, precision: str = "auto", strategy: str | None = None) -> Tensor:
    """`torch.matmul` for FP32 tensors, in the arithmetic named."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise InputError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if b.ndim == 2:
        return linear(a, b.t(), None, precision, strategy)
    if b.ndim == 1:
        return linear(a, b[None], None, precision, strategy)[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b, precision, strategy)[..., 0, :]
    a, b = _as_fp32(a, a.device), _as_fp32(b, a.device)
    batch, (rows, depth), width = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    if _is_left_to_torch(math.prod(batch) * rows * depth * width, a.device, precision, strategy):
        return a @ b
    left, right = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return _reshaped(batched_product(left, right, None, precision, strategy), (*batch, rows, width))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    """`torch.nn.functional.linear` for FP32 tensors, in the arithmetic named."""
    device, (width, depth) = x.device, weight.shape
    x, weight, bias = _as_fp32(x, device), _as_fp32(weight, device), None if bias is None else _as_fp32(bias, device)
    if not x.ndim or x.shape[-1] != depth:
        raise InputError(f"shapes {tuple(x.shape)} and {(depth, width)} cannot be multiplied")
    if _is_left_to_torch(x.numel() * width, device, precision, strategy):
        return torch.nn.functional.linear(x, weight, bias)
    if torch.compiler.is_compiling() or not _are_ordinary(x, weight, bias):
        rows = x.reshape(1, math.prod(x.shape[:-1]), depth)
        return _reshaped(batched_product(rows, weight.t()[None], bias, precision, strategy), (*x.shape[:-1], width))
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Linear.apply(x, weight, bias, precision, strategy)
    return compute(x, weight, bias, precision, strategy)


class _Linear(torch.autograd.Function):
    """It has no `setup_context`, with which torch would inspect the signature at every call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *arithmetic: Any) -> Tensor:
        needs, ctx.arithmetic = ctx.needs_input_grad, arithmetic
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        return compute(x, weight, bias, *arithmetic)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(gradient, weight.t(), None, *ctx.arithmetic) if needs[0] else None,
            linear(_columns(gradient), _columns(x), None, *ctx.arithmetic) if needs[1] else None,
            _columns(gradient).sum(1) if needs[2] else None,
            None,
            None,
        )


def _columns(x: Tensor) -> Tensor:
    """A matrix with a column for each of the vectors in `x`."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).t()


def _is_left_to_torch(work: int, device: torch.device, precision: str, strategy: str | None) -> bool:
    """`work` is in multiply-adds. torch's own product serves only where its settings leave it true FP32."""
    is_small = work < _least_split_work(device, precision, strategy)
    return is_small and not recordings and not torch.is_autocast_enabled(device.type) and _is_fp32_exact(device)


@torch.compiler.assume_constant_result
def _least_split_work(device: torch.device, precision: str, strategy: str | None) -> int:
    return arithmetic_on(device, precision, strategy).least_split_work


# A compiled function is traced again when torch's matmul precision changes.
_is_fp32_exact = torch.compiler.assume_constant_result(is_fp32_exact)


def _are_ordinary(*tensors: Tensor | None) -> bool:
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return not keys & _OTHER_KEYS and forward_ad._current_level < 0


def _reshaped(out: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Not a view of the operator's output, so that an in-place activation can follow without a copy in the gradient."""
    return torch.ops.aten._unsafe_view(out, shape)


def _as_fp32(x: Tensor, device: torch.device) -> Tensor:
    """Under autocast, other operations hand on half-precision values. The product keeps the arithmetic named."""
    if x.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled(device.type):
        x = x.float()
    if x.dtype != torch.float32 or x.device != device:
        raise InputError(f"operands must be float32 and on one device, not {x.dtype} on {x.device}")
    return x
