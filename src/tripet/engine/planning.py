"""Run a step from Python, fitted to the memory: whole or in parts, on one rank or several."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from tripet.engine.core import Core
from tripet.engine.heads import Request
from tripet.engine.memory import GIB, Footprint, free_bytes
from tripet.engine.passes import PartwisePass, edge_rows
from tripet.engine.ranks import Ranks
from tripet.errors import OutOfMemoryError
from tripet.model.network import Network
from tripet.ops.domain import Domain
from tripet.ops.protocol import EdgeSet, NeighborList, Pairs, Part
from tripet.structures.output_buffer import OutputBuffer
from tripet.structures.system import System

_LARGEST_PART = {"cpu": GIB // 5, "cuda": 4 * GIB}
"""The most memory for one stage of a part. More is no faster on a GPU, and means fresh pages at each step on a CPU."""

_SMALLEST_PART_ATOMS = 8

_SURELY_FREE = GIB // 64
"""A step that needs less does not ask how much memory is free, which would take a twentieth of its time."""


class Planner:
    """Fits each step to the memory. `budget` is in bytes, and covers the weights too."""

    def __init__(self, core: Core, budget: int | None, ranks: Ranks | None) -> None:
        self.core, self.ranks, self._budget = core, ranks, budget
        self._footprints: dict[Request, Footprint] = {}
        self.parts = 1
        """How many parts the last step ran in."""
        self.bytes_exchanged = 0
        """The bytes that this rank sent to others in the last step."""
        self.check_kernels: Callable[[Planner, int, bool], None] = lambda planner, atoms, in_parts: None
        """The check on first use. It is called before the kernels run on a system, or a part, of so many atoms."""

    def footprint(self, request: Request) -> Footprint:
        if request not in self._footprints:
            self._footprints[request] = Footprint(self.core, request)
        return self._footprints[request]

    def available_bytes(self, taken: int, need: int = _SURELY_FREE) -> int:
        """The bytes that activations may take. `taken` is the step's other memory, which a budget covers too."""
        free = _SURELY_FREE if need < _SURELY_FREE else free_bytes(self.core.device)
        return free if self._budget is None else min(free, self._budget - self.core.weight_bytes - taken)

    def cache_allowance(self, wanted: int) -> int:
        """The bytes that may be kept between steps: `wanted`, but at most a sixteenth of a budget."""
        return wanted if self._budget is None else min(wanted, self._budget // 16)

    def fitted_pairs(self, system: System, neighbors: NeighborList, domain: Domain | None = None) -> Pairs:
        pairs = neighbors.pairs(system, domain)
        while neighbors.grow():
            del pairs
            pairs = neighbors.pairs(system, domain)
        return pairs

    def compute(self, system: System, neighbors: NeighborList, request: Request) -> OutputBuffer:
        core, footprint = self.core, self.footprint(request)
        domain = Domain(system, self.ranks.wire) if self.ranks else None
        pairs = self.fitted_pairs(domain.system if domain else system, neighbors, domain)
        buffer = core.new_output_buffer(system, request)
        size = len(pairs.checked.structures), pairs.count_edges()
        taken = neighbors.nbytes + footprint.beside_network.of(*size)
        available = self.available_bytes(taken, footprint.whole.of(*size) + footprint.between_stages.of(*size))
        self.parts = 1
        if not domain and self._runs_whole(footprint, *size, available):
            self.check_kernels(self, size[0], False)
            core.compute(pairs, size[1], request, buffer)
        else:
            own = domain.atoms if domain else slice(0, int(system.starts[-1]))
            run = partial(self._run_in_parts, footprint, own, domain, available)
            core.compute(pairs, size[1], request, buffer, run, domain)
        if domain:
            domain.restore_order(buffer)
            self.bytes_exchanged = domain.bytes_sent
        return buffer

    def _runs_whole(self, footprint: Footprint, atoms: int, edges: int, available: int) -> bool:
        need, largest = footprint.whole.of(atoms, edges), _LARGEST_PART["cpu"]
        is_small = self.core.device.type == "cuda" or need <= largest or footprint.stage.of(atoms, edges) <= largest
        return is_small and need <= available

    def _run_in_parts(
        self,
        footprint: Footprint,
        own: slice,
        domain: Domain | None,
        available: int,
        network: Network[Any],
        edge_set: EdgeSet,
        pooled: Mapping[str, Tensor],
        gradients: bool,
    ) -> None:
        device = self.core.device
        starts = edge_set.starts[: own.stop + 1].cpu().numpy().astype(np.int64)
        # costs[i] is the memory of all atoms before atom i, so equal steps in it give parts of nearly equal size.
        costs = footprint.stage.per_atom * np.arange(len(starts)) + footprint.stage.per_edge * starts
        size = own.stop - own.start, edge_rows(edge_set, domain)
        stored = footprint.between_stages.of(*size)
        room, smallest = available - stored, min(1.0, _SMALLEST_PART_ATOMS / max(size[0], 1))
        keep = bool(footprint.whole.of(*size) <= room)
        if not keep and (need := stored + int(smallest * footprint.stage.of(*size))) > available:
            raise OutOfMemoryError(
                f"out of memory on {device}: {size[0]:,} atoms need {need / GIB:.3g} GiB for activations, "
                f"and {max(available, 0) / GIB:.3g} GiB are available"
            )
        part_bytes = min(room, _LARGEST_PART[device.type])
        pieces = 1 if keep and device.type == "cuda" else -(-(costs[own.stop] - costs[own.start]) // part_bytes)
        cuts = costs.searchsorted(np.linspace(costs[own.start], costs[own.stop], pieces + 1).round())
        ranges = pairwise(np.unique(cuts).tolist())
        parts = [Part(slice(first, end), slice(int(starts[first]), int(starts[end]))) for first, end in ranges]
        self.check_kernels(self, max((part.atoms.stop - part.atoms.start for part in parts), default=0), True)
        PartwisePass(network, edge_set, parts, domain, pooled).run(gradients, keep)
        self.parts = len(parts)
