"""The operations in plain torch: the float64 reference, whose autograd checks the hand-written gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tripet.numerics.emulation import product
from tripet.numerics.precisions import Precision
from tripet.ops.edges import Edges
from tripet.ops.indexing import gather, sum_into
from tripet.ops.layerwise import LayerwiseOps
from tripet.ops.weights import LAYER_NORM_EPSILON, Activation, AffineNorm, Embedding, Key, Linear, Norm, Projection

Affine = Callable[[Tensor], Tensor]

_ACTIVATIONS = {"none": lambda x: x, "silu": functional.silu, "gated": functional.glu}


def storage_dtype(precision: Precision) -> torch.dtype:
    return torch.float64 if precision.name == "fp64" else torch.float32


def make_affine(weight: Tensor, bias: Tensor | None, precision: Precision) -> Affine:
    return partial(_affine, weight.T, bias, precision)


@dataclass(frozen=True)
class PlainLinear:
    affines: list[Any]
    """The product for x; or for an edge beside its reverse, one for their sum and one for their difference."""
    edge_terms: tuple[Tensor, Tensor] | None
    """An edge's first layer has a bias row per neighbour element, and a weight for its geometry."""
    norm: Norm | None
    activation: Activation


def prepare(weights: Linear, precision: Precision, device: torch.device, make: Callable[..., Affine]) -> PlainLinear:
    dtype = storage_dtype(precision)
    bias = weights.bias.to(device, dtype)
    edge_terms = None if weights.geometry is None else (bias, weights.geometry.to(device, dtype).T)
    terms = zip(weights.sections(), (None if edge_terms else bias, None), strict=False)
    affines = [make(weight.to(dtype), bias, precision) for weight, bias in terms if weight.numel()]
    return PlainLinear(affines, edge_terms, weights.norm, weights.activation)


@dataclass(frozen=True)
class _Paired:
    """An edge sees [a, b] and its reverse [b, a]. Products with a + b and a - b serve both, at half the work."""

    sums: Tensor
    differences: Tensor
    order: Tensor | None
    """The indices of one edge of each pair, and then of their reverses. None if the reverses are in another part."""

    def through(self, of_sums: Affine, of_differences: Affine) -> Tensor:
        even, odd = of_sums(self.sums), of_differences(self.differences)
        if self.order is None:
            return even + odd
        return _permute(torch.cat([even + odd, even - odd]), self.order.argsort(), self.order)


class PlainOps(LayerwiseOps[Tensor, PlainLinear]):
    """See `Ops` for what each method means. It adds to `energies`, and to the gradients of the tensors in `edges`."""

    def __init__(self, edges: Edges, keys: Mapping[Key, Tensor], energies: Tensor, precision: Precision) -> None:
        self._edges, self._keys, self._energies, self._precision = edges, keys, energies, precision
        self._geometry = edges.geometry.to(storage_dtype(precision))
        self._groups = _TokenGroups(edges, len(energies), storage_dtype(precision))
        self._totals: list[Tensor] = []

    def look_up(self, embedding: Embedding, add: Tensor | None = None) -> Tensor:
        rows = gather(embedding.rows, self._keys[embedding.key])
        return rows if add is None else rows + add

    def linear(self, x: Tensor | _Paired | None, weights: PlainLinear, add: Sequence[Tensor] = ()) -> Tensor:
        terms = []
        if isinstance(x, _Paired):
            terms.append(x.through(*weights.affines))
        elif x is not None:
            terms.append(weights.affines[0](_normalized(x, weights.norm) if weights.norm else x))
        if weights.edge_terms:
            biases, geometry = weights.edge_terms
            terms.append(torch.addmm(gather(biases, self._keys["neighbor_element"]), self._geometry, geometry))
        return _ACTIVATIONS[weights.activation](reduce(Tensor.add_, [*terms, *add]))

    def normalize(self, x: Tensor, weights: AffineNorm) -> Tensor:
        return torch.addcmul(weights.bias, _normalized(x, weights.norm), weights.gain)

    def _attend(self, nodes: Tensor, edges: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        width = nodes.shape[1] // 3
        outputs = []
        for tokens, log_weights in self._groups.split(torch.cat([nodes, edges])):
            query, key, value = tokens.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            logits = product(query, key.mT, self._precision) + log_weights[:, None, None, :]
            outputs.append(product(logits.softmax(-1), value, self._precision).transpose(1, 2).reshape(-1, width))
        node_outputs, edge_outputs = self._groups.join(outputs).split([len(nodes), len(edges)])
        return node_outputs, edge_outputs

    def _paired(self, edges: Tensor, reverse: Tensor | None) -> Any:
        order = None
        if reverse is None:
            others = self._edges.reverse
            first = (torch.arange(len(others), device=others.device) < others).nonzero()[:, 0]
            order = torch.cat([first, others[first]])
            edges, reverse = _permute(edges, order, order.argsort()).split([len(first)] * 2)
        a, b = _normalized(torch.cat([edges, reverse], dim=1), Norm(True, LAYER_NORM_EPSILON)).chunk(2, dim=1)
        return _Paired(a + b, a - b, order)

    def average_with_reverse(self, messages: Tensor, edges: Tensor, reverse: Tensor | None) -> Tensor:
        return (messages + (_permute(edges, *[self._edges.reverse] * 2) if reverse is None else reverse)) / 2

    def _project(self, nodes: Tensor, edges: Tensor, projections: tuple[Projection, Projection]) -> None:
        per_node, per_edge = _projected(nodes, projections[0]), _projected(edges, projections[1], self._edges.centres)
        energies = per_node + sum_edges(self._edges, len(nodes), per_edge[:, None])[:, 0]
        self._energies += energies.detach()
        self._totals.append(energies.sum())

    def _pool(self, out: Tensor, nodes: Tensor, edges: Tensor) -> None:
        fill_pooled(out, self._edges, nodes, edges)

    def _detached(self, rows: Tensor) -> Tensor:
        return rows.detach()

    def input(self, values: Tensor, of_edges: bool) -> Tensor:
        return values.detach().requires_grad_()

    def output(self, rows: Tensor) -> Tensor:
        return rows.detach()

    def backward(self, seeds: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> list[Tensor | None]:
        # Without seeds this is one number, since giving autograd a gradient makes torch import SymPy, which is slow.
        roots = [*seeds, *([(reduce(torch.add, self._totals), None)] if self._totals else [])]
        roots = [(rows, gradient) for rows, gradient in roots if rows.requires_grad]
        leaves = [self._edges.geometry, self._edges.log_weights, *inputs]
        torch.autograd.backward([rows for rows, _ in roots], [gradient for _, gradient in roots], inputs=leaves)
        return [rows.grad for rows in inputs]

    def backward_by_weights(self) -> list[tuple[Tensor, Tensor]]:
        return [(total, torch.ones_like(total)) for total in self._totals]


def _affine(columns: Tensor, bias: Tensor | None, precision: Precision, x: Tensor) -> Tensor:
    y = product(x.to(columns.device), columns, precision).to(x.device)
    return y if bias is None else y.add_(bias)


def _projected(rows: Tensor, weights: Projection, atoms: Tensor | None = None) -> Tensor:
    """Apply a projection. `atoms` has each row's atom, unless the rows are the atoms' own."""
    if not weights.is_by_atom:
        return (rows @ weights.weight).double() + weights.bias
    weight, bias = (values if atoms is None else gather(values, atoms) for values in (weights.weight, weights.bias))
    return (rows * weight).sum(1).double() + bias


def sum_edges(edges: Edges, atoms: int, values: Tensor) -> Tensor:
    """Sum each atom's edges' rows, weighted by their cutoff weights."""
    return sum_into(atoms, edges.centres, values * edges.log_weights.exp()[:, None])


@torch.no_grad()
def fill_pooled(out: Tensor, edges: Edges, node_rows: Tensor, edge_rows: Tensor) -> None:
    sums = sum_edges(edges, len(out), functional.pad(edge_rows, (0, 1), value=1))
    out.copy_(torch.cat([node_rows, sums[:, :-1], torch.ones_like(node_rows[:, :1]), sums[:, -1:]], dim=1))


class _TokenGroups:
    """Atoms grouped by their number of tokens, so that attention is a few dense products with no padding."""

    def __init__(self, edges: Edges, atoms: int, dtype: torch.dtype) -> None:
        owners = torch.cat([torch.arange(atoms, device=edges.centres.device), edges.centres])
        counts = torch.bincount(owners)
        self._order = (counts[owners] * atoms + owners).argsort(stable=True)
        self._inverse = self._order.argsort()
        lengths, members = counts.unique(return_counts=True)
        self._shapes = list(zip(members.tolist(), lengths.tolist(), strict=True))
        self._log_weights = self._grouped(functional.pad(edges.log_weights.to(dtype), (atoms, 0)))

    def split(self, tokens: Tensor) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._grouped(tokens), self._log_weights, strict=True))

    def join(self, groups: list[Tensor]) -> Tensor:
        return _permute(torch.cat(groups), self._inverse, self._order)

    def _grouped(self, rows: Tensor) -> list[Tensor]:
        groups = _permute(rows, self._order, self._inverse).split([atoms * length for atoms, length in self._shapes])
        return [group.unflatten(0, shape) for group, shape in zip(groups, self._shapes, strict=True)]


class _Permutation(torch.autograd.Function):
    """A gather whose gradient is another gather, where autograd would zero an array and scatter into it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


_permute = _Permutation.apply


def _normalized(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        return functional.layer_norm(x, x.shape[1:], eps=norm.epsilon)
    return functional.rms_norm(x, x.shape[1:], eps=norm.epsilon)
