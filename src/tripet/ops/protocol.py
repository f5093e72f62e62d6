"""The operations that PET is wired from, and the float64 weights that they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from torch import Tensor

LAYER_NORM_EPSILON = 1e-5

Activation = Literal["none", "silu", "gated"]
Key = Literal["element", "neighbor_element", "condition"]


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

    weight: Tensor
    bias: Tensor
    norm: Norm | None = None
    activation: Activation = "none"
    geometry: Tensor | None = None
    input_sections: int = 1
    """2 if x is an edge and its reverse, side by side."""


@dataclass(frozen=True)
class AffineNorm:
    norm: Norm
    gain: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Table:
    rows: Tensor
    key: Key


@dataclass(frozen=True)
class Projection:
    """The last layer of an energy head, in eV."""

    weight: Tensor
    bias: float


Weights = Linear | AffineNorm | Table | Projection

Rows = TypeVar("Rows")
"""One row of features per atom or per edge, in a backend's own form."""


class Ops(Protocol[Rows]):
    """The operations, bound to one set of edges. `weights` are what the backend prepared from the class named."""

    def look_up(self, table: object, add: Rows | None = None) -> Rows:
        """The rows of a `Table` that its key selects."""

    def linear(self, x: Rows | None, weights: object, add: Sequence[Rows] = ()) -> Rows:
        """A `Linear`, plus residuals. Activated rows take no residuals, and feed one `linear` or one `read_out`."""

    def normalize(self, x: Rows, weights: object) -> Rows:
        """An `AffineNorm`."""

    def attend(self, nodes: Rows, edges: Rows, heads: int) -> tuple[Rows, Rows]:
        """Attention among each atom's node and edges, from [Q, K, V] rows. Each key counts by its cutoff weight."""

    def pair_with_reverse(self, edges: Rows) -> Rows:
        """[edge, reversed edge] under a LayerNorm without gain or bias."""

    def average_with_reverse(self, messages: Rows, edges: Rows) -> Rows:
        """(message + reversed edge) / 2."""

    def read_out(self, nodes: Rows, node_weights: object, edges: Rows, edge_weights: object) -> None:
        """Add to each atom's energy its node's `Projection`, and those of its edges times their cutoff weights."""
