"""Phonons, by phonopy's finite displacements.

PET is not exactly invariant to rotation. So the crystal is first turned to its standard orientation, which makes the
result independent of the input's, and the supercell keeps the whole point group, which keeps the degeneracies.
"""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms, units
from ase.cell import Cell
from ase.dft.kpoints import parse_path_string

from tripet.constraints.symmetry import CrystalSymmetry, space_group, standard_cell
from tripet.errors import InputError, StructureError
from tripet.files.reading.requirements import Requirement
from tripet.files.writing.export import as_csv
from tripet.files.writing.frames import Frame, format_frame
from tripet.motion.columns import Columns
from tripet.motion.settings import PhononSettings
from tripet.motion.starts import single_point_start
from tripet.properties.crystal import (
    CRYSTAL_COLUMNS,
    REQUIRED,
    cell_relaxation,
    cell_start,
    crystal_values,
    relaxed_crystal,
    require_crystal,
)
from tripet.properties.orientation import ordered, oriented
from tripet.properties.protocol import Phase, Report, Starts

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from phonopy import Phonopy

MOST_PRIMITIVE_ATOMS, MOST_SUPERCELL_ATOMS = 300, 2500
IMAGINARY = -0.1
"""In THz, with imaginary frequencies as negative ones. Interpolation can take an acoustic branch a little below 0."""

_BANDS, _DOS, _THERMAL, _PHONOPY, _RELAXED = ".bands.csv", ".dos.csv", ".thermal.csv", ".phonopy.yaml", ".relaxed.xyz"
_THERMAL_COLUMNS = ("temperature_K", "free_energy_eV_per_atom", "entropy_kB_per_atom", "heat_capacity_kB_per_atom")
_BAND_POINTS = 200
_SMEARING = 0.01
"""Of the spectrum's width. The tetrahedron method would take as long as all the rest together."""


class Phonons:
    required, chunk_atoms, keeps_atoms = REQUIRED | Requirement.MASSES, 1, False
    suffixes = (_BANDS, _DOS, _THERMAL, _PHONOPY, _RELAXED)
    columns = (
        *CRYSTAL_COLUMNS,
        "supercell",
        "imaginary",
        "lowest_THz",
        "highest_THz",
        "zero_point_eV_per_atom",
        *_THERMAL_COLUMNS,
    )

    def __init__(self, settings: PhononSettings) -> None:
        if not find_spec("phonopy"):
            raise InputError("phonons need phonopy; install it with: pip install phonopy")
        self.settings, self.phases = settings, (cell_relaxation(settings), Phase("a displaced supercell", None))

    def begin(self, structures: list[Atoms]) -> Starts:
        (atoms,) = structures
        require_crystal(atoms)
        masses = np.zeros(atoms.numbers.max() + 1)
        masses[atoms.numbers] = atoms.get_masses()
        if (masses[atoms.numbers] != atoms.get_masses()).any() or not (atoms.get_masses() > 0).all():
            raise StructureError("each element must have one positive mass; set isotopes on phonopy's object instead")
        primitive = standard_cell(self._symmetric(atoms), self.settings.symprec, primitive=True, turned=True)
        if len(primitive) > MOST_PRIMITIVE_ATOMS:
            raise StructureError(
                f"its primitive cell has {len(primitive):,} atoms, and the limit is {MOST_PRIMITIVE_ATOMS}"
            )
        return Starts(cell_start(oriented(primitive), self.settings), (primitive.numbers, masses))

    def branch(self, context: tuple[np.ndarray, np.ndarray], relaxed: Columns) -> Starts:
        from phonopy import Phonopy
        from phonopy.structure.atoms import PhonopyAtoms

        (numbers, masses), settings = context, self.settings
        crystal = relaxed_crystal(numbers, relaxed)
        unit = ordered(standard_cell(self._symmetric(crystal), settings.symprec, primitive=False, turned=False))
        # Rounding gives equivalent axes the same number of repeats.
        repeats = np.ceil(settings.supercell_length / unit.cell.lengths().round(4))
        if (size := len(unit) * repeats.prod()) > MOST_SUPERCELL_ATOMS:
            raise StructureError(
                f"its supercell would have {size:,.0f} atoms, and the limit is {MOST_SUPERCELL_ATOMS:,}; "
                "lower --supercell-length"
            )
        cell = PhonopyAtoms(
            numbers=unit.numbers, masses=masses[unit.numbers], positions=unit.positions, cell=unit.cell.array
        )
        phonons = Phonopy(cell, np.diag(repeats.astype(int)), primitive_matrix=_primitive_matrix(cell))
        # Both signs are needed even where symmetry relates them, to cancel the forces that PET leaves at rest.
        phonons.generate_displacements(settings.displacement, is_plusminus=True)
        moves = np.array(phonons.displacements)
        starts = single_point_start(_as_atoms(phonons.supercell)).take(np.zeros(len(moves), dtype=int))
        starts["positions"][starts.starts + moves[:, 0].astype(int)] += moves[:, 1:]
        return Starts(starts, phonons)

    def finish(self, phonons: "Phonopy", results: Columns) -> "Phonopy":
        phonons.forces = results["forces"].reshape(len(results), -1, 3)
        phonons.produce_force_constants(calculate_full_force_constants=False)
        phonons.symmetrize_force_constants()
        return phonons

    def report(self, phonons: "Phonopy") -> Report:
        unit = _as_atoms(phonons.unitcell)
        bands, on_path = _bands(phonons)
        # For a centred lattice phonopy chooses a mesh that keeps the symmetry, and warns that it has done so.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            on_mesh = phonons.run_mesh(self.settings.mesh_length, is_gamma_center=True).frequencies
        dos = phonons.run_total_dos(sigma=_SMEARING * np.ptp(on_mesh), use_tetrahedron_method=False)
        files = {
            _BANDS: bands,
            _DOS: _table(("frequency_THz", "states_per_THz"), np.c_[dos.frequency_points, dos.dos]),
            _PHONOPY: str(phonons.to_phonopy_yaml()),
            _RELAXED: format_frame(Frame(unit, {}, {}, {})),
        }
        lowest, highest = min(on_path.min(), on_mesh.min()), max(on_path.max(), on_mesh.max())
        values = crystal_values(unit, space_group(unit, self.settings.symprec))
        values |= {"supercell": "x".join(map(str, phonons.supercell_matrix.diagonal()))}
        values |= {"imaginary": bool(lowest < IMAGINARY), "lowest_THz": float(lowest), "highest_THz": float(highest)}
        if not values["imaginary"]:
            chosen, *series = _thermal(phonons, [self.settings.temperature, *range(0, 1001, 10)]).tolist()
            values |= dict(zip(_THERMAL_COLUMNS, chosen, strict=True), zero_point_eV_per_atom=series[0][1])
            files[_THERMAL] = _table(_THERMAL_COLUMNS, np.array(series))
        return Report(values, files)

    @staticmethod
    def plot(bands_file: Path) -> "Figure":
        from matplotlib.figure import Figure

        rows = np.loadtxt(bands_file, dtype=str, delimiter=",", quotechar='"', skiprows=1)
        labels, distances, frequencies = rows[:, 0], rows[:, 1].astype(float), rows[:, 5:].astype(float)
        dos_file = bands_file.with_name(bands_file.name.removesuffix(_BANDS) + _DOS)
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        bands, states = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
        ticks: dict[float, str] = {}
        for label, distance in zip(labels[labels != ""], distances[labels != ""], strict=True):
            label = label.replace("G", "Γ")
            ticks[distance] = f"{ticks[distance]}|{label}" if distance in ticks else label
        for piece in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(distances) == 0) + 1):
            bands.plot(distances[piece], frequencies[piece], color="C0", linewidth=1)
        bands.axhline(0, color="grey", linewidth=0.5)
        bands.set(xticks=list(ticks), xticklabels=list(ticks.values()), xlim=(0, distances[-1]))
        bands.set_ylabel("frequency (THz)")
        bands.grid(axis="x")
        states.plot(*np.loadtxt(dos_file, delimiter=",", skiprows=1).T[::-1], linewidth=1)
        states.set(xlabel="states per THz", xlim=(0, None))
        return figure

    def _symmetric(self, atoms: Atoms) -> Atoms:
        exact = CrystalSymmetry(atoms, self.settings.symprec).under(np.zeros((3, 3)))
        return Atoms(atoms.numbers, exact.positions, cell=exact.cell, pbc=True)


def _primitive_matrix(cell: Any) -> np.ndarray:
    """phonopy would find the same by itself, but warns when it does."""
    from phonopy.structure.cells import guess_primitive_matrix

    return guess_primitive_matrix(cell)


def _as_atoms(cell: Any) -> Atoms:
    return Atoms(cell.numbers, cell.positions, cell=cell.cell, pbc=True)


def _bands(phonons: "Phonopy") -> tuple[str, np.ndarray]:
    """The table and the frequencies, along ASE's standard path. At a break in the path, a distance comes twice."""
    cell = Cell(phonons.primitive.cell)
    path, reciprocal = cell.bandpath(npoints=0), cell.reciprocal().array
    pieces = parse_path_string(path.path)
    corners = [np.array([path.special_points[label] for label in piece]) for piece in pieces]
    lengths = [np.linalg.norm(np.diff(points, axis=0) @ reciprocal, axis=1) for points in corners]
    spacing, labels, rows, reached = sum(map(np.sum, lengths)) / _BAND_POINTS, list[str](), [], 0.0
    for piece, points, legs in zip(pieces, corners, lengths, strict=True):
        points = np.c_[reached + np.append(0, legs.cumsum()), points]
        for label, start, end, count in zip(piece, points, points[1:], np.ceil(legs / spacing), strict=False):
            rows += list(np.linspace(start, end, max(int(count), 1), endpoint=False))
            labels += [label, *[""] * (len(rows) - len(labels) - 1)]
        rows.append(points[-1])
        labels.append(piece[-1])
        reached = points[-1, 0]
    frequencies = phonons.run_qpoints(np.array(rows)[:, 1:]).frequencies
    names = ("label", "distance_per_A", "q1", "q2", "q3", *(f"band_{n + 1}_THz" for n in range(frequencies.shape[1])))
    numbers = np.c_[rows, frequencies].round(6).tolist()
    return as_csv([names, *([label, *row] for label, row in zip(labels, numbers, strict=True))]), frequencies


def _thermal(phonons: "Phonopy", temperatures: list[float]) -> np.ndarray:
    """Rows of `_THERMAL_COLUMNS`. phonopy's own units are kJ and J/K, for a mole of primitive cells."""
    found: Any = phonons.run_thermal_properties(temperatures=temperatures, exclude_gamma_acoustic=True)
    joule = units.J / units.mol / len(phonons.primitive)
    per_kelvin = np.c_[found.entropy, found.heat_capacity] * joule / units.kB
    return np.c_[temperatures, found.free_energy * 1e3 * joule, per_kelvin]


def _table(names: tuple[str, ...], rows: np.ndarray) -> str:
    return as_csv([names, *rows.round(7).tolist()])
