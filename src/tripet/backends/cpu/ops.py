"""The operations for FP32 on a CPU. Each puts its own gradient on a tape, which is far cheaper than autograd's.

Those that make many calls run in inference mode, where a call is a little cheaper still.
Arrays have `padded_count` rows. The spare ones hold any finite values, and never reach a real row.
Edges may come in any order, but unless their reverses are given, rows 2k and 2k + 1 are each other's reverse.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tripet.backends.cpu.affine import padded_count
from tripet.backends.cpu.attention import TokenLayout
from tripet.backends.plain.ops import Affine, PlainLinear, fill_pooled
from tripet.ops.edges import Edges
from tripet.ops.indexing import sum_into
from tripet.ops.layerwise import LayerwiseOps
from tripet.ops.weights import LAYER_NORM_EPSILON, AffineNorm, Embedding, Key, Norm, Projection

_aten = torch.ops.aten
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_SIGNS = torch.tensor([[1], [-1]], dtype=torch.float32, device="cpu")

GradientTerms = list[Tensor] | None
"""The terms of some rows' gradient that have been found so far. None if the rows do not depend on the positions."""


class CpuRows(NamedTuple):
    values: Tensor
    live: int
    """The number of rows that are not padding."""
    terms: GradientTerms


class CpuOps(LayerwiseOps[CpuRows, PlainLinear]):
    """See `Ops` for what each method means. It adds to `energies`, and to the edges' `rows` of `gradients`.

    Those hold the derivatives by (x, y, z, d, log weight).
    The tape does not refer to the ops, so activations are freed as soon as the ops are, without a cycle to collect.
    """

    def __init__(
        self,
        edges: Edges[np.ndarray],
        keys: Mapping[Key, np.ndarray],
        energies: np.ndarray,
        gradients: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        self._edges, self._energies, self._gradients, self._rows = edges, energies, gradients, rows
        self._of_log_weights = np.zeros(len(rows))
        self._keys = {key: (_from_host(values, np.int64), len(values)) for key, values in keys.items()}
        self._records = torch.is_grad_enabled()
        self._geometry = self._source(_from_host(edges.geometry, np.float32), len(edges.centres))
        self._tape: list[Callable[[], None]] = []
        self._layout: TokenLayout | None = None

    def look_up(self, embedding: Embedding, add: CpuRows | None = None) -> CpuRows:
        keys, count = self._keys[embedding.key]
        rows = embedding.rows.index_select(0, keys)
        return CpuRows(rows, count, None) if add is None else add._replace(values=rows.add_(add.values))

    def linear(self, x: CpuRows | None, weights: PlainLinear, add: Sequence[CpuRows] = ()) -> CpuRows:
        if x and len(weights.affines) == 2:
            x = self._pair_product(x, weights)
        elif x:
            (affine,) = weights.affines
            x = self._normalized(x, weights.norm) if weights.norm else x
            x = self._record(affine(x.values), x.live, (x.terms, affine.backward))
        if weights.edge_terms:
            biases, geometry = weights.edge_terms
            rows = self.look_up(Embedding(biases, "neighbor_element", biases.shape[1]), x)
            y = rows.values.addmm_(self._geometry.values, geometry)
            x = self._record(y, rows.live, (rows.terms, _same), (self._geometry.terms, lambda g: g @ geometry.T))
        assert x
        before, activation = reduce(Tensor.add_, (rows.values for rows in (x, *add))), weights.activation
        if add:
            x = self._record(before, x.live, *((rows.terms, _same) for rows in (x, *add)))
        if activation == "none":
            return x
        y, backward = (_silu if activation == "silu" else _gated)(before)
        return self._record(y, x.live, (x.terms, backward))

    def normalize(self, x: CpuRows, weights: AffineNorm) -> CpuRows:
        x = self._normalized(x, weights.norm)
        return self._record(torch.addcmul(weights.bias, x.values, weights.gain), x.live, (x.terms, weights.gain.mul))

    @torch.inference_mode()
    def _attend(self, nodes: CpuRows, edges: CpuRows, heads: int) -> tuple[CpuRows, CpuRows]:
        if self._layout is None:
            self._layout = TokenLayout(self._edges.centres, nodes.live, self._edges.log_weights, heads)
        (node_values, edge_values), gradients_of = self._layout.attend(nodes.values, edges.values)
        outputs = self._source(node_values, nodes.live), self._source(edge_values, edges.live)
        sources, incoming, of_log_weights = (nodes.terms, edges.terms), [x.terms for x in outputs], self._of_log_weights

        def backward() -> None:
            of_rows, of_weights = gradients_of(*map(_total, incoming))
            of_log_weights[:] += of_weights
            for terms, gradient in zip(sources, of_rows, strict=True):
                if terms is not None:
                    terms.append(gradient)

        if self._records:
            self._tape.append(backward)
        return outputs

    def _paired(self, edges: CpuRows, reverse: CpuRows | None) -> CpuRows:
        """The rows are one for each pair of an edge and its reverse; or in a part, one for each edge."""
        width = edges.values.shape[1]
        if reverse:
            halves = (edges.terms, lambda g: g[:, :width]), (reverse.terms, lambda g: g[:, width:])
            pairs = self._record(torch.cat([edges.values, reverse.values], dim=1), edges.live, *halves)
        else:
            by_edge = edges.terms, lambda g: g.view(-1, width)
            pairs = self._record(edges.values.view(-1, 2 * width), edges.live // 2, by_edge)
        return self._normalized(pairs, Norm(True, LAYER_NORM_EPSILON))

    def average_with_reverse(self, messages: CpuRows, edges: CpuRows, reverse: CpuRows | None) -> CpuRows:
        reverse = reverse or self._record(_turned(edges.values), edges.live, (edges.terms, _turned))
        halves = ((rows.terms, lambda g: g / 2) for rows in (messages, reverse))
        return self._record((messages.values + reverse.values) / 2, edges.live, *halves)

    def _project(self, nodes: CpuRows, edges: CpuRows, projections: tuple[Projection, Projection]) -> None:
        (node_weights, edge_weights), weights = projections, np.exp(self._edges.log_weights)
        per_edge = _projected(edges, edge_weights) * weights
        self._energies += _projected(nodes, node_weights) + sum_into(nodes.live, self._edges.centres, per_edge)
        if nodes.terms is not None and edges.terms is not None:
            nodes.terms.append(node_weights.weight.expand_as(nodes.values))
            edges.terms.append(_from_host(weights[:, None], np.float32) * edge_weights.weight)
            self._of_log_weights += per_edge

    def _pool(self, out: Tensor, nodes: CpuRows, edges: CpuRows) -> None:
        on_tensors = Edges(*map(torch.from_numpy, vars(self._edges).values()))
        fill_pooled(out, on_tensors, self.output(nodes), self.output(edges))

    def _detached(self, rows: CpuRows) -> CpuRows:
        return rows._replace(terms=None)

    def input(self, values: Tensor, of_edges: bool) -> CpuRows:
        return self._source(_padded(values), len(values))

    def output(self, rows: CpuRows) -> Tensor:
        return rows.values[: rows.live]

    @torch.inference_mode()
    def backward(self, seeds: Sequence[tuple[CpuRows, Tensor]], inputs: Sequence[CpuRows]) -> list[Tensor | None]:
        for rows, gradient in seeds:
            if rows.terms is not None:
                rows.terms.append(_padded(gradient))
        while self._tape:
            self._tape.pop()()
        if self._geometry.terms:
            self._gradients[self._rows, :4] += _total(self._geometry.terms).numpy()[: self._geometry.live]
        self._gradients[self._rows, 4] += self._of_log_weights
        return [_total(rows.terms)[: rows.live] if rows.terms else None for rows in inputs]

    def _pair_product(self, pairs: CpuRows, weights: PlainLinear) -> CpuRows:
        of_sums, of_differences = weights.affines
        both = _for_both_edges(of_sums, of_differences, pairs.values.shape[1] // 2, pairs.values)
        count, width, shape = len(self._edges.centres), both.shape[2], pairs.values.shape

        def backward(gradient: Tensor) -> Tensor:
            return _for_both_edges(of_sums.backward, of_differences.backward, width, gradient).view(shape)

        if pairs.live == count:  # This is a part, so the reversed edges are another part's work.
            return self._record(both[:, 0], count, (pairs.terms, lambda g: backward(pad(g, (0, width)))))
        return self._record(both.view(-1, width), count, (pairs.terms, backward))

    def _normalized(self, x: CpuRows, norm: Norm) -> CpuRows:
        y, backward = (_layer_norm if norm.centred else _rms_norm)(x.values, norm.epsilon)
        return self._record(y, x.live, (x.terms, backward))

    def _source(self, values: Tensor, count: int) -> CpuRows:
        return CpuRows(values, count, [] if self._records else None)

    def _record(self, values: Tensor, count: int, *sources: tuple[GradientTerms, Affine]) -> CpuRows:
        """Put new rows on the tape. Each source comes with the function from their gradient to its own."""
        needed = [(terms, function) for terms, function in sources if terms is not None]
        if not needed:
            return CpuRows(values, count, None)
        own: list[Tensor] = []

        def backward() -> None:
            if own:
                gradient = _total(own)
                for terms, function in needed:
                    terms.append(function(gradient))

        self._tape.append(backward)
        return CpuRows(values, count, own)


def _for_both_edges(of_sums: Affine, of_differences: Affine, width: int, pairs: Tensor) -> Tensor:
    """From [a, b] to an edge's product and its reverse's, as (pairs, 2, outputs). The gradient has the same form."""
    a, b = pairs.view(-1, 2, width).chunk(2, dim=1)
    return torch.addcmul(of_sums(a + b), of_differences(a - b), _SIGNS)


def _turned(edges: Tensor) -> Tensor:
    return edges.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def _projected(rows: CpuRows, weights: Projection) -> np.ndarray:
    return rows.values.mv(weights.weight).numpy()[: rows.live].astype(np.float64) + weights.bias.item()


# These save their sigmoids, where torch's own gradients would take every exponential again.


def _silu(x: Tensor) -> tuple[Tensor, Affine]:
    shares = x.sigmoid()
    y = x * shares
    return y, torch.lerp(y, _ONE, shares, out=shares).mul_


def _gated(x: Tensor) -> tuple[Tensor, Affine]:
    values, gates = x.chunk(2, dim=1)
    shares, shape = gates.sigmoid(), x.shape
    y = values * shares

    def backward(gradient: Tensor) -> Tensor:
        both = gradient.new_empty(shape)
        of_values, of_gates = both.chunk(2, dim=1)
        torch.sub(gradient, torch.mul(gradient, shares, out=of_values), out=of_gates).mul_(y)
        return both

    return y, backward


def _layer_norm(x: Tensor, epsilon: float) -> tuple[Tensor, Affine]:
    y, *statistics = torch.native_layer_norm(x, x.shape[1:], None, None, epsilon)
    rest = x, x.shape[1:], *statistics, None, None, (True, False, False)
    return y, lambda gradient: _aten.native_layer_norm_backward.default(gradient, *rest)[0]


def _rms_norm(x: Tensor, epsilon: float) -> tuple[Tensor, Affine]:
    share, lengths = 1 / x.shape[1], torch.linalg.vector_norm(x, dim=1, keepdim=True)
    factors = torch.full_like(lengths, epsilon).addcmul_(lengths, lengths, value=share).rsqrt_()
    y = x * factors
    return y, lambda gradient: gradient.addcmul(y, (gradient * y).sum(1, keepdim=True), value=-share).mul_(factors)


def _same(gradient: Tensor) -> Tensor:
    return gradient


def _total(terms: GradientTerms) -> Tensor:
    """Sum `terms` and empty the list. The sum is never in place, since a residual's term belongs to other rows too."""
    assert terms
    total = reduce(torch.add, terms)
    terms.clear()
    return total


def _padded(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, padded_count(rows.shape[0]) - rows.shape[0]))


def _from_host(rows: np.ndarray, dtype: type) -> Tensor:
    padded: np.ndarray = np.zeros((padded_count(len(rows)), *rows.shape[1:]), dtype)
    padded[: len(rows)] = rows
    return torch.from_numpy(padded)
