"""`tripet.relax` and `tripet.md`: the commands' work, from and to `Atoms`."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar, overload

from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from tripet.engine.potential import Potential
from tripet.errors import InputError, StructureError
from tripet.files.writing.frames import Frame, without_labels
from tripet.motion.settings import COUNT, MDSettings, RelaxSettings, ramp_settings
from tripet.properties.arguments import require_potential
from tripet.runs.driver import Driver, Newcomers
from tripet.runs.dynamics import Simulation
from tripet.runs.tasks import CHUNK_ATOMS, finished_frame, in_chunks, relax_defaults, starts_of
from tripet.runs.trajectories import Snapshot, frames_of
from tripet.runs.workers import Workers, worker_count

T = TypeVar("T")

_ANALYSIS_SECONDS = 4e-5
"""The host's time to prepare one atom of a crystal, mostly in spglib."""


@overload
def relax(structures: Atoms, potential: Potential, **options: Any) -> Atoms: ...
@overload
def relax(structures: Iterable[Atoms], potential: Potential, **options: Any) -> list[Atoms]: ...  # type: ignore[overload-cannot-match]
def relax(structures: Atoms | Iterable[Atoms], potential: Potential, **options: Any) -> Atoms | list[Atoms]:
    """Relaxed copies, in order, with their results. The options are those of `tripet relax`.

    In a list, a bad structure gives a warning, and comes back unmoved with `info["error"]`. Alone, it raises.
    """
    require_potential(potential)
    options = relax_defaults(potential.options.non_conservative) | options
    settings, inputs = settings_from(RelaxSettings, options), copies_of(structures)
    relaxed, problems = dict[int, Atoms](), dict[int, str]()

    def newcomers(workers: Workers) -> Iterator[Newcomers]:
        # The copies leave out the user's own fields, which another process may be unable to load.
        bare = (Atoms(a.numbers, a.positions, cell=a.cell, pbc=a.pbc, constraint=a.constraints) for a in inputs)
        for starts, refused in workers.map(partial(starts_of, settings), in_chunks(enumerate(bare), CHUNK_ATOMS)):
            problems.update(refused)
            yield Newcomers(starts, {index: inputs[index] for index in starts.indices})

    with Workers(_worker_count(inputs, potential, settings)) as workers:
        for (report,), _ in Driver(potential, settings).rounds(newcomers(workers)):
            results, failed = report.finished
            problems |= failed
            for index, result in zip(results.indices, results.split(), strict=True):
                relaxed[index] = with_results(finished_frame(inputs[index], result))
    for index, reason in sorted(problems.items()):
        if isinstance(structures, Atoms):
            raise StructureError(in_python(reason))
        warnings.warn(f"structure {index} was not relaxed: {in_python(reason)}", stacklevel=2)
        relaxed[index] = inputs[index]
        relaxed[index].info |= {"source_index": index, "converged": False, "error": in_python(reason)}
    return relaxed[0] if isinstance(structures, Atoms) else [relaxed[index] for index in range(len(inputs))]


def md(
    structures: Atoms | Iterable[Atoms],
    potential: Potential,
    *,
    ensemble: str,
    steps: int,
    temperature: float | tuple[float, float] | None = None,
    **options: Any,
) -> Iterator[Atoms]:
    """Frames with their results, step by step and replica by replica. The options are those of `tripet md`.

    A replica that blows up ends with its last good frame. Once the others are done, a `StructureError` says so.
    """
    require_potential(potential)
    COUNT.check("steps", steps)
    settings = settings_from(MDSettings, {"ensemble": ensemble, **options, **ramp_settings(temperature, steps)})
    simulation = Simulation(potential, copies_of(structures), settings)
    _raise_first_failure(simulation)
    return _frames(simulation, settings.interval, steps)


def _frames(simulation: Simulation, interval: int, steps: int) -> Iterator[Atoms]:
    def labelled(snapshot: Snapshot) -> list[Atoms]:
        return [with_results(frame) for _, frame in frames_of(simulation, snapshot, "conserved_energy", "pressure")]

    if simulation.starts:
        yield from labelled(simulation.snapshot)
    for snapshot in simulation.run(steps, [interval]):
        if snapshot.step == steps or snapshot.is_frame_due(interval):
            yield from labelled(snapshot)
    _raise_first_failure(simulation)


def _raise_first_failure(simulation: Simulation) -> None:
    for index in sorted(simulation.failures):
        raise StructureError(in_python(str(simulation.failures[index])), index if len(simulation.starts) > 1 else None)


def settings_from(kind: Callable[..., T], options: dict[str, Any]) -> T:
    if unknown := options.keys() - {option.name for option in fields(kind)}:  # type: ignore[arg-type]
        raise InputError(f"unknown option {min(unknown)}")
    try:
        return kind(**options)
    except InputError as error:
        raise InputError(in_python(str(error))) from None


def in_python(message: str) -> str:
    """Respell the command line's options as keywords."""
    return re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), message)


def copies_of(structures: Atoms | Iterable[Atoms]) -> list[Atoms]:
    copies = []
    for atoms in [structures] if isinstance(structures, Atoms) else structures:
        if not isinstance(atoms, Atoms):
            raise InputError(f"structures must be Atoms, not {type(atoms).__name__}; ase.io.iread(path) reads a file")
        copies.append(without_labels(atoms))
    return copies


def _worker_count(structures: list[Atoms], potential: Potential, settings: RelaxSettings) -> int:
    """It is zero if the user's script defines a constraint, since a worker could not load that."""
    are_ases = all(type(c).__module__.startswith("ase.") for atoms in structures for c in atoms.constraints)
    atoms = sum(len(atoms) for atoms in structures if atoms.pbc.all()) * (len(structures) > 1)
    return worker_count(potential.device.type, atoms * _ANALYSIS_SECONDS * (settings.symmetry and are_ases))


def with_results(frame: Frame) -> Atoms:
    atoms = frame.atoms
    atoms.info |= frame.fields
    atoms.arrays |= frame.columns
    atoms.calc = SinglePointCalculator(atoms, free_energy=frame.results["energy"], **frame.results)
    return atoms
