"""One step on tensors: from a system's pairs, through the network and the added terms, to its readings.

Nothing here reads the device, so with the fused backend all of it can be captured as a CUDA graph.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.heads import Request
from tripet.engine.passes import run_whole
from tripet.model.folding import Folding, WeightFolder, projections_of
from tripet.model.network import BACKBONE, Network
from tripet.numerics.strategy import Arithmetic
from tripet.ops.composition import Composition
from tripet.ops.dispersion import Dispersion
from tripet.ops.protocol import Backend, Domain, EdgeSet, FarTerm, NeighborList, Pairs, Term
from tripet.ops.weights import Linear, WeightBuffers
from tripet.ops.zbl import zbl_table
from tripet.structures.output_buffer import OutputBuffer
from tripet.structures.system import System

Pass = Callable[[Network[Any], EdgeSet, Mapping[str, Tensor], bool], None]
"""Runs a network on some edges, fills the pooled features, and if told to, runs its gradient."""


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
        backend: Backend[Any],
        device: torch.device,
        folding: Folding,
    ) -> None:
        self.hypers, self.backend, self.device, self._arithmetic = checkpoint.hypers, backend, device, arithmetic
        self._checkpoint, self._targets, self._buffers = checkpoint, targets, WeightBuffers(device)
        self._folding = replace(folding, device=folding.device or device)
        with torch.no_grad():
            self.refresh(checkpoint.weights)
        self._terms = _added_terms(checkpoint, targets["energy"], backend, device)
        self.reach = max(self.hypers.cutoff, *(term.reach for term in self._terms))
        self._dispersion: FarTerm | None = None

    def refresh(self, weights: dict[str, Tensor]) -> None:
        """Fold and prepare these weights in place of the last, so that captured steps go on with them."""
        width, checkpoint = self.hypers.head_width, replace(self._checkpoint, weights=weights)
        self.products = [Product("attention", width, width, self._arithmetic.for_attention(width).name)]
        self.weight_bytes = 0
        self._buffers.rewind()
        folder = WeightFolder(checkpoint, self._folding, self.backend, self._list_and_prepare, self._buffers)
        self.network: Network[Any] = folder.network(self._targets)

    def add_dispersion(self, constants: Dispersion) -> None:
        """Before the first step."""
        self._dispersion = self.backend.dispersion(constants)

    @property
    def dispersion_bytes(self) -> int:
        """Per atom, during a step."""
        return self._dispersion.bytes_per_atom if self._dispersion else 0

    def neighbor_list(self, system: System) -> NeighborList:
        return self.backend.neighbor_list(self.reach, len(system.positions), len(system.cells))

    def new_readings(self, system: System, request: Request) -> OutputBuffer:
        features = self.hypers.readouts * (self._pooled_width(request.features) - 2) if request.features else 0
        return OutputBuffer.empty(len(system.cells), len(system.positions), features, self.device)

    def new_pooled(self, atoms: int, heads: Iterable[str]) -> dict[str, Tensor]:
        shapes = {name: (atoms, self.hypers.readouts, self._pooled_width(name)) for name in heads}
        return {
            name: torch.zeros(shape, dtype=self.backend.dtype, device=self.device) for name, shape in shapes.items()
        }

    def seeded(self, seeds: Mapping[str, Tensor]) -> Network[Any]:
        """The network whose energy is the sum of these heads' pooled features, each weighted by its seed.

        A head's seeds are one vector, or a matrix with a row for each atom. Without any, the energy is the model's.
        """
        if not seeds:
            return self.network
        heads = self.network.heads | {
            "energy": tuple(replace(x, projections=None) for x in self.network.heads["energy"])
        }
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
        # Direct heads replace the table's forces and virials. They have learnt ZBL's, but not those of dispersion.
        beside_heads = torch.zeros_like(per_atom) if self._dispersion and request.direct else None
        with pairs.beside_network():
            buffer.rows.zero_()
            for term in self._terms:
                if not domain or domain.leads or term.reach:
                    term.add_to(per_atom, pairs)
            if self._dispersion and atoms:
                self._dispersion.add_to(per_atom if beside_heads is None else beside_heads, pairs, domain)
        pooled = self.new_pooled(atoms, request.pooled)
        if atoms:
            network, edges = self.seeded(request.seeds), pairs.edges(edge_capacity)
            run(network, edges, pooled, request.gradients)
            edges.add_to(per_atom)
        additive = request.apply_heads(pairs, pooled, buffer, self.network)
        if beside_heads is not None:
            request.add_to_heads(per_atom, beside_heads, pairs)
        for values in (per_atom, *additive):
            if domain and values is not None:
                domain.add_up(values)
        request.finish(pairs, additive, buffer)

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


def _added_terms(checkpoint: Checkpoint, target: str, backend: Backend[Any], device: torch.device) -> list[Term]:
    composition, radii = checkpoint.targets[target].composition, checkpoint.covalent_radii
    assert composition is not None
    terms: list[Term] = [Composition(composition.to(device))]
    if radii is not None:
        terms.append(backend.zbl(zbl_table(checkpoint.elements, radii).to(device), 2 * radii.max().item()))
    return terms
