"""A batched product as one torch operator, whose derivatives of every kind are that operator again."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tripet.nn.compute import compute


# The compiler's front end refuses a function with its own `jvp`; its back end traces one rightly.
@torch.compiler.allow_in_graph
def batched_product(a: Tensor, b: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    """(batches, rows, depth) @ (batches, depth, width) + (width,)"""
    return _Product.apply(a, b, bias, precision, strategy)


@torch.library.custom_op("tripet::product", mutates_args=())
def _operator(a: Tensor, b: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    if len(a) == 1:
        return compute(a, b[0].t(), bias, precision, strategy)
    return compute(a, b.mT, bias, precision, strategy)


@_operator.register_fake
def _output_like(a: Tensor, b: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    return a.new_empty(a.shape[0], a.shape[1], b.shape[2])


class _Product(torch.autograd.Function):
    """An operator cannot have a rule for forward mode, where torch then takes its derivative to be zero."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
        return _operator(a, b, bias, precision, strategy)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, _, *ctx.arithmetic = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        a, b = ctx.saved_tensors
        return (
            batched_product(gradient, b.mT, None, *ctx.arithmetic) if ctx.needs_input_grad[0] else None,
            batched_product(a.mT, gradient, None, *ctx.arithmetic) if ctx.needs_input_grad[1] else None,
            gradient.sum((0, 1)) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        a_tangent, b_tangent, bias_tangent, *_ = tangents
        # torch turns forward mode off here, which would lose an outer `jvp`'s share of these sums.
        with forward_ad._set_fwd_grad_enabled(True):
            a, b = (forward_ad.unpack_dual(operand).primal for operand in ctx.saved_tensors)
            total = a.new_zeros(*a.shape[:2], b.shape[2])
            for left, right in ((a_tangent, b), (a, b_tangent)):
                if left is not None and right is not None:
                    total = total + batched_product(left, right, None, *ctx.arithmetic)
            return total if bias_tangent is None else total + bias_tangent

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], a: Tensor, b: Tensor, bias: Tensor | None, *arithmetic: Any
    ) -> tuple[Tensor, int]:
        (a_axis, b_axis, bias_axis, *_), size = axes, info.batch_size
        a = a[:, None].expand(-1, size, -1, -1) if a_axis is None else a.movedim(a_axis, 1)
        batches, _, rows, _ = a.shape
        if b_axis is None:
            # More rows against one weight, which suits the fast kernel.
            out = batched_product(a.flatten(1, 2), b, None, *arithmetic).unflatten(1, (size, rows))
        else:
            out = batched_product(a.flatten(0, 1), b.movedim(b_axis, 1).flatten(0, 1), None, *arithmetic)
            out = out.unflatten(0, (batches, size))
        if bias is not None:
            out = out + (bias if bias_axis is None else bias.movedim(bias_axis, 0)[:, None])
        return out, 1


# An exported program holds the bare operator.
_operator.register_autograd(_Product.backward, setup_context=_Product.setup_context)
