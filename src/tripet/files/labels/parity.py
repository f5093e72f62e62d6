"""How far results are from their labels: a table of errors, and parity plots."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.units import GPa
from scipy import sparse

from tripet.atomic import replacing
from tripet.files.labels.rule import Labels

_ENERGY, _FITTED = "energy", "energy, offsets fitted"
_UNITS = {_ENERGY: "eV/atom", _FITTED: "eV/atom", "forces": "eV/Å", "stress": "GPa"}


class Comparison(NamedTuple):
    """One structure's labels, beside the model's results."""

    pairs: dict[str, np.ndarray]
    """For each quantity, a row of labels and a row of results."""
    fields: dict[str, str]
    """For each quantity, the name of the field that held its label."""
    numbers: np.ndarray


def compare(atoms: Atoms, labels: Labels) -> Comparison:
    """Pair the labels with the results that the atoms' calculator holds."""
    units = {_ENERGY: len(atoms), "forces": 1, "stress": GPa}
    pairs = {
        name: np.array([getattr(labels, name), atoms.calc.results[name]]).reshape(2, -1) / units[name]
        for name in labels.fields
        if len(atoms) and name in atoms.calc.results
    }
    return Comparison(pairs, labels.fields, atoms.numbers)


class _Statistics:
    def __init__(self) -> None:
        self.structures = self._count = 0
        self._absolute = self._square = 0.0
        self.fields: set[str] = set()
        self.pairs: list[np.ndarray] = []

    def add(self, pairs: np.ndarray, structures: int, keeps_pairs: bool) -> None:
        errors = pairs[1] - pairs[0]
        self.structures, self._count = self.structures + structures, self._count + len(errors)
        self._absolute, self._square = self._absolute + abs(errors).sum(), self._square + errors @ errors
        if keeps_pairs:
            self.pairs.append(pairs)

    @property
    def mae(self) -> float:
        return self._absolute / self._count

    @property
    def rmse(self) -> float:
        return (self._square / self._count) ** 0.5


class Parity:
    """Errors over a data set: `add` all structures, then `fit_offsets`. Only a plot keeps forces and stresses."""

    def __init__(self, plots: bool) -> None:
        self._plots, self._errors = plots, defaultdict[str, _Statistics](_Statistics)
        self._fractions: list[sparse.csr_array] = []

    def __bool__(self) -> bool:
        return bool(self._errors)

    def __contains__(self, quantity: str) -> bool:
        return quantity in self._errors

    def add(self, comparisons: list[Comparison]) -> None:
        for name in _UNITS:
            if own := [comparison for comparison in comparisons if name in comparison.pairs]:
                pairs = np.hstack([comparison.pairs[name] for comparison in own])
                self._errors[name].add(pairs, len(own), self._plots or name == _ENERGY)
                self._errors[name].fields.update(comparison.fields[name] for comparison in own)
                if name == _ENERGY:
                    counts = np.array([np.bincount(c.numbers, minlength=len(chemical_symbols)) for c in own])
                    self._fractions.append(sparse.csr_array(counts / counts.sum(axis=1, keepdims=True)))

    def fit_offsets(self) -> None:
        """Fit an energy offset for each element, by least squares on the energy per atom."""
        if not self._fractions:
            return
        fractions, (labels, results) = sparse.vstack(self._fractions), np.hstack(self._errors[_ENERGY].pairs)
        normal = (fractions.T @ fractions).toarray()
        offsets, _, rank, _ = np.linalg.lstsq(normal, fractions.T @ (labels - results), rcond=1e-12)
        # With an offset for each structure, any model would look perfect.
        if rank < len(labels):
            self._errors[_FITTED].add(np.array([labels, results + fractions @ offsets]), len(labels), True)
            self._errors[_FITTED].fields = self._errors[_ENERGY].fields

    def table(self) -> str:
        lines = [f"{'errors of':22} {'MAE':>10} {'RMSE':>10}  {'unit':8} structures  labels"]
        for name, errors in self._ordered():
            numbers = f"{errors.mae:10.4g} {errors.rmse:10.4g}  {_UNITS[name]:8} {errors.structures:10}"
            lines.append(f"{name:22} {numbers}  {', '.join(sorted(errors.fields))}")
        if self._fractions and _FITTED not in self._errors:
            lines.append("there are too few structures to fit an offset for each element")
        return "\n".join(lines)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4 * len(self._errors), 4.2), layout="constrained")
        panels = figure.subplots(1, len(self._errors), squeeze=False)[0]
        for panel, (name, errors) in zip(panels, self._ordered(), strict=True):
            labels, results = np.hstack(errors.pairs)
            panel.axline((labels[0], labels[0]), slope=1, color="grey", linewidth=0.8)
            panel.plot(labels, results, ".", markersize=6 if len(labels) < 1000 else 2, alpha=0.6, rasterized=True)
            panel.set_aspect("equal", adjustable="datalim")
            panel.locator_params(nbins=5)
            panel.set(xlabel=f"label ({_UNITS[name]})", ylabel=f"model ({_UNITS[name]})")
            panel.set_title(f"{name}\nMAE {errors.mae:.3g}, RMSE {errors.rmse:.3g} {_UNITS[name]}", fontsize="medium")
        with replacing(path) as draft:
            figure.savefig(draft, dpi=120)

    def _ordered(self) -> list[tuple[str, _Statistics]]:
        return [(name, self._errors[name]) for name in _UNITS if name in self._errors]
