"""D3 in plain torch, in float64; see `tripet.ops.dispersion`.

An atom has some 13,000 partners, too many to list or for autograd to keep. So a structure is cut into compact blocks,
each pair of blocks is taken whole with the lattice shifts that bring them within reach, and gradients are by hand.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from ase.geometry import minkowski_reduce
from torch import Tensor

from tripet.backends.plain.pairs import PlainPairs
from tripet.ops.dispersion import SELF, SHARPNESS, STEEPNESS, Dispersion, Reach
from tripet.ops.domain import Domain
from tripet.structures.output_buffer import ENERGY, FORCE, STRESS
from tripet.structures.packing import Batch, Structure
from tripet.structures.voigt import to_voigt

_BLOCK_ATOMS = {"cpu": 96, "cuda": 1024}
_PAIRS_AT_ONCE = {"cpu": 2**16, "cuda": 2**22}
"""A CPU is fastest within its caches, and a GPU with few launches."""


@dataclass(frozen=True)
class PlainDispersion:
    """D3 as a `FarTerm`."""

    constants: Dispersion
    bytes_per_atom = 512

    @torch.no_grad()
    def add_to(self, per_atom: Tensor, pairs: PlainPairs, domain: Domain | None) -> None:
        batch = Batch.read(pairs.system)
        for index, flags in enumerate(pairs.checked.flags.tolist()):
            structure, start = batch.structure(index), int(batch.starts[index])
            if len(structure.numbers) and not flags:
                blocks = _Blocks(structure, start, self.constants.pair_reach.length, per_atom.device, domain)
                atoms = start + blocks.order
                per_atom[atoms, : STRESS.stop] += self._rows(blocks, pairs.checked.element_rows[atoms].long(), domain)

    def _rows(self, blocks: "_Blocks", elements: Tensor, domain: Domain | None) -> Tensor:
        constants, (s6, s8, a1, a2) = self.constants, self.constants.damping
        radii, rows = constants.radii[elements], constants.radii.new_zeros(len(elements), STRESS.stop)
        counts, by_count = radii.new_zeros(2, len(elements))
        for near in blocks.within(constants.counting_reach):
            counted, _ = _counted(near, radii)
            counted = counted.mul_(near.fade).sum(2)
            near.add_to_ends(counts, counted, counted)
        if domain:
            domain.add_up(counts)

        weights = _weights_and_slopes(counts, constants.reference_counts[elements])
        kinds, kind_of = elements.unique(return_inverse=True)
        references = constants.c6[kinds][:, kinds]
        for near in blocks.within(constants.pair_reach):
            first, second, squares = near.first, near.second, near.squares
            by_kind = torch.einsum("iva,ikab->kbiv", weights[first], references[kind_of[first]])
            c6 = torch.einsum("jbiv,jwb->vwij", by_kind[kind_of[second]], weights[second])
            q = constants.q[elements[first, None], elements[second], None]
            damped, fourth, s8_q2 = a1 * q + a2, squares * squares, s8 * q * q
            over_sixth = torch.addcmul(damped**6, fourth, squares).reciprocal_()
            over_eighth = torch.addcmul(damped**8, fourth, fourth).reciprocal_()
            eighth_part = s8_q2 * over_eighth
            decay = eighth_part.add(over_sixth, alpha=s6)
            fall = over_sixth.square_().mul_(3 * s6).addcmul_(eighth_part.mul_(over_eighth), squares, value=4)
            slopes = fall.mul_(fourth).mul_(near.fade).addcmul_(decay, near.fade_slopes(), value=-1)
            by_c6 = -decay.mul_(near.fade).sum(2)
            near.add_to_ends(rows[:, ENERGY], *[by_c6 * c6[0, 0] / 2] * 2)
            near.add_to_ends(by_count, by_c6 * c6[1, 0], by_c6 * c6[0, 1])
            near.add_forces_and_virials(rows, c6[0, 0], slopes)
        if domain:
            domain.add_up(by_count)

        for near in blocks.within(constants.counting_reach):
            counted, ratios = _counted(near, radii)
            slopes = (counted - 1).mul_(ratios).div_(near.squares).mul_(near.fade)
            slopes = near.fade_slopes().add_(slopes, alpha=STEEPNESS / 2).mul_(counted)
            near.add_forces_and_virials(rows, by_count[near.first, None] + by_count[near.second], slopes)
        return rows


def _counted(near: "_BlockPair", radii: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair's term in the coordination number before the fade, and its summed radii over its distance."""
    ratios = near.squares.rsqrt().mul_((radii[near.first, None] + radii[near.second])[:, :, None])
    return (ratios - 1).mul_(STEEPNESS).sigmoid_(), ratios


def _weights_and_slopes(counts: Tensor, reference_counts: Tensor) -> Tensor:
    """The reference atoms' weights and their derivatives by the coordination number, as (atoms, 2, references)."""
    gaps = counts[:, None] - reference_counts
    weights = torch.where(reference_counts < 0, -torch.inf, -SHARPNESS * gaps**2).softmax(1)
    return torch.stack([weights, 2 * SHARPNESS * weights * ((weights * gaps).sum(1, keepdim=True) - gaps)], dim=1)


class _BlockPair(NamedTuple):
    """The pairs of two blocks. Pair (i, j, s) has the vector apart[i, j] + shifts[s]. Skipped ones lie at the reach."""

    first: slice
    second: slice
    apart: Tensor
    shifts: Tensor
    squares: Tensor
    depths: Tensor
    fade: Tensor
    reach: Reach

    @staticmethod
    def of(first: slice, second: slice, apart: Tensor, shifts: Tensor, reach: Reach) -> "_BlockPair":
        squares = (apart @ (2 * shifts.T)).add_(apart.square().sum(2, keepdim=True)).add_(shifts.square().sum(1))
        squares = torch.threshold_(squares, SELF, reach.square).clamp_(max=reach.square)
        depths = (reach.square - squares).mul_(reach.slope).clamp_(max=1)
        fade = (6 * depths).sub_(15).mul_(depths).add_(10).mul_(depths**3)
        return _BlockPair(first, second, apart, shifts, squares, depths, fade, reach)

    def fade_slopes(self) -> Tensor:
        """The fade's derivative by r²."""
        return torch.addcmul(self.depths, self.depths, self.depths, value=-1).square_().mul_(-30 * self.reach.slope)

    def add_to_ends(self, by_atom: Tensor, to_first: Tensor, to_second: Tensor) -> None:
        by_atom[self.first] += to_first.sum(1)
        if self.second != self.first:  # Within a block, each pair comes both ways.
            by_atom[self.second] += to_second.sum(0)

    def add_forces_and_virials(self, rows: Tensor, factors: Tensor, slopes: Tensor) -> None:
        """A pair's dE/dr² is factors[i, j] * slopes[i, j, s]."""
        apart, shifts = self.apart, self.shifts
        powers = torch.cat([torch.ones_like(shifts[:, :1]), shifts, _outer(shifts, shifts)], dim=1)
        zeroth, first, second = (slopes @ powers * factors[:, :, None]).split([1, 3, 6], dim=2)
        pulls = zeroth * apart + first
        virials = _outer(apart, pulls + first) + second
        self.add_to_ends(rows[:, FORCE], 2 * pulls, -2 * pulls)
        self.add_to_ends(rows[:, STRESS], virials, virials)


def _outer(u: Tensor, v: Tensor) -> Tensor:
    return to_voigt(u[..., :, None] * v[..., None, :])


class _Blocks:
    """One structure's atoms, wrapped to lie nearest the first, and in an `order` that keeps each block together."""

    def __init__(
        self, structure: Structure, start: int, reach: float, device: torch.device, domain: Domain | None
    ) -> None:
        lattice = structure.cell * structure.periodic[:, None]
        self._lattice = np.asarray(minkowski_reduce(lattice, structure.periodic)[0])
        self._duals, positions = np.linalg.pinv(self._lattice), structure.positions - structure.positions[0]
        positions = positions - np.round(positions @ self._duals) @ self._lattice
        # One rank decides, since machines that round differently might cut differently.
        places = np.zeros(len(positions), np.int64)
        if not domain or domain.leads:
            halves = _halved(positions, np.arange(len(positions)), _BLOCK_ATOMS[device.type], 2 * reach)
            for place, block in enumerate(halves):
                places[block] = place
        if domain:
            domain.add_up(torch.from_numpy(places))
        order, ends = places.argsort(kind="stable"), np.bincount(places).cumsum().tolist()
        self._atoms = [slice(*bounds) for bounds in pairwise([0, *ends])]
        positions, firsts = positions[order], [block.start for block in self._atoms]
        self._is_own = [not domain or domain.atoms.start <= start + first < domain.atoms.stop for first in firsts]
        lows, highs = np.minimum.reduceat(positions, firsts), np.maximum.reduceat(positions, firsts)
        self._centres, self._halves = (highs + lows) / 2, (highs - lows) / 2
        self.order, self._positions = (torch.from_numpy(array).to(device) for array in (order, positions))

    def within(self, reach: Reach) -> Iterator[_BlockPair]:
        positions = self._positions
        for first, second, shifts in self._near_blocks(reach.length):
            # The least shift goes into `apart`, so that r² is not the small difference of two large squares.
            apart = positions[second] + positions.new_tensor(shifts[0]) - positions[first, None]
            at_once = max(1, _PAIRS_AT_ONCE[positions.device.type] // apart[:, :, 0].numel())
            for some in positions.new_tensor(shifts - shifts[0]).split(at_once):
                yield _BlockPair.of(first, second, apart, some, reach)

    def _near_blocks(self, reach: float) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yield the pairs of blocks within reach, with the lattice shifts that bring them there, the nearest first."""
        periodic = self._lattice.any(axis=1)
        spans = reach * np.linalg.norm(self._duals, axis=0)
        limits = np.where(periodic, np.floor(spans + 1), 0).astype(int)
        shifts = (np.indices(2 * limits + 1).reshape(3, -1).T - limits) @ self._lattice
        for first, atoms in enumerate(self._atoms):
            apart = self._centres[first:, None] - self._centres[first] + shifts
            gaps = np.maximum(np.abs(apart) - self._halves[first:, None] - self._halves[first], 0)
            is_near = (gaps**2).sum(axis=2) < reach**2
            for later in np.flatnonzero(is_near.any(axis=1)):
                if self._is_own[first + later * (later % 2)]:  # The two blocks' ranks take turns, to even out work.
                    order = (apart[later, is_near[later]] ** 2).sum(axis=1).argsort(kind="stable")
                    yield atoms, self._atoms[first + later], shifts[is_near[later]][order]


def _halved(positions: np.ndarray, atoms: np.ndarray, most: int, widest: float) -> Iterator[np.ndarray]:
    own = positions[atoms]
    widths = np.ptp(own, axis=0)
    if len(atoms) <= most and widths.max() <= widest:
        yield atoms
    else:
        for half in np.array_split(atoms[own[:, widths.argmax()].argsort(kind="stable")], 2):
            yield from _halved(positions, half, most, widest)
