"""The fused operations. Each launches its forward kernels and puts its own gradient on the tape.

The tape's entries do not refer to the ops, so activations are freed as soon as the ops are, without a cycle to collect.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from tripet.backends.kernels.geometry.arrays import EdgeArrays, RowOrder, Totals
from tripet.backends.kernels.launch import Card, launch
from tripet.backends.kernels.network import attention, rowwise
from tripet.backends.kernels.network.attention import TokenRows
from tripet.backends.kernels.network.launchers import by_row, gather_and_add, total_of
from tripet.backends.kernels.network.linear import Normed, add_gradient, add_normed_gradient, multiply_rows
from tripet.backends.kernels.network.rows import FusedRows, RowSet, Slot, joined
from tripet.backends.kernels.network.weights import FusedLinear
from tripet.backends.kernels.products.epilogue import Epilogue, Form
from tripet.backends.kernels.products.matrix import padded
from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.weights import AffineNorm, Key, Projection, Table


class FusedOps:
    """See `Ops` for what each method means. Energies and, after `backward`, gradients add up in `totals`."""

    def __init__(
        self,
        nodes: RowSet,
        edges: RowSet,
        arrays: EdgeArrays,
        order: RowOrder,
        keys: Mapping[Key, Tensor],
        totals: Totals,
        hypers: Hypers,
        attention_precision: Precision,
    ) -> None:
        self._nodes, self._edges, self._arrays, self._keys = nodes, edges, arrays, keys
        self._totals, self._hypers, self._precision = totals, hypers, attention_precision
        self._order, self._records = order, torch.is_grad_enabled()
        self._tape: list[Callable[[], None]] = []

    def look_up(self, table: Table, add: FusedRows | None = None) -> FusedRows:
        row_set = self._edges if table.key == "neighbor_element" else self._nodes
        data = gather_and_add(row_set, table.rows, self._keys[table.key], add.data if add else None)
        return FusedRows(data, table.width, row_set, add.slot if add else None)

    def linear(self, x: FusedRows | None, weights: FusedLinear, add: Sequence[FusedRows] = ()) -> FusedRows:
        row_set, norm, kind = x.row_set if x else self._edges, weights.norm, weights.activation
        form = Form(kind, ("layer" if norm.centred else "rms") if norm else None, bool(x and x.paired))
        if x and form.norm == "layer":
            form = replace(form, unpadded=weights.unpadded)
        forward, matrix = weights.by_pair if weights.by_pair and form.paired else (weights.forward, weights.backward)
        source, bypasses = x.slot if x else None, [rows.slot for rows in add if rows.slot]
        out = row_set.empty(padded(weights.outputs))
        saved = row_set.empty(out.shape[1]) if self._records and kind != "none" else None
        first, second = [*(rows.data for rows in add), None, None][:2]
        epilogue = Epilogue(out, forward.units, weights.bias, first_residual=first, second_residual=second, saved=saved)
        if weights.geometry is not None:
            epilogue = epilogue._replace(
                neighbor_elements=self._order.neighbor_elements,
                geometry=self._order.geometry,
                geometry_weights=weights.geometry,
            )
        size, normed = (x.width, norm.epsilon) if x and norm else (0, 0.0), None
        if x and norm and source:
            normed = Normed(form, x.data, row_set.empty(2), size)
            epilogue = epilogue._replace(norm_statistics=normed.statistics)
        multiply_rows(row_set, x.data if x else None, forward, epilogue, form, size)

        if not (source or bypasses or (self._records and weights.geometry is not None)):
            return FusedRows(out, weights.outputs, row_set, None)
        slot = Slot() if saved is None else Slot([], f"{kind}_gradient", saved, out if kind == "gated" else None)
        slot.normed_bias = weights.bias if normed else None
        geometry_gradients, row_edges = self._totals.geometry_gradients, self._order.row_edges

        def backward() -> None:
            gradient = total_of(row_set, slot)
            for bypass in bypasses:
                bypass.terms.append(gradient)
            if weights.geometry is not None:
                inputs = gradient, weights.geometry, row_edges
                by_row(rowwise.geometry_backward, row_set, gradient, geometry_gradients, *inputs)
            if source and matrix and normed:
                add_normed_gradient(source, row_set, gradient, slot.overlaps, matrix, normed)
            elif source and matrix:
                add_gradient(source, row_set, gradient, matrix)

        return FusedRows(out, weights.outputs, row_set, self._recorded(backward, slot))

    def normalize(self, x: FusedRows, weights: AffineNorm) -> FusedRows:
        out, norm, gain = x.row_set.empty(x.data.shape[1]), weights.norm, weights.gain
        by_row(
            rowwise.norm_forward, x.row_set, out, out, x.data, gain, weights.bias, norm.epsilon, norm.centred, x.width
        )
        source, slot = x.slot, Slot()
        if source is None:
            return FusedRows(out, x.width, x.row_set, None)

        def backward() -> None:
            gradient = x.row_set.empty(x.data.shape[1])
            inputs = x.data, total_of(x.row_set, slot), source.take_term(), gain, norm.epsilon, norm.centred, x.width
            by_row(rowwise.norm_backward, x.row_set, gradient, gradient, *inputs)
            source.terms.append(gradient)

        return FusedRows(out, x.width, x.row_set, self._recorded(backward, slot))

    def attend(self, nodes: FusedRows, edges: FusedRows, heads: int) -> tuple[FusedRows, FusedRows]:
        row_sets, width = (self._nodes, self._edges), nodes.width // 3
        is_hopper = Card.of(edges.data.device).capability == 90
        layout = attention.Layout(heads, width // heads, self._precision, self._hypers.typical_edges, is_hopper)
        out = _blank_tokens(row_sets, width)
        statistics = TokenRows(*(row_set.empty(2 * heads) for row_set in row_sets)) if self._records else None
        tokens = self._arrays.log_weights, self._arrays.starts, self._order.edge_rows, self._nodes.live_rows
        arrays = attention.Arrays(TokenRows(nodes.data, edges.data), out, statistics, *tokens)
        with joined(self._nodes):
            attention.attend(arrays, None, layout)
        arrays = arrays if layout.keeps_output else arrays._replace(out=None)
        sources, node_slot, edge_slot = (nodes.slot, edges.slot), Slot(), Slot()
        log_weight_gradients, bias = self._totals.log_weight_gradients, edges.slot.normed_bias if edges.slot else None

        def backward() -> None:
            incoming = TokenRows(*map(total_of, row_sets, (node_slot, edge_slot)))
            outgoing = _blank_tokens(row_sets, 3 * width)
            overlaps = None if bias is None else TokenRows(*(row_set.empty(2 * heads) for row_set in row_sets))
            gradients = attention.Gradients(incoming, outgoing, log_weight_gradients, bias, overlaps)
            with_room = arrays._replace(out=arrays.out or _blank_tokens(row_sets, width))
            with joined(row_sets[0]):
                attention.attend(with_room, gradients, layout)
            for index, source in enumerate(sources):
                if source:
                    source.terms.append(outgoing[index])
                    source.overlaps = overlaps and overlaps[index]

        return (
            FusedRows(out.nodes, width, self._nodes, node_slot if self._records else None),
            FusedRows(out.edges, width, self._edges, self._recorded(backward, edge_slot)),
        )

    def pair_with_reverse(self, edges: FusedRows, reverse: FusedRows | None) -> FusedRows:
        """The product that takes the rows applies the norm."""
        if not reverse:
            return replace(edges, width=2 * edges.width, paired=True)
        row_set, sources, slot = edges.row_set, (edges.slot, reverse.slot), Slot()

        def backward() -> None:
            for source, half in zip(sources, total_of(row_set, slot).chunk(2, dim=1), strict=True):
                if source:
                    source.terms.append(half.contiguous())

        data = torch.cat([edges.data, reverse.data], dim=1)
        return FusedRows(data, 2 * edges.width, row_set, self._recorded(backward, slot))

    def average_with_reverse(self, messages: FusedRows, edges: FusedRows, reverse: FusedRows | None) -> FusedRows:
        row_set, slot = edges.row_set, Slot()
        other, turned = reverse or edges, None
        if not reverse:
            turned = torch.arange(row_set.capacity, dtype=torch.int32, device=edges.data.device) ^ 1
        sources = (messages.slot, None), (other.slot, turned)

        def backward() -> None:
            gradient = total_of(row_set, slot)
            for source, index in sources:
                if source:
                    source.terms.append(gather_and_add(row_set, gradient, index, factor=0.5))

        data = gather_and_add(row_set, other.data, turned, messages.data, 0.5)
        return FusedRows(data, edges.width, row_set, self._recorded(backward, slot))

    def read_out(self, nodes: FusedRows, node_weights: Projection, edges: FusedRows, edge_weights: Projection) -> None:
        for rows, weights, energies, by_edge in (
            (nodes, node_weights, self._totals.node_energies, (None, None)),
            (edges, edge_weights, self._totals.edge_energies, (self._arrays.log_weights, self._order.row_edges)),
        ):
            gradient, features = None, rows.data
            if rows.slot:
                gradient, features = rows.row_set.empty(rows.data.shape[1]), rows.slot.saved
                rows.slot.terms.append(gradient)
            inputs = features, weights.weight, weights.bias, *by_edge
            by_row(rowwise.project, rows.row_set, rows.data, energies, gradient, *inputs)

    def pool(self, out: Tensor, nodes: FusedRows, edges: FusedRows) -> None:
        arrays = nodes.data, edges.data, self._arrays.log_weights, self._arrays.starts, self._order.edge_rows
        widths = out.stride(0), nodes.width, nodes.data.shape[1], edges.width, edges.data.shape[1]
        with joined(self._nodes):
            launch(
                rowwise.pool,
                len(out),
                out,
                *arrays,
                self._nodes.live_rows,
                *widths,
                triton.next_power_of_2(edges.width),
            )

    def detached(self, rows: FusedRows) -> FusedRows:
        return replace(rows, slot=None)

    def input(self, values: Tensor, of_edges: bool) -> FusedRows:
        row_set, width = (self._edges, self._hypers.d_pet) if of_edges else (self._nodes, self._hypers.d_node)
        return FusedRows(row_set.holding(values), width, row_set, Slot() if self._records else None)

    def output(self, rows: FusedRows) -> Tensor:
        return rows.data[: rows.row_set.count]

    def backward(self, seeds: Sequence[tuple[FusedRows, Tensor]], inputs: Sequence[FusedRows]) -> list[Tensor | None]:
        for rows, gradient in seeds:
            _slot_of(rows).terms.append(rows.row_set.holding(gradient))
        while self._tape:
            self._tape.pop()()
        return [total_of(x.row_set, x.slot)[: x.row_set.count] if x.slot and x.slot.terms else None for x in inputs]

    def _recorded(self, backward: Callable[[], None], slot: Slot) -> Slot | None:
        """Without a gradient to come, nothing is kept for one."""
        if not self._records:
            return None
        self._tape.append(backward)
        return slot


def _slot_of(rows: FusedRows) -> Slot:
    assert rows.slot, "these rows depend on the positions"
    return rows.slot


def _blank_tokens(row_sets: tuple[RowSet, RowSet], width: int) -> TokenRows:
    """Node and edge rows for attention to fill. It does not write their padding."""
    tokens = TokenRows(*(row_set.empty(padded(width)) for row_set in row_sets))
    if padded(width) > width:
        for row_set, rows in zip(row_sets, tokens, strict=True):
            with row_set.active():
                rows.zero_()
    return tokens
