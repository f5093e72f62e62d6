"""Domain decomposition: which atoms one rank owns in a step, and what it exchanges with the other ranks."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from tripet.errors import InputError, StructureError
from tripet.ops.indexing import in_order_of_reverses
from tripet.structures.checks import checked_geometry
from tripet.structures.output_buffer import OutputBuffer
from tripet.structures.packing import Batch
from tripet.structures.search import cell_axes
from tripet.structures.system import System


class Domain:
    """This rank's `atoms`, a range of the reordered `system`. The rank holds only the pairs whose centres they are.

    The methods work in place, and all ranks must call them together. Arrays by edge hold the rank's own edges, and then
    `copies` of those reversed edges that other ranks own. The division depends only on the system, as the bits must.
    """

    def __init__(self, system: System, wire: torch.device) -> None:
        batch, rank, ranks = Batch.read(system), dist.get_rank(), dist.get_world_size()
        _require_same_system(batch, wire)
        self._wire, self._rank, self.leads, self.bytes_sent = wire, rank, rank == 0, 0
        self._bounds = [int(batch.starts[-1]) * index // ranks for index in range(ranks + 1)]
        self.atoms = slice(*self._bounds[rank : rank + 2])
        self.most_atoms = -(-len(batch.positions) // ranks)  # No rank owns more of a system with this capacity.
        # One rank decides, since machines that round differently might put an atom on different sides of a cut.
        self._order = torch.zeros_like(system.numbers)
        if self.leads:
            self._order = _order_by_space(system.positions, batch, self._bounds)
        self.add_up(self._order)
        self.system = system._replace(positions=system.positions[self._order], numbers=system.numbers[self._order])

    def restore_order(self, buffer: OutputBuffer) -> None:
        for by_atom in (buffer.per_atom, buffer.features):
            if by_atom is not None:
                by_atom[self._order] = by_atom.clone()

    def add_up(self, values: Tensor) -> None:
        self._reduce(values, dist.ReduceOp.SUM)

    def take_largest(self, values: Tensor) -> None:
        self._reduce(values, dist.ReduceOp.MAX)

    def take_from_owners(self, by_atom: Tensor) -> None:
        by_atom[: self.atoms.start] = by_atom[self.atoms.stop :] = 0
        self.add_up(by_atom)

    def find_reverse(self, centres: Tensor, neighbors: Tensor) -> Tensor:
        """The row of each own edge's reverse. It also settles which edges are sent to which rank."""
        rank, count = self._rank, len(centres)
        owners = torch.bucketize(neighbors, neighbors.new_tensor(self._bounds[1:]), right=True)
        by_owner, self._counts = owners.argsort(stable=True), owners.bincount(minlength=len(self._bounds) - 1).tolist()
        before, inner, after = by_owner.tensor_split([sum(self._counts[:rank]), sum(self._counts[: rank + 1])])
        self._sent, self._counts[rank] = torch.cat([before, after]), 0
        # Each rank sends its edges in its own order, so they arrive in the order of the whole system's edges.
        copies = count + torch.arange(len(self._sent), device=centres.device)
        reverse = torch.empty_like(by_owner)
        reverse[in_order_of_reverses(centres, neighbors, self._bounds[-1])] = torch.cat(
            [copies[: len(before)], inner, copies[len(before) :]]
        )
        return reverse

    @property
    def copies(self) -> int:
        return len(self._sent)

    def fill_copies(self, by_edge: Tensor) -> None:
        by_edge[len(by_edge) - self.copies :] = self._swap(by_edge[self._sent])

    def return_gradients(self, by_edge: Tensor) -> None:
        """Add the copies' rows to those of the edges that they copy."""
        by_edge[self._sent] += self._swap(by_edge[len(by_edge) - self.copies :])

    def _swap(self, rows: Tensor) -> Tensor:
        outgoing = rows.to(self._wire)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, self._counts, self._counts)
        self.bytes_sent += outgoing.nbytes
        return incoming.to(rows.device)

    def _reduce(self, values: Tensor, operation: "dist.ReduceOp.RedOpType") -> None:
        sent = values.to(self._wire)
        dist.all_reduce(sent, operation)
        values.copy_(sent)
        self.bytes_sent += values.nbytes


def _require_same_system(batch: Batch, wire: torch.device) -> None:
    # Spare atoms may hold anything.
    batch = batch._replace(positions=batch.positions[: batch.starts[-1]], numbers=batch.numbers[: batch.starts[-1]])
    digest = hashlib.blake2b(b"".join(array.tobytes() for array in batch), digest_size=7).digest()
    extremes = torch.tensor([1, -1], device=wire) * int.from_bytes(digest)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum():
        raise InputError("the ranks were given different structures; each must make the same calls, from one seed")


def _order_by_space(positions: Tensor, batch: Batch, bounds: Sequence[int]) -> Tensor:
    """Reorder the atoms of each structure that `bounds` cut, so that each piece is a compact block."""
    order = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
    for index, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        if cuts := sorted({bound - start for bound in bounds if start < bound < end}):
            try:
                lattice, _ = checked_geometry(batch.structure(index))
            except StructureError:
                continue  # The step will flag it.
            duals, heights, periodic = (torch.from_numpy(array).to(positions.device) for array in cell_axes(lattice))
            fractions = positions[start:end] @ duals
            depths = (fractions - fractions.floor() * periodic) * heights
            order[start:end] = start + _bisected(depths, order[start:end] - start, cuts)
    return order


def _bisected(depths: Tensor, atoms: Tensor, cuts: Sequence[int]) -> Tensor:
    """Make the middle cut across the axis on which the atoms spread furthest, and then the cuts on either side."""
    if not cuts:
        return atoms.sort().values  # Sorted, the order and the neighbour list last until an atom crosses a cut.
    own, middle = depths[atoms], len(cuts) // 2
    widest = (own.amax(0) - own.amin(0)).argmax(0, keepdim=True)
    low, high = atoms[own[:, widest].flatten().argsort(stable=True)].tensor_split([cuts[middle]])
    later = [cut - len(low) for cut in cuts[middle + 1 :]]
    return torch.cat([_bisected(depths, low, cuts[:middle]), _bisected(depths, high, later)])
