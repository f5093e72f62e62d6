"""How much memory a step takes, and how much there is."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tripet import host_memory
from tripet.engine.capture import held_by_graphs
from tripet.engine.core import Core
from tripet.engine.heads import Request
from tripet.engine.passes import run_stages_alone, run_whole

GIB = 2**30

_USABLE_SHARE = {"cpu": 0.5, "cuda": 0.85}
"""The share of the free memory that a step may take. The rest covers fragmentation, which is worse on the host."""

_AUTOGRAD_MARGIN = 1.25
"""A margin for autograd's temporary gradients, which `_Meter` cannot see."""

_SAMPLE_ATOMS = 8


@dataclass(frozen=True)
class Cost:
    """Memory in bytes, as a linear function of the numbers of atoms and edges."""

    per_atom: int
    per_edge: int

    def of(self, atoms: int, edges: int) -> int:
        return self.per_atom * atoms + self.per_edge * edges


class Footprint:
    """The memory that a request takes, measured by running the ops on a few made-up atoms."""

    def __init__(self, core: Core, request: Request) -> None:
        self._core, self._request = core, request
        hypers, value_bytes = core.hypers, core.backend.dtype.itemsize
        layers, token = hypers.num_gnn_layers, core.backend.store(torch.zeros(hypers.d_pet)).nbytes
        pooled = sum(features.nbytes for features in core.new_pooled(1, request.pooled).values())
        # The heads work on float64 copies of the pooled features.
        self.beside_network = Cost(5 * pooled + core.dispersion_bytes, 64 + 4 * hypers.num_heads)
        """The cost of the pooled features, dispersion's arrays, and each edge's geometry and its gradient."""
        self.between_stages = Cost(value_bytes * layers * hypers.d_node, (layers + 2) * token + 8)
        """The cost of the tokens that `PartwisePass` keeps for all atoms."""

    @cached_property
    def whole(self) -> Cost:
        """The cost of running the network on all atoms at once."""
        return self._measure(run_whole)

    @cached_property
    def stage(self) -> Cost:
        """The cost of running the largest stage on its own."""
        return self._measure(run_stages_alone)

    def _measure(self, run: Callable[..., None]) -> Cost:
        core, request = self._core, self._request

        def peak(atoms: int, edges: int) -> int:
            with core.backend.running(), core.backend.sample(atoms, edges) as edge_set:
                network, pooled = core.seeded(request.seeds), core.new_pooled(atoms, request.pooled)
                with _Meter() as meter, torch.autograd.graph.saved_tensors_hooks(meter.note_saved, lambda saved: saved):
                    run(network, edge_set, pooled, request.gradients)
            return int(meter.peak * (_AUTOGRAD_MARGIN if meter.met_autograd else 1))

        # Taking differences leaves out fixed costs, such as the weights that an emulated precision splits.
        atoms, edges = _SAMPLE_ATOMS, _SAMPLE_ATOMS * core.hypers.typical_edges
        least = peak(atoms, 0)
        return Cost(-((least - peak(2 * atoms, 0)) // atoms), -((least - peak(atoms, edges)) // edges))


class _Meter(TorchFunctionMode):
    """Measures the peak memory of the tensors that are made within its context."""

    def __init__(self) -> None:
        super().__init__()
        self._alive: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak, self.met_autograd = 0, False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        for made in result if isinstance(result, tuple) else [result]:
            if isinstance(made, Tensor) and made._base is None and not any(made is given for given in arguments):
                self._note(made)
        return result

    def note_saved(self, saved: Tensor) -> Tensor:
        """Count a tensor that autograd saves, which Python may never see. Weights have no history, and are left out."""
        self.met_autograd = True
        if saved.grad_fn:
            self._note(saved)
        return saved.detach()

    def _note(self, values: Tensor) -> None:
        self._alive.setdefault(values.untyped_storage(), values.nbytes)
        self.peak = max(self.peak, sum(self._alive.values()))


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(_USABLE_SHARE["cpu"] * host_memory.available_bytes())
    memory = torch.cuda.memory_stats_as_nested_dict(device)
    cached = memory["reserved_bytes"]["all"]["current"] - memory["allocated_bytes"]["all"]["current"]
    return int(_USABLE_SHARE["cuda"] * (torch.cuda.mem_get_info(device)[0] + max(0, cached - held_by_graphs(device))))
