"""From candidates to the pairs within reach, and from their gradients to forces, on tensors or on NumPy's arrays."""

from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from tripet.ops.indexing import Array, gather, library_of, sum_into, tensor_of
from tripet.structures.readings import FORCE, STRESS
from tripet.structures.search import COINCIDENT_DISTANCE
from tripet.structures.voigt import VOIGT_COLUMNS, VOIGT_ROWS


@dataclass(frozen=True)
class Near(Generic[Array]):
    """The candidates that are within reach."""

    centres: Array
    neighbors: Array
    vectors: Array
    distances: Array

    def only(self, index: Array) -> "Near[Array]":
        return Near(*(gather(values, index) for values in vars(self).values()))

    def differentiable(self) -> "Near[Tensor]":
        """As tensors, for autograd to differentiate to `vectors`."""
        centres, neighbors, vectors = map(tensor_of, (self.centres, self.neighbors, self.vectors))
        vectors = vectors.detach().requires_grad_()
        return Near(centres, neighbors, vectors, _lengths(vectors))

    def inside_radii(self, radii: Array) -> Array:
        """In Å, how far each pair lies inside the mean of its atoms' radii."""
        return (gather(radii, self.centres) + gather(radii, self.neighbors)) / 2 - self.distances


def pairs_within(
    reach: float, positions: Array, lattices: Array, centres: Array, neighbors: Array, shifts: Array
) -> Near[Array]:
    """`lattices` has each atom's."""
    # Term by term, so that a pair and its reverse have exactly opposite vectors and are kept or dropped together.
    vectors = gather(positions, neighbors) - gather(positions, centres)
    for axis in range(3):
        vectors += shifts[:, axis, None] * gather(lattices[:, axis], centres)
    distances = _lengths(vectors)
    return Near(centres, neighbors, vectors, distances).only(*library_of(distances).where(distances < reach))


def add_forces_and_virials(table: Array, pairs: Near[Array], gradients: Array) -> None:
    """`gradients` are the energy's, by the pairs' vectors. Each end of a pair takes half of its virial."""
    library = library_of(table)
    gradients = library.where(pairs.distances[:, None] < COINCIDENT_DISTANCE, np.nan, gradients)
    outer = (pairs.vectors[:, :, None] * gradients[:, None, :]).reshape(-1, 9)
    shares = library.concatenate([gradients, outer], axis=1)
    outgoing, incoming = (sum_into(len(table), ends, shares) for ends in (pairs.centres, pairs.neighbors))
    virials = (outgoing + incoming)[:, 3:].reshape(-1, 3, 3)
    table[:, FORCE] += (outgoing - incoming)[:, :3]
    table[:, STRESS] += (virials + virials.mT)[:, VOIGT_ROWS, VOIGT_COLUMNS] / 4


def add_by_autograd(table: Tensor, pairs: Near[Tensor], energy: Tensor) -> None:
    """The forces and virials of an energy that was computed from `differentiable` pairs."""
    (gradients,) = torch.autograd.grad(energy, pairs.vectors)
    with torch.no_grad():
        add_forces_and_virials(table, pairs, gradients)


def _lengths(vectors: Array) -> Array:
    xx, yy, zz = (vectors * vectors).T
    return library_of(vectors).sqrt(xx + yy + zz)
