"""What each fused operation saves, and its backward pass.

Records do not refer to the ops, so activations are freed as soon as the ops are, without a cycle to collect.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tripet.backends.kernels.network import attention, rowwise
from tripet.backends.kernels.network.attention import TokenRows
from tripet.backends.kernels.network.launchers import blank_tokens, by_row, gather_and_add, total_of
from tripet.backends.kernels.network.linear import LinearRecord, PassContext
from tripet.backends.kernels.network.rows import FusedRows, GradientTerms, RowSet, joined
from tripet.backends.kernels.network.weight_gradient import Inputs, weight_gradient
from tripet.backends.kernels.products.epilogue import Form
from tripet.numerics.precisions import Precision
from tripet.ops.weights import AffineNorm, Embedding


class ChainRecord(NamedTuple):
    """The record of one layer, an MLP or a head. The last layer's record leads to those before it."""

    last: LinearRecord
    terms: list[Tensor]

    def backward(self, context: PassContext) -> None:
        if self.terms:
            self.last.backward(context, total_of(self.last.row_set, self.terms))


class AttentionRecord(NamedTuple):
    """The record from before the norm to the weighted values. Each tuple has the nodes' entry, then the edges'."""

    row_sets: tuple[RowSet, RowSet]
    qkv: tuple[LinearRecord | None, LinearRecord]
    arrays: attention.Arrays
    layout: attention.Layout
    terms: tuple[list[Tensor], list[Tensor]]

    def backward(self, context: PassContext) -> None:
        row_sets, heads, width = self.row_sets, self.layout.heads, self.layout.heads * self.layout.head_width
        incoming, outgoing = TokenRows(*map(total_of, row_sets, self.terms)), blank_tokens(row_sets, 3 * width)
        bias = self.qkv[1].weights.bias if self.qkv[1].form.norm else None
        overlaps = None if bias is None else TokenRows(*(row_set.empty(2 * heads) for row_set in row_sets))
        gradients = attention.Gradients(incoming, outgoing, context.totals.log_weight_gradients, bias, overlaps)
        with_room = self.arrays._replace(out=self.arrays.out or blank_tokens(row_sets, width))
        with joined(row_sets[0]):
            attention.attend(with_room, gradients, self.layout)
        del incoming, gradients, with_room
        for index in (1, 0):
            if layer := self.qkv[index]:
                layer.backward(context, outgoing[index], overlaps and overlaps[index])


class NormRecord(NamedTuple):
    x: FusedRows
    weights: AffineNorm
    precision: Precision
    terms: list[Tensor]

    def backward(self, context: PassContext) -> None:
        (data, row_set, source, width), norm = self.x, self.weights.norm
        assert source is not None
        gradient, out = total_of(row_set, self.terms), row_set.empty(data.shape[1])
        inputs = data, gradient, source.pop() if source else None, self.weights.gain, norm.epsilon, norm.centred
        by_row(rowwise.norm_backward, row_set, out, out, *inputs, width)
        source.append(out)
        if context.trains(self.weights.gain):
            normalize = functional.layer_norm if norm.centred else functional.rms_norm
            with row_set.active():
                normalized = functional.pad(
                    normalize(data[:, :width], [width], eps=norm.epsilon), (0, data.shape[1] - width)
                )
                terms = (self.weights.gain, gradient * normalized), (self.weights.bias, gradient)
                # Only the column sums are wanted, and the kernel leaves out the spare rows, which may hold anything.
                for weight, rows in terms:
                    keys = Inputs(keys=rows.new_zeros(len(rows), dtype=torch.int32))
                    context.add_gradient(weight, weight_gradient(row_set, rows, keys, 1, Form(), self.precision)[1])


class EmbeddingRecord(NamedTuple):
    embedding: Embedding
    row_set: RowSet
    keys: Tensor
    precision: Precision
    residual: GradientTerms
    terms: list[Tensor]

    def backward(self, context: PassContext) -> None:
        gradient, rows = total_of(self.row_set, self.terms), self.embedding.rows
        found, _ = weight_gradient(self.row_set, gradient, Inputs(keys=self.keys), len(rows), Form(), self.precision)
        context.add_gradient(rows, found.T)
        if self.residual is not None:
            self.residual.append(gradient)


class AverageRecord(NamedTuple):
    row_set: RowSet
    sources: list[tuple[GradientTerms, Tensor | None]]
    """Each input's terms, with the index that its rows were read through, which is its own inverse."""
    terms: list[Tensor]

    def backward(self, context: PassContext) -> None:
        gradient = total_of(self.row_set, self.terms)
        for source, index in self.sources:
            if source is not None:
                source.append(gather_and_add(self.row_set, gradient, index, factor=0.5))


class SideBySideRecord(NamedTuple):
    """The record of copying a part's edges beside their reverses."""

    row_set: RowSet
    sources: tuple[GradientTerms, GradientTerms]
    terms: list[Tensor]

    def backward(self, context: PassContext) -> None:
        for source, half in zip(self.sources, total_of(self.row_set, self.terms).chunk(2, dim=1), strict=True):
            if source is not None:
                source.append(half.contiguous())


Record = ChainRecord | AttentionRecord | NormRecord | EmbeddingRecord | AverageRecord | SideBySideRecord
