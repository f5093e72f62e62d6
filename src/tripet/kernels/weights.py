"""Lay folded weights out for the kernels: padded, split, and transposed for the gradient."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tripet.kernels.epilogue import HALF_RUN
from tripet.kernels.launch import Card
from tripet.kernels.matrix import Matrix, pad_columns
from tripet.kernels.product import split_matrix
from tripet.numerics.precisions import Precision
from tripet.ops.protocol import Activation, AffineNorm, Linear, Norm, Table, Weights


@dataclass(frozen=True)
class FusedLinear:
    forward: Matrix
    backward: Matrix | None
    bias: Tensor
    geometry: Tensor | None
    norm: Norm | None
    activation: Activation
    outputs: int


@dataclass(frozen=True)
class FusedProjection:
    weight: Tensor
    bias: Tensor


def prepare(weights: Weights, precision: Precision, card: Card) -> object:
    """`precision` is that of the product, if `weights` is one."""

    def stored(values: Tensor) -> Tensor:
        return pad_columns(values.to(card.device, torch.float32)).contiguous()

    if isinstance(weights, Linear):
        return _linear(weights, precision, card)
    if isinstance(weights, Table):
        return replace(weights, rows=stored(weights.rows)), weights.rows.shape[1]
    if isinstance(weights, AffineNorm):
        return replace(weights, gain=stored(weights.gain), bias=stored(weights.bias))
    return FusedProjection(
        stored(weights.weight), torch.tensor([weights.bias], dtype=torch.float64, device=card.device)
    )


def _linear(linear: Linear, precision: Precision, card: Card) -> FusedLinear:
    halves = 2 if linear.activation == "gated" else 1
    outputs, inputs = linear.weight.shape

    def by_output(values: Tensor) -> Tensor:
        """Pads the last axis, which counts outputs; values and gates each on their own."""
        return _pad_sections(values.to(card.device), halves)

    def interleaved(values: Tensor) -> Tensor:
        """Puts each run of values next to its gates, where the epilogue expects them."""
        return values.unflatten(-1, (halves, -1, HALF_RUN.value)).transpose(-3, -2).flatten(-3)

    transposed = by_output(_pad_sections(linear.weight.to(card.device), linear.input_sections).T)
    return FusedLinear(
        forward=split_matrix(interleaved(transposed).T.contiguous(), precision, card, inputs),
        backward=split_matrix(transposed, precision, card, outputs) if inputs else None,
        bias=interleaved(by_output(linear.bias)).float().contiguous(),
        geometry=None if linear.geometry is None else by_output(linear.geometry.T).float().contiguous(),
        norm=linear.norm,
        activation=linear.activation,
        outputs=outputs // halves,
    )


def _pad_sections(values: Tensor, sections: int) -> Tensor:
    return torch.cat([pad_columns(section) for section in values.tensor_split(sections, dim=-1)], dim=-1)
