"""The time that upet, with ASE or phonopy, would take for a job of `elastic`, `phonons` or `neb`.

A whole crystal or band would take it too long. So a sample gives its time for a force call, with the optimiser's step,
and that is multiplied by the calls that tripet needed after its first relaxations. Those relaxations are left out.
"""

from functools import partial
from typing import Any

from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.mep import NEB
from ase.optimize import FIRE2, LBFGS

from tripet.bench.timing import seconds
from tripet.engine.potential import Potential
from tripet.motion.columns import Columns
from tripet.properties.neb import Neb
from tripet.properties.phonons import Phonons
from tripet.properties.protocol import Property

_SAMPLE, _STEPS, _NEVER = 7, 6, 1e-12


def peer_seconds(job: Property, structures: list[Atoms], calls: int, potential: Potential, calculator: Any) -> float:
    """`structures` are the job's inputs, and `calls` counts the force calls of its second phase."""
    sample = [atoms.copy() for atoms in structures[:_SAMPLE]]
    for atoms in sample:
        atoms.rattle(0.01)
        calculator.get_forces(atoms)  # TorchScript optimises during its first calls.
        atoms.calc = calculator
    if isinstance(job, Phonons):
        host, call = map(
            sum, zip(*(_phonons(job, a, potential, calculator) for a in structures[:_SAMPLE]), strict=True)
        )
        return (host * len(structures) + call * calls) / len(sample)
    if isinstance(job, Neb):
        return calls * _band_call(job, structures[0], structures[len(structures) // 2], calculator)
    optimizers = [LBFGS(atoms, logfile=None) for atoms in sample]
    total = sum(seconds(partial(optimizer.run, _NEVER, _STEPS)) for optimizer in optimizers)
    return calls * total / (len(sample) * (_STEPS + 1))


def _phonons(job: Phonons, atoms: Atoms, potential: Potential, calculator: Any) -> tuple[float, float]:
    """phonopy's seconds for one crystal, taken as relaxed, and upet's for one of its supercells."""
    start, context = job.begin([atoms])
    relaxed, branches = Columns({"accepted_positions": start["positions"]}, {"accepted_cells": start["cells"]}), []
    host = seconds(lambda: branches.append(job.branch(context, relaxed)))
    ((displaced, phonons),) = branches
    cells = [Atoms(one["numbers"], one["positions"], cell=one["cells"][0], pbc=True) for one in displaced.split()]
    results = Columns.join(Columns.of_one(len(r.forces), {"forces": r.forces}, {}) for r in potential.evaluate(cells))
    host += seconds(lambda: job.report(job.finish(phonons, results)))
    calculator.get_forces(cells[0])
    return host, seconds(partial(calculator.get_forces, cells[1]))


def _band_call(job: Neb, initial: Atoms, final: Atoms, calculator: Any) -> float:
    """The seconds for a force call on all the moving images."""
    images = [*(initial.copy() for _ in range(job.settings.images - 1)), final.copy()]
    band = NEB(images, climb=True, method="improvedtangent")
    band.interpolate()
    for image in images:
        image.calc = _Own(calculator)
        image.get_forces()
        image.calc.calls = 0
    total = seconds(partial(FIRE2(band, logfile=None).run, _NEVER, _STEPS))
    return total / images[1].calc.calls


class _Own(Calculator):
    """It keeps one image's results, so that the images can share a model."""

    implemented_properties = ("energy", "forces")

    def __init__(self, shared: Any) -> None:
        super().__init__()
        self._shared, self.calls = shared, 0

    def calculate(self, atoms: Atoms, *_: Any) -> None:
        super().calculate(atoms)
        self.calls += 1
        self.results = {"forces": self._shared.get_forces(atoms), "energy": self._shared.get_potential_energy(atoms)}
