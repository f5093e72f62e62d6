"""From candidates to the pairs within reach, and from their gradients to forces, on tensors or on NumPy's arrays."""

from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from tripet.ops.indexing import Array, gather, library_of, sum_into, tensor_of
from tripet.structures.output_buffer import FORCE, STRESS
from tripet.structures.search import COINCIDENT_DISTANCE
from tripet.structures.voigt import VOIGT_COLUMNS, VOIGT_ROWS


@dataclass(frozen=True)
class PairList(Generic[Array]):
    """The candidates that are within reach."""

    centres: Array
    neighbors: Array
    vectors: Array
    distances: Array

    def only(self, index: Array) -> "PairList[Array]":
        return PairList(*(gather(values, index) for values in vars(self).values()))

    def differentiable(self) -> "PairList[Tensor]":
        """The same pairs as tensors, whose `vectors` are a leaf for autograd."""
        centres, neighbors, vectors = map(tensor_of, (self.centres, self.neighbors, self.vectors))
        vectors = vectors.detach().requires_grad_()
        return PairList(centres, neighbors, vectors, _lengths(vectors))

    def inside_radii(self, radii: Array) -> Array:
        """In Å, how far each pair lies inside the mean of its atoms' radii."""
        return (gather(radii, self.centres) + gather(radii, self.neighbors)) / 2 - self.distances


def pairs_within(
    reach: float, positions: Array, lattices: Array, centres: Array, neighbors: Array, shifts: Array
) -> PairList[Array]:
    """The candidates that are closer than `reach`. `lattices` has the lattice of each atom's structure."""
    # The sum goes term by term, so that a pair and its reverse get exactly opposite vectors and the same fate.
    vectors = gather(positions, neighbors) - gather(positions, centres)
    for axis in range(3):
        vectors += shifts[:, axis, None] * gather(lattices[:, axis], centres)
    distances = _lengths(vectors)
    return PairList(centres, neighbors, vectors, distances).only(*library_of(distances).where(distances < reach))


def add_forces_and_virials(per_atom: Array, pairs: PairList[Array], gradients: Array) -> None:
    """`gradients` are the energy's derivatives by the pairs' vectors. Each end of a pair takes half of its virial."""
    library = library_of(per_atom)
    gradients = library.where(pairs.distances[:, None] < COINCIDENT_DISTANCE, np.nan, gradients)
    outer = (pairs.vectors[:, :, None] * gradients[:, None, :]).reshape(-1, 9)
    shares = library.concatenate([gradients, outer], axis=1)
    outgoing, incoming = (sum_into(len(per_atom), ends, shares) for ends in (pairs.centres, pairs.neighbors))
    virials = (outgoing + incoming)[:, 3:].reshape(-1, 3, 3)
    per_atom[:, FORCE] += (outgoing - incoming)[:, :3]
    per_atom[:, STRESS] += (virials + virials.mT)[:, VOIGT_ROWS, VOIGT_COLUMNS] / 4


def add_by_autograd(per_atom: Tensor, pairs: PairList[Tensor], energy: Tensor) -> None:
    """Add the forces and virials of an energy that was computed from `differentiable` pairs."""
    (gradients,) = torch.autograd.grad(energy, pairs.vectors)
    with torch.no_grad():
        add_forces_and_virials(per_atom, pairs, gradients)


def _lengths(vectors: Array) -> Array:
    xx, yy, zz = (vectors * vectors).T
    return library_of(vectors).sqrt(xx + yy + zz)
