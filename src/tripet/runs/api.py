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
from tripet.motion.pool import Pool
from tripet.motion.settings import COUNT, MDSettings, RelaxSettings, ramp_settings
from tripet.properties.arguments import require_potential
from tripet.runs.simulation import Moment, Simulation
from tripet.runs.tasks import PARCEL_ATOMS, finished_frame, in_parcels, relax_defaults, starts_of
from tripet.runs.workers import Workers, worker_count

T = TypeVar("T")

_ANALYSIS_SECONDS = 4e-5
"""For each atom, mostly in spglib."""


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
    settings, inputs = _settings(RelaxSettings, options), _copies(structures)
    pool, relaxed, problems = Pool(potential, settings), dict[int, Atoms](), dict[int, str]()
    with Workers(_analysts(inputs, potential, settings)) as workers:
        # Without the user's own fields, which another process may be unable to load.
        bare = (Atoms(a.numbers, a.positions, cell=a.cell, pbc=a.pbc, constraint=a.constraints) for a in inputs)
        parcels = workers.map(partial(starts_of, settings), in_parcels(enumerate(bare), PARCEL_ATOMS))
        while len(relaxed) + len(problems) < len(inputs):
            while pool.load < pool.appetite and (parcel := next(parcels, None)):
                starts, refused = parcel
                problems |= refused
                if starts.indices:
                    pool.add(starts, [inputs[index] for index in starts.indices])
            pool.wait()
            results, failed = pool.collect()
            pool.admit()
            pool.start()
            problems |= failed
            for index, result in zip(results.indices, results.split(), strict=True):
                relaxed[index] = _labelled(finished_frame(inputs[index], result))
    for index, reason in sorted(problems.items()):
        if isinstance(structures, Atoms):
            raise StructureError(_in_python(reason))
        warnings.warn(f"structure {index} was not relaxed: {_in_python(reason)}", stacklevel=2)
        relaxed[index] = inputs[index]
        relaxed[index].info |= {"source_index": index, "converged": False, "error": _in_python(reason)}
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
    settings = _settings(MDSettings, {"ensemble": ensemble, **options, **ramp_settings(temperature, steps)})
    simulation = Simulation(potential, _copies(structures), settings)
    _raise_first_failure(simulation)
    return _frames(simulation, settings.interval, steps)


def _frames(simulation: Simulation, interval: int, steps: int) -> Iterator[Atoms]:
    def labelled(moment: Moment) -> list[Atoms]:
        return [_labelled(frame) for _, frame in simulation.frames(moment, "conserved_energy", "pressure")]

    if simulation.starts:
        yield from labelled(Moment(0, simulation.replicas))
    for moment in simulation.moments(steps, [interval]):
        if moment.step == steps or moment.is_frame_due(interval):
            yield from labelled(moment)
    _raise_first_failure(simulation)


def _raise_first_failure(simulation: Simulation) -> None:
    for index in sorted(simulation.failures):
        raise StructureError(_in_python(simulation.complaint(index)), index if len(simulation.starts) > 1 else None)


def _settings(kind: Callable[..., T], options: dict[str, Any]) -> T:
    if unknown := options.keys() - {option.name for option in fields(kind)}:  # type: ignore[arg-type]
        raise InputError(f"unknown option {min(unknown)}")
    try:
        return kind(**options)
    except InputError as error:
        raise InputError(_in_python(str(error))) from None


def _in_python(message: str) -> str:
    """With the options spelled as keywords."""
    return re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), message)


def _copies(structures: Atoms | Iterable[Atoms]) -> list[Atoms]:
    copies = []
    for atoms in [structures] if isinstance(structures, Atoms) else structures:
        if not isinstance(atoms, Atoms):
            raise InputError(f"structures must be Atoms, not {type(atoms).__name__}; ase.io.iread(path) reads a file")
        copies.append(without_labels(atoms))
    return copies


def _analysts(structures: list[Atoms], potential: Potential, settings: RelaxSettings) -> int:
    """How many workers to start. They cannot load a constraint that the user's script defines."""
    are_ases = all(type(c).__module__.startswith("ase.") for atoms in structures for c in atoms.constraints)
    atoms = sum(len(atoms) for atoms in structures if atoms.pbc.all()) * (len(structures) > 1)
    return worker_count(potential.device.type, atoms * _ANALYSIS_SECONDS * (settings.symmetry and are_ases))


def _labelled(frame: Frame) -> Atoms:
    atoms = frame.atoms
    atoms.info |= frame.fields
    atoms.arrays |= frame.columns
    atoms.calc = SinglePointCalculator(atoms, free_energy=frame.results["energy"], **frame.results)
    return atoms
