"""One step's edges in plain torch, and the way from their gradients back to forces."""

import torch
from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.edges import Edges, Pairs, forces_and_virials, select_edges
from tripet.ops.indexing import sum_into
from tripet.ops.plain import PlainOps, storage_dtype
from tripet.ops.protocol import Key, Part
from tripet.ops.zbl import zbl_energies


class PlainGraph:
    """See `Graph`. The network's gradient stops at the edges, so parts can be differentiated one at a time."""

    def __init__(
        self,
        pairs: Pairs,
        element_rows: Tensor,
        condition_rows: Tensor,
        hypers: Hypers,
        baseline: tuple[Tensor, Tensor | None],
        precision: Precision,
    ) -> None:
        self._pairs, self._elements, self._conditions = pairs, element_rows, condition_rows
        self._width, self._baseline, self._precision = hypers.d_pet, baseline, precision
        edges = self._edges = select_edges(pairs, len(element_rows), hypers)
        self._energies = edges.geometry.new_zeros(len(element_rows))
        self._gradients = torch.zeros_like(edges.geometry), torch.zeros_like(edges.log_weights)
        self.starts = torch.searchsorted(edges.centres, torch.arange(len(element_rows) + 1, device=element_rows.device))
        self.reverse = edges.reverse

    def ops(self, part: Part | None = None) -> PlainOps:
        atoms, rows = (part.atoms, part.edges) if part else (slice(0, None), slice(0, None))
        edges = self._edges
        geometry, log_weights = (
            values[rows].detach().requires_grad_() for values in (edges.geometry, edges.log_weights)
        )
        geometry.grad, log_weights.grad = (gradients[rows] for gradients in self._gradients)
        keys: dict[Key, Tensor] = {
            "element": self._elements[atoms],
            "neighbor_element": self._elements[edges.neighbors[rows]],
            "condition": self._conditions[atoms],
        }
        own = Edges(edges.centres[rows] - atoms.start, edges.neighbors[rows], edges.reverse, geometry, log_weights)
        return PlainOps(own, keys, self._energies[atoms], self._precision)

    def new_edge_rows(self, count: int) -> Tensor:
        return self._energies.new_zeros(count, self._width, dtype=storage_dtype(self._precision))

    def table(self, with_baseline: bool) -> Tensor:
        pairs, elements, energies = self._pairs, self._elements, self._energies
        roots, seeds = [self._edges.geometry, self._edges.log_weights], list(self._gradients)
        composition, zbl = self._baseline
        if with_baseline:
            energies = energies + composition[elements]
        if with_baseline and zbl is not None:
            repulsion = zbl_energies(zbl[elements[pairs.centres], elements[pairs.neighbors]], pairs.distances)
            energies = energies + sum_into(len(elements), pairs.centres, repulsion.detach())
            roots.append(repulsion)
            seeds.append(torch.ones_like(repulsion))
        (gradients,) = torch.autograd.grad(roots, pairs.vectors, seeds)
        return torch.cat([energies[:, None], forces_and_virials(pairs, gradients, len(elements))], dim=1)
