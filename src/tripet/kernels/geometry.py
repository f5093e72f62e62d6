"""Launch the geometry kernels: positions to edges before the network, gradients to forces after it."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.kernels.edges import count_edges, fill_edges, find_reverse
from tripet.kernels.forces import COLUMNS, sum_edges, sum_near_pairs
from tripet.kernels.launch import ceil_div, launch
from tripet.kernels.pairs import BLOCK, EdgeArrays, Near, System
from tripet.kernels.radii import find_radii
from tripet.ops.protocol import Part


@dataclass(frozen=True)
class Totals:
    """What the network's kernels add up for the force kernels."""

    node_energies: Tensor
    edge_energies: Tensor
    geometry_gradients: Tensor
    log_weight_gradients: Tensor

    @staticmethod
    def zeros(atoms: int, edges: int, heads: int, device: torch.device) -> "Totals":
        # One buffer, so one launch clears it. Sizes are multiples of 16 bytes, to keep each array aligned.
        atoms, edges = ceil_div(atoms, 4) * 4, ceil_div(edges, 4) * 4
        sizes = [2 * atoms, 2 * edges, 4 * edges, heads * edges]
        nodes, energies, geometry, weights = torch.zeros(sum(sizes), dtype=torch.float32, device=device).split(sizes)
        return Totals(
            nodes.view(torch.float64), energies.view(torch.float64), geometry.view(-1, 4), weights.view(-1, heads)
        )

    def of_part(self, part: Part) -> "Totals":
        by_edge = self.edge_energies, self.geometry_gradients, self.log_weight_gradients
        return Totals(self.node_energies[part.atoms], *(values[part.edges.start :] for values in by_edge))


def settings_of(hypers: Hypers, reach: float, device: torch.device) -> Tensor:
    values = reach, hypers.cutoff, hypers.cutoff_width, hypers.cutoff_width_adaptive, hypers.num_neighbors_adaptive or 0
    return torch.tensor(values, dtype=torch.float64, device=device)


class Geometry:
    """One step's pairs. Making it finds the radii and counts the edges."""

    def __init__(self, system: System, hypers: Hypers) -> None:
        self._system, self._hypers, self._atoms = system, hypers, len(system.element_rows)
        self.element_rows = system.element_rows
        self._probes = hypers.grid_probes if hypers.radius_method == "grid" else 2
        self._integers, self._doubles = system.element_rows.new_empty, system.positions.new_empty
        atoms, candidates = self._atoms, len(system.candidate_neighbors)
        near = self._near = Near(
            counts=self._integers(atoms),
            candidates=self._integers(candidates),
            distances=self._doubles(candidates),
            radii=self._doubles(atoms),
            probes=self._doubles(atoms, self._probes),
        )
        launch(
            find_radii, atoms, system, near, hypers.radius_method, self._probes, triton.next_power_of_2(self._probes)
        )
        counts = self._integers(atoms)
        launch(count_edges, atoms, system, near, counts)
        self._ends = counts.cumsum(0, dtype=torch.int32)

    @property
    def edge_count(self) -> Tensor:
        return self._ends[-1:]

    def edges(self, capacity: int) -> tuple[EdgeArrays, Tensor]:
        """The edges, and how many of their rows are live: none if they outnumber `capacity`."""
        live_rows = self._integers(1)
        edges = EdgeArrays(
            self._integers(self._atoms + 1),
            centres=self._integers(capacity),
            neighbors=self._integers(capacity),
            neighbor_elements=self._integers(capacity),
            reverse=self._integers(capacity),
            geometry=self._doubles(capacity, 4, dtype=torch.float32),
            log_weights=self._doubles(capacity, dtype=torch.float32),
            log_weight_slopes=self._doubles(capacity),
        )
        launch(
            fill_edges,
            self._atoms,
            self._system,
            self._near,
            edges,
            live_rows,
            self._ends,
            capacity,
            self._hypers.cutoff_function,
        )
        launch(find_reverse, ceil_div(capacity, BLOCK.value), edges, live_rows)
        return edges, live_rows

    def table(self, edges: EdgeArrays, totals: Totals, composition: Tensor | None, zbl: Tensor | None) -> Tensor:
        """Each atom's energy, force and virial."""
        system, hypers, atoms = self._system, self._hypers, self._atoms
        outputs = self._doubles(atoms, COLUMNS.value), self._doubles(atoms)
        sums = totals.node_energies, totals.edge_energies, totals.geometry_gradients, totals.log_weight_gradients
        launch(sum_edges, atoms, *outputs, system, edges, composition, *sums, hypers.num_heads, num_warps=1)
        launch(
            sum_near_pairs,
            atoms,
            *outputs,
            system,
            self._near,
            zbl,
            0 if zbl is None else len(zbl),
            hypers.radius_method,
            self._probes,
        )
        return outputs[0]
