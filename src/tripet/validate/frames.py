"""Named structures, and the ones that the presets use."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111

from tripet.errors import InputError, StructureError
from tripet.files.labels.rule import USUAL_KEYS, LabelKeys, labels_of
from tripet.files.reading.structures import read_structure
from tripet.structures.checks import checked_geometry
from tripet.structures.packing import Structure
from tripet.structures.search import find_candidates, refuse_coincident_atoms
from tripet.validate.documents import Data

_CHARGE_AND_SPIN = ("charge", "spin", "spin_multiplicity")
_RATTLE, _OFF_CENTRE = 0.05, 1e-3  # Both are in Å.


@dataclass(frozen=True)
class Frame:
    """`labels` holds the energy, forces and stress that came with the structure, or None for each that did not."""

    name: str
    atoms: Atoms
    labels: Data

    @classmethod
    def of(cls, name: str, atoms: Atoms, keys: LabelKeys = USUAL_KEYS) -> "Frame":
        if not len(atoms):
            raise InputError(f"{name} has no atoms")
        # Every calculator would fail on a broken geometry, so it is bad input.
        try:
            refuse_coincident_atoms(atoms.positions, checked_geometry(Structure.of(atoms))[0])
        except StructureError as error:
            raise InputError(f"{name}: {error.reason}") from None
        # A calculator's results may be those of another geometry.
        labels = labels_of(atoms if atoms.calc and not atoms.calc.check_state(atoms) else atoms.copy(), keys)
        for remark in (*labels.problems, *labels.notes):
            warnings.warn(remark, stacklevel=1)
        return cls(name, atoms.copy(), {key: getattr(labels, key) for key in ("energy", "forces", "stress")})

    def rattled(self, size: float, seed: int) -> "Frame":
        atoms = self.atoms.copy()
        atoms.set_positions(atoms.positions + np.random.default_rng(seed).normal(0, size, (len(atoms), 3)))
        return Frame(f"{self.name}, rattled", atoms, dict.fromkeys(self.labels))

    @property
    def is_perfect_crystal(self) -> bool:
        """Whether each atom's neighbours pull on it evenly from all sides, so that any model's forces cancel."""
        atoms = self.atoms
        if not atoms.pbc.any():
            return False
        reach = min(5.0, 2 * (atoms.cell.complete().volume / len(atoms)) ** (1 / 3))
        centres, others, vectors = close_pairs(atoms, reach)
        strengths = atoms.numbers[others] / atoms.numbers.max() * (1 - np.linalg.norm(vectors, axis=1) / reach) ** 2
        pulls = [np.bincount(centres, strengths * component, len(atoms)) for component in vectors.T]
        return bool(np.abs(pulls).max() < _OFF_CENTRE)

    def enlarged(self) -> "Frame":
        """Double a cell of one atom, since an atom that moves with all its images never feels a force."""
        if len(self.atoms) > 1 or not self.atoms.pbc.any():
            return self
        atoms = self.atoms.copy()
        atoms.set_constraint()
        return Frame(f"{self.name}, repeated", atoms.repeat(1 + atoms.pbc), dict.fromkeys(self.labels))

    def with_forces(self) -> "Frame":
        return self.enlarged().rattled(_RATTLE, seed=0) if self.is_perfect_crystal else self

    def describe(self) -> Data:
        return {"name": self.name, "formula": self.atoms.get_chemical_formula(), "atoms": len(self.atoms)}

    def record(self) -> Data:
        """All that a calculator sees of the structure, as keyword arguments for `Atoms`."""
        atoms = self.atoms
        return {
            "numbers": atoms.numbers,
            "positions": atoms.positions,
            "cell": atoms.cell.array,
            "pbc": atoms.pbc,
            "magmoms": atoms.arrays.get("initial_magmoms"),
            "charges": atoms.arrays.get("initial_charges"),
            "info": {key: atoms.info[key] for key in _CHARGE_AND_SPIN if key in atoms.info},
        }


def close_pairs(atoms: Atoms, reach: float) -> list[np.ndarray]:
    """The centre, the neighbour and the vector of each ordered pair."""
    positions, lattice = atoms.positions, atoms.cell.array * atoms.pbc[:, None]
    found = find_candidates(positions, lattice, reach)
    centres = np.repeat(np.arange(len(atoms)), found.counts)
    return [centres, found.neighbors, positions[found.neighbors] - positions[centres] + found.shifts @ lattice]


def by_composition(frames: Sequence[Frame], indices: Iterable[int]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[frames[index].atoms.get_chemical_formula()].append(index)
    return groups


def geometries(frames: Iterable[Frame]) -> int:
    """The number of distinct geometries among the frames."""
    return len({(frame.atoms.positions.tobytes(), frame.atoms.cell.array.tobytes()) for frame in frames})


def with_companions(frames: Sequence[Frame]) -> list[Frame]:
    """Add a rattled copy to each composition that has one geometry: it takes two to show an offset to be constant."""
    groups = by_composition(frames, range(len(frames))).values()
    lone = [group[0] for group in groups if geometries(frames[index] for index in group) == 1]
    return [*frames, *(frames[index].rattled(_RATTLE, seed=index) for index in lone)]


def small_workloads() -> list[Frame]:
    """Water, an alloy and CO on a slab, of elements that both the demo model and ASE's EMT know."""
    water = read_structure(Path(__file__).parent / "data" / "water24.xyz")
    alloy = bulk("Cu", "fcc", a=3.57, cubic=True).repeat(2)
    alloy.symbols[np.random.default_rng(0).permutation(32)[:16]] = "Ni"
    alloy.rattle(0.02, seed=0)
    slab = fcc111("Pt", (2, 2, 3), a=3.96, vacuum=10.0, periodic=True)
    add_adsorbate(slab, Atoms("CO", [(0, 0, 0), (0, 0, 1.15)]), 1.85, "ontop")
    slab.info.clear()
    return [Frame.of("water24", water), Frame.of("cuni32", alloy), Frame.of("co_pt12", slab)]


def full_workloads() -> list[Frame]:
    return [Frame.of(name, read_structure(name)) for name in ("water192", "cantor539", "co_pt111")]
