"""The fused operations. Each launches its forward kernels and puts its own gradient on the tape.

The tape's steps do not refer to the ops, so activations are freed as soon as the ops are, without a cycle to collect.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton
from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.kernels import attention, rowwise, tiles
from tripet.kernels.epilogue import Epilogue
from tripet.kernels.geometry import Totals
from tripet.kernels.launch import ceil_div, launch
from tripet.kernels.matrix import Matrix, padded
from tripet.kernels.pairs import EdgeArrays
from tripet.kernels.product import multiply
from tripet.kernels.rows import FusedRows, Lane, Slot, joined
from tripet.numerics.precisions import Precision
from tripet.ops.protocol import LAYER_NORM_EPSILON, Key, Norm


class FusedOps:
    """See `Ops` for what each method means. Energies and, after `backward`, gradients add up in `totals`."""

    def __init__(
        self,
        nodes: Lane,
        edges: Lane,
        arrays: EdgeArrays,
        keys: Mapping[Key, Tensor],
        totals: Totals,
        hypers: Hypers,
        attention_precision: Precision,
    ) -> None:
        self._nodes, self._edges, self._arrays, self._keys = nodes, edges, arrays, keys
        self._totals, self._hypers, self._precision = totals, hypers, attention_precision
        self._tape: list[Callable[[], None]] = []

    def look_up(self, table: Any, add: FusedRows | None = None) -> FusedRows:
        stored, width = table
        lane = self._edges if stored.key == "neighbor_element" else self._nodes
        data = _gather_and_add(lane, stored.rows, self._keys[stored.key], add.data if add else None)
        return FusedRows(data, width, lane, add.slot if add else None)

    def linear(self, x: FusedRows | None, weights: Any, add: Sequence[FusedRows] = ()) -> FusedRows:
        lane, norm, rms = x.lane if x else self._edges, weights.norm, None
        if x and norm and norm.centred:
            x = self._normalize(x, norm)
        elif x and norm:
            # The product finds each row's size as it goes, so only the norm's gradient needs a kernel.
            x, rms = FusedRows(x.data, x.width, lane, self._norm_slot(x, norm)), (x.width, norm.epsilon)
        out = lane.empty(padded(weights.outputs))
        saved = None if weights.activation == "none" else lane.empty(out.shape[1])
        epilogue = Epilogue(out, weights.forward.units, weights.bias, saved=saved)
        if weights.geometry is not None:
            epilogue = epilogue._replace(
                neighbor_elements=self._arrays.neighbor_elements,
                geometry=self._arrays.geometry,
                geometry_weights=weights.geometry,
            )
        first, second = [*(rows.data for rows in add), None, None][:2]
        epilogue = epilogue._replace(first_residual=first, second_residual=second)
        _multiply(lane, x.data if x else None, weights.forward, epilogue, weights.activation, rms)

        source, bypasses = x.slot if x else None, [rows.slot for rows in add if rows.slot]
        if not (source or bypasses or weights.geometry is not None):
            return FusedRows(out, weights.outputs, lane, None)
        slot = Slot()
        if saved is not None:
            slot = Slot([], f"{weights.activation}_gradient", saved, out if weights.activation == "gated" else None)

        geometry_gradients = self._totals.geometry_gradients

        def backward() -> None:
            gradient = _total(lane, slot)
            for bypass in bypasses:
                bypass.terms.append(gradient)
            if weights.geometry is not None:
                _rowwise(rowwise.geometry_backward, lane, gradient, geometry_gradients, gradient, weights.geometry)
            if source:
                _multiply_into(source, lane, gradient, weights.backward)

        self._tape.append(backward)
        return FusedRows(out, weights.outputs, lane, slot)

    def normalize(self, x: FusedRows, weights: Any) -> FusedRows:
        return self._normalize(x, weights.norm, weights.gain, weights.bias)

    def attend(self, nodes: FusedRows, edges: FusedRows, heads: int) -> tuple[FusedRows, FusedRows]:
        lanes, width = (self._nodes, self._edges), nodes.width // 3
        layout = attention.Layout(
            heads, width // heads, self._precision, self._edges.expected_rows // self._nodes.capacity
        )
        out, statistics = _blank_pair(lanes, width), tuple(lane.empty(2 * heads) for lane in lanes)
        arrays = (nodes.data, edges.data), out, statistics, self._arrays.log_weights, self._arrays.starts
        with joined(self._nodes):
            attention.forward(arrays, layout)
        sources, slots = (nodes.slot, edges.slot), (Slot(), Slot())
        log_weight_gradients = self._totals.log_weight_gradients

        def backward() -> None:
            incoming, outgoing = tuple(map(_total, lanes, slots)), _blank_pair(lanes, 3 * width)
            gradients = incoming, outgoing, log_weight_gradients
            with joined(lanes[0]):
                attention.backward(arrays, gradients, layout)
            for source, gradient in zip(sources, outgoing, strict=True):
                if source:
                    source.terms.append(gradient)

        self._tape.append(backward)
        return FusedRows(out[0], width, lanes[0], slots[0]), FusedRows(out[1], width, lanes[1], slots[1])

    def pair_with_reverse(self, edges: FusedRows, reverse: FusedRows | None) -> FusedRows:
        lane, x, slot = edges.lane, edges.data, Slot()
        sources = [_slot_of(rows) for rows in (edges, reverse) if rows]
        inputs = x, reverse.data if reverse else None, self._arrays.reverse, LAYER_NORM_EPSILON, edges.width
        out = lane.empty(2 * x.shape[1])
        _rowwise(rowwise.pair_forward, lane, x, out, *inputs)

        def backward() -> None:
            gradients = [lane.empty(x.shape[1]) for _ in sources]
            incoming = _total(lane, slot), sources[0].take_term()
            _rowwise(rowwise.pair_backward, lane, x, gradients[0], gradients[-1], *incoming, *inputs)
            for source, gradient in zip(sources, gradients, strict=True):
                source.terms.append(gradient)

        self._tape.append(backward)
        return FusedRows(out, 2 * edges.width, lane, slot)

    def average_with_reverse(self, messages: FusedRows, edges: FusedRows, reverse: FusedRows | None) -> FusedRows:
        lane, slot = edges.lane, Slot()
        other, order = (reverse, None) if reverse else (edges, self._arrays.reverse)
        sources = (messages.slot, None), (other.slot, order)

        def backward() -> None:
            gradient = _total(lane, slot)
            for source, index in sources:
                if source:
                    source.terms.append(_gather_and_add(lane, gradient, index, factor=0.5))

        self._tape.append(backward)
        return FusedRows(_gather_and_add(lane, other.data, order, messages.data, 0.5), edges.width, lane, slot)

    def read_out(self, nodes: FusedRows, node_weights: Any, edges: FusedRows, edge_weights: Any) -> None:
        for rows, weights, energies, log_weights in (
            (nodes, node_weights, self._totals.node_energies, None),
            (edges, edge_weights, self._totals.edge_energies, self._arrays.log_weights),
        ):
            slot, gradient = _slot_of(rows), rows.lane.empty(rows.data.shape[1])
            inputs = rows.data, slot.saved, weights.weight, weights.bias, log_weights
            _rowwise(rowwise.project, rows.lane, gradient, energies, gradient, *inputs)
            slot.terms.append(gradient)

    def pool(self, out: Tensor, nodes: FusedRows, edges: FusedRows) -> None:
        arrays = nodes.data, edges.data, self._arrays.log_weights, self._arrays.starts
        shape = out.stride(0), nodes.width, nodes.data.shape[1], triton.next_power_of_2(nodes.width)
        with joined(self._nodes):
            launch(rowwise.pool_edges, len(out), out, *arrays, *shape)

    def detached(self, rows: FusedRows) -> FusedRows:
        return replace(rows, slot=None)

    def input(self, values: Tensor, of_edges: bool) -> FusedRows:
        lane, width = (self._edges, self._hypers.d_pet) if of_edges else (self._nodes, self._hypers.d_node)
        return FusedRows(lane.holding(values), width, lane, Slot())

    def output(self, rows: FusedRows) -> Tensor:
        return rows.data[: rows.lane.count]

    def backward(self, seeds: Sequence[tuple[FusedRows, Tensor]], inputs: Sequence[FusedRows]) -> list[Tensor | None]:
        for rows, gradient in seeds:
            _slot_of(rows).terms.append(rows.lane.holding(gradient))
        while self._tape:
            self._tape.pop()()
        return [_total(x.lane, x.slot)[: x.lane.count] if x.slot and x.slot.terms else None for x in inputs]

    def _normalize(self, x: FusedRows, norm: Norm, gain: Tensor | None = None, bias: Tensor | None = None) -> FusedRows:
        out = x.lane.empty(x.data.shape[1])
        _rowwise(rowwise.norm_forward, x.lane, out, out, x.data, gain, bias, norm.epsilon, norm.centred, x.width)
        return FusedRows(out, x.width, x.lane, self._norm_slot(x, norm, gain))

    def _norm_slot(self, x: FusedRows, norm: Norm, gain: Tensor | None = None) -> Slot | None:
        if not (source := x.slot):
            return None
        slot = Slot()

        def backward() -> None:
            out = x.lane.empty(x.data.shape[1])
            inputs = x.data, _total(x.lane, slot), source.take_term(), gain, norm.epsilon, norm.centred, x.width
            _rowwise(rowwise.norm_backward, x.lane, out, out, *inputs)
            source.terms.append(out)

        self._tape.append(backward)
        return slot


def _multiply(
    lane: Lane, x: Tensor | None, matrix: Matrix, epilogue: Epilogue, step: str, rms: tuple[int, float] | None = None
) -> None:
    with lane.active():
        multiply(x, matrix, lane.live_rows, epilogue, step, rms, lane.expected_rows)


def _multiply_into(slot: Slot, lane: Lane, gradient: Tensor, matrix: Matrix) -> None:
    out = lane.empty(matrix.width * (1 if slot.gated_output is None else 2))
    epilogue = Epilogue(
        out, matrix.units, first_residual=slot.take_term(), saved=slot.saved, gated_output=slot.gated_output
    )
    _multiply(lane, gradient, matrix, epilogue, slot.step)
    slot.terms.append(out)


def _slot_of(rows: FusedRows) -> Slot:
    assert rows.slot, "these rows depend on the positions"
    return rows.slot


def _total(lane: Lane, slot: Slot) -> Tensor:
    """The slot's whole gradient, which it then lets go of."""
    total = slot.terms.pop()
    while slot.terms:
        total = _gather_and_add(lane, total, None, slot.terms.pop())
    return total


def _gather_and_add(
    lane: Lane, source: Tensor, index: Tensor | None, addend: Tensor | None = None, factor: float = 1.0
) -> Tensor:
    out = lane.empty(source.shape[1])
    _rowwise(rowwise.gather_and_add, lane, out, out, source, index, addend, factor)
    return out


def _rowwise(kernel: Any, lane: Lane, like: Tensor, *arguments: Any) -> None:
    stride = like.shape[1]
    lanes = triton.next_power_of_2(stride)
    rows, warps = tiles.rowwise_tile(lanes)
    with lane.active():
        launch(kernel, ceil_div(lane.capacity, rows), *arguments, lane.live_rows, stride, rows, lanes, num_warps=warps)


def _blank_pair(lanes: tuple[Lane, Lane], width: int) -> tuple[Tensor, ...]:
    """Node and edge rows for attention to fill. It does not write their padding."""
    pair = tuple(lane.empty(padded(width)) for lane in lanes)
    if padded(width) > width:
        for lane, rows in zip(lanes, pair, strict=True):
            with lane.active():
                rows.zero_()
    return pair
