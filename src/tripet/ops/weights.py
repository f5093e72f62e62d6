"""The weights that the operations take. A backend prepares a `Linear` in its own form, and only stores the others."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

LAYER_NORM_EPSILON = 1e-5

Activation = Literal["none", "silu", "gated"]
Key = Literal["element", "neighbor_element", "condition"]
Prepared = TypeVar("Prepared")
"""A `Linear` in a backend's own form."""


@dataclass(frozen=True)
class Norm:
    """Divide each row by its root mean square, after removing its mean if `centred`."""

    centred: bool
    epsilon: float


@dataclass(frozen=True)
class Linear:
    """activation(norm(x) @ weight.T + bias), where "gated" is the first half times the sigmoid of the second.

    An edge's first layer has a bias row per neighbour element, and adds (x, y, z, d) @ geometry.T.
    """

    name: str
    weight: Tensor
    bias: Tensor
    norm: Norm | None = None
    activation: Activation = "none"
    geometry: Tensor | None = None
    input_sections: int = 1
    """It is 2 if x is an edge and its reverse, side by side."""

    def sections(self) -> list[Tensor]:
        """The weight alone; or for an edge beside its reverse, the weights for their sum and for their difference."""
        if self.input_sections == 1:
            return [self.weight]
        own, reverse = self.weight.chunk(2, dim=1)
        return [(own + reverse) / 2, (own - reverse) / 2]


@dataclass(frozen=True)
class AffineNorm:
    norm: Norm
    gain: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Embedding:
    rows: Tensor
    key: Key
    width: int
    """The number of features. A backend may pad the rows beyond it."""


@dataclass(frozen=True)
class Projection:
    """A last layer with one output. It is one vector and one float64 bias, or else one of each for every atom."""

    weight: Tensor
    bias: Tensor

    @property
    def is_by_atom(self) -> bool:
        return self.weight.ndim == 2


@dataclass(frozen=True)
class Mlp(Generic[Prepared]):
    hidden: Prepared
    output: Prepared


@dataclass(frozen=True)
class Attention(Generic[Prepared]):
    qkv: Prepared
    """K and V have no bias."""
    node_output: Prepared
    edge_output: Prepared
    heads: int


@dataclass(frozen=True)
class Head(Generic[Prepared]):
    """The layers that turn the nodes and the edges into one head's features."""

    node_layers: tuple[Prepared, ...]
    edge_layers: tuple[Prepared, ...]
    bypass: Prepared | None = None
    """If the heads share a layer, the first node layer also adds the nodes: through this, or else as they are."""
    projections: tuple[Projection, Projection] | None = None
    """The last layers of the node and of the edges. They seed the backward pass, which skips a head without them."""


class WeightBuffers:
    """Memory for prepared weights. After `rewind` it hands out the same tensors again, which CUDA graphs rely on."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._tensors, self._taken = device, list[Tensor](), 0

    def rewind(self) -> None:
        self._taken = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._taken == len(self._tensors):
            self._tensors.append(torch.empty(shape, dtype=dtype, device=self._device))
        self._taken += 1
        return self._tensors[self._taken - 1].detach()

    def hold(self, values: Tensor) -> Tensor:
        """Copy `values` into the next buffer. Autograd still reaches them through the copy."""
        return self.empty(values.shape, values.dtype).copy_(values)
