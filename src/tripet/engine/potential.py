"""A loaded model: the one entry to the engine."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.hub import DEFAULT_MODEL, locate
from tripet.checkpoint.reader import read_checkpoint
from tripet.engine.plain_step import PlainStep
from tripet.engine.results import COLUMNS, Result, collect
from tripet.engine.tensors import TensorResults, to_structures, to_tensors
from tripet.errors import InputError, StructureError
from tripet.graph.batch import Batcher
from tripet.numerics.precisions import Precision
from tripet.numerics.selection import select_device, select_precision
from tripet.numerics.torch_state import exact_arithmetic

if TYPE_CHECKING:
    from tripet.engine.fused_step import FusedStep

Model = str | os.PathLike[str] | Checkpoint

_BATCH_ATOMS = {"cpu": 256, "cuda": 4096}


def load(
    model: Model = DEFAULT_MODEL,
    *,
    version: str | None = None,
    variants: Mapping[str, str | None] | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
) -> "Potential":
    """Load a checkpoint file, a published model such as "pet-mad-s", or "demo".

    `variants={"energy": "pbe0"}` selects another energy head. `device` defaults to a GPU if there is one.
    """
    chosen = select_device(device)
    arithmetic = select_precision(precision, chosen)
    if unknown := set(variants or {}) - {"energy"}:
        raise InputError(f"variants can select the 'energy' head, not {', '.join(map(repr, sorted(unknown)))}")
    checkpoint = model if isinstance(model, Checkpoint) else read_checkpoint(locate(model, version))
    return Potential(checkpoint, (variants or {}).get("energy"), chosen, arithmetic.name)


class Potential:
    """A model on one device, at one precision. Make one with `tripet.load`."""

    def __init__(self, checkpoint: Checkpoint, variant: str | None, device: torch.device, precision: str) -> None:
        self.checkpoint, self.variant, self.device, self.precision = checkpoint, variant, device, precision
        arithmetic = select_precision(precision, device)
        with torch.inference_mode(False), exact_arithmetic(device):
            self._step = self._make_step(checkpoint.energy_target(variant), arithmetic)
        self._batcher = Batcher(checkpoint.elements, checkpoint.hypers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Potential, (self.checkpoint, self.variant, self.device, self.precision)

    @property
    def neighbor_rebuilds(self) -> int:
        """How many neighbour searches have run so far."""
        return self._step.neighbors.rebuilds

    def evaluate(self, structures: Iterable[Atoms]) -> list[Result]:
        """One result per structure, in order. A bad structure raises a `StructureError` that holds its index."""
        if isinstance(structures, Atoms):
            raise InputError("evaluate takes a list of structures; pass [atoms] for one")
        results: list[Result] = []
        for group in self._groups(structures):
            try:
                batch = self._batcher(group)
                results += collect(batch, self._step(batch) if len(batch.positions) else np.zeros((0, COLUMNS)))
            except StructureError as error:
                raise StructureError(error.reason, len(results) + (error.index or 0)) from None
        return results

    def evaluate_tensors(
        self,
        positions: Tensor,
        numbers: Tensor,
        cells: Tensor,
        pbc: Tensor,
        counts: Tensor,
        charges: Tensor | None = None,
        spins: Tensor | None = None,
    ) -> TensorResults:
        """`evaluate` for B structures laid end to end: `cells` (B, 3, 3) in rows, `pbc` (B, 3), `counts` (B,) atoms."""
        structures = to_structures(positions, numbers, cells, pbc, counts, charges, spins)
        return to_tensors(self.evaluate(structures), self.device)

    def _make_step(self, target: str, precision: Precision) -> "PlainStep | FusedStep":
        if precision.is_native or self.device.type == "cpu":
            return PlainStep(self.checkpoint, target, precision, self.device)
        from tripet.engine.fused_step import FusedStep
        from tripet.kernels.launch import Card

        with torch.cuda.device(self.device):
            return FusedStep(self.checkpoint, target, precision, Card.of(self.device))

    def _groups(self, structures: Iterable[Atoms]) -> Iterator[list[Atoms]]:
        group: list[Atoms] = []
        atoms = 0
        for structure in structures:
            if group and atoms + len(structure) > _BATCH_ATOMS[self.device.type]:
                yield group
                group, atoms = [], 0
            group.append(structure)
            atoms += len(structure)
        if group:
            yield group
