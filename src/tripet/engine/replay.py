"""Replay steps as CUDA graphs, whatever their structures.

Systems of about one size share a capacity class. A class has fixed places for its inputs, a neighbour list, and a
graph for each request. Kernels read the live counts on the device, so no capacity changes a result's bits.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from tripet.backends.kernels.geometry.neighbor_list import FusedNeighborList
from tripet.backends.kernels.launch import rehearsal
from tripet.engine.capture import Graph, GraphPool
from tripet.engine.heads import Request
from tripet.engine.memory import GIB
from tripet.engine.planning import Planner
from tripet.engine.staging import Staging
from tripet.structures.capacities import atom_capacity, round_up, structure_capacity
from tripet.structures.output_buffer import FLAGS, OutputBuffer
from tripet.structures.packing import Batch
from tripet.structures.system import Flag, System

T = TypeVar("T")

_MOST_CLASSES = 32
_CLASS_BYTES = GIB
"""The least recently used classes are dropped once their number, or their neighbour lists' memory, passes these."""

_REPLAY_SHARE = 0.4
"""The share of the available memory that a graph may hold for good. A larger step gains little from a graph anyway."""

_FEW_EDGES = 2**16
"""Up to this many edges, spare room for more is cheap, and saves captures."""

_EDGE_HEADROOM = 1.1
"""Extra room for edges after a loop overflows, since edges that have grown once are likely to grow further."""

_SMALL_POOL = GIB // 2


class Replay(NamedTuple):
    graph: Graph
    buffer: OutputBuffer


@dataclass
class CaptureSlot:
    """A system at fixed addresses, with the neighbour list and the graphs that are bound to those addresses."""

    system: System
    neighbors: FusedNeighborList
    edge_room: int = 0
    replays: dict[Request, Replay] = field(default_factory=dict)
    rehearsed: set[Request] = field(default_factory=set)
    too_large: set[Request] = field(default_factory=set)
    """The requests that were too large for a graph, and so large that trying again could gain little."""

    def grow(self) -> bool:
        """Whether a step has overflowed since the last call. If so, the next capture will have more room."""
        has_grown, neighbors = self.neighbors.grow(), self.neighbors
        if has_grown and neighbors.edge_demand > self.edge_room:
            neighbors.edge_demand = int(_EDGE_HEADROOM * neighbors.edge_demand)
            self.replays.clear()  # A larger graph could not reuse their memory.
        return has_grown


class Replayer:
    """Runs the fused backend's steps as CUDA graphs. Those that cannot be captured go to the planner."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._core = planner, planner.core
        self._pool = GraphPool(self._core.device) if self._core.device.type == "cuda" and not planner.ranks else None
        self._classes: OrderedDict[tuple[int, int], tuple[Staging, CaptureSlot]] = OrderedDict()
        self.captures = 0

    @property
    def can_capture(self) -> bool:
        return self._pool is not None

    def compute(
        self, source: Batch | System, request: Request, take: Callable[[OutputBuffer], T]
    ) -> tuple[T, np.ndarray]:
        """Run a step. Gives `take`'s result, made while it runs, and the buffer's host rows; see `Staging.put`."""
        staging, slot = self._class_of(source)
        _kept = staging.put(source)
        while True:
            if replay := slot.replays.get(request):
                replay.graph.replay()
                buffer, self._planner.parts = replay.buffer, 1
            else:
                buffer = self._first_step(staging, slot, request)
            taken, rows = take(buffer), staging.wait()
            flags = rows[: source.cells.shape[0], FLAGS]
            if not (np.count_nonzero(flags) and (flags == Flag.OVERFLOW).any()):
                return taken, rows
            slot.replays.clear()

    def release(self) -> None:
        """Drop the graphs and the neighbour lists, which later steps make again."""
        if self._core.device.type == "cuda":
            # torch does not know that kernels use the pinned memory, so they must finish before it is freed.
            torch.cuda.current_stream(self._core.device).synchronize()
        self._classes.clear()
        self._forget_graphs()

    def new_slot(self, system: System) -> CaptureSlot:
        with self._core.backend.running():
            neighbors = self._core.neighbor_list(system)
        assert isinstance(neighbors, FusedNeighborList)
        return CaptureSlot(system, neighbors)

    def capture(
        self, slot: CaptureSlot, request: Request, around: Callable[[Callable[[], OutputBuffer]], object]
    ) -> Replay | None:
        """Capture `around`, a function that calls the force call that it is given. None if too large, or it fails.

        `around` may be called once more before the capture, with a step that only compiles its kernels.
        """
        core, pool = self._core, self._pool
        if pool is None:
            return None
        with core.backend.running():
            buffer = core.new_output_buffer(slot.system, request)

            def step(edge_room: int) -> OutputBuffer:
                with core.backend.running():
                    core.compute(slot.neighbors.pairs(slot.system), edge_room, request, buffer)
                return buffer

            if request not in slot.rehearsed:
                with pool.on_stream(), rehearsal():
                    around(lambda: step(edge_room=16))
                slot.rehearsed.add(request)
            self._fit_edges(slot)
            if (need := self._claim_memory(slot, request, pool)) is None:
                if slot.edge_room > 4 * _FEW_EDGES:
                    slot.too_large.add(request)
                return None
            self._planner.check_kernels(self._planner, len(slot.system.positions), False)
            try:
                graph = pool.capture(lambda: around(lambda: step(slot.edge_room)), need)
            except RuntimeError as error:
                # From Python the step gives the same result, or raises its error where it belongs.
                reason = str(error).partition("\n")[0]
                warnings.warn(f"a step could not be captured, so it runs more slowly: {reason}", stacklevel=1)
                return None
        self.captures += 1
        slot.replays[request] = Replay(graph, buffer)
        return slot.replays[request]

    def _first_step(self, staging: Staging, slot: CaptureSlot, request: Request) -> OutputBuffer:
        """Run a request that has no graph yet: capture it and replay it, or else run it from Python."""

        def around(step: Callable[[], OutputBuffer]) -> None:
            staging.gather()
            staging.publish(step())

        with self._core.backend.running():
            staging.gather()  # The room for pairs and edges is fitted to these inputs.
            if request not in slot.too_large and (replay := self.capture(slot, request, around)):
                self._planner.parts = 1
                replay.graph.replay()
                return replay.buffer
            if self._pool:
                # The step is short of memory, and may need all of a budget, so the other classes are dropped.
                self._classes = OrderedDict(item for item in self._classes.items() if item[1][1] is slot)
            buffer = self._planner.compute(slot.system, slot.neighbors, request)
            staging.publish(buffer)
            return buffer

    def _fit_edges(self, slot: CaptureSlot) -> None:
        """Make room for the slot's pairs and edges as they are now, and for any that overflowed before."""
        system, neighbors, before = slot.system, slot.neighbors, slot.neighbors.nbytes
        edges = max(self._planner.fitted_pairs(system, neighbors).count_edges(), neighbors.edge_demand)
        if neighbors.nbytes != before:
            slot.replays.clear()  # Their graphs hold the old list's addresses.
        if edges >= slot.edge_room:
            spare_atoms = len(system.positions) / max(1, int(system.starts[-1]))
            slot.edge_room = _edge_room(edges, spare_atoms, self._core.hypers.typical_edges)

    def _claim_memory(self, slot: CaptureSlot, request: Request, pool: GraphPool) -> int | None:
        """The bytes that a graph needs, or None if it may not hold so many."""
        size, footprint = (len(slot.system.positions), slot.edge_room), self._planner.footprint(request)
        need = footprint.whole.of(*size)
        if need > pool.held_bytes:
            if need > _SMALL_POOL:
                self._forget_graphs()  # It could reuse little of the old pool, but they will fit in its new one.
            taken = slot.neighbors.nbytes + footprint.beside_network.of(*size)
            if need > _REPLAY_SHARE * self._planner.available_bytes(taken):
                self._forget_graphs()
                return None
        return need

    def _forget_graphs(self) -> None:
        for _, slot in self._classes.values():
            slot.replays.clear()
        if self._pool:
            self._pool.start_afresh()

    def _class_of(self, source: Batch | System) -> tuple[Staging, CaptureSlot]:
        classes = self._classes
        key = atom_capacity(source.positions.shape[0]), structure_capacity(source.cells.shape[0])
        if key not in classes:
            held = [slot.neighbors.nbytes for _, slot in classes.values()]
            while len(held) >= _MOST_CLASSES or sum(held) > self._planner.cache_allowance(_CLASS_BYTES):
                classes.popitem(last=False)
                held.pop(0)
            with self._core.backend.running():
                staging = Staging(*key, self._core.device)
            classes[key] = staging, self.new_slot(staging.system)
        classes.move_to_end(key)
        return classes[key]


def _edge_room(edges: int, spare_atoms: float, typical_edges: int) -> int:
    """The capacity for edges. `spare_atoms` is the atom capacity over the atoms in use; later systems may fill it."""
    if edges > _FEW_EDGES:
        return round_up(int(1.04 * edges), 32)
    return round_up(max(int(1.05 * edges * min(spare_atoms, 1.5)), 32 * typical_edges), 8)
