"""The backend for FP32 on a CPU. It shares the plain backend's checks, search and added terms."""

from typing import Any

import numpy as np

from tripet.backends.cpu.affine import CpuAffine, packs_weights
from tripet.backends.cpu.edge_set import CpuEdgeSet
from tripet.backends.plain.backend import PlainBackend
from tripet.backends.plain.ops import PlainLinear, prepare
from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.domain import Domain
from tripet.ops.pair_list import PairList
from tripet.ops.protocol import EdgeSet
from tripet.ops.weights import Linear, WeightBuffers
from tripet.structures.system import CheckResults


class CpuBackend(PlainBackend):
    """See `Backend`. It has no gradients by weight, and takes no projections by atom."""

    def prepare(self, linear: Linear, precision: Precision, buffers: WeightBuffers) -> PlainLinear:
        return prepare(linear, precision, self.device, CpuAffine)

    def prepared_bytes(self, precision: Precision) -> int:
        return self.dtype.itemsize * (2 if packs_weights() else 1)

    def for_geometry(self, values: np.ndarray) -> np.ndarray:
        return values

    def edge_set(self, near: PairList[Any], checked: CheckResults, hypers: Hypers, domain: Domain | None) -> EdgeSet:
        return CpuEdgeSet(near, checked, hypers, domain)
