"""The neighbour list on the device. Only `grow` reads anything back to the host."""

import torch
from torch import Tensor
from torch.profiler import record_function

from tripet.backends.kernels.geometry import search
from tripet.backends.kernels.geometry.arrays import EDGE_COUNT, MOST_CANDIDATES, CandidateArrays, SearchState, warps_for
from tripet.backends.kernels.geometry.pairs import FusedPairs, ModelOnCard
from tripet.backends.kernels.geometry.survey import survey
from tripet.backends.kernels.launch import launch
from tripet.ops.domain import Domain
from tripet.structures.capacities import round_up
from tripet.structures.search import MAX_NEIGHBORS, refuse_too_many_pairs
from tripet.structures.system import CheckResults, System

SKIN = 0.5
"""In Å. A search costs little on a GPU, and every candidate costs a distance at every step."""

_BYTES_PER_CANDIDATE = 28
"""A candidate takes a neighbour and a shift, and during a step an index and a distance."""

_FREE_CANDIDATES, _DIAMOND = 2**18, 768
"""A small system starts with room for diamond, so that it hardly ever has to grow."""

_CHEAP_CANDIDATES = 2**26
"""A list that overflows is tripled, up to this size. In a shrinking cell it would otherwise overflow at every step."""


class FusedNeighborList:
    """See `NeighborList`."""

    def __init__(self, model: ModelOnCard, reach: float, atoms: int, structures: int, tally: Tensor) -> None:
        hypers, device = model.hypers, tally.device
        self._model, self._atoms, self._radius = model, atoms, reach + SKIN
        self._centres, self._own = atoms, slice(None)
        lengths = reach, self._radius, hypers.cutoff, hypers.cutoff_width, hypers.cutoff_width_adaptive
        settings = torch.tensor([*lengths, hypers.num_neighbors_adaptive or 0], dtype=torch.float64, device=device)
        integers, doubles, rows = tally.new_zeros, settings.new_zeros, structures + 1
        self._checked = CheckResults(integers(rows), doubles(rows), integers(atoms), integers(atoms), integers(atoms))
        self._searched = SearchState(
            positions=doubles(atoms, 3),
            lattices=doubles(rows, 9),
            duals=doubles(rows, 9),
            identities=integers(rows, 3),
            most=integers(rows),
            due=integers(rows),
            demand=integers(2),
            tally=tally,
        )
        by_atom = self._checked.structures, self._checked.element_rows, integers(atoms)
        self._listed = CandidateArrays(None, integers(1), doubles(rows, 9), *by_atom, None, None, 0, settings)
        self._make_room(min(_DIAMOND, _FREE_CANDIDATES // atoms))
        self.edge_demand = 0
        """The most edges that a step had no room for, as of the last `grow`."""

    @property
    def nbytes(self) -> int:
        return self._centres * self._listed.room * _BYTES_PER_CANDIDATE

    def pairs(self, system: System, domain: Domain | None = None) -> FusedPairs:
        if domain:
            self._keep_to(domain)
        model, atoms, searched = self._model, self._atoms, self._searched
        listed, hypers = self._listed._replace(positions=system.positions), model.hypers
        conditions = hypers.max_charge, hypers.max_spin_multiplicity * hypers.system_conditioning
        with record_function("tripet.graph"):
            tables = model.rows_by_number, atoms, len(model.rows_by_number) - 1, *conditions
            launch(survey, len(system.starts), system, self._checked, listed, searched, *tables, num_warps=8)
            launch(search.search_every_atom, atoms, system, listed, searched, num_warps=warps_for(atoms))
            if atoms > search.FEW_ATOMS.value:
                heads, longs = listed.counts.new_full((atoms,), -1), listed.counts.new_empty(0, dtype=torch.int64)
                bins = search.Bins(
                    heads, torch.empty_like(heads), longs.new_empty(atoms), longs.new_empty(len(listed.neighbors))
                )
                launch(search.fill_bins, atoms, system, listed, searched, bins, num_warps=1)
                launch(search.search_bins, atoms, system, listed, searched, bins, num_warps=1)
                del bins
            if domain:
                domain.take_largest(searched.most)
            return FusedPairs(model, system, self._checked, listed, searched, domain)

    def grow(self) -> bool:
        demand = self._searched.demand.tolist()
        candidates, edges = demand[MOST_CANDIDATES.value], demand[EDGE_COUNT.value]
        if candidates or edges:
            self.edge_demand = max(self.edge_demand, edges)
            self._searched.demand.zero_()
        if candidates:
            tripled = min(3 * self._listed.room, _CHEAP_CANDIDATES // self._centres)
            self._make_room(max(int(1.1 * candidates), tripled))
        return bool(candidates or edges)

    def match(self, other: "FusedNeighborList") -> None:
        """Give each atom at least the room that it has in another list."""
        if other._listed.room > self._listed.room:
            self._make_room(other._listed.room)

    def _keep_to(self, domain: Domain) -> None:
        if domain.atoms != self._own:
            self._centres, self._own, counts = domain.most_atoms, domain.atoms, self._listed.counts.zero_()
            self._listed = self._listed._replace(own=counts.new_tensor([self._own.start, self._own.stop]))
            self._make_room(self._listed.room)

    def _make_room(self, candidates: int) -> None:
        # The room is always a multiple of 16, so that the kernels are compiled only once.
        room = min(round_up(-(-max(candidates, 1) // 16), 8) * 16, MAX_NEIGHBORS)
        refuse_too_many_pairs(self._centres * room, self._radius)
        self._listed = self._listed._replace(neighbors=None, shifts=None)  # Frees them before the new ones are made.
        new = self._listed.counts.new_empty
        self._listed = self._listed._replace(
            neighbors=new(self._centres * room), shifts=new(self._centres * room, 3), room=room
        )
        self._searched.identities.fill_(-1)
