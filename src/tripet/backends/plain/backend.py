"""The backend in plain torch. Its checks and its search run on the host, and its shapes follow the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from tripet.backends.plain.dispersion import PlainDispersion
from tripet.backends.plain.edge_set import PlainEdgeSet
from tripet.backends.plain.ops import PlainLinear, make_affine, prepare, storage_dtype
from tripet.backends.plain.pairs import PlainPairs
from tripet.backends.plain.zbl import PlainZbl
from tripet.checkpoint.contents import Hypers
from tripet.errors import StructureError
from tripet.numerics.precisions import Precision
from tripet.numerics.torch_state import exact_arithmetic
from tripet.ops.domain import Domain
from tripet.ops.pair_list import PairList, pairs_within
from tripet.ops.protocol import EdgeSet
from tripet.ops.weights import Linear, WeightBuffers
from tripet.structures.checks import Checker
from tripet.structures.packing import Batch
from tripet.structures.search import HOST_BYTES_PER_PAIR, Candidates, refuse_too_many_pairs
from tripet.structures.skin import SkinnedList, skin_for
from tripet.structures.system import CheckResults, Flag, System


class PlainBackend:
    """See `Backend`. Without the kernels a strategy splits every product or none, so there is one `precision`."""

    zbl = PlainZbl
    dispersion = PlainDispersion

    def __init__(self, checker: Checker, hypers: Hypers, precision: Precision, device: torch.device) -> None:
        self.checker, self.hypers, self.precision, self.device = checker, hypers, precision, device
        self.dtype, self.searches = storage_dtype(precision), 0

    def search_radius(self, reach: float, atoms: int) -> float:
        return reach + skin_for(atoms)

    def prepare(self, linear: Linear, precision: Precision, buffers: WeightBuffers) -> PlainLinear:
        return prepare(linear, precision, self.device, make_affine)

    def prepared_bytes(self, precision: Precision) -> int:
        return self.dtype.itemsize

    def store(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype)

    def neighbor_list(self, reach: float, atoms: int, structures: int) -> "PlainNeighborList":
        return PlainNeighborList(self, reach)

    @contextmanager
    def running(self) -> Iterator[None]:
        # A result that is not finite is flagged, so NumPy need not warn of it.
        with torch.inference_mode(False), torch.enable_grad(), exact_arithmetic(self.device), np.errstate(all="ignore"):
            yield

    @contextmanager
    def sample(self, atoms: int, edges: int) -> Iterator[EdgeSet]:
        centres, lengths = np.arange(edges) * atoms // max(edges, 1), np.full((edges, 4), self.hypers.cutoff / 4)
        # The neighbours mirror the centres, so that each edge has a reverse other than itself.
        near = PairList(*map(self.for_geometry, (centres, atoms - 1 - centres, lengths[:, :3], lengths[:, 3])))
        checked = CheckResults(*[torch.zeros(atoms, dtype=torch.int32, device=self.device)] * len(CheckResults._fields))
        # A fixed radius keeps every pair.
        yield self.edge_set(near, checked, replace(self.hypers, num_neighbors_adaptive=None), None)

    def for_geometry(self, values: np.ndarray) -> Any:
        """Convert to the kind of array that this backend's pairs and edges are made of."""
        return torch.from_numpy(values).to(self.device)

    def edge_set(self, near: PairList[Any], checked: CheckResults, hypers: Hypers, domain: Domain | None) -> EdgeSet:
        return PlainEdgeSet(near, checked, hypers, self.precision, domain)


class PlainNeighborList:
    """See `NeighborList`. It keeps a list for each structure."""

    def __init__(self, backend: PlainBackend, reach: float) -> None:
        self._backend, self._reach = backend, reach
        self._lists: dict[int, SkinnedList] = {}
        self.nbytes = 0

    def pairs(self, system: System, domain: Domain | None = None) -> PlainPairs:
        backend = self._backend
        with record_function("tripet.graph"):
            batch = Batch.read(system)
            checked, lattices, candidates = self._check_and_search(batch, domain)
            self.nbytes = HOST_BYTES_PER_PAIR * len(candidates.neighbors)
            centres, neighbors = np.arange(len(lattices)).repeat(candidates.counts), candidates.neighbors.astype(int)
            arrays = batch.positions, lattices, centres, neighbors, candidates.shifts
            near = pairs_within(self._reach, *map(backend.for_geometry, arrays))
            return PlainPairs(system, checked, near, backend.edge_set(near, checked, backend.hypers, domain))

    def grow(self) -> bool:
        return False

    def _check_and_search(self, batch: Batch, domain: Domain | None) -> tuple[CheckResults, np.ndarray, Candidates]:
        """Check each structure, and search it if need be. The array in the middle has each atom's lattice."""
        count, sizes = len(batch.cells), np.diff(batch.starts)
        flags, conditions = np.zeros((2, count), np.int32)
        volumes, lattices, elements = np.zeros(count), np.zeros((count, 3, 3)), np.zeros(batch.starts[-1], np.int32)
        own = domain.atoms if domain else slice(0, len(elements))
        radius = self._backend.search_radius(self._reach, len(elements))
        old, self._lists, has_searched = self._lists, {}, False
        for index in range(count):
            structure, atoms, flags[index] = batch.structure(index), slice(*batch.starts[index:][:2]), Flag.BAD_INPUT
            centres = range(sizes[index])[max(own.start - atoms.start, 0) : max(own.stop - atoms.start, 0)]
            try:
                elements[atoms], lattice, volumes[index], conditions[index] = self._backend.checker(structure)
                flags[index], kept = Flag.CROWDED, old.pop(index, None)
                if kept is None or not kept.covers(structure.positions, lattice, centres, self._reach):
                    del kept  # Frees the old list before the new one is made.
                    kept, has_searched = SkinnedList(structure.positions, lattice, radius, centres), True
            except StructureError:
                continue
            self._lists[index], lattices[index], flags[index] = kept, lattice, 0
        self._backend.searches += has_searched
        if domain:
            domain.take_largest(torch.from_numpy(flags))  # A structure may be too crowded on one rank alone.
        found = [Candidates.none(size) if flags[k] else self._lists[k].candidates for k, size in enumerate(sizes)]
        candidates = Candidates(
            np.concatenate([listed.counts for listed in found]),
            np.concatenate([listed.neighbors + start for listed, start in zip(found, batch.starts, strict=False)]),
            np.concatenate([listed.shifts for listed in found]),
        )
        refuse_too_many_pairs(len(candidates.neighbors), radius)
        structures = np.repeat(np.arange(count, dtype=np.int32), sizes)
        arrays = flags, volumes, structures, elements, conditions[structures]
        checked = CheckResults(*(torch.from_numpy(array).to(self._backend.device) for array in arrays))
        return checked, lattices[structures], candidates
