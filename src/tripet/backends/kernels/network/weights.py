"""Lay folded weights out for the kernels: padded, split, and transposed for the gradient."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tripet.backends.kernels.launch import Card
from tripet.backends.kernels.products.epilogue import HALF_RUN, Form
from tripet.backends.kernels.products.matrix import Matrix, padded
from tripet.backends.kernels.products.multiply import split_matrix
from tripet.numerics.precisions import K_BLOCK, Precision
from tripet.ops.weights import LAYER_NORM_EPSILON, Linear, Norm, WeightBuffers


class Matrices(NamedTuple):
    forward: Matrix
    backward: Matrix
    weight: Tensor | None
    """The weight that they were split from, if it needs a gradient."""


@dataclass(frozen=True)
class FusedLinear:
    matrices: dict[bool, Matrices]
    """The matrices of the plain product under False, and of the paired one, if the layer has it, under True."""
    bias: Tensor
    geometry: Tensor | None
    form: Form
    norm_size: tuple[int, float]
    """The width and the epsilon of the form's norm."""
    outputs: int

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.matrices[False].weight, self.bias, self.geometry


def prepare(linear: Linear, precision: Precision, card: Card, buffers: WeightBuffers) -> FusedLinear:
    (outputs, inputs), sections = linear.weight.shape, linear.input_sections
    halves, section = 2 if linear.activation == "gated" else 1, inputs // sections
    norm = Norm(True, LAYER_NORM_EPSILON) if sections == 2 else linear.norm
    form = Form(linear.activation, "rms" if norm else None)
    if norm and norm.centred:
        linear = replace(linear, weight=linear.weight - linear.weight.mean(1, keepdim=True))
        form = replace(form, norm="layer", unpadded=section if section % K_BLOCK else 0)

    def split(weight: Tensor, terms: int) -> Matrix:
        return split_matrix(weight, precision, card, terms, empty=buffers.empty)

    def trained(weight: Tensor) -> Tensor | None:
        return weight if weight.requires_grad else None

    weight = _padded(_padded(linear.weight, 0, halves), 1, sections)
    # The epilogue expects each run of a gated layer's values next to its gates.
    interleaved = (
        weight.detach().unflatten(0, (halves, -1, HALF_RUN.value)).transpose(0, 1).flatten(0, 2) if inputs else weight
    )
    forward = split(interleaved, inputs)
    matrices = {False: Matrices(forward, split(weight.T, outputs) if inputs else forward, trained(weight))}
    if sections == 2:
        halved = [_padded(_padded(part, 0), 1) for part in linear.sections()]
        both = torch.cat(halved, 1)
        matrices[True] = Matrices(split(both, section), split(torch.cat(halved).T, outputs), trained(both))
    bias = buffers.hold(_padded(linear.bias, -1, halves).float())
    geometry = None if linear.geometry is None else buffers.hold(_padded(linear.geometry.T, -1).float())
    return FusedLinear(matrices, bias, geometry, form, (inputs, norm.epsilon) if norm else (0, 0.0), outputs // halves)


def _padded(values: Tensor, axis: int, sections: int = 1) -> Tensor:
    """Pad each of the axis's equal sections with zeros, up to a whole number of K blocks."""
    size = values.shape[axis] // sections
    if size == padded(size):
        return values
    by_section = values.movedim(axis, -1).unflatten(-1, (sections, size))
    return pad(by_section, (0, padded(size) - size)).flatten(-2).movedim(-1, axis)
