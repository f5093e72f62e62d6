"""An NVIDIA ALCHEMI Toolkit model."""

from typing import Any, NoReturn

import torch
from nvalchemi.data import AtomicData, Batch
from nvalchemi.models.base import BaseModelMixin, ModelConfig
from torch import Tensor

from tripet.adapters.shared import as_potential, first_field
from tripet.checkpoint.hub import DEFAULT_MODEL
from tripet.engine.potential import Model, Potential
from tripet.errors import InputError


class PETModel(torch.nn.Module, BaseModelMixin):
    """`model` is a `Potential`, or with `options` the arguments of `tripet.load`. It needs no neighbour-list hook."""

    def __init__(self, model: Potential | Model = DEFAULT_MODEL, **options: Any) -> None:
        super().__init__()
        self.potential = as_potential(model, options)
        self.model_config = ModelConfig(
            outputs=frozenset({"energy", "forces", "stress"}),
            autograd_inputs=frozenset(),
            optional_inputs=frozenset({"cell", "pbc", "charge", "spin", "mult"}),
            supports_pbc=True,
        )

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def compute_embeddings(self, data: AtomicData | Batch, **_: Any) -> NoReturn:
        raise NotImplementedError("tripet computes energies, forces and stress, not embeddings")

    def direct_derivative_keys(self) -> set[str]:
        """The energy has no autograd graph, so a pipeline must take these from the outputs."""
        return {"forces", "stress"}

    def forward(self, data: AtomicData | Batch, **_: Any) -> dict[str, Tensor]:
        batch = Batch.from_data_list([data]) if isinstance(data, AtomicData) else data
        positions = batch.positions
        results = self.potential.evaluate_tensors(
            positions,
            batch.atomic_numbers,
            *_cells_and_pbc(batch),
            batch.num_nodes_per_graph,
            charges=first_field(batch, "charge"),
            spins=first_field(batch, "spin", "mult"),
        )
        outputs = {
            # float32 would round a large system's total to several meV, and ALCHEMI allows a wider energy.
            "energy": results.energy.to(positions.device),
            "forces": results.forces.to(positions),
            "stress": results.stress.to(positions),
        }
        return self.adapt_output(outputs, batch)  # type: ignore[operator]


def _cells_and_pbc(batch: Batch) -> tuple[Tensor, Tensor]:
    cells, pbc = first_field(batch, "cell"), first_field(batch, "pbc")
    if cells is not None and pbc is None:
        raise InputError("the batch has a cell but no pbc: say which axes are periodic")
    return (
        torch.zeros(batch.num_graphs, 3, 3) if cells is None else cells,
        torch.zeros(batch.num_graphs, 3, dtype=torch.bool) if pbc is None else pbc,
    )
