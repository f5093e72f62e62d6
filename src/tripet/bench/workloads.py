"""Seeded sets of small structures for whole jobs, all within the demo model's training."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.constraints import FixAtoms

_METALS = (26, 27, 28, 29)
_MOLECULES = ("H2O", "CO2", "NH3", "CH4", "CH3OH", "CH3CH2OH", "C2H6", "C6H6", "CH3COOH", "CH3CN", "H2CO", "CH3CONH2")


def crystals(count: int, **options: Any) -> list[Atoms]:
    return list(islice(endless_crystals(**options), count))


def endless_crystals(
    seed: int = 0, rattle: float = 0.06, strain: float = 0.02, most_repeats: int = 2
) -> Iterator[Atoms]:
    """Strained, rattled crystals and alloys. By default they have 8 to 64 atoms, and 27 on average."""
    random = np.random.default_rng(seed)
    kinds = [bulk("Si", cubic=True), bulk("C", cubic=True), bulk("NaCl", "rocksalt", 5.64, cubic=True)]
    kinds += [bulk(metal, cubic=True) * (2, 1, 1) for metal in ("Cu", "Pt", "Ni")]
    alloy = bulk("Ni", a=3.56, cubic=True) * (2, 1, 1)
    while True:
        kind = [*kinds, alloy][random.integers(len(kinds) + 1)]
        atoms = kind.repeat(random.integers(1, most_repeats + 1, 3))
        if kind is alloy:
            atoms.numbers = random.integers(24, 29, len(atoms))
        deformation = random.normal(0, strain, (3, 3))
        atoms.set_cell(atoms.cell @ (np.eye(3) + (deformation + deformation.T) / 2), scale_atoms=True)
        atoms.rattle(rattle, rng=random)
        yield atoms


def ordered_crystals(count: int) -> list[Atoms]:
    """Unrelaxed alloys of two or three metals, with every site's element drawn at random, in cells of 4 to 16 atoms.

    They are on the fcc, bcc and hcp lattices, and their symmetries range from cubic to triclinic.
    """
    random = np.random.default_rng(0)
    fcc, bcc, hcp = bulk("Ni", cubic=True), bulk("Fe", cubic=True), bulk("Co")
    parents = [fcc, fcc * (2, 1, 1), fcc * (2, 2, 1), bcc * 2, hcp * (2, 2, 1), hcp * (2, 2, 2), bulk("Ni") * 2]
    structures = [parents[index % len(parents)].copy() for index in range(count)]
    for atoms in structures:
        atoms.numbers = random.choice(random.choice(_METALS, random.integers(2, 4), replace=False), len(atoms))
    return structures


def vacancy_hops(count: int) -> list[Atoms]:
    """The initial ends of `count` hops into a vacancy, in random fcc alloys of 107 atoms, and then their final ends."""
    random, perfect, initial, final = np.random.default_rng(0), bulk("Ni", a=3.56, cubic=True) * 3, [], []
    for _ in range(count):
        initial.append(perfect[1:])
        initial[-1].numbers = random.integers(24, 29, len(perfect) - 1)
        final.append(initial[-1].copy())
        final[-1].positions[0] = perfect.positions[0]
    return initial + final


def slabs(count: int, size: tuple[int, int, int] = (3, 3, 4)) -> list[Atoms]:
    """CO at random places on Pt(111), of which the lower two layers are fixed."""
    random, structures = np.random.default_rng(0), []
    for _ in range(count):
        slab = fcc111("Pt", size, vacuum=8)
        add_adsorbate(slab, molecule("CO")[::-1].copy(), random.uniform(1.6, 2.4), random.uniform(0, 4, 2))
        slab.info, slab.constraints = {}, FixAtoms(mask=slab.get_tags() > size[2] - 2)
        structures.append(slab)
    return structures


def molecules(count: int, rattle: float = 0.05) -> list[Atoms]:
    """Small ones of H, C, N and O, rattled and turned."""
    random, structures = np.random.default_rng(0), []
    for index in range(count):
        atoms = molecule(_MOLECULES[index % len(_MOLECULES)])
        atoms.rattle(rattle, rng=random)
        atoms.euler_rotate(*random.uniform(0, 360, 3))
        structures.append(atoms)
    return structures


def hard_starts(count: int) -> dict[str, list[Atoms]]:
    """`count` of each kind. Those named "crystals" are meant to be relaxed with their cells."""
    random, contacts = np.random.default_rng(1), crystals(count, most_repeats=1)
    for atoms in contacts:
        atoms.positions[1] = atoms.positions[0] + random.uniform(0.9, 1.4) * _direction(random)
    eclipsed = molecule("C2H6")
    eclipsed.set_dihedral(2, 0, 1, 5, 0, indices=[5, 6, 7])
    flat = Atoms("NH3", [[0, 0, 0], [1, 0, 0], [-0.5, 0.866, 0], [-0.5, -0.866, 0]])
    straight = Atoms("OH2", [[0, 0, 0], [0.95, 0, 0], [-0.95, 0, 0]])
    saddles = [(eclipsed, flat, straight)[index % 3].copy() for index in range(count)]
    for atoms in saddles:
        atoms.rattle(0.01, rng=random)
    return {
        "distorted crystals": crystals(count, rattle=0.3, strain=0.08, most_repeats=1),
        "crystals with a close contact": contacts,
        "distorted molecules": molecules(count, rattle=0.2),
        "molecules at a saddle": saddles,
        "slabs": slabs(count, (2, 2, 3)),
    }


def _direction(random: np.random.Generator) -> np.ndarray:
    vector = random.normal(size=3)
    return vector / np.linalg.norm(vector)
