"""Barriers by the nudged elastic band: check and relax two ends, and lay the images between them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.geometry import find_mic, get_distances
from scipy.optimize import linear_sum_assignment

from tripet.constraints.freedom import device_mask
from tripet.errors import StructureError
from tripet.files.reading.requirements import Requirement, required_by_motion
from tripet.files.reading.structures import parse, read_entries
from tripet.files.writing.frames import Frame, format_frame, without_labels
from tripet.motion.columns import Columns
from tripet.motion.settings import BandSettings, NebSettings, RelaxSettings
from tripet.motion.starts import relaxation_start
from tripet.properties.protocol import Phase, Report, Starts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAME = 1e-3
"""In Å: how far the ends' cell vectors, and their fixed atoms, may differ."""
_LEAST_PATH = 0.1
"""In Å. Ends in which no atom lies further apart are one minimum."""
_TRAVEL, _MOST_TRAVELLERS = 0.5, 100
"""Atoms that move further than this, in Å, are checked for their order and for collisions, up to so many."""
_COLLISION = 0.7
"""A straight path collides if it brings an atom this much nearer to another than it is to any at the ends."""


@dataclass(frozen=True)
class NebResult:
    images: list[Atoms]
    """From the relaxed initial end to the relaxed final one, with their energies and forces."""
    steps: int

    @property
    def energies(self) -> np.ndarray:
        return np.array([image.calc.results["energy"] for image in self.images])

    @property
    def barrier(self) -> float:
        return float(self.energies.max() - self.energies[0])

    @property
    def reverse_barrier(self) -> float:
        return float(self.energies.max() - self.energies[-1])

    @property
    def reaction_energy(self) -> float:
        return float(self.energies[-1] - self.energies[0])


class Neb:
    required = Requirement.GEOMETRY | required_by_motion(changes_cell=False)
    suffixes, chunk_atoms, keeps_atoms = (".images.xyz",), 512, True
    columns = ("barrier_eV", "reverse_barrier_eV", "reaction_energy_eV", "highest_image", "steps")

    def __init__(self, settings: NebSettings) -> None:
        fmax, steps, self.settings = settings.fmax, settings.steps, settings
        self._ends = RelaxSettings(fmax, steps, symmetry=False)
        # The nudged forces are no energy's gradient, which L-BFGS needs. The band itself removes each image's torque.
        band = BandSettings(
            fmax,
            steps,
            "fire2",
            symmetry=False,
            keep_torque=True,
            moving_images=settings.images - 2,
            spring=settings.spring,
        )
        self.phases = Phase("the relaxation of an end", self._ends), Phase("the band", band)

    def begin(self, structures: list[Atoms]) -> Starts:
        initial, final = map(without_labels, structures)
        _require_matching(initial, final)
        start, end = relaxation_start(initial, self._ends), initial.copy()
        moves = find_mic(final.positions - initial.positions, initial.cell, initial.pbc)[0]
        if (held := abs(moves * ~start["movable"]).max(axis=1)).max() > _SAME:
            raise StructureError(f"atom {held.argmax()} is fixed, but lies {held.max():.3g} Å apart in the two ends")
        end.positions += moves * start["movable"]
        if start["is_free_molecule"][0]:
            end.positions = _aligned(end.positions, initial.positions)
        if not self.settings.trust_order:
            _require_same_order(initial, end)
        return Starts(Columns.join([start, relaxation_start(end, self._ends)]), initial)

    def branch(self, atoms: Atoms, relaxed: Columns) -> Starts:
        ends = [_image(atoms, end["accepted_positions"], end["energy"][0], end["forces"]) for end in relaxed.split()]
        initial, final = (end.positions for end in ends)
        if np.linalg.norm(final - initial, axis=1).max() < _LEAST_PATH:
            raise StructureError("its two ends relax to the same structure")
        count = self.settings.images - 2
        images = relaxation_start(atoms, self._ends).take(np.zeros(count, dtype=int))
        per_atom = {"initial_positions": np.tile(initial, (count, 1)), "final_positions": np.tile(final, (count, 1))}
        per_atom["positions"] = _first_path(ends[0], ends[1], self.settings.images)[1:-1].reshape(-1, 3)
        own = {name: column[0] for name, column in images.per_structure.items() if name != "sizes"}
        band = Columns.of_one(images.atom_count, images.per_atom | per_atom, own | {"end_energies": relaxed["energy"]})
        return Starts(band, ends)

    def finish(self, ends: list[Atoms], band: Columns) -> NebResult:
        positions, forces = (band[name].reshape(-1, len(ends[0]), 3) for name in ("accepted_positions", "image_forces"))
        moving = [_image(ends[0], *own) for own in zip(positions, band["image_energies"][0], forces, strict=True)]
        return NebResult([ends[0], *moving, ends[1]], int(band["relax_steps"][0]))

    def report(self, result: NebResult) -> Report:
        row = (
            result.barrier,
            result.reverse_barrier,
            result.reaction_energy,
            int(result.energies.argmax()),
            result.steps,
        )
        frames = (Frame(image.copy(), image.calc.results, {"image": n}, {}) for n, image in enumerate(result.images))
        return Report(dict(zip(self.columns, row, strict=True)), {self.suffixes[0]: "".join(map(format_frame, frames))})

    @staticmethod
    def plot(images_file: Path) -> "Figure":
        from ase.utils.forcecurve import fit_images
        from matplotlib.figure import Figure

        fit, figure = fit_images([*map(parse, read_entries(images_file))]), Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(fit.fit_path, fit.fit_energies, "C0-", fit.path, fit.energies, "C0o")
        axes.set(xlabel="distance along the path (Å)", ylabel="energy (eV)")
        return figure


def _require_matching(initial: Atoms, final: Atoms) -> None:
    formulas = initial.get_chemical_formula(), final.get_chemical_formula()
    if not len(initial) or not np.isfinite([*initial.positions.flat, *final.positions.flat, *initial.cell.flat]).all():
        raise StructureError("its ends have no atoms, or coordinates that are not finite")
    if formulas[0] != formulas[1]:
        raise StructureError(f"its ends have different atoms: {' and '.join(formulas)}")
    if (differs := initial.numbers != final.numbers).any():
        atom = differs.argmax()
        raise StructureError(
            f"its ends list their atoms in different orders: atom {atom} is {initial.symbols[atom]} in one and "
            f"{final.symbols[atom]} in the other"
        )
    if (initial.pbc != final.pbc).any() or not abs(initial.cell.array - final.cell.array)[initial.pbc].max(
        initial=0
    ) <= _SAME:
        raise StructureError("its ends have different cells or periodic axes, and a band keeps one cell")
    masks = device_mask(initial), device_mask(final)
    if masks[0] is None or masks[1] is None:
        raise StructureError("a band can hold fixed atoms and fixed Cartesian components, and no other constraint")
    if (masks[0] != masks[1]).any():
        raise StructureError("its ends fix different atoms; give both the same constraints")


def _travellers(initial: Atoms, final: Atoms) -> np.ndarray:
    return np.flatnonzero(np.linalg.norm(final.positions - initial.positions, axis=1) > _TRAVEL)[:_MOST_TRAVELLERS]


def _require_same_order(initial: Atoms, final: Atoms) -> None:
    """Like atoms in another order give a band that converges, to the barrier of an exchange that nobody meant."""
    if len(moved := _travellers(initial, final)) < 2:
        return
    distances = get_distances(initial.positions[moved], final.positions[moved], initial.cell, initial.pbc)[1]
    costs = np.where(initial.numbers[moved, None] == initial.numbers[moved], distances**2, np.inf)
    atoms, partners = linear_sum_assignment(costs)
    if costs[atoms, partners].sum() < 0.9 * costs.trace():
        first = (atoms != partners).argmax()
        raise StructureError(
            f"its ends seem to list their atoms in different orders: the path is shorter if atom {moved[first]} ends "
            f"as atom {moved[partners[first]]}; reorder them or, if the exchange is meant, pass --trust-order"
        )


def _aligned(positions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Move and turn a molecule to lie nearest to the target."""
    from ase.build.rotate import rotation_matrix_from_points

    arms, centre = positions - positions.mean(axis=0), target.mean(axis=0)
    return centre + arms @ rotation_matrix_from_points(arms.T, (target - centre).T).T


def _first_path(initial: Atoms, final: Atoms, count: int) -> np.ndarray:
    """The images' positions along a straight line or, if atoms would collide on it, from ASE's IDPP."""
    path, moved = np.linspace(initial.positions, final.positions, count), _travellers(initial, final)
    if not len(moved) or len(initial) < 2:
        return path
    # The probes do not depend on the images, between which a collision could hide.
    probes = np.linspace(initial.positions, final.positions, 9)
    distances = find_mic((probes[:, moved, None] - probes[:, None]).reshape(-1, 3), initial.cell, initial.pbc)[1]
    nearest = np.partition(distances.reshape(len(probes), len(moved), -1), 1, axis=2)[:, :, 1]
    if (nearest > _COLLISION * nearest[[0, -1]].min(axis=0)).all():
        return path
    from ase.mep import NEB, idpp_interpolate

    # A small sideways push lets atoms pass that would meet head on.
    path[1:-1] += np.random.default_rng(0).normal(0, 0.02, path[1:-1].shape) * np.asarray(device_mask(initial))
    images = [initial.copy() for _ in path]
    for image, positions in zip(images, path, strict=True):
        image.positions = positions
    idpp_interpolate(NEB(images, method="improvedtangent"), traj=None, log=None, mic=initial.pbc.any())
    return np.array([image.positions for image in images])


def _image(atoms: Atoms, positions: np.ndarray, energy: float, forces: np.ndarray) -> Atoms:
    image = atoms.copy()
    image.positions = positions
    image.calc = SinglePointCalculator(image, energy=float(energy), forces=forces)
    return image
