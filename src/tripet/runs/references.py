"""The elements' reference energies, from which the screening table's formation energies are measured."""

from dataclasses import asdict, replace
from pathlib import Path

from ase import Atoms

from tripet.errors import InputError, StructureError
from tripet.files.reading.requirements import Requirement, required_by_motion
from tripet.files.reading.structures import parse_frame, read_entries
from tripet.motion.settings import RelaxSettings
from tripet.runs.api import relax
from tripet.runs.session import Session


def reference_energies(session: Session, path: Path, settings: RelaxSettings | None) -> dict[int, float]:
    """The lowest energy per atom, by atomic number, of the file's structures when treated like the run's own.

    Energies in the file are never used, since those of another model or of DFT would shift every result unnoticed.
    """
    required = session.required | (required_by_motion(settings.cell) if settings else Requirement.NOTHING)
    energies: dict[int, float] = {}
    for index, entry in enumerate(read_entries(path)):
        atoms = parse_frame(path, index, entry, required)
        try:
            if len(set(atoms.numbers)) != 1:
                raise StructureError(f"a reference has one element, unlike {atoms.get_chemical_formula()}")
            energy = _energy(session, atoms, settings) / len(atoms)
        except StructureError as error:
            raise InputError(f"--references {path}, structure {index}: {error.reason}") from None
        element = int(atoms.numbers[0])
        energies[element] = min(energy, energies.get(element, energy))
    return energies


def _energy(session: Session, atoms: Atoms, settings: RelaxSettings | None) -> float:
    if not settings:
        return session.potential.evaluate_one(atoms).energy
    if not atoms.pbc.any():
        settings = replace(settings, cell=False, pressure=0.0)
    relaxed = relax(atoms, session.potential, **asdict(settings))
    if not relaxed.info["converged"]:
        raise StructureError(f"it has not converged: fmax {relaxed.info['fmax']:.3g} eV/Å")
    return relaxed.get_potential_energy()
