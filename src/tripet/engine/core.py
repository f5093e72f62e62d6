"""One force call on tensors: from a system's pairs, through the network and the added terms, to its output buffer.

Nothing here reads the device, so with the fused backend all of it can be captured as a CUDA graph.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tripet.backends.cpu.backend import CpuBackend
from tripet.backends.plain.backend import PlainBackend
from tripet.checkpoint.contents import Checkpoint
from tripet.engine.heads import Request
from tripet.engine.passes import run_whole
from tripet.host_memory import reuse_freed_memory
from tripet.model.folding import Folding, WeightFolder, projections_of
from tripet.model.network import BACKBONE, Network
from tripet.numerics.strategy import Arithmetic
from tripet.ops.dispersion import Dispersion
from tripet.ops.domain import Domain
from tripet.ops.protocol import Backend, EdgeSet, FarTerm, NeighborList, Pairs
from tripet.ops.weights import Linear, WeightBuffers
from tripet.ops.zbl import zbl_table
from tripet.structures.checks import Checker
from tripet.structures.output_buffer import ENERGY, OutputBuffer
from tripet.structures.system import System

Pass = Callable[[Network[Any], EdgeSet, Mapping[str, Tensor], bool], None]
"""A function that runs a network on some edges and fills the pooled features. If told to, it runs the backward pass."""


@dataclass(frozen=True)
class Product:
    """One matrix product of the network, and the precision that it and its gradient run at."""

    name: str
    inputs: int
    outputs: int
    precision: str


class Core:
    def __init__(
        self,
        checkpoint: Checkpoint,
        targets: Mapping[str, str],
        arithmetic: Arithmetic,
        is_fused: bool,
        device: torch.device,
        folding: Folding | None = None,
    ) -> None:
        hypers, folding = checkpoint.hypers, folding or Folding()
        self.hypers, self.is_fused, self.device, self._arithmetic = hypers, is_fused, device, arithmetic
        self._checkpoint, self._targets, self._buffers = checkpoint, targets, WeightBuffers(device)
        self._folding = replace(folding, device=folding.device or device, balances={})
        self.checker = Checker(checkpoint.elements, hypers)
        if (folding.device or device).type == "cpu":
            reuse_freed_memory()
        is_cpu_fp32 = device.type == "cpu" and arithmetic.precision.name == "fp32" and not folding.trainable
        backend_type: Callable[..., Backend[Any]] = CpuBackend if is_cpu_fp32 else PlainBackend
        if is_fused:
            from tripet.backends.kernels.backend import FusedBackend as backend_type  # type: ignore[no-redef]
        self.backend = backend_type(self.checker, hypers, arithmetic.for_attention(hypers.head_width), device)
        composition, radii = checkpoint.targets[targets["energy"]].composition, checkpoint.covalent_radii
        assert composition is not None
        with self.backend.running(), torch.no_grad():
            self.refresh(checkpoint.weights)
            self._composition = composition.to(device)
            self._zbl = None if radii is None else self.backend.zbl(zbl_table(checkpoint.elements, radii).to(device))
        self.reach = max(hypers.cutoff, 0.0 if radii is None else 2 * radii.max().item())
        self._dispersion: FarTerm | None = None
        self.dispersion_bytes = 0  # This is for each atom, during a step.

    def refresh(self, weights: dict[str, Tensor]) -> None:
        """Fold and prepare these weights into the same buffers as the last, so that captured graphs use them."""
        width, checkpoint = self.hypers.head_width, replace(self._checkpoint, weights=weights)
        self.products = [Product("attention", width, width, self._arithmetic.for_attention(width).name)]
        self.weight_bytes = 0
        self._buffers.rewind()
        folder = WeightFolder(checkpoint, self._folding, self.backend, self._list_and_prepare, self._buffers)
        self.network: Network[Any] = folder.network(self._targets)

    def add_dispersion(self, constants: Dispersion) -> None:
        """Add D3 to every step. It must be called before the first."""
        self._dispersion = self.backend.dispersion(constants)
        self.dispersion_bytes = self._dispersion.bytes_per_atom

    def neighbor_list(self, system: System) -> NeighborList:
        return self.backend.neighbor_list(self.reach, len(system.positions), len(system.cells))

    def new_output_buffer(self, system: System, request: Request) -> OutputBuffer:
        features = self.hypers.readouts * (self._pooled_width(request.features) - 2) if request.features else 0
        return OutputBuffer.empty(len(system.cells), len(system.positions), features, self.device)

    def new_pooled(self, atoms: int, heads: Iterable[str]) -> dict[str, Tensor]:
        zeros = partial(torch.zeros, atoms, self.hypers.readouts, dtype=self.backend.dtype, device=self.device)
        return {name: zeros(self._pooled_width(name)) for name in heads}

    def seeded(self, seeds: Mapping[str, Tensor]) -> Network[Any]:
        """The network whose energy is the sum of these heads' pooled features, each weighted by its seed.

        A head's seeds are one vector, or a matrix with a row for each atom. Without any, the energy is the model's.
        """
        if not seeds:
            return self.network
        heads = dict(self.network.heads)
        heads["energy"] = tuple(replace(head, projections=None) for head in heads["energy"])
        for name, values in seeds.items():
            pairs = zip(heads[name], projections_of(values, self.backend, self.hypers.readouts), strict=True)
            heads[name] = tuple(replace(head, projections=projections) for head, projections in pairs)
        return replace(self.network, heads=heads)

    def compute(
        self,
        pairs: Pairs,
        edge_capacity: int,
        request: Request,
        buffer: OutputBuffer,
        run: Pass = run_whole,
        domain: Domain | None = None,
    ) -> None:
        """Fill `buffer`. With a `domain`, `pairs` and `run` cover this rank's atoms alone."""
        atoms = len(pairs.checked.structures)
        per_atom = buffer.per_atom[:atoms]
        # Direct heads overwrite the forces and virials. They have learnt ZBL's, but D3's must be added after them.
        beside_heads = torch.zeros_like(per_atom) if self._dispersion and request.direct else None
        with pairs.beside_network():
            buffer.rows.zero_()
            if not domain or domain.leads:  # The ranks' results are summed, so only one adds the atomic energies.
                per_atom[:, ENERGY].add_(self._composition.index_select(0, pairs.checked.element_rows))
            if self._zbl:
                self._zbl.add_to(per_atom, pairs)
            if self._dispersion and atoms:
                self._dispersion.add_to(per_atom if beside_heads is None else beside_heads, pairs, domain)
        pooled = self.new_pooled(atoms, request.pooled)
        if atoms:
            network, edges = self.seeded(request.seeds), pairs.edges(edge_capacity)
            run(network, edges, pooled, request.gradients)
            edges.add_to(per_atom)
        whitened = request.apply_heads(pairs, pooled, buffer, self.network)
        if beside_heads is not None:
            request.add_to_heads(per_atom, beside_heads, pairs)
        for values in (per_atom, buffer.features, whitened):
            if domain and values is not None:
                domain.add_up(values)
        request.finish(pairs, whitened, buffer)

    def _pooled_width(self, name: str) -> int:
        return (self.hypers.backbone_width if name == BACKBONE else 2 * self.hypers.d_head) + 2

    def _list_and_prepare(self, linear: Linear) -> Any:
        precision = self._arithmetic.precision
        if linear.weight.numel():
            outputs, inputs = linear.weight.shape
            precision = self._arithmetic.for_product(inputs, outputs)
            self.products.append(Product(linear.name, inputs, outputs, precision.name))
            self.weight_bytes += inputs * outputs * linear.input_sections * self.backend.prepared_bytes(precision)
        return self.backend.prepare(linear, precision, self._buffers)
