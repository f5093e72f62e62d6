"""From the pairs within reach to the network's edges, for autograd."""

from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.ops.domain import Domain
from tripet.ops.indexing import Array, gather, in_order_of_reverses, library_of, tensor_of
from tripet.ops.pair_list import PairList
from tripet.ops.radii import atom_radii, log_cutoff_weight
from tripet.ops.weights import Key


@dataclass(frozen=True)
class Edges(Generic[Array]):
    """The pairs inside their radius, in the candidates' order."""

    centres: Array
    neighbors: Array
    reverse: Array
    geometry: Array
    """(x, y, z, d), in float64."""
    log_weights: Array

    def of(self, atoms: slice, rows: slice | Array) -> "Edges[Array]":
        """The edges in these rows, which belong to these atoms. Their centres are counted from the first such atom."""
        centres, *others = (values[rows] for values in vars(self).values())
        return Edges(centres - atoms.start, *others)


def select_edges(pairs: PairList[Tensor], atoms: int, hypers: Hypers, domain: Domain | None) -> Edges[Tensor]:
    radii = atom_radii(pairs.centres, pairs.distances, atoms, hypers)
    if domain and hypers.radius_method != "fixed":
        radii = _FromOwners.apply(radii, domain)
    depths = pairs.inside_radii(radii) / hypers.cutoff_width
    kept = (depths > 0).nonzero()[:, 0]
    return edges_of(pairs.only(kept), log_cutoff_weight(gather(depths, kept), hypers.cutoff_function), atoms, domain)


def edges_of(kept: PairList[Array], log_weights: Array, atoms: int, domain: Domain | None) -> Edges[Array]:
    library, centres, neighbors = library_of(log_weights), kept.centres, kept.neighbors
    if domain:
        found = domain.find_reverse(tensor_of(centres), tensor_of(neighbors))
        reverse = found if isinstance(centres, Tensor) else found.numpy()
    else:
        reverse = in_order_of_reverses(centres, neighbors, atoms)
    geometry = library.concatenate([kept.vectors, kept.distances[:, None]], axis=1)
    return Edges(centres, neighbors, reverse, geometry, log_weights)


def keys_of(atoms: slice, own: Edges[Array], elements: Array, conditions: Array) -> dict[Key, Array]:
    """The indices into each kind of embedding table, for these atoms and their edges."""
    return {
        "element": elements[atoms],
        "neighbor_element": gather(elements, own.neighbors),
        "condition": conditions[atoms],
    }


class _FromOwners(torch.autograd.Function):
    """Gives every rank each atom's value from its owner. Values of other ranks' atoms must depend on no pair here."""

    @staticmethod
    def forward(context: Any, by_atom: Tensor, domain: Domain) -> Tensor:
        context.domain, by_atom = domain, by_atom.clone()
        domain.take_from_owners(by_atom)
        return by_atom

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone()
        context.domain.add_up(gradient)
        return gradient, None
