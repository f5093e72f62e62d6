"""What each of the backends in `tripet.backends` provides.

A step goes from a `NeighborList` to `Pairs`, to an `EdgeSet`, to the `Ops` that PET is wired from, and back.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tripet.numerics.precisions import Precision
from tripet.ops.dispersion import Dispersion
from tripet.ops.domain import Domain
from tripet.ops.weights import AffineNorm, Attention, Embedding, Head, Linear, Mlp, Prepared, WeightBuffers
from tripet.structures.output_buffer import OutputBuffer
from tripet.structures.system import CheckResults, System

Rows = TypeVar("Rows")
"""One row of features per atom or per edge, in a backend's own form."""

_Made = TypeVar("_Made", covariant=True)


@dataclass(frozen=True)
class Part:
    """A range of centre atoms, and their edges."""

    atoms: slice
    edges: slice


class Ops(Protocol[Rows, Prepared]):
    """The network's sub-blocks, bound to all atoms or to a `Part`. They may be called in any order.

    A part is given its `reverse` rows, since its edges' reverses belong to other parts.
    """

    def look_up(self, embedding: Embedding, add: Rows | None = None) -> Rows:
        """The rows that the embedding's key selects."""

    def linear(self, x: Rows, weights: Prepared, add: Sequence[Rows] = ()) -> Rows:
        """A `Linear` with no norm or activation, plus up to two residuals."""

    def mlp(self, x: Rows | None, weights: Mlp[Prepared], add: Sequence[Rows] = ()) -> Rows:
        """An MLP with its norm, plus up to two residuals. Without `x`, its input is the edges' geometry and element."""

    def attention(
        self, nodes: Rows, edges: Rows, weights: Attention[Prepared], add_to_nodes: Sequence[Rows]
    ) -> tuple[Rows, Rows]:
        """Attention over each atom's node and edges, with keys weighted by cutoff. The edges are their own residual."""

    def normalize(self, x: Rows, weights: AffineNorm) -> Rows: ...

    def combine(self, messages: Rows, edges: Rows, reverse: Rows | None, weights: Mlp[Prepared]) -> Rows:
        """message + edge + the MLP of [edge, reversed edge], which is under a LayerNorm without gain or bias."""

    def average_with_reverse(self, messages: Rows, edges: Rows, reverse: Rows | None) -> Rows:
        """(message + reversed edge) / 2."""

    def read_out(
        self, nodes: Rows, edges: Rows, shared: Prepared | None, heads: Sequence[tuple[Head[Prepared], Tensor | None]]
    ) -> None:
        """Run each head. On the nodes, all of them start with the `shared` layer.

        A head's projections add to each atom's energy: its node's, and its edges' times their cutoff weights. The
        tensor beside a head gets the **pooled** features: each atom's node, its edges summed by cutoff weight, 1, and
        the summed weight.
        """

    def input(self, values: Tensor, of_edges: bool) -> Rows:
        """Turn a tensor that `output` gave back into rows, by which `backward` can differentiate."""

    def output(self, rows: Rows) -> Tensor: ...

    def backward(self, seeds: Sequence[tuple[Rows, Tensor]], inputs: Sequence[Rows]) -> list[Tensor | None]:
        """Run the backward pass from the energy and `seeds` (rows with their gradients). Gives those of `inputs`."""

    def backward_by_weights(self) -> list[tuple[Tensor, Tensor]]:
        """Run training's backward pass. Gives (tensor, gradient) pairs, from which autograd reaches the weights."""


class EdgeSet(Protocol):
    """One step's edges. Its ops add energies and geometry gradients to it."""

    reverse: Tensor

    @property
    def starts(self) -> Tensor:
        """Atom i owns edges starts[i] to starts[i + 1]."""

    def ops(self, part: Part | None = None, by_weights: bool = False) -> Ops[Any, Any]:
        """The ops for all atoms or a part. In grad mode they record for a gradient by geometry, or by weights."""

    def new_edge_rows(self, count: int) -> Tensor:
        """Zeros, shaped like the `output` of `count` edge tokens."""

    def add_to(self, per_atom: Tensor) -> None:
        """Add each atom's energy, force and virial, from what the ops accumulated. A pair's atoms split its virial."""


class Pairs(Protocol):
    """One step's system, checked, and its pairs within reach. A flagged structure has none."""

    system: System
    checked: CheckResults

    def count_edges(self) -> int:
        """The number of edges. This waits for the device."""

    def edges(self, capacity: int) -> EdgeSet:
        """Select the edges. If they exceed `capacity` there are none, and every structure gets `Flag.OVERFLOW`."""

    def beside_network(self) -> AbstractContextManager[None]:
        """A context for work that may overlap the network's. It ends before `EdgeSet.add_to` adds anything."""

    def sum_by_structure(self, values: Tensor) -> Tensor:
        """Sum the rows of each structure's atoms, in float64."""

    def finish(self, buffer: OutputBuffer, divisors: Tensor) -> None:
        """Turn the atoms' virials into stresses by `divisors`, and fill in each structure's sums and flags."""


class Term(Protocol):
    """A term that is added to the network's energy, summed over `Pairs`. Each rank adds that of its own pairs."""

    def add_to(self, per_atom: Tensor, pairs: Any) -> None:
        """Add each atom's energy, force and virial. `pairs` are the backend's own."""


class FarTerm(Protocol):
    """A term that reaches too far for `Pairs`. It finds its own partners, and divides its work over the ranks."""

    @property
    def bytes_per_atom(self) -> int:
        """The memory that it takes while it runs."""

    def add_to(self, per_atom: Tensor, pairs: Any, domain: Domain | None) -> None: ...


class NeighborList(Protocol):
    """Candidate pairs that last from one step to the next, for systems whose tensors have the same lengths."""

    @property
    def nbytes(self) -> int:
        """The memory that the list holds, and that its pairs take during a step."""

    def pairs(self, system: System, domain: Domain | None = None) -> Pairs:
        """Check the structures, and search again in those that have moved too far."""

    def grow(self) -> bool:
        """Make room if a search has overflowed, and say whether one had. Reads the device."""


class Backend(Protocol[_Made]):
    """One model's operations, on one device."""

    dtype: torch.dtype
    """The type of activations."""

    @property
    def searches(self) -> int:
        """How many steps so far have had to search for neighbours."""

    def search_radius(self, reach: float, atoms: int) -> float: ...

    def prepare(self, linear: Linear, precision: Precision, buffers: WeightBuffers) -> _Made:
        """Lay a layer out for this backend. Whatever a CUDA graph will read must lie in `buffers`."""

    def prepared_bytes(self, precision: Precision) -> int:
        """The bytes that one value of a `Linear`'s weight takes once it is prepared."""

    def store(self, values: Tensor) -> Tensor:
        """Convert weights other than a `Linear`'s to the form that the ops read."""

    def zbl(self, constants: Tensor) -> Term: ...

    def dispersion(self, constants: Dispersion) -> FarTerm: ...

    def neighbor_list(self, reach: float, atoms: int, structures: int) -> NeighborList: ...

    def running(self) -> AbstractContextManager[None]:
        """A context with the settings of torch that a step needs."""

    def sample(self, atoms: int, edges: int) -> AbstractContextManager[EdgeSet]:
        """Made-up edges, on which the ops take the memory that they would on real ones."""
