"""One step's pairs in plain torch, and the sums over each structure."""

from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from tripet.ops.indexing import gather, library_of, numpy_on_cpu, sum_into
from tripet.ops.pair_list import PairList
from tripet.ops.protocol import EdgeSet
from tripet.structures.output_buffer import ENERGY, FLAGS, STRESS, VOLUME, OutputBuffer
from tripet.structures.system import CheckResults, Flag, System


class PlainPairs:
    """See `Pairs`. `checked` leaves out the system's spare atoms, and the edges take just the room that they need."""

    beside_network = nullcontext

    def __init__(self, system: System, checked: CheckResults, near: PairList[Any], edges: EdgeSet) -> None:
        self.system, self.checked, self.near, self._edges = system, checked, near, edges

    def count_edges(self) -> int:
        return len(self._edges.reverse)

    def edges(self, capacity: int) -> EdgeSet:
        return self._edges

    def sum_by_structure(self, values: Tensor) -> Tensor:
        return sum_into(len(self.checked.flags), self.checked.structures.long(), values)

    def finish(self, buffer: OutputBuffer, divisors: Tensor) -> None:
        checked = self.checked
        by, flags, volumes, structures = map(
            numpy_on_cpu, (divisors, checked.flags, checked.volumes, checked.structures.long())
        )
        rows, per_atom = numpy_on_cpu(buffer.per_structure)[: len(by)], numpy_on_cpu(buffer.per_atom)[: len(structures)]
        library = library_of(per_atom)
        per_atom[:, STRESS] /= gather(library.where(by > 0, by, np.inf), structures)[:, None]
        sums = sum_into(len(flags), structures, per_atom)
        rows[:, ENERGY], rows[:, STRESS], rows[:, VOLUME] = sums[:, ENERGY], sums[:, STRESS], volumes
        rows[:, FLAGS] = library.where(library.isfinite(sums).all(1) | (flags > 0), flags, int(Flag.NOT_FINITE))
