"""The energy that an atom has for its element alone."""

from dataclasses import dataclass

from torch import Tensor

from tripet.ops.protocol import Pairs
from tripet.structures.output_buffer import ENERGY


@dataclass(frozen=True)
class Composition:
    """A `Term`, for any backend."""

    energies: Tensor
    reach: float = 0.0

    def add_to(self, per_atom: Tensor, pairs: Pairs) -> None:
        per_atom[:, ENERGY].add_(self.energies.index_select(0, pairs.checked.element_rows))
