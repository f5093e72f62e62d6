"""`tripet.elastic`, `tripet.phonons` and `tripet.neb`: the commands' work, from `Atoms`."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from ase import Atoms

from tripet.engine.potential import Potential
from tripet.errors import InputError, StructureError
from tripet.motion.settings import ElasticSettings, NebSettings, PhononSettings
from tripet.properties.arguments import require_potential
from tripet.properties.elastic import Elastic
from tripet.properties.neb import Neb
from tripet.properties.phonons import Phonons
from tripet.properties.protocol import Property
from tripet.runs.api import copies_of, in_python, settings_from
from tripet.runs.phases import Phases
from tripet.runs.property_tasks import Item, Result, as_it_is
from tripet.runs.workers import Workers, worker_count
from tripet.structures.packing import charge_and_spin

Structures: TypeAlias = Atoms | Iterable[Atoms]


def elastic(structures: Structures, potential: Potential, **options: Any) -> Any:
    """A crystal's `ElasticResult`, whose `tensor` is in GPa. The options are those of `tripet elastic`.

    A list gives a list, in which a structure that fails or does not converge is None, with a warning. Alone, it raises.
    """
    return _results(Elastic(settings_from(ElasticSettings, options)), potential, [structures], seconds_each=0.01)


def phonons(structures: Structures, potential: Potential, **options: Any) -> Any:
    """phonopy's object for the relaxed crystal, with its force constants. Lists and failures are as in `elastic`."""
    if unused := options.keys() & {"mesh_length", "temperature"}:
        raise InputError(f"{min(unused)} is the command's option; here, pass it to the methods of phonopy's object")
    return _results(Phonons(settings_from(PhononSettings, options)), potential, [structures], seconds_each=0.1)


def neb(initial: Structures, final: Structures, potential: Potential, **options: Any) -> Any:
    """The `NebResult` of the band between two structures. Two lists are paired in order, and are as in `elastic`."""
    return _results(Neb(settings_from(NebSettings, options)), potential, [initial, final], seconds_each=0.01)


def _results(job: Property, potential: Potential, sources: list[Structures], seconds_each: float) -> Any:
    """`seconds_each` is about the host's time for one item."""
    require_potential(potential)
    if potential.options.non_conservative:
        raise InputError("this needs forces that are the energy's gradient; load the model without non_conservative")
    lists = [[_bare(atoms) for atoms in copies_of(source)] for source in sources]
    if len(lists[0]) != len(lists[-1]):
        raise InputError(f"there are {len(lists[0])} initial and {len(lists[1])} final structures")
    # A worker could not load a constraint that the user's script defines.
    are_ases = all(type(c).__module__.startswith("ase.") for own in lists for atoms in own for c in atoms.constraints)
    results: dict[int, Result] = {}
    with Workers(worker_count(potential.device.type, seconds_each * len(lists[0]) * are_ases)) as workers:
        items = enumerate(map(Item, zip(*lists, strict=True)))
        for finished in Phases(job, potential, workers).results(items, lambda *_: as_it_is):
            results |= finished
    is_one = isinstance(sources[0], Atoms)
    for index, result in sorted(results.items()):
        if result.problem and is_one:
            raise StructureError(in_python(result.problem))
        if result.problem:
            warnings.warn(f"structure {index} has no result: {in_python(result.problem)}", stacklevel=3)
    return results[0].value if is_one else [results[index].value for index in range(len(results))]


def _bare(atoms: Atoms) -> Atoms:
    """Leave out the user's own fields, which another process may be unable to load."""
    charge, spin = charge_and_spin(atoms)
    atoms.info = {} if (charge, spin) == (0, 1) else {"charge": charge, "spin_multiplicity": spin}
    atoms.arrays = {name: array for name, array in atoms.arrays.items() if array.dtype != object}
    return atoms
