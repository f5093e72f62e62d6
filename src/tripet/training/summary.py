"""What a fine-tuning gained on its data, and what it changed elsewhere."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.results import Result
from tripet.engine.samples import sample_structure
from tripet.files.labels.parity import Parity, compare
from tripet.training.examples import Example
from tripet.training.settings import QUANTITIES

_UNITS = dict(zip(QUANTITIES, ("eV/atom", "eV/Å", "GPa"), strict=True))
_SAMPLES = 8


def other_samples(checkpoint: Checkpoint, tuned: Collection[int]) -> list[Example]:
    """Made-up crystals of elements that the data lack."""
    others = tuple(number for number in checkpoint.elements if number not in tuned)
    groups = [others[first::_SAMPLES] for first in range(min(_SAMPLES, len(others)))]
    samples = (sample_structure(replace(checkpoint, elements=group)) for group in groups)
    return [Example(atoms, "the samples of other elements", index) for index, atoms in enumerate(samples)]


def relative_change(before: Sequence[Result], after: Sequence[Result]) -> float | None:
    """The RMS change of the forces, over the RMS force before."""
    if not before:
        return None
    old, new = (np.concatenate([result.forces for result in results]) for results in (before, after))
    return float(np.linalg.norm(new - old)) / max(float(np.linalg.norm(old)), 1e-12)


def error_table(subject: str, before: dict[str, float], after: dict[str, float]) -> list[str]:
    rows = [f"{name:18} {before[name]:10.4g} {after[name]:10.4g}  {_UNITS[name]}" for name in before]
    return [f"{f'{subject} MAE':18} {'before':>10} {'after':>10}", *rows]


def parity_of(examples: Sequence[Example], results: Sequence[Result]) -> Parity:
    parity, comparisons = Parity(plots=True), []
    for example, result in zip(examples, results, strict=True):
        atoms = example.atoms.copy()
        atoms.calc = SinglePointCalculator(atoms, **{name: getattr(result, name) for name in QUANTITIES})
        comparisons.append(compare(atoms, example.labels))
    parity.add(comparisons)
    return parity
