"""The operations that PET is wired from, and the float64 weights that they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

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

    name: str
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


@dataclass(frozen=True)
class Part:
    """A range of centre atoms, and their edges."""

    atoms: slice
    edges: slice


Rows = TypeVar("Rows")
"""One row of features per atom or per edge, in a backend's own form."""


class Ops(Protocol[Rows]):
    """The operations, bound to all atoms or to a `Part`. `weights` are prepared by the backend from the class named."""

    def look_up(self, table: object, add: Rows | None = None) -> Rows:
        """The rows of a `Table` that its key selects."""

    def linear(self, x: Rows | None, weights: object, add: Sequence[Rows] = ()) -> Rows:
        """A `Linear`, plus residuals. Activated rows take no residuals, and feed one `linear` or `read_out`."""

    def normalize(self, x: Rows, weights: object) -> Rows:
        """An `AffineNorm`."""

    def attend(self, nodes: Rows, edges: Rows, heads: int) -> tuple[Rows, Rows]:
        """Attention among each atom's node and edges, from [Q, K, V] rows. Each key counts by its cutoff weight."""

    def pair_with_reverse(self, edges: Rows, reverse: Rows | None) -> Rows:
        """[edge, reversed edge] under a LayerNorm without gain or bias. A part is given its `reverse` rows."""

    def average_with_reverse(self, messages: Rows, edges: Rows, reverse: Rows | None) -> Rows:
        """(message + reversed edge) / 2."""

    def read_out(self, nodes: Rows, node_weights: object, edges: Rows, edge_weights: object) -> None:
        """Add to each atom's energy its node's `Projection`, and those of its edges times their cutoff weights."""

    def pool(self, out: Tensor, nodes: Rows, edges: Rows) -> None:
        """Fill each atom's row of `out` with its node, its edges summed by cutoff weight, 1, and the summed weight."""

    def detached(self, rows: Rows) -> Rows:
        """The same rows, for a use that takes no part in the gradient."""

    def input(self, values: Tensor, of_edges: bool) -> Rows:
        """Rows from a tensor that `output` gave."""

    def output(self, rows: Rows) -> Tensor: ...

    def backward(self, seeds: Sequence[tuple[Rows, Tensor]], inputs: Sequence[Rows]) -> list[Tensor | None]:
        """Differentiate the energy, and `seeds` (outputs with their gradients), by the geometry and by `inputs`."""


class Graph(Protocol):
    """One step's edges. Its ops add energies and geometry gradients to it."""

    @property
    def starts(self) -> Tensor:
        """Atom i owns edges starts[i] to starts[i + 1]."""

    @property
    def reverse(self) -> Tensor: ...

    def ops(self, part: Part | None = None) -> Ops[Any]: ...

    def new_edge_rows(self, count: int) -> Tensor:
        """Zeros, shaped like the `output` of `count` edge tokens."""

    def table(self, with_baseline: bool) -> Tensor:
        """Each atom's energy, force and virial from all that was added, and the composition and ZBL if asked."""
