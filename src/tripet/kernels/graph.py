"""One step's edges on the device, and the fused ops that are bound to them."""

import torch
from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.kernels.geometry import Geometry, Totals
from tripet.kernels.matrix import padded
from tripet.kernels.ops import FusedOps
from tripet.kernels.rows import Lane
from tripet.numerics.precisions import Precision
from tripet.ops.protocol import Key, Part


class FusedGraph:
    """See `Graph`. It has room for `capacity` edges."""

    def __init__(
        self,
        geometry: Geometry,
        capacity: int,
        condition_rows: Tensor,
        hypers: Hypers,
        baseline: tuple[Tensor, Tensor | None],
        attention_precision: Precision,
        node_stream: torch.cuda.Stream | None,
    ) -> None:
        self._geometry, self._conditions, self._hypers = geometry, condition_rows, hypers
        self._baseline, self._precision, self._node_stream = baseline, attention_precision, node_stream
        self._arrays, self._live_edges = geometry.edges(max(1, capacity))
        self._totals = Totals.zeros(len(condition_rows), max(1, capacity), hypers.num_heads, condition_rows.device)
        self._capacity, self.starts, self.reverse = capacity, self._arrays.starts, self._arrays.reverse[:capacity]

    def ops(self, part: Part | None = None) -> FusedOps:
        arrays, totals, elements, conditions = self._arrays, self._totals, self._geometry.element_rows, self._conditions
        edges, live_edges, stream = self._capacity, self._live_edges, self._node_stream
        if part:
            # Copies, since Triton compiles anew for an array that starts on another alignment.
            atoms, rows = part.atoms, part.edges
            arrays = arrays._replace(
                starts=arrays.starts[atoms.start : atoms.stop + 1] - rows.start,
                **{
                    name: getattr(arrays, name)[rows].clone()
                    for name in ("neighbor_elements", "geometry", "log_weights")
                },
            )
            totals, elements, conditions = totals.of_part(part), elements[atoms].clone(), conditions[atoms].clone()
            edges, live_edges, stream = rows.stop - rows.start, arrays.starts[-1:].clone(), None
        nodes = Lane(len(elements), elements.new_full((1,), len(elements)), len(elements), stream)
        keys: dict[Key, Tensor] = {
            "element": elements,
            "neighbor_element": arrays.neighbor_elements,
            "condition": conditions,
        }
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        lanes = nodes, Lane(edges, live_edges, len(elements) * self._hypers.typical_edges, None)
        return FusedOps(*lanes, arrays, keys, totals, self._hypers, self._precision)

    def new_edge_rows(self, count: int) -> Tensor:
        return self._arrays.geometry.new_zeros(count, padded(self._hypers.d_pet))

    def table(self, with_baseline: bool) -> Tensor:
        if self._node_stream:
            torch.cuda.current_stream().wait_stream(self._node_stream)
        return self._geometry.table(self._arrays, self._totals, *(self._baseline if with_baseline else (None, None)))
