"""The ZBL repulsion; see `tripet.ops.zbl`."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tripet.backends.kernels.geometry.arrays import BLOCK, near_range
from tripet.backends.kernels.geometry.forces import accumulate, add_to_row, near_block, zero_sums
from tripet.backends.kernels.geometry.pairs import FusedPairs
from tripet.backends.kernels.launch import launch
from tripet.ops import zbl

_SCREENING_WEIGHTS = tl.constexpr(zbl.SCREENING_WEIGHTS)
_SCREENING_RATES = tl.constexpr(zbl.SCREENING_RATES)


@dataclass(frozen=True)
class FusedZbl:
    """ZBL as a `Term`."""

    constants: Tensor

    def add_to(self, per_atom: Tensor, pairs: FusedPairs) -> None:
        arguments = per_atom, pairs.listed, pairs.near, self.constants, len(self.constants)
        launch(add_zbl, len(per_atom), *arguments, num_warps=pairs.warps)


@triton.jit(do_not_specialize=["elements"])
def add_zbl(per_atom, listed, near, constants, elements):
    atom, sums = tl.program_id(0), zero_sums(BLOCK)
    start, end = near_range(listed, near, atom)
    for first in range(start, end, BLOCK):
        live, neighbors, vectors, distances = near_block(listed, near, atom, first, end)
        kinds = tl.load(listed.element_rows + atom) * elements + tl.load(listed.element_rows + neighbors)
        energies, slopes = _zbl(constants + 6 * kinds, distances)
        radial = tl.where(live, slopes / distances, 0.0)
        sums = accumulate(sums, tl.where(live, energies / 2, 0.0), vectors, [radial * along for along in vectors])
    add_to_row(per_atom, atom, sums, 0.0)


@triton.jit
def _zbl(constants, distances):
    """A pair's whole energy, and its derivative."""
    reach, charges, rate = tl.load(constants), tl.load(constants + 1), tl.load(constants + 2)
    constant, cubic, quartic = tl.load(constants + 3), tl.load(constants + 4), tl.load(constants + 5)
    screening, decay = tl.zeros_like(distances), tl.zeros_like(distances)
    for term in tl.static_range(4):
        exponents = rate * distances * _SCREENING_RATES[term]
        part = tl.exp(-exponents) * _SCREENING_WEIGHTS[term]
        screening += part
        decay += part * exponents
    share = distances / reach
    energy = charges / distances * screening + constant + share * share * share * (cubic + quartic * share)
    slope = share * share * (3 * cubic + 4 * quartic * share) / reach - charges * (screening + decay) / (
        distances * distances
    )
    return tl.where(share <= 1, energy, 0.0), tl.where(share <= 1, slope, 0.0)
