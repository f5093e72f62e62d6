"""One force call on the fused kernels. A batch that keeps its shape is replayed as a CUDA graph."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.staging import Staging
from tripet.graph.batch import Batch
from tripet.graph.skin import SkinnedList
from tripet.kernels import weights
from tripet.kernels.geometry import Geometry, Totals, settings_of
from tripet.kernels.launch import Card, rehearsal
from tripet.kernels.ops import FusedOps
from tripet.kernels.search import search_on_device
from tripet.kernels.tape import Lane
from tripet.model.folding import fold
from tripet.model.wiring import run_network
from tripet.numerics.precisions import Precision
from tripet.ops.protocol import Key

_HEADROOM = 1.1


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    capacity: int


class FusedStep:
    def __init__(self, checkpoint: Checkpoint, target: str, precision: Precision, card: Card) -> None:
        device = self._device = card.device
        network = self._network = fold(checkpoint, target, partial(weights.prepare, precision=precision, card=card))
        self._precision = precision
        self._settings = settings_of(network.hypers, network.reach, device)
        self._composition = network.composition.to(device)
        self._zbl = None if network.zbl is None else network.zbl.to(device)
        self._node_stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._staging: Staging | None = None
        self._replay: _Replay | None = None
        self._compiled = device.type == "cpu"
        self.neighbors = SkinnedList(network.reach, partial(search_on_device, device=device))
        self.captures = 0

    def __call__(self, batch: Batch) -> np.ndarray:
        with torch.inference_mode(), torch.cuda.device(self._device.index if self._node_stream else -1):
            candidates = self.neighbors.candidates(batch)
            repeated = self._staging is not None and self._staging.fits(batch, candidates)
            if self._staging is None or not repeated:
                self._staging = self._replay = None
                self._staging = Staging(batch, candidates, self._settings)
            staging = self._staging
            staging.put(batch, candidates)
            if self._replay:
                self._replay.graph.replay()
                if staging.edge_count() <= self._replay.capacity:
                    return staging.table()
                self._replay = None
            if not self._compiled:
                with rehearsal():
                    self._run(staging, capacity=16)
                self._compiled = True
            self._run(staging)
            edges = staging.edge_count()
            if repeated and self._node_stream:
                self._capture(staging, int(edges * _HEADROOM) + 64)
            return staging.table()

    def _capture(self, staging: Staging, capacity: int) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(self._device), capture_error_mode="thread_local"):
            self._run(staging, capacity)
        self._replay = _Replay(graph, capacity)
        self.captures += 1

    def _run(self, staging: Staging, capacity: int | None = None) -> None:
        """Enqueue a whole step. Without a `capacity`, it waits to learn how many edges there are."""
        hypers, system = self._network.hypers, staging.upload()
        atoms = len(system.element_rows)
        geometry = Geometry(system, hypers)
        capacity = capacity or max(1, int(geometry.edge_count))
        arrays, live_edges = geometry.edges(capacity)
        totals = Totals.zeros(atoms, capacity, hypers.num_heads, self._device)
        edges_per_atom = int(1.5 * (hypers.num_neighbors_adaptive or 30))
        nodes = Lane(atoms, staging.atom_count, atoms, self._node_stream)
        edges = Lane(capacity, live_edges, atoms * edges_per_atom, None)
        keys: dict[Key, Tensor] = {
            "element": system.element_rows,
            "neighbor_element": arrays.neighbor_elements,
            "condition": staging.condition_rows,
        }
        ops = FusedOps(nodes, edges, arrays, keys, totals, self._precision)
        if self._node_stream:
            self._node_stream.wait_stream(torch.cuda.current_stream())
        run_network(self._network, ops)
        ops.tape.run_backward()
        if self._node_stream:
            torch.cuda.current_stream().wait_stream(self._node_stream)
        staging.download(geometry.table(arrays, totals, self._composition, self._zbl), geometry.edge_count)
