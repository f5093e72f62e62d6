"""Launch the geometry kernels: candidates to edges before the network, its gradients to forces after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from tripet.backends.kernels.geometry import sums
from tripet.backends.kernels.geometry.arrays import (
    BLOCK,
    CandidateArrays,
    EdgeArrays,
    NetworkTotals,
    PairArrays,
    RowOrder,
    SearchState,
    warps_for,
)
from tripet.backends.kernels.geometry.edges import count_edges, fill_edges, pair_edges
from tripet.backends.kernels.geometry.forces import sum_edges, sum_near_pairs
from tripet.backends.kernels.geometry.radii import find_radii
from tripet.backends.kernels.launch import ceil_div, launch
from tripet.backends.kernels.network.edge_set import FusedEdgeSet
from tripet.backends.kernels.network.rows import RowSet
from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.domain import Domain
from tripet.structures.output_buffer import OutputBuffer
from tripet.structures.system import CheckResults, System


@dataclass(frozen=True)
class ModelOnCard:
    """What a step needs of a model, other than its weights."""

    hypers: Hypers
    rows_by_number: Tensor
    attention_precision: Precision
    node_stream: torch.cuda.Stream | None
    side_stream: torch.cuda.Stream | None


class FusedPairs:
    """See `Pairs`. The constructor finds the radii and counts the edges."""

    def __init__(
        self,
        model: ModelOnCard,
        system: System,
        checked: CheckResults,
        listed: CandidateArrays,
        searched: SearchState,
        domain: Domain | None,
    ) -> None:
        self.system, self.listed, self._model, self.searched, self._domain = system, listed, model, searched, domain
        self.checked = checked._replace(flags=checked.flags[:-1], volumes=checked.volumes[:-1])
        hypers, atoms = model.hypers, len(system.positions)
        self._atoms, self._probes = atoms, hypers.grid_probes if hypers.radius_method == "grid" else 2
        self.warps = warps_for(atoms)
        self._integers, self._doubles = listed.counts.new_empty, listed.lattices.new_empty
        near = self.near = PairArrays(
            counts=self._integers(atoms),
            candidates=self._integers(len(listed.neighbors)),
            distances=self._doubles(len(listed.neighbors)),
            radii=self._doubles(atoms),
            probes=self._doubles(atoms, self._probes),
        )
        method = hypers.radius_method, self._probes, triton.next_power_of_2(self._probes)
        launch(find_radii, atoms, listed, searched, checked.flags, near, *method, num_warps=self.warps)
        self._take_from_owners(near.radii)
        self._take_from_owners(near.probes)
        counts = self._integers(2 * atoms)
        launch(count_edges, atoms, listed, near, counts, num_warps=self.warps)
        self._ends, self.live_edges = counts.cumsum(0, dtype=torch.int32), self._integers(1)

    def count_edges(self) -> int:
        return int(self._ends[self._atoms - 1])

    def edges(self, capacity: int) -> FusedEdgeSet:
        room = max(1, capacity)  # Kernels need an address even if there are no edges.
        edges = EdgeArrays(
            starts=self._integers(self._atoms + 1),
            centres=self._integers(room),
            neighbors=self._integers(room),
            neighbor_elements=self._integers(room),
            reverse=self._integers(room),
            geometry=self._doubles(room, 4, dtype=torch.float32),
            log_weights=self._doubles(room, dtype=torch.float32),
            log_weight_slopes=self._doubles(room),
        )
        counts = self.live_edges, self._ends, self.searched.demand, capacity
        arguments = self.listed, self.near, edges, *counts, self._model.hypers.cutoff_function
        launch(fill_edges, self._atoms, *arguments, num_warps=self.warps)
        paired = None
        if self._domain:
            edges.reverse[:capacity] = self._domain.find_reverse(edges.centres[:capacity], edges.neighbors[:capacity])
        else:
            integers = self._integers
            paired = RowOrder(integers(room), torch.empty_like(edges.geometry), integers(room), integers(room))
            launch(pair_edges, ceil_div(room, BLOCK.value), edges, paired, self._ends, self.live_edges, self._atoms)
        model, nodes = self._model, RowSet(self._atoms, self.listed.live_atoms, self._model.node_stream)
        row_sets, add_forces = (nodes, RowSet(capacity, self.live_edges, None)), self._add_forces
        return FusedEdgeSet(*row_sets, edges, paired, self.checked, model.hypers, model.attention_precision, add_forces)

    @contextmanager
    def beside_network(self) -> Iterator[None]:
        if stream := self._model.side_stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield

    def _add_forces(self, per_atom: Tensor, edges: EdgeArrays, totals: NetworkTotals) -> None:
        if stream := self._model.side_stream:
            torch.cuda.current_stream().wait_stream(stream)
        hypers, atoms, by_radius = self._model.hypers, self._atoms, self._doubles(self._atoms)
        if domain := self._domain:
            own = self.count_edges()
            by_edge = (_with_copies(values[:own], domain) for values in totals[1:])
            totals = NetworkTotals(totals.node_energies, *by_edge)
        launch(sum_edges, atoms, per_atom, by_radius, edges, totals, hypers.num_heads, num_warps=1)
        self._take_from_owners(by_radius)
        method = hypers.radius_method, self._probes
        launch(sum_near_pairs, atoms, per_atom, by_radius, self.listed, self.near, *method, num_warps=self.warps)

    def _take_from_owners(self, of_radii: Tensor) -> None:
        if self._domain and self._model.hypers.radius_method != "fixed":
            self._domain.take_from_owners(of_radii)

    def sum_by_structure(self, values: Tensor) -> Tensor:
        out = self._doubles(len(self.system.cells), values.shape[1])
        programs = len(out) * ceil_div(out.shape[1], sums.COLUMN_BLOCK.value)
        launch(sums.sum_by_structure, programs, out, values.contiguous(), self.system.starts, out.shape[1], num_warps=8)
        return out

    def finish(self, buffer: OutputBuffer, divisors: Tensor) -> None:
        starts, checked = self.system.starts, self.checked
        arrays = buffer.rows, buffer.per_atom, divisors, starts, checked.flags, checked.volumes, self.searched
        counts = self._ends, self.live_edges, self.listed.room, self._atoms
        launch(sums.finish_structures, len(starts), *arrays, *counts, num_warps=8)


def _with_copies(by_edge: Tensor, domain: Domain) -> Tensor:
    rows = torch.cat([by_edge, by_edge.new_empty(domain.copies, *by_edge.shape[1:])])
    domain.fill_copies(rows)
    return rows
