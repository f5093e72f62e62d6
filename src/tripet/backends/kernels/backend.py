"""The backend in Triton. A step on it has fixed shapes and never reads the device, so it can be captured."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tripet.backends.kernels.dispersion.term import FusedDispersion
from tripet.backends.kernels.geometry.arrays import EdgeArrays, RowOrder
from tripet.backends.kernels.geometry.neighbor_list import SKIN, FusedNeighborList
from tripet.backends.kernels.geometry.pairs import ModelOnCard
from tripet.backends.kernels.geometry.zbl import FusedZbl
from tripet.backends.kernels.launch import launches
from tripet.backends.kernels.network.edge_set import FusedEdgeSet
from tripet.backends.kernels.network.rows import RowSet
from tripet.backends.kernels.network.weights import FusedLinear, prepare
from tripet.backends.kernels.products.matrix import pad_columns
from tripet.backends.kernels.products.multiply import probed_card
from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.weights import Linear, WeightBuffers
from tripet.structures.checks import Checker
from tripet.structures.system import CheckResults


class FusedBackend:
    """See `Backend`."""

    dtype = torch.float32
    zbl = FusedZbl
    dispersion = FusedDispersion

    def __init__(self, checker: Checker, hypers: Hypers, attention_precision: Precision, device: torch.device) -> None:
        self._card, rows = probed_card(device), torch.from_numpy(checker.rows).to(device)
        on_gpu = device.type == "cuda"
        streams = (torch.cuda.Stream(device, priority) if on_gpu else None for priority in (-1, 0))
        self._model, self._tally = ModelOnCard(hypers, rows, attention_precision, *streams), rows.new_zeros(2)

    @property
    def searches(self) -> int:
        return int(self._tally[0])

    def search_radius(self, reach: float, atoms: int) -> float:
        return reach + SKIN

    def prepare(self, linear: Linear, precision: Precision, buffers: WeightBuffers) -> FusedLinear:
        return prepare(linear, precision, self._card, buffers)

    def prepared_bytes(self, precision: Precision) -> int:
        return 2 * precision.parts * precision.part_bytes  # A weight is stored once for each direction.

    def store(self, values: Tensor) -> Tensor:
        return pad_columns(values.to(self._card.device, torch.float32)).contiguous()

    def neighbor_list(self, reach: float, atoms: int, structures: int) -> FusedNeighborList:
        return FusedNeighborList(self._model, reach, atoms, structures, self._tally)

    @contextmanager
    def running(self) -> Iterator[None]:
        device = self._card.device
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.cuda.device(device.index if device.type == "cuda" else -1),
        ):
            yield

    @contextmanager
    def sample(self, atoms: int, edges: int) -> Iterator[FusedEdgeSet]:
        zeros, model = self._tally.new_zeros, self._model
        arrays = EdgeArrays(*[zeros(edges, 4)] * len(EdgeArrays._fields))._replace(
            starts=zeros(atoms + 1), reverse=zeros(edges)
        )
        row_sets = RowSet(atoms, zeros(1), None), RowSet(edges, zeros(1), None)
        paired = RowOrder(*[arrays.reverse] * len(RowOrder._fields))
        checked = CheckResults(*[zeros(atoms)] * len(CheckResults._fields))
        with launches("skip"):
            yield FusedEdgeSet(
                *row_sets, arrays, paired, checked, model.hypers, model.attention_precision, lambda *_: None
            )
