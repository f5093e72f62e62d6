"""One step's edges on the device, and the fused ops that are bound to them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tripet.backends.kernels.geometry.arrays import EdgeArrays, NetworkTotals, RowOrder
from tripet.backends.kernels.launch import Card, ceil_div
from tripet.backends.kernels.network.linear import PassContext
from tripet.backends.kernels.network.ops import FusedOps
from tripet.backends.kernels.network.rows import RowSet
from tripet.backends.kernels.products.matrix import padded
from tripet.backends.kernels.products.tiles import leaves_card_idle
from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.protocol import Part
from tripet.ops.weights import Key
from tripet.structures.capacities import atom_capacity
from tripet.structures.system import CheckResults


class FusedEdgeSet:
    """See `EdgeSet`. Without the `paired` order, it runs only in parts."""

    def __init__(
        self,
        nodes: RowSet,
        edges: RowSet,
        arrays: EdgeArrays,
        paired: RowOrder | None,
        checked: CheckResults,
        hypers: Hypers,
        attention_precision: Precision,
        add_forces: Callable[[Tensor, EdgeArrays, NetworkTotals], None],
    ) -> None:
        self._nodes, self._edges, self._arrays, self._paired, self._checked = nodes, edges, arrays, paired, checked
        self._hypers, self._precision, self._add_forces = hypers, attention_precision, add_forces
        self._totals = _zero_totals(nodes.capacity, edges.capacity, hypers.num_heads, arrays.starts.device)
        self.starts, self.reverse = arrays.starts, arrays.reverse[: edges.count]

    def ops(self, part: Part | None = None, by_weights: bool = False) -> FusedOps:
        nodes, edges, arrays, totals = self._nodes, self._edges, self._arrays, self._totals
        elements, conditions = self._checked.element_rows, self._checked.condition_rows
        if part:
            # These are copies, since Triton compiles anew for an array that starts on another alignment.
            atoms, rows = part.atoms, part.edges
            arrays = arrays._replace(
                starts=arrays.starts[atoms.start : atoms.stop + 1] - rows.start,
                **{
                    name: getattr(arrays, name)[rows].clone()
                    for name in ("neighbor_elements", "geometry", "log_weights")
                },
            )
            totals = NetworkTotals(totals.node_energies[atoms], *(by_edge[rows.start :] for by_edge in totals[1:]))
            elements, conditions = elements[atoms].clone(), conditions[atoms].clone()
            nodes = RowSet(len(elements), elements.new_full((1,), len(elements)), None)
            edges = RowSet(rows.stop - rows.start, arrays.starts[-1:].clone(), None)
        order = RowOrder(arrays.neighbor_elements, arrays.geometry) if part else self._paired
        assert order
        keys: dict[Key, Tensor] = {
            "element": elements,
            "neighbor_element": order.neighbor_elements,
            "condition": conditions,
        }
        if nodes.stream:
            nodes.stream.wait_stream(torch.cuda.current_stream())
        expected = atom_capacity(nodes.count)
        edges = replace(edges, expected_rows=expected * self._hypers.typical_edges)
        # The nodes' stream has priority, so if its kernels started early they would hold up the edges' kernels.
        has_room = leaves_card_idle(edges.expected_rows, self._hypers.d_pet, Card.of(arrays.starts.device))
        nodes = replace(nodes, expected_rows=expected, starts_early=has_room or not nodes.stream)
        context = PassContext(order, totals, torch.is_grad_enabled() and not by_weights, [] if by_weights else None)
        return FusedOps(nodes, edges, arrays, keys, context, self._hypers, self._precision)

    def new_edge_rows(self, count: int) -> Tensor:
        return self._arrays.geometry.new_zeros(count, padded(self._hypers.d_pet))

    def add_to(self, per_atom: Tensor) -> None:
        if self._nodes.stream:
            torch.cuda.current_stream().wait_stream(self._nodes.stream)
        self._add_forces(per_atom, self._arrays, self._totals)


def _zero_totals(atoms: int, edges: int, heads: int, device: torch.device) -> NetworkTotals:
    # They are one buffer, so one launch clears them. Sizes are multiples of 16 bytes, to keep each aligned.
    atoms, edges = ceil_div(atoms, 4) * 4, ceil_div(edges, 4) * 4
    sizes = [2 * atoms, 2 * edges, 4 * edges, heads * edges]
    nodes, energies, geometry, weights = torch.zeros(sum(sizes), dtype=torch.float32, device=device).split(sizes)
    return NetworkTotals(
        nodes.view(torch.float64), energies.view(torch.float64), geometry.view(-1, 4), weights.view(-1, heads)
    )
