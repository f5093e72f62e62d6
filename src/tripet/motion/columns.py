"""Named NumPy arrays for several structures: the form in which state goes to the device and comes back."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(slots=True)
class Columns:
    """Its length is the number of structures, and `columns[name]` is an array of either kind."""

    per_atom: Arrays
    """A row for each atom, with the structures laid end to end."""
    per_structure: Arrays
    """A row for each structure. `sizes` counts its atoms, and `index` is its place in the job."""

    @staticmethod
    def of_one(size: int, per_atom: Arrays, values: dict[str, Any]) -> "Columns":
        return Columns(per_atom, {name: np.array([value]) for name, value in {"sizes": size, **values}.items()})

    @staticmethod
    def join(parts: Iterable["Columns"]) -> "Columns":
        """All parts that hold a structure must have the same columns."""
        parts = [part for part in parts if part] or [NOTHING]
        return Columns(_joined([part.per_atom for part in parts]), _joined([part.per_structure for part in parts]))

    @staticmethod
    def join_alike(parts: Iterable["Columns"]) -> list["Columns"]:
        """Join only neighbours with the same columns. A structure that is under way has more than a new one."""
        return [Columns.join(alike) for _, alike in groupby(filter(None, parts), lambda part: part.names)]

    @staticmethod
    def from_saved(saved: dict[str, Arrays]) -> "Columns":
        return Columns(saved["per_atom"], saved["per_structure"])

    def saved(self) -> dict[str, Arrays]:
        """The columns are sorted, so that one state always gives the same restart file."""
        kinds = {"per_atom": self.per_atom, "per_structure": self.per_structure}
        return {kind: dict(sorted(arrays.items())) for kind, arrays in kinds.items()}

    def __len__(self) -> int:
        return len(self.per_structure["sizes"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.per_atom[name] if name in self.per_atom else self.per_structure[name]

    @property
    def names(self) -> set[str]:
        return {*self.per_atom, *self.per_structure}

    @property
    def sizes(self) -> np.ndarray:
        return self.per_structure["sizes"]

    @property
    def indices(self) -> list[int]:
        return self.per_structure["index"].tolist()

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def atom_count(self) -> int:
        return int(self.sizes.sum())

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        sizes = self.sizes[places]
        return np.arange(sizes.sum()) + np.repeat(self.starts[places] - (np.cumsum(sizes) - sizes), sizes)

    def take(self, places: np.ndarray) -> "Columns":
        return self._at(self.rows_of(places), places)

    def split(self) -> list["Columns"]:
        ends = np.cumsum(self.sizes).tolist()
        spans = zip([0, *ends], ends, strict=False)
        return [self._at(slice(*span), slice(place, place + 1)) for place, span in enumerate(spans)]

    def only(self, names: Collection[str]) -> "Columns":
        """Those of the named columns that it has, with `index` and `sizes`."""
        names, kinds = {*names, "index", "sizes"}, (self.per_atom, self.per_structure)
        return Columns(*({name: array for name, array in kind.items() if name in names} for kind in kinds))

    def updated(self, other: "Columns") -> "Columns":
        """A copy that also has the columns of `other`, which holds the same structures."""
        return Columns(self.per_atom | other.per_atom, self.per_structure | other.per_structure)

    def _at(self, rows: Any, places: Any) -> "Columns":
        return Columns(
            {name: array[rows] for name, array in self.per_atom.items()},
            {name: array[places] for name, array in self.per_structure.items()},
        )


NOTHING = Columns({}, dict.fromkeys(("sizes", "index"), np.zeros(0, dtype=np.int64)))


def _joined(parts: Sequence[Arrays]) -> Arrays:
    names = {name: None for part in parts for name in part}
    return {name: np.concatenate([part[name] for part in parts]) for name in names}
