"""The ZBL repulsion, with autograd's forces; see `tripet.ops.zbl`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tripet.backends.plain.pairs import PlainPairs
from tripet.ops.indexing import sum_into
from tripet.ops.pair_list import add_by_autograd
from tripet.ops.zbl import screening
from tripet.structures.output_buffer import ENERGY


@dataclass(frozen=True)
class PlainZbl:
    """ZBL as a `Term`."""

    constants: Tensor

    def add_to(self, per_atom: Tensor, pairs: PlainPairs) -> None:
        near, elements = pairs.near.differentiable(), pairs.checked.element_rows.long()
        energies = _energies(self.constants[elements[near.centres], elements[near.neighbors]], near.distances)
        per_atom[:, ENERGY] += sum_into(len(per_atom), near.centres, energies.detach())
        add_by_autograd(per_atom, near, energies.sum())


def _energies(constants: Tensor, distances: Tensor) -> Tensor:
    """Half of each pair's energy, from its row of `zbl_table`."""
    reach, charges, rate, constant, cubic, quartic = constants.unbind(-1)
    share = distances / reach
    energy = charges / distances * screening(rate * distances) + constant + share**3 * (cubic + quartic * share)
    return torch.where(share <= 1, energy / 2, 0)
