"""What the base model says of the data: whether the labels are in its units, and the atomic energies that fit them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.potential import Potential
from tripet.engine.results import Result
from tripet.errors import InputError, StructureError
from tripet.files.labels.rule import Labels
from tripet.training.examples import Example

_UNITS = {"energy": "energy_unit=hartree", "forces": "force_unit=hartree/bohr", "stress": "stress_unit=GPa"}
_LEAST_IN_FILE = 10
"""A file of fewer structures is judged only with the rest."""
_LEAST_VALUES, _LEAST_CORRELATION, _SIGNIFICANCE = 30, 0.4, 4
"""A correlation counts from so many values, from this size, and from this many times what chance would give."""
_OPPOSITE = -0.7
_MOST_RATIO = 6
"""The usual energy unit that is nearest to the eV, the rydberg, is 13.6 times as large."""


def results_of(potential: Potential, examples: Sequence[Example]) -> list[Result]:
    try:
        return potential.evaluate(example.atoms for example in examples)
    except StructureError as error:
        raise StructureError(f"{examples[error.index or 0].name}: {error.reason}") from None


def check_units(examples: Sequence[Example], results: Sequence[Result]) -> None:
    """Refuse labels that rise and fall with the model's answers, but on another scale or with the other sign."""
    pairs, files = list(zip(examples, results, strict=True)), defaultdict(list)
    for example, result in pairs:
        files[example.file].append((example, result))
    groups = {file: own for file, own in files.items() if len(own) >= _LEAST_IN_FILE or len(files) == 1}
    for subject, group in (groups if len(files) == 1 else groups | {"the data": pairs}).items():
        for quantity in reversed(_UNITS):
            own = [(example, result) for example, result in group if quantity in example.labels.fields]
            if own and (ratio := _wrong_ratio(*_values(quantity, own))):
                raise InputError(
                    f"the {quantity} labels of {subject} are about {ratio:.3g} times the base model's answers, so "
                    f"they seem to have {'another unit' if ratio > 0 else 'the opposite sign'}; convert them, or "
                    f"state their unit in each structure, as in {_UNITS[quantity]}; if they are right, pass "
                    "--trust-units"
                )


def _values(quantity: str, pairs: list[tuple[Example, Result]]) -> np.ndarray:
    """A row of labels and a row of answers. Energies lose the part that the composition explains."""
    values = np.hstack([np.reshape([getattr(e.labels, quantity), getattr(r, quantity)], (2, -1)) for e, r in pairs])
    if quantity == "stress":
        # Shear stresses are mostly small, and would hide the others' correlation.
        return values.reshape(2, -1, 6)[:, :, :3].reshape(2, -1)
    if quantity == "forces":
        return values
    _, fractions = _fractions([example for example, _ in pairs])
    values = values.T / [[len(example.atoms)] for example, _ in pairs]
    fitted, _, rank, _ = np.linalg.lstsq(fractions, values, rcond=1e-9)
    return (values - fractions @ fitted).T[:, rank:]


def _wrong_ratio(labels: np.ndarray, answers: np.ndarray) -> float | None:
    """Of their spreads, if no error of the model's explains it. Ranks and quantiles ignore a few wild values."""
    if len(labels) < _LEAST_VALUES:
        return None
    spreads = [np.quantile(values, 0.9) - np.quantile(values, 0.1) for values in (labels, answers)]
    if min(spreads) < 1e-6:
        return None
    ranks = [np.searchsorted(np.sort(values), values) for values in (labels, answers)]
    correlation, ratio = np.asarray(np.corrcoef(ranks))[0, 1], float(spreads[0] / spreads[1])
    if abs(correlation) < max(_LEAST_CORRELATION, _SIGNIFICANCE / len(labels) ** 0.5):
        return None
    # Noise in either one widens its spread by at most as much as it lowers the correlation.
    is_wrong = correlation < _OPPOSITE or abs(correlation) * max(ratio, 1 / ratio) > _MOST_RATIO
    return ratio * np.sign(correlation) if is_wrong else None


def fractions_of(numbers: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For structures laid end to end: the elements that occur, and each structure's share of each."""
    elements, columns = np.unique(numbers, return_inverse=True)
    places = np.arange(len(sizes)).repeat(sizes) * len(elements) + columns
    return elements, np.bincount(places, minlength=len(sizes) * len(elements)).reshape(len(sizes), -1) / sizes[:, None]


def _fractions(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    numbers = [example.atoms.numbers for example in examples]
    return fractions_of(np.concatenate(numbers), np.array([*map(len, numbers)]))


def energy_shifts(examples: Sequence[Example], results: Sequence[Result], last_element: int) -> np.ndarray:
    """By atomic number, the smallest change of atomic energies that best fits the labels, per atom."""
    shifts = np.zeros(last_element + 1)
    if own := [(e, r) for e, r in zip(examples, results, strict=True) if e.labels.energy is not None]:
        elements, fractions = _fractions([example for example, _ in own])
        residuals = [(np.float64(e.labels.energy) - r.energy) / len(e.atoms) for e, r in own]
        shifts[elements] = np.linalg.lstsq(fractions, np.array(residuals), rcond=1e-9)[0]
    return shifts


def shifted(checkpoint: Checkpoint, target: str, shifts: np.ndarray) -> Checkpoint:
    head = checkpoint.targets[target]
    assert head.composition is not None
    composition = head.composition + head.composition.new_tensor(shifts[list(checkpoint.elements)])
    return replace(checkpoint, targets=checkpoint.targets | {target: replace(head, composition=composition)})


def answered(example: Example, result: Result, shifts: np.ndarray | None = None) -> Example:
    """With a model's answers as its labels, after these shifts of its atomic energies."""
    energy = result.energy + (0 if shifts is None else shifts[example.atoms.numbers].sum())
    return example._replace(labels=Labels(energy, result.forces, result.stress, {}, [], []))
