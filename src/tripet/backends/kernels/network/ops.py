"""The fused operations. Each launches its forward kernels, and puts a record for its backward pass on the tape."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tripet.backends.kernels.geometry.arrays import EdgeArrays
from tripet.backends.kernels.launch import Card, launch
from tripet.backends.kernels.network import attention, records, rowwise
from tripet.backends.kernels.network.attention import TokenRows
from tripet.backends.kernels.network.launchers import blank_tokens, by_row, gather_and_add, total_of
from tripet.backends.kernels.network.linear import LinearOutput, LinearRecord, PassContext, run_linear
from tripet.backends.kernels.network.rows import FusedRows, GradientTerms, RowSet, joined
from tripet.backends.kernels.network.weights import FusedLinear
from tripet.checkpoint.contents import Hypers
from tripet.numerics.precisions import Precision
from tripet.ops.weights import AffineNorm, Attention, Embedding, Head, Key, Mlp, Projection


class FusedOps:
    """See `Ops` for what each method means. Energies and, after `backward`, gradients add up in the totals."""

    def __init__(
        self,
        nodes: RowSet,
        edges: RowSet,
        arrays: EdgeArrays,
        keys: Mapping[Key, Tensor],
        context: PassContext,
        hypers: Hypers,
        attention_precision: Precision,
    ) -> None:
        self._nodes, self._edges, self._arrays, self._keys = nodes, edges, arrays, keys
        self._context, self._hypers, self._precision = context, hypers, attention_precision
        self._tape: list[records.Record] = []

    def look_up(self, embedding: Embedding, add: FusedRows | None = None) -> FusedRows:
        row_set = self._edges if embedding.key == "neighbor_element" else self._nodes
        data = gather_and_add(row_set, embedding.rows, self._keys[embedding.key], add.data if add else None)
        source = add.source if add else None
        if self._context.trains(embedding.rows):
            record = records.EmbeddingRecord(embedding, row_set, self._keys[embedding.key], self._precision, source, [])
            self._tape.append(record)
            source = record.terms
        return FusedRows(data, row_set, source, embedding.width)

    def linear(self, x: FusedRows, weights: FusedLinear, add: Sequence[FusedRows] = ()) -> FusedRows:
        return self._rows(run_linear(self._context, x, weights, [*add]), weights.outputs)

    def mlp(
        self, x: FusedRows | None, weights: Mlp[FusedLinear], add: Sequence[FusedRows] = (), paired: bool = False
    ) -> FusedRows:
        hidden = run_linear(self._context, x or LinearOutput(None, self._edges, None), weights.hidden, [], paired)
        return self._rows(run_linear(self._context, hidden, weights.output, [*add]), weights.output.outputs)

    def combine(
        self, messages: FusedRows, edges: FusedRows, reverse: FusedRows | None, weights: Mlp[FusedLinear]
    ) -> FusedRows:
        x = edges
        if reverse:
            x = FusedRows(torch.cat([edges.data, reverse.data], 1), edges.row_set, self._terms(edges), 2 * edges.width)
            if x.source is not None:
                self._tape.append(records.SideBySideRecord(x.row_set, (edges.source, reverse.source), x.source))
        return self.mlp(x, weights, (messages, edges), paired=not reverse)

    def attention(
        self, nodes: FusedRows, edges: FusedRows, weights: Attention[FusedLinear], add_to_nodes: Sequence[FusedRows]
    ) -> tuple[FusedRows, FusedRows]:
        node_values, edge_values = self._attend(nodes, edges, weights)
        nodes = self.linear(node_values, weights.node_output, add_to_nodes)
        return nodes, self.linear(edge_values, weights.edge_output, [edges])

    def normalize(self, x: FusedRows, weights: AffineNorm) -> FusedRows:
        out, norm = x._replace(data=x.row_set.empty(x.data.shape[1]), source=self._terms(x)), weights.norm
        inputs = x.data, weights.gain, weights.bias, norm.epsilon, norm.centred, x.width
        by_row(rowwise.norm_forward, x.row_set, out.data, out.data, *inputs)
        if out.source is not None:
            self._tape.append(records.NormRecord(x, weights, self._precision, out.source))
        return out

    def average_with_reverse(self, messages: FusedRows, edges: FusedRows, reverse: FusedRows | None) -> FusedRows:
        row_set, other, turned, terms = edges.row_set, reverse or edges, None, self._terms(messages, edges)
        if not reverse:
            turned = torch.arange(row_set.capacity, dtype=torch.int32, device=edges.data.device) ^ 1
        if terms is not None:
            self._tape.append(records.AverageRecord(row_set, [(messages.source, None), (other.source, turned)], terms))
        return edges._replace(data=gather_and_add(row_set, other.data, turned, messages.data, 0.5), source=terms)

    def read_out(
        self,
        nodes: FusedRows,
        edges: FusedRows,
        shared: FusedLinear | None,
        heads: Sequence[tuple[Head[FusedLinear], Tensor | None]],
    ) -> None:
        context = self._context
        inputs = nodes, run_linear(context, nodes, shared, []) if shared else nodes, edges
        for head, pooled in heads:
            given, *features = inputs if head.projections else (rows._replace(source=None) for rows in inputs)
            assert isinstance(given, FusedRows)
            add = [self.linear(given, head.bypass) if head.bypass else given] if shared else []
            widths = [nodes.width, edges.width]
            for index, layers in enumerate((head.node_layers, head.edge_layers)):
                for layer in layers:
                    features[index], widths[index], add = (
                        run_linear(context, features[index], layer, add),
                        layer.outputs,
                        [],
                    )
            for rows, projection in zip(features, head.projections or (), strict=False):
                self._project(rows, projection)
            if pooled is not None:
                self._pool(pooled, [rows.data for rows in features], widths)

    def input(self, values: Tensor, of_edges: bool) -> FusedRows:
        row_set, width = (self._edges, self._hypers.d_pet) if of_edges else (self._nodes, self._hypers.d_node)
        return FusedRows(row_set.holding(values), row_set, [] if self._context.by_geometry else None, width)

    def output(self, rows: FusedRows) -> Tensor:
        return rows.data[: rows.row_set.count]

    def backward(self, seeds: Sequence[tuple[FusedRows, Tensor]], inputs: Sequence[FusedRows]) -> list[Tensor | None]:
        for rows, gradient in seeds:
            assert rows.source is not None, "these rows depend on the positions"
            rows.source.append(rows.row_set.holding(gradient))
        while self._tape:
            self._tape.pop().backward(self._context)
        return [total_of(x.row_set, x.source)[: x.row_set.count] if x.source else None for x in inputs]

    def backward_by_weights(self) -> list[tuple[Tensor, Tensor]]:
        self.backward([], [])
        with joined(self._nodes):
            return self._context.weight_gradients or []

    def _attend(self, nodes: FusedRows, edges: FusedRows, weights: Attention[FusedLinear]) -> list[FusedRows]:
        row_sets, heads, width = (self._nodes, self._edges), weights.heads, weights.qkv.outputs // 3
        of_nodes, of_edges = (run_linear(self._context, x, weights.qkv, []) for x in (nodes, edges))
        is_hopper = Card.of(edges.data.device).capability == 90
        layout = attention.Layout(heads, width // heads, self._precision, self._hypers.typical_edges, is_hopper)
        out, terms = blank_tokens(row_sets, width), (self._terms(of_edges), self._terms(of_edges))
        statistics = TokenRows(*(row_set.empty(2 * heads) for row_set in row_sets)) if of_edges.source else None
        tokens = self._arrays.log_weights, self._arrays.starts, self._context.order.edge_rows, self._nodes.live_rows
        arrays = attention.Arrays(TokenRows(of_nodes.data, of_edges.data), out, statistics, *tokens)
        with joined(self._nodes):
            attention.attend(arrays, None, layout)
        if of_edges.source:
            saved, qkv = (
                arrays if layout.keeps_output else arrays._replace(out=None),
                (of_nodes.source, of_edges.source),
            )
            self._tape.append(records.AttentionRecord(row_sets, qkv, saved, layout, terms))  # type: ignore[arg-type]
        return [FusedRows(*own, width) for own in zip(out, row_sets, terms, strict=True)]

    def _project(self, features: FusedRows | LinearOutput, weights: Projection) -> None:
        """The kernel also starts the backward pass, through the SiLU that gave the features."""
        row_set, layer, (order, totals, *_) = features.row_set, features.source, self._context
        assert features.data is not None
        given, gradient = features.data, None
        if isinstance(layer, LinearRecord):
            given, gradient = layer.sigmoid_argument, row_set.empty(features.data.shape[1])
            self._tape.append(records.ChainRecord(layer, [gradient]))
        energies, by_edge = totals.node_energies, (None, None, None)
        if row_set is self._edges:
            centres = self._arrays.centres if weights.is_by_atom else None
            energies, by_edge = totals.edge_energies, (self._arrays.log_weights, order.row_edges, centres)
        inputs = given, weights.weight, weights.bias, *by_edge, weights.is_by_atom
        by_row(rowwise.project, row_set, features.data, energies, gradient, *inputs)

    def _pool(self, out: Tensor, features: Sequence[Any], widths: Sequence[int]) -> None:
        arrays = self._arrays.log_weights, self._arrays.starts, self._context.order.edge_rows, self._nodes.live_rows
        sizes = out.stride(0), widths[0], features[0].shape[1], widths[1], features[1].shape[1]
        with joined(self._nodes):
            launch(rowwise.pool, len(out), out, *features, *arrays, *sizes, triton.next_power_of_2(widths[1]))

    def _rows(self, output: LinearOutput, width: int) -> FusedRows:
        """Turn a sub-block's last output into rows that any number of operations may use."""
        assert output.data is not None
        terms = self._terms(output)
        if isinstance(output.source, LinearRecord) and terms is not None:
            self._tape.append(records.ChainRecord(output.source, terms))
        return FusedRows(output.data, output.row_set, terms, width)

    def _terms(self, *inputs: FusedRows | LinearOutput) -> GradientTerms:
        """An empty list for the gradient of rows that are made from these, or None if none of these needs one."""
        return [] if any(x.source is not None for x in inputs) else None
