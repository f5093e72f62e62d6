"""One step's edges in plain torch, and the way from their gradients back to forces."""

import torch
from torch import Tensor

from tripet.backends.plain.ops import PlainOps, storage_dtype
from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.domain import Domain
from tripet.ops.edges import Edges, keys_of, select_edges
from tripet.ops.pair_list import PairList, add_by_autograd
from tripet.ops.protocol import Part
from tripet.structures.output_buffer import ENERGY
from tripet.structures.system import CheckResults


class PlainEdgeSet:
    """See `EdgeSet`. The network's gradient stops at the edges, so parts can be differentiated one at a time."""

    def __init__(
        self, near: PairList[Tensor], checked: CheckResults, hypers: Hypers, precision: Precision, domain: Domain | None
    ) -> None:
        self._near, self._token_width, self._precision = near.differentiable(), hypers.d_pet, precision
        self._elements, self._conditions = checked.element_rows.long(), checked.condition_rows.long()
        self._edges = edges = select_edges(self._near, len(self._elements), hypers, domain)
        self._energies = edges.geometry.new_zeros(len(self._elements))
        self._gradients = torch.zeros_like(edges.geometry), torch.zeros_like(edges.log_weights)
        self.starts = torch.searchsorted(edges.centres, torch.arange(len(self._elements) + 1).to(edges.centres))
        self.reverse = edges.reverse

    def ops(self, part: Part | None = None, by_weights: bool = False) -> PlainOps:
        atoms, rows = (part.atoms, part.edges) if part else (slice(0, None), slice(0, None))
        own = Edges(*(values.detach() for values in vars(self._edges.of(atoms, rows)).values()))
        for values, gradient in zip((own.geometry, own.log_weights), self._gradients, strict=True):
            values.requires_grad_(not by_weights).grad = gradient[rows]
        keys = keys_of(atoms, own, self._elements, self._conditions)
        return PlainOps(own, keys, self._energies[atoms], self._precision)

    def new_edge_rows(self, count: int) -> Tensor:
        return self._energies.new_zeros(count, self._token_width, dtype=storage_dtype(self._precision))

    def add_to(self, per_atom: Tensor) -> None:
        per_atom[:, ENERGY] += self._energies
        of_geometry, of_log_weights = self._gradients
        # The gradients are folded into one number, since passing them to autograd imports SymPy, which takes 0.3 s.
        total = self._edges.geometry.flatten().dot(of_geometry.flatten()) + self._edges.log_weights.dot(of_log_weights)
        add_by_autograd(per_atom, self._near, total)
