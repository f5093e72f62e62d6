"""The warning for elements that a model's fine-tuning never saw."""

import warnings
from collections.abc import Iterable

import numpy as np
from ase.data import chemical_symbols
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint


class UntunedElements:
    """The elements that a model knows, but that its fine-tuning data lacked."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self._tuned = checkpoint.tuning.elements if checkpoint.tuning else checkpoint.elements
        self._watched = set(checkpoint.elements).difference(self._tuned)

    def warn_once(self, numbers: Iterable[np.ndarray | Tensor]) -> None:
        """`numbers` are arrays of atomic numbers. This may read them from a device, so no captured step may call it."""
        if self._watched and (found := {z for array in numbers for z in self._watched.intersection(array.tolist())}):
            self._watched = set()
            warnings.warn(
                f"{self._name} was fine-tuned on data that held only {_symbols(self._tuned)}, so its results for "
                f"{_symbols(found)} and for any other element may be worse than its base model's",
                stacklevel=2,
            )


def _symbols(numbers: Iterable[int]) -> str:
    return ", ".join(chemical_symbols[number] for number in sorted(numbers))
