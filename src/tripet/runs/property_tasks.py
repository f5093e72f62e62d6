"""The host's work on a property before, between and after its phases. Workers run it, so it must not import torch."""

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from tripet.atomic import replacing, write_atomically
from tripet.errors import StructureError
from tripet.files.reading.requirements import Requirement
from tripet.files.reading.structures import Entry, parse
from tripet.motion.columns import Columns
from tripet.properties.protocol import Phase, Property, Starts
from tripet.runs.tasks import noting_problem

PLOT_SUFFIX = ".plot.png"
_STRIDE = 2**20
"""An item's structures are numbered on the device from its index times this."""


class Item(tuple[Entry, ...]):
    """One structure, or a band's two ends."""

    def __len__(self) -> int:
        """The number of atoms, by which `in_chunks` measures an entry."""
        return sum(1 if isinstance(entry, Exception) else len(entry) for entry in self)


class Result(NamedTuple):
    """What became of an item: a value, or a problem."""

    value: Any
    problem: str
    is_unconverged: bool
    description: dict[str, Any]
    """The table's columns that hold even if there is a problem."""


class Work(NamedTuple):
    """A chunk of items on its way through a phase."""

    starts: Columns
    items: bytes
    """Their `_Progress` stays pickled, so that the main process spends no time on it."""


class Computed(NamedTuple):
    items: bytes
    results: list[Columns]
    problems: dict[int, str]


class _Progress(NamedTuple):
    contexts: dict[int, Any]
    conditions: dict[int, dict[str, float]]
    """The charge and the spin as the pool's columns, if the model takes them."""
    descriptions: dict[int, dict[str, Any]]
    problems: dict[int, str]
    unconverged: set[int]


def begin(job: Property, required: Requirement, items: dict[int, Item]) -> Work:
    progress, starts = _Progress({}, {}, {}, {}, set()), {}
    for index, item in items.items():
        progress.descriptions[index] = {}
        with noting_problem(progress.problems, index):
            structures = [parse(entry, required | job.required) for entry in item]
            first = structures[0]
            progress.descriptions[index] = {"formula": first.get_chemical_formula(), "atoms": len(first)}
            progress.conditions[index] = _conditions(job, structures) if Requirement.CHARGE_AND_SPIN in required else {}
            starts[index] = job.begin(structures)
    return _work(progress, starts)


def branch(job: Property, computed: Computed) -> Work:
    progress = pickle.loads(computed.items)
    return _work(progress, _advanced(progress, computed, job.phases[0], job.branch))


def finish(job: Property, publish: Callable[[int, Any], Any], computed: Computed) -> dict[int, Result]:
    """`publish` takes an item's index and its result, and gives what the main process needs of it."""
    progress, values = pickle.loads(computed.items), {}
    for index, result in _advanced(progress, computed, job.phases[1], job.finish).items():
        with noting_problem(progress.problems, index, OSError):
            values[index] = publish(index, result)
    return {
        index: Result(values.get(index), progress.problems.get(index, ""), index in progress.unconverged, description)
        for index, description in progress.descriptions.items()
    }


def as_it_is(_: int, result: Any) -> Any:
    return result


def write_files(job: Property, stems: dict[int, Path], index: int, result: Any) -> dict[str, Any]:
    """Write an item's files, and give its values for the table."""
    values, files = job.report(result)
    for suffix, text in files.items():
        write_atomically(Path(f"{stems[index]}{suffix}"), text)
    return values


def draw(job: Property, source: Path) -> str:
    """Plot one item from its files. It returns why that failed, if it did."""
    assert job.plot
    problems: dict[int, str] = {}
    with noting_problem(problems, 0), replacing(plot_path(job, source)) as draft:
        job.plot(source).savefig(draft, dpi=120)
    return f"{source} could not be plotted: {problems[0]}" if problems else ""


def plot_path(job: Property, source: Path) -> Path:
    return source.with_name(source.name.removesuffix(job.suffixes[0]) + PLOT_SUFFIX)


def _conditions(job: Property, structures: list[Atoms]) -> dict[str, float]:
    infos = [atoms.info for atoms in structures]
    (charge, spin), *others = {(i.get("charge", 0), i.get("spin_multiplicity", i.get("spin", 1))) for i in infos}
    if others:
        raise StructureError("its ends have different charges or spins")
    if (charge, spin) != (0, 1) and not job.keeps_atoms:
        raise StructureError("it has a charge or a spin, which a supercell would not share in proportion")
    return {"charges": float(charge), "spins": float(spin)}


def _work(progress: _Progress, starts: dict[int, Starts]) -> Work:
    progress.contexts.clear()
    for index, (columns, progress.contexts[index]) in starts.items():
        columns.per_structure["index"] = index * _STRIDE + np.arange(len(columns))
        columns.per_structure |= {name: np.full(len(columns), v) for name, v in progress.conditions[index].items()}
    return Work(Columns.join(start.columns for start in starts.values()), pickle.dumps(progress, 5))


def _advanced(progress: _Progress, computed: Computed, phase: Phase, step: Callable) -> dict[int, Any]:
    """Take `step` for each item whose structures have all been computed, and have all converged."""
    for number, problem in sorted(computed.problems.items()):
        progress.problems.setdefault(number // _STRIDE, f"{phase.subject} failed: {problem}")
    advanced = {}
    for index, results in _by_item(Columns.join(computed.results)):
        if index in progress.problems:
            continue
        if phase.settings and not results["converged"].all():
            worst = np.where(results["converged"], -1, results["fmax"]).argmax()
            progress.unconverged.add(index)
            progress.problems[index] = (
                f"{phase.subject} has not converged: fmax {results['fmax'][worst]:.3g} eV/Å at step "
                f"{results['relax_steps'][worst]}"
            )
            continue
        with noting_problem(progress.problems, index):
            advanced[index] = step(progress.contexts[index], results)
    return advanced


def _by_item(results: Columns) -> Iterator[tuple[int, Columns]]:
    order = results["index"].argsort()
    indices = results["index"][order] // _STRIDE
    for index in np.unique(indices).tolist():
        yield index, results.take(order[indices == index])
