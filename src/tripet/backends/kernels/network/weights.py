"""Lay folded weights out for the kernels: padded, split, and transposed for the gradient."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tripet.backends.kernels.launch import Card
from tripet.backends.kernels.products.epilogue import HALF_RUN
from tripet.backends.kernels.products.matrix import Matrix, pad_columns
from tripet.backends.kernels.products.multiply import split_matrix
from tripet.numerics.precisions import K_BLOCK, Precision
from tripet.ops.weights import LAYER_NORM_EPSILON, Activation, Linear, Norm


@dataclass(frozen=True)
class FusedLinear:
    forward: Matrix
    backward: Matrix | None
    bias: Tensor
    geometry: Tensor | None
    norm: Norm | None
    by_pair: tuple[Matrix, Matrix] | None
    """For an edge beside its reverse, the forward and backward matrices of a paired product."""
    activation: Activation
    outputs: int
    unpadded: int
    """See `Form.unpadded`."""


def prepare(linear: Linear, precision: Precision, card: Card) -> FusedLinear:
    halves = 2 if linear.activation == "gated" else 1
    outputs, inputs = linear.weight.shape
    section = inputs // linear.input_sections

    def by_output(values: Tensor) -> Tensor:
        """Pads the last axis, which counts outputs; values and gates each on their own."""
        return _pad_sections(values.to(card.device), halves)

    def interleaved(values: Tensor) -> Tensor:
        """Puts each run of values next to its gates, where the epilogue expects them."""
        return values.unflatten(-1, (halves, -1, HALF_RUN.value)).transpose(-3, -2).flatten(-3)

    # `pair_with_reverse` leaves its norm to the product.
    norm, by_pair = Norm(True, LAYER_NORM_EPSILON) if linear.input_sections == 2 else linear.norm, None
    if norm and norm.centred:
        linear = replace(linear, weight=linear.weight - linear.weight.mean(1, keepdim=True))
    if linear.input_sections == 2:
        sections = [by_output(pad_columns(part).T) for part in linear.sections()]
        by_pair = (
            split_matrix(torch.cat(sections).T.contiguous(), precision, card, inputs // 2),
            split_matrix(torch.cat(sections, dim=1), precision, card, outputs),
        )
    transposed = by_output(_pad_sections(linear.weight, linear.input_sections).T)
    return FusedLinear(
        forward=split_matrix(interleaved(transposed).T.contiguous(), precision, card, inputs),
        backward=split_matrix(transposed, precision, card, outputs) if inputs else None,
        bias=by_output(linear.bias).float().contiguous(),
        geometry=None if linear.geometry is None else by_output(linear.geometry.T).float().contiguous(),
        norm=norm,
        by_pair=by_pair,
        activation=linear.activation,
        outputs=outputs // halves,
        unpadded=section if section % K_BLOCK else 0,
    )


def _pad_sections(values: Tensor, sections: int) -> Tensor:
    return torch.cat([pad_columns(section) for section in values.tensor_split(sections, dim=-1)], dim=-1)
