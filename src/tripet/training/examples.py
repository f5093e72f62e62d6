"""Labelled structures, from files or from `Atoms`, and their split into training and validation."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ase import Atoms
from ase.calculators.calculator import compare_atoms

from tripet.errors import InputError
from tripet.files.labels.rule import LabelKeys, Labels, labels_of
from tripet.files.reading.inputs import Inputs
from tripet.files.reading.requirements import Requirement
from tripet.files.reading.structures import Source, parse_frame
from tripet.structures.packing import Batch, Structure, charge_and_spin
from tripet.training.dataset import Dataset

Data: TypeAlias = Source | Atoms | Iterable[Source | Atoms]

_MOST_NOTES = 20


class Example(NamedTuple):
    atoms: Atoms
    """A copy that holds only what a result depends on."""
    file: str
    frame: int
    labels: Labels = Labels(None, None, None, {}, [], [])

    @property
    def name(self) -> str:
        return f"{self.file}, structure {self.frame}"


class Sources:
    """Files, folders and `Atoms`, in any mixture. `role` stands for a file's name in messages about the `Atoms`."""

    def __init__(self, data: Data, role: str) -> None:
        self._role = role
        self._items = list(data) if isinstance(data, Iterable) and not isinstance(data, str | Atoms) else [data]
        if wrong := [item for item in self._items if not isinstance(item, str | os.PathLike | Atoms)]:
            raise InputError(f"{role} must be Atoms or paths, not {type(wrong[0]).__name__}")
        self.inputs = Inputs([os.fspath(item) for item in self._items if not isinstance(item, Atoms)])

    def unlabelled(self, required: Requirement) -> list[Example]:
        return [Example(_bare(atoms), file, frame) for atoms, file, frame in self._structures(required)]

    def labelled(self, required: Requirement, keys: LabelKeys, warn: Callable[[str], None]) -> list[Example]:
        """Those that have any label. One whose label cannot be trusted is refused, since a model would learn it."""
        examples, notes = [], dict[str, list[str]]()
        for atoms, file, frame in self._structures(required):
            example = Example(_bare(atoms), file, frame, labels := labels_of(atoms, keys))
            if labels.problems:
                raise InputError(f"{example.name}: {labels.problems[0]}")
            if _has_results_of_another(atoms, labels):
                raise InputError(
                    f"{example.name}: its calculator's results are for other positions; give each structure a "
                    "SinglePointCalculator of its own"
                )
            for note in labels.notes + ["a structure without labels is left out"] * (not labels.fields):
                notes.setdefault(note, []).append(example.name)
            examples += [example] * bool(labels.fields)
        for note, names in list(notes.items())[:_MOST_NOTES]:
            warn(f"{note} ({names[0]}{f' and {len(names) - 1:,} more' * (len(names) > 1)})")
        if not examples:
            raise InputError(
                f"there is no energy, force or stress label in {self._role}; if they have unusual names, give "
                "--energy-key, --forces-key or --stress-key"
            )
        return examples

    def _structures(self, required: Requirement) -> Iterator[tuple[Atoms, str, int]]:
        for (file, frame), entry in self.inputs:
            if len(atoms := parse_frame(file, frame, entry, required)):
                yield atoms, file, frame
        for index, item in enumerate(self._items):
            if isinstance(item, Atoms) and len(item):
                yield item, self._role, index


def _bare(atoms: Atoms) -> Atoms:
    info = dict(zip(("charge", "spin_multiplicity"), charge_and_spin(atoms), strict=True))
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc, info=info)


def _has_results_of_another(atoms: Atoms, labels: Labels) -> bool:
    """As when a script has used one calculator for all its structures, which then holds the last one's results."""
    if getattr(atoms.calc, "atoms", None) is None or atoms.calc.results.keys().isdisjoint(labels.fields.values()):
        return False
    return bool(compare_atoms(atoms.calc.atoms, atoms, 1e-8, ("pbc", "initial_charges", "initial_magmoms")))


def split(examples: list[Example], fraction: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Into training and validation, at random. Training keeps some structure of every element."""
    elements = [set(example.atoms.numbers.tolist()) for example in examples]
    left, held = Counter(number for own in elements for number in own), set[int]()
    wanted = max(round(fraction * len(examples)), fraction > 0)
    for index in np.random.default_rng(seed).permutation(len(examples)).tolist():
        if len(held) < wanted and all(left[number] > 1 for number in elements[index]):
            held.add(index)
            left.subtract(elements[index])
    if wanted and not held:
        raise InputError("there are too few structures to hold any out; give --validation a file, or 0")
    return [example for i, example in enumerate(examples) if i not in held], [examples[i] for i in sorted(held)]


def elements_of(examples: Iterable[Example]) -> set[int]:
    return {number for example in examples for number in example.atoms.numbers.tolist()}


def quantities_of(examples: Iterable[Example]) -> set[str]:
    return {quantity for example in examples for quantity in example.labels.fields}


def dataset_of(examples: Sequence[Example]) -> Dataset:
    def column(quantity: str, shape: Callable[[Atoms], Any]) -> list[Any]:
        pairs = ((getattr(example.labels, quantity), example.atoms) for example in examples)
        return [np.full(shape(atoms), np.nan) if label is None else label for label, atoms in pairs]

    return Dataset(
        Batch.of([Structure.of(example.atoms) for example in examples]),
        np.array(column("energy", lambda _: ()), np.float64),
        np.concatenate(column("forces", lambda atoms: (len(atoms), 3)), dtype=np.float64),
        np.array(column("stress", lambda _: 6), np.float64),
    )
